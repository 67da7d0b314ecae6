"""The commands and their arguments. Each imports what it needs when it is called, so that `--help` is quick."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from outlast import __version__
from outlast._system.errors import BadInput
from outlast._system.quantities import parse_duration, parse_shard

if TYPE_CHECKING:
    from outlast._campaign.config.campaign import Campaign
    from outlast._campaign.ui.console import Console

F = TypeVar("F", bound=Callable[..., Any])

_DEFAULT_FILE = Path("outlast.toml")
_FILE_HELP = f"FILE is the campaign file: by default, {_DEFAULT_FILE}."
_PATH = click.Path(readable=False, path_type=Path)
_FOLDER = click.Path(path_type=Path)  # refused at once if it exists and cannot be read

_flag = functools.partial(click.option, is_flag=True)
_file = click.argument("file", type=_PATH, default=_DEFAULT_FILE)
_state = click.option(
    "--state",
    type=_FOLDER,
    metavar="DIR",
    help="Where the ledger, logs and folders are: by default, .outlast beside FILE.",
)


def _set_site(_: click.Context, __: click.Parameter, path: Path | None) -> None:
    """Put --site into the environment, so that the report which `soak --html` starts inherits it."""
    if path := path or (Path(named) if (named := os.environ.get("OUTLAST_SITE")) else None):
        os.environ["OUTLAST_SITE"] = str(path.absolute())


_site = click.option(
    "--site",
    type=_PATH,
    metavar="FILE",
    callback=_set_site,
    expose_value=False,
    help="A site's partitions, environments and references: by default, $OUTLAST_SITE.",
)
_select = click.option(
    "--select",
    multiple=True,
    metavar="GLOB",
    help="Only cells of this job, or with such an id or axes: 'bench[threads=2]'. * and ? are special.",
)
_metric = click.option(
    "--metric", multiple=True, metavar="NAME", help="Only this metric, which may be a built-in one."
)


def _parsed(parse: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, str | None], object]:
    """Make an option's callback of a function that raises `ValueError`."""

    def callback(_: click.Context, option: click.Parameter, text: str | None) -> object:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise BadInput(f"{option.opts[0]}: {error}") from None

    return callback


_shard = click.option(
    "--shard",
    metavar="I/N",
    callback=_parsed(parse_shard),
    help="Only the Ith of N runners' shares of the cells.",
)
_first_parent = _flag(
    "--first-parent", help="Bisect along first parents, so that a merged branch counts as one commit."
)


def _states(text: str) -> Callable[[F], F]:
    return click.option("--state", "states", type=_FOLDER, multiple=True, metavar="DIR", help=text)


def _load(file: Path, state: Path | None) -> "Campaign":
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


def _parse_share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < 1:
            return share
    raise ValueError(f"{text!r} is not a share below 100%, such as 5% or 0.05")


_duration_option = functools.partial(click.option, metavar="T", callback=_parsed(parse_duration))
_share_option = functools.partial(click.option, callback=_parsed(_parse_share))
_count_option = functools.partial(click.option, type=click.IntRange(min=1), metavar="N")


class _InOrderOfUse(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrderOfUse,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="\b\nFor completion, put this in ~/.bashrc; zsh and fish work alike:\n"
    '  eval "$(_OUTLAST_COMPLETE=bash_source outlast)"',
)
@click.version_option(__version__, message="outlast %(version)s")
@click.option("--debug", type=_PATH, metavar="FILE", help="Write every event and scheduling decision here.")
def outlast(debug: Path | None) -> None:
    """Run long campaigns of builds, tests and benchmarks to the end. For pytest, see pytest --outlast."""
    if debug:
        from outlast._system import debug_log

        try:
            debug_log.start(debug)  # it lasts as long as the process, and flushes each line
        except OSError as error:
            raise BadInput(f"--debug: cannot write {debug}: {error.strerror}") from None


def _of_a_campaign(function: Callable[..., int | None]) -> click.Command:
    """Make a command that has FILE, --state and --site. The function gets the loaded campaign in their place."""

    @functools.wraps(function)
    def load_and_call(file: Path, state: Path | None, **options: Any) -> int | None:
        return function(_load(file, state), **options)

    return _site(_state(_file(outlast.command(epilog=_FILE_HELP)(load_and_call))))


@outlast.command(epilog=_FILE_HELP)
@_file
def init(file: Path) -> None:
    """Write a starter campaign that runs as it is.

    In a CMake, Cargo or Julia project, it runs that project's tests.
    """
    from outlast._campaign.commands.init import init

    print(f"Wrote {init(file)}. Next: outlast run{'' if file == _DEFAULT_FILE else f' {file}'}")


