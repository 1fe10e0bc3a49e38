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

# With most optimizers, `GradScaler.step` unscales the gradients first, and does not call `step`
# if they overflowed. A fused optimizer does both inside its kernel. Its hooks therefore run on
# every step, see scaled gradients, and find `grad_scale` and `found_inf` on the optimizer.
SET_RATES = """\
def _set_rates(optimizer, *_):
    for group, rate in zip(optimizer.param_groups, _rates):
        group["lr"] = rate{share}"""
COUNT_STEPS = """\
_steps = [0]
def _count_step(optimizer, *_):
    if not getattr(optimizer, "found_inf", False):  # or GradScaler has skipped this step
        _steps[0] += 1
    _set_rates(optimizer)
optimizer.register_step_post_hook(_count_step)"""
# Only the optimizer's own gradients are clipped: no others are ever unscaled, or cleared.
CLIP = """\
def _clip(optimizer, loss=None):
    scale = getattr(optimizer, "grad_scale", None)  # from GradScaler, for a fused optimizer
    trained = [p for group in optimizer.param_groups for p in group["params"]]
    nn.utils.clip_grad_norm_(trained, {limit} * (1 if scale is None else float(scale)))
    return loss
def _clip_before_step(optimizer, args, kwargs):
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        return _clip(optimizer)
    return args[:1], {{**kwargs, "closure": lambda: _clip(optimizer, closure())}}
optimizer.register_step_pre_hook(_clip_before_step)"""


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


def schedule(task: TaskSettings, found: Survey) -> Edit:
    """Warm the learning rate up, and hold it where the user's loop would set another."""
    holds = found.scheduled and bool(task.changes.keys() & {"lr", "optimizer", "warmup"})
    if not (holds or task.warmup):
        return Edit()
    if holds:
        lines = _held_rates(task, found)
    else:
        lines = ['_rates = [_group["lr"] for _group in optimizer.param_groups]']
    share = f" * min(1, (_steps[0] + 1) / {int(task.warmup)})" if task.warmup else ""
    lines.append(SET_RATES.format(share=share))
    if task.warmup:
        lines.append(COUNT_STEPS)
    lines.append("_set_rates(optimizer)")
    if holds:
        lines.append("optimizer.register_step_pre_hook(_set_rates)")
    return Edit(code="\n".join(lines))


def _held_rates(task: TaskSettings, found: Survey) -> list[str]:
    """The rates are written out, since the user's schedule may have changed the groups' own."""
    written = [1.0] if task.optimizer else rates(found.optimizer)
    wanted = [task.rate * (own / max(written)) if max(written) else task.rate for own in written]
    lines = [
        "# This overrules your schedule, as the trials had none.",
        f"# To keep the schedule, set its highest rate to {task.rate:g} instead.",
    ]
    if len(set(wanted)) == 1:
        return [*lines, f"_rates = [{wanted[0]!r}] * len(optimizer.param_groups)"]
    lines.append(f"_rates = {wanted}")
    if task.unfreeze or task.norm:  # they add groups, with the settings of the first
        lines.append("_rates += _rates[:1] * (len(optimizer.param_groups) - len(_rates))")
    return lines


def clip(task: TaskSettings, found: Survey) -> Edit:
    return Edit(code=CLIP.format(limit=f"{task.clip:g}") if task.clip else "")
