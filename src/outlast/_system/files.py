"""Writing a file so that a reader finds the old one or the new one, never a part."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from outlast._system.errors import BadInput, CampaignError

PARTIAL = ".outlast-"  # then 16 hexadecimal digits


def write_output(output: Path, pieces: Iterable[bytes]) -> None:
    """Writes to a path that the user named, which may be a link or a device."""
    with writing(output):
        # /dev/stdout must not be replaced, nor emptied if the shell has opened it with >>.
        if output.exists() and (not output.is_file() or str(output.parent) in ("/dev", "/dev/fd")):
            with output.open("ab") as file:
                file.writelines(pieces)
            return
        target = Path(os.path.realpath(output))
        target.parent.mkdir(parents=True, exist_ok=True)
        replace(target, pieces)


def replace(target: Path, pieces: Iterable[bytes], mode: int = 0o666) -> None:
    partial = target.with_name(f"{PARTIAL}{os.urandom(8).hex()}")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(pieces)
        partial.replace(target)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def writing(output: Path) -> Iterator[None]:
    """Turns an `OSError` into `BadInput` if the path was a mistake, and into `CampaignError` otherwise."""
    try:
        yield
    except (IsADirectoryError, PermissionError) as error:
        raise BadInput(f"cannot write {output}: {error.strerror}") from None
    except (NotADirectoryError, FileExistsError):
        raise BadInput(f"cannot write {output}: a file is where a folder should be") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CampaignError(f"cannot write {output}: {error.strerror}") from None
