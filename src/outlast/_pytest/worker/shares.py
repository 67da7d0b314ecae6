"""Moving contents between one of the suite's files and a share, which keeps one worker's version of it."""

import shutil
import stat
from pathlib import Path

from outlast._system.unpatched import real

_MOST_CATCHING_UP = 100  # rounds, behind a writer that never rests


def stamp(path: str) -> tuple[int, int]:
    """A regular file's size and time, or zeros."""
    try:
        status = real.stat(path)
    except OSError:
        return 0, 0
    if not stat.S_ISREG(status.st_mode):
        return 0, 0
    return status.st_size, status.st_mtime_ns


def give_away(file: Path, share: str) -> None:
    """Make the file itself the share, so that its writer goes on there, and leave an empty one in its place."""
    file.rename(share)
    file.touch()
    shutil.copymode(share, file)


def put_back(path: str, share: str, start: int) -> None:
    """Move what the share has from `start` on to the end of the file, and remove the share."""
    if Path(share).exists():
        _append(share, path, start)
        Path(share).unlink()


def catch_up(path: str, share: str, size: int) -> None:
    """Add to the share what the file has gained since it had this size."""
    for _ in range(_MOST_CATCHING_UP):
        if stamp(path)[0] <= size:
            return
        size = _append(path, share, start=stamp(share)[0])


def _append(source: str, target: str, start: int) -> int:
    """Add what `source` has from `start` on to the end of `target`. Returns how far it has read."""
    with Path(source).open("rb") as read, Path(target).open("ab") as written:
        read.seek(start)
        shutil.copyfileobj(read, written)
        return read.tell()
