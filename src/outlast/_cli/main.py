"""The `outlast` command. A command imports what it needs when it is called, so that `--help` is quick."""

import contextlib
import io
import os
import sys
from typing import Annotated, NoReturn

import typer

from outlast import __version__
from outlast._campaign.errors import CampaignError, Exit, Stop
from outlast._cli import campaign
from outlast._cli.merge import merge
from outlast._cli.report import report

app = typer.Typer(
    help="Run long campaigns of builds, tests and benchmarks to the end. For pytest, see pytest --outlast.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # drawing boxes would double the time that --help takes
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    campaign.init,
    campaign.run,
    campaign.status,
    campaign.logs,
    campaign.soak,
    campaign.bisect,
    report,
    campaign.prune,
    campaign.schema,
    merge,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"outlast {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main() -> NoReturn:
    # Daemons may start us with standard descriptors closed, and the ledger must not land on one of those.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    sys.stdout = sys.stdout or os.fdopen(descriptor, "w")
    sys.stderr = sys.stderr or os.fdopen(descriptor, "w")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    code = _exit_code()
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        pass
    except OSError as error:
        code = _explain(error)
    # Freeing a large campaign takes seconds, and a thread may still be reading a huge input.
    os._exit(code)


def _exit_code() -> int:
    try:
        app(prog_name="outlast")
    except SystemExit as leaving:
        if isinstance(leaving.__context__, BrokenPipeError):  # as in `outlast status | head`
            return 0
        return leaving.code if isinstance(leaving.code, int) else 0
    except Stop as stop:
        _complain(str(stop))
        return stop.code
    except Exception as error:
        return _explain(error)
    return 0


def _explain(error: Exception) -> int:
    import sqlite3
    import traceback

    from outlast._ledger.database import LedgerError, is_damage

    if isinstance(error, CampaignError):
        _complain(str(error))
        return error.exit
    if isinstance(error, LedgerError):
        _complain(str(error))
        return Exit.BAD_INPUT
    if isinstance(error, sqlite3.Error) and is_damage(error):
        _complain(f"the ledger is damaged ({error})")
        return Exit.BAD_INPUT
    if isinstance(error, sqlite3.OperationalError):
        moved = error.sqlite_errorname == "SQLITE_READONLY_DBMOVED"
        _complain(f"cannot use the ledger: {'it has been moved or deleted' if moved else error}")
    elif isinstance(error, OSError):
        _complain(f"cannot go on: {error.strerror or error}{f': {error.filename}' * bool(error.filename)}")
    else:
        _complain(f"a fault of its own:\n{''.join(traceback.format_exception(error))}")
    return Exit.CANNOT_GO_ON


def _complain(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"outlast: {message}", file=sys.stderr, flush=True)
