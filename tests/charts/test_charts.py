"""The charts: their specs, the numbers in their tables, and how the reports draw them."""

import html
import io
import json
import re
from dataclasses import replace

import altair as alt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import actlab
from actlab.charts import attention, board, colours, comparison, history, layers, phase, units
from actlab.charts.chart import View, thinned_indices
from actlab.diagnose.findings import Chart as LinkedChart
from actlab.recording import Frame, Recording
from actlab.report import export
from actlab.report import html as report
from actlab.report.svg.drawing import draw

RUNS = {
    "2-D": {"dataset": "moons", "events": [{"step": 5, "lr": 0.1}]},
    "one unit": {"dataset": "sine", "depth": 1, "width": 1},
    "deep": {"dataset": "wine", "depth": 40, "width": 40},
    "diverged": {"dataset": "circles", "optimizer": "sgd", "lr": 1000},
    "no steps": {"dataset": "wine", "steps": 0, "activation": ["tanh", "step"], "depth": 2},
}


def train(**settings):
    return actlab.train(actlab.Experiment(**{"steps": 20, "width": 8} | settings), frames=6)


@pytest.mark.slow
def test_every_spec_is_valid_vega_lite():
    charts = [
        units.UNIT_MAP,
        units.UNIT_HISTORY,
        units.UNIT_RESPONSE,
        *layers.bar_charts(True).values(),
    ]
    charts.append(attention.HEADS)
    for name in ("2-D", "one unit", "deep"):
        rows = board.later_rows(View(train(**RUNS[name]).recording), ())
        charts += [chart for row in rows for chart in row.values()]
    charts += [comparison.chart(m, by_layer=b) for m in ("stuck", "pre_grad_rms") for b in (0, 1)]
    charts += [phase.chart(colouring, "a", "b") for colouring in phase.COLOURINGS]
    distinct_specs = {json.dumps(chart.spec()) for chart in charts}  # Validation is slow.
    for spec in distinct_specs:
        assert alt.TopLevelSpec.validate(json.loads(spec)) is None


@pytest.mark.parametrize("name", RUNS)
def test_a_report_draws_every_chart_and_loads_nothing(name):
    page = report.page(train(**RUNS[name]))
    assert page.count("<svg") == page.count('class="al-title"') >= 13
    assert "<script" not in page
    assert not re.search(r'(src|href)="(?!#|data:)', page)
    assert all(f'id="chart-{linked}"' in page for linked in {*LinkedChart.__args__} - {"attention"})


def test_bars_and_map_show_the_recorded_numbers():
    run = train(lr=0.3)
    view, last = View(run.recording), run.layers.query("step == 20")
    assert (
        layers.bar_charts(False)["sparsity"].tables(view)["bars"]["share"].to_pylist()
        == last.sparsity.tolist()
    )
    lost = (
        layers.bar_charts(False)["dead"].tables(view)["bars"].to_pandas().query("state == 'dead'")
    )
    assert lost.share.tolist() == last.dead.tolist()
    assert last.dead.max() > 0
    cells = units.UNIT_MAP.tables(view)["cells"]
    assert cells["state"].to_pylist() == run.units.query("step == 20").state.tolist()


def test_seeds_give_a_median_and_a_band():
    runs = [train(seed=seed) for seed in range(3)]
    chart = comparison.chart("sparsity", by_layer=True)
    series = chart.tables(comparison.Compared({"a": [run.recording for run in runs]}))["series"]
    ordered = np.sort([run.layers.sparsity.tail(6) for run in runs], axis=0)
    assert [series[name].to_pylist() for name in ("low", "middle", "high")] == ordered.tolist()


def test_a_diverged_seed_counts_as_the_worst_and_is_named():
    runs = [train(seed=0), train(seed=1), train(optimizer="sgd", lr=1e6)]
    compared = comparison.Compared({"a": [run.recording for run in runs]})
    scores = comparison.chart("val_score", by_layer=False).tables(compared)
    assert scores["series"]["middle"][-1].as_py() == min(
        run.history.val_score.iloc[-1] for run in runs[:2]
    )
    assert scores["diverged"]["step"].to_pylist() == [runs[2].history.step.iloc[-1]]
    assert list(compared.key()) == ["a (1 of 3 diverged)"]


