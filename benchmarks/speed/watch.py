"""What `actlab.watch` costs, against no watching and against TensorBoard with hooks.

    python -m benchmarks.speed.watch [--steps 2000] [MODEL ...]

Three copies of a model train on the same batches, taking turns a few steps at a time, so that a
change in the machine's speed falls on all three. Each is charged for starting and for closing.
TensorBoard records scalars and histograms at the steps where `watch` takes a frame.
"""

import argparse
import gc
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

import actlab
from testbed.models import CNN, MLP, Gated, Recurrent, Transformer

QUIET_STEPS = 5  # The watched copy's turn ends after this many steps without hooks.
BATCHES = 64  # Each copy cycles through this many.


@dataclass(frozen=True)
class Case:
    """A model to time, with the function that draws a batch of its inputs."""

    model: Callable[[], nn.Module]
    batch: Callable[[], Tensor]
    feeders: tuple[str, ...]  # the layers before each ReLU, for the hand-written hooks


CASES = {
    "small_mlp": Case(lambda: MLP(64, 192), lambda: torch.randn(64, 64), ("fc1", "fc2", "fc3")),
    "swiglu": Case(Gated, lambda: torch.randn(64, 64), ("gates.0", "gates.1", "gates.2")),
    "lstm": Case(Recurrent, lambda: torch.randn(32, 16, 16), ("fc",)),
    "mlp": Case(MLP, lambda: torch.randn(128, 784), ("fc1", "fc2", "fc3")),
    "cnn": Case(CNN, lambda: torch.randn(32, 1, 28, 28), ("bn1", "bn2", "bn3")),
    "transformer": Case(
        Transformer,
        lambda: torch.randint(100, (16, 16)),
        ("encoder.layers.0.linear1", "encoder.layers.1.linear1"),
    ),
}


class Trainer:
    """One copy of a model, with its optimizer and the time that it has been charged."""

    def __init__(self, case: Case) -> None:
        torch.manual_seed(0)
        self.model = case.model()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        # Equal copies: of shared batches, whoever came first would warm the cache for the others.
        self.batches = [(x := case.batch(), torch.randint(10, (len(x),))) for _ in range(BATCHES)]
        self.seconds = 0.0

    def step(self, step: int) -> Tensor:
        x, y = self.batches[step % BATCHES]
        loss = F.cross_entropy(self.model(x), y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


class TensorBoardLogger:
    """The usual hand-written monitoring. Its hooks are attached only for a recorded step."""

    def __init__(self, trainer: Trainer, feeders: tuple[str, ...], folder: str) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.trainer, self.writer = trainer, SummaryWriter(folder)
        self.layers = {name: trainer.model.get_submodule(name) for name in feeders}

    def record(self, step: int) -> None:
        handles = [self._hook(name, step) for name in self.layers]
        self.writer.add_scalar("loss", self.trainer.step(step).item(), step)
        for handle in handles:
            handle.remove()
        for name, layer in self.layers.items():
            weight = layer.get_parameter("weight")
            self.writer.add_scalar(f"{name}/weight_norm", weight.detach().norm(), step)
            self.writer.add_scalar(f"{name}/grad_norm", torch.linalg.norm(weight.grad), step)

    def _hook(self, name: str, step: int) -> RemovableHandle:
        def hook(layer: nn.Module, inputs: object, pre: Tensor) -> None:
            out = pre.detach().relu()
            silent = (out == 0).movedim(1 if out.ndim == 4 else -1, 0).flatten(1)
            scalars = {
                "sparsity": silent.float().mean(),
                "dead": silent.all(1).float().mean(),
                "mean": out.mean(),
                "std": out.std(),
            }
            for tag, value in scalars.items():
                self.writer.add_scalar(f"{name}/{tag}", value, step)
            self.writer.add_histogram(f"{name}/pre", pre.detach(), step)
            self.writer.add_histogram(f"{name}/out", out, step)

        return self.layers[name].register_forward_hook(hook)


def measure(case: Case, steps: int, clock: Callable[[], float]) -> tuple[dict[str, float], int]:
    """Returns the seconds taken by each way of training, and the number of frames."""
    trainers = {name: Trainer(case) for name in ("plain", "watch", "tensorboard")}

    @contextmanager
    def charged(name: str) -> Iterator[Trainer]:
        start = clock()
        yield trainers[name]
        trainers[name].seconds += clock() - start

    with tempfile.TemporaryDirectory() as folder:
        os.environ["ACTLAB_HOME"] = folder
        with charged("tensorboard") as trainer:
            board = TensorBoardLogger(trainer, case.feeders, f"{folder}/board")
        with charged("watch") as trainer:
            run = actlab.watch(trainer.model, trainer.optimizer, quiet=True)
        done = 0
        while done < steps:
            # Watch's hooks are global, so its turn lasts until they have been off for a while.
            first, quiet_steps = done, 0
            with charged("watch") as trainer:
                while done < steps and quiet_steps < QUIET_STEPS:
                    trainer.step(done)
                    quiet_steps = 0 if nn.modules.module._global_forward_hooks else quiet_steps + 1
                    done += 1
                if done == steps:
                    run.close()
                    run.verdict  # noqa: B018 (it is worked out on first use)
            frames = {min(step, steps - 1) for step in run.recording.steps}
            for name in random.sample(["plain", "tensorboard"], 2):
                with charged(name) as trainer:
                    for step in range(first, done):
                        if name == "tensorboard" and step in frames:
                            board.record(step)
                        else:
                            trainer.step(step)
        with charged("tensorboard"):
            board.writer.close()
    if run.recording.setup.unobserved:
        raise RuntimeError(f"the watcher was blind: {run.recording.setup.unobserved}")
    return {name: trainer.seconds for name, trainer in trainers.items()}, len(run.recording.frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(1)
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(f"{'model':<12} {'ms/step':>8} {'frames':>7} {'watch':>8} {'TensorBoard':>12}")
    for name in options.models:
        measure(CASES[name], 20, clock)  # imports and first calls, for all three alike
        gc.collect()  # or the garbage of those imports is charged to whoever is running
        seconds, frames = measure(CASES[name], options.steps, clock)
        watch, board = (seconds[way] / seconds["plain"] - 1 for way in ("watch", "tensorboard"))
        per_step = 1000 * seconds["plain"] / options.steps
        print(f"{name:<12} {per_step:8.2f} {frames:7} {watch:8.1%} {board:12.1%}", flush=True)


if __name__ == "__main__":
    main()
