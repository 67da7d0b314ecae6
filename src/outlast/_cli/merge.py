"""`outlast merge`."""

from pathlib import Path
from typing import Annotated

import typer


def merge(
    output: Annotated[
        Path, typer.Argument(metavar="OUT.xml", help="The file to write or replace.", readable=False)
    ],
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="IN.xml", help="JUnit files, from pytest or other tools.", readable=False),
    ],
) -> None:
    """Join JUnit files into one, with true totals."""
    from outlast._report.merge import merge as merge_files

    merged = merge_files(output, inputs)
    # All on stderr, since OUT may be /dev/stdout.
    for warning in merged.warnings:
        typer.echo(f"warning: {warning}", err=True)
    totals = ", ".join(f"{name} {merged.totals[name]}" for name in ("tests", "failures", "errors", "skipped"))
    typer.echo(f"{output}: files {merged.files}, {totals}", err=True)
