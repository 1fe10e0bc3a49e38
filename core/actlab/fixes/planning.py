"""Turns proposals into the candidates of each round of a search.

The first round tries the proposals for the run's findings. The second pairs the changes that
helped most with further ones. The last puts everything unusual back at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from actlab.diagnose import Finding
from actlab.engine.spec import PopulationSpec
from actlab.errors import InputError
from actlab.fixes import faults, proposals, recipes
from actlab.fixes.proposals import ADAM, BATCH_NORM, LAYER_NORM, STANDARDISE, Changes, rounded
from actlab.settings.experiment import Experiment
from actlab.tasks.task import Task

Round = Literal["first", "second", "last"]

# Changes in the first round. On three seeds each, an MLP of 6×64 on digits takes a few seconds.
FIRST_ROUND_OF_MLP = 9
FIRST_ROUND_OF_TASK = 12
GENERAL_REMEDIES = 3  # of a task's, which are kept for changes that no finding asked for

REDRAWING = ("init", "init_scale", "bias", "activation", "norm")  # spoil trained weights
PRETRAINED = "its weights have been trained already, and this would undo that"


@dataclass(frozen=True)
class Candidate:
    """A change to try, with all that can be said of it only where the user's code may run."""

    changes: Changes
    code: str = ""  # the lines of PyTorch that make it
    faults_undone: int = 0
    obstacle: str = ""  # why it cannot be made, if it cannot


def plan(
    subject: Experiment | Task,
    findings: Sequence[Finding],
    which: Round,
    leaders: Sequence[Changes] = (),
) -> list[Candidate]:
    """The candidates of one round. `leaders` are the changes that a second round builds on."""
    planner: Planner
    if isinstance(subject, Task):
        planner = TaskPlanner(subject.check(), findings)
    else:
        planner = ExperimentPlanner(subject, findings)
    if which == "first":
        return planner.candidates(planner.first_round())
    if which == "second":
        return planner.candidates(planner.second_round(leaders))
    return planner.candidates(planner.last_round())


class Planner(ABC):
    """Says which changes each round has, for one kind of network.

    A round holds each change once, with only the settings that it really alters.
    """

    @abstractmethod
    def first_round(self) -> list[Changes]:
        """The table's proposals for the run's findings."""

    @abstractmethod
    def second_round(self, leaders: Sequence[Changes]) -> list[Changes]:
        """The changes that helped most, each with a second change."""

    @abstractmethod
    def last_round(self) -> list[Changes]:
        """For a run with several faults: all that is off the textbook, put back at once."""

    @abstractmethod
    def candidates(self, planned: Iterable[Changes]) -> list[Candidate]:
        """Describes the changes of a round."""


