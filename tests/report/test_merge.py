import contextlib
import resource
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

from outlast._junit.reader import DEEPEST
from outlast._report.merge import merge
from outlast._system.errors import BadInput
from seeds import any_bytes, seeded

SAMPLE = """<?xml version="1.0" encoding="utf-8"?>
<testsuites name="pytest tests">
  <testsuite name="pytest" tests="5" failures="1" errors="1" skipped="1" time="2.5" hostname="n1">
    <properties><property name="commit" value="abc"/></properties>
    <testcase name="passes[é]" time="1">
      <properties><property name="rss" value="1&#10;2"/></properties>
    </testcase>
    <testcase name="flaky"><flakyFailure><stackTrace>a &lt; b</stackTrace></flakyFailure></testcase>
    <testcase name="fails"><failure>50%&#13;100%</failure><rerunFailure message="first"/></testcase>
    <testcase name="errs"><error/><system-out><![CDATA[<raw>]]></system-out></testcase>
    <testcase name="skips"><skipped/></testcase>
  </testsuite>
</testsuites>
"""


def merged(folder, *contents):
    inputs = [Path(folder, f"{number}.xml") for number in range(len(contents))]
    for path, content in zip(inputs, contents, strict=True):
        path.unlink(missing_ok=True)  # far quicker than writing over it
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    merge(Path(folder, "out.xml"), inputs)
    return ET.parse(Path(folder, "out.xml")).getroot()


def totals(element):
    return [int(element.get(name)) for name in ("tests", "failures", "errors", "skipped")]


def text_of(element):
    return ET.tostring(element).strip()


@pytest.mark.parametrize(("written", "seconds"), [("1,234.5", 1234.5), ("0,5", 0.5), ("soon", 0)])
def test_a_time_is_read_as_surefire_writes_it_in_any_locale(tmp_path, written, seconds):
    root = merged(tmp_path, f'<testsuite><testcase time="{written}"/></testsuite>')
    assert float(root.get("time")) == seconds


def test_julias_ways_to_say_skipped_are_counted(tmp_path):
    cases = '<testcase><skip/></testcase><testcase tests="1" skipped="1"/><testcase tests="2" skipped="1"/>'
    assert totals(merged(tmp_path, f"<testsuite>{cases}</testsuite>")) == [3, 0, 0, 2]


def test_suites_are_copied_whole_under_true_totals(tmp_path):
    root = merged(tmp_path, SAMPLE, SAMPLE)
    assert (root.tag, totals(root), root.get("time")) == ("testsuites", [10, 2, 2, 2], "5.000")
    assert [text_of(suite) for suite in root] == [text_of(ET.fromstring(SAMPLE)[0])] * 2


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("utf-8", "utf-16").encode("utf-16"),
        SAMPLE.replace("utf-8", "windows-1252").encode("cp1252"),
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("<testsuites ", '<!DOCTYPE xml><testsuites xmlns="urn:example:junit" '),
        SAMPLE.replace('<testsuites name="pytest tests">', "").replace("</testsuites>", ""),
        SAMPLE.replace('tests="5" failures="1"', 'tests="many" failures="0"'),
    ],
    ids=["bom", "utf-16", "windows-1252", "crlf", "doctype-and-namespace", "bare-suite", "false-totals"],
)
def test_other_spellings_give_the_same_file(tmp_path, content):
    assert text_of(merged(tmp_path, content)) == text_of(merged(tmp_path, SAMPLE))


def test_nested_suites_count_each_testcase_once(tmp_path):
    root = merged(
        tmp_path,
        """<testsuite name="outer"><testcase time="1"/><testsuite name="inner" time="?">
           <testcase time="2"><failure/><failure/><error/></testcase></testsuite></testsuite>""",
    )
    assert [totals(each) for each in (root, *root.iter("testsuite"))] == [
        [2, 1, 1, 0],
        [2, 1, 1, 0],
        [1, 1, 1, 0],
    ]
    assert root.get("time") == "3.000"


def test_what_stands_outside_any_suite_is_kept(tmp_path):
    root = merged(
        tmp_path,
        """<testsuites><properties><property name="os"/></properties><testcase><failure/></testcase>
           <testsuite name="broken"><error message="no fixture"/></testsuite></testsuites>""",
    )
    assert totals(root) == [1, 1, 1, 0]
    assert [suite.get("name") for suite in root] == ["0", "broken"]
    assert root.find("testsuite/properties/property").get("name") == "os"


