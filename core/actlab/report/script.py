"""A run's network as a stand-alone PyTorch script."""

import inspect
from importlib.resources import files
from string import Template

from torch import nn

from actlab.engine import modules
from actlab.engine.optimizers import OPTIMIZERS
from actlab.recording import Setup
from actlab.settings.experiment import Experiment


def script(experiment: Experiment, setup: Setup, network: nn.Module) -> str:
    """Python source that builds the same network, loads its weights and can train it further."""
    used = {type(module) for module in network.modules()}
    helpers = [inspect.getsource(own) for own in (modules.Step, modules.Residual) if own in used]
    typed = [module for module in network.modules() if isinstance(module, modules.Typed)]
    lines = dict.fromkeys(map(_expression, typed))
    formulas = {source: f"Formula{n}" for n, source in enumerate(lines, start=1)}
    if any(module.tails for module in typed):
        helpers.append(inspect.getsource(modules.with_tails).replace(": Any", ""))
    helpers += [
        f"class {name}(nn.Module):\n    def forward(self, x):\n        return {source}\n"
        for source, name in formulas.items()
    ]

    def source(module: nn.Module) -> str:
        if isinstance(module, modules.Typed):
            return f"{formulas[_expression(module)]}()"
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
    optimizer = OPTIMIZERS[experiment.optimizer]
    return Template(
        files(__package__).joinpath("templates/network.py.txt").read_text("utf-8")
    ).substitute(
        helpers="".join(f"{helper}\n\n" for helper in helpers),
        layers="\n".join(f"        {source(block)}," for block in network.children()),
        loss=loss,
        optimizer=optimizer.code(lr="lr", weight_decay=repr(experiment.weight_decay)),
        lr=experiment.rate_at(experiment.steps),
        **experiment.model_dump(include={"clip", "warmup", "batch_size", "steps"}),
    )


def _expression(module: modules.Typed) -> str:
    source = module.formula.source
    return f"with_tails(lambda x: {source}, x, *{module.tails})" if module.tails else source
