"""Which charts show a run, and in what order. Pages and reports lay out the same rows."""

from dataclasses import replace
from functools import cache

from actlab.charts import attention, history, layers
from actlab.charts.chart import Chart, View
from actlab.charts.fit import fit_chart
from actlab.diagnose import Diagnosis
from actlab.recording import Setup

Row = dict[str, Chart[View]]  # by the name that a finding links to
Names = tuple[str, ...]

ACROSS = 3
LATER_ROWS = 5  # at most
OVER_TIME = {
    "sparsity_history": "sparsity",
    "dead_history": "stuck",
    "gradient_history": "pre_grad_rms",
    "updates": "update_ratio",
    "saturation_history": "saturated",
    "signal": "signal",
}
ORDER = (
    "sparsity_history", "dead_history", "gradient_history", "loss", "score", "updates",
    "saturation_history", "signal", "saturation", "sparsity", "dead", "gradient",
)  # fmt: skip
RECTIFIED, SATURATING = ("sparsity", "dead", "gradient"), ("saturation", "inputs", "gradient")
# The first row, for the problems that it would not show as it is.
FOR_PROBLEM = {
    "dying_units": RECTIFIED,
    "saturation": SATURATING,
    "vanishing_gradients": ("signal", "inputs", "gradient"),
    "exploding_gradients": ("loss", "signal", "updates"),
}


def leading(setup: Setup, diagnosis: Diagnosis) -> Names:
    """The charts of the first row: those that show the problem at hand, or else the one that these
    activations are prone to."""
    if not setup.layers:
        return ()
    curves = [layer.curve for layer in setup.layers]
    zeros = any(curve.rectifier or curve.stepwise for curve in curves)
    saturates = any(segment.saturated for curve in curves for segment in curve.segments)
    usual = SATURATING if saturates and not zeros else RECTIFIED
    first = next((own for own in diagnosis.findings if own.severity != "note"), None)
    if first and first.chart == "attention":
        return "attention", "dead", "signal" if setup.inspected else "loss"
    if setup.inspected:
        return *usual[:2], "gradient" if first and first.chart == "gradient" else "signal"
    if first is None:
        return usual
    if first.kind == "unscaled_data":
        return "signal", "loss", "saturation" if usual == SATURATING else "dead"
    if first.kind in FOR_PROBLEM or first.chart in (*usual, "units"):
        return FOR_PROBLEM.get(first.kind, usual)
    return "loss", "score" if first.chart == "loss" else first.chart, "gradient"


def first_row(view: View, names: Names) -> Row:
    charts = _charts(view)
    return {name: _sized(charts[name], layers.HEIGHT) for name in names}


def later_rows(view: View, first: Names) -> list[Row]:
    """All that is not in the first row, or the map of units."""
    charts = {name: chart for name, chart in _charts(view).items() if name not in first}
    small = [(name, _sized(charts[name], 190)) for name in ORDER if name in charts]
    rows = [dict(small[start : start + ACROSS]) for start in range(0, len(small), ACROSS)]
    large = {name: chart for name, chart in charts.items() if name not in ORDER}
    return rows + [large] * bool(large)


def _charts(view: View) -> Row:
    score = history.ACCURACY if view.recording.setup.classes else history.R_SQUARED
    setup, charts = view.recording.setup, Row()
    if setup.layers:
        charts |= layers.bars(view.named) | {"inputs": layers.INPUTS}
        charts |= {"fit": fit} if (fit := fit_chart(view)) else {}
    if not setup.inspected:
        charts |= {"loss": history.LOSS, "score": score}
        charts |= {n: history.over_time(m, view) for n, m in OVER_TIME.items() if setup.layers}
    return charts | ({"attention": attention.HEADS} if setup.attention else {})


@cache
def _sized(chart: Chart[View], height: int) -> Chart[View]:
    return replace(chart, height=height)
