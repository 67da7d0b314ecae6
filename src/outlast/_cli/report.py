"""`outlast report`."""

from pathlib import Path

import click

from outlast._cli.campaign import DEFAULT_FILE, FILE_HELP, FOLDER, PATH, load
from outlast._system.errors import BadInput


@click.command(epilog=FILE_HELP)
@click.argument("file", type=PATH, required=False)
@click.option("--html", type=FOLDER, metavar="DIR", help="Write index.html and its pages here.")
@click.option("--junit", type=PATH, metavar="PATH", help="Write a testcase for each cell.")
@click.option("--csv", type=PATH, metavar="PATH", help="Write a row for each attempt.")
@click.option(
    "--state",
    type=FOLDER,
    metavar="DIR",
    help="Where the ledger is. Without FILE, it may be one of pytest's.",
)
def report(
    file: Path | None, html: Path | None, junit: Path | None, csv: Path | None, state: Path | None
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
        click.echo(f"Wrote {path}", err=True)  # a PATH may be /dev/stdout
