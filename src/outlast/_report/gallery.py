"""The folder of drawn charts. Drawing is slow, so a report has only so many."""

import hashlib
import importlib.util

from outlast import __version__
from outlast._report.charts import Chart, Figure
from outlast._report.parallel import for_each
from outlast._report.site import Site

MOST_CHARTS = 80


class Gallery:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.available = importlib.util.find_spec("matplotlib") is not None
        self.room = MOST_CHARTS if self.available else 0
        self._undrawn: dict[str, Chart] = {}

    def add(self, charts: list[Chart]) -> list[Figure]:
        """As many of them as there is room for. Their files exist after `draw`."""
        figures = []
        for chart in charts[: self.room]:
            # Named for what it shows, so that a soak draws only those that have changed.
            name = hashlib.blake2b(ascii((__version__, chart)).encode(), digest_size=10).hexdigest()
            self._site.keep(file := f"charts/{name}.svg")
            if not self._site.has(file):
                self._undrawn[file] = chart
            figures.append(Figure(chart, file))
        self.room -= len(figures)
        return figures

    def draw(self, processes: int) -> None:
        def write(file: str) -> None:
            from outlast._report.drawing import draw

            self._site.write(file, draw(self._undrawn[file]))

        for_each(list(self._undrawn), write, processes)
