"""`outlast report`."""

from pathlib import Path
from typing import Annotated

import typer

from outlast._campaign.errors import BadInput
from outlast._cli.campaign import DEFAULT_FILE, load


def report(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help=f"The campaign file: by default, {DEFAULT_FILE}.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write index.html and its pages here.")
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Write a testcase for each cell.", readable=False)
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Write a row for each attempt.", readable=False)
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the ledger is. Without FILE, it may be one of pytest's."),
    ] = None,
) -> None:
    """Write HTML, JUnit or CSV of a campaign, or of pytest runs.

    Exits 0 once they are written, whatever the results in them.
    """
    if not (html or junit or csv):
        raise BadInput("say what to write: --html DIR, --junit PATH or --csv PATH")
    from outlast._report.report import Outputs, find_pytest_ledger, report_campaign, report_suite

    outputs = Outputs(html, junit, csv)
    if file is None and (folder := find_pytest_ledger(state, DEFAULT_FILE)):
        written = report_suite(folder, outputs)
    else:
        written = report_campaign(load(file or DEFAULT_FILE, state), outputs, state_given=state is not None)
    for path in written:
        typer.echo(f"Wrote {path}", err=True)  # a PATH may be /dev/stdout
