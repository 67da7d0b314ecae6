"""Flags and ini keys, read and checked."""

import contextlib
import importlib.machinery
import math
import os
import re
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import pytest

from outlast._pytest.compat import internals, replaced
from outlast._pytest.options import NOTICE_AFTER, Machine, key_of
from outlast._system import gpus
from outlast._system.quantities import Shard, parse_amount, parse_duration, parse_shard, parse_size

T = TypeVar("T")


class Devices(NamedTuple):
    variable: str
    names: list[str]  # none if they are all that the driver lists
    listed: bool  # in the flag, and not taken from the variable

    def environment(self, slot: int) -> dict[str, str]:
        """The variables that leave a slot's worker with its one device."""
        return self._showing([self.names[slot % len(self.names)]])

    @property
    def distinct(self) -> int:
        return len(set(filter(None, self.names)))

    def for_ranks(self, slots: Sequence[int]) -> dict[str, str]:
        """The variables that leave a test's ranks with a device each: their slots', unless that is one twice."""
        own = [self.names[slot % len(self.names)] for slot in slots]
        return self._showing(list(dict.fromkeys([*own, *self.names]))[: len(slots)])

    def _showing(self, names: Sequence[str]) -> dict[str, str]:
        filters = gpus.AMD_FILTERS if self.variable == gpus.AMD and any(names) else ()
        places = ",".join(map(str, range(len(names))))
        return {self.variable: ",".join(names)} | {each: places for each in filters if os.environ.get(each)}


class StressLimit(NamedTuple):
    runs: float = math.inf  # of each test
    seconds: float = math.inf


@dataclass(frozen=True)
class Settings:
    jobs: int | None  # None is auto
    threads: int | Literal["auto"] | None
    recycle: str
    recycle_given: bool  # and so goes before keeping a group in one worker
    max_rss: int | None
    batch_size: int | None
    timeout: float  # 0 is none
    func_only: bool
    collect_timeout: float  # 0 is none
    memory_limit: int  # 0 is none
    retries: int
    fail_on_flaky: bool
    stress: StressLimit | None
    quarantine: Path | None
    max_output: int
    keep_together: str
    start: str
    runner_prefix: list[str]
    resources: Mapping[str, float]
    devices: Devices | None
    device_resources: Mapping[str, float]
    mpiexec: Sequence[str]
    share_fixtures: list[str]
    diagnose: bool
    machines: list[Machine]  # none for a run on this one
    srun: list[str]
    remote_dir: str | None
    remote_python: str | None
    remote_env: list[tuple[str, str]]
    lost_after: float
    shard: Shard | None
    timings: Path | None
    only: list[str]
    resume: bool
    why: bool
    state: Path | None
    debug: Path | None
    serial: str
    strays: str
    diagnose_budget: float
    notice_after: float
    stepwise: bool  # it skips all before the failure next time, so all of those must have run
    retry_at_once: bool  # since a failure can stop the run
    limits: replaced.Limits


def read_settings(config: pytest.Config, in_agent: bool = False) -> Settings:
    """Read and check every setting. Our flag wins over another plugin's, which wins over our ini key."""
    theirs, limits = replaced.as_our_flags(config), replaced.read_limits(config)

    def given(name: str) -> tuple[str, object]:
        key = key_of(name)
        if (value := getattr(config.option, key, None)) is not None:
            return f"--outlast-{name}", value
        return theirs.get(name) or (key, internals.ini_value(config, key))

    def parsed(source: str, text: object, parse: Callable[[str], T]) -> T:
        try:
            return parse(str(text).strip())
        except ValueError as error:
            raise pytest.UsageError(f"{source}: {error}") from None

    def one(name: str, parse: Callable[[str], T], default: T) -> T:
        source, value = given(name)
        return default if value == "" and source == key_of(name) else parsed(source, value, parse)

    def many(name: str, parse: Callable[[str], T]) -> list[T]:
        key = key_of(name)
        in_ini = [parsed(key, each, parse) for each in internals.ini_value(config, key)]
        return in_ini + [parsed(f"--outlast-{name}", each, parse) for each in config.getoption(key) or ()]

    def path(name: str) -> Path | None:
        base = config.invocation_params.dir if config.getoption(key_of(name)) else config.rootpath
        return one(name, lambda text: base / os.path.expanduser(text), None)  # noqa: PTH111

    def named_machines() -> list[Machine]:
        flagged = any(config.getoption(key_of(name)) is not None for name in ("slurm", "ssh", "remote"))
        if not flagged and getattr(config.option, "tx", None):
            return replaced.machines(config)
        found = []
        for name, parse in (("slurm", _nodes), ("ssh", _words), ("remote", _words)):
            # Machines in the ini file are a default, which any of the flags replaces.
            source, value = (f"--outlast-{name}", config.getoption(key_of(name))) if flagged else given(name)
            texts = value if isinstance(value, list) else [value]
            if value is None or not (value or flagged):
                texts = []
            found += [Machine(name, parsed(source, text, parse)) for text in texts]
        return found

    # Programs and devices are looked for on the machine that runs the tests.
    machines = [] if in_agent else named_machines()
    stepwise = bool(getattr(config.option, "stepwise", False))
    diagnose = bool(given("diagnose")[1])
    together = str if given("keep-together")[0] == "--dist" else _choice("none", "class", "module")
    settings = Settings(
        jobs=one("jobs", lambda text: None if text == "auto" else parse_count(text, 1), None),
        threads=one("threads", _threads, None),
        recycle=one("recycle", _choice("failure", "always", "never"), "failure"),
        recycle_given=given("recycle")[1] != "",
        max_rss=one("max-rss", _positive_size, None),
        batch_size=one("batch-size", lambda text: parse_count(text, 1), None),
        timeout=one("timeout", parse_duration, 0.0),
        func_only=limits.func_only and given("timeout")[0] == "--timeout",
        collect_timeout=one("collect-timeout", parse_duration, 0.0),
        memory_limit=one("memory-limit", parse_size, 0),
        retries=max(one("retries", parse_count, 0), int(diagnose)),
        fail_on_flaky=bool(given("fail-on-flaky")[1]),
        stress=one("stress", _stress, None),
        quarantine=None if in_agent else path("quarantine"),
        max_output=one("max-output", _positive_size, 10_000_000),
        keep_together=one("keep-together", together, "none"),
        start=one("start", _choice("auto", "fork", "preload", "spawn"), "auto"),
        runner_prefix=one("runner-prefix", shlex.split if machines else _command, []),
        resources=dict(many("resource", _resource)),
        devices=None if machines else one("devices", _devices, None),
        device_resources=dict(many("device-resource", _resource)),
        mpiexec=one("mpiexec", _words, ("mpiexec",)),
        share_fixtures=list(dict.fromkeys(many("share-fixture", str))),
        diagnose=diagnose,
        machines=machines,
        srun=[word for words in many("srun", shlex.split) for word in words],
        remote_dir=one("remote-dir", str, None),
        remote_python=one("remote-python", str, None),
        remote_env=many("remote-env", _variable) if machines else [],
        lost_after=one("lost-after", _lost_after, 30.0),
        shard=one("shard", parse_shard, None),
        timings=path("timings"),
        only=list(dict.fromkeys(many("only", str))),
        resume=bool(given("resume")[1]),
        why=bool(given("why")[1]),
        state=path("state"),
        debug=path("debug"),
        serial=one("serial", _choice("before", "after"), "after"),
        strays=one("strays", _choice("end", "keep"), "end"),
        diagnose_budget=one("diagnose-budget", parse_duration, 300.0),
        notice_after=one("notice-after", parse_duration, NOTICE_AFTER),
        stepwise=stepwise,
        retry_at_once=bool(config.option.maxfail) or stepwise,
        limits=limits,
    )
    if settings.runner_prefix and settings.start in ("fork", "preload"):
        raise pytest.UsageError(
            f"--outlast-runner-prefix needs spawned workers; drop --outlast-start {settings.start}"
        )
    if settings.stress and (settings.machines or settings.resume):
        raise pytest.UsageError("--outlast-stress runs on this machine alone, and cannot be resumed")
    return settings


