"""Comparisons and maps against loops and `vmap`: `python -m benchmarks.speed.populations`."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from unittest.mock import patch

import actlab
from actlab.settings.grid import parse_values, usual_values
from actlab.settings.schedule import FRAMES, VERDICT_FRAMES
from benchmarks.speed.baselines import Job, at_its_best, ensemble, loops
from benchmarks.speed.timing import against, heading, row, seconds, side_by_side

NETWORK = {"dataset": "circles", "depth": 6, "width": 32}
ACTIVATIONS = ["relu", "sigmoid", "tanh", "leaky_relu", "swish", "gelu", "elu", "selu"]
MAP_AXES = {name: parse_values(name, usual_values(name)) for name in ("init_scale", "lr")}


def race(job: str, ours: Callable[[], object], rivals: dict[str, tuple[Job, float]]) -> float:
    """Each rival comes with our target against it. Returns our time."""
    times = side_by_side({"ours": ours} | {name: rival for name, (rival, _) in rivals.items()})
    for name, (_, target) in rivals.items():
        ratio = against(times[name] / times["ours"], target)
        row(job, f"{times['ours']:.2f} s", name, f"{times[name]:.2f} s", *ratio)
    return times["ours"]


def compare(steps: int, **axes: Sequence) -> list[str]:
    runs = actlab.compare(actlab.Experiment(**NETWORK, steps=steps), **axes)
    return [run.verdict for run in runs]


def sweep(steps: int, **axes: Sequence) -> None:
    actlab.sweep(actlab.Experiment(**NETWORK, steps=steps), **MAP_AXES | axes)


def main() -> None:
    first = seconds(partial(sweep, 300))
    heading(["Job", "Ours", "Against", "Theirs", "Ratio", "Target"])
    base = NETWORK | {"steps": 300}
    cells = [
        base | {"init_scale": s, "lr": lr} for s in MAP_AXES["init_scale"] for lr in MAP_AXES["lr"]
    ]
    rivals = {
        "`vmap`": (at_its_best(ensemble, cells, VERDICT_FRAMES, size=(32, 128)), 2.0),
        "hooked loops": (at_its_best(loops, cells, VERDICT_FRAMES, tried=4), 10.0),
    }
    whole = race("16×16 map, 300 steps", partial(sweep, 300), rivals)
    for steps in (500, 10_000):
        seeds = [NETWORK | {"steps": steps, "seed": seed} for seed in range(8)]
        rivals = {"`vmap`": (at_its_best(ensemble, seeds, FRAMES, size=[8]), 2.0)}
        race(f"8 seeds, {steps:,} steps", partial(compare, steps, seed=range(8)), rivals)
    each = [NETWORK | {"activation": name} for name in ACTIVATIONS]
    rivals = {"hooked loops": (at_its_best(loops, each, FRAMES), 4.0)}
    race("8 activations, 500 steps", partial(compare, 500, activation=ACTIVATIONS), rivals)

    larger = seconds(partial(sweep, 300, lr=parse_values("lr", usual_values("lr", 160))))
    with patch.dict(os.environ, LOKY_MAX_CPU_COUNT="1"):  # four steps have all five frames
        cell = side_by_side({"0": partial(sweep, 0), "4": partial(sweep, VERDICT_FRAMES - 1)})
    heading(["The map", "Measured", "Target"])
    for name, frames in (("0", "one frame"), ("4", "all five frames")):
        took = f"{cell[name] / len(cells) * 1000:.1f} ms"
        row(f"A cell of {name} steps, with {frames} and its verdict, on one core", took, "4 ms")
    row("The first in a process, while its helper starts", f"{first:.1f} s", "")
    row("Ten times the cells", f"{larger / whole:.1f} times as long", "")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["ACTLAB_HOME"]:
        main()
