"""What the pages do about a Streamlit that is not the tested one, as far as the server can tell.

tests/browser/test_other_streamlit.py has the checks that are made in the browser.
"""

import re
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest
import streamlit as st
from packaging.requirements import Requirement
from streamlit import config
from streamlit.testing.v1 import AppTest

from actlab.jobs import client
from ui.common import private_streamlit

ROOT = Path(__file__).parents[2]


@pytest.fixture
def html_of_page(monkeypatch):
    """Returns a function that runs the app up to its page, and returns the HTML that it drew."""
    # Streamlit leaves the app as `__main__`, which every process that is spawned later would run.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(client, "Worker", Mock(return_value=Mock(task_file=None)))
    monkeypatch.setattr("ui.common.browser.install", Mock())
    monkeypatch.setattr(st, "navigation", lambda *_, **__: Mock(run=lambda: st.html("The page")))

    def run():
        app = AppTest.from_file(ROOT / "dashboard" / "app.py", default_timeout=60).run()
        assert not app.exception
        return "".join(element.proto.body for element in app.get("html"))

    yield run
    st.cache_resource.clear()


def test_only_the_tested_release_can_be_installed():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = [Requirement(line) for line in dependencies if line.startswith("streamlit")]
    major, minor = map(int, private_streamlit.TESTED_VERSION.split("."))
    releases = [f"{major}.{minor - 1}.9", f"{major}.{minor}.3", f"{major}.{minor + 1}.0"]
    assert list(allowed.specifier.filter(releases)) == [releases[1]]
    assert st.__version__ in allowed.specifier


@pytest.mark.slow
def test_the_tested_release_gets_no_message(html_of_page):
    html = html_of_page()
    assert "The page" in html
    assert 'role="alert"' not in html


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.70.0", "1.690.0", "2.0.0"])
def test_another_release_gets_a_warning_above_the_page(html_of_page, monkeypatch, version):
    monkeypatch.setattr(st, "__version__", version)
    html = html_of_page()
    assert f"has not been tested with Streamlit {version}" in html
    assert "streamlit==1.69.*" in html
    assert "The page" in html


@pytest.mark.slow
@pytest.mark.parametrize("option", ["global.minCachedMessageSize", "server.allowedHosts"])
def test_an_option_that_has_gone_is_named_in_place_of_the_page(html_of_page, monkeypatch, option):
    def get_option(name):
        return config.get_option("an.unknown" if name == option else name)

    monkeypatch.setattr(st, "get_option", get_option)
    html = html_of_page()
    assert f"does not have: the option {option}." in html
    assert "The page" not in html


def test_streamlits_own_markup_is_named_in_one_file():
    sources = [
        path
        for path in (ROOT / "dashboard").rglob("*")
        if path.suffix in (".py", ".js", ".css", ".html")
    ]
    private_markup = re.compile(r"data-(test|stale)|\bst[A-Z]\w+")
    naming = [path.name for path in sources if private_markup.search(path.read_text("utf-8"))]
    assert naming == ["private_streamlit.py"]
