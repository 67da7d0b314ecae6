"""Keeping what workers would have saved, and the main process will not.

Where that can be one file, as in a plain run, it becomes one. Otherwise each worker's version, its *share*, is kept
beside the file and named.
"""

import contextlib
import functools
import itertools
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from outlast._pytest.ending.journal import Ending, shadow_of
from outlast._pytest.engine.events import ErrorOutsideTests, Events, Notice, ResultsGathered
from outlast._pytest.engine.suite import CollectedSuite
from outlast._pytest.ipc import removals
from outlast._pytest.ipc.claims import Aliases, Claim, Claims, share_of
from outlast._pytest.ipc.messages import WorkerSpec
from outlast._system.quantities import counted

_WORD = re.compile(rb"[\w:.+-]+|\S")
_MOST_COMPARED = 16 << 20  # bytes, word by word
_MOST_NAMED = 8


class Version(NamedTuple):
    worker: WorkerSpec
    ending: Ending
    path: str
    expected: list[bytes]  # what the controls, and then the probe, have written to this path
    is_checked: bool  # by a control

    @property
    def contents(self) -> bytes:
        return self.ending.contents(self.path)

    @property
    def is_appended(self) -> bool:
        return self.ending.files[self.path].appended_at is not None


class Shares:
    def __init__(self, suite: CollectedSuite, events: Events) -> None:
        config, collection = suite.session.config, suite.collection
        self._emit, self._aliases = events.emit, Aliases(config.invocation_params.dir)
        # An agent's end is not the run's.
        self._afterwards = None if hasattr(config, "workerinput") else collection.afterwards
        self._run_began = 0 if suite.settings.resume else collection.began
        self._versions: dict[str, list[Version]] = defaultdict(list)
        self._paths: set[str] = set()

    def note_paths(self, paths: Iterable[str]) -> None:
        """Note that this run saves these files, so that their shares from earlier runs are removed."""
        self._paths.update(paths)

    def add(self, version: Version) -> None:
        self._versions[version.path].append(version)
        self._emit(ResultsGathered(version.path))

    def keep(self, scratch: Path) -> None:
        """Keep and name the shares, after the last test and before the main process ends the session."""
        claims = Claims(scratch).all()
        for path in self._paths | {claim.path for claim in claims}:
            self._remove_stale(path)
        kept = {claim.path: _worth_keeping(claim) for claim in claims if claim.kept}
        for path, worker, removed in removals.removed(scratch):
            with contextlib.suppress(OSError):
                kept.setdefault(path, []).extend(_bring_back(path, worker, removed))
        for path, versions in self._versions.items():
            try:
                kept.setdefault(path, []).extend(self._keep_versions(path, versions))
            except OSError as error:
                self._emit(
                    ErrorOutsideTests("shares", f"what workers saved for {path} could not be kept: {error}")
                )
        for path, shares in kept.items():
            if shares:
                self._emit(Notice(_naming(path, shares)))

    def _remove_stale(self, path: str) -> None:
        for leftover in self._aliases.leftovers(path):
            if not self._is_of_this_run(leftover):
                with contextlib.suppress(OSError):
                    leftover.unlink()

    def _is_of_this_run(self, file: Path) -> bool:
        return file.exists() and file.stat().st_mtime >= self._run_began

    def _keep_versions(self, path: str, versions: list[Version]) -> list[str]:
        """Keep the workers' versions of one file. Returns the shares that are to be named."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        if not versions[0].expected and all(
            self._aliases.has_name(path, each.worker.name) for each in versions
        ):
            for version in versions:  # a plugin has named it by the worker, and may look for it at the end
                is_taken = self._is_of_this_run(Path(path))
                _copy(version, self._aliases.reserve(path, version.worker.name) if is_taken else Path(path))
            return []
        if not versions[0].is_appended:
            versions = list({version.contents: version for version in reversed(versions)}.values())[::-1]
        shares = [share_of(path, version.worker.label) for version in versions]
        for version, share in zip(versions, shares, strict=True):
            _copy(version, Path(share))
        whole = _whole(versions)
        if whole is None or self._afterwards is None:
            return shares
        start = _size(path) if versions[0].is_appended else 0
        untouched = None if versions[0].expected else _stamp(path)
        put = functools.partial(
            _put_in_place,
            path,
            whole,
            start=start,
            expected=versions[0].expected,
            untouched=untouched,
            shares=shares,
        )
        self._afterwards.add(put, at_exit=any(each.ending.files[path].at_exit for each in versions))
        return []


def _copy(version: Version, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if version.is_appended:
        target.write_bytes(version.contents)
    else:
        shutil.copy(shadow_of(version.ending.folder, version.path), target)


def _whole(versions: Sequence[Version]) -> bytes | None:
    """What a plain run would have written, if that can be told."""
    first = versions[0]
    if any(each.expected and (each.ending.guessed or not each.is_checked) for each in versions):
        return None
    if len(versions) == 1:
        return first.contents
    if not all(version.is_appended for version in versions):
        return None
    # Lines that every process adds are a header and a footer, and the workers' own go between them.
    common = first.expected[0].splitlines(keepends=True) if first.expected else []
    contents = [version.contents.splitlines(keepends=True) for version in versions]
    if not all(lines[-1].endswith(b"\n") for lines in contents):
        return None
    for size in range(len(common) + 1):
        head, foot = common[:size], common[size:]
        own = [lines[size : len(lines) - len(foot)] for lines in contents]
        if all(head + middle + foot == lines for middle, lines in zip(own, contents, strict=True)):
            return b"".join(itertools.chain(head, *own, foot))
    return b"".join(itertools.chain(*contents))


def _put_in_place(
    path: str, whole: bytes, *, start: int, expected: list[bytes], untouched: object, shares: list[str]
) -> str | None:
    """Write the whole file after the main process's end, over what that has written if the controls foresaw it.

    `start` is where in the file it began to write. Returns a notice if the shares have to stay.
    """
    file = Path(path)
    try:
        if _stamp(path) != untouched:
            with file.open("rb") as written:
                written.seek(start)
                if not adds_nothing(written.read(), expected, []):
                    return _naming(path, shares)
        with file.open("ab") as target:
            target.truncate(start)
            target.write(whole)
        for share in shares:
            Path(share).unlink()
    except OSError:
        return _naming(path, shares) if Path(shares[0]).exists() else None
    return None


def _bring_back(path: str, worker: str, removed: Path) -> list[str]:
    """Put back a file that a later worker's set-up has removed. Returns its share, if a new file has its name."""
    file = Path(path)
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(removed, file)
        return []
    with removed.open("rb") as start:
        if b"\0" in start.read(1024):  # such as a database, which the set-up has made anew
            return []
    if _has_lines(file.read_bytes(), removed.read_bytes()):
        return []
    return [shutil.copy(removed, share_of(path, f"before-{worker}"))]


