"""Hearing Python's audit events, which tell what the suite does without changing anything that it can see."""

import functools
import sys
from collections.abc import Callable
from typing import Any

_listeners: dict[str, list[Callable[..., object]]] = {}


def listen(event: str, listener: Callable[..., object]) -> Callable[[], None]:
    """Call `listener` with the event's arguments, before what the event announces. Returns a function that stops it."""
    _add_hook()
    _listeners[event] = [*_listeners.get(event, ()), listener]

    def stop() -> None:
        _listeners[event] = [each for each in _listeners[event] if each is not listener]

    return stop


@functools.cache
def _add_hook() -> None:
    listeners = _listeners  # Python empties a module as it shuts down, and still calls the hook

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in listeners:
            for listener in listeners[event]:
                listener(*arguments)

    sys.addaudithook(hear)
