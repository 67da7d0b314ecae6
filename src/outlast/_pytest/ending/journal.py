"""The record of one rehearsal: a folder with a journal, and the files that the rehearsal would have written."""

import contextlib
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from outlast._system import framing
from outlast._system.unpatched import real


class Verdict(NamedTuple):
    """A step has failed the session."""

    place: str  # the same in any process that fails it in the same way
    text: str
    status: int
    certain: bool = False  # it cannot come from the rehearsal itself, or from seeing only some results


class Wrote(NamedTuple):
    path: str
    appended_at: int | None  # the file's size before, if the rest was only added to it
    at_exit: bool  # as the interpreter exits, and so after pytest has returned


class Removal(NamedTuple):
    path: str  # with all that is below it


class Command(NamedTuple):
    words: tuple[str, ...]
    folder: str
    environment: tuple[tuple[str, str], ...]


class Signal(NamedTuple):
    pid: int  # negative for a group


class Asked(NamedTuple):
    """This step has asked whether it is in a worker."""

    step: str


class Connected(NamedTuple):
    """This step has tried to use the network."""

    step: str


class CutShort(NamedTuple):
    """This step could not go on without something that was withheld."""

    step: str
    why: str


class Guessed(NamedTuple):
    """A command was not run, so whatever depends on its output may be wrong."""


class Circumstances(NamedTuple):
    """What a control needs to rehearse as this worker did, less what its tests did to it."""

    status: int
    reports: bytes  # packed
    seen: dict[tuple[str, str], Any]  # the file system's answers


class Journal:
    """Writes entries as the rehearsal goes, since the process may not live to its end. Most workers have none."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_empty = True
        self._file: int | None = None

    def add(self, entry: object) -> None:
        if self._file is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file = real.open(self.folder / "journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.is_empty = False
        real.write(self._file, framing.frame(pickle.dumps(entry)))


def ending_folder(scratch: Path, worker: int) -> Path:
    return scratch / f"ending-{worker}"


def shadow_of(folder: Path, path: str) -> Path:
    """Where the rehearsal in `folder` has its version of this absolute path."""
    return Path(f"{folder}/written{path}")


@dataclass
class Ending:
    """A journal, as read."""

    folder: Path
    verdicts: list[Verdict] = field(default_factory=list)
    files: dict[str, Wrote] = field(default_factory=dict)
    effects: list[Removal | Command | Signal] = field(default_factory=list)
    asked: set[str] = field(default_factory=set)
    connected: set[str] = field(default_factory=set)
    cut_short: dict[str, str] = field(default_factory=dict)  # why, by step
    guessed: bool = False
    circumstances: Circumstances | None = None

    def contents(self, path: str) -> bytes:
        """What the rehearsal has written to that file, or added to it."""
        with shadow_of(self.folder, path).open("rb") as file:
            file.seek(self.files[path].appended_at or 0)
            return file.read()

    def counterparts(self, path: str) -> list[bytes]:
        """This rehearsal's version of that file or, since a name may hold the time, its files that lie beside it."""
        if path in self.files:
            return [self.contents(path)]
        place = (Path(path).parent, Path(path).suffix)
        return [self.contents(each) for each in self.files if (Path(each).parent, Path(each).suffix) == place]

    def is_within(self, other: "Ending") -> bool:
        """Whether this rehearsal has failed nothing, and has done and written only what the other has too."""
        return (
            not self.verdicts
            and all(map(other.includes, self.effects))
            and all(
                path in other.files and self.contents(path) == other.contents(path) for path in self.files
            )
        )

    def includes(self, effect: Removal | Command | Signal) -> bool:
        """Whether this rehearsal has had that effect too. A command's environment names the worker, and is ignored."""
        if isinstance(effect, Command):
            return any(isinstance(each, Command) and each.words == effect.words for each in self.effects)
        if isinstance(effect, Removal):
            return any(
                Removal(str(path)) in self.effects for path in (effect.path, *Path(effect.path).parents)
            )
        return effect in self.effects


def read_ending(folder: Path) -> Ending:
    ending, data = Ending(folder), b""
    with contextlib.suppress(FileNotFoundError):
        data = (folder / "journal").read_bytes()
    for entry in map(pickle.loads, framing.FrameReader().feed(data)):
        match entry:
            case Verdict():
                ending.verdicts.append(entry)
            case Wrote():
                ending.files[entry.path] = entry
            case Removal() | Command() | Signal():
                ending.effects.append(entry)
            case Asked():
                ending.asked.add(entry.step)
            case Connected():
                ending.connected.add(entry.step)
            case CutShort():
                ending.cut_short.setdefault(*entry)
            case Guessed():
                ending.guessed = True
            case Circumstances():
                ending.circumstances = entry
    for path, wrote in list(ending.files.items()):
        shadow = shadow_of(folder, path)
        if not shadow.is_file() or shadow.stat().st_size == wrote.appended_at:
            del ending.files[path]  # removed again, or nothing was added
    return ending
