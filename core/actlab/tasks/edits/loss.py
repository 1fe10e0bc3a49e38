"""Replaces a task's loss with the usual one for its outputs and targets."""

import torch
from torch import Tensor

from actlab.measure.baselines import is_binary
from actlab.settings.task import TaskSettings
from actlab.tasks.edits.data import targets
from actlab.tasks.edits.edit import Lines, refuse
from actlab.tasks.survey import Survey

IGNORE_INDEX = -100  # the class that `cross_entropy` skips by default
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
    target = survey.probes[0][1]
    if output.numel() == target.numel():
        return _elementwise_loss(survey.loss.name, output, all_targets)
    are_whole_numbers = not (all_targets % 1).any()
    if are_whole_numbers and output.shape[:-1].numel() == target.numel():  # classes come last
        ignored = int(survey.loss.options.get("ignore_index", IGNORE_INDEX))
        _check_classes(all_targets[all_targets != ignored], output.shape[-1])
        option = "" if ignored == IGNORE_INDEX else f", ignore_index={ignored}"
        return f"cross_entropy(output.flatten(0, -2), target.flatten().long(){option})"
    if target.dtype == torch.int64 and target.shape == (len(output), *output.shape[2:]):
        _check_classes(all_targets[all_targets != IGNORE_INDEX], output.shape[1])
        return "cross_entropy(output, target)"
    shapes = f"{tuple(output.shape)} and {tuple(target.shape)}"
    raise refuse("loss", f"no usual loss takes outputs and targets of shapes {shapes}")


def _elementwise_loss(written_loss: str, output: Tensor, all_targets: Tensor) -> str:
    """For targets that have one number for each output."""
    has_classes = output.ndim == 2 and output.shape[1] > 1
    if has_classes and ((all_targets.sum(-1) - 1).abs() < 1e-4).all() and all_targets.min() >= 0:
        # A watched loop may have made these probabilities out of class indices.
        return f"cross_entropy(output, {SHAPED_TARGET} if target.ndim > 1 else target)"
    if "binary" in written_loss or (is_binary(all_targets) and "mse" not in written_loss):
        return f"binary_cross_entropy_with_logits(output, {SHAPED_TARGET})"
    return f"mse_loss(output, {SHAPED_TARGET})"


def _check_classes(classes: Tensor, count: int) -> None:
    """On CUDA, a class that has no output fails an assert that the process does not survive."""
    if ((classes < 0) | (classes >= count)).any():
        raise refuse("loss", f"the targets are not all classes from 0 to {count - 1}")
