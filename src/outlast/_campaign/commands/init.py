"""`outlast init`: a starter campaign, for the kind of project that is in the folder."""

import json
from importlib import resources
from pathlib import Path

from outlast._system.errors import BadInput

# By starter: what it is called, and the files that give the project away.
_KINDS = {
    "cmake": ("CMake", ["CMakeLists.txt"]),
    "cargo": ("Cargo", ["Cargo.toml"]),
    "julia": ("Julia", ["Project.toml", "test/runtests.jl"]),
}
_WRITTEN_BY_BUILDS = ("target", "Testing", "Manifest.toml", "Cargo.lock", "compile_commands.json")


def init(file: Path) -> str:
    """Write a starter campaign, and return a description of it."""
    folder = file.parent
    try:
        kinds = (each for each in _KINDS if all((folder / sign).is_file() for sign in _KINDS[each][1]))
        kind = next(kinds, None)
        starter = resources.files("outlast._campaign.config") / "starters" / f"{kind or 'plain'}.toml"
        text = starter.read_text("utf-8")
        if kind:
            text = text.replace("@INPUTS@", json.dumps(_sources(file), ensure_ascii=False))
        with file.open("x", encoding="utf-8") as new:
            new.write(text)
    except OSError as error:
        raise BadInput(f"{file}: {error.strerror}; nothing was written") from None
    return f"{file}, for this {_KINDS[kind][0]} project" if kind else str(file)


def _sources(file: Path) -> list[str]:
    """All that is beside the campaign file, less what builds write."""

    def is_source(path: Path) -> bool:
        if path.name.startswith(".") or path.name in _WRITTEN_BY_BUILDS or not path.name.isprintable():
            return False
        if not path.is_dir():
            return path.is_file() and path != file
        is_built = (path / "CMakeCache.txt").exists() or any(path.glob("*/CMakeCache.txt"))
        return not is_built and any(each.is_file() for each in path.rglob("[!.]*"))

    return sorted(path.name for path in file.parent.iterdir() if is_source(path))
