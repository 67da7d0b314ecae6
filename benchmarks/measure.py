"""What every benchmark shares: a clean environment, timing in turns, and the rows of the table."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(sys.executable).parent
ROUNDS = int(os.environ.get("BENCHMARK_ROUNDS", "5"))


@dataclass(frozen=True)
class Rounds:
    """A figure from each round. Two are divided round by round, so that the machine's drift cancels."""

    values: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __truediv__(self, other: "Rounds | float") -> "Rounds":
        divisors = other.values if isinstance(other, Rounds) else [other] * len(self.values)
        return Rounds(tuple(value / divisor for value, divisor in zip(self.values, divisors, strict=True)))

    def __rmul__(self, factor: float) -> "Rounds":
        return Rounds(tuple(factor * value for value in self.values))

    def __format__(self, spec: str) -> str:
        return format(self.median, spec)


@dataclass
class Row:
    """One line of the table. `value`, or its median, is to be at most `target`; a row with no target only informs."""

    work: str
    value: float | Rounds
    unit: str  # such as "of xdist" or "s"
    target: float | None = None
    detail: str = ""

    @property
    def missed(self) -> bool:
        value = self.value.median if isinstance(self.value, Rounds) else self.value
        return self.target is not None and value > self.target

    @property
    def spread(self) -> str:
        if not isinstance(self.value, Rounds) or len(values := self.value.values) == 1:
            return ""
        return f"{min(values):.3g} to {max(values):.3g} in {len(values)}"


def environment(**extra: str) -> dict[str, str]:
    # Without cached bytecode, peers that start more interpreters would be handicapped.
    dropped = ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "PYTEST_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return kept | {"PATH": f"{SCRIPTS}{os.pathsep}{kept['PATH']}"} | extra


def seconds(argv: Sequence[str | Path], cwd: Path, codes: Sequence[int] = (0,), **env: str) -> float:
    """The wall time of a command, which must exit with one of `codes`."""
    log = cwd / "benchmark.log"
    with log.open("wb") as output:
        start = time.perf_counter()
        code = subprocess.call(
            argv, cwd=cwd, env=environment(**env), stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        elapsed = time.perf_counter() - start
    if code not in codes:
        raise RuntimeError(f"{argv} exited {code}:\n{log.read_text(errors='replace')[-3000:]}")
    return elapsed


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, Rounds]:
    """Measure the contenders in turns, so that a drifting machine treats them alike."""
    samples = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: Rounds(tuple(sample[name] for sample in samples)) for name in contenders}


def repeated(measure: Callable[[], float], rounds: int = ROUNDS) -> Rounds:
    return Rounds(tuple(measure() for _ in range(rounds)))
