"""Draws the times of docs/benchmarks.md that have a peer and a spread, so that the figures stand in one place."""

import html
import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
_LEFT, _UNIT, _ROW = 420, 200, 22  # pixels: for the labels, for the peer's time, for a row
_TABLE = re.compile(r"^\| Work \| Of (.+?)'s time \|.*\n((?:\|.*\n)+)", re.MULTILINE)
_FIGURES = re.compile(r"^\| (.+?) \| ([\d.]+) \| ([\d.]+) to ([\d.]+) \|", re.MULTILINE)


def draw(page: str) -> str:
    shapes, y, last_peer = [], 4, None
    for peer, table in _TABLE.findall(page):
        for work, *figures in _FIGURES.findall(table):
            if peer != last_peer:
                y, last_peer = y + _ROW + 6, peer
                heading = f"outlast's time, as a share of {html.escape(peer)}'s"
                shapes.append(f'<text x="12" y="{y}" font-weight="bold">{heading}</text>')
            y += _ROW
            median, least, most = (round(float(each) * _UNIT) for each in figures)
            shapes += [
                f'<text x="12" y="{y}">{html.escape(work.replace("`", ""))}</text>',
                f'<rect x="{_LEFT}" y="{y - 12}" width="{_UNIT}" height="15" fill="#dde2e8"/>',
                f'<rect x="{_LEFT}" y="{y - 9}" width="{median}" height="9" fill="#4c92d9"/>',
                f'<rect x="{_LEFT + least}" y="{y - 5}" width="{most - least}" height="2"/>',
                f'<text x="{_LEFT + max(most, _UNIT) + 6}" y="{y}">{figures[0]}</text>',
            ]
    y += _ROW + 6
    legend = "Shorter is faster. Grey is the peer, blue the median, and the line the range of the rounds."
    shapes.append(f'<text x="12" y="{y}" fill="#57606a">{legend}</text>')
    size = f'width="820" height="{y + 14}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    print(draw(PAGE.read_text("utf-8")), end="")
