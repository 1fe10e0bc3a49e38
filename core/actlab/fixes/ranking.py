"""What came of each change on each seed, and which changes are best."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from actlab.fixes import recipes
from actlab.fixes.proposals import Changes
from actlab.run import Run
from actlab.settings.experiment import SETTINGS, Experiment
from actlab.store.format import TIE, Fix, merit

DEFAULTS = Experiment().settings()


@dataclass(frozen=True)
class Result:
    """One change on one seed."""

    verdict: str
    damaged: bool  # healthy, with a warning
    score: float  # NaN if it diverged
    generalises: bool  # it learnt, and on held-out rows it beats a constant guess
    shortfall: float  # its loss above the better simple fit's, over a constant guess's


@dataclass(eq=False)
class Trial:
    """One change, on the seeds that have finished."""

    changes: Changes
    results: dict[int, Result] = field(default_factory=dict)  # by the seed's position

    @property
    def scores(self) -> np.ndarray:
        return np.array([result.score for _, result in sorted(self.results.items())])

    @property
    def merit(self) -> float:
        return merit(self.scores.tolist())

    @property
    def sound(self) -> bool:
        return all(r.verdict == "healthy" and r.generalises for r in self.results.values())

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
        novel = sum(value != DEFAULTS.get(name) for name, value in self.changes.items())
        return len(self.changes), sum(SETTINGS[name].design for name in self.changes), novel


def result_of(run: Run) -> Result:
    end = run.recording.frames[-1].overall
    constant = end["constant_loss"]
    simple = min(end.get("linear_loss", constant), end.get("neighbour_loss", constant))
    # R² is the held-out loss itself. Cross-entropy there rises with confidence, and says less.
    loss = end["loss"] if run.recording.setup.classes else max(end["loss"], end["val_loss"])
    beats_guess = end["val_score"] > end["val_constant_score"] or end["val_loss"] < constant
    return Result(
        run.verdict,
        run.state == "damaged",
        np.nan if run.status == "diverged" else end["val_score"],
        run.learning == "learnt" and beats_guess,
        np.nan_to_num((loss - simple) / max(constant, 1e-30), nan=np.inf),
    )


def best_first(trial: Trial) -> tuple[float, tuple[int, ...], str]:
    """The name settles ties, so that the order in which trials finish changes nothing."""
    return -trial.merit, trial.size, repr(trial.changes)


def ranked(experiment: Experiment, done: list[Trial]) -> list[Fix]:
    """Those that work come first. Among those that tie with the best, so do those that leave no
    damage, and then the smallest."""
    control = max((trial.merit for trial in done if not trial.changes), default=-np.inf)
    working = [trial for trial in done if trial.sound and trial.merit >= control - TIE]
    best = max((trial.merit for trial in working), default=np.inf)
    tied = [trial for trial in working if trial.merit >= best - TIE]
    order = sorted(done, key=best_first)
    order.sort(key=lambda t: (t not in working, (0, t.damaged, t.size) if t in tied else (1,)))
    return [_fix(experiment, trial, trial in working) for trial in order]


def _fix(experiment: Experiment, trial: Trial, works: bool) -> Fix:
    verdicts = Counter(result.verdict for _, result in sorted(trial.results.items()))
    if len(verdicts) > 1:  # it is not healthy if it failed on any seed
        del verdicts["healthy"]
    scores = trial.scores
    return Fix(
        changes=trial.changes,
        label=recipes.label(trial.changes),
        val_score=np.nan if np.isnan(scores).all() else np.nan_to_num(scores).mean(),
        scores=tuple(scores),
        verdict=verdicts.most_common(1)[0][0],
        damaged=trial.damaged,
        works=works,
        code=recipes.code(experiment.replace(**trial.changes), trial.changes),
    )
