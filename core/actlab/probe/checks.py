"""Finds the mistakes in a training loop that can be seen directly, and the kind of its objective.

Each fault is a key of `diagnose.direct.SEEN`, which says how serious it is.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from actlab.capture import ModuleIndex
from actlab.capture.operations import COMPARISON_NAMES
from actlab.capture.pretrained import looks_trained
from actlab.capture.tensors import local_part, strided_view
from actlab.probe.losses import LossRecord
from actlab.probe.optimizers import parameters_of
from actlab.probe.passes import TrainingPass
from actlab.probe.replay import CallGraph
from actlab.probe.weight_faults import WeightFaults
from actlab.recording import Objective, Observation

MANY_PASSES = 4  # in one step, beyond those that it trains on; a GAN or SAM has one or two
FAULT_STREAK = 3  # a fault in so many of the latest checks counts, however sound the earlier ones
MAX_OTHER_OPTIMIZERS = 4  # that are remembered, since a loop may make a new one every epoch
WEIGHT_SAMPLE_ENTRIES = 256  # that are compared, to see whether any update has been made

# In reinforcement learning, the policy is called between updates to choose its actions.
ACTING_ROWS = 16  # the most examples in such a call: one for each environment
ROLLOUT_PASSES = 16  # so many such calls in one step leave no doubt
ACTING_STEPS = 2  # otherwise, this many checked steps must have had one


@dataclass
class StepNotes:
    """What has happened since the optimizer's last step."""

    backwards: int = 0  # calls of `backward`
    had_gradient: bool = False  # whether any of them left a gradient that is not zero
    cleared: bool = False  # whether any of them started from cleared gradients
    discarded: int = 0  # those whose gradients were cleared again without a step
    other_optimizer_stepped: bool = False  # after one of them
    passes_without_grad: int = 0  # forward passes under `no_grad`
    acting_passes: int = 0  # those of them with at most ACTING_ROWS examples
    misuses: set[str] = field(default_factory=set)  # of loss functions


class FaultTally:
    """Counts the faults of the checked steps, so that one odd step is not reported."""

    def __init__(self) -> None:
        self._checked_steps = 0
        self._counts: Counter[str] = Counter()
        self._streaks: dict[str, int] = {}  # in how many of the latest checks in a row
        self._first_steps: dict[str, int] = {}

    def add(self, step: int, faults: set[str]) -> None:
        """Record a checked step, even if it had no faults."""
        self._checked_steps += 1
        self._counts.update(faults)
        self._streaks = {fault: self._streaks.get(fault, 0) + 1 for fault in faults}
        for fault in faults:
            self._first_steps.setdefault(fault, step)

    def observations(self) -> list[Observation]:
        """Return the faults of most of the checked steps, and those of the latest few."""
        observations = []
        for fault, count in sorted(self._counts.items()):
            if count > self._checked_steps / 2 or self._streaks.get(fault, 0) >= FAULT_STREAK:
                observations.append(Observation(kind=fault, step=self._first_steps[fault]))
        return observations


