import re
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from playwright.sync_api import expect

import actlab
from testbed import driver

expect.set_options(timeout=driver.PATIENCE_MS)


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.xdist_group("browser"))  # one server and one browser for all


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with driver.serving(tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture(scope="package")
def browser():
    with driver.chromium() as browser:
        yield browser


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
        return int(self.verdict.inner_text().split("Step ")[1].split()[0].replace(",", ""))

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
def visit(browser, server):
    """Opens tabs. Afterwards checks that nothing crashed and that no other host was asked."""
    pages, elsewhere, logged = [], [], len(server.log)

    def note(request):
        if not request.url.startswith((server.url, "data:", "blob:")):
            elsewhere.append(request.url)

    def visit(path="", prepare=None, **link):
        page = driver.new_page(browser)
        if prepare:
            prepare(page)
        page.on("request", note)
        pages.append(page)
        page.goto(f"{server.url}{path}?{urlencode(link)}")
        return Tab(page, server)

    yield visit
    crashes = sum(
        page.get_by_test_id("stException").count() for page in pages if not page.is_closed()
    )
    for page in pages:
        page.close()
    assert "Traceback" not in server.log[logged:], server.log[logged:]
    assert (crashes, elsewhere) == (0, [])
