"""What came of each change on each seed, and which changes are best."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from actlab.diagnose import SICK
from actlab.fixes import recipes
from actlab.fixes.proposals import Changes
from actlab.report.outcomes import final_score
from actlab.run import Run
from actlab.settings.experiment import SETTINGS, Experiment
from actlab.store.format import TIE, Fix, merit
from actlab.tasks.task import Task

SEEDS = 3
DEFAULTS = Experiment().settings()
DESIGN = {name for name, own in SETTINGS.items() if own.design}


@dataclass(frozen=True)
class Result:
    """One change on one seed."""

    verdict: str
    damaged: bool  # healthy, with a warning
    score: float  # NaN if it diverged
    generalises: bool  # it learnt, and on held-out rows it beats a constant guess
    shortfall: float  # its loss above the better simple fit's, over a constant guess's
    loss: float = np.nan


@dataclass(eq=False)
class Trial:
    """One change, on the seeds that have finished."""

    changes: Changes
    results: dict[int, Result] = field(default_factory=dict)  # by the seed's position
    undone: int = 0  # how many faults, of those that were seen in a task's code or data
    early: float = -np.inf  # its score after a part of its steps
    note: str = ""
    refused: bool = False

    def leave_out(self, reason: object) -> None:
        self.results, self.refused = {}, True
        self.note = f"Left out: {reason}"

    @property
    def scores(self) -> np.ndarray:
        return np.array([result.score for _, result in sorted(self.results.items())])

    @property
    def merit(self) -> float:
        return merit(self.scores.tolist())

    @property
    def sound(self) -> bool:
        results = self.results.values()
        return bool(results) and all(r.verdict not in SICK and r.generalises for r in results)

    @property
    def damaged(self) -> bool:
        results = self.results.values()
        return all(r.verdict == "healthy" for r in results) and any(r.damaged for r in results)

    @property
    def shortfall(self) -> float:
        return max(result.shortfall for result in self.results.values())

    @property
    def size(self) -> tuple[int, ...]:
        """Smaller is: fewer settings, then keeping the design, then going back to defaults."""
        novel = sum(value not in (None, DEFAULTS.get(name)) for name, value in self.changes.items())
        return len(self.changes), sum(name in DESIGN for name in self.changes), novel


def result_of(run: Run) -> Result:
    end = run.recording.frames[-1].value
    constant, score = end("constant_loss"), final_score(run)
    simple = np.fmin(np.fmin(end("linear_loss"), end("neighbour_loss")), constant)
    # R² is the held-out loss itself. Cross-entropy there rises with confidence, and says less.
    loss = end("loss") if run.recording.setup.classes else max(end("loss"), end("val_loss"))
    guess = constant if constant > 0 else run.recording.frames[0].value("val_loss")
    beats_guess = end("val_score") > end("val_constant_score") or end("val_loss") < guess
    if np.isnan(score) and run.status != "diverged":  # a task whose outputs have no usual score
        score = -end("val_loss")
    # Where no baseline or not every layer can be had, held-out rows have to speak alone.
    learnt = run.learning == "learnt" or (run.learning == "unknown" and run.recording.setup.watched)
    return Result(
        run.verdict,
        run.state == "damaged",
        score,
        learnt and beats_guess,
        np.nan_to_num((loss - simple) / max(constant, 1e-30), nan=np.inf),
        end("loss"),
    )


def best_first(trial: Trial) -> tuple[float, float, tuple[int, ...], str]:
    """The name settles ties, so that the order in which trials finish changes nothing."""
    return -trial.merit, -trial.early, trial.size, repr(trial.changes)


def ranked(subject: Experiment | Task, done: list[Trial], seeds: int = SEEDS) -> list[Fix]:
    """Those that work on so many seeds come first. Among those that tie with the best, so do those
    that undo a fault, those that leave no damage, and then the smallest."""
    control = max((trial.merit for trial in done if not trial.changes), default=-np.inf)
    confirmed = [trial for trial in done if len(trial.results) >= seeds]
    working = [trial for trial in confirmed if trial.sound and trial.merit >= control - TIE]
    best = max((trial.merit for trial in working), default=np.inf)
    tied = [own for own in working if own.merit >= best - TIE * (1 + bool(own.undone))]

    def place(own: Trial) -> tuple:
        among_tied = (0, -own.undone, own.damaged, own.size) if own in tied else (1,)
        return own not in working, among_tied, own.refused

    order = sorted(sorted(done, key=best_first), key=place)
    return [_fix(subject, trial, trial in working) for trial in order]


def _fix(subject: Experiment | Task, trial: Trial, works: bool) -> Fix:
    verdicts = Counter(result.verdict for _, result in sorted(trial.results.items()))
    if len(verdicts) > 1:  # it is not healthy if it failed on any seed
        del verdicts["healthy"]
    scores = trial.scores
    untrained = "refused" if trial.refused else "undetermined"
    return Fix(
        changes=trial.changes,
        label=recipes.label(trial.changes),
        val_score=np.nan if np.isnan(scores).all() else np.nan_to_num(scores).mean(),
        scores=tuple(scores),
        verdict=verdicts.most_common(1)[0][0] if verdicts else untrained,
        damaged=trial.damaged,
        works=works,
        code="" if trial.refused else recipes.code(subject.replace(**trial.changes), trial.changes),
        note=trial.note,
        undoes_fault=bool(trial.undone),
    )
