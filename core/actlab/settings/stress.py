"""The stress test: each activation under the conditions that are known to break one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from actlab.errors import InputError
from actlab.settings.experiment import MAX_DEPTH, Experiment
from actlab.settings.grid import MAX_COMPARED, Grid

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
    changes: Callable[[Experiment], dict[str, Any]]
    detail: Callable[[Experiment], str]  # of the changed experiment


def _deeper(e: Experiment) -> dict[str, Any]:
    more = min(MORE_LAYERS, MAX_DEPTH - e.depth)
    if isinstance(e.width, tuple):
        return {"width": e.width + e.width[-1:] * more}
    return {"depth": e.depth + more}


CONDITIONS = {
    "ordinary": Condition(
        "Ordinary", "the settings as they are",
        lambda e: {}, lambda e: f"{e.depth} layers, rate {e.lr:g}",
    ),
    "deep": Condition("Deep", "more layers", _deeper, lambda e: f"{e.depth} layers"),
    "large_steps": Condition(
        "Large steps", "large steps",
        lambda e: {"lr": float(f"{e.lr * STEP_FACTOR:.12g}")}, lambda e: f"rate {e.lr:g}",
    ),
    "large_weights": Condition(
        "Large weights", "large weights",
        lambda e: {"init_scale": e.init_scale * WEIGHT_FACTOR},
        lambda e: f"initial scale {e.init_scale:g}",
    ),
    "negative_bias": Condition(
        "Negative bias", "a negative bias",
        lambda e: {"bias": e.bias + BIAS_SHIFT}, lambda e: f"bias {e.bias:g}",
    ),
    "unscaled_data": Condition(
        "Unscaled data", "unscaled data", lambda e: {"normalize": False}, lambda e: "raw inputs"
    ),
}  # fmt: skip
STRESSED = {"depth", "lr", "init_scale", "bias", "normalize"}


class StressGrid(Grid):
    """Condition by activation by seed. Each activation has the initialisation that suits it."""

    def __init__(
        self, base: Experiment, activations: Iterable[str] = ACTIVATIONS, seeds: int = SEEDS
    ) -> None:
        if not isinstance(seeds, int) or seeds < 1:
            raise InputError(f"seeds: should be how many to try, 1 or more (got {seeds!r:.40})")
        own = ((base.seed + offset) % 2**32 for offset in range(seeds))
        axes = {"condition": CONDITIONS, "activation": activations, "seed": own}
        base = base.replace(activation="relu", events=())
        super().__init__(base, axes, most=MAX_COMPARED, own_init=True, lenient=True)
        self.axes["activation"] = list(dict.fromkeys(self.axes["activation"]))

    def experiment(self, cell: Mapping[str, Any]) -> Experiment:
        changes = CONDITIONS[cell["condition"]].changes(self.base)
        return super().experiment(changes | {name: cell[name] for name in ("activation", "seed")})

    def heading(self, condition: str) -> tuple[str, str]:
        """A column's title, and what it sets."""
        own, default = CONDITIONS[condition], Experiment()
        changes = own.changes(self.base)
        changes.setdefault("depth", len(changes.get("width", self.base.widths)))
        usual = all(getattr(self.base, name) == getattr(default, name) for name in STRESSED)
        title = own.title if usual or condition != "ordinary" else "Your settings"
        return title, own.detail(self.base.model_copy(update=changes))
