"""Draws one member's weights: at the start, and again when its units are revived."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from actlab.engine.activations import activation_table
from actlab.engine.forward import bind_forward
from actlab.engine.kernels import run_calls
from actlab.engine.network import Network
from actlab.engine.spec import LayerViews, PopulationSpec
from actlab.settings.experiment import Experiment
from actlab.settings.initialisers import INITIALISERS

LSUV_EXAMPLES = 256  # in the batch on which LSUV measures each layer's deviation
# Joined to the seed, so that these draws are independent of each other and of those in `batches`.
INITIAL_WEIGHTS_KEY = 2
REVIVAL_KEY = 3


def initial_params(experiment: Experiment, spec: PopulationSpec, dtype: torch.dtype) -> Tensor:
    """Return one member's starting parameters, as (1, size) on the CPU."""
    params = torch.zeros(1, spec.size, dtype=dtype)
    layers = spec.views(params)
    random = np.random.default_rng([experiment.seed, INITIAL_WEIGHTS_KEY])
    for layer, views in enumerate(layers):
        weight, bias = _draw_layer(experiment, spec, layer, random)
        views["weight"][0] = weight
        views["bias"][0, 0] = bias
    for views in layers[:-1]:
        if spec.norm == "none":
            views["bias"].add_(experiment.bias)
        else:  # the norm would cancel a bias that came before it
            views["shift"].add_(experiment.bias)
            views["gain"].fill_(1)
    if INITIALISERS[experiment.init].unit_variance:
        _scale_to_unit_variance(experiment, spec, params)
    for views in layers:
        views["weight"].mul_(experiment.init_scale)
    return params


def _draw_layer(
    experiment: Experiment, spec: PopulationSpec, layer: int, random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return a new (units, fan-in) weight and (units,) bias, before `init_scale`."""
    initialiser = INITIALISERS[experiment.init]
    draw = initialiser.draw
    if layer == 0 and initialiser.first_layer:
        draw = initialiser.first_layer
    fan_in, units = spec.layer_sizes[layer]
    weight, bias = draw(random, fan_in, units)
    return torch.from_numpy(weight), torch.from_numpy(bias)


def _scale_to_unit_variance(experiment: Experiment, spec: PopulationSpec, params: Tensor) -> None:
    """Apply LSUV: divide each layer's weights in turn by the deviation of its weighted sums."""
    x = torch.from_numpy(experiment.split().x_train[:LSUV_EXAMPLES]).to(params.dtype)
    network = Network(spec, params, len(x))
    network.x[0] = x
    for layer, calls in enumerate(bind_forward(network, activation_table([experiment]))):
        weight = network.params[layer]["weight"]
        deviation = (network.input_of(layer) @ weight.mT).std()
        if deviation > 0:
            weight.div_(deviation)
        run_calls(calls)


def revive_units(
    experiment: Experiment,
    spec: PopulationSpec,
    params: Tensor,
    optimizer_state: Sequence[Tensor],
    is_chosen: np.ndarray,
    step: int,
) -> None:
    """Apply ReDo (Sokar et al. 2023) in place to one member's (1, size) buffers.

    `is_chosen` has a flag for each hidden unit, layer after layer. A chosen unit gets fresh
    incoming weights, and zeros for its bias, its outgoing weights and its optimizer state.

    The layers are revived first to last, so a weight between two revived units ends up fresh. If it
    were zero, a stack of wholly dead layers would stay dead.
    """
    random = np.random.default_rng([experiment.seed, REVIVAL_KEY, step])
    layers = spec.views(params)
    state_layers = [spec.views(values) for values in optimizer_state]
    layer_starts = np.cumsum(spec.widths)[:-1]
    for layer, flags in enumerate(np.split(is_chosen, layer_starts)):
        units = torch.from_numpy(np.flatnonzero(flags))
        for views in (layers, *state_layers):
            _zero_units(spec, views, layer, units)
        weight, _bias = _draw_layer(experiment, spec, layer, random)
        layers[layer]["weight"][0, units] = (weight[units] * experiment.init_scale).to(params)
        if spec.norm != "none":
            layers[layer]["gain"][0, 0, units] = 1


def _zero_units(spec: PopulationSpec, layers: list[LayerViews], layer: int, units: Tensor) -> None:
    """Zero every entry that belongs to these units of one layer, or that reads them."""
    for name, values in layers[layer].items():
        if name == "weight":
            values[0, units] = 0
        else:
            values[0, 0, units] = 0
    # After a skip connection, the next layer's weights also read the earlier layers' outputs.
    if not spec.has_skip(layer):
        layers[layer + 1]["weight"][0, :, units] = 0
