"""Removing a folder. This runs in a supervisor, since it may take minutes."""

# ruff: noqa: PTH101, PTH108, PTH110, PTH112, PTH114, PTH118 (a supervisor does not load pathlib)

import os
import shutil
import stat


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
