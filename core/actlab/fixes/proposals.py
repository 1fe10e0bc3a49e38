"""Which changes of settings are worth trying on a run. They are guesses until they are trained."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from actlab.diagnose import Finding
from actlab.engine.spec import PopulationSpec
from actlab.errors import InputError
from actlab.settings.activations import recommended_init
from actlab.settings.experiment import Experiment

Changes = dict[str, Any]

FIRST_ROUND = 9  # changes; on three seeds each, digits at 6×64 then takes a few seconds
USUAL_RATE = {"sgd": 0.05, "momentum": 0.01, "rmsprop": 0.001, "adam": 0.003, "adamw": 0.003}
ADAM = {"optimizer": "adam", "lr": USUAL_RATE["adam"]}
BATCH_NORM = {"norm": "batch"}


def rounded(value: float) -> float:
    return float(f"{value:.1g}")


def _rates(e: Experiment, *times_usual: float) -> list[Changes]:
    return [{"lr": rounded(USUAL_RATE[e.optimizer] * factor)} for factor in times_usual]


def _lower_rates(e: Experiment) -> list[Changes]:
    """A tenth of the rate, and the usual ones. A rate that is already usual gets the tenth only."""
    usual = _rates(e, 1, 1 / 3) if e.lr > 2 * USUAL_RATE[e.optimizer] else []
    return [{"lr": rounded(e.lr / 10)}, *usual]


def _higher_rates(e: Experiment) -> list[Changes]:
    rates: list[Changes] = [{"lr": rounded(e.lr * 10)}, *_rates(e, 1, 3)]
    return [rate for rate in rates if rate["lr"] > e.lr]


def steady_rate(e: Experiment) -> Changes:
    """Without the changes of rate in mid-run; revivals stay."""
    left = (event.model_dump(exclude_defaults=True, exclude={"lr"}) for event in e.events)
    return {"events": [event for event in left if len(event) > 1]}


def _weights(e: Experiment) -> Changes:
    """The textbook start for the commonest activation."""
    suited = recommended_init(max(e.activations, key=e.activations.count))
    scaled_alike = e.init in (f"{suited}_uniform", "lsuv")
    return {"init": e.init if scaled_alike else suited, "init_scale": 1.0}


def _starts(e: Experiment) -> list[Changes]:
    """One setting at a time first, since either may be the only fault."""
    both = _weights(e)
    if e.init == "constant":
        return [both, {"init": both["init"]}]
    return [{"init_scale": 1.0}, {"bias": 0.0}, both]


def _switch(*names: str) -> list[Changes]:
    """Other activations, each with the initialisation that suits it."""
    return [{"activation": name, "init": recommended_init(name)} for name in names]


def _wider(e: Experiment) -> list[Changes]:
    return [{"width": width} for width in (32, 64) if min(e.widths) < width / 2]


def _longer(e: Experiment) -> Changes:
    return {"steps": max(3 * e.steps, Experiment().steps)}


def _dying(e: Experiment) -> list[Changes]:
    folk: list[Changes] = [{"activation": "leaky_relu"}, {"activation": "elu"}]
    gentler: list[Changes] = [{"warmup": max(1, e.steps // 5)}, BATCH_NORM]
    return [steady_rate(e), *_starts(e), *_wider(e), *_lower_rates(e), *folk, *gentler]


def _saturation(e: Experiment) -> list[Changes]:
    return [steady_rate(e), *_starts(e), *_lower_rates(e), *_switch("relu"), BATCH_NORM]


def _vanishing(e: Experiment) -> list[Changes]:
    aids: list[Changes] = [BATCH_NORM, {"residual": True}, ADAM, {"lr": rounded(e.lr * 10)}]
    return [*_starts(e), *_switch("relu", "tanh"), *aids]


def _exploding(e: Experiment) -> list[Changes]:
    aids: list[Changes] = [{"clip": 1.0}, {"norm": "layer"}, {"residual": False}, *_switch("tanh")]
    return [steady_rate(e), *_starts(e), *_lower_rates(e), *aids]


def _slow(e: Experiment) -> list[Changes]:
    brakes: list[Changes] = [{"clip": 0.0}, {"warmup": 0}, {"weight_decay": 0.0}, {"dropout": 0.0}]
    rates = _higher_rates(e) if e.lr <= 3 * USUAL_RATE[e.optimizer] else _lower_rates(e)
    return [steady_rate(e), *brakes, *rates, _longer(e), *_wider(e), *_starts(e), ADAM]


def _less_regularised(e: Experiment) -> list[Changes]:
    dropouts: list[Changes] = [{"dropout": 0.0}, {"dropout": min(e.dropout, 0.1)}]
    decays: list[Changes] = [{"weight_decay": 0.0}, {"weight_decay": rounded(e.weight_decay / 100)}]
    return [*dropouts, *decays, {"dropout": 0.0, "weight_decay": 0.0}, _longer(e), *_wider(e)]


def _more_regularised(e: Experiment) -> list[Changes]:
    shorter: list[Changes] = [{"steps": max(e.steps // part, 1)} for part in (5, 20)]
    decays: list[Changes] = [{"weight_decay": decay} for decay in (0.03, 0.1)]
    if e.optimizer == "adamw":  # its decay is multiplied by the rate
        decays = [{"weight_decay": rounded(share / e.lr)} for share in (0.003, 0.01)]
    smaller: list[Changes] = [{"width": 8}, {"depth": 1}]
    return [*shorter, *decays, {"dropout": 0.5}, *smaller, {"lr": rounded(e.lr / 10)}]


# By the kind of finding, the likeliest first. Those that change nothing are dropped.
PROPOSALS: dict[str, Callable[[Experiment], list[Changes]]] = {
    "dying_units": _dying,
    "saturation": _saturation,
    "vanishing_gradients": _vanishing,
    "exploding_gradients": _exploding,
    "unscaled_data": lambda e: [{"normalize": True}],
    "no_gradient": lambda e: [*_switch("relu", "tanh", "gelu"), *_higher_rates(e)[:1]],
    "no_nonlinearity": lambda e: [
        *_starts(e),
        *([{"leak": 0.01}] if "leaky_relu" in e.activations else []),
        *_switch("relu", "tanh", "gelu"),
        {"depth": 2 * e.depth},
    ],
    "symmetric_units": lambda e: [*_starts(e), {"dropout": 0.1}, {"width": 2 * max(e.widths)}],
    "output_activation": lambda e: [{"output": "auto"}, {"loss": "auto"}, *_higher_rates(e)[:1]],
    "slow_learning": _slow,
    # No setting mends the data, but a stronger network may find a link that simple fits miss.
    "bad_data": lambda e: [{"normalize": True}, *_wider(e), ADAM, _longer(e)],
    "wrong_loss": lambda e: [{"loss": "auto"}, {"output": "auto"}],
    "broken_loop": lambda e: [steady_rate(e), {"warmup": 0}, *_rates(e, 1, 1 / 3)],
    "over_regularised": _less_regularised,
    "overfitting": _more_regularised,
    "collapse": lambda e: [BATCH_NORM, {"weight_decay": 0.0}, *_lower_rates(e)],
}


def kinds_of(findings: Sequence[Finding]) -> list[str]:
    """The problems; on a run with none, its warnings and the wish to learn more."""
    kinds = [f.kind for f in findings if f.severity == "problem"]
    return kinds or [*(f.kind for f in findings if f.severity == "warning"), "slow_learning"]


def first_round(e: Experiment, findings: Sequence[Finding]) -> list[Changes]:
    likely = (change for kind in kinds_of(findings) for change in PROPOSALS[kind](e))
    return _usable(e, likely)[:FIRST_ROUND]


def second_round(e: Experiment, leaders: Sequence[Changes]) -> list[Changes]:
    """The changes that helped most, with a second change each, and remedies for any ailment."""
    pairs: list[Changes] = []
    mains = [dict([next(iter(leader.items()))]) for leader in leaders]  # its first setting
    for leader, main in zip(leaders, mains, strict=True):
        now = e.replace(**leader)
        seconds = [{"lr": rounded(now.lr * 3)}, {"lr": rounded(now.lr / 3)}, *_rates(now, 1)]
        pairs += [main | second for second in (*seconds, _longer(now), *mains)]
    general: list[Changes] = [{"normalize": True}, {"output": "auto"}, *_starts(e), *_wider(e)]
    general += [*_rates(e, 1), ADAM, BATCH_NORM, *_switch("gelu")]
    return _usable(e, [*pairs, *general])


def last_round(e: Experiment) -> list[Changes]:
    """For a run with several faults: every setting that is off the textbook, put back at once."""
    plain = {"normalize": True, "output": "auto", "loss": "auto", "bias": 0.0, "clip": 0.0}
    plain |= {"warmup": 0, "weight_decay": 0.0, "dropout": 0.0, **steady_rate(e), **_weights(e)}
    rebuilt = plain | ADAM | _switch("relu")[0] | next(iter(_wider(e)), {})
    return _usable(e, [plain | _rates(e, 1)[0], rebuilt, rebuilt | _longer(e)])


def _usable(e: Experiment, proposals: Iterable[Changes]) -> list[Changes]:
    """Each different experiment once, as the settings that really change."""
    return list({changed: change for changed, change in _valid(e, proposals) if change}.values())


def _valid(e: Experiment, proposals: Iterable[Changes]) -> Iterator[tuple[Experiment, Changes]]:
    for change in proposals:
        try:
            changed = e.replace(**change)
            PopulationSpec.of(changed).check_resources()
        except InputError:  # such as batch norm on batches of one, or too wide for the memory
            continue
        yield changed, {k: v for k, v in change.items() if getattr(changed, k) != getattr(e, k)}
