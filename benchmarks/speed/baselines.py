"""The same jobs as a PyTorch user would write them, each at its best.

A rival takes its frames at our steps. In one, the same training rows go forward as in ours, and
it logs five numbers a layer. The gradient is the last batch's, which costs nothing.
"""

import copy
import multiprocessing
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from itertools import product

import loky
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from actlab.engine.spec import EVAL_ROWS
from actlab.settings.schedule import frame_steps
from actlab.threads import threads
from benchmarks.speed.timing import side_by_side
from testbed import plain

CORES = loky.cpu_count()

Job = Callable[[], object]
Members = Sequence[plain.Settings]


def loops(members: Members, *, frames: int, fused: bool, tensorboard: bool = False) -> None:
    """One after another. With no frames, they log nothing."""
    for settings in members:
        log: list[tuple[str, float, int]] = []
        with ExitStack() as stack:
            record: Callable[..., None] = lambda *entry, log=log: log.append(entry)  # noqa: E731
            if tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                folder = stack.enter_context(tempfile.TemporaryDirectory())
                record = stack.enter_context(SummaryWriter(folder)).add_scalar
            _loop(plain.DEFAULTS | settings, frames, fused, record)


def _loop(settings: plain.Settings, frames: int, fused: bool, record: Callable[..., None]) -> None:
    x, y, _, _ = plain.rows(settings, settings.get("seed", 0))
    model = plain.untrained(settings, settings.get("seed", 0))
    optimizer = plain.OPTIMIZERS[settings["optimizer"]](
        model.parameters(), lr=settings["lr"], fused=fused
    )

    def hook(layer: int, step: int, module: nn.Module, inputs: object, output: Tensor) -> None:
        zero = output == 0
        record(f"sparsity/{layer}", zero.float().mean().item(), step)
        record(f"dead/{layer}", zero.all(0).float().mean().item(), step)
        record(f"mean/{layer}", output.mean().item(), step)
        record(f"std/{layer}", output.std().item(), step)

    def frame(step: int) -> None:
        with torch.no_grad(), ExitStack() as hooks:
            for layer, activation in enumerate(model[1::2]):
                hooks.enter_context(activation.register_forward_hook(partial(hook, layer, step)))
            record("loss", F.cross_entropy(model(x[:EVAL_ROWS]), y[:EVAL_ROWS]).item(), step)
        for layer, linear in enumerate(model[:-1:2] if step else ()):
            record(f"gradient/{layer}", linear.weight.grad.norm().item(), step)

    due = set(frame_steps(settings["steps"], frames) if frames else ())
    batches = plain.batches(len(x), settings["batch_size"])
    for step in range(settings["steps"] + 1):
        if step:
            rows = next(batches)
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        if step in due:
            frame(step)


def ensemble(members: Members, *, frames: int, size: int, fused: bool) -> None:
    """`torch.func.vmap` over stacked networks, `size` at a time, each with its own rate."""
    for start in range(0, len(members), size):
        _ensemble([plain.DEFAULTS | own for own in members[start : start + size]], frames, fused)


def _ensemble(members: list[plain.Settings], frames: int, fused: bool) -> None:
    first = members[0]
    x, y, _, _ = plain.rows(first, 0)
    models = [plain.untrained(own, own.get("seed", 0)) for own in members]
    params, _ = torch.func.stack_module_state(models)
    skeleton = copy.deepcopy(models[0]).to("meta")
    forward = torch.vmap(partial(torch.func.functional_call, skeleton), in_dims=(0, None))
    rates = torch.tensor([own["lr"] for own in members])
    shared = bool((rates == rates[0]).all())
    # With differing rates, the optimizer writes its step into zeros, which are then scaled.
    targets = [own if shared else torch.zeros_like(own) for own in params.values()]
    optimizer = torch.optim.Adam(targets, lr=first["lr"] if shared else 1.0, fused=fused)

    def gradients(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        logits = forward(params, x)
        loss = F.cross_entropy(logits.mT, y.expand(len(logits), -1)) * len(logits)
        return torch.autograd.grad(loss, list(params.values()))

    @torch.no_grad()
    def frame() -> list[Tensor]:
        outputs: list[Tensor] = []
        hidden = x[:EVAL_ROWS].expand(len(members), -1, -1)
        for index in range(0, len(skeleton), 2):
            weight, bias = params[f"{index}.weight"], params[f"{index}.bias"]
            hidden = torch.baddbmm(bias[:, None], hidden, weight.mT)
            if index + 1 < len(skeleton):
                hidden = skeleton[index + 1](hidden)
                zero = hidden == 0
                outputs += [zero.float().mean((1, 2)), zero.all(1).float().mean(1)]
                outputs += [hidden.mean((1, 2)), hidden.std((1, 2))]
        losses = F.cross_entropy(hidden.mT, y[:EVAL_ROWS].expand(len(hidden), -1), reduction="none")
        norms = [own.grad.flatten(1).norm(dim=1) for own in targets[::2] if own.grad is not None]
        return [*outputs, losses.mean(1), *norms]

    due = set(frame_steps(first["steps"], frames))
    batches, log = plain.batches(len(x), first["batch_size"]), [frame()]
    for step in range(1, first["steps"] + 1):
        rows = next(batches)
        for target, gradient in zip(targets, gradients(x[rows], y[rows]), strict=True):
            target.grad = gradient.contiguous()
        optimizer.step()
        with torch.no_grad():
            for own, change in () if shared else zip(params.values(), targets, strict=True):
                own.addcmul_(change, rates.view(-1, *[1] * (own.ndim - 1)))
                change.zero_()
        if step in due:
            log.append(frame())


def at_its_best(
    job: Callable[..., None], members: Members, frames: int, tried: int = 256, **options: Sequence
) -> Job:
    """`job` with the processes, threads, optimizer kernel and other options that are fastest in a
    shorter trial of `tried` members, which has about the same share of frames."""
    steps = (plain.DEFAULTS | members[0])["steps"]
    some = members[:tried]
    short = 30 if len(some) > 100 else 100
    trial = [own | {"steps": short} for own in some], frames and max(2, frames * short // steps)
    layouts = [(1, CORES), (min(CORES, len(members)), 1)]  # of processes and threads
    options = {"fused": (False, True), **options}
    candidates = [
        partial(_spread, partial(job, **dict(zip(options, values, strict=True))), *layout)
        for layout, *values in product(layouts, *options.values())
    ]
    if len(members) > 1:  # its processes are started beforehand, as ours are
        _spread(candidates[0].args[0], CORES, 1, *trial)
    times = side_by_side({str(n): partial(own, *trial) for n, own in enumerate(candidates)})
    return partial(candidates[int(min(times, key=times.__getitem__))], members, frames)


def _spread(
    job: Callable[..., None], processes: int, count: int, members: Members, frames: int
) -> None:
    work = partial(_with_threads, partial(job, frames=frames), count)
    shares = [members[first::processes] for first in range(processes)]
    list((map if processes == 1 else _pool().map)(work, shares))


def _with_threads(job: Callable[[Members], None], count: int, members: Members) -> None:
    with threads(count):
        job(members)


@cache
def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn"))
