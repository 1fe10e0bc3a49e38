"""The gates in PyTorch's fused recurrent layers and cells, worked out again from the outputs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

GATES = {
    "lstm": {"input": "sigmoid", "forget": "sigmoid", "cell": "tanh", "output": "sigmoid"},
    "gru": {"reset": "sigmoid", "update": "sigmoid", "new": "tanh"},
    "rnn_tanh": {"": "tanh"},
    "rnn_relu": {"": "relu"},
}
NAMES = frozenset({*GATES, *(f"{kind}_cell" for kind in GATES)})


class Gate(NamedTuple):
    """One gate's pre-activations, with its units along the last axis."""

    label: str  # such as "l0_reverse.forget"
    activation: str
    weight: Tensor
    first_row: int
    pre: Tensor


def gates(name: str, func: Callable, args: tuple, result: Any) -> Iterator[Gate]:
    """Of a call of one of NAMES. Dropout between its layers is off."""
    kind = name.removesuffix("_cell")
    if kind != name:
        x, state, *weights = args
        yield from _gates(kind, "", x, state[0] if kind == "lstm" else state, weights)
        return
    packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
    x, (state, weights, biased, layers, _, _, both_ways) = args[0], args[1 + packed : 8 + packed]
    batch_first = not packed and args[8]
    x = x.transpose(0, 1) if batch_first else x
    sizes = args[1].numpy() if packed else np.full(len(x), x.shape[1])
    ways, each = 1 + both_ways, len(weights) // layers
    for layer in range(layers):
        own, span = weights[layer * each :][:each], slice(layer * ways, (layer + 1) * ways)
        start = tuple(part[span] for part in state) if kind == "lstm" else state[span]
        if layers == 1:
            out = result[0].transpose(0, 1) if batch_first else result[0]
        else:
            given = (x, *args[1:2] * packed, start, own, biased, 1, 0.0, False, both_ways)
            # cuDNN warns of weights that lie apart.
            with warnings.catch_warnings(action="ignore") if x.is_cuda else nullcontext():
                out = func(*given, *[False] * (not packed))[0]
        for way, states in enumerate(out.flatten(0, -2).chunk(ways, dim=-1)):
            first = (start[0] if kind == "lstm" else start)[way].to(states.dtype)
            before = torch.cat([states, first])[_previous(sizes, way).to(states.device)]
            used = own[way * each // ways :][: 4 if biased else 2]
            label = f"l{layer}" + "_reverse" * way if layers * ways > 1 else ""
            for gate in _gates(kind, label, x, before.view(*x.shape[:-1], -1), used):
                yield gate if packed else gate._replace(pre=gate.pre.transpose(0, 1))
        x = out


def _previous(sizes: np.ndarray, backwards: int) -> Tensor:
    """For each row of a packed sequence, the row of the state before it. The first states follow
    the last row. `sizes` says how many sequences are still going at each time."""
    starts = np.cumsum(sizes) - sizes
    time = np.repeat(np.arange(len(sizes)), sizes)
    sequence, other = np.arange(len(time)) - starts[time], time + (1 if backwards else -1)
    exists = sequence < np.append(sizes, 0)[other]  # past either end, that is the 0
    return torch.from_numpy(sequence + np.where(exists, np.append(starts, 0)[other], len(time)))


def _gates(kind: str, label: str, x: Tensor, state: Tensor, weights: list) -> Iterator[Gate]:
    w_in, w_state, b_in, b_state = (
        None if w is None else w.float() for w in [*weights, None, None][:4]
    )
    assert w_in is not None and w_state is not None
    count = len(GATES[kind])
    fresh = functional.linear(x.float(), w_in, b_in).chunk(count, dim=-1)
    held = functional.linear(state.float(), w_state, b_state).chunk(count, dim=-1)
    for index, (gate, activation) in enumerate(GATES[kind].items()):
        reset = (fresh[0] + held[0]).sigmoid() if gate == "new" else 1
        pre = fresh[index] + reset * held[index]
        yield Gate(
            ".".join(filter(None, [label, gate])),
            activation,
            weights[0],
            index * pre.shape[-1],
            pre,
        )
