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

from actlab.engine.spec import FIXED_EXAMPLES
from actlab.settings.schedule import frame_steps
from actlab.threads import threads
from benchmarks.speed.timing import side_by_side
from testbed import plain

CORES = loky.cpu_count()

Job = Callable[[], object]
Members = Sequence[plain.Settings]  # One network to train for each.


def loops(members: Members, *, frames: int, fused: bool, tensorboard: bool = False) -> None:
    """Trains the networks one after another. With 0 `frames`, they log nothing."""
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
            record(
                "loss", F.cross_entropy(model(x[:FIXED_EXAMPLES]), y[:FIXED_EXAMPLES]).item(), step
            )
        if step == 0:  # There is no gradient yet.
            return
        for layer, linear in enumerate(model[:-1:2]):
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
        chunk = [plain.DEFAULTS | settings for settings in members[start : start + size]]
        _ensemble(chunk, frames, fused)


def _ensemble(members: list[plain.Settings], frames: int, fused: bool) -> None:
    first = members[0]
    x, y, _, _ = plain.rows(first, 0)
    models = [plain.untrained(settings, settings.get("seed", 0)) for settings in members]
    params, _ = torch.func.stack_module_state(models)
    skeleton = copy.deepcopy(models[0]).to("meta")
    forward = torch.vmap(partial(torch.func.functional_call, skeleton), in_dims=(0, None))
    rates = torch.tensor([settings["lr"] for settings in members])
    same_rate = bool((rates == rates[0]).all())
    # With differing rates, the optimizer writes its step into zeros, which are then scaled.
    targets = [param if same_rate else torch.zeros_like(param) for param in params.values()]
    optimizer = torch.optim.Adam(targets, lr=first["lr"] if same_rate else 1.0, fused=fused)

    def gradients(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        logits = forward(params, x)
        loss = F.cross_entropy(logits.mT, y.expand(len(logits), -1)) * len(logits)
        return torch.autograd.grad(loss, list(params.values()))

    @torch.no_grad()
    def frame() -> list[Tensor]:
        outputs: list[Tensor] = []
        hidden = x[:FIXED_EXAMPLES].expand(len(members), -1, -1)
        for index in range(0, len(skeleton), 2):
            weight, bias = params[f"{index}.weight"], params[f"{index}.bias"]
            hidden = torch.baddbmm(bias[:, None], hidden, weight.mT)
            if index + 1 < len(skeleton):
                hidden = skeleton[index + 1](hidden)
                zero = hidden == 0
                outputs += [zero.float().mean((1, 2)), zero.all(1).float().mean(1)]
                outputs += [hidden.mean((1, 2)), hidden.std((1, 2))]
        losses = F.cross_entropy(
            hidden.mT, y[:FIXED_EXAMPLES].expand(len(hidden), -1), reduction="none"
        )
        weight_grads = [weight.grad for weight in targets[::2] if weight.grad is not None]
        norms = [grad.flatten(1).norm(dim=1) for grad in weight_grads]
        return [*outputs, losses.mean(1), *norms]

    due = set(frame_steps(first["steps"], frames))
    batches, log = plain.batches(len(x), first["batch_size"]), [frame()]
    for step in range(1, first["steps"] + 1):
        rows = next(batches)
        for target, gradient in zip(targets, gradients(x[rows], y[rows]), strict=True):
            target.grad = gradient.contiguous()
        optimizer.step()
        if not same_rate:
            with torch.no_grad():
                for param, change in zip(params.values(), targets, strict=True):
                    param.addcmul_(change, rates.view(-1, *[1] * (param.ndim - 1)))
                    change.zero_()
        if step in due:
            log.append(frame())


def at_its_best(
    job: Callable[..., None], members: Members, frames: int, tried: int = 256, **options: Sequence
) -> Job:
    """Returns `job`, set up with the processes, threads and options that make it fastest.

    Every combination is timed in a shorter trial of the first `tried` members, which takes about
    the same share of frames. `options` lists the values to try for each of the job's keywords.
    """
    steps = (plain.DEFAULTS | members[0])["steps"]
    trial_steps = 30 if len(members[:tried]) > 100 else 100
    trial_members = [settings | {"steps": trial_steps} for settings in members[:tried]]
    trial_frames = max(2, frames * trial_steps // steps) if frames else 0

    options = {"fused": (False, True), **options}
    variants = [
        partial(job, **dict(zip(options, values, strict=True)))
        for values in product(*options.values())
    ]
    layouts = [(1, CORES), (min(CORES, len(members)), 1)]  # processes, and threads in each
    candidates = [
        partial(_spread, variant, *layout) for layout, variant in product(layouts, variants)
    ]
    if len(members) > 1:  # Its processes are started beforehand, as ours are.
        _spread(variants[0], CORES, 1, trial_members, trial_frames)
    trials = {
        str(index): partial(candidate, trial_members, trial_frames)
        for index, candidate in enumerate(candidates)
    }
    times = side_by_side(trials)
    fastest = int(min(times, key=times.__getitem__))
    return partial(candidates[fastest], members, frames)


def _spread(
    job: Callable[..., None], processes: int, thread_count: int, members: Members, frames: int
) -> None:
    """Shares the members out among the processes. With one process, the job runs in this one."""
    work = partial(_with_threads, partial(job, frames=frames), thread_count)
    shares = [members[first::processes] for first in range(processes)]
    list((map if processes == 1 else _pool().map)(work, shares))


def _with_threads(job: Callable[[Members], None], count: int, members: Members) -> None:
    with threads(count):
        job(members)


@cache
def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn"))
