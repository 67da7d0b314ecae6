"""Where a metric moved from one commit to the next. Unlike `changes`, this needs no library and no long history."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from outlast._analysis.intervals import Estimate, estimate, median

_POOLED = 5  # commits on each side, whose samples are taken together
_STANDS_OUT, _STANDS_FAR_OUT = 4, 6  # times the usual move between neighbours
_LARGE = 0.2


class Jump(NamedTuple):
    first: int  # the index of the first point after it
    old: float
    new: float
    found: Estimate
    sure: bool  # or else it is only too large to keep quiet about


def jumps(points: Sequence[Sequence[float]], threshold: float, risk: float) -> Iterator[Jump]:
    """Each point is one commit's samples. `risk` is that of a false alarm at any one commit."""
    medians = list(map(median, points))
    moves = [abs(new - old) / (abs(old) or abs(new) or 1) for old, new in pairwise(medians)]
    # Repeats know nothing of the drift between sweeps, but the moves between other commits do.
    quiet = sorted(moves)[:-1]
    noise = quiet[(len(quiet) - 1) // 2] if quiet else 0
    splits = [
        index for index, move in enumerate(moves, 1) if move and move >= max(threshold, _STANDS_OUT * noise)
    ]
    ends = [0, *splits, len(points)]
    for start, split, end in zip(ends, splits, ends[2:], strict=False):
        old = list(chain(*points[max(start, split - _POOLED) : split]))
        new = list(chain(*points[split : min(end, split + _POOLED)]))
        found = estimate(old, new, risk)
        # One odd commit, and the return from it, say little without enough samples.
        lasts = (end - split > 1 or end == len(points)) and (split - start > 1 or start == 0)
        large = min(moves[split - 1], abs(found.ratio - 1)) >= max(_LARGE, threshold, _STANDS_FAR_OUT * noise)
        if (sure := found.moved(threshold)) or (lasts and large):
            yield Jump(split, median(old), median(new), found, sure)
