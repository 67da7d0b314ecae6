"""Which of the project's functions have run in this process, in any thread. Only a first call costs anything."""

import array
import ctypes
import inspect
import struct
import sys
from collections.abc import Callable, Iterator
from types import CodeType

_TOOL_IDS = (4, 3)  # those of `sys.monitoring` that are reserved for no kind of tool


class CannotTrace(Exception):
    pass


def functions_in(code: CodeType) -> Iterator[CodeType]:
    """The code of each `def` in this code, itself included. Lambdas and classes count as part of what holds them."""
    if _is_a_def(code):
        yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from functions_in(constant)


def _is_a_def(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_OPTIMIZED) and not code.co_name.startswith(("<", "__annotate__"))


if sys.version_info >= (3, 12):

    class Calls:
        """Hears of each function's first call from `sys.monitoring`."""

        def __init__(self, is_the_projects: Callable[[str], bool]) -> None:
            self._called: list[CodeType] = []
            monitoring, called = sys.monitoring, self._called
            tool = next((each for each in _TOOL_IDS if monitoring.get_tool(each) is None), None)
            if tool is None:
                raise CannotTrace("other tools are using all of sys.monitoring")
            self._tool, self._is_the_projects, disable = tool, is_the_projects, monitoring.DISABLE

            def on_start(code: CodeType, offset: int) -> object:
                called.append(code)
                return disable

            monitoring.use_tool_id(tool, "outlast")
            monitoring.register_callback(tool, monitoring.events.PY_START, on_start)
            monitoring.set_events(tool, monitoring.events.PY_START)
            monitoring.restart_events()  # an earlier session in this process may have disabled some

        def add_module(self, code: CodeType) -> None:
            """Nothing is needed here: all code is heard."""

        def take(self) -> list[CodeType]:
            """The functions that have first run since the last call."""
            called = self._called[:]
            del self._called[: len(called)]
            return [code for code in called if self._is_the_projects(code.co_filename) and _is_a_def(code)]

        def close(self) -> None:
            sys.monitoring.set_events(self._tool, 0)
            sys.monitoring.free_tool_id(self._tool)

else:
    # The place in a code object of `co_warmup`'s low byte, and its value before any call.
    _COUNTER = object.__basicsize__ + struct.calcsize("nPPPi") + (sys.byteorder == "big")
    _NEVER_RUN = 256 - 8

    class Calls:
        """Reads the counter in which Python 3.11 counts each function's first calls, to know when to optimise it.

        A profiler would slow every call, and miss the threads that native code starts, as PyTorch's autograd does.
        """

        def __init__(self, is_the_projects: Callable[[str], bool]) -> None:
            self._memory = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")
            if sys.implementation.name != "cpython" or not self._counts_calls():
                raise CannotTrace("this interpreter does not tell which functions have run")
            self._functions: dict[int, CodeType] = {}  # by the counter's address, which they keep valid
            self._addresses = array.array("Q")  # in an array, a fork reads them without copying pages
            self._reported: set[int] = set()

        def _counts_calls(self) -> bool:
            code = compile("0", "<probe>", "eval")
            before = self._memory[id(code) + _COUNTER]
            eval(code)
            return (before, self._memory[id(code) + _COUNTER]) == (_NEVER_RUN, _NEVER_RUN + 1)

        def add_module(self, code: CodeType) -> None:
            """Watch the functions of a module of the project's that is about to run."""
            for function in functions_in(code):
                if (address := id(function) + _COUNTER) not in self._functions:
                    self._functions[address] = function
                    self._addresses.append(address)

        def take(self) -> list[CodeType]:
            """The functions that have first run since the last call."""
            memory = self._memory
            called = [address for address in self._addresses if memory[address] != _NEVER_RUN]
            new = [address for address in called if address not in self._reported]
            self._reported.update(new)
            return [self._functions[address] for address in new]

        def close(self) -> None:
            self._functions.clear()
            del self._addresses[:]
