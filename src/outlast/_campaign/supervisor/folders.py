"""Copying and removing folders. This runs in a supervisor, since either may take minutes."""

# ruff: noqa: PTH101, PTH102, PTH108, PTH110, PTH112, PTH114, PTH116, PTH118 (a supervisor does not load pathlib)

import contextlib
import os
import shutil
import stat
from collections.abc import Sequence


def mirror(sources: Sequence[str], target: str, copied_at: int) -> None:
    """Make `target` hold what the `sources` hold together. Of several files of one name, the newest wins.

    A file in `target` stays only if it looks like its source, and has not been touched since `copied_at`, which is in
    nanoseconds. Times are copied too, so that `make` finds the same things up to date.
    """
    folders = [(list(sources), target)]
    for own_sources, own_target in folders:  # it grows meanwhile
        wanted: dict[str, list[os.DirEntry[str]]] = {}
        for source in own_sources:
            with contextlib.suppress(PermissionError):
                for entry in os.scandir(source):
                    wanted.setdefault(entry.name, []).append(entry)
        with contextlib.suppress(FileExistsError):
            os.mkdir(own_target)
        os.chmod(own_target, stat.S_IMODE(os.stat(own_sources[0]).st_mode) | stat.S_IRWXU)
        present = {entry.name: entry for entry in os.scandir(own_target)}
        for name, entries in wanted.items():
            path = os.path.join(own_target, name)
            if subfolders := [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]:
                if (old := present.pop(name, None)) and not old.is_dir(follow_symlinks=False):
                    remove(path)
                folders.append((subfolders, path))
            else:
                # A command may be at work in a source.
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    newest = max(entries, key=lambda entry: entry.stat(follow_symlinks=False).st_mtime_ns)
                    _copy(newest, path, present.pop(name, None), copied_at)
        for extra in present.values():
            remove(extra.path)


def _copy(source: os.DirEntry[str], path: str, old: os.DirEntry[str] | None, copied_at: int) -> None:
    new = source.stat(follow_symlinks=False)
    if old:
        now = old.stat(follow_symlinks=False)
        is_alike = (now.st_mode, now.st_size, now.st_mtime_ns) == (new.st_mode, new.st_size, new.st_mtime_ns)
        if is_alike and now.st_ctime_ns <= copied_at:
            return
        remove(path)
    if stat.S_ISREG(new.st_mode) or stat.S_ISLNK(new.st_mode):
        shutil.copy2(source.path, path, follow_symlinks=False)


def remove(path: str) -> None:
    """Removes a folder, even one that a build left read-only, as Go and Nix do. Links are never followed."""
    if os.path.islink(path) or (os.path.exists(path) and not os.path.isdir(path)):
        os.unlink(path)
        return
    shutil.rmtree(path, ignore_errors=True)
    if os.path.exists(path):
        os.chmod(path, stat.S_IRWXU)
        for parent, folders, _ in os.walk(path):
            for name in folders:
                if not os.path.islink(folder := os.path.join(parent, name)):
                    os.chmod(folder, stat.S_IRWXU)
        shutil.rmtree(path)
