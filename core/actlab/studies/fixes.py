"""Fixes that are proven by training them, on three seeds, beside the unchanged run."""

from collections.abc import Generator, Iterator
from contextlib import closing

from actlab.errors import InputError
from actlab.fixes import proposals
from actlab.fixes.proposals import Changes
from actlab.fixes.ranking import Trial, best_first, ranked, result_of
from actlab.run import Run
from actlab.settings.experiment import Experiment
from actlab.store.format import Fix
from actlab.studies.parallel import train_many
from actlab.studies.train import train_for_verdicts

SEEDS = 3
CONVINCING = 0.05  # of a constant guess's loss: how far above the simple fits a fix may end
LEADERS = 2  # changes that a second round builds on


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
    run.split()
    return _trials(run, run.experiment)


def _trials(run: Run, experiment: Experiment) -> Generator[list[Fix], None, None]:
    done: list[Trial] = []
    fixes: list[Fix] = []
    for changes in _rounds(run, experiment, done):
        tried = [trial.changes for trial in done]
        fresh = [Trial(change) for change in changes if change not in tried]
        with closing(_train(experiment, fresh)) as finishing:
            for finished in finishing:
                run.split()  # they are fixes for this run only on the data that it had
                done += finished
                fixes = ranked(experiment, done)
                yield fixes
    run.keep_fixes(fixes)


def _rounds(run: Run, experiment: Experiment, done: list[Trial]) -> Iterator[list[Changes]]:
    """`done` grows between rounds."""
    yield [{}, *proposals.first_round(experiment, run.findings)]
    if not any(trial.sound and trial.shortfall <= CONVINCING for trial in done):
        changed = sorted((trial for trial in done if trial.changes), key=best_first)
        yield proposals.second_round(experiment, [trial.changes for trial in changed[:LEADERS]])
    if not any(trial.sound for trial in done):
        yield proposals.last_round(experiment)


def _train(experiment: Experiment, fresh: list[Trial]) -> Generator[list[Trial], None, None]:
    """The first seed is the run's own."""
    seeds = [(experiment.seed + offset) % 2**32 for offset in range(SEEDS)]
    members = [experiment.replace(**trial.changes, seed=seed) for trial in fresh for seed in seeds]
    finishing = train_many(enumerate(members), result_of, most=3 * SEEDS, train=train_for_verdicts)
    with closing(finishing):
        for results in finishing:
            for index, result in results.items():
                fresh[index // SEEDS].results[index % SEEDS] = result
            touched = dict.fromkeys(fresh[index // SEEDS] for index in results)
            if finished := [trial for trial in touched if len(trial.results) == SEEDS]:
                yield finished