def test_layers_are_drawn_by_name():
    recording, names = train(depth=3).recording, ["encoder.10", "encoder.2", "decoder.act"]
    named = [
        layer.model_copy(update={"name": name})
        for layer, name in zip(recording.setup.layers, names, strict=True)
    ]
    recording.setup = recording.setup.model_copy(update={"layers": tuple(named)})
    view = View(recording)
    for chart in (
        *layers.bar_charts(view.has_long_names).values(),
        history.over_time("stuck", view),
    ):
        texts = re.findall(r">([a-z]+\.\w+)</text>", draw(chart, view, 400))
        assert texts == names


@pytest.mark.parametrize("name", RUNS)
def test_numbers_read_as_people_write_them(name):
    page = report.page(train(**RUNS[name], init_scale=3))
    texts = re.findall(r">([^<>]+)</(?:text|td)>", page)
    assert len(texts) > 100
    assert [text for text in texts if re.search(r"e\+|e-0|\.0*[1-9]\d{4}|\d{5}\.", text)] == []


def test_a_deep_map_has_a_fixed_scale_and_its_own_colour_for_zero():
    def cells(measure, **settings):
        view = View(train(depth=12, **settings).recording)
        drawn = draw(history.over_time(measure, view), view, 400)
        assert "<linearGradient" in drawn
        return set(re.findall(r'crispEdges"[^>]* fill="([^"]+)"', drawn))

    assert cells("saturated") == cells("pre_grad_rms", activation="step") == {colours.ZERO}
    assert cells("stuck", activation="step") == {colours.HEAT[-1]}
    assert colours.ZERO not in cells("pre_grad_rms")


@pytest.mark.parametrize("text", ["</script><img src=x>", "![x](y)", "=1+1", "a.b", '"&'])
def test_names_stay_text_in_reports_and_notebooks(text):
    run = train(depth=1, bias=-5)
    setup = run.recording.setup
    named = (setup.layers[0].model_copy(update={"name": text, "activation": text}),)
    recording = replace(run.recording, setup=setup.model_copy(update={"layers": named}))
    run = actlab.Run(recording, name=text)
    for page in (report.page(run), report.comparison_page(text, {text: [run]})):
        assert "<img" not in page
        assert html.unescape(re.search("<h1>(.*)</h1>", page)[1]) == text
    assert "<h1>" not in run._repr_html_()


def test_a_run_without_layers_can_be_reported_and_overlaid():
    units = {"firing_rate": np.empty(0), "state": np.empty(0, "u1")}
    run = actlab.Run(Recording(frames=[Frame(0, {"loss": 1.0}, {}, units, logged={"=1+1": 2.0})]))
    assert report.page(run).count("<svg") == 2
    assert "n/a" in report.comparison_page("", {"blind": [run], "seeing": [train()]})
    assert b'"\'=1+1"' in export.table_csv(run.history)


@pytest.mark.parametrize(("setting", "value"), [("bias", -3), ("loss", "mse")])
def test_a_comparison_exports_its_setting_beside_the_measures(setting, value):
    run = train(**{setting: value})
    table = pd.read_csv(io.BytesIO(export.comparison_csv(setting, {str(value): [run]})))
    assert set(table[setting]) == {value}
    assert table.train_loss.iloc[-1] == pytest.approx(run.history.loss.iloc[-1])


def test_a_run_without_frames_still_has_a_report():
    assert "No frame yet" in report.page(actlab.Run(Recording()))


@given(st.integers(1, 5000), st.integers(3, 200))
def test_thinning_keeps_the_ends_and_the_limit(count, most):
    kept = thinned_indices(count, most)
    assert (kept[0], kept[-1]) == (0, count - 1)
    assert len(kept) <= most
