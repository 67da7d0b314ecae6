"""Tracebacks and output for the ledger, within its limit."""

from pathlib import Path

import pytest

from outlast._ledger.history import MOST_TEXT, Failure
from outlast._pytest.common.output import cut_text

_GENEROUS, _SPARING = 30_000, 1500  # characters of one traceback, or of one attempt's output


class Texts:
    """The texts that have yet to be written. Once half of a run's allowance has gone, each is cut shorter."""

    def __init__(self, root: Path) -> None:
        self._root = f"{root}/" if root.name else ""  # left out of tracebacks, since reports are published
        self.failures: dict[int, Failure] = {}
        self.errors: dict[str, str] = {}
        self._room = MOST_TEXT // 2

    @property
    def full(self) -> bool:
        return self._room <= 0

    def add_failure(self, sequence: int, reports: list[pytest.TestReport]) -> None:
        failed = [report for report in reports if report.failed]
        crash = getattr(failed[0].longrepr, "reprcrash", None) if failed else None
        tracebacks = (
            report.longreprtext if report.when == "call" else f"In {report.when}:\n{report.longreprtext}"
            for report in failed
        )
        # Each phase's report repeats the output of those before.
        sections = dict.fromkeys(tuple(section) for report in reports for section in report.sections)
        output = "\n".join(f"--- {title} ---\n{text}" for title, text in sections)
        place = storable(f"{crash.path}:{crash.lineno}") if crash else ""
        self.failures[sequence] = Failure(
            place, self._fit("\n\n".join(tracebacks).replace(self._root, "")), self._fit(output)
        )

    def add_error(self, subject: str, text: str) -> None:
        if not self.full:
            self.errors[storable(subject)] = self._fit(text.replace(self._root, ""))

    def clear(self) -> None:
        self.failures, self.errors = {}, {}

    def _fit(self, text: str) -> str:
        most = _GENEROUS if self._room > MOST_TEXT // 4 else _SPARING
        text = storable(cut_text(text, most, "\n[... cut, to keep the ledger small ...]\n")).replace(
            "\0", "\\x00"
        )
        self._room -= len(text)
        return text


def storable(text: str) -> str:
    """The text with lone surrogates escaped. File names and messages may hold them, and SQLite refuses them."""
    return text.encode(errors="backslashreplace").decode()
