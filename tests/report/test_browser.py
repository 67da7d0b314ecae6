"""The pages in a real Chromium, from files and from below the root of a server."""

import functools
import http.server
import os
import shutil
import threading
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

from campaign.support import CampaignProject, Repository
from harness import REPOSITORY, wait_until
from pytest_plugin.support import ONE, Suite
from report.firefox import FIREFOX, firefox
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
        matrix.threads = [1, 2, 3, 4, 5, 16]
        repeats = 3
        run = '''
        echo "ops=$threads"
        if [ "$engine$threads" = "$(cat "$OUTLAST_CHECKOUT/bad")" ]; then printf "\\033[33mfatal\\n"; exit 7; fi
        '''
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
    suite.tests(
        "def test_wobbles(): assert spy.nth('w') > 1\ndef test_broken(): assert False\n"
        "@pytest.mark.parametrize('i', range(40))\ndef test_fine(i): time.sleep(0.2 * (i == 0))"
    )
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
        browser.execute_script("return [...document.images].map(each => each.naturalWidth > 0)") == [True] * 7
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
    Select(find(browser, "[aria-label=threads]")).select_by_value("2")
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
    assert set(shown(browser, "td.name > :first-child")) == {"test_it.py::test_wobbles"}


def test_a_filter_is_in_the_address_and_survives_going_back(browser, base):
    browser.get(f"{base}/campaign/site/job-bench.html")
    find(browser, "input").send_keys("threads=1")
    Select(find(browser, "[aria-label=engine]")).select_by_value("lsm")
    address = browser.current_url
    assert address.endswith("?q=threads%3D1&axis.engine=lsm")
    click(browser, find(browser, "#cells tr:not(.unwanted) a"))
    for arrive in (browser.back, lambda: browser.get("about:blank") or browser.get(address)):
        arrive()
        wait_until(lambda: shown(browser, "#cells .name") == ["bench[engine=lsm,threads=1]"])


def test_charts_follow_the_filter(browser, base):
    browser.get(f"{base}/campaign/site/job-bench.html?axis.engine=lsm&q=threads%3D3")
    wait_until(lambda: shown(browser, "figure .legend span") == ["■ engine=lsm"] * 2, 20)
    assert len(shown(browser, "figure")) == 2
    browser.get(find(browser, "figure img").get_attribute("src"))
    series = "return [0, 1].map(n => getComputedStyle(document.querySelector(`[id^=series${n}]`)).display)"
    assert browser.execute_script(series) == ["none", "inline"]
    browser.get_log("browser")  # an image names no icon, so the browser has looked for one


def test_passed_tests_are_found_and_long_ones_are_named_in_the_timeline(browser, base):
    browser.get(f"{base}/suite/site/index.html")
    assert "test_fine[0]" in find(browser, "#timeline .timeline").text
    find(browser, "input").send_keys("fine[39]")
    wait_until(lambda: shown(browser, "#found .name") == ["test_it.py::test_fine[39]"])


def test_a_page_takes_few_tab_stops_and_arrows_move_within_a_table(browser, folder):
    browser.get((folder / PAGES[1]).as_uri())
    stops = []
    while len(stops) < 40 and (not stops or stops[-1].tag_name != "body"):
        webdriver.ActionChains(browser).send_keys(Keys.TAB).perform()
        stops.append(browser.switch_to.active_element)
    assert stops[0].get_attribute("textContent") == "Skip to the content" and len(stops) < 25
    find(browser, ".tile").send_keys(Keys.RIGHT)
    browser.switch_to.active_element.send_keys(Keys.DOWN)
    assert browser.switch_to.active_element.get_attribute("title").startswith(BROKEN)


def every_kind(folder):
    others = (
        "campaign/site/job-odd.html",
        "campaign/site/cells/*",
        "campaign/site/logs/*",
        "suite/site/tests/*",
    )
    troubled = (
        path for pattern in others for path in folder.glob(pattern) if b"badge failed" in path.read_bytes()
    )
    return [*(folder / page for page in PAGES), *troubled]


def test_small_tables_have_no_scrollbars_and_a_phone_cuts_no_label_or_value(browser, folder):
    cut = """return [...document.querySelectorAll(arguments[0])].filter(each => each.checkVisibility() && (
               each.scrollWidth > each.clientWidth || each.getBoundingClientRect().right > innerWidth
             )).map(each => each.innerText)"""
    for width, selector in ((1280, ".scroll"), (360, ".history tbody th, .list td")):
        emulate(browser, width, "light")
        for page in PAGES[1:]:
            browser.get((folder / page).as_uri())
            assert browser.execute_script(cut, selector) == [], page


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_finds_no_violation(browser, folder, scheme):
    if not (axe := Path(REPOSITORY, "build/node_modules/axe-core/axe.min.js")).exists():
        give_up = pytest.fail if os.environ.get("REQUIRE_BROWSER") == "1" else pytest.skip
        give_up("no axe-core: npm install --prefix build axe-core")
    emulate(browser, 1280 if scheme == "light" else 360, scheme)
    for path in every_kind(folder):
        browser.get(path.as_uri())
        browser.execute_script(
            f"document.querySelectorAll('details').forEach(each => each.open = true);{axe.read_text()}"
        )
        found = browser.execute_async_script(
            "axe.run({preload: false}).then(each => arguments[0](each.violations))"
        )
        assert [(each["id"], each["nodes"][0]["html"][:200]) for each in found] == [], path


