"""Making one attempt of the attempts of a test's ranks. Its reports are those of the rank that explains it best."""

import copy
import dataclasses
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from outlast._pytest.common.output import Sections, cut_sections
from outlast._pytest.compat import reporters
from outlast._pytest.engine.model import Attempt
from outlast._pytest.ipc.messages import UNEXPECTED_PASS, Details, Report
from outlast._scheduler.model import Outcome

# What gloo, NCCL, PyTorch's store and plain sockets raise in a rank whose peer has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Connection was likely closed|Broken pipe|DistNetworkError|ncclRemoteError"
)
_MPI_ABORT = re.compile(r"(?:MPI_Abort\(.*\) - process|MPI_ABORT was invoked on rank) (\d+)")
_TIME_TO_HEAR_OF_A_DEATH = 0.5  # seconds; a peer's connection may close that much sooner


@dataclasses.dataclass
class RankResult:
    number: int
    attempt: Attempt | None = None
    # As far as they were known at `trouble_at`.
    reports: list[Report] = dataclasses.field(default_factory=list)
    trouble_at: float | None = None  # when it was seen to fail, skip, die or run over a limit
    stacks: str | None = None  # if it was ended for another rank's sake
    was_left_waiting: bool = False  # and was ended for that, long after another rank had finished

    @property
    def reports_raised(self) -> list[Report]:
        return [
            report
            for report in self.reports
            if _has_raised(report)
            and (self.attempt or not reporters.subtest_of(report))  # a test goes on after a subtest
        ]

    @property
    def has_raised(self) -> bool:
        return bool(self.reports_raised)

    @property
    def has_skipped(self) -> bool:
        return any(map(_is_skip, self.reports))

    @property
    def lost_a_peer(self) -> bool:
        return any(map(_has_lost_a_peer, self.reports_raised[:1]))

    @property
    def is_lost(self) -> bool:
        return self.attempt is not None and self.attempt.outcome is Outcome.LOST

    @property
    def final_reports(self) -> list[Report]:
        """Those of its attempt. After a failure or a skip, it is no error that the teardown misses the other ranks."""
        reports = self.attempt.full_reports if self.attempt else []
        if any(_has_raised(each) or _is_skip(each) for each in reports[:-1]) and _has_lost_a_peer(
            reports[-1]
        ):
            return [*reports[:-1], reports[-1] | {"outcome": "passed", "longrepr": None}]
        return reports

    @property
    def failures(self) -> list[Report]:
        return list(filter(_is_failure, self.final_reports))


def _is_skip(report: Report) -> bool:
    return report["outcome"] == "skipped" and "wasxfail" not in report and not reporters.subtest_of(report)


def _is_failure(report: Report) -> bool:
    return report["outcome"] == "failed" and not str(report["longrepr"]).startswith(UNEXPECTED_PASS)


def _is_expected_failure(report: Report) -> bool:
    return report["outcome"] == "skipped" and "wasxfail" in report


def _has_raised(report: Report) -> bool:
    return _is_failure(report) or _is_expected_failure(report)


def _has_lost_a_peer(report: Report) -> bool:
    # Only an exception's message counts: the text of a death or a timeout holds stacks.
    is_an_exception = isinstance(report["longrepr"], dict)
    return is_an_exception and bool(_LOST_PEER.search(reporters.message_of(report)))


def combine(ranks: Sequence[RankResult], max_output: int) -> Attempt | None:
    attempts = [rank.attempt for rank in ranks if rank.attempt]
    if not attempts:
        return None
    lead, outcome = _choose_lead(ranks)
    assert lead.attempt
    reports = copy.deepcopy(lead.final_reports)
    output = cut_sections(_output(ranks), max_output)
    properties = [
        pair for rank in ranks for last in rank.final_reports[-1:] for pair in last["user_properties"]
    ]
    for report in reports:
        if not reporters.subtest_of(report):
            is_last = report["when"] == "teardown"
            report["sections"] = [each for each in output if is_last or "teardown" not in each[0]]
            report["user_properties"] = _distinct(properties)
    _say_what_became_of_the_ranks(reports, lead, ranks)
    started = min(each.started for each in attempts)
    peaks = [each.peak for each in attempts if each.peak is not None]
    return dataclasses.replace(
        lead.attempt,
        outcome=outcome,
        reports=reports,
        started=started,
        seconds=max(each.started + each.seconds for each in attempts) - started,
        peak=max(peaks, default=None),  # of one rank, as `needs` are
        grown=max(each.grown for each in attempts),
        vram=max((each.vram for each in attempts if each.vram), default=None),
        details=_add_details(
            lead.attempt.details, [each.details for each in attempts if each is not lead.attempt]
        ),
    )


