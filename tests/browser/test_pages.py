import re
import subprocess
import sys

import pandas as pd
import pytest
from playwright.sync_api import expect

import actlab
from benchmarks.driver import canvas

SMALL = {"dataset": "moons", "depth": 3, "width": 16, "steps": 150, "lr": 0.01}
NASTY = "</script> ![x](http://127.0.0.1:1/y) =1+1 a.b"

WATCHED = """
import sys, time, torch, actlab
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
with actlab.watch(model, optimizer, name="Followed live"):
    for line in sys.stdin:
        for step in range(int(line)):
            x = torch.randn(64, 4)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), x[:, :1].abs()).backward()
            optimizer.step()
"""


def test_compare_fills_a_scorecard_exports_and_opens_a_run(visit):
    tab = visit("compare", **SMALL, values="relu, step, x * sigmoid(1.702 * x)", seeds=2)
    expect(tab.page.get_by_text("Runs with the same seed")).to_be_visible()
    expect(tab.page.get_by_role("row", name="Step")).to_contain_text("No gradient")
    tab.button("Export").click()
    table = pd.read_csv(tab.download("Layer table"))
    alone = actlab.train(actlab.Experiment(**SMALL, seed=1), frames=2).layers
    together = table.query("activation == 'ReLU' and seed == 1 and step == 150")
    assert together.sparsity.tolist() == pytest.approx(alone.sparsity.tail(3).tolist())
    assert tab.download("Report").read_text().count("<svg") == 10
    tab.page.keyboard.press("Escape")
    tab.choose("Open in the Lab", "Step, seed 1")
    tab.says("No gradient")
    assert (tab.link["activation"], tab.link["seed"]) == ("step", "1")


def test_a_cell_of_the_map_opens_as_that_very_run(visit):
    tab = visit("map", **SMALL, across_values="0.01, 1", up_values="1, 2", beside="tanh")
    expect(tab.page.get_by_text("8 of 8 runs")).to_be_visible()
    table = pd.read_csv(tab.download("Export CSV"))
    tab.click_chart("map0", 0.8, 0.2)
    tab.finish()
    assert [tab.link[name] for name in ("lr", "init_scale", "activation")] == ["1.0", "2.0", "relu"]
    cell = table.query("lr == 1 and init_scale == 2 and activation == 'relu'").iloc[0]
    assert tab.run().history.loss.iloc[-1] == pytest.approx(cell.loss, rel=1e-12)

    tab.page.get_by_role("link", name="Map").click()
    expect(tab.page.get_by_text("8 of 8 runs")).to_be_visible()  # and no second jump to the Lab


def test_a_map_can_be_cancelled_and_resumed(visit):
    tab = visit("map", **SMALL | {"steps": 800}, across_values="0.001..1/12")
    tab.button("Cancel").click()
    expect(tab.page.get_by_text("192 of 192 runs")).to_have_count(0)
    tab.button("Resume").click()
    expect(tab.page.get_by_text("192 of 192 runs")).to_be_visible()


def test_cancelling_stops_even_a_cell_that_would_take_hours(visit, server):
    tab = visit("map", **SMALL | {"steps": 50_000_000}, across_values="0.01, 0.1", up_values="1")
    expect(tab.page.get_by_text("0 of 2 runs")).to_be_visible()
    tab.page.wait_for_timeout(1000)
    tab.button("Cancel").click()
    expect(tab.button("Resume")).to_be_visible()
    for _ in range(30):
        before = sum(process.cpu_times().user for process in server.family())
        tab.page.wait_for_timeout(1000)
        if idle := sum(process.cpu_times().user for process in server.family()) - before < 0.1:
            break
    assert idle


def test_the_guide_tests_a_claim_and_a_typed_formula(visit):
    tab = visit("guide")
    claim = tab.page.locator(".st-key-claim_step")
    claim.get_by_role("button", name="Show me").click()
    expect(claim.locator(".al-result")).to_contain_text("It holds")
    tab.page.get_by_role("slider").first.press("End")
    expect(tab.page.get_by_text("Steepest slope: 0.00017")).to_be_visible()

    tab.page.get_by_text("Your own formula").click()
    formula = tab.page.get_by_role("textbox", name="Formula of x")
    formula.fill("sigmod(x)")
    formula.press("Enter")
    expect(tab.alert).to_contain_text("did you mean sigmoid?")
    formula.fill("x*sin(x)")
    formula.press("Enter")
    expect(tab.alert).to_have_count(0)
    tab.button("Train with it in the Lab").click()
    tab.awaits_link("activation", "x*sin(x)")
    tab.says("Step")


def test_runs_are_imported_renamed_overlaid_and_deleted(visit, server, tmp_path):
    first = actlab.train(
        actlab.Experiment(**SMALL), folder=server.home / "runs" / "20200101-000000-0000000a"
    )
    second = actlab.train(actlab.Experiment(**SMALL, activation="step"))
    second.name = NASTY
    (tmp_path / "broken.zip").write_bytes(second.export(tmp_path / "run.zip").read_bytes()[:900])
    tab = visit("runs", run=first.folder.name)
    tab.says("Healthy")
    tab.page.locator("input[type=file]").set_input_files(tmp_path / "broken.zip")
    expect(tab.alert).to_contain_text("cannot open broken.zip")
    tab.page.locator(".st-key-zip_1 input[type=file]").set_input_files(tmp_path / "run.zip")
    tab.says("No gradient")
    imported = server.home / "runs" / tab.link["run"]

    tab.choose("Overlay", "moons")
    expect(tab.page.get_by_role("row", name=re.compile(r"a\.b.*No gradient"))).to_contain_text(
        NASTY
    )
    name = tab.page.get_by_role("textbox", name="Name")
    name.fill("Renamed")
    name.press("Enter")
    expect(tab.page.get_by_role("cell", name="Renamed ·")).to_be_visible()
    assert actlab.load(imported).name == "Renamed"

    tab.button("Delete").click()
    expect(tab.button("Delete for good")).to_be_visible()
    assert imported.exists()
    tab.button("Delete for good").click()
    tab.awaits_link("run", first.folder.name)
    assert not imported.exists()
    tab.button("Open in the Lab").click()
    tab.awaits_link("dataset", "moons")


def test_a_watched_model_is_followed_from_another_process(visit, server, monkeypatch):
    monkeypatch.setenv("ACTLAB_HOME", str(server.home))
    with subprocess.Popen(
        [sys.executable, "-u", "-c", WATCHED], stdin=subprocess.PIPE, text=True
    ) as training:
        print(20, file=training.stdin, flush=True)
        tab = visit("runs")
        expect(tab.page.get_by_text("Following it live.")).to_be_visible()
        expect(canvas(tab.page, "units")).to_be_visible()
        print(480, file=training.stdin, flush=True)
    tab.says("Step 500")
    tab.says("Healthy")
    expect(tab.page.get_by_text("Following it live.")).to_have_count(0)
