"""Changes to how gradients become steps."""

import torch

from actlab.engine.optimizers import OPTIMIZERS
from actlab.probe.optimizers import highest
from actlab.settings.task import TaskSettings
from actlab.tasks.edits.edit import Edit, refuse
from actlab.tasks.source import Parts
from actlab.tasks.survey import Survey

FUSED = (torch.optim.Adam, torch.optim.AdamW)
EACH_GROUP = "for _group in optimizer.param_groups:"


def set_rate(optimizer: torch.optim.Optimizer, rate: float, written: list[float]) -> None:
    """The highest group gets the rate, and the others keep their ratio to it."""
    for group, own in zip(optimizer.param_groups, written, strict=True):
        group["lr"] = rate * (own / max(written)) if max(written) else rate


def rates(optimizer: torch.optim.Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def fuse(optimizer: torch.optim.Optimizer) -> None:
    """Adam in one kernel takes a quarter off a small model's step, and rounds differently."""
    for group in optimizer.param_groups if type(optimizer) in FUSED else ():
        plain = all(
            p.is_floating_point() and p.is_contiguous() and p.is_cpu for p in group["params"]
        )
        if plain and not any(group[name] for name in ("foreach", "differentiable", "capturable")):
            group["fused"] = True


def optimizer(task: TaskSettings, found: Survey) -> Edit:
    chosen, written = OPTIMIZERS[task.optimizer or ""], highest(found.optimizer, "weight_decay")
    options = chosen.options(task.rate, written if task.weight_decay is None else task.weight_decay)

    def apply(parts: Parts) -> None:
        parts.optimizer = chosen.pytorch(parts.model.parameters(), **options)

    return Edit(apply, chosen.code(**options))


def lr(task: TaskSettings, found: Survey) -> Edit:
    if task.optimizer:
        return Edit()
    written = rates(found.optimizer)
    line = f"*= {task.rate / max(written):g}" if len({*written}) > 1 else f"= {task.rate:g}"
    return Edit(
        lambda parts: set_rate(parts.optimizer, task.rate, rates(parts.optimizer)),
        "" if found.scheduled else f'{EACH_GROUP}\n    _group["lr"] {line}',
    )


def weight_decay(task: TaskSettings, found: Survey) -> Edit:
    if task.optimizer:
        return Edit()
    if "weight_decay" not in found.optimizer.defaults:
        raise refuse("weight_decay", f"{type(found.optimizer).__name__} has none")

    def apply(parts: Parts) -> None:
        for group in parts.optimizer.param_groups:
            group["weight_decay"] = task.weight_decay

    return Edit(apply, f'{EACH_GROUP}\n    _group["weight_decay"] = {task.weight_decay:g}')


def warmup(task: TaskSettings, found: Survey) -> Edit:
    """The training loop makes this change, and the next."""
    code = (
        "_warmup = torch.optim.lr_scheduler.LambdaLR(\n"
        f"    optimizer, lambda step: min(1, (step + 1) / {task.warmup})\n)\n"
        "optimizer.register_step_post_hook(lambda *_: _warmup.step())"
    )
    return Edit(code=code * bool(task.warmup and not found.scheduled))


def held(task: TaskSettings, found: Survey) -> Edit:
    """Where the user's loop sets the rate, only a hook can keep it at what was tried."""
    if not (found.scheduled and task.changes.keys() & {"lr", "optimizer", "warmup"}):
        return Edit()
    written = [1.0] if task.optimizer else rates(found.optimizer)
    wanted = [float(f"{task.rate * own / max(written):g}") for own in written]
    share = f" * min(1, len(steps) / {task.warmup})" * bool(task.warmup)
    lines = [
        "# This overrules your schedule, as the trials had none.",
        f"# To keep the schedule, set its highest rate to {task.rate:g} instead.",
        f"def _hold_rate(optimizer, *_{', steps=[]' * bool(share)}):",
        *["    steps.append(1)"] * bool(share),
        f"    {EACH_GROUP}"
        if len({*wanted}) == 1
        else f"    for _group, rate in zip(optimizer.param_groups, {wanted}):",
        f'        _group["lr"] = {wanted[0] if len({*wanted}) == 1 else "rate"}{share}',
        "optimizer.register_step_pre_hook(_hold_rate)",
    ]
    return Edit(code="\n".join(lines))


def clip(task: TaskSettings, found: Survey) -> Edit:
    code = (
        "def _clip(*_):\n"
        f"    nn.utils.clip_grad_norm_(model.parameters(), {task.clip:g})\n"
        "optimizer.register_step_pre_hook(_clip)  # or call it before each optimizer.step()"
    )
    return Edit(code=code * bool(task.clip))
