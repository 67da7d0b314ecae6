"""The pages in a real Chromium, from files and from below the root of a server."""

import functools
import http.server
import os
import re
import shutil
import threading

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from campaign.support import CampaignProject, Repository
from harness import wait_until
from pytest_plugin.support import ONE, Suite
from report.support import HOSTILE, toml

pytestmark = pytest.mark.outlast(group="browser")  # one browser for them all

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
SCRIPTED = "<img src=x onerror=document.title='ran'><script>document.title='ran'</script>"
BROKEN = "bench[engine=lsm,threads=2]"
PAGES = ("campaign/site/index.html", "campaign/site/job-bench.html", "suite/site/index.html")


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    if not (program and driver):
        give_up = pytest.fail if os.environ.get("REQUIRE_BROWSER") == "1" else pytest.skip
        give_up("no browser: chromium and chromedriver must be on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('profile')}"):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # as root it does not start otherwise
    # Given both paths, selenium looks for nothing and downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    emulate(chromium, 1280, "light")
    yield chromium
    assert chromium.get_log("browser") == []  # no script error, and no file that failed to load


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    project, suite = CampaignProject(folder / "campaign"), Suite(folder / "suite")
    project.campaign(
        f"""
        source.repo = "upstream"
        [jobs.bench]
        matrix.engine = ["btree", "lsm"]
        matrix.threads = [1, 2, 3, 4, 5, 6]
        run = 'echo "ops=$threads"; if [ "$engine$threads" = "$(cat "$OUTLAST_CHECKOUT/bad")" ]; then exit 7; fi'
        metrics.ops.pattern = 'ops=(.+)'
        [jobs.odd]
        matrix.text = {toml([SCRIPTED, HOSTILE, "long" * 80])}
        run = 'echo "$text"; false'
        """
    )
    upstream = Repository(project)
    for bad in ("", "lsm2"):
        upstream.commit(bad=bad)
        project.sweep(75)
    project.expect(0, "report", "--html", "site")
    suite.tests("def test_wobbles(): assert spy.nth('w') > 1\ndef test_broken(): assert False")
    suite.pytest(ONE, "--outlast-retries=1")
    assert suite.outlast("report", "--html", "site").code == 0
    yield folder
    project.close()
    suite.close()


@pytest.fixture(params=["file", "http"])
def base(request, folder):
    if request.param == "file":
        yield folder.as_uri()
        return
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def emulate(browser, width, scheme):
    size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


def shown(browser, selector):
    return browser.execute_script(
        """return [...document.querySelectorAll(arguments[0])]
           .filter(each => each.checkVisibility({visibilityProperty: true})).map(each => each.innerText.trim())""",
        selector,
    )


def find(browser, selector):
    return browser.find_element(By.CSS_SELECTOR, selector)


def click(browser, link):
    before = browser.current_url
    link.click()
    wait_until(
        lambda: (
            browser.current_url != before
            and browser.execute_script("return document.readyState") == "complete"
        )
    )


def test_links_lead_from_the_overview_to_a_log_and_back(browser, base):
    browser.get(f"{base}/campaign/site/index.html")
    click(browser, browser.find_element(By.LINK_TEXT, "bench"))
    assert (
        browser.execute_script("return [...document.images].map(each => each.naturalWidth > 0)") == [True] * 3
    )
    click(browser, find(browser, f".history tr[data-name='{BROKEN}'] a.passed"))
    assert shown(browser, "h1") == [BROKEN]
    assert shown(browser, ".attempt:target pre") == ["ops=2"] and "passed" in find(browser, ":target").text
    fetched = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
    assert all(url.startswith(f"{base}/campaign/site/") for url in fetched)
    click(browser, browser.find_element(By.LINK_TEXT, "campaign"))
    assert shown(browser, "h1") == ["11 of 15 cells passed"]


def test_filters_combine(browser, base):
    browser.get(f"{base}/campaign/site/job-bench.html")
    assert len(shown(browser, "#cells .name")) == 12
    Select(find(browser, "[aria-label=threads]")).select_by_visible_text("2")
    assert shown(browser, "#cells .name") == ["bench[engine=btree,threads=2]", BROKEN]
    assert len(shown(browser, ".tile")) == len(shown(browser, ".history [data-name]")) == 2
    Select(find(browser, "[aria-label=State]")).select_by_visible_text("failed")
    assert shown(browser, "#cells .name") == [BROKEN] and shown(browser, ".matrix tbody th") == ["lsm"]
    find(browser, "input").send_keys("BTREE\n")
    assert shown(browser, "[data-tags]") == [] and shown(browser, "output") == [
        "Nothing on this page matches."
    ]

    browser.get(f"{base}/campaign/site/index.html")
    find(browser, "input").send_keys("status lsm")
    assert shown(browser, "#attention .name") == [BROKEN]

    browser.get(f"{base}/suite/site/index.html")
    find(browser, "input").send_keys("wobb")
    assert set(shown(browser, "td.name")) == {"test_it.py::test_wobbles"}


def test_users_text_runs_no_script(browser, folder):
    browser.get(f"{folder.as_uri()}/campaign/site/index.html")
    assert browser.title.startswith("campaign")
    click(browser, browser.find_element(By.PARTIAL_LINK_TEXT, "onerror"))
    assert browser.title.startswith(f"odd[text={SCRIPTED}]") and shown(browser, ".attempt pre") == [SCRIPTED]


def test_pages_fit_a_phone(browser, folder):
    emulate(browser, 360, "light")
    for path in (
        *(folder / page for page in PAGES),
        *folder.glob("campaign/site/cells/*"),
        folder / "campaign/site/job-odd.html",
    ):
        browser.get(path.as_uri())
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360, path


def luminance(colour):
    channels = [float(each) / 255 for each in re.findall(r"[\d.]+", colour)[:3]]
    linear = [each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_that_wcag_asks_for(browser, folder, scheme):
    emulate(browser, 1280, scheme)
    for page in PAGES:
        browser.get((folder / page).as_uri())
        pairs = browser.execute_script(
            """const back = each => {
                 const colour = getComputedStyle(each).backgroundColor;
                 return colour === "rgba(0, 0, 0, 0)" ? back(each.parentElement) : colour;
               };
               return [...document.querySelectorAll("body, a, p, th, small, li, .badge, .mark")]
                 .map(each => [getComputedStyle(each).color, back(each)])"""
        )
        assert (luminance(pairs[0][1]) < 0.1) == (scheme == "dark")
        for pair in set(map(tuple, pairs)):
            darker, lighter = sorted(map(luminance, pair))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair
