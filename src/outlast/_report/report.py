"""`outlast report`: which ledger is meant, and where its reports may go."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from outlast._campaign.config.campaign import Campaign
from outlast._campaign.config.folder import MergedFolder, StateFolder
from outlast._ledger.campaign.merging import merge
from outlast._ledger.history import FILE_NAME
from outlast._report.campaign import exports as campaign_exports
from outlast._report.campaign import pages as campaign_pages
from outlast._report.campaign import summary as campaign_summary
from outlast._report.campaign.results import Results
from outlast._report.site import INDEX, Site
from outlast._report.suite import exports as suite_exports
from outlast._report.suite import pages as suite_pages
from outlast._report.suite import summary as suite_summary
from outlast._report.suite.runs import Runs
from outlast._system.errors import BadInput
from outlast._system.files import write_output

R = TypeVar("R")
_Export = Callable[[R, Path], None]

_IN_PYTESTS_CACHE = Path(".pytest_cache/d/outlast")


class Outputs(NamedTuple):
    html: Path | None
    junit: Path | None
    csv: Path | None
    markdown: Path | None

    def check(self, *sources: Path) -> None:
        taken = {os.path.realpath(path): "what the report is made from" for path in sources}
        for flag, path in self._asdict().items():
            if path and (other := taken.setdefault(os.path.realpath(path), f"--{flag}")) != f"--{flag}":
                raise BadInput(f"--{flag}: {path} is also {other}")

    def write(
        self,
        results: R,
        junit: _Export[R],
        csv: _Export[R],
        summary: Callable[[R], Iterable[str]],
        pages: Callable[[R, Site], None],
    ) -> Iterator[Path]:
        """Yields each file once it is written."""
        for path, export in ((self.junit, junit), (self.csv, csv)):
            if path:
                export(results, path)
                yield path
        if self.markdown:
            write_output(self.markdown, (f"{line}\n".encode() for line in summary(results)))
            yield self.markdown
        if self.html:
            pages(results, site := Site(self.html))
            site.remove_stale()
            yield self.html / INDEX


def find_pytest_ledger(state: Path | None, default_file: Path) -> Path | None:
    """The folder that is meant when no campaign file is named, unless that is the default campaign's."""
    if state is None:
        state = None if default_file.exists() else _IN_PYTESTS_CACHE
    elif not (state / FILE_NAME).exists() and not StateFolder(state).ledger.exists():
        raise BadInput(f"--state: {state} holds no ledger, of pytest or of a campaign")
    return state if state and (state / FILE_NAME).exists() else None


def report_campaign(campaign: Campaign, outputs: Outputs, states: Sequence[Path]) -> Iterator[Path]:
    """`states` are the folders that --state named. Several are read together."""
    folders = [StateFolder(root) for root in dict.fromkeys(state.resolve() for state in states)]
    for folder in folders:
        # A mistyped folder would otherwise make a report in which nothing has failed.
        if not folder.ledger.exists():
            hint = "; for its pytest ledger, leave FILE out" if (folder.root / FILE_NAME).exists() else ""
            raise BadInput(f"--state: {folder.root} holds no campaign's ledger{hint}")
    outputs.check(campaign.file, *(folder.ledger for folder in (campaign.folder, *folders)))
    with contextlib.ExitStack() as held:
        if len(folders) > 1:
            ledger = Path(held.enter_context(tempfile.TemporaryDirectory()), "merged.sqlite")
            origins = merge([folder.ledger for folder in folders], ledger)
            campaign.read_from(MergedFolder(folders, ledger, origins))
        results = Results(campaign)
    return outputs.write(
        results, campaign_exports.junit, campaign_exports.csv, campaign_summary.lines, campaign_pages.write
    )


def read_runs(folders: Sequence[Path]) -> Runs:
    """Reads the pytest ledgers in these folders or, given none, the one in pytest's cache."""
    for folder in folders or [_IN_PYTESTS_CACHE]:
        if not (folder / FILE_NAME).exists():
            raise BadInput(f"{folder} holds no ledger of `pytest --outlast`; --state names its folder")
    return Runs(folders or [_IN_PYTESTS_CACHE])


def report_suite(folders: Sequence[Path], outputs: Outputs) -> Iterator[Path]:
    outputs.check(*(folder / FILE_NAME for folder in folders))
    return outputs.write(
        read_runs(folders), suite_exports.junit, suite_exports.csv, suite_summary.lines, suite_pages.write
    )
