"""Writes a run's network as a stand-alone PyTorch script, which does not import actlab."""

import inspect
from importlib.resources import files
from string import Template

from torch import nn

from actlab.engine import modules
from actlab.engine.optimizers import OPTIMIZERS
from actlab.recording import Setup
from actlab.settings.experiment import Experiment


def network_script(experiment: Experiment, setup: Setup, network: nn.Module) -> str:
    """Returns source that builds the same network, loads its weights and can train it further."""
    formula_classes = _name_formulas(network)
    definitions = _definitions(network, formula_classes)
    blocks = [_constructor(block, formula_classes) for block in network.children()]
    optimizer = OPTIMIZERS[experiment.optimizer]
    template = files(__package__).joinpath("templates/network.py.txt").read_text("utf-8")
    return Template(template).substitute(
        helpers="".join(f"{definition}\n\n" for definition in definitions),
        layers="\n".join(f"        {block}," for block in blocks),
        loss=_loss_expression(experiment, setup),
        optimizer=optimizer.code(lr="lr", weight_decay=repr(experiment.weight_decay)),
        lr=experiment.rate_at(experiment.steps),
        clip=experiment.clip,
        warmup=experiment.warmup,
        batch_size=experiment.batch_size,
        steps=experiment.steps,
    )


def _formula_modules(network: nn.Module) -> list[modules.Typed]:
    """Returns the activations that the user typed as formulas."""
    return [module for module in network.modules() if isinstance(module, modules.Typed)]


def _formula_expression(module: modules.Typed) -> str:
    source = module.formula.source
    if module.tails:
        return f"with_tails(lambda x: {source}, x, *{module.tails})"
    return source


def _name_formulas(network: nn.Module) -> dict[str, str]:
    """Returns a class name for each distinct formula, by the formula's Python expression."""
    expressions = dict.fromkeys(map(_formula_expression, _formula_modules(network)))
    return {expression: f"Formula{index + 1}" for index, expression in enumerate(expressions)}


def _definitions(network: nn.Module, formula_classes: dict[str, str]) -> list[str]:
    """Returns the source of each class and function that the network needs and torch lacks."""
    module_types = {type(module) for module in network.modules()}
    definitions = [
        inspect.getsource(module_type)
        for module_type in (modules.Step, modules.Residual)
        if module_type in module_types
    ]
    if any(module.tails for module in _formula_modules(network)):
        # The script does not import `Any`.
        definitions.append(inspect.getsource(modules.with_tails).replace(": Any", ""))
    for expression, name in formula_classes.items():
        definitions.append(
            f"class {name}(nn.Module):\n    def forward(self, x):\n        return {expression}\n"
        )
    return definitions


def _constructor(module: nn.Module, formula_classes: dict[str, str]) -> str:
    """Returns the expression that builds a module, such as `nn.ReLU()`."""
    if isinstance(module, modules.Typed):
        return f"{formula_classes[_formula_expression(module)]}()"
    if isinstance(module, nn.BatchNorm1d):
        return f"nn.BatchNorm1d({module.num_features})"
    if isinstance(module, nn.LayerNorm):
        return f"nn.LayerNorm({module.normalized_shape[0]})"
    class_name = type(module).__name__
    prefix = "nn." if hasattr(nn, class_name) else ""
    if isinstance(module, nn.Sequential):
        children = ", ".join(_constructor(child, formula_classes) for child in module)
        return f"{prefix}{class_name}({children})"
    return f"{prefix}{module!r}"


def _loss_expression(experiment: Experiment, setup: Setup) -> str:
    if setup.loss == "cross_entropy":
        return "F.cross_entropy(output, y)"
    if not setup.classes:
        return "F.mse_loss(output, y)"
    # The exported network leaves out a final softmax, and returns logits.
    predictions = "output.softmax(1)" if experiment.output in ("auto", "softmax") else "output"
    return f"F.mse_loss({predictions}, F.one_hot(y, {len(setup.classes)}).float())"
