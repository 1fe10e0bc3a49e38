"""An activation's curve, flat regions, range and cost, measured from the function itself."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

from actlab.engine.kernels import one_thread
from actlab.engine.modules import activation_module, curve_of
from actlab.guide.results import Profile
from actlab.measure.curve import slope
from actlab.recording import Curve
from actlab.settings import activations
from actlab.settings.activations import ACTIVATIONS
from actlab.settings.experiment import Experiment

Key = TypeVar("Key")

PRE_ACTIVATION_LIMIT = (
    8  # the curve is drawn from minus this to this, far enough to show ReLU6's ceiling
)
POINTS_PER_UNIT = 32  # of the x axis
# The shape of the tensor that is timed. It fits the cache, and dwarfs the cost of a call.
ROWS = 128
UNITS = 256
ROUNDS = 15  # of timing, of which the best counts
LEAK = Experiment().leak
MOST_STRETCHES = 3  # flat ones that are listed one by one
SMALL_SLOPE = 0.5  # a steepest slope below this may make gradients vanish
LARGE_SLOPE = 2  # and one above this may make them explode

Stretch = tuple[float, float]  # where it starts and ends; either may be infinite


def profiles(names: Sequence[str]) -> dict[str, Profile]:
    """Measure these activations, which may be typed formulas. All are timed together."""
    curves = {name: curve_of(name) for name in map(activations.check, names)}
    costs = nanoseconds({name: forward_and_backward(name) for name in curves})
    return {name: _profile(name, curve, costs[name]) for name, curve in curves.items()}


def forward_and_backward(name: str) -> Callable[[], object]:
    """A function that makes one pass each way, as the engine does.

    The engine calls an activation's own kernels if it has them, and otherwise uses autograd.
    """
    x = torch.randn(ROWS, UNITS, generator=torch.Generator().manual_seed(0))
    activation = ACTIVATIONS.get(name)
    if activation is None or activation.forward is None or activation.backward is None:
        module = activation_module(name)
        return lambda: slope(module, x)
    forward, backward = activation.forward, activation.backward
    kernels = torch.ops.aten
    output = torch.empty_like(x)
    output_gradient = torch.ones_like(x)
    input_gradient = torch.empty_like(x)

    def run_kernels() -> None:
        forward(kernels, x, output, LEAK)
        backward(kernels, output_gradient, x, output, input_gradient, LEAK)

    return run_kernels


def nanoseconds(passes: Mapping[Key, Callable[[], object]]) -> dict[Key, float]:
    """Time each function, in nanoseconds for one of ROWS × UNITS values.

    They take turns and the best time counts, so that a busy computer favours none.
    """
    best = dict.fromkeys(passes, math.inf)
    with one_thread():
        for _ in range(ROUNDS):
            for key, call in passes.items():
                call()  # brings its tensors back into the cache
                began = time.perf_counter_ns()
                call()
                best[key] = min(best[key], time.perf_counter_ns() - began)
    return {key: elapsed / (ROWS * UNITS) for key, elapsed in best.items()}


def _profile(name: str, curve: Curve, cost: float) -> Profile:
    x = torch.linspace(
        -PRE_ACTIVATION_LIMIT,
        PRE_ACTIVATION_LIMIT,
        2 * PRE_ACTIVATION_LIMIT * POINTS_PER_UNIT + 1,
        dtype=torch.float64,
    )
    values, slopes = slope(activation_module(name), x)
    flat = _flat_stretches(curve)
    activation = ACTIVATIONS.get(name)  # a formula has no written advice, and is judged by shape
    return Profile(
        x=x.tolist(),
        values=values.tolist(),
        slopes=slopes.tolist(),
        flat=flat,
        nanoseconds=cost,
        facts={
            "Range": f"{_number(curve.low)} to {_number(curve.high)}",
            "Steepest slope": _number(curve.steepest),
            "Flat": _stretches_in_words(flat),
            "Cost here": f"{cost:.2f} ns a value",
        },
        good_for=activation.good_for if activation else _strengths(curve),
        goes_wrong=activation.goes_wrong if activation else _risks(curve),
    )


def _flat_stretches(curve: Curve) -> list[Stretch]:
    """Neighbouring flat segments, such as the two halves of a step, make one stretch."""
    stretches: list[Stretch] = []
    start = -math.inf
    for segment in curve.segments:
        if segment.flat:
            if stretches and stretches[-1][1] == start:
                start, _ = stretches.pop()
            stretches.append((start, segment.end))
        start = segment.end
    return stretches


def _number(value: float) -> str:
    rounded = round(value, 3) + 0  # adding 0 turns −0.0 into 0.0
    return f"{rounded:.3g}".replace("inf", "∞").replace("-", "−")


def _stretches_in_words(stretches: list[Stretch]) -> str:
    if not stretches:
        return "nowhere"
    if len(stretches) > MOST_STRETCHES:
        return "in many places"
    return ", ".join(_stretch_in_words(start, end) for start, end in stretches)


def _stretch_in_words(start: float, end: float) -> str:
    if math.isinf(start) and math.isinf(end):
        return "everywhere"
    if math.isinf(start):
        return f"below {_number(end)}"
    if math.isinf(end):
        return f"above {_number(start)}"
    return f"{_number(start)} to {_number(end)}"


def _strengths(curve: Curve) -> str:
    gives_zeros = any(segment.zero for segment in curve.segments)
    traits = {
        "It keeps a slope for large inputs.": not curve.segments[-1].flat,
        "It gives true zeros, so layers can be sparse.": gives_zeros,
        "Its outputs take both signs.": curve.low < 0 < curve.high,
        "Its outputs stay within bounds.": math.isfinite(curve.high - curve.low),
    }
    return _true_sentences(traits) or "Its shape promises nothing in particular."


def _risks(curve: Curve) -> str:
    saturates = any(segment.saturated for segment in curve.segments)
    traits = {
        "It is a straight line, so depth adds nothing.": curve.linear,
        "It has no slope, so nothing below it learns.": not curve.steepest,
        "Units can get stuck on its flat negative side.": curve.rectifier,
        "It levels off, so large inputs pass no gradient.": saturates,
        "Its slope is small, so gradients may vanish with depth.": 0 < curve.steepest < SMALL_SLOPE,
        "Its slope is large, so gradients may explode.": curve.steepest > LARGE_SLOPE,
        "Its outputs are never negative, so they are not centred.": curve.low >= 0,
    }
    return (
        _true_sentences(traits) or "Its shape shows none of the usual faults. Training will tell."
    )


def _true_sentences(traits: Mapping[str, bool]) -> str:
    return " ".join(sentence for sentence, is_true in traits.items() if is_true)
