"""The same jobs as a PyTorch user would write them, each at its best."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import plain
from benchmarks.timing import side_by_side

Job = Callable[[], object]


def loop(settings: plain.Settings, logging: str = "", *, fused: bool = False) -> None:
    """`logging` is "", "hooks" or "tensorboard": five numbers a layer, at every step."""
    settings = plain.DEFAULTS | settings
    x, y, _, _ = plain.rows(settings, settings.get("seed", 0))
    model = plain.untrained(settings, settings.get("seed", 0))
    optimizer = plain.OPTIMIZERS[settings["optimizer"]](
        model.parameters(), lr=settings["lr"], fused=fused
    )
    linears = [module for module in model if isinstance(module, nn.Linear)][:-1]
    log: list[tuple[str, float, int]] = []
    record: Callable[..., None] = lambda *entry: log.append(entry)  # noqa: E731
    with tempfile.TemporaryDirectory() as folder:
        if logging == "tensorboard":
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(folder)
            record = writer.add_scalar

        def hook(layer: int, module: nn.Module, inputs: object, output: Tensor) -> None:
            output = output.detach()
            zero = output == 0
            record(f"sparsity/{layer}", zero.float().mean().item(), step)
            record(f"dead/{layer}", zero.all(0).float().mean().item(), step)
            record(f"mean/{layer}", output.mean().item(), step)
            record(f"std/{layer}", output.std().item(), step)

        for layer, activation in enumerate(model[1::2] if logging else ()):
            activation.register_forward_hook(partial(hook, layer))
        batches = plain.batches(len(x), settings["batch_size"])
        for step in range(settings["steps"]):
            rows = next(batches)
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            for layer, linear in enumerate(linears if logging else ()):
                if linear.weight.grad is not None:
                    record(f"gradient/{layer}", linear.weight.grad.norm().item(), step)
            optimizer.step()
        if logging == "tensorboard":
            writer.close()


def ensemble(members: Sequence[plain.Settings], frames: int, *, size: int, fused: bool) -> None:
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

    def frame() -> list[Tensor]:
        outputs: list[Tensor] = []
        hidden = x.expand(len(members), -1, -1)
        with torch.no_grad():
            for index in range(0, len(skeleton) - 1, 2):
                weight, bias = params[f"{index}.weight"], params[f"{index}.bias"]
                hidden = skeleton[index + 1](torch.baddbmm(bias[:, None], hidden, weight.mT))
                zero = hidden == 0
                outputs += [zero.float().mean((1, 2)), zero.all(1).float().mean(1)]
                outputs += [hidden.mean((1, 2)), hidden.std((1, 2))]
        return outputs + [own.flatten(1).norm(dim=1) for own in gradients(x, y)[::2]]

    due = set(torch.linspace(0, first["steps"], frames).int().tolist())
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


def at_its_best(job: Callable[..., None], trial: Callable[..., None], **options: Sequence) -> Job:
    """`job` with the thread count, optimizer kernel and other options that `trial` runs best on."""

    def bound(function: Callable[..., None], threads: int, chosen: dict) -> None:
        torch.set_num_threads(threads)
        function(**chosen)

    options = {"fused": (False, True), **options}
    candidates = [
        (threads, dict(zip(options, values, strict=True)))
        for threads, *values in product((1, 2), *options.values())
    ]
    times = side_by_side({str(n): partial(bound, trial, *own) for n, own in enumerate(candidates)})
    return partial(bound, job, *candidates[int(min(times, key=times.__getitem__))])
