"""Several kept runs, laid over each other."""

from collections import Counter

from actlab.errors import InputError
from actlab.report import scorecard
from actlab.run import Run
from ui.common import browser, show
from ui.runs import address, deleting
from ui.runs.library import Library

MOST_RUNS = 14
REDRAW_SECONDS = 0.5
MEASURES_BY_LAYER = ("sparsity", "stuck", "pre_grad_rms")
MEASURES_OVER_TIME = ("loss", "stuck", "val_score")


def page(library: Library, run_ids: list[str]) -> None:
    address.toolbar_with_back_button()
    runs = {}
    for run_id, opened in library.open(run_ids).items():
        if isinstance(opened, InputError):
            deleting.unreadable_run(library, run_id, opened)
        else:
            runs[run_id] = opened
    groups = _groups_of_one(runs)

    def any_is_running() -> bool:
        refreshed = library.open(runs).values()  # this also reads the new frames
        return any(isinstance(run, Run) and run.status == "running" for run in refreshed)

    browser.ticking("overlay", lambda: _charts(groups), REDRAW_SECONDS, live_state=any_is_running)


def _groups_of_one(runs: dict[str, Run]) -> dict[str, list[Run]]:
    """Return each run under its name. Namesakes are told apart by the ends of their ids."""
    name_counts = Counter(run.name for run in runs.values())
    groups = {}
    for run_id, run in runs.items():
        label = run.name if name_counts[run.name] == 1 else f"{run.name} · {run_id[-4:]}"
        groups[label] = [run]
    return groups


def _charts(groups: dict[str, list[Run]]) -> None:
    compared = scorecard.compared(groups)
    show.part("key", compared.key())
    show.row(compared.charts(MEASURES_BY_LAYER, by_layer=True), compared)
    show.row(compared.charts(MEASURES_OVER_TIME, by_layer=False), compared)
    show.part("table", scorecard.scorecard(groups))
