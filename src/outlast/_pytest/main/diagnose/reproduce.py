"""The summary's words on a diagnosis, with the command that shows the failure again."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.main.model import Finding, Test
from outlast._pytest.main.settings import Settings

# Flags that choose, order, repeat or record tests: the command must not do those, nor overwrite the run's files.
_DROPPED = re.compile(
    r"-n.*|-[xd]|--(outlast(-(jobs|recycle|max-rss|batch-size|retries|fail-on-flaky|keep-together|(device-)?resource"
    r"|diagnose|shard|timings|only|resume|state|debug|slurm|ssh|remote))?|tx"
    r"|numprocesses|dist|maxprocesses|reruns|forked|exitfirst|maxfail|lf|last-failed|ff"
    r"|failed-first|nf|new-first|sw|stepwise|cache-clear|junit-?xml|html|report-log|cov(-[a-z-]+)?)(=.*)?",
    re.DOTALL,
)


def describe(
    config: pytest.Config, settings: Settings, adapters: Sequence[Adapter], victim: Test, finding: Finding
) -> Iterator[str]:
    names = " and ".join(test.item.nodeid for test in finding.culprits)
    words = {
        "broken": "fails alone in a fresh worker",
        "polluted": f"fails after {names}{' together' * (len(finding.culprits) > 1)}",
        "contended": f"fails beside {names}",
        "unexplained": finding.remark or "no experiment made it fail again",
    }
    where = f" (on {finding.machine})" if finding.machine else ""
    yield f"{finding.cause.upper()} {victim.item.nodeid} - {words[finding.cause]}{where}"

    def command(tests: Sequence[Test], jobs: int = 1) -> str:
        # Retries that a marker or the configuration asks for must not turn the failure into exit 0.
        ours = [*finding.flags, f"--outlast-jobs={jobs}", "--outlast-recycle=never"]
        ours += ["--outlast-retries=0", "--outlast-fail-on-flaky"] if victim.retries else []
        ours += ["--outlast-keep-together=none"] * (settings.keep_together != "none")
        theirs = [word for adapter in adapters for word in adapter.reproduction_arguments()]
        # Not as paths: importing another module may be what breaks the test, and a hook may reorder them.
        ours += [f"--outlast-only={test.item.nodeid}" for test in tests]
        return shlex.join([*_program(), *_kept_arguments(config), *theirs, *ours])

    if finding.cause != "contended":
        yield f"    {command([*finding.culprits, victim])}"
    elif not finding.head_start:
        yield f"    {command([*finding.culprits, victim], jobs=2)}"
    else:
        pause = f"sleep {abs(finding.head_start):g}; "
        rival, own = pause * (finding.head_start < 0), pause * (finding.head_start > 0)
        yield f"    ( ({rival}{command(finding.culprits)}) & {own}{command([victim])}; code=$?; wait; exit $code)"


def _program() -> list[str]:
    """`python -m pytest` puts the current folder on the path and `pytest` does not, so keep to the one used."""
    return (
        [sys.argv[0]] if Path(sys.argv[0]).name in ("pytest", "py.test") else [sys.executable, "-m", "pytest"]
    )


def _kept_arguments(config: pytest.Config) -> list[str]:
    kept: list[str] = []
    dropping = False
    for word in config.invocation_params.args:
        if word.startswith("-"):
            dropping = bool(_DROPPED.fullmatch(word)) or word == "--"
        # After a dropped flag, a plain word is its value or a path.
        if not dropping or word in (config.option.file_or_dir or ()):
            kept.append(word)
    return kept