def _say_what_became_of_the_ranks(
    reports: list[Report], lead: RankResult, ranks: Sequence[RankResult]
) -> None:
    """Add it to the first failure in the leading rank's `reports`, or to the reason of their skip."""
    heading = f"rank {lead.number} of {len(ranks)} failed first"
    if lead.was_left_waiting:
        heading = (
            f"rank {lead.number} of {len(ranks)} seems to wait for a rank that has finished. "
            "If it only needs longer, give the test a timeout."
        )
    others = [_account(rank, lead) for rank in ranks if rank is not lead]
    ended = ", ".join(
        f"rank {rank.number}" for rank in ranks if rank.stacks is not None and not rank.has_skipped
    )
    for report in reports:
        if report["outcome"] == "failed":
            reporters.annotate_failure(report, f"rank {lead.number}: ", heading, others)
            heading, others = "", []
        elif _is_skip(report) and ended:
            path, line, reason = report["longrepr"]
            report["longrepr"] = path, line, f"{reason} (in rank {lead.number}, which ended {ended})"


def _choose_lead(ranks: Sequence[RankResult]) -> tuple[RankResult, Outcome]:
    """The rank whose result is the test's, and the test's outcome. It passes only if every rank has."""
    attempts = {rank.number: rank.attempt for rank in ranks if rank.attempt}
    failed = [rank for rank in ranks if rank.failures]
    expected = [rank for rank in ranks if any(map(_is_expected_failure, rank.final_reports))]
    skipped = [rank for rank in ranks if any(map(_is_skip, rank.final_reports))]
    is_excused = (expected or skipped) and all(rank.lost_a_peer for rank in failed)
    if failed and not is_excused:
        lead = _first_to_fail(failed)
        return lead, attempts[lead.number].outcome
    if expected or skipped:
        return [*expected, *skipped][0], Outcome.PASSED
    for number, attempt in attempts.items():
        if attempt.failed:  # it has passed, against a strict xfail
            return ranks[number], attempt.outcome
    lead = ranks[max(attempts, key=lambda number: attempts[number].called_exit)]
    passed = sum(attempt.outcome is Outcome.PASSED for attempt in attempts.values())
    return lead, Outcome.PASSED if passed == len(ranks) else Outcome.CANCELLED


def _first_to_fail(failed: Sequence[RankResult]) -> RankResult:
    texts = (f"{report['longrepr']} {report['sections']}" for rank in failed for report in rank.final_reports)
    aborter = _MPI_ABORT.search("\n".join(texts)) if any(rank.is_lost for rank in failed) else None
    earliest = min(rank.trouble_at or 0 for rank in failed)

    def order(rank: RankResult) -> tuple[bool, bool, bool, float]:
        heard = rank.trouble_at or 0
        died_first = not rank.has_raised or rank.is_lost
        died_first &= heard < earliest + _TIME_TO_HEAR_OF_A_DEATH
        # A rank that has raised knows when, more exactly than the main process does.
        stop = rank.failures[0]["stop"]
        has_aborted = bool(aborter and int(aborter[1]) == rank.number)
        return not has_aborted, rank.lost_a_peer, not died_first, heard if died_first else stop

    return min(failed, key=order)


def _account(rank: RankResult, lead: RankResult) -> tuple[str, str]:
    """A title and a text on what became of one of the other ranks."""
    name = f"rank {rank.number}"
    if rank.lost_a_peer and not lead.lost_a_peer:
        return f"{name} then lost its connection", reporters.brief_text_of(rank.reports_raised[0])
    if texts := list(map(reporters.text_of, rank.failures)):
        if texts == list(map(reporters.text_of, lead.failures)):
            return f"{name} failed in the same way", ""
        return f"{name} failed too", "\n\n".join(texts)
    if rank.attempt is None:
        return f"{name} was ended before it had begun the test", rank.stacks or ""
    if rank.attempt.outcome is not Outcome.PASSED and not rank.attempt.failed:
        return f"{name} was still running, and was ended", rank.stacks or ""
    for report in rank.final_reports:
        if report["outcome"] == "skipped" and not reporters.subtest_of(report):
            return (
                f"{name} {'failed as expected' if 'wasxfail' in report else 'skipped'}",
                reporters.message_of(report),
            )
    return f"{name} passed", ""


def _output(ranks: Sequence[RankResult]) -> Sections:
    """All ranks' captured output, with the rank before each line."""
    texts: dict[str, list[str]] = defaultdict(list)
    for rank in ranks:
        for last in rank.final_reports[-1:]:
            for title, text in last["sections"]:
                texts[title] += (f"[rank {rank.number}] {line}\n" for line in text.splitlines())
    return [(title, "".join(lines)) for title, lines in texts.items()]


def _add_details(lead: Details | None, others: Sequence[Details | None]) -> Details | None:
    """The leading rank's details, with each list extended by what only the other ranks have."""
    if not (lead or any(others)):
        return None
    whole = copy.copy(lead) or Details()
    for details in filter(None, others):
        for name, value in vars(details).items():
            if isinstance(value, list) and name != "fixtures":  # the ranks set those up at the same time
                setattr(whole, name, _distinct([*getattr(whole, name), *value]))
    return whole


def _distinct(values: list[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())
