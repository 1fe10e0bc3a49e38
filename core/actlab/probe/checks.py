"""What can be seen directly to be wrong with a loop, and what kind of training it is."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from actlab.capture import ModuleIndex
from actlab.capture.pretrained import looks_trained
from actlab.capture.provenance import COMPARISONS
from actlab.capture.tensors import local, subsample
from actlab.probe.losses import LossRecord
from actlab.probe.optimizers import parameters_of
from actlab.probe.passes import TrainingPass
from actlab.probe.replay import CallGraph
from actlab.recording import Objective, Observation

MANY = 4  # passes in one step that come to nothing; a GAN or SAM has one or two
STREAK = 3  # a fault in so many of the latest checks counts, however sound the earlier ones
ACTING_ROWS = 16  # a policy that acts is given one row for each environment


@dataclass
class StepNotes:
    """What has happened since the optimizer's last step."""

    backwards: int = 0
    cleared: bool = False  # whether the last step's gradients have gone
    had_gradient: bool = False
    discarded: int = 0  # backward passes whose gradients were cleared without a step
    other_step: bool = False  # whether another optimizer has stepped after a backward pass
    acting: int = 0  # passes of a few rows that no loss function scored
    unscored: int = 0  # passes without gradients, of any size
    misuses: set[str] = field(default_factory=set)