class LoopChecks:
    """Is told what happens in the sampled steps, and names the faults that they show.

    For each backward pass, call `before_backward`, `after_backward` and `on_batch`. Then call
    `at_step` before the update, and `end_step` after it. Without an optimizer, the loop is taken to
    update the weights by hand. The model is read through `index` every time, so the index may be
    pointed at another copy of it between steps.
    """

    def __init__(self, index: ModuleIndex, optimizer: torch.optim.Optimizer | None) -> None:
        self.objective: Objective = "supervised"
        self.pretrained = False
        self._index = index
        self._optimizer = optimizer
        self._other_optimizers: list[torch.optim.Optimizer] = []
        self._this_step = StepNotes()
        self._step_faults = FaultTally()
        self._weight_faults = WeightFaults(index)
        self._added: list[Observation] = []
        self._acting_steps = 0  # checked steps in which a policy seemed to act
        self._first_weights: Tensor | None = None  # a sample, taken at the first backward pass

    @property
    def has_second_optimizer(self) -> bool:
        """Whether a second optimizer steps some of the model."""
        return not self._other_parameter_ids().isdisjoint(self._index.parameters)

    def add(self, observation: Observation) -> None:
        """Report a fault that was found elsewhere, such as the source of a NaN."""
        self._added.append(observation)

    def on_other_step(self, optimizer: torch.optim.Optimizer, takes_over: bool) -> None:
        """Note a step of another optimizer. One that `takes_over` is the model's from now on."""
        if takes_over:
            self._optimizer = optimizer
            return
        if self._this_step.backwards:
            self._this_step.other_optimizer_stepped = True
        if optimizer not in self._other_optimizers:
            earlier = self._other_optimizers[: MAX_OTHER_OPTIMIZERS - 1]
            self._other_optimizers = [*earlier, optimizer]

    def on_pass_without_grad(self, rows: int) -> None:
        """Note a forward pass without gradients, on this many examples."""
        self._this_step.passes_without_grad += 1
        if rows <= ACTING_ROWS:
            self._this_step.acting_passes += 1

    def before_backward(self) -> bool:
        """Return whether earlier gradients of this step have been discarded."""
        notes = self._this_step
        if self._first_weights is None:
            self.pretrained = looks_trained(self._index.model)
            self._first_weights = self._sample_weights()
        # A GAN's generator is backpropagated for its discriminator's step, and then for its own.
        if notes.other_optimizer_stepped:
            self.objective = "adversarial"
        if self._any_gradient():
            return False
        notes.cleared = True
        if notes.had_gradient:
            notes.discarded += 1
        return notes.had_gradient

    def after_backward(self) -> None:
        self._this_step.backwards += 1
        self._this_step.had_gradient |= self._any_gradient()

    def on_batch(
        self, passes: list[TrainingPass], loss: LossRecord | None, graph: CallGraph
    ) -> None:
        """Look at a fully traced batch that has been backpropagated. `graph` leads to its loss."""
        misuses = self._this_step.misuses
        for done in passes:
            misuses.update(done.misuses)
            self._weight_faults.add_pass(done)
        if loss is None:
            return
        if loss.misuse:
            misuses.add(loss.misuse)
        if loss.scale < 0 and loss.spec.name != "custom":
            misuses.add("maximised")
        if self.objective == "supervised":  # any other objective, once seen, stays
            self.objective = self._infer_objective(passes, loss, graph)

    def at_step(self, step: int, unscored: int, unused: int) -> None:
        """Check a step, right before its update.

        Of its passes that could have got a gradient and did not, `unused` had a loss. `unscored`
        had none, and were of at most ACTING_ROWS examples.
        """
        notes = self._this_step
        if notes.acting_passes + unscored >= ROLLOUT_PASSES:
            self._acting_steps += ACTING_STEPS
        elif notes.acting_passes:
            self._acting_steps += 1

        faults = set(notes.misuses)
        if gradient_fault := self._gradient_fault():
            faults.add(gradient_fault)
        if notes.discarded >= MANY_PASSES:
            faults.add("rarely_steps")
        if notes.backwards and unused >= MANY_PASSES * notes.backwards:
            faults.add("rarely_backward")
        self._step_faults.add(step, faults)

    def end_step(self) -> None:
        self._this_step = StepNotes()

    def observations(self, steps: int, moved: Collection[str]) -> tuple[Observation, ...]:
        """Return the faults after so many steps, in which the weights in `moved` changed."""
        observations = self._added + self._step_faults.observations()
        if steps:
            optimized = {*map(id, self._trained_parameters()), *self._other_parameter_ids()}
            observations += self._weight_faults.observations(optimized, moved)
        elif self._this_step.backwards > 1 and self._weights_are_unchanged():
            observations.append(Observation(kind="no_step", step=0))
        return tuple(observations)

    def _trained_parameters(self) -> list[Tensor]:
        if self._optimizer is None:
            return list(self._index.model.parameters())
        return parameters_of(self._optimizer)

    def _other_parameter_ids(self) -> set[int]:
        """Return the ids of the parameters that the other optimizers hold."""
        ids: set[int] = set()
        for optimizer in self._other_optimizers:
            ids.update(map(id, parameters_of(optimizer)))
        return ids

    def _sample_weights(self) -> Tensor:
        """Copy a few weights of the last parameter. It is looked up anew, as it may be replaced."""
        last_parameter = self._trained_parameters()[-1]
        return strided_view(local_part(last_parameter), WEIGHT_SAMPLE_ENTRIES).to("cpu", copy=True)

    def _weights_are_unchanged(self) -> bool:
        return self._first_weights is not None and self._first_weights.equal(self._sample_weights())

    def _any_gradient(self) -> bool:
        """Whether any gradient is not zero. The output's end is the likeliest, so it goes first."""
        for parameter in reversed(self._trained_parameters()):
            if parameter.grad is not None and local_part(parameter.grad).count_nonzero():
                return True
        return False

    def _gradient_fault(self) -> str:
        """Name what is wrong with the gradients that the update is about to use, or return ""."""
        notes = self._this_step
        # An update by hand is noticed only afterwards, when its gradients may rightly be gone.
        if self._optimizer is not None:
            if notes.had_gradient and not self._any_gradient():
                return "cleared_before_step"
            if all(parameter.grad is None for parameter in self._trained_parameters()):
                return "loss_cut" if notes.backwards else "no_backward"
        if notes.backwards and not notes.cleared:
            return "never_cleared"
        return ""

    def _infer_objective(
        self, passes: list[TrainingPass], loss: LossRecord, graph: CallGraph
    ) -> Objective:
        # The loss goes through another network, which another optimizer trains.
        rival_ids = self._other_parameter_ids() - self._index.parameters.keys()
        if any(id(parameter) in rival_ids for parameter in graph.parameters):
            return "adversarial"
        if self._is_reinforcement(passes, loss):
            return "reinforcement"
        # The loss compares the model's outputs with each other, and not with given targets. That
        # the model made the targets says so only for numbers: classes may be pseudo-labels.
        signs = COMPARISON_NAMES
        if loss.spec.name != "cross_entropy":
            signs = signs | {"model", "normalize"}
        return "contrastive" if loss.objective_hints & signs else "supervised"

    def _is_reinforcement(self, passes: list[TrainingPass], loss: LossRecord) -> bool:
        notes, last_pass, spec = self._this_step, passes[-1], loss.spec
        # As in REINFORCE, one loss trains on the many small passes of an episode.
        if len(passes) > MANY_PASSES and last_pass.examples <= ACTING_ROWS:
            return True
        # As in Q-learning, a regression loss is taken of the value of the chosen action.
        is_regression = spec.outputs > 0 and not (spec.classes or spec.binary)
        if is_regression and "gather" in loss.objective_hints:
            return True
        # Small passes beside a classifier's training are only its predictions.
        if spec.name == "cross_entropy":
            return False
        if self._acting_steps >= ACTING_STEPS or notes.acting_passes >= ROLLOUT_PASSES:
            return True
        # As in actor-critic methods, the critic's error is the only call of a loss function, and
        # the actor's head is trained by other means.
        has_other_head = any(not use.is_among(loss.ancestors) for use in last_pass.weights.values())
        is_critic = spec.outputs == 1 and len(last_pass.losses) == 1 and has_other_head
        return is_critic and notes.passes_without_grad >= MANY_PASSES
