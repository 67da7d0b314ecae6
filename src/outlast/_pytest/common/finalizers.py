"""Calling `__del__` on the objects that are left at the end, some of which save their data only then.

When a plain run's interpreter shuts down, the suite's modules are garbage, and their objects are finalised while every
global is still there. A worker's stack holds those modules, so Python would empty them first, if it shut down at all.
"""

import contextlib
import ctypes
import gc
import sys
import traceback
import weakref
from collections.abc import Iterable
from types import FunctionType, ModuleType

from outlast._system.unpatched import namespace_of

_call_once = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_CallFinalizer", ctypes.pythonapi))


class Finalizers:
    def __init__(self) -> None:
        """Make it before the heap is frozen, which hides the objects."""
        older = _find()
        self.has_older = bool(older)
        # Finding them again would make a fork copy its whole heap.
        self._older: list[weakref.ref[object]] | None = None
        with contextlib.suppress(TypeError):  # one has slots
            self._older = list(map(weakref.ref, older))

    def call(self) -> None:
        """Finalise each object before those that it holds. As in Python, spare what another thread still holds."""
        if self._older is None:
            gc.unfreeze()
        alive = (each for reference in self._older or () if (each := reference()) is not None)
        if found := [*alive, *_find()]:
            wanted = set(map(id, found))
            seen = _modules()
            _held_by(_locals_of_other_threads(), seen)
            for each in reversed(_held_by(found, seen)):
                if id(each) in wanted:
                    _call_once(ctypes.py_object(each))
        if self._older is None:
            gc.freeze()


def _find() -> list[object]:
    """The objects whose class has a `__del__` that is written in Python."""
    objects = gc.get_objects()
    try:
        every_kind: Iterable[type] = set(map(type, objects))
    except TypeError:  # a metaclass has made its classes unhashable
        every_kind = {id(type(each)): type(each) for each in objects}.values()
    kinds = {
        id(kind)
        for kind in every_kind
        if any(type(vars(base).get("__del__")) is FunctionType for base in kind.__mro__)
    }
    return [each for each in objects if id(type(each)) in kinds] if kinds else []


def _modules() -> set[int]:
    """The ids of the modules and their globals, through which any object would seem to hold every other."""
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    return {id(part) for each in modules for part in (each, namespace_of(each))}


def _locals_of_other_threads() -> list[object]:
    own = sys._getframe()  # noqa: SLF001
    others = [frame for frame in sys._current_frames().values() if frame is not own]  # noqa: SLF001
    return [
        value
        for top in others
        for frame, _ in traceback.walk_stack(top)
        if frame.f_locals is not frame.f_globals
        for value in frame.f_locals.values()
    ]


def _held_by(roots: Iterable[object], seen: set[int]) -> list[object]:
    """All that the roots hold and that is not yet `seen`, each object after those that it holds."""
    ordered: list[object] = []
    pending = [(root, False) for root in roots]
    while pending:
        each, is_done = pending.pop()
        if is_done:
            ordered.append(each)
        elif id(each) not in seen and gc.is_tracked(each) and not issubclass(type(each), type):
            seen.add(id(each))
            pending.append((each, True))
            pending += [(held, False) for held in gc.get_referents(each)]
    return ordered