class ExperimentPlanner(Planner):
    """Every setting of an MLP is known. A change that is not possible is silently dropped."""

    def __init__(self, experiment: Experiment, findings: Sequence[Finding]) -> None:
        self._experiment = experiment
        self._findings = findings

    def first_round(self) -> list[Changes]:
        proposed = proposals.proposals_for(self._experiment, self._findings)
        return self._usable(proposed)[:FIRST_ROUND_OF_MLP]

    def second_round(self, leaders: Sequence[Changes]) -> list[Changes]:
        """Only a leader's first setting is kept, so that no fix changes more than two."""
        experiment = self._experiment
        main_changes = [dict(list(leader.items())[:1]) for leader in leaders]
        pairs: list[Changes] = []
        for leader, main_change in zip(leaders, main_changes, strict=True):
            changed = experiment.replace(**leader)
            additions = [
                {"lr": rounded(changed.lr * 3)},
                {"lr": rounded(changed.lr / 3)},
                *proposals.usual_rates(changed, 1),
                proposals.longer(changed),
                *main_changes,
            ]
            pairs += [main_change | addition for addition in additions]
        general_remedies = [
            STANDARDISE,
            {"output": "auto"},
            *proposals.better_starts(experiment),
            *proposals.wider(experiment),
            *proposals.usual_rates(experiment, 1),
            ADAM,
            BATCH_NORM,
            *proposals.other_activations("gelu"),
        ]
        return self._usable([*pairs, *general_remedies])

    def last_round(self) -> list[Changes]:
        experiment = self._experiment
        plain: Changes = {
            "normalize": True,
            "output": "auto",
            "loss": "auto",
            "bias": 0.0,
            "clip": 0.0,
            "warmup": 0,
            "weight_decay": 0.0,
            "dropout": 0.0,
            **proposals.steady_rate(experiment),
            **proposals.textbook_weights(experiment),
        }
        (usual_rate,) = proposals.usual_rates(experiment, 1)
        (relu,) = proposals.other_activations("relu")
        rebuilt = plain | ADAM | relu | next(iter(proposals.wider(experiment)), {})
        return self._usable([plain | usual_rate, rebuilt, rebuilt | proposals.longer(experiment)])

    def candidates(self, planned: Iterable[Changes]) -> list[Candidate]:
        return [
            Candidate(changes, code=recipes.code(self._experiment.replace(**changes), changes))
            for changes in planned
        ]

    def _usable(self, proposed: Iterable[Changes]) -> list[Changes]:
        usable: dict[Experiment, Changes] = {}
        for changes in proposed:
            try:
                changed = self._experiment.replace(**changes)
                PopulationSpec.of(changed).check_resources()
            except InputError:  # such as batch norm on batches of one, or too wide for the memory
                continue
            altered = {
                name: value
                for name, value in changes.items()
                if getattr(changed, name) != getattr(self._experiment, name)
            }
            if altered:
                usable[changed] = altered
        return list(usable.values())


