"""The `outlast` process: its standard streams, and the message and exit code for each way of ending."""

import contextlib
import io
import os
import signal
import sys
from typing import NoReturn

import click

from outlast._cli.commands import outlast
from outlast._system.errors import CampaignError, Exit, Stop


def main() -> NoReturn:
    # Daemons may start us with standard descriptors closed, and the ledger must not land on one of those.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    sys.stdout = sys.stdout or os.fdopen(descriptor, "w")
    sys.stderr = sys.stderr or os.fdopen(descriptor, "w")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.environ.get("_OUTLAST_COMPLETE"):
        outlast.main(prog_name="outlast")  # answers the shell, and exits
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
        with outlast.make_context("outlast", sys.argv[1:]) as context:
            return outlast.invoke(context) or 0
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
        _complain(f"cannot go on: {error.strerror or error}{f': {error.filename}' if error.filename else ''}")
    else:
        _complain(f"a fault of its own:\n{''.join(traceback.format_exception(error))}")
    return Exit.CANNOT_GO_ON


def _complain(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"outlast: {message}", file=sys.stderr, flush=True)
