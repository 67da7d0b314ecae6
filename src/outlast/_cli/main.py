"""The `outlast` command. A command imports what it needs when it is called, so that `--help` is quick."""

import contextlib
import io
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

import click

from outlast import __version__
from outlast._cli import campaign
from outlast._cli.merge import merge
from outlast._cli.report import report
from outlast._system.errors import BadInput, CampaignError, Exit, Stop

_COMMANDS = (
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
)


class _InOrderOfUse(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrderOfUse,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="\b\nFor completion, put this in ~/.bashrc; zsh and fish work alike:\n"
    '  eval "$(_OUTLAST_COMPLETE=bash_source outlast)"',
)
@click.version_option(__version__, message="outlast %(version)s")
@click.option(
    "--debug", type=campaign.PATH, metavar="FILE", help="Write every event and scheduling decision here."
)
def _outlast(debug: Path | None) -> None:
    """Run long campaigns of builds, tests and benchmarks to the end. For pytest, see pytest --outlast."""
    if debug:
        from outlast._system import debug_log

        try:
            debug_log.start(debug)  # it lasts as long as the process, and flushes each line
        except OSError as error:
            raise BadInput(f"--debug: cannot write {debug}: {error.strerror}") from None


def main() -> NoReturn:
    # Daemons may start us with standard descriptors closed, and the ledger must not land on one of those.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    sys.stdout = sys.stdout or os.fdopen(descriptor, "w")
    sys.stderr = sys.stderr or os.fdopen(descriptor, "w")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.environ.get("_OUTLAST_COMPLETE"):
        _outlast.main(prog_name="outlast")  # answers the shell, and exits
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
        # Not through Click's `main`, which exits 1 on Ctrl-C and on a broken pipe. Here 1 means failed cells.
        with _outlast.make_context("outlast", sys.argv[1:]) as context:
            return _outlast.invoke(context) or 0
    except click.exceptions.Exit as leaving:
        return leaving.exit_code
    except click.ClickException as misuse:
        with contextlib.suppress(OSError):
            misuse.show()
        return misuse.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `outlast status | head`
        return 0
    except Stop as stop:
        _complain(str(stop))
        return stop.code
    except Exception as error:
        return _explain(error)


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
