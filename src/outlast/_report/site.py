"""The folder of pages. Each file says in its first line that it is outlast's, and under which name.

Only a file that says so is ever replaced or removed. A copy that someone has kept under another name is theirs.
"""

import contextlib
import re
import time
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

import jinja2

from outlast import __version__
from outlast._campaign.words import measure, number, short_hashes
from outlast._report import text
from outlast._report.colours import coloured
from outlast._report.marks import MARKS
from outlast._system.errors import BadInput
from outlast._system.files import PARTIAL, replace, writing
from outlast._system.quantities import counted, format_duration, format_size
from outlast._system.text import visible, without_colours

INDEX = "index.html"

_ASSETS = ("outlast.css", "outlast.js")
_FOLDERS = ("cells", "charts", "logs", "tests")
_COMMENTS = {".html": "<!-- {} -->", ".svg": "<!-- {} -->", ".css": "/* {} */", ".js": "/* {} */"}
_PARTIAL_NAME = re.compile(rf"{re.escape(PARTIAL)}[0-9a-f]{{16}}")
_ABANDONED = 3600  # seconds; a younger partial file may be another report's, still being written


class Site:
    """The folder of an HTML report. A page is to be written after those that it links to, and the index last."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._kept: set[str] = set()
        self._templates = _templates()
        with writing(root):
            root.mkdir(parents=True, exist_ok=True)
            for name in (INDEX, *_ASSETS):
                self._earlier(name)
        for name in _ASSETS:
            self.write(name, resources.files(__package__).joinpath("templates", name).read_text("utf-8"))

    def page(self, name: str, template: str, values: Mapping[str, object], stamp: str = "") -> None:
        self.write(
            name, self._templates.get_template(template).render(values, root="../" * name.count("/")), stamp
        )

    def write(self, name: str, content: str, stamp: str = "") -> None:
        """Writes a file. `stamp` stands for what it was made from, so that `has` can spare making it again."""
        data = _signature(name, stamp) + b"\n" + visible(content).encode()
        path = self._root / name
        with writing(path):
            # Most pages of a soak stay as they are, and whatever copies them elsewhere can then skip them.
            if (earlier := self._earlier(name)) != data:
                if earlier is None:
                    path.parent.mkdir(exist_ok=True)
                replace(path, [data])
        self._kept.add(name)

    def keep(self, name: str) -> None:
        """Keeps a file that an earlier report wrote, or another process writes, from being removed as stale."""
        self._kept.add(name)

    def has(self, name: str, stamp: str = "") -> bool:
        """Whether there is such a file, and it is outlast's."""
        path = self._root / name
        if path.suffix not in _COMMENTS or not path.is_file():
            return False
        try:
            with path.open("rb") as file:
                return file.read(len(signature := _signature(name, stamp))) == signature
        except OSError:
            return False

    def remove_stale(self) -> None:
        for folder in filter(Path.is_dir, (self._root / name for name in ("", *_FOLDERS))):
            for path in list(folder.iterdir()):
                name = path.name if folder == self._root else f"{folder.name}/{path.name}"
                if name not in self._kept:
                    with writing(path), contextlib.suppress(FileNotFoundError):
                        if self.has(name) or _is_abandoned(path):
                            path.unlink()

    def _earlier(self, name: str) -> bytes | None:
        try:
            data = (self._root / name).read_bytes()
        except FileNotFoundError:
            return None
        if data and not data.startswith(_signature(name)):  # a power cut may leave one of ours empty
            raise BadInput(
                f"{self._root / name} was not written by outlast; move it, or give --html another folder"
            )
        return data


def _signature(name: str, stamp: str = "") -> bytes:
    comment = _COMMENTS[name[name.rindex(".") :]]
    words = f"outlast report wrote {name}, and will replace or remove it"
    return "".join(comment.format(each) for each in (words, stamp) if each).encode(errors="replace")


def _is_abandoned(path: Path) -> bool:
    return bool(_PARTIAL_NAME.fullmatch(path.name)) and path.stat().st_mtime < time.time() - _ABANDONED


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters |= {
        "coloured": coloured,
        "counted": counted,
        "duration": lambda seconds: "" if seconds is None else _duration(seconds),
        "measure": measure,
        "moment": text.moment,
        "number": number,
        "plain": without_colours,
        "short_hashes": short_hashes,
        "shortened": text.shortened,
        "size": format_size,
        "thousands": "{:,}".format,
    }
    templates.globals |= {"marks": MARKS, "version": __version__}
    return templates


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.2g}ms" if seconds < 0.0995 else format_duration(seconds)
