"""The rounds of `try_fixes`: which changes are trained, for how long, and on how many seeds."""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, Generic, TypeVar

from actlab.errors import InputError
from actlab.fixes import proposals
from actlab.fixes.proposals import Changes
from actlab.fixes.ranking import SEEDS, Result, Trial, best_first, ranked, result_of
from actlab.run import Run
from actlab.settings.experiment import Experiment
from actlab.store.format import OUT_OF_TIME, Fix
from actlab.studies.parallel import train_many
from actlab.studies.train import train_for_verdicts
from actlab.tasks.task import Task

CONVINCING = 0.05  # of a constant guess's loss: how far above the simple fits a fix may end
LEADERS = 2  # changes that a second round builds on

S = TypeVar("S", Experiment, Task)
Updates = Generator[None, None, None]  # whenever a training has finished


class Search(Generic[S]):
    """Trials of changes to one experiment or task. The first seed is its own."""

    def __init__(self, run: Run, subject: S, seconds: float) -> None:
        self.run, self.seconds, self._began = run, seconds, time.monotonic()
        self.subject: S = subject
        self.trials: list[Trial] = []
        self.done = self.planned = 0  # trainings

    def rounds(self) -> Updates:
        raise NotImplementedError

    def ranking(self, *, final: bool = False) -> list[Fix]:
        """Until it is final, a change that is still in training is not in it."""
        for trial in self.trials if final else ():
            if len(trial.results) < SEEDS and not trial.note:
                late = self._spent(1) or not trial.results
                trial.note = OUT_OF_TIME if late else "Tried on one seed only"
        return ranked(self.subject, [t for t in self.trials if len(t.results) == SEEDS or t.note])

    def _add(self, changes: Iterable[Changes]) -> list[Trial]:
        fresh = []
        for change in changes:
            if all(change != trial.changes for trial in self.trials):
                fresh.append(Trial(change))
                self.trials.append(fresh[-1])
        return fresh

    def _spent(self, share: float) -> bool:
        return time.monotonic() - self._began > share * self.seconds

    def _train(
        self, members: Sequence[S], train: Callable, take: Callable[[int, Any], None], share: float
    ) -> Updates:
        """Until all are done, or that share of the time is spent."""
        self.planned += len(members)
        deadline = self._began + share * self.seconds
        finishing = train_many(enumerate(members), most=3 * SEEDS, train=train, deadline=deadline)
        with closing(finishing):
            for results in finishing:
                for index, result in results.items():
                    take(index, result)
                self.done += len(results)
                yield

    def _on_seeds(self, trials: Sequence[Trial], seeds: range, share: float = 1) -> Updates:
        wanted = [(t, offset) for t in trials for offset in seeds if offset not in t.results]
        members = [
            self.subject.replace(**trial.changes, seed=(self.subject.seed + offset) % 2**32)
            for trial, offset in wanted
        ]

        def take(index: int, result: Result | InputError) -> None:
            trial, offset = wanted[index]
            if isinstance(result, Result):
                trial.results[offset] = result
            elif not trial.changes:
                raise result
            else:
                trial.leave_out(result)

        return self._train(members, _results, take, share)


class ExperimentSearch(Search[Experiment]):
    """A population makes more seeds cheap, so every change is trained on all of them."""

    def __init__(self, run: Run, subject: Experiment, seconds: float) -> None:
        super().__init__(run, subject, seconds)
        run.split()

    def rounds(self) -> Updates:
        yield from self._round([{}, *proposals.first_round(self.subject, self.run.findings)])
        if not any(own.sound and own.shortfall <= CONVINCING for own in self.trials):
            changed = sorted((t for t in self.trials if t.changes and t.results), key=best_first)
            leaders = [trial.changes for trial in changed[:LEADERS]]
            yield from self._round(proposals.second_round(self.subject, leaders))
        if not any(trial.sound for trial in self.trials):
            yield from self._round(proposals.last_round(self.subject))

    def _round(self, changes: list[Changes]) -> Updates:
        fresh = [] if self.trials and self._spent(1) else self._add(changes)
        with closing(self._on_seeds(fresh, range(SEEDS))) as updates:
            for _ in updates:
                self.run.split()  # they are fixes for this run only on the data that it had
                yield


def _results(members: list[Any]) -> list[Result | InputError]:
    try:
        return [result_of(run) for run in train_for_verdicts(members)]
    except InputError as error:
        if isinstance(members[0], Experiment):
            raise
        return [error]