@_of_a_campaign
@_select
@_shard
@_flag("--dry-run", help="List the cells that would run.")
@_flag("--retry-failed", help="Forget the tries used so far.")
@_flag("--fresh", help="Do everything again, keeping the history.")
@_flag("--until-settled", help="Sweep until each cell has passed or is spent.")
@click.option(
    "--at", multiple=True, metavar="REV", help="Run at this commit. Several take turns, for compare."
)
def run(campaign: "Campaign", dry_run: bool, **options: Any) -> int:
    """Make one sweep: do whatever has not passed yet.

    Exits 0 if every cell has passed, 75 if another sweep would try some more, and 1 if it would not.
    """
    from outlast._campaign.commands import run

    return (run.dry_run if dry_run else run.run)(campaign, run.Options(**options), _console())


@_of_a_campaign
@_select
@_flag("--json", "as_json", help="Print JSON, with every attempt.")
def status(campaign: "Campaign", select: tuple[str, ...], as_json: bool) -> None:
    """Show the state of every cell, also while a sweep runs."""
    from outlast._campaign.commands.show import show_status

    show_status(campaign, select, _console(), as_json=as_json)


@_of_a_campaign
@click.option("--axis", metavar="AXIS", help="Compare cells that differ only in this axis.")
@click.option("--base", metavar="VALUE", help="The value of AXIS that the others are compared with.")
@click.option("--from", "old", metavar="REV", help="Compare each cell at this commit...")
@click.option("--to", "new", metavar="REV", help="...with itself at this one. See run --at.")
@_select
@_metric
@_share_option(
    "--threshold", metavar="5%", help="The least change that matters: by default, each metric's own."
)
@_flag("--json", "as_json", help="Print JSON.")
@_flag("--markdown", help="Print Markdown, for a pull request.")
@_flag("--fail-on-worse", help="Exit 1 if anything is worse, and 75 if that cannot be ruled out.")
def compare(campaign: "Campaign", **options: Any) -> int:
    """Say what is better, worse or the same, and how surely.

    It reads the ledger, and runs nothing.
    """
    from outlast._campaign.commands.compare import Options, compare

    return compare(campaign, Options(**options), _console())


@_of_a_campaign
@click.argument("cell")
def logs(campaign: "Campaign", cell: str) -> None:
    """Print the output of a cell's last build or run.

    CELL is its id, such as 'bench[threads=2]'.
    """
    from outlast._campaign.commands.show import show_log

    show_log(campaign, cell)


@_of_a_campaign
@click.argument("cell")
def script(campaign: "Campaign", cell: str) -> None:
    """Print how to run a cell's last build or run again by hand.

    CELL is its id, such as 'bench[threads=2]'.
    """
    from outlast._campaign.commands.script import show_script

    show_script(campaign, cell)


@_of_a_campaign
@_select
@_metric
@_share_option("--tolerance", default="10%", metavar="10%", help="How much worse than today a value may be.")
def references(campaign: "Campaign", metric: tuple[str, ...], **options: Any) -> None:
    """Print [[references]] for a site file, from the last good runs."""
    from outlast._campaign.commands.references import show_references

    show_references(campaign, _console(), metrics=metric, **options)


@_of_a_campaign
@_select
@_shard
@_count_option("--cells", help="Leave after N cells' turns.")
@_count_option("--rounds", help="Leave after N turns of each.")
@_duration_option("--duration", help="Begin no turn after this long, such as 8h.")
@_flag("--bisect", help="Bisect each cell that turns red or gets slower.")
@_count_option("--bisect-runs", help="End each bisection after N runs.")
@_duration_option("--bisect-duration", help="Begin no run of a bisection after this long.")
@_first_parent
@click.option("--html", type=_FOLDER, metavar="DIR", help="Keep a report current here.")
def soak(campaign: "Campaign", html: Path | None, **options: Any) -> int:
    """Run the cells round and round, each on the newest commit.

    Exits 0 if all that it ran passed, and otherwise 1.
    """
    from outlast._campaign.commands import requests
    from outlast._campaign.commands.soak.main import Options, soak

    bisecting = requests.Options(
        first_parent=options.pop("first_parent"),
        max_runs=options.pop("bisect_runs"),
        duration=options.pop("bisect_duration"),
    )
    if bisecting != requests.Options() and not options["bisect"]:
        raise BadInput("--bisect-runs, --bisect-duration and --first-parent need --bisect")
    publish = []
    if html:
        publish = [sys.executable, "-P", "-m", "outlast", "report", str(campaign.file.absolute())]
        publish += [f"--state={campaign.folder.root}", f"--html={html.absolute()}"]
    return soak(campaign, Options(publish=publish, bisecting=bisecting, **options), _console())


