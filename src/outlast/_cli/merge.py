"""`outlast merge`."""

from pathlib import Path

import click

from outlast._cli.campaign import PATH


@click.command
@click.argument("output", type=PATH, metavar="OUT.xml")
@click.argument("inputs", type=PATH, metavar="IN.xml...", nargs=-1, required=True)
def merge(output: Path, inputs: tuple[Path, ...]) -> None:
    """Join JUnit files into one, with true totals.

    They may come from pytest or other tools. OUT.xml is written or replaced.
    """
    from outlast._report.merge import merge as merge_files

    merged = merge_files(output, inputs)
    # All on stderr, since OUT may be /dev/stdout.
    for warning in merged.warnings:
        click.echo(f"warning: {warning}", err=True)
    totals = ", ".join(f"{name} {merged.totals[name]}" for name in ("tests", "failures", "errors", "skipped"))
    click.echo(f"{output}: files {merged.files}, {totals}", err=True)
