"""The folder of drawn charts. Drawing is slow, so a report has only so many."""

import hashlib
import importlib.util
import re
from collections import Counter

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
        self._undrawn: dict[str, tuple[Chart, str]] = {}
        self._names: Counter[str] = Counter()

    def add(self, charts: list[Chart], owner: str) -> list[Figure]:
        """Adds as many of the charts as there is room for. Their files exist after `draw`."""
        figures = []
        for chart in charts[: self.room]:
            words = re.findall("[a-z0-9]+", f"{owner} {chart.title} {chart.subtitle}".lower())
            self._names[name := "-".join(words)[:100]] += 1
            file = (
                f"charts/{name}.svg" if self._names[name] == 1 else f"charts/{name}_{self._names[name]}.svg"
            )
            self._site.keep(file)
            # So that a soak draws only those that have changed.
            stamp = hashlib.blake2b(ascii((__version__, chart)).encode(), digest_size=10).hexdigest()
            if not self._site.has(file, stamp):
                self._undrawn[file] = chart, stamp
            figures.append(Figure(chart, file))
        self.room -= len(figures)
        return figures

    def draw(self, processes: int) -> None:
        def write(file: str) -> None:
            from outlast._report.drawing import draw

            chart, stamp = self._undrawn[file]
            self._site.write(file, draw(chart), stamp)

        for_each(list(self._undrawn), write, processes)
