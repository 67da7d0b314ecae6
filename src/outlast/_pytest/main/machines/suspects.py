"""Finding a test that takes machines down, without blaming one that was only nearby.

A machine that dies cannot say what it was running, and its last word may be many quick tests old. So the tests that it
may have been running are run again one at a time, each with a machine to itself. Only a loss there counts against one.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from outlast._pytest.engine.model import Test
from outlast._scheduler.lanes import blocks
from outlast._scheduler.model import Unit

# Running alone wastes a machine, and most losses are no test's doing. These are the seconds that a loss may cost so.
_FOR_THOSE_IN_FLIGHT = 600.0
_FOR_THOSE_NEXT = 5.0
_OVERHEAD = 0.05  # of running one alone


class Suspects:
    def __init__(self) -> None:
        self._lost: dict[Test, list[str]] = {}  # the machines that were lost while they held it
        self._alone: set[Test] = set()
        self._in_flight: Counter[Test] = Counter()

    def culprit(self, held: Sequence[Unit[Test]]) -> tuple[Test, list[str]] | None:
        """If a lost machine held one suspect alone, returns that test and the machines lost with it before."""
        if len(held) == 1 and (test := held[0].payload) in self._alone:
            return test, self._lost[test]
        return None

    def choose(
        self, machine: str, held: Sequence[Unit[Test]], in_flight: Mapping[Test, float], usual: float
    ) -> list[list[Unit[Test]]]:
        """Chooses the tests that are to run alone. The likeliest comes last, since it may take the last machine.

        `in_flight` says how long each had been running, and `usual` is the seconds that a test takes in this run.
        """
        ordered = sorted(held, key=lambda unit: unit.rank)
        if ordered and all(unit.payload in self._alone for unit in ordered):  # a group: which of them was it?
            chosen = [[unit] for unit in reversed(ordered)]
        else:
            chosen = self._nearest(ordered, in_flight, usual)[::-1]
        for unit in ordered:
            self._lost.setdefault(unit.payload, []).append(machine)
        self._in_flight.update(list(in_flight))
        self._alone.update(unit.payload for block in chosen for unit in block)
        return chosen

    def _nearest(
        self, ordered: Sequence[Unit[Test]], in_flight: Mapping[Test, float], usual: float
    ) -> list[list[Unit[Test]]]:
        # A worker runs neighbours, so the next to start are those just behind one that was running, or a gap.
        candidates, distance, last_rank = [], 0, -1
        for block in blocks(ordered):
            running = any(unit.payload in in_flight for unit in block)
            distance = 0 if running else distance + 1 if block[0].rank == last_rank + 1 else 1
            last_rank = block[-1].rank
            candidates.append((distance, block))
        budgets, chosen = [_FOR_THOSE_IN_FLIGHT, _FOR_THOSE_NEXT], []
        for distance, block in sorted(candidates, key=lambda each: each[0]):
            tests = [unit.payload for unit in block]
            seconds = _OVERHEAD + sum(max(test.seconds, usual, in_flight.get(test, 0)) for test in tests)
            # Whatever it costs, or else a slow test could take down every machine in turn.
            again = any(self._in_flight[test] and test in in_flight for test in tests)
            if seconds <= budgets[bool(distance)]:
                budgets[bool(distance)] -= seconds
            elif not (again or any(len(self._lost.get(test, ())) > 1 for test in tests)):
                continue
            chosen.append(block)
        return chosen
