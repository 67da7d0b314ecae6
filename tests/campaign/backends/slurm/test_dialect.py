from pathlib import Path

import pytest

from outlast._campaign.backends.interface import Command, Output
from outlast._campaign.backends.slurm import dialect
from outlast._campaign.backends.slurm.dialect import Row
from seeds import any_text, seeded


def test_squeue_is_read_defensively():
    text = "CLUSTER: far\n\n 1 |a|FAILED|768|NonZeroExitCode \n2|b|FAILED|139|x\n3_[1-9]|c|PENDING||a, b|c\n"
    assert dialect.parse_squeue(text) == [
        Row("1", "a", "FAILED", 3, 0, "NonZeroExitCode"),
        Row("2", "b", "FAILED", 0, 11, "x"),
        Row("3_[1-9]", "c", "PENDING", 0, 0, "a, b", "c"),
    ]


def test_squeue_from_23_02_gives_the_status_and_the_signal():
    rows = dialect.parse_squeue("1|a|FAILED|3:0|x\n2|b|FAILED|0:9|x\n")
    assert [(row.status, row.signal) for row in rows] == [(3, 0), (0, 9)]


def test_no_answer_breaks_a_parser():
    for random in seeded(100):
        text = any_text(random, 60, likely="||||\n :;019²-Ax")
        for row in dialect.parse_squeue(text) + dialect.parse_sacct(text):
            assert row.status >= 0 and row.signal >= 0
        assert dialect.submitted_id(Output(1, text, "")) is None
        assert "\n" not in dialect.complaint("sbatch", Output(1, text, text))


@pytest.mark.parametrize("text", ["12\n", "12;far\n", "Quota: 90%\n12\n", "Submitted batch job 12\n"])
def test_the_id_is_found(text):
    assert dialect.submitted_id(Output(0, text, "sbatch: warning: low on credit")) == "12"


@pytest.mark.parametrize("options", [["-pa"], ["-p", "a"], ["--partition", "a"], ["-pb", "--partition=a"]])
def test_every_spelling_of_an_option(options):
    assert dialect.option([*options, "--partition-x=c"], "--partition", "-p") == "a"


@pytest.mark.parametrize("options", [["-a1-3"], ["--wait"], ["--wrap=true"], ["-N1", ":", "-N1"], ["-Ma,b"]])
def test_options_that_make_no_plain_job_are_refused(options):
    assert dialect.objection(options)


def test_options_that_only_look_like_them_are_not():
    assert (
        dialect.objection(["--wait-all-nodes=1", "--account=x", "-A", "x", "--cluster-constraint=a,b"])
        is None
    )


@pytest.mark.parametrize(
    ("timeout", "minutes"), [(0.1, 1), (45, 2), (60, 2), (300, 5), (3590, 60), (3601, 61)]
)
def test_the_backstop_covers_the_timeout_and_fits_round_limits(timeout, minutes):
    assert dialect.backstop_minutes(timeout) == minutes


@pytest.mark.parametrize(
    ("reason", "hopeless"),
    [
        ("PartitionNodeLimit", True),
        ("QOSMaxWallDurationPerJobLimit", True),
        ("QOSMinGRES", True),
        ("QOSMaxJobsPerUserLimit", False),
        ("AssocGrpCpuLimit", False),
        ("PartitionDown", False),
        ("ReqNodeNotAvail, Reserved for maintenance", False),
    ],
)
def test_only_reasons_that_no_waiting_mends_are_hopeless(reason, hopeless):
    assert dialect.can_never_start(Row("1", "a", "PENDING", reason=reason)) == hopeless


def test_only_a_dependency_is_hopeless_in_several_partitions():
    reasons = [
        "QOSMaxWallDurationPerJobLimit",
        "AssocMaxCpuPerJobLimit",
        "PartitionConfig",
        "DependencyNeverSatisfied",
    ]
    rows = [Row("1", "a", "PENDING", reason=reason, partition="a,b") for reason in reasons]
    assert list(map(dialect.can_never_start, rows)) == [False, False, False, True]


@pytest.mark.parametrize(
    ("timeout", "options", "asked"),
    [
        (120, [], "--time=7"),
        (120, ["-pshort"], "--time=5"),
        (300, ["-plong,short"], "--time=5"),
        (301, ["-pshort"], "--time=16"),
        (301, ["-pshort,long"], "--time=16"),
        (3600, [], "--time=90"),
        (86400, ["-plong"], "--time=2880"),
        (120, ["-t9"], "-t9"),
    ],
)
def test_the_time_asked_for_fits_the_partition_if_the_run_does(timeout, options, asked):
    limits = dialect.parse_sinfo("main*|1:30:00\nshort|5:00\nlong|2-00:00:00\nfree|infinite\n")
    command = Command(
        "t", ["run"], {}, ".", Path("log"), timeout, options=options, setup=["a"], teardown=["b"]
    )
    assert dialect.request(command, limits)[0] == asked


@pytest.mark.parametrize(
    ("options", "listing", "dead"),
    [
        (["-wa,b"], "a|up|alloc|\nb|up|drain|", ["b"]),
        (["-wa"], "a|up|resv|", []),
        (["-wa"], "a|down|idle|\na|up|mix|", []),
        ([], "a|up|alloc|x\nb|up|down*|x", []),
        (["-Cx&y"], "a|up|idle|x\nb|up|idle*|x,y", ["b"]),
        (["-Cx|y"], "a|up|idle|x\nb|up|drng|y", []),
        (["-Cz"], "", []),
    ],
)
def test_only_nodes_that_a_job_cannot_do_without_count_as_dead(options, listing, dead):
    assert dialect.dead_nodes(options, listing) == dead