def test_empty_shards_are_fine(tmp_path):
    assert totals(merged(tmp_path, "<testsuites/>", '<testsuite tests="0"/>')) == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty or cut off"),
        (SAMPLE[:-30], "cut off"),
        (SAMPLE + SAMPLE, "not well-formed"),
        ("<testsuite>\x1b[31m</testsuite>", "line 1, column 11"),
        ("<coverage/>", "its root is <coverage>"),
        ('<?xml version="1.0" encoding="klingon"?><testsuite/>', "encoding"),
        ('<?xml version="1.0" encoding="shift_jis"?><testsuite/>', "encoding"),
        ('<!DOCTYPE a [<!ENTITY x "text">]><testsuite name="&x;"/>', "entities"),
        ('<!DOCTYPE a [<!ENTITY x SYSTEM "0.xml">]><testsuite>&x;</testsuite>', "entities"),
        ("<testsuite>" * 5000 + "</testsuite>" * 5000, f"more than {DEEPEST} deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_input_is_named_and_nothing_is_written(tmp_path, content, cause):
    (tmp_path / "out.xml").write_text("earlier")
    with pytest.raises(BadInput, match=rf"1\.xml: .*{cause}"):
        merged(tmp_path, SAMPLE, content)
    assert (tmp_path / "out.xml").read_text() == "earlier"


def test_no_cut_goes_unnoticed(tmp_path):
    whole = SAMPLE.strip().encode()
    for length in range(len(whole)):
        with pytest.raises(BadInput):
            merged(tmp_path, whole[:length])


def test_damage_gives_a_clear_error_or_a_sound_file(tmp_path):
    for random in seeded(300):
        content = bytearray(SAMPLE.encode())
        for _ in range(random.randint(1, 3)):
            start = random.randint(0, len(SAMPLE))
            content[start : start + random.choice([0, 1, random.randint(0, 12)])] = any_bytes(random, 4)
        with contextlib.suppress(BadInput):
            root = merged(tmp_path, bytes(content))
            assert totals(root)[0] == len(list(root.iter("testcase")))


def any_suite(random, depth):
    tag = random.choice(["testsuite", "testsuites"])
    claim = random.choice(["", "7", "-1", "nan", "inf", "1e999"])
    verdicts = ["", "<failure/>", "<error/>", "<skipped/>", "<flakyFailure/>"]
    parts = [
        any_suite(random, depth - 1)
        if depth and random.random() < 0.3
        else f"<testcase>{random.choice(verdicts)}</testcase>"
        for _ in range(random.randint(0, 4))
    ]
    return f'<{tag} tests="{claim}" time="{claim}">{"".join(parts)}</{tag}>'


def test_totals_match_the_elements_at_every_level(tmp_path):
    tags = ("testcase", "failure", "error", "skipped")
    for random in seeded(100):
        files = [any_suite(random, depth=4) for _ in range(random.randint(1, 3))]
        root = merged(tmp_path, *files)
        assert totals(root) == ["".join(files).count(f"<{tag}") for tag in tags]
        assert float(root.get("time")) < 10_000
        for suite in root.iter("testsuite"):
            assert totals(suite) == [len(list(suite.iter(tag))) for tag in tags]


def test_the_command_adds_to_its_own_output_and_reads_each_file_once(project):
    project.write("all.xml", SAMPLE)
    project.write("new.xml", SAMPLE)
    ran = project.outlast("merge", "all.xml", "all.xml", "new.xml", "./new.xml")
    assert ran.code == 0 and "files 2, tests 10, failures 2" in ran.out, ran
    assert totals(ET.fromstring(project.read("all.xml"))) == [10, 2, 2, 2]
    assert sorted(path.name for path in project.root.iterdir()) == ["all.xml", "new.xml"]


@pytest.mark.parametrize(
    "first",
    [SAMPLE.encode(), SAMPLE.encode("utf-16"), SAMPLE[:200].encode()],
    ids=["whole", "utf-16", "cut-off"],
)
def test_a_forgotten_output_costs_no_results(tmp_path, first):
    shards = [tmp_path / "1.xml", tmp_path / "2.xml"]
    shards[0].write_bytes(first)
    shards[1].write_bytes(SAMPLE.encode())
    with pytest.raises(BadInput, match=r"1\.xml is named first"):
        merge(shards[0], shards[1:])
    assert shards[0].read_bytes() == first and sorted(tmp_path.iterdir()) == shards
    # An earlier merge is replaced without a word.
    for _ in range(2):
        assert not merge(tmp_path / "all.xml", shards[1:]).warnings


def test_the_command_names_every_bad_input(project):
    project.write("cut[bold].xml", SAMPLE[:200])
    ran = project.outlast("merge", "out.xml", "missing.xml", "cut[bold].xml", ".")
    assert ran.code == 2 and "Traceback" not in ran.out, ran
    assert "missing.xml: No such file" in ran.out and "cut[bold].xml: is empty or cut off" in ran.out
    assert not (project.root / "out.xml").exists()


def test_the_command_warns_of_failures_that_only_the_totals_know(project):
    project.write("a.xml", '<testsuite tests="3" errors="1"/>')
    ran = project.outlast("merge", "new/folder/out.xml", "a.xml")
    assert ran.code == 0 and "a.xml: its totals claim failures" in ran.out, ran
    assert totals(ET.fromstring(project.read("new/folder/out.xml"))) == [0, 0, 1, 0]


def test_the_command_writes_through_a_link(project):
    project.write("a.xml", SAMPLE)
    (project.root / "link.xml").symlink_to("real.xml")
    assert project.outlast("merge", "link.xml", "a.xml").code == 0
    assert "flakyFailure" in project.read("real.xml")


def test_a_write_that_fails_keeps_the_old_output(project):
    project.write("a.xml", SAMPLE)
    project.write("out.xml", "earlier")
    project.env["PYTHONDONTWRITEBYTECODE"] = "1"
    ran = project.outlast(
        "merge", "out.xml", "a.xml", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
    )
    assert ran.code == 4 and "cannot write out.xml" in ran.out, ran
    assert project.read("out.xml") == "earlier" and len(list(project.root.iterdir())) == 2
