"""The summary's words on a diagnosis, with the command that shows the failure again."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

from outlast._pytest.compat import internals
from outlast._pytest.compat.plugins import Adapter
from outlast._pytest.engine.model import Finding, Test

# Flags that choose, order, repeat or record tests: the command must not do those, nor overwrite the run's files.
_DROPPED = re.compile(
    r"-n.*|-[xd]|-q+|--(tb|outlast(-(quarantine|jobs|recycle|max-rss|batch-size|retries|fail-on-flaky|keep-together|(device-)?resource"
    r"|diagnose|stress|affected|why|watch|shard|timings|only|resume|debug|slurm|ssh|remote))?|tx"
    r"|numprocesses|dist|maxprocesses|reruns|forked|exitfirst|maxfail|lf|last-failed|ff"
    r"|failed-first|nf|new-first|sw|stepwise|cache-clear|junit-?xml|html|report-log|cov(-[a-z-]+)?)(=.*)?",
    re.DOTALL,
)


def describe(victim: Test, finding: Finding) -> str:
    names = " and ".join(test.item.nodeid for test in finding.culprits)
    together = " together" if len(finding.culprits) > 1 else ""
    words = {
        "broken": "fails alone in a fresh worker",
        "polluted": f"fails after {names}{together}",
        "contended": f"fails beside {names}",
        "unexplained": finding.remark or "no experiment made it fail again",
    }
    where = f" (on {finding.machine})" if finding.machine else ""
    return f"{finding.cause.upper()} {victim.item.nodeid} - {words[finding.cause]}{where}"


def rerun(config: pytest.Config, adapters: Sequence[Adapter]) -> list[str]:
    """The run's command, less all that chooses or records tests."""
    theirs = [word for adapter in adapters for word in adapter.reproduction_arguments()]
    return [*_program(), *_kept_arguments(config), *theirs]


def reproduction(config: pytest.Config, adapters: Sequence[Adapter], victim: Test, finding: Finding) -> str:
    """The shortest command that shows a failure again. A flag is in it only if the configuration may undo it."""
    keys = ("outlast_retries", "outlast_diagnose", "outlast_keep_together", "outlast_quarantine")
    set_in_ini = [key for key in keys if internals.ini_value(config, key)]
    standing = " ".join([*config.getini("addopts"), os.environ.get("PYTEST_ADDOPTS", ""), *set_in_ini])
    marked = any(
        marker.name == "flaky" or "retries" in marker.kwargs for marker in victim.item.iter_markers()
    )
    retried = (
        marked
        or re.search("retries|reruns|diagnose", standing)
        or config.pluginmanager.has_plugin("rerunfailures")
    )

    def command(tests: Sequence[Test], jobs: int = 1) -> str:
        is_needed = {
            f"--outlast-jobs={jobs}": len(tests) > 1,
            "--outlast-recycle=never": len(tests) > jobs,
            "--outlast-fail-on-flaky": retried,  # or a retry could turn the failure into exit 0
            "--outlast-keep-together=none": jobs > 1 and re.search("together|dist", standing),
            f"--outlast-quarantine={os.devnull}": victim.quarantined and "quarantine" in standing,
        }
        ours = [*finding.flags, *(flag for flag, needed in is_needed.items() if needed)]
        # Not as paths: importing another module may be what breaks the test, and a hook may reorder them.
        ours += [f"--outlast-only={test.item.nodeid}" for test in tests]
        return shlex.join([*rerun(config, adapters), *ours])

    if not finding.head_start:
        return command([*finding.culprits, victim], jobs=2 if finding.cause == "contended" else 1)
    # A pipe runs both at once, waits for both, and has the victim's output and exit code.
    rival, own = command(finding.culprits), command([victim])
    if finding.head_start < 0:
        return f"(sleep {-finding.head_start:g}; {rival}) | {own}"
    return f"{rival} | (sleep {finding.head_start:g}; {own})"


def _program() -> list[str]:
    """The words that started pytest. `python -m pytest` puts the current folder on the path, and `pytest` does not."""
    script = Path(sys.argv[0]).name in ("pytest", "py.test")
    path = Path(sys.argv[0] if script else sys.executable)
    program = path.name if shutil.which(path.name) == str(path) else str(path)
    return [program] if script else [program, "-m", "pytest"]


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