class TaskPlanner(Planner):
    """Changes that undo a visible fault go first. One that cannot be made is listed with its
    reason. Planning runs the user's code, since it surveys the model and tries changes out."""

    def __init__(self, task: Task, findings: Sequence[Finding]) -> None:
        self._task = task
        self._findings = findings
        self._examined = faults.TaskFaults(task)
        kinds = {finding.kind for finding in findings if finding.severity != "note"}
        remedies_by_fault = map(self._usable, self._examined.remedies(kinds))
        self._faults = [remedies for remedies in remedies_by_fault if remedies]
        all_undone: Changes = {}
        for remedies in reversed(self._faults):  # where two disagree, the earlier fault's wins
            all_undone |= remedies[0]
        self._all_undone = all_undone
        self._remedies = [all_undone]
        for remedies in self._faults:
            self._remedies += remedies

    def first_round(self) -> list[Changes]:
        examined, rate = self._examined, self._task.rate
        proposed = proposals.proposals_for(examined.lookalike, self._findings)
        likeliest = self._usable([*self._remedies, *proposed])
        changes = likeliest[: FIRST_ROUND_OF_TASK - GENERAL_REMEDIES]
        if examined.has_untrained_parameters:
            changes.append({"unfreeze": True})
        if rate > examined.usual_rate / 3:
            changes += proposals.scaled_rates(rate, 0.1)
        if 0 < rate < examined.usual_rate * 3:
            changes += proposals.scaled_rates(rate, 10)
        changes += [examined.textbook_weights, ADAM, STANDARDISE, BATCH_NORM, LAYER_NORM]
        return self._usable(changes)[:FIRST_ROUND_OF_TASK]

    def second_round(self, leaders: Sequence[Changes]) -> list[Changes]:
        """Each leader gets other learning rates and the other leaders. The best gets more."""
        pairs: list[Changes] = []
        for position, leader in enumerate(leaders):
            rate = self._task.replace(**leader).rate
            additions = proposals.scaled_rates(rate, 10 / 3, 1 / 3) if rate else []
            additions += leaders
            if position == 0:
                additions += [self._examined.textbook_weights, STANDARDISE, BATCH_NORM]
                additions += self._remedies
                if self._examined.lookalike.optimizer in ("sgd", "momentum"):
                    additions.append(ADAM)
            pairs += [_combined(leader, addition) for addition in additions]
        return self._usable(pairs)

    def last_round(self) -> list[Changes]:
        """More steps are tried only here, as a last resort."""
        plain = self._all_undone | ADAM
        if self._examined.survey.pretrained:
            return self._usable([plain | {"lr": rounded(ADAM["lr"] / faults.FINE_TUNING)}])
        plain |= faults.DEFAULT_WEIGHTS
        if not faults.is_standardised(self._examined.survey):
            plain |= STANDARDISE
        variants: list[Changes] = [
            {},
            {"lr": 0.001},
            {"lr": 0.01},
            {"clip": 1.0},
            {"activation": "relu", "init": "he"},
            BATCH_NORM,
            LAYER_NORM,
        ]
        usable = self._usable(plain | variant for variant in variants)
        plainest = usable[0] if usable else {}
        return [*usable, plainest | {"steps": 3 * self._task.steps}]

    def candidates(self, planned: Iterable[Changes]) -> list[Candidate]:
        """A setting that cannot be changed is listed by itself, and the rest is tried without."""
        candidates = []
        for changes in planned:
            possible = {}
            for name, value in changes.items():
                obstacle = self._obstacle(name, value)
                if obstacle:
                    candidates.append(Candidate({name: value}, obstacle=obstacle))
                else:
                    possible[name] = value
            if possible:
                undone = self.faults_undone(possible)
                candidates.append(Candidate(possible, self._code(possible), faults_undone=undone))
        return candidates

    def faults_undone(self, changes: Changes) -> int:
        """How many of the visible faults it puts right. Any usual learning rate will do."""
        rate = self._task.replace(**changes).rate
        mends_rate = self._examined.is_usual_rate(rate) or "optimizer" in changes
        count = 0
        for remedies in self._faults:
            if "lr" in remedies[0]:
                count += mends_rate
            else:
                count += any(remedy.items() <= changes.items() for remedy in remedies)
        return count

    def _obstacle(self, name: str, value: Any) -> str:
        """Why one setting cannot have this value, if it cannot."""
        if name in REDRAWING and value is not None and self._examined.survey.pretrained:
            return PRETRAINED
        try:
            self._task.replace(**{name: value}).check()
        except InputError as error:
            return str(error).partition(": ")[2]  # without the setting's name
        return ""

    def _code(self, changes: Changes) -> str:
        try:
            return recipes.code(self._task.replace(**changes), changes)
        except InputError:  # the changes do not go together, as its trial will report
            return ""

    def _usable(self, proposed: Iterable[Changes]) -> list[Changes]:
        usable: list[Changes] = []
        for changes in proposed:
            is_for_mlps_only = bool(changes.keys() - self._task.offered.keys())
            if is_for_mlps_only or changes.get("steps", 0) > self._task.steps:
                continue
            if changes.get("output"):  # an MLP's "auto" is a task's "linear"
                changes = changes | faults.LINEAR_OUTPUT
            altered = {name: value for name, value in changes.items() if self._alters(name, value)}
            if "optimizer" in altered and "lr" in changes:  # a new optimizer is told its rate
                altered["lr"] = changes["lr"]
            if altered and altered not in usable:
                usable.append(altered)
        return usable

    def _alters(self, name: str, value: Any) -> bool:
        task = self._task
        if name == "events":
            return task.replace(events=value).events != task.events
        unknown_as_written = name in ("unfreeze", "init", "loss")
        if value is None or unknown_as_written or name in task.changes:
            return value != getattr(task, name)
        if name == "bias":
            return faults.has_biases_far_from(self._examined.survey, value)
        return value != getattr(self._examined.lookalike, name)


def _combined(leader: Changes, addition: Changes) -> Changes:
    """Where both have a setting, the leader's holds, except for the learning rate."""
    combined = addition | leader
    if "lr" in addition:
        combined["lr"] = addition["lr"]
    return combined
