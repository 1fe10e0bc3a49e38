"""What the network and its units compute over the whole of a 1-D or 2-D input."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from actlab.data import Split
from actlab.engine.network import Network
from actlab.engine.spec import PopulationSpec
from actlab.recording import Plot

SIDE = 32  # of the 2-D grid; units' responses take every second point
LINE = 128  # points along one input
POINTS = 300  # training rows drawn under the fit

_grids: WeakKeyDictionary[Split, np.ndarray] = WeakKeyDictionary()


def _corners(split: Split) -> tuple[np.ndarray, np.ndarray]:
    low, high = split.x_train.min(axis=0), split.x_train.max(axis=0)
    margin = np.where(high > low, 0.05 * (high - low), 1)
    return low - margin, high + margin


def plot(split: Split) -> Plot | None:
    if split.inputs > 2:
        return None
    low, high = _corners(split)
    x, y = split.x_train[:POINTS], split.y_train[:POINTS].ravel()
    return Plot(x=x.tolist(), y=y.tolist(), low=low.tolist(), high=high.tolist())


def grid(split: Split) -> np.ndarray:
    """The points to draw: in 2-D, row by row from the top left, at the centres of the pixels."""
    if split not in _grids:
        _grids[split] = _grid(*_corners(split))
    return _grids[split]


def _grid(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    if len(low) == 1:
        return np.linspace(low, high, LINE, dtype=np.float32)
    across, up = (low + (np.arange(SIDE)[:, None] + 0.5) / SIDE * (high - low)).T
    return np.stack(np.meshgrid(across, up[::-1]), axis=-1).reshape(-1, 2).astype(np.float32)


def reduce(network: Network, *, responses: bool) -> list[Tensor]:
    """What `draw` needs of a pass over `grid`: the prediction, and each unit's scaled output."""
    kept = [network.prediction.clone()]
    if responses and network.spec.inputs == 2:
        squares = [hidden.out.unflatten(1, (SIDE, SIDE))[:, ::2, ::2] for hidden in network.hidden]
        outputs = torch.cat(squares, dim=3)
        scaled = outputs.div_(outputs.abs().amax((1, 2), keepdim=True)).mul_(127).nan_to_num_()
        kept.append(scaled.to(torch.int8).permute(0, 3, 1, 2).contiguous())
    return kept


@np.errstate(all="ignore")
def draw(
    spec: PopulationSpec, prediction: np.ndarray, responses: np.ndarray | None = None
) -> list[dict[str, np.ndarray]]:
    """For each member: `fit` is the number or class predicted, `lead` the top class's lead over
    the next, and `responses` each unit's output, scaled to ±127."""
    found = {"fit": prediction[:, 0]}
    if spec.classes:
        shares = prediction
        if spec.loss == "cross_entropy":
            shares = np.exp(shares - shares.max(1, keepdims=True))
            shares /= shares.sum(1, keepdims=True)
        winner = shares.argmax(1)
        others = np.where(np.arange(spec.outputs)[:, None] == winner[:, None], -np.inf, shares)
        found = {"fit": winner, "lead": shares.max(1) - others.max(1)}
    dims = (SIDE, SIDE) if spec.inputs == 2 else (LINE,)
    found = {name: own.reshape(-1, *dims).astype(np.float32) for name, own in found.items()}
    if responses is not None:
        found["responses"] = responses.astype(np.int8)
    return [{name: own[member] for name, own in found.items()} for member in range(len(prediction))]
