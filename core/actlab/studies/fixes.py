"""Fixes that are proven by training them, on three seeds, beside the unchanged run."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from actlab.errors import InputError
from actlab.experiment import Experiment
from actlab.runs.fix import Fix
from actlab.runs.run import Run
from actlab.studies import proposals, recipes
from actlab.studies.proposals import Changes
from actlab.studies.spread import Chunk, chunks, spread
from actlab.studies.sweep import FRAMES
from actlab.studies.train import train_together

SEEDS = 3
TIE = 0.015  # scores this close count as equal, and the smaller change wins
CONVINCING = 0.05  # of a constant guess's loss: how far above the simple fits a fix may end
LEADERS = 2  # changes that a second round builds on
REDESIGNS = {"activation", "norm", "residual", "width", "depth", "optimizer", "steps"}
DEFAULTS = Experiment().settings()


@dataclass(frozen=True)
class Result:
    """One change on one seed."""

    verdict: str
    score: float  # NaN if it diverged
    generalises: bool  # on held-out rows it beats a constant guess
    shortfall: float  # its loss above the better simple fit's, over a constant guess's


@dataclass(eq=False)
class Trial:
    changes: Changes
    results: dict[int, Result] = field(default_factory=dict)  # by the seed's position

    @property
    def scores(self) -> np.ndarray:
        return np.array([result.score for _, result in sorted(self.results.items())])

    @property
    def merit(self) -> float:
        """Halfway between the mean and the worst seed, since a fix has to hold on a new one."""
        scores = self.scores
        return -np.inf if np.isnan(scores).any() else (scores.mean() + scores.min()) / 2

    @property
    def sound(self) -> bool:
        return all(r.verdict == "healthy" and r.generalises for r in self.results.values())

    @property
    def shortfall(self) -> float:
        return max(result.shortfall for result in self.results.values())

    @property
    def size(self) -> tuple[int, ...]:
        """Smaller is: fewer settings, then keeping the design, then going back to defaults."""
        novel = sum(value != DEFAULTS.get(name) for name, value in self.changes.items())
        return len(self.changes), len(REDESIGNS & self.changes.keys()), novel


def try_fixes(run: Run) -> list[Fix]:
    """Train small changes to a run's experiment, and return them best first, failures included."""
    *_, fixes = trials(run)
    return fixes


def trials(run: Run) -> Generator[list[Fix], None, None]:
    """The ranking so far, whenever a change has finished on all seeds. Closing it cancels.

    The last ranking is kept with the run.
    """
    if run.experiment is None:
        raise InputError(
            "fixes are tried by training again, which cannot be done for a watched model; "
            "its findings carry advice to try in your own loop"
        )
    return _trials(run, run.experiment)


def _trials(run: Run, experiment: Experiment) -> Generator[list[Fix], None, None]:
    done: list[Trial] = []
    fixes: list[Fix] = []
    for changes in _rounds(run, experiment, done):
        tried = [trial.changes for trial in done]
        fresh = [Trial(change) for change in changes if change not in tried]
        with closing(_train(experiment, fresh)) as finishing:
            for finished in finishing:
                done += finished
                fixes = _ranked(experiment, done)
                yield fixes
    run.keep_fixes(fixes)


def _rounds(run: Run, experiment: Experiment, done: list[Trial]) -> Iterator[list[Changes]]:
    """`done` grows between rounds."""
    yield [{}, *proposals.first_round(experiment, run.findings)]
    if not any(trial.sound and trial.shortfall <= CONVINCING for trial in done):
        changed = sorted((trial for trial in done if trial.changes), key=_best_first)
        yield proposals.second_round(experiment, [trial.changes for trial in changed[:LEADERS]])
    if not any(trial.sound for trial in done):
        yield proposals.last_round(experiment)


def _train(experiment: Experiment, fresh: list[Trial]) -> Generator[list[Trial], None, None]:
    """The first seed is the run's own."""
    seeds = [(experiment.seed + offset) % 2**32 for offset in range(SEEDS)]
    members = [experiment.replace(**trial.changes, seed=seed) for trial in fresh for seed in seeds]
    with closing(spread(_measure, chunks(enumerate(members), most=3 * SEEDS))) as finishing:
        for results in finishing:
            for index, result in results.items():
                fresh[index // SEEDS].results[index % SEEDS] = result
            touched = dict.fromkeys(fresh[index // SEEDS] for index in results)
            if finished := [trial for trial in touched if len(trial.results) == SEEDS]:
                yield finished


def _measure(chunk: Chunk) -> dict[int, Result]:
    runs = train_together(list(chunk.values()), frames=FRAMES, bare=True)
    return dict(zip(chunk, map(_result, runs), strict=True))


def _result(run: Run) -> Result:
    end = run.recording.frames[-1].overall
    constant = end["constant_loss"]
    simple = min(end.get("linear_loss", constant), end.get("neighbour_loss", constant))
    # R² is the held-out loss itself. Cross-entropy there rises with confidence, and says less.
    loss = end["loss"] if run.recording.setup.classes else max(end["loss"], end["val_loss"])
    return Result(
        run.verdict,
        np.nan if run.status == "diverged" else end["val_score"],
        end["val_score"] > end["constant_score"] or end["val_loss"] < constant,
        np.nan_to_num((loss - simple) / max(constant, 1e-30), nan=np.inf),
    )


def _best_first(trial: Trial) -> tuple[float, tuple[int, ...], str]:
    """The name settles ties, so that the order in which trials finish changes nothing."""
    return -trial.merit, trial.size, repr(trial.changes)


def _ranked(experiment: Experiment, done: list[Trial]) -> list[Fix]:
    """Those that work come first. Among those that tie with the best, so do the smallest."""
    control = max((trial.merit for trial in done if not trial.changes), default=-np.inf)
    working = [trial for trial in done if trial.sound and trial.merit >= control - TIE]
    best = max((trial.merit for trial in working), default=np.inf)
    tied = [trial for trial in working if trial.merit >= best - TIE]
    order = sorted(done, key=_best_first)
    order.sort(key=lambda t: (t not in working, t not in tied, t.size if t in tied else ()))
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
        works=works,
        code=recipes.code(experiment.replace(**trial.changes), trial.changes),
    )