def _worth_keeping(claim: Claim) -> list[str]:
    """Removes each share whose lines the file itself has, and all of them if the suite has removed the file."""
    kept = []
    for share in map(Path, dict.fromkeys(claim.kept)):
        with contextlib.suppress(OSError):
            if not Path(claim.path).exists() or _has_lines(Path(claim.path).read_bytes(), share.read_bytes()):
                share.unlink()
            else:
                kept.append(str(share))
    return kept


def _naming(path: str, shares: Sequence[str]) -> str:
    names = [Path(share).name for share in shares]
    if len(names) > _MOST_NAMED:
        names = [Path(share_of(path, "*")).name]
    return f"{path} lacks what {counted(len(shares), 'worker')} saved, which is kept beside it: {', '.join(names)}"


def adds_nothing(contents: bytes, references: Sequence[bytes], others: Sequence[bytes]) -> bool:
    """Whether a reference has all its lines, but for words on which the references and `others` disagree."""
    if any(_has_lines(reference, contents) for reference in references):
        return True
    alike = [_WORD.findall(each) for each in (*references, *others) if has_shape_of(contents, each)]
    return bool(references and alike) and all(
        word in seen or len(set(seen)) > 1
        for word, *seen in zip(_WORD.findall(contents), *alike, strict=True)
    )


def has_shape_of(contents: bytes, other: bytes) -> bool:
    if max(len(contents), len(other)) > _MOST_COMPARED:
        return False
    return len(_WORD.findall(contents)) == len(_WORD.findall(other))


def _has_lines(whole: bytes, part: bytes) -> bool:
    return part == whole or not Counter(part.splitlines()) - Counter(whole.splitlines())


def _size(path: str) -> int:
    return Path(path).stat().st_size if Path(path).exists() else 0


def _stamp(path: str) -> tuple[int, int]:
    return (_size(path), Path(path).stat().st_mtime_ns) if Path(path).exists() else (0, 0)
