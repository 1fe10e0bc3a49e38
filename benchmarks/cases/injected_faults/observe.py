"""Plain-PyTorch observations that confirm how a sick network failed.

One fault can fail in several ways: a large step may kill units or blow them up. A family keeps a
case only if its own mechanism is seen, by a wide margin, on every seed.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from testbed import plain

# The pre-activation below which a rectifier is off, and the size beyond which a squashing
# function is on a tail: there its slope is under 5% of its steepest.
OFF = {
    nn.ReLU: 0.0,
    nn.ReLU6: 0.0,
    nn.LeakyReLU: 0.0,
    nn.GELU: -1.0,
    nn.SiLU: -1.5,
    nn.Mish: -1.5,
    nn.ELU: -3.0,
}
TAIL = {nn.Tanh: 2.2, nn.Softsign: 3.5, nn.Sigmoid: 4.4}


@dataclass(frozen=True)
class Inside:
    """A network's state on its training rows."""

    loss: float
    off: float  # share of units that are off on every row, in the worst layer
    on: float  # share of pre-activations that are positive, in the layer with fewest
    pinned: float  # share of pre-activations on a tail, in the worst layer
    fading: float  # size of the gradient at the first layer's pre-activations over the last's
    copies: bool  # in every layer, all units have the same pre-activations


@dataclass(frozen=True)
class Observed:
    """One seed's run, before and after training."""

    settings: plain.Settings
    seed: int
    trained: plain.Trained

    @cached_property
    def born(self) -> Inside:
        return self._inside(plain.untrained(self.settings, self.seed))

    @cached_property
    def final(self) -> Inside:
        return self._inside(self.trained.model)

    def _inside(self, model: nn.Sequential) -> Inside:
        x, y, _, _ = plain.rows(self.settings, self.seed)
        output, layers = _forward(model, x)
        loss = plain.loss(self.settings, output, y)
        pre = [z for _, z in layers]
        first, last = torch.autograd.grad(loss, [pre[0], pre[-1]], materialize_grads=True)
        off = [(z <= OFF[kind]).all(dim=0) for kind, z in layers if kind in OFF]
        pinned = [z.abs() > TAIL[kind] for kind, z in layers if kind in TAIL]
        return Inside(
            loss=loss.item(),
            off=max(map(_share, off), default=0.0),
            on=min(_share(z > 0) for z in pre),
            pinned=max(map(_share, pinned), default=0.0),
            fading=(first.double().norm() / last.double().norm()).item(),
            copies=all(torch.allclose(z, z[:, :1], rtol=1e-3, atol=1e-5) for z in pre),
        )


def diverged(run: Observed) -> bool:
    return run.trained.diverged


def huge_loss(run: Observed) -> bool:
    return not diverged(run) and run.born.loss > 1e4 and run.final.loss > 100


def killed(run: Observed) -> bool:
    """A layer has gone silent, and the loss has settled: a huge one could be called a blow-up."""
    return not diverged(run) and run.final.off >= 0.9 and run.final.loss < 10


def born_dead(run: Observed) -> bool:
    return killed(run) and run.born.off >= 0.9


def saturated(run: Observed) -> bool:
    return not diverged(run) and run.final.pinned >= 0.7


def faded(run: Observed) -> bool:
    return not diverged(run) and run.born.fading < 0.01


def damaged(run: Observed) -> bool:
    return diverged(run) or max(run.final.off, run.final.pinned) >= 0.5


def always_on(run: Observed) -> bool:
    return not diverged(run) and run.final.on > 0.999


def copied(run: Observed) -> bool:
    return not diverged(run) and run.final.copies


def sound(run: Observed) -> bool:
    return not damaged(run) and 0.1 < run.final.fading < 10


def finite(run: Observed) -> bool:
    return not diverged(run)


def _forward(model: nn.Sequential, x: Tensor) -> tuple[Tensor, list[tuple[type, Tensor]]]:
    """The output, and each hidden activation's class and input, with dropout off."""
    layers: list[tuple[type, Tensor]] = []
    readout = max(i for i, module in enumerate(model) if isinstance(module, nn.Linear))
    for module in model.modules():
        module.train(not isinstance(module, nn.Dropout))
    hooks = [
        module.register_forward_pre_hook(lambda m, inputs: layers.append((type(m), inputs[0])))
        for module in model[:readout].modules()
        if type(module) in plain.ACTIVATIONS.values()
    ]
    output = model(x)
    for hook in hooks:
        hook.remove()
    return output, layers


def _share(mask: Tensor) -> float:
    return mask.float().mean().item()
