"""A run's network in plain PyTorch: as a module, with its data, and as a stand-alone script."""

import inspect
import zlib
from functools import reduce
from importlib.resources import files
from string import Template

import numpy as np
import torch
from torch import Tensor, nn

from actlab.data import Split
from actlab.engine import modules
from actlab.engine.optimizers import OPTIMIZERS
from actlab.engine.shape import Shape, split_of
from actlab.errors import InputError
from actlab.experiment import Experiment
from actlab.recording import Setup


def checksum(split: Split) -> int:
    parts = split.x_train, split.y_train, split.x_val, split.y_val
    return reduce(lambda crc, part: zlib.crc32(np.ascontiguousarray(part).data, crc), parts, 0)


def data(experiment: Experiment, expected: int | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    split = split_of(experiment)
    if expected is not None and checksum(split) != expected:
        raise InputError(f"{experiment.dataset} has changed since this run was trained")
    parts = split.x_train, split.y_train, split.x_val, split.y_val
    x_train, y_train, x_val, y_val = map(torch.tensor, parts)
    return x_train, y_train, x_val, y_val


def model(
    experiment: Experiment, setup: Setup, weights: dict[str, np.ndarray] | None
) -> nn.Sequential:
    """Needs no data file: the weights give the number of inputs."""
    if not weights:
        raise InputError("this run has no saved weights")
    try:
        shape = Shape.given(experiment, weights["0.0.weight"].shape[1], len(setup.classes))
        with torch.device("meta"):  # draws no random numbers, and allocates nothing
            network = modules.plain_network(experiment, shape)
        state = {name: torch.tensor(values) for name, values in weights.items()}
        network.load_state_dict(state, assign=True)
    except (KeyError, IndexError, RuntimeError):
        raise InputError("this run's weights do not fit its experiment") from None
    return network.eval()


def script(experiment: Experiment, setup: Setup, network: nn.Module) -> str:
    """Python source that builds the same network, loads its weights and can train it further."""
    used = {type(module) for module in network.modules()}
    helpers = [inspect.getsource(own) for own in (modules.Step, modules.Residual) if own in used]
    typed = [m.formula.source for m in network.modules() if isinstance(m, modules.Typed)]
    formulas = {source: f"Formula{n}" for n, source in enumerate(dict.fromkeys(typed), start=1)}
    helpers += [
        f"class {name}(nn.Module):\n    def forward(self, x):\n        return {source}\n"
        for source, name in formulas.items()
    ]

    def source(module: nn.Module) -> str:
        if isinstance(module, modules.Typed):
            return f"{formulas[module.formula.source]}()"
        prefix = "nn." if hasattr(nn, type(module).__name__) else ""
        if isinstance(module, nn.Sequential):
            return f"{prefix}{type(module).__name__}({', '.join(map(source, module))})"
        if isinstance(module, nn.BatchNorm1d):
            return f"nn.BatchNorm1d({module.num_features})"
        if isinstance(module, nn.LayerNorm):
            return f"nn.LayerNorm({module.normalized_shape[0]})"
        return f"{prefix}{module!r}"

    loss = "F.mse_loss(output, y)"
    if setup.loss == "cross_entropy":
        loss = "F.cross_entropy(output, y)"
    elif setup.classes:
        shares = "output.softmax(1)" if experiment.output in ("auto", "softmax") else "output"
        loss = f"F.mse_loss({shares}, F.one_hot(y, {len(setup.classes)}).float())"
    return Template(files(__package__).joinpath("network.py.txt").read_text("utf-8")).substitute(
        helpers="".join(f"{helper}\n\n" for helper in helpers),
        layers="\n".join(f"        {source(block)}," for block in network.children()),
        loss=loss,
        optimizer=OPTIMIZERS[experiment.optimizer].pytorch,
        **experiment.model_dump(
            include={"lr", "weight_decay", "clip", "warmup", "batch_size", "steps"}
        ),
    )
