"""Pictures of what a network and its units compute over the whole of a 1-D or 2-D input."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from actlab.data import Split
from actlab.engine.network import Network
from actlab.engine.spec import GRID_SIDE, PopulationSpec
from actlab.recording import Plot

MAX_INPUTS = 2  # data with more inputs has no picture
LINE_POINTS = 128  # in the picture of a 1-D input
PLOTTED_EXAMPLES = 300  # training examples that are drawn under the fit
MARGIN = 0.05  # round the examples, as a share of their range
RESPONSE_PEAK = 127  # a unit's largest output is scaled to this, to fit into an int8

_grids: WeakKeyDictionary[Split, np.ndarray] = WeakKeyDictionary()


def plot_of(split: Split) -> Plot | None:
    """Return the part of the picture that never changes: its bounds, and some examples."""
    if split.inputs > MAX_INPUTS:
        return None
    low, high = _bounds(split)
    return Plot(
        x=split.x_train[:PLOTTED_EXAMPLES].tolist(),
        y=split.y_train[:PLOTTED_EXAMPLES].ravel().tolist(),
        low=low.tolist(),
        high=high.tolist(),
    )


def grid_of(split: Split) -> np.ndarray:
    """Return the inputs at which the network is drawn, as (points, inputs).

    In 2-D they are the centres of the pixels, row by row from the top left.
    """
    if split not in _grids:
        _grids[split] = _make_grid(*_bounds(split))
    return _grids[split]


def _bounds(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest and the highest value that the picture shows of each input."""
    low = split.x_train.min(axis=0)
    high = split.x_train.max(axis=0)
    margin = np.where(high > low, MARGIN * (high - low), 1)
    return low - margin, high + margin


def _make_grid(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    if len(low) == 1:
        return np.linspace(low, high, LINE_POINTS, dtype=np.float32)
    fractions = (np.arange(GRID_SIDE)[:, None] + 0.5) / GRID_SIDE
    across, up = (low + fractions * (high - low)).T
    points = np.stack(np.meshgrid(across, up[::-1]), axis=-1)  # (side, side, 2)
    return points.reshape(-1, 2).astype(np.float32)


def unit_responses(network: Network) -> Tensor:
    """Return each hidden unit's output after a pass over a 2-D grid, scaled to ±RESPONSE_PEAK.

    Only every second point is kept, so the result is (members, units, side / 2, side / 2).
    """
    layers = []
    for hidden in network.hidden:
        square = hidden.out.unflatten(1, (GRID_SIDE, GRID_SIDE))  # (members, side, side, units)
        layers.append(square[:, ::2, ::2])
    outputs = torch.cat(layers, dim=3)
    peaks = outputs.abs().amax((1, 2), keepdim=True)
    scaled = outputs.div_(peaks).mul_(RESPONSE_PEAK).nan_to_num_()  # a dead unit gives 0 / 0
    return scaled.to(torch.int8).permute(0, 3, 1, 2).contiguous()


@np.errstate(all="ignore")
def make_pictures(
    spec: PopulationSpec, prediction: np.ndarray, responses: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Turn a (members, outputs, points) prediction on the grid into pictures, members first.

    `fit` is the predicted number or class, `lead` is the top class's lead over the next, and
    `responses` is passed on from `unit_responses`.
    """
    if spec.is_classifier:
        flat_pictures = _top_class_and_lead(spec, prediction)
    else:
        flat_pictures = {"fit": prediction[:, 0]}
    shape = (GRID_SIDE, GRID_SIDE) if spec.inputs == 2 else (LINE_POINTS,)
    pictures = {
        name: values.reshape(-1, *shape).astype(np.float32)
        for name, values in flat_pictures.items()
    }
    if responses is not None:
        pictures["responses"] = responses.astype(np.int8)
    return pictures


def _top_class_and_lead(spec: PopulationSpec, prediction: np.ndarray) -> dict[str, np.ndarray]:
    scores = prediction
    if spec.loss == "cross_entropy":  # the prediction is logits, so take their softmax
        scores = np.exp(prediction - prediction.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
    top_class = scores.argmax(1)  # (members, points)
    is_top = np.arange(spec.outputs)[:, None] == top_class[:, None]  # (members, outputs, points)
    runner_up_score = np.where(is_top, -np.inf, scores).max(1)
    return {"fit": top_class, "lead": scores.max(1) - runner_up_score}
