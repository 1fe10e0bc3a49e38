"""The rounds of `try_fixes`: which changes are trained, for how long, and on how many seeds."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, Generic, TypeVar

from actlab.diagnose import SICK, STATES
from actlab.errors import InputError
from actlab.fixes import proposals
from actlab.fixes.proposals import Changes
from actlab.fixes.ranking import SEEDS, Result, Trial, best_first, ranked, result_of
from actlab.fixes.task_proposals import TaskProposals
from actlab.run import Run
from actlab.settings.experiment import Experiment
from actlab.store.format import OUT_OF_TIME, TIE, Fix
from actlab.studies.parallel import train_many
from actlab.studies.train import check_cancelled, train_for_verdicts
from actlab.tasks.task import Task
from actlab.trainer.training import TaskTraining

CONVINCING = 0.05  # of a constant guess's loss: how far above the simple fits a fix may end
LEADERS = 2  # changes that a second round builds on
EARLY_SHARE, EARLY_STEPS = 4, 50  # a task's changes are first compared after so much training
KEPT = 3  # of them, which go on
SEARCHING = 0.65  # of a time budget; the rest is for confirming
NEAR_PERFECT = 0.97  # a score that no second change can add much to

NOTHING_HELD_OUT = "No rows could be held out, so these scores are on the training data."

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
                trial.note = OUT_OF_TIME if late else "Outranked on one seed"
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


class TaskSearch(Search[Task]):
    """Each training is dear. So most changes are dropped early, a few are trained to the end, and
    only the leaders get all the seeds."""

    def __init__(self, run: Run, subject: Task, seconds: float) -> None:
        super().__init__(run, subject, seconds)
        self.subject = subject.sampled().check()
        self._proposals = TaskProposals(self.subject, run.findings)

    def rounds(self) -> Updates:
        (control,) = self._add([{}])
        watched_fault = self.run.experiment is None and self.run.verdict in SICK
        yield from self._on_seeds([control], range(1 + self._is_quick), SEARCHING)
        if watched_fault and control.sound:
            yield from self._on_seeds([control], range(SEEDS))
            if self._blames_loop(control):
                return
        yield from self._round(self._proposals.first_round())
        if not any(own.sound and own.merit >= NEAR_PERFECT for own in self.trials):
            leaders = [trial.changes for trial in self._leaders() if trial.changes][:LEADERS]
            yield from self._round(self._proposals.second_round(leaders))
        yield from self._confirm()
        if not any(own.sound and len(own.results) == SEEDS for own in self.trials):
            yield from self._round(self._proposals.last_round())
            yield from self._confirm()
        yield from self._on_seeds([control], range(SEEDS))
        notes = [self._difference(control)] if watched_fault and control.results else []
        notes += [NOTHING_HELD_OUT] * self.subject.source.scores_training_data
        control.note = " ".join(filter(None, notes))

    @property
    def _is_quick(self) -> bool:
        return math.isinf(self.seconds)

    def _round(self, changes: list[Changes]) -> Updates:
        if self._spent(SEARCHING):
            return
        fresh = self._add(filter(None, map(self._possible_part, changes)))
        for trial in fresh:
            trial.undone = self._proposals.undone(trial.changes)
        steps = max(self.subject.steps // EARLY_SHARE, EARLY_STEPS)
        if len(fresh) > KEPT and 2 * steps <= self.subject.steps:
            yield from self._drop_early(fresh, steps)
        left = sorted((t for t in fresh if not t.note), key=lambda own: -own.early)
        yield from self._on_seeds(left, range(1), (1 + SEARCHING) / 2)

    def _possible_part(self, changes: Changes) -> Changes:
        """What cannot apply is listed once, by itself."""
        obstacles = {name: self._proposals.obstacle(name, value) for name, value in changes.items()}
        for name in filter(obstacles.get, changes):
            for trial in self._add([{name: changes[name]}]):
                trial.leave_out(obstacles[name])
        return {name: value for name, value in changes.items() if not obstacles[name]}

    def _drop_early(self, trials: list[Trial], steps: int) -> Updates:
        def take(index: int, result: float | InputError) -> None:
            if isinstance(result, InputError):
                trials[index].leave_out(result)
            else:
                trials[index].early = result

        members = [self.subject.replace(**own.changes | {"steps": steps}) for own in trials]
        yield from self._train(members, _rehearsals, take, SEARCHING * 0.8)
        order = sorted((own for own in trials if not own.note), key=lambda own: -own.early)
        faults = sorted(
            (t for t in order if t.undone and t.early > -math.inf), key=lambda t: -t.undone
        )
        other_length = [own for own in order if "steps" in own.changes]
        for trial in order:
            if trial not in (*order[:KEPT], *faults[:2], *other_length):
                trial.note = f"Dropped after {steps:,} steps"

    def _leaders(self) -> list[Trial]:
        """Those that were trained to the end, in the order of the ranking if all were confirmed."""
        ended = [own for own in self.trials if own.results and not own.note]
        order = [fix.changes for fix in ranked(self.subject, ended, seeds=1)]
        return sorted(ended, key=lambda own: order.index(own.changes))

    def _confirm(self) -> Updates:
        """A leader may fall behind on the other seeds, and the next then gets its turn."""
        for _ in range(KEPT):
            leaders = [own for own in self._leaders() if own.changes][:LEADERS]
            leaders = [
                own for own in leaders if own.sound and own.merit >= leaders[0].merit - TIE
            ] or leaders[:1]
            if self._spent(1) or all(len(own.results) == SEEDS for own in leaders):
                return
            yield from self._on_seeds(leaders, range(SEEDS))

    def _blames_loop(self, control: Trial) -> bool:
        """The run may be a borderline case, or have failed later than a trial goes."""
        recording, steps = self.run.recording, self.subject.steps
        failed_at = min(own.step for own in self.run.findings if own.severity == "problem")
        loss = max(result.loss for result in control.results.values())
        clearly = not recording.at(steps).value("loss") < 1.5 * loss + 0.02
        seen = self.run.verdict == "broken_loop"
        if control.sound and (seen or (clearly and failed_at <= steps)):
            control.note = (
                "With the same weights, batches and optimizer, it learns in a plain loop. So the "
                "fault lies in your loop"
                + (f": {self.run.findings[0].message}" if seen else ".")
                + " Look at its schedule, clipping, precision and any extra term of its loss."
                * (not seen)
            )
        return bool(control.note)

    def _difference(self, control: Trial) -> str:
        verdicts = [own.verdict for own in control.results.values() if own.verdict in SICK]
        if not verdicts:
            return (
                f"The failure did not come back in {self.subject.steps:,} steps of a plain loop, "
                "so these results may not hold in yours."
            )
        if self.run.verdict in verdicts:
            return ""
        if self.run.verdict == "broken_loop":
            return f"Mend your loop too. Without its fault, the verdict is {STATES[verdicts[0]]}."
        return f"In a plain loop it fails in another way ({STATES[verdicts[0]]})."


def _results(members: list[Any]) -> list[Result | InputError]:
    try:
        return [result_of(run) for run in train_for_verdicts(members)]
    except InputError as error:
        if isinstance(members[0], Experiment):
            raise
        return [error]


def _rehearsals(members: list[Task]) -> list[float | InputError]:
    """The held-out score, or failing that minus the loss."""
    try:
        training = TaskTraining(members[0], bare=True)
        while (found := training.rehearse(0.5)) is None:
            check_cancelled()
    except InputError as error:
        return [error]
    score = found.get("own", found.get("val_score", -found["val_loss"]))
    return [score if math.isfinite(score) else -math.inf]
