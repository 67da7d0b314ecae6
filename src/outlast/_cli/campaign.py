"""The commands that work on a campaign: their arguments, and nothing else."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from outlast._system.errors import BadInput

if TYPE_CHECKING:
    from outlast._campaign.config.campaign import Campaign
    from outlast._campaign.ui.console import Console

DEFAULT_FILE = Path("outlast.toml")
FILE_HELP = f"FILE is the campaign file: by default, {DEFAULT_FILE}."
PATH = click.Path(readable=False, path_type=Path)
FOLDER = click.Path(path_type=Path)  # refused at once if it exists and cannot be read
_COUNT = click.IntRange(min=1)

_file = click.argument("file", type=PATH, default=DEFAULT_FILE)
_state = click.option(
    "--state",
    type=FOLDER,
    metavar="DIR",
    help="Where the ledger, logs and folders are: by default, .outlast beside FILE.",
)
_select = click.option(
    "--select",
    multiple=True,
    metavar="GLOB",
    help="Only cells with such an id, where * and ? are special, or of this job.",
)


def load(file: Path, state: Path | None) -> "Campaign":
    import gc

    from outlast._campaign.config.campaign import Campaign

    # A campaign is a great many objects that all stay: looking for cycles among them is most of its cost.
    gc.disable()
    try:
        return Campaign(file, state)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def _console() -> "Console":
    if sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        from outlast._campaign.ui.terminal import Terminal

        return Terminal()
    from outlast._campaign.ui.console import Console

    return Console()


def duration(flag: str, text: str) -> float:
    from outlast._system.quantities import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise BadInput(f"{flag}: {error}") from None


@click.command(epilog=FILE_HELP)
@_file
def init(file: Path) -> None:
    """Write a starter campaign that runs as it is."""
    from importlib import resources

    try:
        with file.open("xb") as new:
            new.write(resources.files("outlast._campaign.config").joinpath("starter.toml").read_bytes())
    except OSError as error:
        raise BadInput(f"{file}: {error.strerror}; nothing was written") from None
    print(f"Wrote {file}. Next: outlast run{f' {file}' * (file != DEFAULT_FILE)}")


@click.command(epilog=FILE_HELP)
@_file
@_select
@click.option("--dry-run", is_flag=True, help="List the cells that would run.")
@click.option("--retry-failed", is_flag=True, help="Forget the tries used so far.")
@click.option("--fresh", is_flag=True, help="Do everything again, keeping the history.")
@click.option("--until-settled", is_flag=True, help="Sweep until each cell has passed or is spent.")
@_state
def run(
    file: Path,
    select: tuple[str, ...],
    dry_run: bool,
    retry_failed: bool,
    fresh: bool,
    until_settled: bool,
    state: Path | None,
) -> int:
    """Make one sweep: do whatever has not passed yet.

    Exits 0 if every cell has passed, 75 if another sweep would try some more, and 1 if it would not.
    """
    from outlast._campaign.commands.run import Options, Run

    sweeps = Run(load(file, state), Options(select, retry_failed, fresh, until_settled), _console())
    return sweeps.dry_run() if dry_run else sweeps.run()


@click.command(epilog=FILE_HELP)
@_file
@_select
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every attempt.")
@_state
def status(file: Path, select: tuple[str, ...], as_json: bool, state: Path | None) -> None:
    """Show the state of every cell, also while a sweep runs."""
    from outlast._campaign.commands.show import show_status

    show_status(load(file, state), select, _console(), as_json=as_json)


@click.command(epilog=FILE_HELP)
@click.argument("cell")
@_file
@_state
def logs(cell: str, file: Path, state: Path | None) -> None:
    """Print the output of a cell's last build or run.

    CELL is its id, such as 'bench[threads=2]'.
    """
    from outlast._campaign.commands.show import show_log

    show_log(load(file, state), cell)


@click.command(epilog=FILE_HELP)
@_file
@_select
@click.option("--cells", type=_COUNT, metavar="N", help="Leave after N cells' turns.")
@click.option("--rounds", type=_COUNT, metavar="N", help="Leave after N turns of each.")
@click.option("--duration", "for_", metavar="T", help="Begin no turn after this long, such as 8h.")
@click.option("--bisect", is_flag=True, help="Bisect each cell that turns red.")
@click.option("--html", type=FOLDER, metavar="DIR", help="Keep a report current here.")
@_state
def soak(
    file: Path,
    select: tuple[str, ...],
    cells: int | None,
    rounds: int | None,
    for_: str | None,
    bisect: bool,
    html: Path | None,
    state: Path | None,
) -> int:
    """Run the cells round and round, each on the newest commit.

    Exits 0 if all that it ran passed, and otherwise 1.
    """
    from outlast._campaign.commands.soak import Options, soak

    seconds = None if for_ is None else duration("--duration", for_)
    campaign = load(file, state)
    publish = []
    if html:
        publish = [sys.executable, "-P", "-m", "outlast", "report", str(file.absolute())]
        publish += [f"--state={campaign.folder.root}", f"--html={html.absolute()}"]
    options = Options(select, cells, rounds, seconds, bisect, publish)
    return soak(campaign, options, _console())


@click.command(epilog=FILE_HELP)
@click.argument("cell")
@_file
@click.option("--good", metavar="REV", help="By default, the cell's last pass.")
@click.option("--bad", metavar="REV", help="By default, the failure after that.")
@click.option(
    "--repeats",
    type=_COUNT,
    metavar="N",
    help="Passes that make a commit good: by default, the job's repeats.",
)
@_state
def bisect(
    cell: str, file: Path, good: str | None, bad: str | None, repeats: int | None, state: Path | None
) -> int:
    """Find the first commit at which a cell fails.

    CELL is its id, such as 'bench[threads=2]'.
    """
    from outlast._campaign.commands.bisect import bisect

    return bisect(load(file, state), _console(), cell, good=good, bad=bad, repeats=repeats)


@click.command(epilog=FILE_HELP)
@_file
@click.option("--keep", required=True, metavar="T", help="Keep what is younger than this, such as 30d.")
@_state
def prune(file: Path, keep: str, state: Path | None) -> int:
    """Remove old logs, folders and checkouts, but no results."""
    from outlast._campaign.commands.prune import prune

    return prune(load(file, state), duration("--keep", keep), _console())


@click.command
def schema() -> None:
    """Print a JSON Schema of the campaign file, for editors."""
    import json

    from outlast._campaign.config.spec import json_schema

    print(json.dumps(json_schema(), indent=2))
