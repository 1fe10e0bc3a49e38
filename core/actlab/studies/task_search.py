"""The rounds of `try_fixes` for a task or a watched run."""

import math

from actlab.diagnose import SICK, STATES
from actlab.errors import InputError
from actlab.fixes.proposals import Changes
from actlab.fixes.ranking import SEEDS, Trial, ranked
from actlab.fixes.task_proposals import TaskProposals
from actlab.run import Run
from actlab.store.format import TIE
from actlab.studies.search import LEADERS, Search, Updates
from actlab.studies.train import check_cancelled
from actlab.tasks.task import Task
from actlab.tasks.training import TaskTraining

EARLY_SHARE, EARLY_STEPS = 4, 50  # a task's changes are first compared after so much training
KEPT = 3  # of them, which go on
SEARCHING = 0.65  # of a time budget; the rest is for confirming
NEAR_PERFECT = 0.97  # a score that no second change can add much to

NOTHING_HELD_OUT = "No rows could be held out, so these scores are on the training data."
LOOP_AT_FAULT = (
    "With the same weights, batches and optimizer it learns in a plain loop, so the fault lies in "
    "your loop."
)
SUSPECTS = "Look at its schedule, clipping, precision and any extra term of its loss."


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
        yield from self._on_seeds([control], range(2), SEARCHING)  # one starts a helper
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
            control.note = f"{LOOP_AT_FAULT} {self.run.findings[0].message if seen else SUSPECTS}"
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
