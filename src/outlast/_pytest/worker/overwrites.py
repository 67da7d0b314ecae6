"""Keeping what another worker has saved in a file that this one is about to empty or remove.

A plain run starts up and sets each fixture up once, so code there may well open its file with "w". Here every worker
does. And a replacement has its predecessor's name, by which plugins name their files. An audit event comes before the
file is opened, which leaves time to put its contents aside.
"""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from outlast._pytest.common import audit
from outlast._pytest.common.descriptors import append_from_now_on, has_open, holds_a_lock, open_descriptors
from outlast._pytest.compat.known_plugins import KNOWN
from outlast._pytest.compat.worker_checks import module_at
from outlast._pytest.ending import file_calls, stand_ins
from outlast._pytest.ipc.claims import START_UP, TEST, Aliases, Claim, Claims, share_of
from outlast._pytest.ipc.messages import Role, WorkerSpec
from outlast._pytest.ipc.removals import Removals
from outlast._pytest.worker import shares
from outlast._system.unpatched import real

_TIME_TO_SAVE = 5.0  # seconds
_NEEDLESS = re.compile(r"/(\.?/)+")
_STAND_INS = (file_calls.__name__, stand_ins.__name__)


class Overwrites:
    def __init__(self, scratch: Path, spec: WorkerSpec, project: Path) -> None:
        self._aliases = Aliases(project)
        self.has_written = False  # to any file that may outlast the run
        self._claims, self._spec, self._pid = Claims(scratch), spec, real.getpid()
        self._opener = START_UP
        self._saves = False  # what is written now has been gathered, as opposed to set up
        self._opened: set[str] = set()  # emptied by this worker, and not yet seen to be closed
        self._to_put_back: dict[str, tuple[str, int]] = {}  # by path: a share, and where its rows begin
        self._busy = False
        # Whether a file that is opened now is only a shadow
        self.is_rehearsed: Callable[[], bool] | None = None
        self._ours = (f"{scratch}/", f"{spec.temp}/", os.devnull, "/dev/std", "/dev/fd/", "/proc/")
        self._removals = Removals(scratch, spec)
        self._removals.begin_set_up(START_UP)
        audit.listen("open", self._before_open)
        audit.listen("os.rename", self._before_rename)
        audit.listen("os.mkdir", self._before_mkdir)
        audit.listen("os.remove", self._before_removal)

    def become(self, spec: WorkerSpec) -> None:
        """Go on under the name that a spare is given after its start-up."""
        self._spec = self._removals.spec = spec

    def begin_tests(self) -> None:
        self._removals.begin_tests()
        self.enter(TEST)

    @contextlib.contextmanager
    def setting_up(self, fixture: str) -> Iterator[None]:
        outer = self._opener
        self.enter(fixture)
        self._removals.begin_set_up(fixture)
        try:
            yield
        finally:
            self._removals.end_set_up()
            self.enter(outer)

    def enter(self, opener: str, saves: bool = False) -> None:
        """Take the files opened from now on to be this opener's, and note which of the last one's stay open."""
        if self._opened:
            with self._unheard():
                self._note_what_is_still_open()
        self._opener, self._saves = opener, saves

    def _before_open(self, path: Any, _: object, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR) and not isinstance(path, int):
            self._before_write(path, empties=bool(flags & (os.O_TRUNC | os.O_EXCL)))

    def _before_rename(self, _: object, target: Any, __: int, dir_fd: int) -> None:
        if dir_fd == -1:
            self._before_write(target, empties=True)

    def _before_write(self, name: Any, empties: bool) -> None:
        if not self._is_listening():
            return
        with self._unheard():
            if not (path := self._path_outside_ours(name)):
                return
            self._removals.before_creation(path)
            if _is_the_suites(sys._getframe()):  # noqa: SLF001
                self.has_written = True
                if self._spec.role is Role.EXPERIMENT:
                    self._claims.back_up(path)
                elif empties:
                    give_up = real.monotonic() + _TIME_TO_SAVE
                    while not self._claim(path, is_patient=real.monotonic() < give_up):
                        real.sleep(0.002)
                elif self._opener == TEST or self._saves:
                    self._before_rows(path)

    def _before_mkdir(self, name: Any, _: int, dir_fd: int) -> None:
        if self._removals.can_matter and self._is_listening():
            with self._unheard():
                if path := self._path_outside_ours(name, dir_fd):
                    self._removals.before_creation(path)

    def _before_removal(self, name: Any, dir_fd: int) -> None:
        if self._removals.can_matter and self._is_listening():
            with self._unheard():
                path = self._path_outside_ours(name, dir_fd)
                if path and _is_the_suites(sys._getframe()):  # noqa: SLF001
                    self._removals.before_removal(path, self._is_only_set_up)

    def _is_only_set_up(self, path: str) -> bool:
        """Whether a set-up has written the file, and nothing has added to it."""
        if not self._claims.has(path):
            return False
        with self._claims.locked(path) as held:
            claim = held.claim
            if claim is None or claim.opener == TEST or claim.saves:
                return False
            return claim.stamp in (None, shares.stamp(path))

    def _is_listening(self) -> bool:
        is_a_tests_child = real.getpid() != self._pid and not self._spec.forks_for_each_test
        return not (self._busy or is_a_tests_child or (self.is_rehearsed and self.is_rehearsed()))

    def _path_outside_ours(self, name: Any, dir_fd: int = -1) -> str | None:
        """The absolute path, or None if the file is one of pytest's or our own."""
        # Not through `os.path`, which the test may have replaced with a mock that counts its calls.
        path = os.fsdecode(name)
        if not path.startswith("/"):
            folder = real.getcwd() if dir_fd == -1 else real.readlink(f"/proc/self/fd/{dir_fd}")
            path = f"{folder}/{path}"
        path = _NEEDLESS.sub("/", path)
        return None if path.startswith(self._ours) or "/__pycache__/" in path else path

    def _claim(self, path: str, is_patient: bool) -> bool:
        """Returns False, if `is_patient`, while another worker's contents are still on their way to the file."""
        with self._claims.locked(path) as held:
            earlier = held.claim
            is_anothers = earlier is not None and earlier.worker != self._spec.label
            mine = Claim(path, self._spec.label, self._pid, self._opener, self._saves, shares.stamp(path)[0])
            if earlier and not is_anothers:
                mine = mine._replace(kept=earlier.kept, is_shared=earlier.is_shared)
            elif earlier and is_patient and _is_being_saved(earlier):
                return False
            elif earlier:
                mine = self._take_over(earlier, mine._replace(kept=earlier.kept))
            held.claim = mine
        self._opened.add(path)
        if is_anothers and mine.is_shared:
            # Last of all, since a worker that has waited for the lock may write at once.
            shares.catch_up(path, mine.kept[-1], mine.size_before)
        return True

    def _take_over(self, earlier: Claim, mine: Claim) -> Claim:
        """Put another worker's contents aside, and return `mine` with the share that they went to, if any."""
        path, name = earlier.path, self._spec.name
        if earlier.worker.startswith(f"{name}-") and self._aliases.has_name(path, name):
            if Path(path).is_file():
                Path(path).rename(self._aliases.reserve(path, name))
            return mine
        is_open = earlier.is_open or has_open(earlier.pid, path)
        if is_open and _is_being_saved(earlier) and not holds_a_lock(earlier.pid, path):
            share = share_of(path, earlier.worker)
            shares.give_away(Path(path).resolve(), share)
            return mine._replace(kept=(*mine.kept, share))
        if is_open or earlier.opener == mine.opener != TEST:
            return mine._replace(kept=(*mine.kept, self._keep_share(earlier, is_open)), is_shared=True)
        return mine

    def _keep_share(self, earlier: Claim, is_open: bool) -> str:
        """Copy a file to a share, if it has more than a set-up has put there. Returns the share's path.

        A move would break a lock, or others' reading.
        """
        path, share = earlier.path, share_of(earlier.path, earlier.worker)
        if shares.stamp(path)[0] and (is_open or earlier.saves or earlier.stamp != shares.stamp(path)):
            shutil.copyfile(path, share)
        elif share not in earlier.kept:
            Path(share).unlink(missing_ok=True)  # an earlier run's
        if earlier.stamp and not (is_open or earlier.saves):  # it was set up and closed, for tests to add to
            self._to_put_back[path] = share, earlier.stamp[0]
        return share

    def _note_what_is_still_open(self) -> None:
        writing = {each.identity: each for each in open_descriptors() if each.writes_a_named_file}
        for path in list(self._opened):
            descriptor = None
            with contextlib.suppress(OSError):
                descriptor = writing.get(((status := real.stat(path)).st_dev, status.st_ino))
            with self._claims.locked(path) as held:
                if held.claim and held.claim.worker == self._spec.label:
                    held.claim = _stamped(held.claim)._replace(is_open=descriptor is not None)
                if path in self._to_put_back:
                    held.claim = held.claim and _stamped(held.claim)
                    shares.put_back(path, *self._to_put_back.pop(path))
                if descriptor and held.claim and held.claim.is_shared:
                    append_from_now_on(descriptor)  # or each worker would write over the other's
                    descriptor = None
            if descriptor is None:
                self._opened.discard(path)

    def _before_rows(self, path: str) -> None:
        """Keep what a test adds from passing for the work of a set-up that another worker is still in."""
        if self._claims.has(path):
            with self._claims.locked(path) as held:
                if held.claim and not held.claim.saves:
                    held.claim = _stamped(held.claim)

    @contextlib.contextmanager
    def _unheard(self) -> Iterator[None]:
        """Ignore the files that are opened meanwhile, which are our own. No trouble with them may fail a test."""
        self._busy = True
        try:
            with contextlib.suppress(Exception):
                yield
        finally:
            self._busy = False


def _is_the_suites(frame: FrameType | None) -> bool:
    """Whether the file is opened for the suite, and neither by pytest and its known plugins nor by `tempfile`."""
    while frame and module_at(frame) in (__name__, audit.__name__, *_STAND_INS):
        frame = frame.f_back
    while frame and (package := module_at(frame).partition(".")[0]):
        if package in KNOWN or package == tempfile.__name__:
            return False
        if package not in sys.stdlib_module_names:
            break
        frame = frame.f_back
    return True


def _is_being_saved(claim: Claim) -> bool:
    if not claim.saves or claim.stamp or not real.access(f"/proc/{claim.pid}", os.F_OK):
        return False
    # The kernel changes the file's time and empties it before the process has it open, so only another size shows
    # that it has been opened. In this order, or it could open the file between the two looks.
    return shares.stamp(claim.path)[0] in (0, claim.size_before) or has_open(claim.pid, claim.path)


def _stamped(claim: Claim) -> Claim:
    return claim._replace(stamp=claim.stamp or shares.stamp(claim.path))