def test_users_text_runs_no_script(browser, folder):
    browser.get(f"{folder.as_uri()}/campaign/site/index.html")
    assert browser.title.startswith("campaign")
    click(browser, browser.find_element(By.PARTIAL_LINK_TEXT, "onerror"))
    assert browser.title.startswith(f"odd[text={SCRIPTED}]") and shown(browser, ".attempt pre") == [SCRIPTED]


def test_pages_fit_a_phone(browser, folder):
    emulate(browser, 360, "light")
    for path in every_kind(folder):
        browser.get(path.as_uri())
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360, path


def test_a_breadcrumb_keeps_the_filter_and_a_choice_names_its_axis(browser, base):
    browser.get(f"{base}/campaign/site/job-bench.html?axis.threads=2&state=failed")
    assert Select(find(browser, "[aria-label=threads]")).first_selected_option.text == "threads=2"
    click(browser, find(browser, "#cells tr:not(.unwanted) a"))
    click(browser, browser.find_element(By.LINK_TEXT, "bench"))
    wait_until(lambda: shown(browser, "#cells .name") == [BROKEN])
    click(browser, browser.find_element(By.LINK_TEXT, "campaign"))
    wait_until(lambda: shown(browser, "#attention .name") == [BROKEN])


@pytest.mark.parametrize(
    ("query", "missing"),
    [("axis.threads=32", "threads=32"), ("axis.gone=1", "gone=1"), ("state=spent", "state spent")],
)
def test_a_link_to_a_value_that_has_gone_says_so(browser, folder, query, missing):
    browser.get(f"{(folder / PAGES[1]).as_uri()}?{query}")
    wait_until(lambda: shown(browser, "output") == [f"Nothing on this page matches: it has no {missing}."])
    assert shown(browser, "#cells .name") == []
    Select(find(browser, "select:has(.missing)")).select_by_index(0)
    assert len(shown(browser, "#cells .name")) == 12


def test_a_suspect_is_on_the_first_screen_but_in_no_heading_and_the_filter_finds_it(browser, folder):
    browser.get((folder / PAGES[0]).as_uri())
    (heading,), (hint,) = shown(browser, ".incident h3"), shown(browser, ".incident > .hint")
    assert heading.startswith("First seen") and "change 1" not in heading and not shown(browser, ".culprit")
    assert hint.startswith("Suspects: ") and "“change 1”" in hint and "; the machine;" in hint
    assert find(browser, ".incident > .hint").rect["y"] < 500
    find(browser, "input[type=search]").send_keys(hint.split()[1])
    wait_until(lambda: shown(browser, "#attention .name") == [BROKEN])


def test_the_word_flaky_finds_flaky_tests(browser, folder):
    browser.get(f"{(folder / PAGES[2]).as_uri()}?q=flaky")
    wait_until(lambda: shown(browser, "#found a, #flaky td.name") == ["test_it.py::test_wobbles"] * 2)


def test_the_filters_address_in_firefox(project, folder):
    if not FIREFOX:
        give_up = pytest.fail if os.environ.get("REQUIRE_BROWSER") == "1" else pytest.skip
        give_up("no Firefox: firefox-esr must be on PATH")
    rows = "[...document.querySelectorAll('#cells tr:not(.unwanted) .name')].map(each => each.innerText)"
    with firefox(project) as browser:
        browser.send("WebDriver:Navigate", url=(folder / PAGES[1]).as_uri())
        browser.send("WebDriver:ElementSendKeys", id=browser.find("input"), text="threads=1")
        browser.send("WebDriver:ElementClick", id=browser.find("option[value=lsm]"))
        assert browser.evaluate("location.search") == "?q=threads%3D1&axis.engine=lsm"
        # Firefox puts a form's old values back by itself, on a return and on a reload.
        for way_back in ("WebDriver:Back", "breadcrumb", "WebDriver:Refresh"):
            if way_back != "WebDriver:Refresh":
                browser.send("WebDriver:ElementClick", id=browser.find("#cells tr:not(.unwanted) a"))
                wait_until(lambda: "/cells/" in browser.evaluate("location.pathname"))
            if way_back == "breadcrumb":
                browser.send("WebDriver:ElementClick", id=browser.find("nav a[href*=job-bench]"))
            else:
                browser.send(way_back)
            wait_until(lambda: browser.evaluate(rows) == ["bench[engine=lsm,threads=1]"])
