"""A change of settings in plain words, and as lines of PyTorch."""

from collections.abc import Callable
from typing import Any

from actlab.engine.modules import activation_module
from actlab.engine.optimizers import OPTIMIZERS
from actlab.settings.experiment import SETTINGS, Experiment
from actlab.settings.initialisers import INITIALISERS
from actlab.settings.labels import AS_WRITTEN
from actlab.tasks.task import Task

WHERE = "# After the model and its optimizer are made, and before training:"


def label(changes: dict[str, Any]) -> str:
    parts = [_phrase(name, value) for name, value in changes.items()]
    text = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "no change"
    return text[0].upper() + text[1:]


def _phrase(name: str, value: Any) -> str:
    own = (SETTINGS | Task.offered)[name]
    if value is None:
        return f"{own.title.lower()} {AS_WRITTEN}"
    return (not value and own.without) or own.phrase(value)


def code(changed: Experiment | Task, changes: dict[str, Any]) -> str:
    """`changed` has the changes made. An MLP's settings may share their lines. A task's lines
    start from its code as written, so they hold any earlier changes too."""
    if isinstance(changed, Task):
        lines = [changed.edit().code] + [f"# Train for {changed.steps:,} steps"] * (
            "steps" in changes
        )
        text = "\n".join(filter(None, lines))
        return (f"{WHERE}\n{text}" if text else "# Your code as written") * bool(changes)
    return "\n".join(dict.fromkeys(CODE[name](changed) for name in changes))


def _optimizer(e: Experiment) -> str:
    chosen = OPTIMIZERS[e.optimizer]
    return chosen.code(**chosen.options(e.lr, e.weight_decay))


def _activation(e: Experiment) -> str:
    # Of a list of activations, only the leak can have changed.
    name = "leaky_relu" if isinstance(e.activation, tuple) else e.activation
    module = activation_module(name, e.leak)
    arguments = f"{e.leak:g}" if name == "leaky_relu" else ""
    return f"activation = nn.{type(module).__name__}({arguments})  # in the hidden layers"


def _weights(e: Experiment) -> str:
    scaled = f"\n    w.data.mul_({e.init_scale:g})" * (e.init_scale != 1)
    return (
        "for w in (m.weight for m in model.modules() if isinstance(m, nn.Linear)):\n"
        f"    {INITIALISERS[e.init].pytorch}{scaled}"
    )


def _bias(e: Experiment) -> str:
    owner = "nn.Linear" if e.norm == "none" else _norm_class(e)
    return (
        f"for b in (m.bias for m in model.modules() if isinstance(m, {owner})):\n"
        f"    nn.init.constant_(b, {e.bias:g})"
    )


def _norm_class(e: Experiment) -> str:
    return "nn.BatchNorm1d" if e.norm == "batch" else "nn.LayerNorm"


def _normalize(e: Experiment) -> str:
    return (
        "mean, std = x_train.mean(0), x_train.std(0).clamp(min=1e-8)\n"
        "x_train, x_val = (x_train - mean) / std, (x_val - mean) / std  # numeric targets too"
    )


def _clip(e: Experiment) -> str:
    if not e.clip:
        return "# remove the call of nn.utils.clip_grad_norm_"
    return f"nn.utils.clip_grad_norm_(model.parameters(), {e.clip:g})  # before optimizer.step()"


def _warmup(e: Experiment) -> str:
    factor = f" * min(1, step / {e.warmup})" * bool(e.warmup)
    return f'optimizer.param_groups[0]["lr"] = {e.lr:g}{factor}  # in every step, counted from 1'


CODE: dict[str, Callable[[Experiment], str]] = {
    "lr": _optimizer,
    "optimizer": _optimizer,
    "weight_decay": _optimizer,
    "activation": _activation,
    "leak": _activation,
    "init": _weights,
    "init_scale": _weights,
    "bias": _bias,
    "normalize": _normalize,
    "clip": _clip,
    "warmup": _warmup,
    "events": _warmup,
    "norm": lambda e: (
        f"layer = nn.Sequential(nn.Linear(inputs, width), {_norm_class(e)}(width), activation)"
    ),
    "residual": lambda e: (
        "x = x + layer(x)  # between equal widths" if e.residual else "x = layer(x)"
    ),
    "dropout": lambda e: f"dropout = nn.Dropout({e.dropout:g})  # after each activation",
    "output": lambda e: "head = nn.Linear(width, outputs)  # and no activation after it",
    "loss": lambda e: "loss = F.mse_loss if y_train.is_floating_point() else F.cross_entropy",
    "width": lambda e: f"width = {e.width}  # of each hidden nn.Linear",
    "depth": lambda e: f"depth = {e.depth}  # hidden layers",
    "steps": lambda e: f"steps = {e.steps}  # calls of optimizer.step()",
}