class LoopChecks:
    """Told of the sampled steps, it names the faults that most of them showed."""

    def __init__(self, index: ModuleIndex, optimizer: torch.optim.Optimizer | None) -> None:
        self.objective: Objective = "supervised"
        self.pretrained = False
        self._index, self._optimizer = index, optimizer
        self._others: list[torch.optim.Optimizer] = []
        self._now = StepNotes()
        self._checked = self._acting_steps = 0
        self._counts: Counter[str] = Counter()
        self._streaks: dict[str, int] = {}  # in how many of the latest checks in a row
        self._first: dict[str, int] = {}  # the step at which each fault was first seen
        self._used: dict[str, str] = {}  # weights, with the fault if they never get a gradient
        self._learning: set[str] = set()  # the weights that have had a gradient
        self._unregistered: dict[int, Tensor] = {}
        self._sample: Tensor | None = None  # a copy of some weights from the start
        self._direct: list[Observation] = []

    @property
    def shared(self) -> bool:
        """Whether a second optimizer steps some of the model."""
        held = (id(own) for other in self._others for own in parameters_of(other))
        return not self._index.parameters.keys().isdisjoint(held)

    def add(self, observation: Observation) -> None:
        self._direct.append(observation)

    def on_other_step(self, optimizer: torch.optim.Optimizer, takes_over: bool) -> None:
        if takes_over:
            self._optimizer = optimizer
            return
        self._now.other_step |= self._now.backwards > 0
        if optimizer not in self._others:
            self._others[MANY - 1 :] = [optimizer]  # a loop may make a new one every epoch

    def on_unscored(self, rows: int) -> None:
        self._now.acting += rows <= ACTING_ROWS
        self._now.unscored += 1

    def before_backward(self) -> bool:
        """Returns whether earlier gradients of this step have been discarded."""
        now = self._now
        if self._sample is None:
            self.pretrained = looks_trained(self._index.model)
            self._sample = self._weight_sample()
        if now.other_step:
            self.objective = "adversarial"
        cleared = not self._any_gradient()
        discarded = cleared and now.had_gradient
        now.cleared, now.discarded = now.cleared or cleared, now.discarded + discarded
        return discarded

    def after_backward(self) -> None:
        self._now.backwards += 1
        self._now.had_gradient |= self._any_gradient()

    def on_batch(
        self, passes: list[TrainingPass], loss: LossRecord | None, graph: CallGraph
    ) -> None:
        """A fully traced batch that has been backpropagated."""
        for done in passes:
            self._now.misuses |= done.misuses
            self._unregistered |= done.unregistered
            self._note_weights(done)
        if loss:
            self._now.misuses |= {loss.misuse} - {""}
            if loss.scale < 0 and loss.spec.name != "custom":
                self._now.misuses.add("maximised")
            if self.objective == "supervised":
                self.objective = self._objective(passes, loss, graph)

    def at_step(self, step: int, unscored: int, unused: int) -> None:
        """Right before the update. Of the passes that got no gradient, `unused` had a loss."""
        now, found = self._now, set(self._now.misuses)
        self._acting_steps += 2 if now.acting + unscored >= 4 * MANY else now.acting > 0
        if self._optimizer is None:  # an update by hand is noticed only after it is over
            found |= {"never_cleared"} if now.backwards and not now.cleared else set()
        elif now.had_gradient and not self._any_gradient():
            found.add("cleared_before_step")
        elif all(parameter.grad is None for parameter in self._own()):
            found.add("loss_cut" if now.backwards else "no_backward")
        elif now.backwards and not now.cleared:
            found.add("never_cleared")
        if now.discarded >= MANY:
            found.add("rarely_steps")
        if unused >= MANY * now.backwards > 0:
            found.add("rarely_backward")
        self._checked += 1
        self._counts.update(found)
        self._streaks = {what: self._streaks.get(what, 0) + 1 for what in found}
        self._first = dict.fromkeys(found, step) | self._first

    def end_step(self) -> None:
        self._now = StepNotes()

    def observations(self, steps: int, moved: Collection[str]) -> tuple[Observation, ...]:
        """After so many steps, in which the weights named in `moved` were seen to change."""
        found = list(self._direct)
        usual = {what for what, count in self._counts.items() if 2 * count > self._checked}
        usual |= {what for what, count in self._streaks.items() if count >= STREAK}
        found += [Observation(what=what, step=self._first[what]) for what in sorted(usual)]
        waiting = not steps and self._now.backwards > 1
        if waiting and self._sample is not None and self._sample.equal(self._weight_sample()):
            found.append(Observation(what="no_step", step=0))
        if not steps:
            return tuple(found)
        others = (own for optimizer in self._others for own in parameters_of(optimizer))
        stepped = {*map(id, self._own()), *map(id, others)}
        weights = self._index.weights
        faults = {name: what for name, what in self._used.items() if name not in self._learning}
        faults |= {
            name: "not_in_optimizer"
            for name in self._used
            if name in self._learning and name not in moved and id(weights.get(name)) not in stepped
        }
        for what in dict.fromkeys(faults.values()):
            names = (self._index.layer_of(name) for name in faults if faults[name] == what)
            found.append(Observation(what=what, step=0, names=tuple(dict.fromkeys(names))))
        lost = [own for key, own in self._unregistered.items() if key not in stepped]
        if any(own.grad is not None for own in lost) and not self._index.needs_other_ranks():
            found.append(Observation(what="unregistered", step=0))
        return tuple(found)

    def _own(self) -> list[Tensor]:
        if self._optimizer is None:
            return list(self._index.model.parameters())
        return parameters_of(self._optimizer)

    def _weight_sample(self) -> Tensor:
        return subsample(local(self._own()[-1]), 256).to("cpu", copy=True)

    def _any_gradient(self) -> bool:
        gradients = (parameter.grad for parameter in reversed(self._own()))
        return any(g is not None and bool(local(g).count_nonzero()) for g in gradients)

    def _note_weights(self, done: TrainingPass) -> None:
        last = done.weights.get(done.output_weight, (0, False))[0]
        reaching = done.provenance.ancestors_of(last)
        for name, (order, could_learn) in done.weights.items():
            if name in self._learning or (weight := self._index.weights.get(name)) is None:
                continue
            stepped_on = done.provenance.stepped and reaching >> order & 1 and order < last
            gradient = weight.grad
            if gradient is not None and (not stepped_on or local(gradient).count_nonzero()):
                self._learning.add(name)
            if not (weight.requires_grad and could_learn):
                self._used[name] = "frozen"
            elif stepped_on:
                self._used[name] = "stepped_on"
            else:
                self._used[name] = "cut_off" if reaching >> order & 1 else "unused"

    def _objective(
        self, passes: list[TrainingPass], loss: LossRecord, graph: CallGraph
    ) -> Objective:
        others = {id(own) for other in self._others for own in parameters_of(other)}
        if not (others - self._index.parameters.keys()).isdisjoint(map(id, graph.parameters)):
            return "adversarial"
        classes = loss.spec.name == "cross_entropy"
        episode = len(passes) > MANY and passes[-1].examples <= ACTING_ROWS
        acting = self._acting_steps > 1 or self._now.acting >= 4 * MANY
        values = not loss.spec.classes and loss.spec.outputs and "gather" in loss.made_by
        # A critic's error is the only loss function, beside a head that is trained by other means.
        heads = any(not loss.ancestors >> order & 1 for order, _ in passes[-1].weights.values())
        critic = loss.spec.outputs == 1 and len(passes[-1].losses) == 1 and heads
        acting |= critic and self._now.unscored >= MANY
        if episode or values or (acting and not classes):
            return "reinforcement"
        alike = loss.made_by & (COMPARISONS if classes else COMPARISONS | {"model", "normalize"})
        return "contrastive" if alike else "supervised"
