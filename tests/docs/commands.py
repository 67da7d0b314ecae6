"""Prints docs/commands.md, from the command line's own help."""

import click

from outlast._cli.commands import outlast

HEAD = """# Commands

This is what `outlast --help` and each command's `--help` print. For the flags of pytest, see
[`pytest --outlast`](pytest.md#options).
"""


def page():
    root = click.Context(outlast, info_name="outlast", terminal_width=100, max_content_width=100)
    contexts = [root, *(click.Context(each, root, name) for name, each in outlast.commands.items())]
    return HEAD + "".join(
        f"\n## `{each.command_path}`\n\n```text\n{each.get_help()}\n```\n" for each in contexts
    )


if __name__ == "__main__":
    print(page(), end="")
