"""Whether workers are forked, preloaded or spawned, and why."""

from collections.abc import Sequence

import pytest

from outlast._pytest.compat import carried_fixtures
from outlast._pytest.compat.capture import capture_files
from outlast._pytest.engine.collect.collection import Collection
from outlast._pytest.engine.events import Notice
from outlast._pytest.engine.settings import Settings
from outlast._pytest.fork_server.fork_safety import reason_against_any_fork
from outlast._pytest.ipc.messages import Preloaded
from outlast._system.quantities import counted


class StartMethod:
    def __init__(self, config: pytest.Config, settings: Settings, collection: Collection, jobs: int) -> None:
        """Decide by what collection has left.

        It is made before the shared fixtures, whose connections are on purpose.
        """
        self._settings, self._collection, self._jobs = settings, collection, jobs
        self._automatic = settings.start == "auto" and not settings.runner_prefix
        self._why_not_fork: str | None = None
        self._risk: str | None = None  # that is taken, since only a fork has what the user asked for
        if settings.runner_prefix:
            self._rule_out_fork("--outlast-runner-prefix asks for it")
        elif settings.start in ("preload", "spawn"):
            self._rule_out_fork("--outlast-start asks for it")
        elif self._automatic:
            self._rule_out_fork(
                reason_against_any_fork()
                or self._variable_read()
                or collection.open_files.device()
                or collection.fork_safety.python_thread()
                or collection.fork_safety.child_process()
                or collection.open_files.shared_memory()
            )
            connection = collection.open_files.connection(harmless=capture_files(config))
            doubt = collection.early_checks.reason_to_spawn() or connection
            if self._need_for_fork():
                self._risk = doubt
            else:
                self._rule_out_fork(doubt)

    @property
    def forks(self) -> bool:
        return not self._why_not_fork

    @property
    def preloads(self) -> bool:
        if self._automatic:
            return not self.forks and not reason_against_any_fork()
        return self._settings.start == "preload"

    @property
    def allows_a_spare(self) -> bool:
        """Whether a worker's start is dear, does not depend on which worker it is, and takes nothing from others."""
        collection, settings = self._collection, self._settings
        # A start-up that resets what tests use has never run beside a test, if there is one worker.
        if self.forks or self._jobs == 1 or settings.runner_prefix or settings.devices or settings.resources:
            return False
        return not (
            self._variable_read()
            or collection.early_checks.reason_to_spawn()
            or collection.fork_safety.child_process()
            or collection.open_files.device()
        )

    def look_again(self) -> None:
        """Look for devices and native threads again, after the shared fixtures and a fork, for which some threads
        stop.
        """
        if self._automatic and self.forks:
            collection = self._collection
            self._rule_out_fork(collection.open_files.device() or collection.fork_safety.native_threads())

    def carry_fixtures(self, items: Sequence[pytest.Item]) -> list[carried_fixtures.Carried]:
        try:
            return carried_fixtures.pack(items, self._settings.share_fixtures)
        except ValueError as error:
            if self.forks:
                raise pytest.UsageError(
                    f"--outlast-share-fixture: {error}, so no MPI rank can have it"
                ) from None
            raise self._refusal(f"--outlast-share-fixture: {error}", str(self._why_not_fork)) from None

    def notice(self, preloaded: Preloaded | None) -> Notice:
        workers = counted(self._jobs, "worker")
        if self.forks and self._risk:
            return Notice(f"{workers}, forked although {self._risk}, since {self._need_for_fork()}")
        if self.forks:
            return Notice(f"{workers}, forked", routine=True)
        text = f"{workers}, {'preloaded' if preloaded else 'spawned'}"
        if self._automatic:
            text += f" because a fork is unsafe: {self._why_not_fork}"
        remarks = (
            [f"; {name} is not preloaded: {why}" for name, why in preloaded.left_out.items()]
            if preloaded
            else []
        )
        if self.preloads and not preloaded:
            remarks = ["; preloading the libraries crashed or took too long"]
        return Notice(text + "".join(remarks), routine=not (self._automatic or remarks))

    def _rule_out_fork(self, why: str | None) -> None:
        if why and (refusal := self._collection.given_plugins.refusal):
            raise self._refusal(refusal, why)
        self._why_not_fork = self._why_not_fork or why

    def _refusal(self, obstacle: str, why: str) -> pytest.UsageError:
        advice = " If forking is safe all the same, add --outlast-start fork." if self._automatic else ""
        return pytest.UsageError(f"{obstacle}, so workers must be forked. They are not: {why}.{advice}")

    def _need_for_fork(self) -> str | None:
        if self._settings.share_fixtures:
            return "fixtures are shared"
        return self._collection.given_plugins.refusal

    def _variable_read(self) -> str | None:
        for variable, module in self._collection.fork_safety.readers.items():
            return f"{module} reads {variable} before the workers start"
        return None
