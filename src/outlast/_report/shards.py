"""Whether the shards that JUnit files hold make up one whole suite."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from outlast._junit.shard_record import ShardRecord

_LONGEST_LIST = 20  # of missing shards in a row, beyond which they are named as a range


class Found(NamedTuple):
    path: Path
    record: ShardRecord | None  # None for a suite that is no shard
    testcases: int


def find(path: Path, suite: Element) -> Found:
    properties = {
        each.get("name", ""): each.get("value", "") for each in suite.iterfind("properties/property")
    }
    return Found(path, ShardRecord.read(properties), len(suite.findall("testcase")))


def check(suites: Sequence[Found]) -> Iterator[str]:
    """Yields each problem. The split that most shards share counts as the right one."""
    for path in dict.fromkeys(path for path, record, _ in suites if record is None):
        yield f"{path}: holds a suite that is no shard; was it run with --outlast-shard?"
    shards = [(path, record, testcases) for path, record, testcases in suites if record]
    if not shards:
        yield "there is no shard at all"
        return
    votes = Counter((record.parts, record.collection, record.split) for _, record, _ in shards)
    parts, collection, split = votes.most_common(1)[0][0]
    files: dict[int, list[Path]] = defaultdict(list)
    for path, record, testcases in shards:
        name = f"shard {record} ({path})"
        if record.parts != parts:
            yield f"{name} is from another run: the others are in {parts} parts"
            continue
        files[record.number].append(path)
        if record.collection != collection:
            yield f"{name} is from another collection: its suite had other tests"
        elif record.split != split:
            yield f"{name} is from another split of the collection: it had other timings or groups"
        if (finished := min(record.finished, testcases)) < record.tests:
            yield f"{name} was cut short: {finished} of its {record.tests} tests finished"
    for number, paths in sorted(files.items()):
        if len(paths) > 1:
            yield f"shard {number}/{parts} is doubled: {', '.join(map(str, paths))}"
    for before, after in pairwise([0, *sorted(files), parts + 1]):
        if after - before - 1 > _LONGEST_LIST:
            yield f"shards {before + 1}/{parts} to {after - 1}/{parts} are missing"
        else:
            yield from (f"shard {number}/{parts} is missing" for number in range(before + 1, after))
