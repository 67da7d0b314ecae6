"""The path that an audit event names, worked out with functions that no suite has replaced."""

import os
from typing import Any

from outlast._system.unpatched import real


class NoPath(Exception):
    """The argument names no file by its path. If it is wrong, the call that is being announced will say so."""


def absolute(file: Any) -> str:
    try:
        path = real.fsdecode(file)
        path = path if path.startswith("/") else f"{real.getcwd()}/{path}"
    except (TypeError, OSError):
        raise NoPath from None
    return str(real.normpath(path))  # type: ignore[arg-type]


def status_of(path: str) -> os.stat_result | None:
    try:
        return real.stat(path)
    except (OSError, ValueError):
        return None
