"""The stress test: each activation is trained under the conditions that are known to break one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from actlab.errors import InputError
from actlab.settings.experiment import Experiment
from actlab.settings.fields import MAX_DEPTH, SEED_COUNT
from actlab.settings.grid import MAX_COMPARED, Grid
from actlab.settings.task import AnySettings

DEFAULT_ACTIVATIONS = (
    "relu",
    "leaky_relu",
    "swish",
    "sigmoid",
    "tanh",
    "step",
)  # tested by default
SEEDS = 3  # runs for each activation and condition, by default

# How far each condition moves the user's own settings.
EXTRA_LAYERS = 6
LEARNING_RATE_FACTOR = 100
INIT_SCALE_FACTOR = 5
BIAS_SHIFT = -3
STRESSED_SETTINGS = ("depth", "lr", "init_scale", "bias", "normalize")


@dataclass(frozen=True, kw_only=True)
class Condition:
    """One column of the stress test. Its functions take an `Experiment` or a task's settings."""

    title: str
    phrase: str  # as it reads after "it fails with"
    changes: Callable[[Any], dict[str, Any]]  # from the user's settings, those to replace
    detail: Callable[[Any], str]  # from the changed settings, the line under the title
    for_tasks: bool = True


def _describe_ordinary(settings: AnySettings) -> str:
    if isinstance(settings, Experiment):
        return f"{settings.depth} layers, rate {settings.rate:g}"
    return f"rate {settings.rate:g}"


def _add_layers(experiment: Experiment) -> dict[str, Any]:
    extra_layers = min(EXTRA_LAYERS, MAX_DEPTH - experiment.depth)
    if isinstance(experiment.width, tuple):
        last_width = experiment.width[-1]
        return {"width": experiment.width + (last_width,) * extra_layers}
    return {"depth": experiment.depth + extra_layers}


def _raise_learning_rate(settings: AnySettings) -> dict[str, Any]:
    learning_rate = settings.rate * LEARNING_RATE_FACTOR
    return {"lr": float(f"{learning_rate:.12g}")}  # 0.7, and not 0.7000000000000001


def _enlarge_weights(settings: AnySettings) -> dict[str, Any]:
    init_scale = 1 if settings.init_scale is None else settings.init_scale
    return {"init_scale": init_scale * INIT_SCALE_FACTOR}


def _lower_bias(settings: AnySettings) -> dict[str, Any]:
    return {"bias": (settings.bias or 0) + BIAS_SHIFT}


CONDITIONS = {
    "ordinary": Condition(
        title="Ordinary",
        phrase="the settings as they are",
        changes=lambda settings: {},
        detail=_describe_ordinary,
    ),
    "deep": Condition(
        title="Deep",
        phrase="more layers",
        changes=_add_layers,
        detail=lambda settings: f"{settings.depth} layers",
        for_tasks=False,
    ),
    "large_steps": Condition(
        title="Large steps",
        phrase="large steps",
        changes=_raise_learning_rate,
        detail=lambda settings: f"rate {settings.lr:g}",
    ),
    "large_weights": Condition(
        title="Large weights",
        phrase="large weights",
        changes=_enlarge_weights,
        detail=lambda settings: f"initial scale {settings.init_scale:g}",
    ),
    "negative_bias": Condition(
        title="Negative bias",
        phrase="a negative bias",
        changes=_lower_bias,
        detail=lambda settings: f"bias {settings.bias:g}",
    ),
    "unscaled_data": Condition(
        title="Unscaled data",
        phrase="unscaled data",
        changes=lambda settings: {"normalize": False},
        detail=lambda settings: "raw inputs",
        for_tasks=False,
    ),
}


class StressGrid(Grid):
    """The grid of condition by activation by seed.

    In an MLP, each activation gets the initialisation that suits it. A task keeps its own weights,
    which may be pretrained, and has fewer conditions, since its code decides its depth and data.
    """

    def __init__(
        self,
        base: AnySettings,
        activations: Iterable[str] = DEFAULT_ACTIVATIONS,
        seeds: int = SEEDS,
    ) -> None:
        if not isinstance(seeds, int) or seeds < 1:
            raise InputError(f"seeds: should be how many to try, 1 or more (got {seeds!r:.40})")
        is_mlp = isinstance(base, Experiment)
        axes = {
            "condition": [name for name, row in CONDITIONS.items() if is_mlp or row.for_tasks],
            "activation": activations,
            "seed": ((base.seed + offset) % SEED_COUNT for offset in range(seeds)),
        }
        # Every cell sets the activation. A list of them in the base would fix the depth.
        plain_base = base.replace(activation="relu", events=())
        super().__init__(plain_base, axes, most=MAX_COMPARED, own_init=is_mlp, lenient=True)
        # Only now that the names are checked does "ReLU" show as a repeat of "relu".
        self.axes["activation"] = list(dict.fromkeys(self.axes["activation"]))

    def experiment(self, cell: Mapping[str, Any]) -> AnySettings:
        changes = CONDITIONS[cell["condition"]].changes(self.base)
        changes |= {"activation": cell["activation"], "seed": cell["seed"]}
        return super().experiment(changes)

    def heading(self, condition: str) -> tuple[str, str]:
        """Return a column's title, and a line that says what the column sets."""
        row = CONDITIONS[condition]
        changes = row.changes(self.base)
        if "width" in changes:
            changes["depth"] = len(changes["width"])
        # The copy is not checked, since a column needs a heading even if it is beyond a limit.
        detail = row.detail(self.base.model_copy(update=changes))
        if condition == "ordinary" and not self._stressed_settings_are_default():
            return "Your settings", detail
        return row.title, detail

    def _stressed_settings_are_default(self) -> bool:
        fields = type(self.base).model_fields
        return all(
            getattr(self.base, name) == fields[name].default
            for name in STRESSED_SETTINGS
            if name in fields
        )
