"""Binds the activations' kernels, in a population whose members may each have a different one."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from actlab.engine.kernels import BoundCall, Kernel, bind_elementwise
from actlab.engine.modules import activation_module, curve_of
from actlab.measure.curve import slope
from actlab.recording import Curve
from actlab.settings.activations import ACTIVATIONS
from actlab.settings.experiment import Experiment


class MemberActivation(NamedTuple):
    """The activation that one member has in one layer."""

    name: str  # a key of ACTIVATIONS, or a formula
    leak: float = 0.0

    @property
    def curve(self) -> Curve:
        return curve_of(self.name, self.leak)


LayerActivations = tuple[MemberActivation, ...]  # one for each member
ActivationTable = tuple[LayerActivations, ...]  # indexed as [hidden layer][member]


def activation_table(experiments: Sequence[Experiment]) -> ActivationTable:
    by_member = []
    for experiment in experiments:
        leak = experiment.leak
        by_member.append([MemberActivation(name, leak) for name in experiment.activations])
    return tuple(zip(*by_member, strict=True))


def bind_activation(activations: LayerActivations, *, pre: Tensor, out: Tensor) -> list[BoundCall]:
    """Return the calls that compute `out = activation(pre)`."""
    calls = []
    for members, (name, leak) in _neighbours_alike(activations):
        calls += bind_elementwise(_forward_kernel(name), pre[members], out[members], leak=leak)
    return calls


def bind_activation_gradient(
    activations: LayerActivations, *, grad_out: Tensor, pre: Tensor, out: Tensor, grad_pre: Tensor
) -> list[BoundCall]:
    """Return the calls that compute `grad_pre = grad_out * slope(pre)`."""
    calls = []
    for members, (name, leak) in _neighbours_alike(activations):
        tensors = [tensor[members] for tensor in (grad_out, pre, out, grad_pre)]
        calls += bind_elementwise(_backward_kernel(name), *tensors, leak=leak)
    return calls


def _neighbours_alike(activations: LayerActivations) -> list[tuple[slice, MemberActivation]]:
    """Return each run of neighbouring members with one activation. They can share a call."""
    runs = []
    start = 0
    for activation, members in groupby(activations):
        stop = start + len(list(members))
        runs.append((slice(start, stop), activation))
        start = stop
    return runs


def _forward_kernel(name: str) -> Kernel:
    kernel = ACTIVATIONS[name].forward if name in ACTIVATIONS else None
    return kernel or partial(_forward_by_module, activation_module(name))


def _backward_kernel(name: str) -> Kernel:
    kernel = ACTIVATIONS[name].backward if name in ACTIVATIONS else None
    return kernel or partial(_backward_by_autograd, activation_module(name))


# Formulas, and activations whose row in the table has no kernels, use these two slower ones. After
# the module, they take the same arguments as the table's kernels.


def _forward_by_module(module: nn.Module, aten: Any, pre: Tensor, out: Tensor, leak: float) -> None:
    out.copy_(module(pre))


def _backward_by_autograd(
    module: nn.Module,
    aten: Any,
    grad_out: Tensor,
    pre: Tensor,
    out: Tensor,
    grad_pre: Tensor,
    leak: float,
) -> None:
    _values, slopes = slope(module, pre)
    torch.mul(grad_out, slopes, out=grad_pre)
