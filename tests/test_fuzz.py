"""Damaged input gives each of our parsers' own error, and no other. `FUZZ_CASES=100000` makes a long run."""

import contextlib
import json
import os
import re
import zlib

import pytest

from campaign.support import blocks
from outlast._campaign.backends.interface import Command, Ending, Output
from outlast._campaign.backends.slurm import dialect, verdict
from outlast._campaign.backends.slurm.files import Files
from outlast._campaign.backends.ssh import messages
from outlast._campaign.config import listers
from outlast._campaign.config.campaign import Campaign
from outlast._campaign.parsers import result_files
from outlast._junit import reader
from outlast._pytest.engine import events
from outlast._pytest.engine.agent_messages import Language, Ready
from outlast._pytest.ipc.messages import StopKind, StopRequest
from outlast._remote import wire
from outlast._report.merge import merge
from outlast._system.errors import BadInput
from seeds import any_bytes, seeded

CASES = int(os.environ.get("FUZZ_CASES", "250"))
ODD = [
    b"",
    b"-1",
    b"0",
    b"1e999",
    b"nan",
    b"9" * 400,
    b"9" * 5000,
    b"null",
    b"true",
    b"[]",
    b"{}",
    b'""',
    b"[[]]",
    b'"$"',
]
ODD += [b"[" * 2000, b"\0", b"\xff", "²".encode(), b'"\\ud800"', b"\r\n", b"|", b"&#0;"]
JUNIT = b"""<?xml version="1.0" encoding="utf-8"?><testsuites failures="1"><testsuite name="s" time="1.5">
<properties><property name="outlast.shard" value="1/2"/><property name="outlast.shard.tests" value="2"/>
<property name="outlast.shard.finished" value="2"/><property name="outlast.shard.split" value="a"/>
<property name="outlast.shard.collection" value="b"/></properties>
<testcase name="a" time="1" status="run"><failure message="m">text</failure></testcase>
<testcase name="b"><skipped/><system-out>x</system-out></testcase></testsuite></testsuites>"""


def damaged(*samples):
    """Each is a sample with a few of its words replaced, dropped or repeated."""
    for random in seeded(CASES):
        words = re.findall(rb'"[^" \n]*"|[\w.]+|.', random.choice(samples), re.DOTALL)
        for _ in range(random.choice([1, 1, 2, 5])):
            at = random.randrange(len(words))
            words[at] = random.choice(
                [random.choice(ODD), random.choice(ODD), random.choice(words), any_bytes(random, 6)]
            )
        yield b"".join(words[: random.choice([None] * 9 + [at])])


def test_campaign_files(tmp_path):
    pages = ("campaign-file", "soak", "slurm", "ssh", "frameworks", "comparing", "reports")
    for text in damaged(*(block.encode() for page in pages for block in blocks(page, "toml"))):
        (tmp_path / "outlast.toml").write_bytes(text)
        with contextlib.suppress(BadInput):
            campaign = Campaign(tmp_path / "outlast.toml")
            campaign.check_variables(campaign.cells)


def test_site_files(tmp_path, monkeypatch):
    (tmp_path / "outlast.toml").write_text("jobs.a = { run = 'true', partition = 'p', uses.gpu = 1 }")
    monkeypatch.setenv("OUTLAST_SITE", str(tmp_path / "site.toml"))
    common = b'[partitions.p]\nmax_jobs = 2\nresources = { gpu = 2 }\nmax_pending = "1h"\nprepare = ["x"]\n'
    kinds = [
        b'scheduler = "slurm"\noptions = ["-p", "$HOME"]',
        b'scheduler = "ssh"\nhosts = { a = 1 }\nlost_after = 3',
    ]
    for text in damaged(*(common + kind for kind in kinds)):
        (tmp_path / "site.toml").write_bytes(text)
        with contextlib.suppress(BadInput):
            campaign = Campaign(tmp_path / "outlast.toml")
            campaign.check_variables(campaign.cells)
            assert campaign.partitions["p"].scheduler in ("local", "slurm", "ssh")


