"""Reading what a report wrote, as its readers would."""

import csv
import json
import re
from html.parser import HTMLParser
from urllib.parse import urlsplit
from xml.etree import ElementTree

from markdown_it import MarkdownIt

ALL = ("--html=site", "--junit=junit.xml", "--csv=out.csv", "--markdown=summary.md")
# If any of this became markup, there would be an element or an attribute named `planted`.
HOSTILE = "</title></pre></svg>\"' planted=1 <planted>&amp; {{7*7}} $x^{$ ]]>--> é漢"

_VOID = ("meta", "link", "img", "input")


def toml(value):
    return json.dumps(value, ensure_ascii=False)


class Page(HTMLParser):
    """Fails unless the page is whole and its tags are balanced."""

    def __init__(self, path):
        super().__init__()
        self.path = path
        self._builder, self._open = ElementTree.TreeBuilder(), []
        self.feed(source := path.read_text(encoding="utf-8"))
        assert source.rstrip().endswith("</html>") and not self._open
        self.root = self._builder.close()

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, {name: value or "" for name, value in attributes})
        self._open.append(tag)
        if tag in _VOID:
            self.handle_endtag(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag
        self._builder.end(tag)

    def handle_data(self, data):
        if self._open:
            self._builder.data(data)

    def part(self, name):
        return self.root.find(f".//*[@id='{name}']")

    def text(self, name=None):
        return text_of(self.root if name is None else self.part(name))

    def rows(self, name):
        return [[text_of(cell) for cell in row] for row in self.part(name).findall(".//tbody/tr")]

    def follow(self, text):
        link = next(each for each in self.root.iter("a") if text_of(each) == text)
        return Page(self.path.parent / urlsplit(link.get("href")).path)

    def tiles(self):
        """Each cell's style and text, by its id."""
        return {
            tile.get("title").rpartition(": ")[0]: (tile.get("class").split()[1], text_of(tile))
            for tile in with_class(self.root, "tile")
        }

    def history(self):
        """Each cell's signs, by its id."""
        rows = self.part("history").findall(".//tr[@data-name]")
        return {row.get("data-name"): [text_of(cell) for cell in row.findall("td")] for row in rows}


def text_of(element):
    return " ".join("".join(element.itertext()).split())


def bare(text):
    """Without the commits' subjects and dates."""
    return re.sub(r" “.*?” \([\d-]+\)", "", text)


def with_class(element, name):
    return [each for each in element.iter() if name in each.get("class", "").split()]


def report(project, *args, page="index.html", **popen):
    """Writes every kind of report, and checks what must hold of any."""
    ran = project.outlast("report", *ALL, *args, **popen)
    assert ran.code == 0 and ran.out.splitlines()[-1] == "Wrote site/index.html", ran
    assert all(line.startswith("Wrote ") for line in ran.out.splitlines()), ran
    site = project.root / "site"
    pages = {path: Page(path) for path in site.rglob("*.html") if b"outlast report" in path.read_bytes()[:40]}
    for path, each in pages.items():
        assert str(project.root.parent) not in each.text()
        for element in each.root.iter():
            assert "planted" not in (element.tag, *element.attrib)
            if (link := element.get("href", element.get("src"))) not in (None, "data:,"):
                _check_link(site, pages, path, link)
    for path in site.glob("charts/*.svg"):
        assert not any("planted" in each.tag for each in ElementTree.parse(path).iter())
    check_junit(project.root / "junit.xml")
    summary = MarkdownIt("commonmark").render(project.read("summary.md"))
    assert "<planted" not in summary and summary.count("<details>") == summary.count("</details>")
    return pages[site / page]


def _check_link(site, pages, source, link):
    url = urlsplit(link)
    assert not url.scheme and not link.startswith("/"), link
    target = (source.parent / url.path).resolve() if url.path else source
    assert target.is_relative_to(site) and target.is_file(), link
    assert not url.fragment or pages[target].part(url.fragment) is not None, link


def check_junit(path):
    """What the parsers of GitLab and of Jenkins's JUnit plugin rely on."""
    root = ElementTree.parse(path).getroot()
    assert root.tag == "testsuites" and {child.tag for child in root} == {"testsuite"}
    cases = list(root.iter("testcase"))
    # GitLab drops all but one of the testcases that share these.
    assert len({(case.attrib["classname"], case.attrib["name"]) for case in cases}) == len(cases)
    for element in (root, *root, *cases):
        assert element.get("name") and re.fullmatch(r"\d+\.\d{3}", element.get("time"))
    for suite in (root, *root):
        for total, tag in {
            "tests": "testcase",
            "failures": "failure",
            "errors": "error",
            "skipped": "skipped",
        }.items():
            assert int(suite.get(total)) == len(list(suite.iter(tag)))
    for case in cases:
        verdicts = [child for child in case if child.tag in ("failure", "error", "skipped")]
        assert case.get("classname") and len(verdicts) <= 1
        # Jenkins shows the attribute as the summary, and GitLab only the text.
        assert all(each.get("message") and each.get("message") in each.text for each in verdicts)


def junit_cases(project):
    return {case.get("name"): case for case in ElementTree.parse(project.root / "junit.xml").iter("testcase")}


def verdicts(project):
    return {name: [child.tag for child in case] for name, case in junit_cases(project).items()}


def csv_rows(project):
    with (project.root / "out.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
