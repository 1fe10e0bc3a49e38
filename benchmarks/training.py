"""One network against plain PyTorch loops: `python -m benchmarks.training`."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import actlab
from benchmarks import baselines, plain
from benchmarks.timing import heading, images, row, side_by_side

STEPS = 10_000
SHAPES = {
    "2→4×8": {"dataset": "circles", "depth": 4, "width": 8},
    "2→6×32": {"dataset": "circles", "depth": 6, "width": 32},
    "64→6×64": {"dataset": "digits", "depth": 6, "width": 64},
}
OPTIMIZERS = {"sgd": 0.01, "adam": 0.001}
LOGGING = {"logs nothing": "", "hooks": "hooks", "TensorBoard": "tensorboard"}


def ours(settings: plain.Settings) -> None:
    """Sixty frames, written to disk, and the verdict."""
    with tempfile.TemporaryDirectory() as folder:
        run = actlab.train(actlab.Experiment(**settings), folder=folder, frames=60)
        if run.status != "finished" or not run.verdict:
            raise RuntimeError("a run that stops early proves nothing")


def race(name: str, shape: plain.Settings, rivals: list[str]) -> list[list[float]]:
    ratios = []
    for optimizer, lr in OPTIMIZERS.items():
        settings = shape | {"optimizer": optimizer, "lr": lr, "steps": STEPS}
        trial = settings | {"steps": 100}
        ours(trial)
        jobs = {
            rival: baselines.at_its_best(
                partial(baselines.loop, settings, LOGGING[rival]),
                partial(baselines.loop, trial, LOGGING[rival]),
            )
            for rival in rivals
        }
        times = side_by_side({"ours": partial(ours, settings), **jobs})
        ratios.append([times[rival] / times["ours"] for rival in rivals])
        row(name, optimizer, f"{STEPS / times['ours']:,.0f}", *(f"{r:.2f}×" for r in ratios[-1]))
    return ratios


def main() -> None:
    heading(["Network", "Optimizer", "Our steps/s", *(f"÷ loop, {name}" for name in LOGGING)])
    ratios = [own for name, shape in SHAPES.items() for own in race(name, shape, list(LOGGING))]
    means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    row("geometric mean", "", "", *(f"{mean:.2f}×" for mean in means))
    with tempfile.TemporaryDirectory() as folder:
        wide = {"dataset": images(Path(folder)), "depth": 4, "width": 256}
        race("784→4×256", wide, ["logs nothing"])


if __name__ == "__main__":
    main()
