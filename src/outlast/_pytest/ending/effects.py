"""Withholding what a step of a rehearsal does to the world."""

import contextlib
import functools
import os
from collections.abc import Sequence
from subprocess import Popen
from typing import Any

from outlast._pytest.common import audit
from outlast._pytest.common.descriptors import Descriptor
from outlast._pytest.common.writers import Writers
from outlast._pytest.ending.file_calls import FileCalls
from outlast._pytest.ending.journal import Ending, Journal
from outlast._pytest.ending.process_calls import ProcessCalls
from outlast._pytest.ending.shadow import Shadow
from outlast._pytest.ending.stand_ins import CannotGoOn, StandIns
from outlast._system.unpatched import real

# Audit events of calls that may get past the stand-ins, since something holds the real function itself.
_OF_PATHS = ("os.mkdir", "os.rename", "os.truncate", "os.link", "os.symlink", "os.chmod", "shutil.rmtree")
_OF_PROCESSES = ("os.kill", "os.killpg", "os.system", "os.exec", "os.posix_spawn")


class Effects:
    def __init__(self, writers: Writers, shared: Sequence[Descriptor]) -> None:
        """Prepare before the first test. `shared` are the descriptors that this process has in common with others."""
        self.stand_ins = StandIns()
        self.files, self.processes = FileCalls(self.stand_ins), ProcessCalls()
        self.stand_ins.prepare(self.files.replacements() | self.processes.replacements())
        self._writers, self._shared = writers, shared
        self._turned_away: list[tuple[Descriptor, int, os.stat_result]] = []

    def install(self, journal: Journal, shadow: Shadow) -> None:
        """Put the stand-ins in place, after the last test. They do nothing until `withhold` is called."""
        self.processes.journal = journal
        self.files.shadow = shadow
        self.stand_ins.install()
        start = vars(Popen)["_execute_child"]
        Popen._execute_child = self.stand_ins.wrap(  # type: ignore[attr-defined]  # noqa: SLF001
            start, functools.partial(self.processes.start_child, start)
        )
        audit.listen("open", self._check_open)
        for event in ("os.remove", "os.rmdir"):
            audit.listen(event, self._check_removal)
        for event in _OF_PATHS:
            audit.listen(event, self._check_path)
        for event in _OF_PROCESSES:
            audit.listen(event, self._refuse)

    def withhold(self, only_those_of: Ending | None = None) -> None:
        """From now on withhold every effect, or only those that another rehearsal has had too."""
        self.files.only_those_of = self.processes.only_those_of = only_those_of
        self.processes.begin_step()
        if self._shared and not only_those_of:
            self._writers.flush()
            for descriptor in self._shared:
                with contextlib.suppress(OSError):  # a test has closed it
                    self._turn_away(descriptor)
        self.stand_ins.active = True

    def shadows_files(self) -> bool:
        return self.stand_ins.active and (self.files.discards_writes or not self.files.only_those_of)

    def allow(self) -> None:
        self.stand_ins.active = False
        self.processes.end_step()
        if self._turned_away:
            self._writers.flush()
        while self._turned_away:
            descriptor, saved, substitute = self._turned_away.pop()
            with contextlib.suppress(OSError):  # the step has closed it
                if os.path.samestat(real.fstat(descriptor.number), substitute):
                    real.dup2(saved, descriptor.number, inheritable=False)
            real.close(saved)

    def _turn_away(self, descriptor: Descriptor) -> None:
        """Point a shared descriptor elsewhere: a file's at its shadow, and a pipe's or socket's at nothing."""
        status = real.fstat(descriptor.number)
        if not os.path.samestat(status, descriptor.status):
            return
        if descriptor.is_file:
            shadow = self.files.shadow.continue_file(descriptor.path, status.st_size)
            substitute = real.open(shadow, os.O_WRONLY | os.O_APPEND)
        else:
            substitute = real.open(os.devnull, os.O_RDWR)
        self._turned_away.append((descriptor, real.dup(descriptor.number), real.fstat(substitute)))
        real.dup2(substitute, descriptor.number, inheritable=False)
        real.close(substitute)

    # The backstop. An audit hook cannot skip a call and go on, so the step ends there.

    def _check_open(self, path: Any, _: object, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._check_path(path)

    def _check_path(self, path: Any, *_: object) -> None:
        if self.stand_ins.apply:
            with self.stand_ins.set_aside():
                if self.files.locate(path):
                    raise CannotGoOn

    def _check_removal(self, path: Any, dir_fd: int) -> None:
        if self.stand_ins.apply:
            with self.stand_ins.set_aside():
                if self.files.withhold_removal(path, None if dir_fd == -1 else dir_fd):
                    raise CannotGoOn

    def _refuse(self, *_: object) -> None:
        if self.stand_ins.apply and not self.processes.only_those_of:
            raise CannotGoOn
