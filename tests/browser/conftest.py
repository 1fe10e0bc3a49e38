"""One server and one Chromium for all the browser tests, and what a user does in a tab."""

import re
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from playwright.sync_api import expect

import actlab
from testbed import driver

expect.set_options(timeout=driver.TIMEOUT_MS)

STEP_ON_SCREEN = r"""Number(document.querySelector(".al-verdict")?.innerText
  .match(/Step ([\d,]+)/)?.[1].replaceAll(",", ""))"""


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.browser)
    item.add_marker(pytest.mark.slow)
    item.add_marker(pytest.mark.xdist_group("browser"))  # one server and one browser for all


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with driver.serving(tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture(scope="package")
def window(tmp_path_factory):
    with driver.window_with_profile(tmp_path_factory.mktemp("profile")) as window:
        yield window


@pytest.fixture(scope="package")
def spare_pages(window):
    """Tabs that earlier tests have left. One of these loads the dashboard in half the time."""
    return list(window.pages)


def make_spare(page, server):
    """Leave the dashboard and forget the visit, but stay on its site to keep the tab's process."""
    page.goto(f"{server.url}_stcore/health")
    page.evaluate("sessionStorage.clear()")
    page.mouse.move(0, 0)
    session = page.context.new_cdp_session(page)
    session.send("Page.resetNavigationHistory")
    session.detach()


class Tab:
    """A browser tab, with the things that a user does in it."""

    def __init__(self, page, server):
        self.page, self.server = page, server
        self.verdict = page.locator(".al-verdict")
        self.alert = page.locator(".al-problem[role=alert]")

    @property
    def link(self):
        return dict(parse_qsl(urlsplit(self.page.evaluate("location.href")).query))

    @property
    def step(self):
        self.says("Step")
        return self.page.evaluate(STEP_ON_SCREEN)

    def waits_for_step(self, step, **options):
        """Wait until the page shows this step, or a later one."""
        self.page.wait_for_function(f"{STEP_ON_SCREEN} >= {step}", **options)

    def run(self):
        return actlab.load(self.server.home / "lab" / self.link["run"])

    def button(self, name):
        return self.page.get_by_role("button", name=re.compile(rf"^\W*{name}"))

    def says(self, text):
        expect(self.verdict).to_contain_text(text)

    def awaits_link(self, name, value):
        script = "([name, value]) => new URLSearchParams(location.search).get(name) === value"
        self.page.wait_for_function(script, arg=[name, value])

    def finish(self):
        """Full speed, to the end of the run."""
        self.page.get_by_text("Max", exact=True).click()
        expect(self.button("Try fixes")).to_be_enabled()

    def shows(self, text):
        expect(self.page.get_by_text(text).first).to_be_visible()

    def row(self, text):
        return self.page.get_by_role("row").filter(has_text=text)

    def choose(self, label, option):
        self.page.get_by_role("combobox", name=label).click()
        self.page.get_by_role("option", name=option).first.click()

    def download(self, name):
        with self.page.expect_download() as download:
            self.button(name).click()
        return download.value.path()

    def click_chart(self, name, across, down):
        box = driver.canvas(self.page, name).bounding_box()
        self.page.mouse.click(box["x"] + across * box["width"], box["y"] + down * box["height"])


@pytest.fixture
def visit(window, spare_pages, server):
    """Opens tabs. Afterwards checks that nothing crashed and that no other host was asked.

    `prepare` is called with the page before it loads. Such a tab is `private`: it is new, and no
    later test gets it. The other keywords make up its link.
    """
    pages = []
    private_pages = []
    elsewhere = []
    logged = len(server.log)

    def note(request):
        if not request.url.startswith((server.url, "data:", "blob:")):
            elsewhere.append(request.url)

    def visit(path="", prepare=None, private=False, **link):
        if prepare or private:
            page = window.new_page()
            private_pages.append(page)
        else:
            page = spare_pages.pop() if spare_pages else window.new_page()
        if prepare:
            prepare(page)
        page.on("request", note)
        pages.append(page)
        page.goto(f"{server.url}{path}?{urlencode(link)}")
        return Tab(page, server)

    yield visit
    crashes = 0
    false_alarms = 0
    for page in pages:
        if page.is_closed():
            continue
        crashes += page.get_by_test_id("stException").count()
        false_alarms += page.get_by_text("Activation Lab needs something").count()
        if page in private_pages:
            page.close()
        else:
            make_spare(page, server)
            page.remove_listener("request", note)
            spare_pages.append(page)
    assert "Traceback" not in server.log[logged:], server.log[logged:]
    assert (crashes, false_alarms, elsewhere) == (0, 0, [])
