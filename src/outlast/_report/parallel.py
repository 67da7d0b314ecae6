"""Sharing the writing of a large report among forked processes.

A pool's workers would wait for ever once their parent was killed. These look for it before each piece of work.
"""

import os
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

_Item = TypeVar("_Item")


def for_each(items: Sequence[_Item], write: Callable[[_Item], None], processes: int) -> None:
    """Calls `write` for each item, perhaps twice or in a fork, so only what it does to files is sure to last."""
    processes = min(processes, len(items))
    left = [items[start::processes] for start in range(processes)]
    parent, children = os.getpid(), {}
    while processes > 1 and left:
        try:
            child = os.fork()
        except OSError:
            break
        share = left.pop()
        if child == 0:
            _serve(parent, share, write)
        children[child] = share
    # A child that failed says nothing: the same fault then comes up here, as it would have without children.
    left += [share for child, share in children.items() if not _succeeded(child)]
    for share in left:
        for item in share:
            write(item)


def _serve(parent: int, share: Sequence[_Item], write: Callable[[_Item], None]) -> NoReturn:
    try:
        for item in share:
            if os.getppid() != parent:
                os._exit(1)
            write(item)
        os._exit(0)
    finally:
        os._exit(1)


def _succeeded(child: int) -> bool:
    try:
        return os.waitpid(child, 0)[1] == 0
    except ChildProcessError:  # it has ended, but SIGCHLD is ignored, so nobody knows how
        return False
