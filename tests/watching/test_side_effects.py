"""Each model of side_effects.py is trained with and without each tool, and all is compared."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import actlab
from actlab.store import home
from actlab.watching import discovery
from tests.watching import side_effects
from tests.watching.side_effects import CASES, STEPS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("side_effects")]

COMMAND = [sys.executable, "-c", "from actlab.cli import app; app()", "watch"]
TOOLS = ["watch", "command", "inspect", "try_fixes"]
OURS = re.compile(r"^Activation Lab.*\n(  .*\n)*", re.MULTILINE)
# No safe pass can be made on these, so `watch` has to say what its verdict rests on.
NOT_RUN_AGAIN = {
    "prints_logs_and_saves": "prints, logs or writes to a file",
    "activation_that_prints": "prints, logs or writes to a file",
    "global_counter": "changes the variable `counter`",
    "global_list": "changes the variable `calls`",
    "hooks_that_compute": "changes the variable `calls`",
    "module_outside_the_model": "calls a BatchNorm1d that is not part of the model",
    "conditional": "uses an operator that has to be compiled",
}


def by_case(text):
    _, *parts = re.split(r"^CASE (\w+)\n", OURS.sub("", text), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def run_script(tool, folder, names):
    start = COMMAND if tool == "command" else [sys.executable]
    line = [*start, side_effects.__file__, "none" if tool == "command" else tool, folder, *names]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 5, done.stderr
    stdout, stderr = by_case(done.stdout), by_case(done.stderr)
    return {
        name: SimpleNamespace(state=state | {"output": [stdout[name], stderr[name]]}, report=report)
        for name, (state, report) in json.loads((folder / "results.json").read_text()).items()
    }


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By tool and case. One process has all the cases, as far as the command watches them all."""
    found, names, most = {}, list(CASES), discovery.MOST_RUNS - 1
    with pytest.MonkeyPatch.context() as patch:
        for tool in ["none", *TOOLS]:
            patch.setenv("ACTLAB_HOME", str(tmp_path_factory.mktemp("home")))
            groups = [names[:most], names[most:]] if tool == "command" else [names]
            found[tool] = {}
            for group in groups:
                found[tool] |= run_script(tool, tmp_path_factory.mktemp(tool), group)
            if tool == "command":
                found["runs"] = [actlab.load(folder) for folder in home.folders()]
    return found


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("name", CASES)
def test_nothing_differs_from_a_run_without_the_tool(name, tool, outcomes):
    expected, state = outcomes["none"][name].state, outcomes[tool][name].state
    compared = list(expected)
    if tool == "inspect" and hasattr(CASES[name], "reaches_outside"):
        compared = ["model_after_tool", "data", "random", "settings"]
    for part in compared:
        assert state[part] == expected[part], part


@pytest.mark.parametrize("name", CASES)
def test_watch_measures_the_final_weights_or_says_why_not(name, outcomes):
    report = outcomes["watch"][name].report
    assert report["status"] == "finished"
    if name not in NOT_RUN_AGAIN:
        assert report["last_step"] == STEPS
        return
    sentence = report["unobserved"][-1]
    assert f"the verdict rests on step {report['last_step']}." in sentence
    assert NOT_RUN_AGAIN[name] in sentence


@pytest.mark.parametrize("name", CASES)
def test_the_other_tools_did_their_work(name, outcomes):
    assert outcomes["inspect"][name].report["status"] == "finished"
    report = outcomes["try_fixes"][name].report
    assert report.get("had_trials"), report


def test_the_command_watched_every_model(outcomes):
    assert [run.status for run in outcomes["runs"]] == ["finished"] * len(CASES)