def test_frames_from_an_agent():
    codec = Language().codec
    said = [Ready(2, True), events.WorkerStarted(1, 0), StopRequest(StopKind.EXIT, "m", 3), {b"k": (1j, {2})}]
    for payload in damaged(codec.encode(said)):
        line = b"m" + payload
        with contextlib.suppress(wire.Garbled):
            for kind, body in wire.Reader().feed(b"@outlast:%08x%b\n" % (zlib.crc32(line), line)):
                found = codec.decode(body) if kind is wire.Kind.MESSAGE else None
                for each in found if isinstance(found, list) else ():
                    assert not isinstance(each, events.WorkerStarted) or isinstance(
                        each.number + each.slot, int
                    )


def test_messages_from_an_ssh_host():
    said = [
        messages.Wrote("1", "output", b"data", "a"),
        messages.Finished("1", Ending("failed", "why", 1.5, None, 3)),
    ]
    for payload in damaged(*map(messages.CODEC.encode, said)):
        with contextlib.suppress(wire.Garbled):
            match messages.CODEC.decode(payload):
                case messages.Wrote(token, kind, data, path):
                    assert (token + path + kind).encode(errors="replace") + data
                case messages.Finished(_, ending):
                    assert ending.outcome == "failed" and isinstance(ending.seconds, int | float | None)


def test_slurms_replies_and_result_records(tmp_path):
    command = Command("t", [], {}, ".", tmp_path / "1.log", 5.0)
    command.log.write_text("abc")
    files = Files(command)
    record = (
        b"t 12 7 100.5 101.5 3 end\nfailed run\ntimes 0m1.5s 0m0.5s 0m2.5s 0m1.5s\nload 0.5\npeak 100\nend\n"
    )
    for text in damaged(
        b"12|outlast-t|FAILED|7:0|None|main|\n", b"12|outlast-t|CANCELLED by 1|0:9\n", b"12;c\n", record
    ):
        output = Output(0, *[text.decode(errors="replace")] * 2)
        dialect.submitted_id(output), dialect.submit_failure(output), dialect.complaint("sbatch", output)
        (tmp_path / "1.t.result").write_bytes(text)
        found = files.record()
        for row in [None, *dialect.parse_squeue(output.stdout), *dialect.parse_sacct(output.stdout)]:
            ending = verdict.decide(command, row, found) or verdict.without_record(command, "12", row)
            assert ending.outcome != "passed" or (found and int(found.outcome) == 0)


def test_junit_files(tmp_path):
    for text in damaged(JUNIT):
        (tmp_path / "in.xml").write_bytes(text)
        problem, cases = reader.read_results(str(tmp_path), ["in.xml"])
        failed = any(outcome == "failed" for _, _, outcome, _, _ in cases)
        # The sample has one failure, which its totals claim too, so no damage to either alone may pass.
        if b'<testsuites failures="1">' in text or b'<failure message="m">text</failure>' in text:
            assert problem or failed, text
        totals = merge(tmp_path / "out.xml", [tmp_path / "in.xml"], check=True).totals
        assert problem or failed == bool(totals["failures"] + totals["errors"]), text


@pytest.mark.parametrize("key", [None, "benchmarks.0.real_time"])
def test_benchmark_files_and_lists(tmp_path, key):
    google = {"name": "a", "run_type": "iteration", "real_time": 2.5, "time_unit": "ns"}
    samples = [
        {
            "context": {},
            "benchmarks": [google, google, google | {"run_type": "aggregate", "aggregate_name": "median"}],
        },
        {"results": [{"command": "a", "mean": 1.5, "median": 1.5}]},
        {"machine_info": {}, "benchmarks": [{"name": "a", "fullname": "b", "stats": {"median": 1.5}}]},
    ]
    for text in damaged(*(json.dumps(each).encode() for each in samples)):
        (tmp_path / "r.json").write_bytes(text)
        with contextlib.suppress(result_files.Unusable):
            values = result_files.read(str(tmp_path), {"t": ("r.json", key, None)})
            assert values and all(abs(value) < float("inf") for value in values.values())
        with contextlib.suppress(ValueError):
            assert all(listers.read_values(str(tmp_path / "r.json"), 10))
