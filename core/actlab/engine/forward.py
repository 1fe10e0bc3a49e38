"""The forward pass, as lists of calls on a `Network`'s buffers.

Each hidden layer is linear → norm → activation → dropout → skip connection. Nothing is computed
here: the functions return calls, which are then run at every step.
"""

from functools import partial

import torch
from torch import Tensor

from actlab.engine.activations import (
    ActivationTable,
    LayerActivations,
    MemberActivation,
    bind_activation,
)
from actlab.engine.kernels import BoundCall, bind
from actlab.engine.network import Network

NORM_EPSILON = 1e-5  # added to the variance, as in torch.nn's norms


def bind_forward(network: Network, activations: ActivationTable) -> list[list[BoundCall]]:
    """Return each layer's calls, with the output layer last.

    Run in order, they take `network.x` to `network.prediction`.
    """
    hidden_calls = [
        _bind_hidden_layer(network, layer, layer_activations)
        for layer, layer_activations in enumerate(activations)
    ]
    return [*hidden_calls, _bind_output_layer(network)]


def bind_norm_mean(network: Network, out: Tensor, values: Tensor) -> list[BoundCall]:
    """Return the calls that average over examples for batch norm, and over units for layer norm."""
    axis = 1 if network.spec.norm == "batch" else 2  # of (members, examples, units)
    return bind(torch.mean, out, values, dim=axis, keepdim=True)


def output_activations(network: Network) -> LayerActivations:
    """Return the output layer's activation, which is the same for every member."""
    members = len(network.x)
    return (MemberActivation(network.spec.output_activation),) * members


def _bind_hidden_layer(
    network: Network, layer: int, activations: LayerActivations
) -> list[BoundCall]:
    hidden = network.hidden[layer]
    params = network.params[layer]
    x = network.input_of(layer)

    calls = bind(torch.baddbmm, hidden.linear, params["bias"], x, params["weight"].mT)
    if network.spec.norm != "none":
        calls += _bind_standardisation(network, layer)
        calls.append(partial(torch.mul, hidden.linear, params["gain"], out=hidden.pre))
        calls.append(partial(hidden.pre.add_, params["shift"]))
    calls += bind_activation(activations, pre=hidden.pre, out=hidden.out)

    branch = hidden.out
    if hidden.dropout_mask is not None:
        calls.append(partial(torch.mul, hidden.out, hidden.dropout_mask, out=hidden.block_out))
        branch = hidden.block_out
    if network.spec.has_skip(layer):
        calls.append(partial(torch.add, branch, x, out=hidden.block_out))
    return calls


def _bind_standardisation(network: Network, layer: int) -> list[BoundCall]:
    """Return the calls that replace `linear` with (linear − mean) / √(variance + ε)."""
    hidden = network.hidden[layer]
    if network.statistics_from is not None:
        statistics = network.statistics_from.hidden[layer]
        return [
            partial(hidden.linear.sub_, statistics.mean),
            partial(hidden.linear.mul_, statistics.inverse_std),
        ]
    return [
        *bind_norm_mean(network, hidden.mean, hidden.linear),
        partial(hidden.linear.sub_, hidden.mean),
        partial(torch.mul, hidden.linear, hidden.linear, out=hidden.scratch),
        *bind_norm_mean(network, hidden.variance, hidden.scratch),
        partial(torch.add, hidden.variance, NORM_EPSILON, out=hidden.inverse_std),
        hidden.inverse_std.sqrt_,
        hidden.inverse_std.reciprocal_,
        partial(hidden.linear.mul_, hidden.inverse_std),
    ]


def _bind_output_layer(network: Network) -> list[BoundCall]:
    params = network.params[-1]
    x = network.hidden[-1].block_out
    # The logits are (members, outputs, examples), so this is the transpose of the usual product.
    calls = bind(torch.baddbmm, network.logits, params["bias"].mT, params["weight"], x.mT)
    if network.spec.output_activation == "softmax":
        calls += bind(torch.softmax, network.prediction, network.logits, dim=1)
    elif network.spec.output_activation != "linear":
        activations = output_activations(network)
        calls += bind_activation(activations, pre=network.logits, out=network.prediction)
    return calls
