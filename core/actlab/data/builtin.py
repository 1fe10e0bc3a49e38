"""The built-in data sets. Their examples are fixed, and a run's seed chooses only the split."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

GENERATED_EXAMPLES = 1000  # in each set that is computed, and not loaded

# Inputs (examples, features) and targets (examples,). Integer targets are classes, from 0.
InputsAndTargets = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class BuiltIn:
    """A data set that needs no file. `make` returns the same examples on every call."""

    description: str
    make: Callable[[], InputsAndTargets]


def _load_from_sklearn(name: str, **options: Any) -> InputsAndTargets:
    from sklearn import datasets  # This takes a second, which listing the names should not cost.

    return getattr(datasets, f"load_{name}")(return_X_y=True, **options)


def _generate_with_sklearn(name: str, **options: Any) -> InputsAndTargets:
    from sklearn import datasets

    generate = getattr(datasets, f"make_{name}")
    return generate(n_samples=GENERATED_EXAMPLES, random_state=0, **options)


def _digits() -> InputsAndTargets:
    """Read scikit-learn's file without importing the package, since the first chart waits."""
    package = find_spec("sklearn")
    assert package and package.origin
    file = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    table = np.loadtxt(file, delimiter=",", dtype=np.int64)  # 64 pixels, then the digit
    return table[:, :-1].astype(np.float64), table[:, -1]


def _spirals() -> InputsAndTargets:
    random = np.random.default_rng(0)
    arm = np.arange(GENERATED_EXAMPLES) % 2
    radius = np.sqrt(random.uniform(0.02, 1, GENERATED_EXAMPLES))
    angle = 3 * np.pi * radius + np.pi * arm  # Each arm makes one and a half turns.
    points = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    noise = random.normal(0, 0.02, points.shape)
    return points + noise, arm


def _xor() -> InputsAndTargets:
    points = np.random.default_rng(0).uniform(-1, 1, (GENERATED_EXAMPLES, 2))
    signs_differ = points.prod(axis=1) < 0
    return points, signs_differ.astype(np.int64)


def _curve(function: Callable[[np.ndarray], np.ndarray], x_max: float) -> InputsAndTargets:
    x = np.linspace(-x_max, x_max, GENERATED_EXAMPLES)
    return x[:, None], function(x)


BUILT_IN = {
    "digits": BuiltIn("1,797 handwritten digits of 8×8 pixels", _digits),
    "wine": BuiltIn(
        "178 wines of three cultivars, 13 measurements", partial(_load_from_sklearn, "wine")
    ),
    "breast_cancer": BuiltIn(
        "569 tumours, benign or not", partial(_load_from_sklearn, "breast_cancer")
    ),
    "diabetes": BuiltIn(
        "442 patients, a noisy number", partial(_load_from_sklearn, "diabetes", scaled=False)
    ),
    "circles": BuiltIn(
        "one ring inside another",
        partial(_generate_with_sklearn, "circles", noise=0.08, factor=0.5),
    ),
    "moons": BuiltIn("two interlocking arcs", partial(_generate_with_sklearn, "moons", noise=0.1)),
    "spirals": BuiltIn("two intertwined arms", _spirals),
    "xor": BuiltIn("opposite quadrants share a class", _xor),
    "blobs": BuiltIn(
        "three round clusters", partial(_generate_with_sklearn, "blobs", centers=3, cluster_std=0.6)
    ),
    "abs": BuiltIn("the curve y = |x|", partial(_curve, np.abs, x_max=np.sqrt(3))),
    "sine": BuiltIn("two waves of y = sin x", partial(_curve, np.sin, x_max=2 * np.pi)),
}
