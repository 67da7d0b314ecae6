"""The file that `--outlast-debug` and `outlast --debug` write, through `logging`."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

# Outside logging's own tree, which pytest captures and which a suite may configure or disable.
_root = logging.Logger("outlast", logging.DEBUG)
_root.manager = logging.Manager(_root)  # type: ignore[arg-type]


def start(path: Path) -> Callable[[], None]:
    """Starts writing the debug log, and returns a function that stops it."""
    file = path.open("w", encoding="utf-8", errors="backslashreplace")
    handler = logging.StreamHandler(file)
    handler.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(name)s: %(message)s"))
    # On a full disk, logging would print a traceback for each line.
    handler.handleError = lambda record: None  # type: ignore[method-assign]
    _root.addHandler(handler)

    def stop() -> None:
        _root.removeHandler(handler)
        with contextlib.suppress(OSError):
            file.close()

    return stop


def logger(name: str) -> Callable[..., None] | None:
    """A function that logs, or None while there is no debug log, so that nobody spends time on a message."""
    return _root.manager.getLogger(name).debug if _root.handlers else None
