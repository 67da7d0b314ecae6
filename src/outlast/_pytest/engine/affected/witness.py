"""Watching the process that collects, from before its first conftest file, and what happens around its workers."""

import contextlib
import functools
import os
import sysconfig
from collections.abc import Generator
from typing import Any

import pytest

from outlast._pytest.compat import internals
from outlast._pytest.engine.affected.native_reads import LOST, NativeReads, Opened
from outlast._pytest.engine.affected.records import Inputs, Resolver, StartUp
from outlast._pytest.inputs import facts, start
from outlast._pytest.inputs.calls import CannotTrace
from outlast._pytest.inputs.digests import ChangedMeanwhile, Digests
from outlast._pytest.inputs.inotify import REPOSITORY, CannotWatch
from outlast._pytest.inputs.project import Owner, Project, TooManyFiles
from outlast._system import processes
from outlast._system.unpatched import real

PROGRAMS = "a program on PATH"
_START_UP = -1  # its window, among those of the workers


class CannotTell(Exception):
    """What a result depends on is not known, for the reason in the message."""


class Witness:
    """A plugin. It is made only for `--outlast-affected`, and `obstacle` says why if it can see nothing."""

    def __init__(self, config: pytest.Config, project: Project, before_conftests: bool) -> None:
        self.obstacle: str | None = None
        self._config, self.project = config, project
        self.variables = facts.Variables(self.project, config.getini("outlast_ignore_variables"), os.environ)
        self._test_modules: set[str] = set()
        self._path = os.get_exec_path()  # before the suite can change it
        if not before_conftests:
            self.obstacle = "conftest files were imported before outlast was switched on"
            return
        if sysconfig.is_python_build() or project.owner(project.root) not in (Owner.PROJECT, Owner.LIBRARY):
            self.obstacle = "the code of Python and of pytest is not watched, and rootdir is a part of it"
            return
        try:
            self.native_reads = NativeReads(self.project)
            config.add_cleanup(self.native_reads.close)
            self.observer = start.observe(config, self.project)
        except (CannotWatch, CannotTrace, TooManyFiles) as error:
            self.obstacle = str(error)
            return
        self.native_reads.open_window(_START_UP)
        self.observer.on_module = self.native_reads.look  # the kernel keeps only so many events
        config.pluginmanager.register(self)

    def note_options(self) -> None:
        """Call it as soon as the command line has been read, before plugins make of it what they like."""
        # A default may be a random seed, as pytest-random-order's is even where it is not used.
        defaults = internals.default_options(self._config)
        given = {
            name: value for name, value in vars(self._config.option).items() if value != defaults.get(name)
        }
        self._options = facts.of_options(given, self.project)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        if type(collector) is pytest.Module:
            self._test_modules.add(self.project.name(str(collector.path)))
        return (yield)

    def give_up(self) -> None:
        """Stop observing, so that workers neither record nor make way for fresh ones."""
        if start.OBSERVER in self._config.stash:
            del self._config.stash[start.OBSERVER]
            self.observer.close()
            self.native_reads.close()

    def start_up(self, digests: Digests) -> StartUp:
        """All that has happened so far. Raises `CannotTell`."""
        self.observer.on_module = None
        observed, opened = self.observer.take(), self.native_reads.close_window(_START_UP)
        self.modules, self.written = observed.modules, observed.written
        # It serves the tests, and may read anything at any time.
        self.has_a_server = processes.has_children()
        observed.children |= self.has_a_server
        if observed.obstacle:
            raise CannotTell(observed.obstacle)
        if connection := self.observer.take_connection():
            raise CannotTell(f"the suite, as it is imported, {connection}")
        self.native_reads.explain(observed.opens)
        opened = self.native_reads.unexplained(opened, observed.children)
        opened.pop(REPOSITORY, None)  # many packages ask git for their version as they are imported
        with self.telling_changes():
            inputs = Resolver(self.project, digests, self.variables).inputs(observed, observed.modules)
            inputs |= self.inputs_of_others(opened, digests, self.observer.began, set(observed.written))
        if observed.children:
            inputs |= self.inputs_of_children()
        return StartUp(
            inputs,
            facts.of_the_run(self._config, self.project, self.variables) | self._options,
            frozenset(self._test_modules),
            frozenset(map(self.project.name, observed.libraries)),
            self.native_reads.tree,
        )

    @contextlib.contextmanager
    def telling_changes(self) -> Generator[None]:
        try:
            yield
        except ChangedMeanwhile as error:
            raise CannotTell(f"{self.project.name(str(error))} changed during the run") from None

    def inputs_of_others(self, opened: Opened, digests: Digests, since: int, written: set[str]) -> Inputs:
        """The files that native code or a child has opened after `since`, less those that Python code has `written`."""
        if LOST in opened:
            raise CannotTell("files were opened faster than the kernel could tell")
        if REPOSITORY in opened:
            raise CannotTell("one of its child processes may have read the repository")
        files = {}
        for path, is_read in opened.items():
            if path in written or not real.access(path, 0):
                continue
            # One that was open for writing is taken as it has been left.
            files[self.project.name(path)] = digests.as_read(path, since) if is_read else digests.now(path)
        return Inputs(files=files)

    def inputs_of_children(self) -> Inputs:
        """A child may have looked for any file, and run any program."""
        return Inputs(facts={PROGRAMS: self._programs}, children=True)

    @functools.cached_property
    def _programs(self) -> str:
        return facts.programs(self.project, self._path)

    def fact(self, subject: str) -> str:
        """The digest of one of the facts that only some tests depend on."""
        if subject == PROGRAMS:
            return self._programs
        return self.variables.state(subject.removeprefix("$"))
