"""The docs' examples run as they stand: each page's blocks in order, in an empty folder."""

import re
import shlex
from pathlib import Path
from pkgutil import resolve_name

import pytest
from typer.testing import CliRunner

from actlab import cli
from actlab.data import BUILT_IN
from actlab.metrics import BY_HEAD, BY_LAYER, OVERALL
from actlab.settings.experiment import Experiment, choices
from actlab.settings.formula import FUNCTIONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```(python|console)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for command in re.findall(r"^\$ actlab (.*)", code, re.M):
            result = CliRunner().invoke(cli.app, shlex.split(command, comments=True))
            assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_dotted_name_exists(page):
    for name in set(re.findall(r"(?<![\w/])actlab(?:\.\w+)+", page.read_text("utf-8"))):
        assert resolve_name(name), name


def test_every_metric_is_defined():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "measures.md").read_text("utf-8")))
    assert {*BY_LAYER, *BY_HEAD, *OVERALL} - named == set()


def test_the_reference_names_every_setting_choice_and_function():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "reference.md").read_text("utf-8")))
    values = {value for name in Experiment.model_fields for value in choices(name)}
    assert {*Experiment.model_fields, *values, *BUILT_IN, *FUNCTIONS} - named == set()
