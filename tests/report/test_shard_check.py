import os
import subprocess
import sys

import pytest

from outlast._junit.shard_record import ShardRecord
from outlast._report.merge import merge


def shard(number, parts=3, collection="c", split="s", finished=2, testcases=2):
    record = ShardRecord(number, parts, collection, split, 2, finished)
    properties = "".join(f'<property name="{n}" value="{v}"/>' for n, v in record.properties().items())
    return f"<testsuite><properties>{properties}</properties>{'<testcase/>' * testcases}</testsuite>"


def problems(folder, *texts):
    paths = [folder / f"{name}.xml" for name in "abcdef"[: len(texts)]]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return [each.replace(f"{folder}/", "") for each in merge(folder / "all.xml", paths, check=True).problems]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (shard(2), []),
        (shard(1), ["shard 1/3 is doubled: a.xml, b.xml", "shard 2/3 is missing"]),
        (shard(2, finished=1), ["shard 2/3 (b.xml) was cut short: 1 of its 2"]),
        (shard(2, testcases=0), ["shard 2/3 (b.xml) was cut short: 0 of its 2"]),
        (shard(2, collection="x", split="x"), ["shard 2/3 (b.xml) is from another collection"]),
        (shard(2, split="x"), ["shard 2/3 (b.xml) is from another split"]),
        (shard(2, parts=4), ["shard 2/4 (b.xml) is from another run", "shard 2/3 is missing"]),
        (shard(2)[:-30], ["b.xml: is empty or cut off", "shard 2/3 is missing"]),
        (shard(4), ["b.xml: holds a suite that is no shard", "shard 2/3 is missing"]),
        (shard(2, finished="x"), ["b.xml: holds a suite that is no shard", "shard 2/3 is missing"]),
        ("<testsuites/>", ["shard 2/3 is missing"]),
    ],
)
def test_each_problem_is_named(tmp_path, second, expected):
    found = problems(tmp_path, shard(1), second, shard(3))
    assert len(found) == len(expected) and all(map(str.startswith, found, expected)), found


def test_a_merge_of_shards_can_be_checked_again(tmp_path):
    assert problems(tmp_path, shard(1), shard(2)) == ["shard 3/3 is missing"]
    assert problems(tmp_path, (tmp_path / "all.xml").read_text(), shard(3)) == []


def test_nothing_is_no_whole_suite_and_a_vast_gap_is_one_line(tmp_path):
    assert problems(tmp_path, "<testsuites/>") == ["there is no shard at all"]
    assert problems(tmp_path, shard(1, 999_999_999)) == [
        "shards 2/999999999 to 999999999/999999999 are missing"
    ]


def test_a_missing_shard_fails_though_nobody_reads_the_message(tmp_path):
    (tmp_path / "a.xml").write_text(shard(1))
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as unread:
        argv = [sys.executable, "-m", "outlast", "merge", "--check", "all.xml", "a.xml"]
        assert subprocess.run(argv, cwd=tmp_path, stderr=unread, check=False).returncode == 1
