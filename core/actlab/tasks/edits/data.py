"""Changes at the two ends of a model: the scale of its inputs and targets, and its loss."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from actlab.capture.tensors import as_rows, tensors_in
from actlab.diagnose.evidence import LARGE
from actlab.measure.baselines import is_binary
from actlab.settings.task import TaskSettings
from actlab.tasks.edits.edit import Edit, expression, joined, refuse
from actlab.tasks.edits.layers import CONVOLUTIONS
from actlab.tasks.edits.weights import owner
from actlab.tasks.source import Parts, Supervised
from actlab.tasks.survey import Survey

LISTED = 256  # means and deviations, at most; beyond that, all columns share one


def inputs(found: Survey) -> Tensor | None:
    """What the model is given first, on all the probes that a batch holds as it is."""
    if found.entry is None or not found.entry[1].is_floating_point():
        return None
    given = found.entry[1].cpu()
    same = (
        place
        for place, own in enumerate(tensors_in(found.probes[0]))
        if own.numel() == given.numel() and torch.equal(own.cpu().flatten(), given.flatten())
    )
    if (place := next(same, None)) is None:
        return given
    alike = (tensors_in(batch)[place].cpu() for batch in found.probes)
    shape = tensors_in(found.probes[0])[place].shape[1:]
    return torch.cat([own.reshape(-1, *given.shape[1:]) for own in alike if own.shape[1:] == shape])


def targets(found: Survey) -> Tensor | None:
    ys = [batch[1] for batch in found.probes if found.paired and isinstance(batch[1], Tensor)]
    alike = [y.cpu() for y in ys if y.ndim and y.shape[1:] == ys[0].shape[1:]]
    return torch.cat(alike) if alike else None


def large_targets(found: Survey) -> Tensor | None:
    """As (rows, outputs), if they are numbers that a fresh output layer is far from."""
    y, out = targets(found), found.output
    if y is None or out is None or not y.is_floating_point() or y[0].numel() != out[0].numel():
        return None
    return y.reshape(len(y), -1) if y.square().mean().sqrt() > LARGE else None


def moments(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Shaped to go with `x`. Pixels share theirs, or a corner that is nearly always black would
    become the loudest input."""
    rows = as_rows(x.double(), axis)
    mean, std, spans = rows.mean(0), rows.std(0), rows.amax(0) - rows.amin(0)
    pixels = rows.shape[1] > 4 and (rows.amin(0) == rows.min()).float().mean() > 0.5
    if (pixels and spans.median() > spans.max() / 2) or rows.shape[1] > LISTED:
        mean, std = rows.mean(), rows.std()
    std = torch.where(std > 1e-12 + 1e-7 * mean.abs(), std, 1)
    shape = (-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if mean.numel() > 1 else ()
    rounded = ([float(f"{value:.6g}") for value in own.flatten().tolist()] for own in (mean, std))
    mean, std = (torch.tensor(own, dtype=torch.float64).view(shape) for own in rounded)
    return mean, std


def _literal(name: str, values: Tensor) -> str:
    shape = f".view({', '.join(map(str, values.shape))})" * (values.ndim > 1)
    listed = values.flatten().tolist() if values.ndim else values.item()
    return f"{name} = torch.tensor({listed}){shape}"


def _standardised(mean: Tensor, std: Tensor, module: nn.Module, args: tuple) -> tuple:
    return (args[0] - mean.to(args[0])) / std.to(args[0]), *args[1:]


def _rescaled(mean: Tensor, std: Tensor, module: nn.Module, args: tuple, y: Tensor) -> Tensor:
    return y * std.to(y) + mean.to(y)


def normalize(task: TaskSettings, found: Survey) -> Edit:
    """Inside the model, which goes on taking and giving the numbers that it did."""
    if not task.normalize:
        return Edit()
    edits = []
    if found.entry and (x := inputs(found)) is not None and x.ndim and x.numel() > 1:
        first = owner(found, found.applied[0]) if found.applied else None
        channels = x.ndim > 3 or (x.ndim == 3 and isinstance(first, CONVOLUTIONS))
        path, (mean, std) = found.entry[0], moments(x, 1 if channels else -1)
        hook = partial(_standardised, mean, std)
        lines = [
            _literal("_x_mean", mean),
            _literal("_x_std", std),
            f"{expression(found.model, path)}.register_forward_pre_hook(",
            "    lambda _, x, m=_x_mean, s=_x_std: ((x[0] - m.to(x[0])) / s.to(x[0]), *x[1:])",
            ")",
        ]
        edits.append(
            Edit(
                lambda parts: parts.model.get_submodule(path).register_forward_pre_hook(hook),
                "\n".join(lines),
            )
        )
    if (y := large_targets(found)) is not None and found.output is not None:
        y_mean, y_std = moments(y if y.shape[1:] == found.output.shape[1:] else y.view(-1, 1), -1)
        lines = [
            _literal("_y_mean", y_mean),
            _literal("_y_std", y_std),
            "model.register_forward_hook(",
            "    lambda _, x, y, m=_y_mean, s=_y_std: y * s.to(y) + m.to(y)",
            ")",
        ]
        rescale = partial(_rescaled, y_mean, y_std)
        edits.append(
            Edit(lambda parts: parts.model.register_forward_hook(rescale), "\n".join(lines))
        )
    if not edits:
        raise refuse("normalize", "the model's first argument is not a tensor of real numbers")
    return joined(edits)


def _by_last_axis(ignored: int, output: Tensor, target: Tensor) -> Tensor:
    classes = target.flatten().long()
    return functional.cross_entropy(output.flatten(0, -2), classes, ignore_index=ignored)


def _alike(function: str, output: Tensor, target: Tensor) -> Tensor:
    return getattr(functional, function)(output, target.reshape(output.shape).to(output))


def _check_classes(classes: Tensor, count: int) -> None:
    """On CUDA, a class that has no output fails an assert that the process does not survive."""
    if ((classes < 0) | (classes >= count)).any():
        raise refuse("loss", f"the targets are not all classes from 0 to {count - 1}")


def _usual_loss(found: Survey, out: Tensor, ys: Tensor) -> tuple[Callable, str]:
    """The function, and its call in `torch.nn.functional`."""
    y, (written, options) = found.probes[0][1], found.loss
    if out.numel() == y.numel():
        one_hot = out.ndim == 2 and out.shape[1] > 1 and ((ys.sum(-1) - 1).abs() < 1e-4).all()
        binary = "binary" in written or (is_binary(ys) and "mse" not in written)
        name = "binary_cross_entropy_with_logits" if binary else "mse_loss"
        if one_hot and ys.min() >= 0:  # a watched loop may have made these rows out of classes
            code = "cross_entropy(output, target.to(output) if target.ndim > 1 else target)"
            return partial(_alike, "cross_entropy"), code
        return partial(_alike, name), f"{name}(output, target.reshape(output.shape).to(output))"
    if not (ys % 1).any() and out.shape[:-1].numel() == y.numel():
        ignored = options.get("ignore_index", -100)
        _check_classes(ys[ys != ignored], out.shape[-1])
        extra = f", ignore_index={ignored}" * (ignored != -100)
        code = f"cross_entropy(output.flatten(0, -2), target.flatten().long(){extra})"
        return partial(_by_last_axis, ignored), code
    if y.dtype == torch.int64 and y.shape == (len(out), *out.shape[2:]):
        _check_classes(ys[ys != -100], out.shape[1])
        return functional.cross_entropy, "cross_entropy(output, target)"
    shapes = f"{tuple(out.shape)} and {tuple(y.shape)}"
    raise refuse("loss", f"no usual loss takes outputs and targets of shapes {shapes}")


def loss(task: TaskSettings, found: Survey) -> Edit:
    """The usual loss for these outputs and targets. Classes are taken to come as logits."""
    if not found.paired or found.output is None or (ys := targets(found)) is None:
        raise refuse("loss", "it is worked out inside `step`, or not from one output and a target")
    function, code = _usual_loss(found, found.output, ys)
    if task.loss != "auto" and str(task.loss) not in code:
        raise refuse("loss", f"these targets call for {code.partition('(')[0]}")

    def apply(parts: Parts) -> None:
        parts.step = Supervised(function)

    return Edit(
        apply,
        f"def loss_fn(output, target):  # in place of your loss\n    return nn.functional.{code}",
    )
