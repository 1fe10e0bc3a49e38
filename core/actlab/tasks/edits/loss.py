"""Replaces a task's loss with the usual one for its outputs and targets."""

import torch
from torch import Tensor

from actlab.probe.targets import (
    BINARY_LOSSES,
    CLASS_LOSSES,
    DEFAULT_IGNORE_INDEX,
    TargetKind,
    classify,
)
from actlab.settings.task import TaskSettings
from actlab.tasks.edits.data import targets
from actlab.tasks.edits.edit import Lines, refuse
from actlab.tasks.survey import Survey

SHAPED_TARGET = "target.reshape(output.shape).to(output)"
LOSS_FUNCTION = """\
def loss_fn(output, target):  # in place of your loss
    return nn.functional.{call}"""


def loss(task: TaskSettings, survey: Survey) -> Lines:
    """Outputs for classes are taken to be logits."""
    all_targets = targets(survey)
    if survey.output is None or all_targets is None:
        raise refuse("loss", "it is worked out inside `step`, or not from one output and a target")
    call = _usual_loss(survey, survey.output, all_targets)
    function_name = call.partition("(")[0]
    if task.loss != "auto" and str(task.loss) not in function_name:
        raise refuse("loss", f"these targets call for {function_name}")
    return [LOSS_FUNCTION.format(call=call)]


def _usual_loss(survey: Survey, output: Tensor, all_targets: Tensor) -> str:
    """The call of a function in `torch.nn.functional`. `output` is that of the first batch."""
    first_target = survey.probes[0][1]
    # The kind is judged on all the batches' targets, against the shape that their outputs have.
    batch_count = len(all_targets) // len(first_target)
    all_targets = all_targets[: batch_count * len(first_target)]
    output = torch.atleast_1d(output)
    shape = (batch_count * len(output), *output.shape[1:])

    ignored = int(survey.loss.options.get("ignore_index", DEFAULT_IGNORE_INDEX))
    # The user's loss may reshape the output for `cross_entropy`, so that says nothing of its axes.
    hint = "" if survey.loss.name in CLASS_LOSSES else survey.loss.name
    layout = classify(shape, all_targets, hint, ignore_index=ignored)
    if layout is None:
        # If other values would fit, `_class_loss` says what is wrong with these.
        layout = classify(shape, torch.zeros_like(all_targets))
    if layout is None:
        shapes = f"{tuple(output.shape)} and {tuple(first_target.shape)}"
        raise refuse("loss", f"no usual loss takes outputs and targets of shapes {shapes}")

    if layout.kind is TargetKind.CLASS_INDICES:
        return _class_loss(output, layout.axis, all_targets, ignored)
    if layout.kind is TargetKind.ONE_HOT:
        return _one_hot_loss(layout.axis)
    if layout.kind is TargetKind.BINARY or survey.loss.name in BINARY_LOSSES:
        return f"binary_cross_entropy_with_logits(output, {SHAPED_TARGET})"
    return f"mse_loss(output, {SHAPED_TARGET})"


def _class_loss(output: Tensor, axis: int, all_targets: Tensor, ignored: int) -> str:
    """Cross-entropy for class indices, with the classes on this axis of the output."""
    # On CUDA, a class that has no output fails an assert that the process does not survive.
    classes = all_targets.double()
    classes = classes[classes != ignored]
    count = output.shape[axis]
    if ((classes < 0) | (classes >= count) | (classes % 1 != 0)).any():
        raise refuse("loss", f"the targets are not all classes from 0 to {count - 1}")
    option = "" if ignored == DEFAULT_IGNORE_INDEX else f", ignore_index={ignored}"
    if axis == output.ndim - 1:
        return f"cross_entropy(output.flatten(0, -2), target.flatten().long(){option})"
    return f"cross_entropy(output, target.long(){option})"


def _one_hot_loss(axis: int) -> str:
    """Cross-entropy for class probabilities, which lie on axis 1 or on the last."""
    if axis == 1:
        # A watched loop may have made the probabilities out of class indices.
        return f"cross_entropy(output, {SHAPED_TARGET} if target.ndim > 1 else target)"
    return f"cross_entropy(output.flatten(0, -2), {SHAPED_TARGET}.flatten(0, -2))"
