"""Text with a terminal's colour codes, as HTML."""

import functools
import html
from collections.abc import Iterable, Iterator

from markupsafe import Markup
from rich.ansi import AnsiDecoder
from rich.color import ColorSystem
from rich.style import Style

from outlast._system.text import visible, without_colours

_MOST = 1_000_000  # characters of one text, after which its colours are dropped: reading them is slow


def coloured(text: str) -> Markup:
    return Markup("\n".join(coloured_lines(text.split("\n"))) if "\x1b" in text else html.escape(text))


def coloured_lines(lines: Iterable[str]) -> Iterator[str]:
    """Each line as HTML. A colour lasts from one line to the next."""
    decoder, room = AnsiDecoder(), _MOST
    for line in lines:
        if room <= 0 or not ("\x1b" in line or decoder.style):
            yield html.escape(without_colours(line) if "\x1b" in line else line)
            continue
        room -= len(line) + 100
        text, pieces, done = decoder.decode_line(visible(line, keep="\x1b")), [], 0
        for start, end, style in text.spans:
            piece = html.escape(text.plain[start:end])
            pieces += [html.escape(text.plain[done:start]), f'<span class="{_classes(style)}">{piece}</span>']
            done = end
        yield "".join([*pieces, html.escape(text.plain[done:])])


@functools.lru_cache(1000)
def _classes(style: Style) -> str:
    """The CSS classes for a style. The style sheet has each of the eight colours in a light and a dark tone."""
    number = style.color and style.color.downgrade(ColorSystem.STANDARD).number
    colour = "" if number is None else f"c{number % 8}"
    return f"{colour} bold".strip() if style.bold else colour
