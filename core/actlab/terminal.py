"""Runs, fixes and sweeps in the terminal. Markup is off, so that users' text stays text."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from actlab import data
from actlab.diagnose import SICK, STATES
from actlab.errors import printable
from actlab.metrics import number
from actlab.report import tables
from actlab.report.stress import Stress
from actlab.run import Run
from actlab.settings.experiment import Experiment
from actlab.settings.labels import show

if TYPE_CHECKING:
    import pandas as pd

SEVERITY_STYLES = {"problem": "bold red", "warning": "yellow", "note": "dim"}
BEST_CELLS = 5

console = Console(markup=False, highlight=False, emoji=False)


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields a function of how many are done and, if it was not known, of how many."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done, total=total: bar.update(task, completed=done, total=total)


def say(text: str, **options: Any) -> None:
    console.print(printable(text), **options)


def _table(table: tables.Table, *, lines: bool = False) -> None:
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, leading=lines)
    for heading, *cells in zip(table.headings, *table.rows, strict=True):
        longest = max(map(len, " ".join([heading, *cells]).split()), default=0)
        drawn.add_column(
            Text(printable(heading)), overflow="fold", min_width=min(longest, 10) * lines
        )
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    console.print(drawn)


def show_data(experiment: Experiment) -> None:
    if experiment.dataset not in data.BUILT_IN:
        preview = data.preview(
            experiment.dataset, experiment.target, experiment.task, experiment.columns
        )
        say(tables.reading(preview))
        for note in preview.notes:
            say(f"  {note}", style="dim")


def show_run(run: Run, *, advice: bool) -> None:
    say(run.name, style="bold")
    say(tables.progress(run) + " · stopped before its end" * (run.status == "stopped"))
    layers = tables.layers(run)
    hidden = set() if console.width >= 120 else {"Activation", "Dead units", "Output std"}
    hidden |= {"Fed by", "Read by"}
    kept = [index for index, heading in enumerate(layers.headings) if heading not in hidden]
    headings, *rows = ([row[index] for index in kept] for row in (layers.headings, *layers.rows))
    _table(tables.Table(headings, rows))
    tone = "red" if run.verdict in SICK else "green" if run.state == "healthy" else "yellow"
    damage = ", but it is damaged" if run.learning == "unknown" else ", but it learns with damage"
    damage *= run.state == "damaged"
    say(f"Verdict: {run.verdict}{damage}", style=f"bold {tone}")
    say(f"Learning: {run.learning}")
    say(run.diagnosis.summary, end="\n\n")
    for finding in run.findings:
        tag = (f"{finding.severity}: ", SEVERITY_STYLES[finding.severity])
        console.print(Text.assemble(tag, printable(finding.message)))
        if advice and finding.advice:
            say(f"  Untried advice: {finding.advice}", style="dim")


def show_fixes(run: Run) -> None:
    if run.fixes:
        _table(tables.fixes(run.fixes))
        say(tables.conclusion(run.fixes))
        say(tables.best_code(run.fixes), soft_wrap=True)


def show_sweep(table: "pd.DataFrame", axes: list[str]) -> None:
    counts = table["state"].value_counts().items()
    _table(tables.Table(["Verdict", "Runs"], [[STATES[v], str(n)] for v, n in counts]))
    best = table.nlargest(BEST_CELLS, "val_score").to_dict("records")
    rows = [[*(show(row[name]) for name in axes), number(row["val_score"], ".3f")] for row in best]
    _table(tables.Table([*axes, "Best scores"], rows))


def show_stress(stress: Stress) -> None:
    say(stress.title, style="bold")
    _table(stress.text_table(), lines=True)
    say(repr(stress), end="\n\n")
    say(stress.method, style="dim")


def show_files(folder: Path | None, exports: Iterable[Path]) -> None:
    if folder:
        say(f"\nKept in {folder}", soft_wrap=True)
    for path in exports:
        say(f"Wrote {path}", soft_wrap=True)