def parse_count(text: str, least: int = 0) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
        raise ValueError(f"{text!r} is not a whole number from {least} up")
    return int(text)


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return parse


def _threads(text: str) -> int | Literal["auto"]:
    return "auto" if text.lower() == "auto" else parse_count(text, 1)


def _stress(text: str) -> StressLimit:
    with contextlib.suppress(ValueError):
        if text.isdecimal():
            return StressLimit(runs=parse_count(text, 1))
        if text[-1:].isalpha() and (seconds := parse_duration(text)):
            return StressLimit(seconds=seconds)
    raise ValueError(f"{text!r} is neither a number of runs, such as 200, nor a time, such as 10m")


def _positive_size(text: str) -> int:
    if not (size := parse_size(text)):
        raise ValueError("the size must be above zero")
    return size


def _command(text: str) -> list[str]:
    words = shlex.split(text)
    if words and not shutil.which(words[0]):
        raise ValueError(f"there is no program {words[0]!r}")
    return words


def _words(text: str) -> tuple[str, ...]:
    if not (words := shlex.split(text)):
        raise ValueError("it is empty")
    return tuple(words)


def _nodes(text: str) -> tuple[str, ...]:
    return ("auto" if text.lower() == "auto" else str(parse_count(text, 1)),)


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name.isidentifier():
        raise ValueError(f"{text!r} is not NAME or NAME=VALUE")
    if not equals and name not in os.environ:
        raise ValueError(f"{name} is not set here; give it a value, as in {name}=1")
    return name, value if equals else os.environ[name]


def _lost_after(text: str) -> float:
    if (seconds := parse_duration(text)) < 1:
        raise ValueError("it must be at least 1s")
    return seconds


def _resource(text: str) -> tuple[str, float]:
    name, equals, amount = text.partition("=")
    if not name.strip() or not equals:
        raise ValueError(f"{text!r} is not NAME=AMOUNT, such as vram=8GiB")
    return name.strip(), parse_amount(amount)


def _devices(text: str) -> Devices:
    variable, equals, listed = text.partition("=")
    if not variable.isidentifier():
        raise ValueError(f"{text!r} is not VAR or VAR=a,b, such as CUDA_VISIBLE_DEVICES=2,3")
    if not equals and variable not in os.environ:
        if can_find_devices(variable):
            return Devices(variable, [], listed=False)
        other_way = ", or install nvidia-ml-py to have them found" if variable == gpus.NVIDIA else ""
        raise ValueError(f"{variable} is not set; list the devices, as in {variable}=0,1{other_way}")
    names = (listed if equals else os.environ[variable]).split(",")
    # An empty list hides every device from the tests, as it does without outlast.
    return Devices(variable, [name.strip() for name in names if name.strip()] or [""], bool(equals))


def can_find_devices(variable: str) -> bool:
    if variable != gpus.NVIDIA:
        return variable in (gpus.AMD, gpus.INTEL)
    # Not by name alone: a suite may have put a mock of it among the imported modules.
    return importlib.machinery.PathFinder.find_spec("pynvml") is not None
