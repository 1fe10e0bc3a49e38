"""What the browser does if Streamlit's front end has lost something that the pages need."""

import re

from playwright.sync_api import expect

from ui.common.private_streamlit import SELECTORS

ENDLESS = {"dataset": "wine", "depth": 2, "width": 8, "steps": 10**6}
# Streamlit's timers then bypass the page's, as they would if they stopped using `setInterval`.
HIDE_TIMERS = """
const startTimer = setInterval;
Object.defineProperty(window, "setInterval", {get: () => startTimer, set() {}});
"""


def rename_elements(page):
    """Serve Streamlit's script with other names for all the elements that the pages look for."""

    def serve(route):
        response = route.fetch()
        names = r"\b(stMain|stMainBlockContainer|stVerticalBlock|data-stale|connection-state)\b"
        route.fulfill(response=response, body=re.sub(names, r"\1-renamed", response.text()))

    page.route("**/static/js/index.*.js", serve)


def banner(tab):
    return tab.page.get_by_role("alert").filter(has_text="Activation Lab needs something")


def test_elements_that_have_gone_are_named_and_the_page_goes_on(visit):
    tab = visit(prepare=rename_elements, **ENDLESS)
    for selector in SELECTORS.values():
        expect(banner(tab)).to_contain_text(f"the element {selector}")
    expect(banner(tab)).to_contain_text('pip install "streamlit==1.69.*"')
    expect(banner(tab)).not_to_contain_text("timer")
    tab.waits_for_step(tab.step + 1)
    tab.page.close()  # the fixture would take the banner for a false alarm


def test_timers_that_have_gone_are_named_and_the_page_goes_on(visit):
    tab = visit(prepare=lambda page: page.add_init_script(HIDE_TIMERS), **ENDLESS)
    expect(banner(tab)).to_contain_text("does not have: a setInterval timer for each fragment.")
    tab.waits_for_step(tab.step + 1)
    tab.page.close()  # the fixture would take the banner for a false alarm
