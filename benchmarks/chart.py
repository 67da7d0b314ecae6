"""Draws the "Faster than" columns of docs/benchmarks.md as SVG, so that the figures stand in one place."""

import html
import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
_LEFT, _UNIT, _ROW = 370, 20, 22  # pixels: for the labels, for each time faster, for a row


def draw(page: str) -> str:
    shapes, y = [], 4
    for peer, table in re.findall(r"^\| Work \| Faster than (.+?) \|.*\n((?:\|.*\n)+)", page, re.MULTILINE):
        y += _ROW + 6
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">Times faster than {html.escape(peer)}</text>')
        for work, times in re.findall(r"^\| (.+?) \| ([\d.]+) times", table, re.MULTILINE):
            y, width = y + _ROW, round(float(times) * _UNIT)
            shapes += [
                f'<text x="12" y="{y}">{html.escape(work.replace("`", ""))}</text>',
                f'<rect x="{_LEFT}" y="{y - 12}" width="{width}" height="15" fill="#0b5cad"/>',
                f'<rect x="{_LEFT}" y="{y - 12}" width="{min(width, _UNIT)}" height="15" fill="#a9b4c0"/>',
                f'<text x="{_LEFT + width + 6}" y="{y}">{times}</text>',
            ]
    y += _ROW + 6
    shapes.append(f'<text x="{_LEFT}" y="{y}" fill="#57606a">Grey is the speed of the peer.</text>')
    size = f'width="820" height="{y + 14}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    print(draw(PAGE.read_text("utf-8")), end="")
