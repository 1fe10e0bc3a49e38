"""Figures from the literature, reproduced on untrained networks.

python -m benchmarks.accuracy.literature
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import actlab
from actlab.engine.training import Training

WIDTH = 500
BIAS_VARIANCE = 0.05
SETTLING_LAYERS = 10  # After these, the size of a tanh network's signal no longer changes


@dataclass(frozen=True)
class Figure:
    """A published number, beside ours."""

    title: str
    theirs: float
    ours: float
    tolerance: float  # how far sampling and finite width may move ours

    @property
    def agrees(self) -> bool:
        return abs(self.ours - self.theirs) <= self.tolerance


def gaussian(folder: Path) -> actlab.Experiment:
    """Ten untrained layers of 500 on standard normal inputs: 1,000 training rows."""
    random = np.random.default_rng(0)
    path = folder / "gaussian.npz"
    np.savez(path, x=random.normal(size=(1250, WIDTH)), y=random.integers(10, size=1250))
    return actlab.Experiment(dataset=path, normalize=False, depth=10, width=WIDTH, steps=0)


def by_layer(base: actlab.Experiment, measure: str, seeds: int, **changes: Any) -> np.ndarray:
    """Returns one measure of an untrained network, with the shape (seeds, layers)."""
    runs = (actlab.train(base.replace(seed=seed, **changes)) for seed in range(seeds))
    return np.array([run.layers[measure] for run in runs])


def born_dead(base: actlab.Experiment, seeds: int = 2000) -> Iterator[Figure]:
    narrow = actlab.Experiment(dataset="abs", depth=9, steps=0)
    cases = ("he", 2, 0.88), ("asymmetric", 2, 0.22), ("he", 3, 0.58), ("he", 5, 0.13)
    for init, width, theirs in cases:
        constant = 0
        for seed in range(seeds):
            run = actlab.train(narrow.replace(init=init, width=width, seed=seed))
            overall = run.recording.frames[0].overall
            constant += overall["output_min"] == overall["output_max"]
        error = math.sqrt(theirs * (1 - theirs) / seeds)
        yield Figure(f"Born dead: {init}, width {width}", theirs, constant / seeds, 3 * error)


def signal_by_layer(base: actlab.Experiment, seeds: int = 10) -> Iterator[Figure]:
    tanh = base.replace(activation="tanh", init="normal")
    small = by_layer(tanh, "act_std", seeds, init_scale=0.01).mean(0)
    for layer, theirs in enumerate((0.213, 0.0476, 0.0106)):
        title = f"Output std: tanh, weights of std 0.01, layer {layer + 1}"
        yield Figure(title, theirs, small[layer], 0.02 * theirs)
    large, he = (by_layer(network, "act_std", seeds).mean(0) for network in (tanh, base))
    for layer in (1, 10):
        title = f"Output std: tanh, weights of std 1, layer {layer}"
        yield Figure(title, 0.982, large[layer - 1], 0.002)
    # Each ReLU layer multiplies the size by a random factor of about 1 ± 1.1 / √width.
    for layer in (1, 10):
        spread = 0.826 * math.sqrt(1.25 * layer / WIDTH / seeds)
        yield Figure(f"Output std: ReLU, He, layer {layer}", 0.826, he[layer - 1], 3 * spread)


def xavier_starves_relu(base: actlab.Experiment, seeds: int = 10) -> Iterator[Figure]:
    sizes = by_layer(base, "act_std", seeds, depth=29, init="xavier")
    ours = np.log2(sizes[:, -1] / sizes[:, 0]).mean()
    yield Figure("ReLU, Xavier, 29 layers: log₂ of last std over first", -14, ours, 1)


def edge_of_chaos(base: actlab.Experiment, seeds: int = 10) -> Iterator[Figure]:
    variances = (1.5, 1.75, 2.0)
    deep = base.replace(activation="tanh", init="lecun", depth=40)
    growth = [
        np.mean([_growth(deep.replace(init_scale=variance**0.5, seed=s)) for s in range(seeds)])
        for variance in variances
    ]
    ours = float(np.interp(0, growth, variances))
    yield Figure("tanh: weight variance × fan-in that keeps gradients' size", 1.761, ours, 0.06)


def _growth(experiment: actlab.Experiment) -> float:
    """The log of the factor by which each layer multiplies the gradient on its way down.

    An experiment has one bias for all units, so random ones are written into the engine's weights.
    """
    training = Training([experiment], verdict_only=True)
    generator = torch.Generator().manual_seed(experiment.seed)
    with torch.inference_mode():
        for layer in training.spec.views(training.population.params)[:-1]:
            layer["bias"].normal_(0, BIAS_VARIANCE**0.5, generator=generator)
    training.advance()
    sizes = training.members[0].recording.by_layer("pre_grad_rms")[0, SETTLING_LAYERS:]
    return math.log(sizes[0] / sizes[-1]) / (len(sizes) - 1)


def self_normalisation(base: actlab.Experiment, seeds: int = 10) -> Iterator[Figure]:
    selu = base.replace(activation="selu", init="lecun", depth=32)
    last = [actlab.train(selu.replace(seed=seed)).layers.iloc[-1] for seed in range(seeds)]
    for name, theirs in (("mean", 0), ("std", 1)):
        ours = np.mean([layer[f"act_{name}"] for layer in last])
        yield Figure(f"SELU, LeCun, layer 32: {name}", theirs, ours, 0.06)


def sparsity(base: actlab.Experiment, seeds: int = 10) -> Iterator[Figure]:
    yield Figure("ReLU: share of zeros", 0.5, by_layer(base, "sparsity", seeds).mean(), 0.02)


CHECKS: tuple[Callable[..., Iterator[Figure]], ...] = (
    born_dead,
    signal_by_layer,
    xavier_starves_relu,
    edge_of_chaos,
    self_normalisation,
    sparsity,
)


def main() -> None:
    print("| Figure | Theirs | Ours | Allowed | Agrees |\n|---|---|---|---|---|")
    with TemporaryDirectory() as folder:
        base = gaussian(Path(folder))
        for figure in (figure for check in CHECKS for figure in check(base)):
            numbers = f"{figure.theirs:.4g} | {figure.ours:.4g} | ±{figure.tolerance:.2g}"
            print(
                f"| {figure.title} | {numbers} | {'yes' if figure.agrees else 'no'} |", flush=True
            )


if __name__ == "__main__":
    main()
