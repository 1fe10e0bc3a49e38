"""An experiment's network as plain torch.nn modules."""

from functools import lru_cache

from torch import Tensor, nn

from actlab import formula
from actlab.activations import ACTIVATIONS
from actlab.engine.shape import Shape
from actlab.errors import InputError
from actlab.experiment import Experiment
from actlab.measure.curve import derive
from actlab.recording import Curve

NORMS: dict[str, type[nn.Module]] = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


class Step(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x >= 0).to(x.dtype) + 0 * x.nan_to_num()  # keeps the graph, with slope zero


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Typed(nn.Module):
    """An activation that the user typed as a formula."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.formula = formula.parse(text)

    def forward(self, x: Tensor) -> Tensor:
        return self.formula(x)

    def extra_repr(self) -> str:
        return repr(self.formula.text)


def activation_module(activation: str, leak: float = 0.01) -> nn.Module:
    if activation not in ACTIVATIONS:
        return Typed(activation)
    name = ACTIVATIONS[activation].module
    if name == "LeakyReLU":
        return nn.LeakyReLU(leak)
    return (globals().get(name) or getattr(nn, name))()


@lru_cache(maxsize=256)
def curve_of(activation: str, leak: float = 0.01) -> Curve:
    try:
        return derive(activation_module(activation, leak))
    except InputError as error:
        raise InputError(f"activation: cannot use {activation!r}, as {error}") from None


def plain_network(experiment: Experiment, shape: Shape) -> nn.Sequential:
    """One block per hidden layer, then the output layer. Classes come out as logits."""
    modules: list[nn.Module] = []
    for layer, activation in enumerate(experiment.activations):
        block: list[nn.Module] = [nn.Linear(*shape.fans[layer])]
        if shape.norm != "none":
            block.append(NORMS[shape.norm](shape.widths[layer]))
        block.append(activation_module(activation, experiment.leak))
        if shape.dropout:
            block.append(nn.Dropout(experiment.dropout))
        modules.append(Residual(*block) if shape.skips(layer) else nn.Sequential(*block))
    modules.append(nn.Linear(*shape.fans[-1]))
    if shape.output == "softmax" and not shape.classes:
        modules.append(nn.Softmax(dim=1))
    elif shape.output not in ("softmax", "linear"):
        modules.append(activation_module(shape.output))
    return nn.Sequential(*modules)
