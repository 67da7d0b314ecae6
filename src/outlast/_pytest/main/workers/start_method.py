"""Whether workers are forked or spawned, and why."""

import pytest

from outlast._pytest.compat import hooks, xdist
from outlast._pytest.compat.early_checks import is_written_for_xdist
from outlast._pytest.main.collect.collection import Collection
from outlast._pytest.main.events import Notice
from outlast._pytest.main.settings import Settings


class StartMethod:
    def __init__(self, config: pytest.Config, settings: Settings, collection: Collection, jobs: int) -> None:
        """Before shared fixtures are set up, whose connections are shared on purpose."""
        self._settings, self._collection, self._jobs = settings, collection, jobs
        self._automatic = settings.start == "auto" and not settings.runner_prefix
        self._why_spawn: str | None = None
        self._risk: str | None = None  # that is taken, since workers cannot be spawned
        if settings.runner_prefix:
            self._spawn("--outlast-runner-prefix asks for it")
        elif settings.start == "spawn":
            self._spawn("--outlast-start asks for it")
        elif self._automatic:
            self._spawn(self._variable_read() or collection.fork_safety.python_thread())
            doubt = (
                collection.early_checks.reason_to_spawn()
                or collection.open_files.connection()
                or self._removed_at_the_end(config)
            )
            if self._obstacle():
                self._risk = doubt
            else:
                self._spawn(doubt)

    @property
    def spawns(self) -> bool:
        return bool(self._why_spawn)

    def look_at_threads(self) -> None:
        """After the first fork, for which some libraries stop theirs."""
        if self._automatic and not self._why_spawn:
            self._spawn(self._collection.fork_safety.native())

    def notice(self) -> Notice:
        workers = f"{self._jobs} worker{'s' * (self._jobs > 1)}"
        if self._why_spawn and self._automatic:
            return Notice(f"{workers}, spawned because a fork is unsafe: {self._why_spawn}")
        if self._risk:
            return Notice(f"{workers}, forked although {self._risk}, since {self._obstacle()}")
        return Notice(f"{workers}, {'spawned' if self._why_spawn else 'forked'}", routine=True)

    def _spawn(self, why: str | None) -> None:
        if why and (obstacle := self._obstacle()):
            advice = " If forking is safe all the same, add --outlast-start fork." * self._automatic
            raise pytest.UsageError(f"{obstacle}, but they are spawned: {why}.{advice}")
        self._why_spawn = self._why_spawn or why

    def _obstacle(self) -> str | None:
        if self._settings.share_fixtures:
            return "--outlast-share-fixture needs forked workers"
        refusal = self._collection.given_plugins.refusal
        return refusal and f"{refusal} and so needs forked workers"

    def _variable_read(self) -> str | None:
        for variable, module in self._collection.fork_safety.readers.items():
            if self._jobs > 1 or variable != xdist.WORKER:
                return f"{module} reads {variable} before the workers start"
        return None

    def _removed_at_the_end(self, config: pytest.Config) -> str | None:
        for hook in hooks.implementations(config, "pytest_sessionfinish"):
            module = hooks.module_of(hook.plugin)
            if module in self._collection.shared_names.temporary_files_by and is_written_for_xdist(
                hook.plugin
            ):
                return f"{module} has made a temporary file, which its pytest_sessionfinish may remove in each worker"
        return None
