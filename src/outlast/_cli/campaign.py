"""The commands that work on a campaign: their arguments, and nothing else."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outlast._campaign.errors import BadInput

if TYPE_CHECKING:
    from outlast._campaign.campaign import Campaign

DEFAULT_FILE = Path("outlast.toml")

File = Annotated[Path, typer.Argument(metavar="FILE", help="The campaign file.")]
State = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Where the ledger, logs and folders are: by default, .outlast beside FILE."
    ),
]
Select = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB", help="Only cells with such an id, where * and ? are special, or of this job."
    ),
]
CellName = Annotated[str, typer.Argument(metavar="CELL", help="A cell's id, such as 'bench[threads=2]'.")]


def load(file: Path, state: Path | None) -> "Campaign":
    import gc

    from outlast._campaign.campaign import Campaign

    # A campaign is a great many objects that all stay: looking for cycles among them is most of its cost.
    gc.disable()
    try:
        return Campaign(file, state)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def duration(flag: str, text: str) -> float:
    from outlast._system.quantities import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise BadInput(f"{flag}: {error}") from None


def init(file: File = DEFAULT_FILE) -> None:
    """Write a starter campaign that runs as it is."""
    from importlib import resources

    try:
        with file.open("xb") as new:
            new.write(resources.files("outlast._campaign").joinpath("starter.toml").read_bytes())
    except OSError as error:
        raise BadInput(f"{file}: {error.strerror}; nothing was written") from None
    print(f"Wrote {file}. Next: outlast run{f' {file}' * (file != DEFAULT_FILE)}")


def run(
    file: File = DEFAULT_FILE,
    select: Select = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells that would run.")] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Forget the tries used so far.")
    ] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do everything again, keeping the history.")] = False,
    until_settled: Annotated[
        bool, typer.Option("--until-settled", help="Sweep until each cell has passed or is spent.")
    ] = False,
    state: State = None,
) -> None:
    """Make one sweep: do whatever has not passed yet.

    Exits 0 if every cell has passed, 75 if another sweep would try some more, and 1 if it would not.
    """
    from outlast._campaign.console import open_console
    from outlast._campaign.run import Options, Run

    sweeps = Run(load(file, state), Options(select or (), retry_failed, fresh, until_settled), open_console())
    raise typer.Exit(sweeps.dry_run() if dry_run else sweeps.run())


def status(
    file: File = DEFAULT_FILE,
    select: Select = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every attempt.")] = False,
    state: State = None,
) -> None:
    """Show the state of every cell, also while a sweep runs."""
    from outlast._campaign.console import open_console
    from outlast._campaign.show import show_status

    show_status(load(file, state), select or (), open_console(), as_json=as_json)


def logs(cell: CellName, file: File = DEFAULT_FILE, state: State = None) -> None:
    """Print the output of a cell's last build or run."""
    from outlast._campaign.show import show_log

    show_log(load(file, state), cell)


def soak(
    file: File = DEFAULT_FILE,
    select: Select = None,
    cells: Annotated[int | None, typer.Option(metavar="N", min=1, help="Leave after N cells' turns.")] = None,
    rounds: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Leave after N turns of each.")
    ] = None,
    for_: Annotated[
        str | None, typer.Option("--duration", metavar="T", help="Begin no turn after this long, such as 8h.")
    ] = None,
    bisect: Annotated[bool, typer.Option("--bisect", help="Bisect each cell that turns red.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep a report current here.")] = None,
    state: State = None,
) -> None:
    """Run the cells round and round, each on the newest commit.

    Exits 0 if all that it ran passed, and otherwise 1.
    """
    from outlast._campaign.console import open_console
    from outlast._campaign.soak import Options, soak

    seconds = None if for_ is None else duration("--duration", for_)
    campaign = load(file, state)
    publish = []
    if html:
        publish = [sys.executable, "-P", "-m", "outlast", "report", str(file.absolute())]
        publish += [f"--state={campaign.folder.root}", f"--html={html.absolute()}"]
    options = Options(select or (), cells, rounds, seconds, bisect, publish)
    raise typer.Exit(soak(campaign, options, open_console()))


def bisect(
    cell: CellName,
    file: File = DEFAULT_FILE,
    good: Annotated[str | None, typer.Option(metavar="REV", help="By default, the cell's last pass.")] = None,
    bad: Annotated[
        str | None, typer.Option(metavar="REV", help="By default, the failure after that.")
    ] = None,
    repeats: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Passes that make a commit good: by default, the job's repeats."
        ),
    ] = None,
    state: State = None,
) -> None:
    """Find the first commit at which a cell fails."""
    from outlast._campaign.bisect import bisect
    from outlast._campaign.console import open_console

    raise typer.Exit(bisect(load(file, state), open_console(), cell, good=good, bad=bad, repeats=repeats))


def prune(
    keep: Annotated[str, typer.Option(metavar="T", help="Keep what is younger than this, such as 30d.")],
    file: File = DEFAULT_FILE,
    state: State = None,
) -> None:
    """Remove old logs, folders and checkouts, but no results."""
    from outlast._campaign.console import open_console
    from outlast._campaign.prune import prune

    raise typer.Exit(prune(load(file, state), duration("--keep", keep), open_console()))


def schema() -> None:
    """Print a JSON Schema of the campaign file, for editors."""
    import json

    from outlast._campaign.spec import json_schema

    print(json.dumps(json_schema(), indent=2))
