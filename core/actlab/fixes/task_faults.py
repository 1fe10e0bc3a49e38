"""What can be seen to be off in a task's weights, data and loss, before any training."""

import torch

from actlab.diagnose.evidence import LARGE
from actlab.tasks.edits import data as data_edits
from actlab.tasks.edits import weights as weight_edits
from actlab.tasks.survey import Survey

SMALL, BIG = 0.07, 2.0  # times the weights that He's initialisation draws
OFF_CENTRE = 0.3  # a hidden layer's mean bias
TAKE_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits")


def unscaled(found: Survey, *, loosely: bool = False) -> bool:
    """`loosely` is anything that standardising would change by much."""
    if data_edits.large_targets(found) is not None:
        return True
    if (x := data_edits.inputs(found)) is None or x.numel() < 2:
        return False
    size, spread = float(x.square().mean().sqrt()), float(x.std(0).mean())
    if loosely:
        return not (spread > 0.5 and size < 2)
    return not (max(size, 1) / LARGE < spread and size < LARGE / 2)


def squashed_twice(found: Survey) -> bool:
    """A log-softmax counts too, though taking it away then changes nothing."""
    return bool(found.squashes) and found.loss[0] in TAKE_LOGITS


@torch.no_grad()
def badly_drawn(found: Survey) -> bool:
    model = found.model
    for name in weight_edits.matrices(found) + weight_edits.recurrent(found):
        weight = model.get_parameter(name).float()
        fan_in = len(weight) if name in found.transposed else weight[0].numel()
        std = float(weight.std(correction=0))
        if not SMALL < std * (fan_in / 2) ** 0.5 < BIG:
            return True
        if weight.numel() > 64 and abs(float(weight.mean())) > std / 2:
            return True
    tables = (own.weight for own in model.modules() if isinstance(own, weight_edits.TABLES))
    gains = (p for name, p in model.named_parameters() if p.ndim == 1 and name.endswith("weight"))
    return any(own.std() > 3 for own in tables) or any(not 0.2 < own.mean() < 4 for own in gains)


@torch.no_grad()
def off_centre(found: Survey, bias: float = 0.0) -> bool:
    """Whether a hidden layer's biases lie far from this one."""
    biases = map(found.model.get_parameter, weight_edits.hidden_biases(found))
    return any((own.mean() - bias).abs() > OFF_CENTRE for own in biases if own.numel() > 3)
