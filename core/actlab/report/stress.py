"""What a stress test found: a cell for each activation and condition, and a sentence a row."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import to_json

from actlab.diagnose import SICK, STATES
from actlab.metrics import number
from actlab.report import export
from actlab.report.outcomes import Outcome, median_score, worst_first
from actlab.report.tables import Table
from actlab.settings.labels import label
from actlab.settings.stress import CONDITIONS, StressGrid

if TYPE_CHECKING:
    import pandas as pd

OPENINGS = {
    "sick": "fails",
    "damaged": "learns with damage",
    "undetermined": "cannot be judged",
    "refused": "cannot be trained",
}


@dataclass(frozen=True)
class Cell:
    """One activation under one condition, on the seeds that have finished."""

    seeds: Mapping[int, Outcome]  # by position in the grid
    planned: int

    @property
    def done(self) -> bool:
        return len(self.seeds) == self.planned

    @property
    def states(self) -> list[str]:
        return [own["state"] for own in self.seeds.values()]

    @property
    def state(self) -> str:
        """The commonest of the worst."""
        return worst_first(self.states)[0][0]

    @property
    def example(self) -> int:
        """The position of the first run that has that state."""
        return list(self.seeds)[self.states.index(self.state)]

    @property
    def share(self) -> str:
        """How many seeds have it, unless all do."""
        count = self.states.count(self.state)
        return f"{count} of {self.planned} seeds" * (count < self.planned)

    @property
    def score(self) -> str:
        if self.state == "refused":
            return ""
        median = median_score([own["val_score"] for own in self.seeds.values()])
        return number(median, ".2f").replace("n/a", "diverged")


class Stress:
    """The result of a stress test. It prints as text, and in a notebook it displays its report."""

    def __init__(self, grid: StressGrid, outcomes: Mapping[int, Outcome]) -> None:
        self.grid, self.outcomes = grid, outcomes

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each run: its condition, activation and seed, and the columns of a sweep."""
        return self.grid.table(self.outcomes)

    @cached_property
    def cells(self) -> dict[str, dict[str, Cell]]:
        """By activation, and then by condition."""
        seeds: dict[tuple[str, str], dict[int, Outcome]] = defaultdict(dict)
        for index, cell in enumerate(self.grid.cells()):
            if index in self.outcomes:
                seeds[cell["activation"], cell["condition"]][index] = self.outcomes[index]
        planned, conditions = len(self.grid.axes["seed"]), self.grid.axes["condition"]
        return {
            name: {condition: Cell(seeds[name, condition], planned) for condition in conditions}
            for name in self.grid.axes["activation"]
        }

    @property
    def sentences(self) -> dict[str, str]:
        """Where each activation breaks, and what was measured there."""
        return {name: _sentence(cells) for name, cells in self.cells.items()}

    @property
    def title(self) -> str:
        return f"Stress test of {self.grid.base.describe(without=self.grid.varied)}"

    @property
    def headings(self) -> list[tuple[str, str]]:
        """Each condition's title, and what it sets. Some data is about 1 in size as it comes."""
        headings = {
            condition: self.grid.heading(condition) for condition in self.grid.axes["condition"]
        }
        rows = self.cells.values() if "unscaled_data" in headings else ()
        raw = (cells["unscaled_data"].seeds.values() for cells in rows)
        if sizes := [own["input_max"] for seeds in raw for own in seeds if own["input_max"] > 0]:
            size = f"inputs of about {number(sizes[0], '.2g')}"
            headings["unscaled_data"] = headings["unscaled_data"][0], size
        return list(headings.values())

    @property
    def method(self) -> str:
        seeds, done = self.grid.axes["seed"], len(self.outcomes)
        return (
            f"{done:,} of {len(self.grid):,} runs, on seed{'s' * (len(seeds) > 1)} "
            f"{', '.join(map(str, seeds))}. "
            + "Each activation has the initialisation that suits it. " * self.grid.own_init
            + "A cell is only healthy if every seed is, and has the median held-out accuracy or R²."
        )

    def text_table(self) -> Table:
        rows = [
            [label("activation", name), *map(_text, cells.values())]
            for name, cells in self.cells.items()
        ]
        return Table(["", *("\n".join(heading) for heading in self.headings)], rows)

    def export(self, path: str | Path) -> Path:
        """Write a .html report, or the table as .csv or .json."""
        return export.write(path, FORMATS, self, self.grid.datasets)

    def _repr_html_(self) -> str:
        from actlab.report import html

        return html.embedded(_html(self).decode())

    def __repr__(self) -> str:
        return "\n".join(f"{label('activation', n)}: {text}" for n, text in self.sentences.items())


def _text(cell: Cell) -> str:
    return "\n".join(filter(None, [STATES[cell.state], cell.share, cell.score]))


def _sentence(cells: Mapping[str, Cell]) -> str:
    """Conditions that end alike share their evidence."""
    if not all(cell.done for cell in cells.values()):
        return ""
    groups: dict[str, dict[str, list[str]]] = {opening: {} for opening in OPENINGS}
    for condition, cell in cells.items():
        if cell.state != "healthy":
            why = ", on ".join(filter(None, [cell.seeds[cell.example]["evidence"], cell.share]))
            group = groups["sick" if cell.state in SICK else cell.state]
            group.setdefault(why, []).append(CONDITIONS[condition].phrase)
    clauses = []
    for opening, by_evidence in groups.items():
        parts = [
            ("everywhere" if len(phrases) == len(cells) else f"with {' or '.join(phrases)}")
            + f" ({why})" * bool(why)
            for why, phrases in by_evidence.items()
        ]
        clauses += [f"{OPENINGS[opening]} {_listed(parts)}"] if parts else []
    if sound := [
        CONDITIONS[name].phrase for name, cell in cells.items() if cell.state == "healthy"
    ]:
        where = "otherwise" if clauses else "everywhere"
        clauses.append(f"is sound {where if len(sound) > 1 else f'only with {sound[0]}'}")
    return f"It {'; it '.join(clauses)}."


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _html(stress: Stress) -> bytes:
    from actlab.report import html

    return html.templates().get_template("stress.html").render(stress=stress, rows=[]).encode()


def _json(stress: Stress) -> bytes:
    found = {
        "experiment": stress.grid.base.without_folders().settings(),
        "sentences": stress.sentences,
        "runs": stress.table.to_dict("records"),
    }
    return to_json(found, inf_nan_mode="null")


FORMATS: dict[str, Callable[[Stress], bytes]] = {
    ".html": _html,
    ".csv": lambda stress: export.table_csv(stress.table),
    ".json": _json,
}
