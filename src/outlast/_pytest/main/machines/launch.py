"""Starting an agent on each machine. That happens before the main process collects, so that all collect at once."""

import itertools
import os
import pickle
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pytest

from outlast._pytest.compat import internals, interpreter, plugins
from outlast._pytest.compat.xdist_nodes import Nodes
from outlast._pytest.engine.agent_messages import Invocation, Language
from outlast._pytest.engine.collect.collection import Collection
from outlast._pytest.engine.settings import Settings
from outlast._pytest.options import Machine
from outlast._pytest.worker import spawned
from outlast._remote import engines, slurm
from outlast._remote.client import Agents
from outlast._system.machine import usable_cpus

# With the current folder on the path, a module of the project's could take the place of one of ours.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); from outlast._pytest.agent.boot import main; main()"
)
_PASSED_ON = ("CI", "PYTHONPATH", "PYTHONWARNINGS", "PYTHONDONTWRITEBYTECODE")  # and all of pytest's own
_MOST_MACHINES = 4096


class Target(NamedTuple):
    engine: engines.Engine
    given: Machine


class Launched(NamedTuple):
    targets: list[Target]  # by the machine's number
    agents: Agents
    language: Language
    jobs: int  # in all, as far as can be told before the machines have said
    start: Callable[[int], int]  # a machine's agent, once more. Returns that agent's number


def launch(session: pytest.Session, settings: Settings, collection: Collection, nodes: Nodes) -> Launched:
    config = session.config
    targets = _distinctly_named(list(_targets(settings)))
    if settings.stepwise and len(targets) > 1:
        raise pytest.UsageError("--stepwise runs the tests in order, and so on one machine only")
    if refusal := collection.given_plugins.refusal:
        raise pytest.UsageError(f"{refusal}, and so not to another machine")
    if config.option.basetemp:
        internals.base_temp(config)  # it is emptied now, before the agents make their folders in it
    internals.append_to_log_file(config)
    jobs = len(targets) * max(target.given.jobs or settings.jobs or usable_cpus() for target in targets)
    nodes.set_up(jobs)

    language = Language()
    agents = Agents(language.codec, settings.lost_after, len(targets))
    config.add_cleanup(agents.close)
    plugin_data = pickle.dumps({each.name: each.data_for_spawned() for each in plugins.in_use(config)})
    hash_seed = spawned.common_hash_seed()
    agent_numbers = itertools.count()

    def start(number: int) -> int:
        agent, (engine, given) = next(agent_numbers), targets[number]
        move = _Mover(config, given.folder or settings.remote_dir)
        environment = hash_seed | _environment(settings, move) | dict(given.environment)
        arguments = [*interpreter.flags(), "-c", _BOOT]
        agents.start(agent, engine, arguments, move.folder, environment)
        invocation = Invocation(
            number=number,
            machines=len(targets),
            jobs=given.jobs,
            argv=sys.argv,
            arguments=[move(str(word)) for word in config.invocation_params.args],
            absent_paths=list(map(move, collection.absent_paths)),
            path=[move(entry) for entry in collection.path if not _is_the_interpreters(entry)],
            root=str(config.rootpath),
            plugins=collection.given_plugins.carried,
            random_state=collection.randomness.start,
            plugin_data=plugin_data,
            worker_input=nodes.configure_ahead(number).workerinput,
            plugins_configure_workers=nodes.plugins_configure_them,
        )
        agents.send(agent, invocation)
        return agent

    for number in range(len(targets)):
        start(number)
    return Launched(targets, agents, language, jobs, start)


def _targets(settings: Settings) -> Iterator[Target]:
    for given in settings.machines:
        python = given.python or settings.remote_python or sys.executable
        if given.engine == "slurm":
            yield from (Target(each, given) for each in _srun(given.words[0], settings.srun, python))
        else:
            start = engines.ssh if given.engine == "ssh" else engines.prefix
            yield Target(start(given.words, python), given)


def _srun(nodes: str, options: list[str], python: str) -> list[engines.Engine]:
    count = None if nodes == "auto" else int(nodes)
    if slurm.in_allocation():
        try:
            return slurm.steps(count, options, python)
        except slurm.SlurmError as error:
            raise pytest.UsageError(f"--outlast-slurm: {error}") from None
    if count is None:
        raise pytest.UsageError(
            "--outlast-slurm auto takes a whole allocation, and this is not in one; give N"
        )
    if count > _MOST_MACHINES:
        raise pytest.UsageError(
            f"--outlast-slurm asks for {count} nodes, but outlast takes {_MOST_MACHINES} at most"
        )
    return slurm.jobs(count, options, python)


def _distinctly_named(targets: list[Target]) -> list[Target]:
    seen: Counter[str] = Counter()
    for number, (engine, given) in enumerate(targets):
        seen[engine.name] += 1
        if seen[engine.name] > 1:
            targets[number] = Target(engine._replace(name=f"{engine.name} #{seen[engine.name]}"), given)
    return targets


class _Mover:
    """Translates a path in the project to the same one on a machine. It leaves other words as they are."""

    def __init__(self, config: pytest.Config, there: str | None) -> None:
        current = config.invocation_params.dir
        here = config.rootpath if current.is_relative_to(config.rootpath) else current
        self._here, self._there = str(here), there and (there.rstrip("/") or "/")
        self.folder = str(Path(there, current.relative_to(here))) if there else str(current)
        # Only the machine knows what ~ or a relative path means, so paths are then given from the current folder.
        if there and not Path(there).is_absolute():
            self._there = os.path.relpath(here, current)

    def __call__(self, word: str) -> str:
        flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        if self._there and f"{value}/".startswith(f"{self._here}/"):
            return flag + equals + self._there + value.removeprefix(self._here)
        return word


def _is_the_interpreters(entry: str) -> bool:
    """Whether an entry of `sys.path` belongs to this Python. The machine's Python has its own."""
    own = (Path(prefix, folder) for prefix in (sys.prefix, sys.base_prefix) for folder in ("lib", "lib64"))
    return entry.endswith(("site-packages", "dist-packages")) or any(map(Path(entry).is_relative_to, own))


def _environment(settings: Settings, move: _Mover) -> dict[str, str]:
    """The variables to set for an agent, since ssh passes none on."""
    passed = {
        name: os.pathsep.join(map(move, value.split(os.pathsep)))
        for name, value in os.environ.items()
        if name in _PASSED_ON or name.startswith("PYTEST_")
    }
    return passed | dict(settings.remote_env)


def flags_for(target: Target, name: str) -> list[str]:
    """The flags with which a run would use only this machine."""
    given = target.given
    if given.engine == "slurm":
        return ["--outlast-slurm=1", f"--outlast-srun=--nodelist={name}"]
    flags = {
        given.engine: shlex.join(given.words) or "env",
        "remote-dir": given.folder,
        "remote-python": given.python,
    }
    variables = [f"--outlast-remote-env={name}={value}" for name, value in given.environment]
    return [*(f"--outlast-{flag}={value}" for flag, value in flags.items() if value), *variables]
