"""The `outlast` process: its standard streams, and the message and exit code for each way of ending."""

import contextlib
import errno
import io
import os
import signal
import sys
from typing import NoReturn

import click

from outlast._cli.commands import outlast
from outlast._system.errors import BadInput, CampaignError, Exit, Stop

_FEWEST_FILES = 24
_SPARE_FILES = 4  # with fewer left, that is taken for the cause of whatever went wrong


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
        if (files := os.sysconf("SC_OPEN_MAX")) < _FEWEST_FILES:
            least = f"outlast needs at least {_FEWEST_FILES} open files"
            raise CampaignError(f"`ulimit -n` is {files}, and {least}")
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
    except MemoryError:
        pass  # told of below, once the traceback has let go of all that it holds
    except Exception as error:
        return _explain(error)
    _complain("cannot go on: out of memory")
    return Exit.CANNOT_GO_ON


def _has_working_folder() -> bool:
    try:
        return bool(os.getcwd())  # noqa: PTH109
    except FileNotFoundError:
        return False


def _is_out_of_files(error: Exception) -> bool:
    """SQLite and Python's loader do not say why they could not open a file, so this also tries to open some."""
    if isinstance(error, CampaignError):
        return False
    try:
        with contextlib.ExitStack() as opened:
            for _ in range(_SPARE_FILES):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return True
    return isinstance(error, OSError) and error.errno == errno.EMFILE


def _explain(error: Exception) -> int:
    if _is_out_of_files(error):
        limit = os.sysconf("SC_OPEN_MAX")
        _complain(f"cannot go on: too many open files; raise `ulimit -n`, which is {limit}")
        return Exit.CANNOT_GO_ON
    import sqlite3
    import traceback

    from outlast._ledger.database import LedgerError, is_damage

    if isinstance(error, BadInput | FileNotFoundError) and not _has_working_folder():
        _complain("the working folder has been deleted; `cd` to one that exists")
        if isinstance(error, FileNotFoundError):
            return Exit.CANNOT_GO_ON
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
