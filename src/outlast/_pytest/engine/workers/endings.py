"""Weighing how each worker would have ended the session, once the last test is over.

A rehearsal sees only some of the results, and some of its commands are not run. So it may fail, or write something,
for no reason that a plain run has. A *control* tells the two apart: a new worker that runs no test, hears of the same
results, gets the same answers from the file system, and rehearses too. Only what differs has come from the tests.
"""

import contextlib
import functools
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from outlast._pytest.ending.journal import Command, Ending, Removal, ending_folder, read_ending
from outlast._pytest.ending.probe import Findings
from outlast._pytest.engine.events import ErrorOutsideTests, Events, Notice
from outlast._pytest.engine.workers.shares import Shares, Version, adds_nothing, has_shape_of
from outlast._pytest.ipc.messages import Role, WorkerSpec

_TIME_FOR_A_COMMAND = 60  # seconds


class Endings:
    def __init__(
        self,
        scratch: Path,
        events: Events,
        shares: Shares,
        run_control: Callable[[WorkerSpec], WorkerSpec | None],
    ) -> None:
        """`run_control` runs the control for a worker and returns its spec, or None if the run is stopping."""
        self._scratch, self._emit, self._shares, self._run_control = scratch, events.emit, shares, run_control
        self.status = 0  # with which the first worker that has failed the session would have exited
        self._put_off: list[Removal | Command] = []
        self._cut_short: dict[str, str] = {}

    def weigh(self, workers: Sequence[WorkerSpec]) -> None:
        """Report the verdicts of these workers, which have all gone, and gather their files and effects."""
        for spec in workers:
            if (folder := ending_folder(self._scratch, spec.number)).exists():
                self._weigh(spec, read_ending(folder))
        for step, why in self._cut_short.items():
            self._emit(
                Notice(
                    f"{step} could not be rehearsed to its end, since {why}. From there on it sees nothing that tests "
                    "have gathered in memory. If it must, use --outlast-jobs 1 --outlast-recycle never"
                )
            )

    @functools.cached_property
    def _probe(self) -> Ending:
        return Findings(self._scratch).main

    def _weigh(self, spec: WorkerSpec, ending: Ending) -> None:
        if spec.role is Role.EXPERIMENT:
            self._clear_up_after(spec, ending)
            return
        self._cut_short |= ending.cut_short
        self._shares.note_paths(ending.files)
        if ending.is_within(self._probe):
            return
        control = self._control(spec)
        explained = {verdict.place for verdict in control.verdicts} if control else set()
        for verdict in ending.verdicts:
            if verdict.certain or verdict.place not in explained:
                self._emit(ErrorOutsideTests(spec.title, verdict.text))
                self.status = self.status or verdict.status
        self._put_off_effects(ending, [self._probe, *filter(None, [control])])
        self._keep_files(spec, ending, control)

    def _control(self, spec: WorkerSpec) -> Ending | None:
        if not (control_spec := self._run_control(spec)):
            return None
        control = read_ending(ending_folder(self._scratch, control_spec.number))
        self._clear_up_after(control_spec, control)
        return control

    def _clear_up_after(self, spec: WorkerSpec, ending: Ending) -> None:
        """Put off the effects of an experiment.

        Its findings do not count, but what its own start-up began must stop.
        """
        if spec.collects:
            self._put_off_effects(ending, [self._probe])

    def _put_off_effects(self, ending: Ending, those_of_main: Sequence[Ending]) -> None:
        for effect in ending.effects:
            is_new = effect not in self._put_off and not any(each.includes(effect) for each in those_of_main)
            # A file that is removed and then written again is a version, and no removal.
            if is_new and (
                isinstance(effect, Command)
                or (isinstance(effect, Removal) and effect.path not in ending.files)
            ):
                self._put_off.append(effect)

    def _keep_files(self, spec: WorkerSpec, ending: Ending, control: Ending | None) -> None:
        controls = [control] if control else []
        for path in ending.files:
            contents = ending.contents(path)
            references = [text for each in controls for text in each.counterparts(path)]
            probed = self._probe.counterparts(path)
            if adds_nothing(contents, references, probed):
                continue
            # Times and process ids differ between any two rehearsals. A second control shows where they stand.
            is_close = any(has_shape_of(contents, each) for each in references)
            if is_close and len(controls) == 1 and (second := self._control(spec)):
                controls.append(second)
                references += second.counterparts(path)
                if adds_nothing(contents, references, probed):
                    continue
            expected = [each.contents(path) for each in (*controls, self._probe) if path in each.files]
            self._shares.add(Version(spec, ending, path, expected, is_checked=bool(control)))

    def carry_out_effects(self) -> None:
        """Run the commands and make the removals that workers have put off, and that the main process will not."""
        commands = {each.words: each for each in self._put_off if isinstance(each, Command)}
        for words, folder, environment in commands.values():
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                subprocess.run(
                    words,
                    cwd=folder,
                    env=dict(environment),
                    stdin=subprocess.DEVNULL,
                    timeout=_TIME_FOR_A_COMMAND,
                    check=False,
                )
        for removal in self._put_off:
            if isinstance(removal, Removal):
                shutil.rmtree(removal.path, ignore_errors=True)
                with contextlib.suppress(OSError):
                    os.unlink(removal.path)  # noqa: PTH108
