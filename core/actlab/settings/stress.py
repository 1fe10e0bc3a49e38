"""The stress test: each activation under the conditions that are known to break one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from actlab.errors import InputError
from actlab.settings.experiment import MAX_DEPTH, Experiment
from actlab.settings.grid import MAX_COMPARED, Grid
from actlab.settings.task import AnySettings

ACTIVATIONS = ("relu", "leaky_relu", "swish", "sigmoid", "tanh", "step")
SEEDS = 3
MORE_LAYERS = 6
STEP_FACTOR = 100
WEIGHT_FACTOR = 5
BIAS_SHIFT = -3


@dataclass(frozen=True)
class Condition:
    """One column of the test."""

    title: str
    phrase: str  # as it reads after "it fails with"
    changes: Callable[[Any], dict[str, Any]]
    detail: Callable[[Any], str]  # of the changed experiment or task
    for_tasks: bool = True


def _deeper(e: Experiment) -> dict[str, Any]:
    more = min(MORE_LAYERS, MAX_DEPTH - e.depth)
    if isinstance(e.width, tuple):
        return {"width": e.width + e.width[-1:] * more}
    return {"depth": e.depth + more}


CONDITIONS = {
    "ordinary": Condition(
        "Ordinary", "the settings as they are",
        lambda e: {},
        lambda e: (f"{e.depth} layers, " if isinstance(e, Experiment) else "") + f"rate {e.rate:g}",
    ),
    "deep": Condition("Deep", "more layers", _deeper, lambda e: f"{e.depth} layers", False),
    "large_steps": Condition(
        "Large steps", "large steps",
        lambda e: {"lr": float(f"{e.rate * STEP_FACTOR:.12g}")}, lambda e: f"rate {e.lr:g}",
    ),
    "large_weights": Condition(
        "Large weights", "large weights",
        lambda e: {"init_scale": (1 if e.init_scale is None else e.init_scale) * WEIGHT_FACTOR},
        lambda e: f"initial scale {e.init_scale:g}",
    ),
    "negative_bias": Condition(
        "Negative bias", "a negative bias",
        lambda e: {"bias": (e.bias or 0) + BIAS_SHIFT}, lambda e: f"bias {e.bias:g}",
    ),
    "unscaled_data": Condition(
        "Unscaled data", "unscaled data",
        lambda e: {"normalize": False}, lambda e: "raw inputs", False,
    ),
}  # fmt: skip
STRESSED = {"depth", "lr", "init_scale", "bias", "normalize"}


class StressGrid(Grid):
    """Condition by activation by seed. Each activation has the initialisation that suits it.

    A task keeps its own, which may be pretrained, and its code decides its depth and its data.
    """

    def __init__(
        self, base: AnySettings, activations: Iterable[str] = ACTIVATIONS, seeds: int = SEEDS
    ) -> None:
        if not isinstance(seeds, int) or seeds < 1:
            raise InputError(f"seeds: should be how many to try, 1 or more (got {seeds!r:.40})")
        own = ((base.seed + offset) % 2**32 for offset in range(seeds))
        mlp = isinstance(base, Experiment)
        conditions = [name for name, own in CONDITIONS.items() if mlp or own.for_tasks]
        axes = {"condition": conditions, "activation": activations, "seed": own}
        base = base.replace(activation="relu", events=())
        super().__init__(base, axes, most=MAX_COMPARED, own_init=mlp, lenient=True)
        self.axes["activation"] = list(dict.fromkeys(self.axes["activation"]))

    def experiment(self, cell: Mapping[str, Any]) -> AnySettings:
        changes = CONDITIONS[cell["condition"]].changes(self.base)
        return super().experiment(changes | {name: cell[name] for name in ("activation", "seed")})

    def heading(self, condition: str) -> tuple[str, str]:
        """A column's title, and what it sets."""
        own, base = CONDITIONS[condition], self.base
        changes, defaults = own.changes(base), type(base).model_fields
        if isinstance(base, Experiment):
            changes.setdefault("depth", len(changes.get("width", base.widths)))
        usual = all(
            getattr(base, name) == defaults[name].default for name in STRESSED & {*defaults}
        )
        title = own.title if usual or condition != "ordinary" else "Your settings"
        return title, own.detail(self.base.model_copy(update=changes))