@_of_a_campaign
@click.argument("cell")
@click.option("--good", metavar="REV", help="By default, the cell's last pass.")
@click.option("--bad", metavar="REV", help="By default, the failure after that.")
@click.option(
    "--metric", metavar="NAME", help="Find the commit that moved this metric, instead of a failure."
)
@_count_option("--repeats", help="The fewest runs that count as a pass: by default, the job's repeats.")
@_first_parent
@_count_option("--max-runs", help="End after N runs, with the likeliest range.")
@_duration_option("--duration", help="Begin no run after this long, and end likewise.")
def bisect(campaign: "Campaign", cell: str, **options: Any) -> int:
    """Find the first commit at which a cell fails, or that moved a metric.

    CELL is its id, such as 'bench[threads=2]'.
    """
    from outlast._campaign.commands.bisect import bisect
    from outlast._campaign.commands.requests import Options

    return bisect(campaign, _console(), cell, Options(**options))


@outlast.command(epilog=_FILE_HELP)
@click.argument("file", type=_PATH, required=False)
@click.option("--html", type=_FOLDER, metavar="DIR", help="Write index.html and its pages here.")
@click.option("--junit", type=_PATH, metavar="PATH", help="Write a testcase for each cell.")
@click.option("--csv", type=_PATH, metavar="PATH", help="Write a row for each attempt.")
@click.option("--markdown", type=_PATH, metavar="PATH", help="Write a summary, as for $GITHUB_STEP_SUMMARY.")
@_states("Where the ledger is. Repeat it to read several together. Without FILE, they may be pytest's.")
@_site
def report(file: Path | None, states: tuple[Path, ...], **paths: Path | None) -> None:
    """Write HTML, JUnit, CSV or Markdown of a campaign, or of pytest runs.

    Exits 0 once they are written, whatever the results in them.
    """
    if not any(paths.values()):
        raise BadInput("say what to write: --html DIR, --junit PATH, --csv PATH or --markdown PATH")
    from outlast._report.report import Outputs, find_pytest_ledger, report_campaign, report_suite

    outputs, state = Outputs(**paths), states[-1] if states else None
    if file is None and (folder := find_pytest_ledger(state, _DEFAULT_FILE)):
        written = report_suite(states or [folder], outputs)
    else:
        written = report_campaign(_load(file or _DEFAULT_FILE, state), outputs, states)
    for path in written:
        click.echo(f"Wrote {path}", err=True)  # a PATH may be /dev/stdout


@outlast.command
@_states("A ledger's folder: by default, the one in pytest's cache. Repeat it to read several together.")
@_flag("--json", "as_json", help="Print JSON.")
def flaky(states: tuple[Path, ...], as_json: bool) -> None:
    """List the pytest tests that are flaky, newly failing, slower or larger."""
    from outlast._report.report import read_runs
    from outlast._report.suite import flaky

    runs = read_runs(states)
    print(flaky.as_json(runs) if as_json else "\n".join(flaky.as_text(runs)))


@_of_a_campaign
@_duration_option("--keep", required=True, help="Keep what is younger than this, such as 30d.")
def prune(campaign: "Campaign", keep: float) -> int:
    """Remove old logs, folders and checkouts, but no results."""
    from outlast._campaign.commands.prune import prune

    return prune(campaign, keep, _console())


@outlast.command
def schema() -> None:
    """Print a JSON Schema of the campaign file, for editors."""
    import json

    from outlast._campaign.config.spec import json_schema

    print(json.dumps(json_schema(), indent=2))


@outlast.command
@click.argument("output", type=_PATH, metavar="OUT.xml")
@click.argument("inputs", type=_PATH, metavar="IN.xml...", nargs=-1, required=True)
@_flag("--check", help="Exit 1 unless the files hold every shard of one suite, whole and once.")
def merge(output: Path, inputs: tuple[Path, ...], check: bool) -> int:
    """Join JUnit files into one, with true totals.

    They may come from pytest or other tools. OUT.xml is written or replaced.
    """
    from outlast._report.merge import merge as merge_files

    merged = merge_files(output, inputs, check)
    totals = ", ".join(f"{name} {merged.totals[name]}" for name in ("tests", "failures", "errors", "skipped"))
    lines = [f"warning: {warning}" for warning in merged.warnings]
    lines.append(f"{output}: files {merged.files}, {totals}")
    lines += [f"error: {problem}" for problem in merged.problems]
    # On stderr, since OUT may be /dev/stdout. A reader that has gone must not cost the exit code.
    with contextlib.suppress(BrokenPipeError):
        click.echo("\n".join(lines), err=True)
    return int(bool(merged.problems))
