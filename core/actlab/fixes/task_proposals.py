"""Which changes are worth trying on a task. Those that undo a fault seen in it go first."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from actlab.diagnose import Finding
from actlab.errors import InputError
from actlab.fixes import proposals
from actlab.fixes.proposals import ADAM, USUAL_RATE, Changes, rounded
from actlab.fixes.task_faults import badly_drawn, off_centre, squashed_twice, unscaled
from actlab.probe.optimizers import highest
from actlab.settings.activations import ACTIVATIONS, recommended_init
from actlab.settings.experiment import Experiment
from actlab.tasks.edits import layers as layer_edits
from actlab.tasks.edits import weights as weight_edits
from actlab.tasks.survey import survey
from actlab.tasks.task import Task

FIRST_ROUND = 12  # changes
FINE_TUNING = 30  # times less than the usual rate
OTHER_RATES = {"adagrad": 0.03, "adadelta": 1.0, "lbfgs": 0.3}
HEAVY_DROPOUT, HEAVY_DECAY = 0.55, 0.005
NORMS: list[Changes] = [{"norm": "batch"}, {"norm": "layer"}]
REDRAWING = ("init", "init_scale", "bias", "activation", "norm")
PRETRAINED = "its weights have been trained already, and this would undo that"


class TaskProposals:
    """The MLP's proposals are made for an experiment that resembles the task."""

    def __init__(self, task: Task, findings: Sequence[Finding]) -> None:
        self._task, self._findings, self._found = task, findings, survey(task.source)
        found, optimizer = self._found, self._found.optimizer
        name = task.optimizer or type(optimizer).__name__.lower()
        name = "momentum" if name == "sgd" and highest(optimizer, "momentum") else name
        self._usual = USUAL_RATE.get(name) or OTHER_RATES.get(name, USUAL_RATE["adam"])
        self._usual /= FINE_TUNING if found.pretrained and not weight_edits.left_out(found) else 1
        used = Counter(site.activation for site in found.hidden if site.activation in ACTIVATIONS)
        rates = [*layer_edits.dropout_rates(found).values(), *found.dropouts.values()]
        written = {
            "optimizer": name if name in USUAL_RATE else "adam",
            "lr": task.rate,
            "weight_decay": highest(optimizer, "weight_decay"),
            "activation": max(used, key=used.__getitem__, default="relu"),
            "dropout": min(max(rates, default=0.0), 0.999),
            "normalize": not unscaled(self._found, loosely=True),
            "output": "tanh" if found.squashes else "linear",  # any squashing will do
            "init": "uniform",  # so that a textbook one is proposed
        }
        known = {n: v for n, v in task.changes.items() if n not in ("unfreeze", "device")}
        self._like = Experiment(**written | known, steps=task.steps, events=task.events)
        self._faults = [own for remedies in self._seen() if (own := self._usable(remedies))]
        self._remedies = [remedy for remedies in self._faults for remedy in remedies]
        self._all_undone = {k: v for remedies in self._faults[::-1] for k, v in remedies[0].items()}

    def undone(self, changes: Changes) -> int:
        """How many of the faults that were seen it puts right. Any usual rate will do."""
        changed = self._task.replace(**changes)
        rate = self._is_usual(changed.rate) or "optimizer" in changes
        return sum(
            rate if "lr" in remedies[0] else any(own.items() <= changes.items() for own in remedies)
            for remedies in self._faults
        )

    def obstacle(self, name: str, value: Any) -> str:
        """Why one setting cannot have this value, if it cannot."""
        if name in REDRAWING and value is not None and self._found.pretrained:
            return PRETRAINED
        try:
            self._task.replace(**{name: value}).check()
        except InputError as error:
            return str(error).partition(": ")[2]
        return ""

    def first_round(self) -> list[Changes]:
        kinds, rate = proposals.kinds_of(self._findings), self._task.rate
        likely = (change for kind in kinds for change in proposals.PROPOSALS[kind](self._like))
        likeliest = self._usable([self._all_undone, *self._remedies, *likely])[: FIRST_ROUND - 3]
        factors = [0.1] * (rate > self._usual / 3) + [10.0] * (rate < self._usual * 3)
        general = [*self._rates(rate, *factors), self._start, ADAM, {"normalize": True}]
        general[:0] = [{"unfreeze": True}] * bool(weight_edits.left_out(self._found))
        return self._usable([*likeliest, *general, *NORMS])[:FIRST_ROUND]

    def second_round(self, leaders: Sequence[Changes]) -> list[Changes]:
        """The changes that helped most, each with another rate, a fresh start, or each other."""
        pairs: list[Changes] = []
        for leader in leaders:
            rate = self._task.replace(**leader).rate
            seconds = [*self._rates(rate, 10 / 3, 1 / 3), *leaders]
            if leader is leaders[0]:
                seconds += [self._start, {"normalize": True}, NORMS[0]]
                seconds += [self._all_undone, *self._remedies]
                seconds += [ADAM] * (self._like.optimizer in ("sgd", "momentum"))
            pairs += [
                second | leader | ({"lr": second["lr"]} if "lr" in second else {})
                for second in seconds
            ]
        return self._usable(pairs)

    def last_round(self) -> list[Changes]:
        """For several faults: all that is off the textbook, put back at once."""
        plain = self._all_undone | {"optimizer": "adam", "lr": rounded(USUAL_RATE["adam"])}
        if self._found.pretrained:
            return self._usable([plain | {"lr": rounded(USUAL_RATE["adam"] / FINE_TUNING)}])
        plain |= {"init": "torch_default", "init_scale": None}
        plain |= {"normalize": True} if unscaled(self._found, loosely=True) else {}
        rebuilt = plain | {"activation": "relu", "init": "he"}
        choices = [plain, plain | {"lr": 0.001}, plain | {"lr": 0.01}, plain | {"clip": 1.0}]
        choices += [rebuilt, *(plain | norm for norm in NORMS)]
        usable = self._usable(choices)
        return [*usable, next(iter(usable), {}) | {"steps": 3 * self._task.steps}]

    @property
    def _start(self) -> Changes:
        return {"init": recommended_init(self._like.activations[0]), "init_scale": None}

    def _rates(self, rate: float, *factors: float) -> list[Changes]:
        return [{"lr": rounded(rate * factor)} for factor in factors if rate]

    def _is_usual(self, rate: float) -> bool:
        return self._usual / 20 < rate < self._usual * 8

    def _seen(self) -> Iterator[list[Changes]]:
        """The remedies of each fault, the likeliest first. A change to the code counts as one."""
        task, found, like = self._task, self._found, self._like
        kinds = {finding.kind for finding in self._findings if finding.severity != "note"}
        for name in sorted(task.changes.keys() - {"lr", "device"}):
            yield [{name: None}]
        if any(event.lr is not None for event in task.events):
            yield [proposals.steady_rate(like)]
        if weight_edits.left_out(found) and (not found.pretrained or "broken_loop" in kinds):
            yield [{"unfreeze": True}]
        if unscaled(found):
            yield [{"normalize": True}]
        if "wrong_loss" in kinds or (not found.loss[0] and "exploding_gradients" in kinds):
            yield [{"output": "linear", "loss": "auto"}, {"output": "linear"}]
        elif squashed_twice(found) or (found.squashes and "output_activation" in kinds):
            yield [{"output": "linear"}, {"output": "linear", "loss": "auto"}]
        if not found.pretrained and badly_drawn(found):
            yield [{"init": "torch_default", "init_scale": None}, self._start]
        if not found.pretrained and off_centre(found):
            yield [{"bias": 0.0}]
        if like.dropout > HEAVY_DROPOUT:
            yield [{"dropout": 0.1}, {"dropout": 0.0}]
        rate = like.lr if self._is_usual(like.lr) else self._usual  # a bad rate is its own fault
        if like.weight_decay * (rate * 10 if like.optimizer == "adamw" else 1) > HEAVY_DECAY:
            yield [{"weight_decay": 0.0}]
        if not self._is_usual(task.rate):
            yield [*self._rates(self._usual, 1, 10 / 3, 1 / 3), {"lr": None}]

    def _usable(self, proposed: Iterable[Changes]) -> list[Changes]:
        """Each once, as the settings that really change. More steps are a last resort."""
        task, usable = self._task, list[Changes]()
        for change in proposed:
            if change.keys() - task.offered.keys() or change.get("steps", 0) > task.steps:
                continue
            change = change | {"output": "linear"} if change.get("output") else change
            real = {name: value for name, value in change.items() if self._alters(name, value)}
            real = real | {"lr": change["lr"]} if "optimizer" in real and "lr" in change else real
            if real and real not in usable:
                usable.append(real)
        return usable

    def _alters(self, name: str, value: Any) -> bool:
        task = self._task
        if name == "events":
            return task.replace(events=value).events != task.events
        if value is None or name in ("unfreeze", "init", "loss") or name in task.changes:
            return value != getattr(task, name)
        if name == "bias":
            return off_centre(self._found, value)
        return value != getattr(self._like, name)
