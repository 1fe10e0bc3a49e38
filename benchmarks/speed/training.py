"""One network against plain PyTorch loops: `python -m benchmarks.speed.training`."""

import tempfile
from functools import partial
from pathlib import Path

import actlab
from actlab.settings.schedule import default_frames
from benchmarks.speed.baselines import at_its_best, loops
from benchmarks.speed.timing import against, heading, images, row, side_by_side
from testbed import plain

CIRCLES = {"dataset": "circles", "depth": 6, "width": 32}
# What differs from the defaults, and the target against a loop that logs nothing.
NETWORKS: dict[str, tuple[plain.Settings, float | None]] = {
    "The defaults: 64→6×64": ({}, None),
    "64→7×48": ({"depth": 7, "width": 48}, 2),
    "64→5×160": ({"depth": 5, "width": 160}, 1),
    "64→3×640": ({"depth": 3, "width": 640}, 0.8),
    "2→6×32": (CIRCLES, None),
    "64→6×64, SGD": ({"optimizer": "sgd", "lr": 0.01}, None),
    "64→6×64, 10,000 steps": ({"steps": 10_000}, None),
}


def ours(settings: plain.Settings, *, on_disk: bool = False) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = actlab.train(actlab.Experiment(**settings), folder=folder if on_disk else None)
        if run.status != "finished" or not run.verdict:
            raise RuntimeError("a run that stops early proves nothing")


def race(name: str, settings: plain.Settings, target: float | None) -> None:
    ours(settings | {"steps": 10}, on_disk=True)
    frames = default_frames(actlab.Experiment(**settings).steps)
    times = side_by_side(
        {
            "ours": partial(ours, settings),
            "nothing": at_its_best(loops, [settings], 0),
            "hooks": at_its_best(loops, [settings], frames),
            "on disk": partial(ours, settings, on_disk=True),
            "tensorboard": at_its_best(loops, [settings], frames, tensorboard=[True]),
        }
    )
    row(
        name,
        f"{times['ours']:.2f} s",
        f"{times['hooks'] / times['ours']:.2f}×",
        f"{times['tensorboard'] / times['on disk']:.2f}×",
        *against(times["nothing"] / times["ours"], target),
    )


def main() -> None:
    rivals = ["Against hooks", "Against TensorBoard", "Against no logging"]
    heading(["Network", "Our time", *rivals, "Target"])
    for name, (settings, target) in NETWORKS.items():
        race(name, settings, target)
    with tempfile.TemporaryDirectory() as folder:
        wide = {"dataset": images(Path(folder)), "depth": 4, "width": 256}
        race("784→4×256, 20,000 rows", wide, None)


if __name__ == "__main__":
    main()
