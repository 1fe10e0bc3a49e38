"""The engine's optional mechanisms, each with and without: `python -m benchmarks.speed.mechanisms`.

A mechanism is worth its code if it saves about a quarter of a wait that users notice, or if it
prevents a wrong result.
"""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from unittest.mock import patch

import pandas as pd

import actlab
from actlab.engine import onednn
from actlab.settings.grid import parse_values, usual_values
from benchmarks.speed.timing import heading, row, side_by_side

DEFAULT = actlab.Experiment()
WIDE = actlab.Experiment(width=256)
CIRCLES = actlab.Experiment(dataset="circles", width=32, steps=300)
MAP_AXES = {name: parse_values(name, usual_values(name)) for name in ("init_scale", "lr")}
STUDIES = {
    "16×16 map of the defaults": lambda: actlab.sweep(DEFAULT, **MAP_AXES),
    "16×16 map of 2→6×32, 300 steps": lambda: actlab.sweep(CIRCLES, **MAP_AXES),
    "The stress test": lambda: actlab.stress().table,
}

# Each returns a context in which one mechanism is switched off.
SwitchOff = Callable[[], AbstractContextManager[object]]
no_onednn = partial(patch, "actlab.engine.onednn.suits_this_cpu", lambda: False)
no_second_thread = partial(patch, "actlab.engine.training.allowed_threads", lambda: 1)
no_backlog = partial(patch, "actlab.engine.spec.BACKLOG_BYTES", 0)
no_retraining = partial(patch, "actlab.studies.train.needs_more_frames", lambda *_: False)


def in_memory(experiment: actlab.Experiment) -> str:
    return actlab.train(experiment).verdict


def on_disk(experiment: actlab.Experiment) -> str:
    """Train as `actlab train` and the Lab do."""
    with tempfile.TemporaryDirectory() as folder:
        return actlab.train(experiment, folder=folder).verdict


def report_saving(mechanism: str, switch_off: SwitchOff, name: str, job: Callable[[], str]) -> None:
    def job_without() -> str:
        with switch_off():
            return job()

    times = side_by_side({"with": job, "without": job_without})
    saving = 1 - times["with"] / times["without"]
    row(mechanism, name, f"{times['with']:.2f} s", f"{times['without']:.2f} s", f"{saving:.0%}")


def report_savings() -> None:
    on_disk(WIDE.replace(steps=10))  # pays for the imports and the data
    heading(["Mechanism", "Run", "With", "Without", "Saves"])
    if onednn.suits_this_cpu():
        report_saving("oneDNN", no_onednn, "64→6×256", partial(in_memory, WIDE))
        report_saving("oneDNN", no_onednn, "64→6×256, on disk", partial(on_disk, WIDE))
    for mechanism, switch_off in (
        ("The backlog's second thread", no_second_thread),
        ("The whole backlog", no_backlog),
    ):
        report_saving(mechanism, switch_off, "The defaults", partial(in_memory, DEFAULT))
        report_saving(mechanism, switch_off, "64→6×256", partial(in_memory, WIDE))


def table_and_cpu_seconds(study: Callable[[], pd.DataFrame]) -> tuple[pd.DataFrame, float]:
    began = time.process_time()
    table = study()
    return table, time.process_time() - began


def report_retraining(name: str, study: Callable[[], pd.DataFrame]) -> None:
    """A retrained cell has the frames that `train` takes, so a changed verdict is a correction."""
    # A helper process would not see the patch, and its time would not be counted.
    with patch.dict(os.environ, LOKY_MAX_CPU_COUNT="1"):
        table, seconds = table_and_cpu_seconds(study)
        with no_retraining():
            hasty_table, hasty_seconds = table_and_cpu_seconds(study)
    wrong_verdicts = hasty_table.verdict[hasty_table.verdict != table.verdict]
    called_healthy = (wrong_verdicts == "healthy").sum()
    added = seconds / hasty_seconds - 1
    row(name, len(table), len(wrong_verdicts), called_healthy, f"{added:.0%}")


def main() -> None:
    report_savings()
    heading(["Study", "Cells", "Verdicts corrected", "Of those, called healthy", "Added CPU time"])
    for name, study in STUDIES.items():
        report_retraining(name, study)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["ACTLAB_HOME"]:
        main()
