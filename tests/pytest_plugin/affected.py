"""Reading which tests `--outlast-affected` would run, and why."""

import re

WHY = "--outlast-why"


def reasons(ran):
    return dict(re.findall(r"^outlast: (?:.*: )?\S+::test_(\S+) - (.*)", ran.out, re.MULTILINE))


def listed(suite, *flags):
    ran = suite.pytest(WHY, "--collect-only", "-q", *flags)
    assert ran.code == 0, ran
    assert {
        name.rpartition("::test_")[2] for name in re.findall(r"^\S+::\S+$", ran.out, re.MULTILINE)
    } == set(reasons(ran))
    return reasons(ran)
