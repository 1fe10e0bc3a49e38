"""The Compare, Map and Guide pages, as a user drives them."""

import re

import pandas as pd
import pytest
from playwright.sync_api import expect

import actlab
from testbed.driver import control

SMALL = {"dataset": "moons", "depth": 3, "width": 16, "steps": 150, "lr": 0.01}


def counts_after_going_back(tab):
    """Every "N of M runs" that is shown. A study that trains again counts up from 0."""
    tab.page.evaluate("""() => { window.counts = new Set();
      const note = () => counts.add(document.body.innerText.match(/\\d+ of \\d+ runs/)?.[0]);
      new MutationObserver(note)
        .observe(document.body, {subtree: true, childList: true, characterData: true}); }""")
    tab.page.go_back()
    tab.shows(re.compile(r"(\d+) of \1 runs"))
    return set(tab.page.evaluate("[...counts]")) - {None}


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
    studies = len(list(tab.server.home.glob("lab/*/5")))
    tab.choose("Open in the Lab", "Step, seed 1")
    tab.says("No gradient")
    assert (tab.link["activation"], tab.link["seed"]) == ("step", "1")
    tab.page.go_back()
    tab.shows("Seeds 0, 1. Training has finished.")
    assert len(list(tab.server.home.glob("lab/*/5"))) == studies


def test_the_next_pages_link_does_not_replace_the_one_that_back_returns_to(visit):
    """On a slow computer, Streamlit writes the new page's link before it changes the path."""
    tab = visit("compare", **SMALL, values="relu, step")
    tab.shows("Training has finished")
    before = tab.link
    tab.page.evaluate("history.pushState({}, '', '/compare?activation=step&seed=1&run=x')")
    assert tab.link == before


def test_compare_keeps_its_view_in_the_link_and_spares_possible_values(visit):
    tab = visit("compare", **SMALL, vary="depth", values="0, 1, 2")
    tab.shows("Training has finished")
    expect(tab.alert).to_contain_text("1 run is left out. depth: should be greater")
    expect(tab.page.get_by_role("row")).to_have_count(3)
    tab.shows("At step 0. Its typical size")
    control(tab.page, "step").get_by_role("slider").press("End")
    tab.shows("At step 150. Its typical size")
    tab.page.get_by_text("Over time").click()
    tab.awaits_link("along", "time")
    tab.page.reload()
    tab.shows("Its typical size at the first layer")


def test_compare_opens_on_the_stress_test_and_a_cell_opens_in_the_lab(visit):
    tab = visit(**SMALL)
    tab.says("Step")
    tab.page.get_by_role("link", name="Compare").click()
    tab.shows("108 of 108 runs")
    tab.shows("It fails everywhere (no gradient gets back).")
    tab.button("Export").click()
    table = pd.read_csv(tab.download("Table"))
    tab.page.keyboard.press("Escape")
    cell = tab.row("ReLU").first.get_by_role("button").nth(4)
    verdict = cell.locator("b").inner_text()
    cell.click()
    tab.finish()
    tab.says(verdict)
    opened = table.query(f"activation == 'relu' and seed == {tab.link['seed']}").set_index(
        "condition"
    )
    assert tab.run().history.loss.iloc[-1] == pytest.approx(opened.loss["negative_bias"], rel=1e-12)
    assert counts_after_going_back(tab) == {"108 of 108 runs"}


def test_a_cell_of_the_map_opens_as_that_very_run(visit):
    tab = visit("map", **SMALL, across_values="0.01, 1", up_values="1, 2", beside="tanh")
    expect(tab.page.get_by_text("8 of 8 runs")).to_be_visible()
    table = pd.read_csv(tab.download("Export CSV"))
    tab.page.get_by_text("Score", exact=True).click()
    tab.awaits_link("colour", "val_score")
    tab.page.wait_for_timeout(500)
    tab.click_chart("map1", 0.7, 0.2)
    tab.finish()
    assert [tab.link[name] for name in ("lr", "init_scale", "activation")] == ["1.0", "2.0", "tanh"]
    cell = table.query("lr == 1 and init_scale == 2 and activation == 'tanh'").iloc[0]
    assert tab.run().history.loss.iloc[-1] == pytest.approx(cell.loss, rel=1e-12)

    assert counts_after_going_back(tab) == {"8 of 8 runs"}
    assert tab.link["colour"] == "val_score"
    tab.click_chart("map1", 0.7, 0.2)
    tab.says("Step")
    tab.page.get_by_role("link", name="Map").click()
    tab.shows("Where does ReLU break?")  # and no second jump to the Lab
    assert pd.read_csv(tab.download("Export CSV")).equals(table)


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
