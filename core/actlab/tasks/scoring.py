"""A model's loss and score on held-out batches, whatever its step does with its outputs."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from actlab.capture.tensors import as_rows, subsample, tensors_in
from actlab.measure.baselines import is_binary
from actlab.measure.task import score_of
from actlab.probe.losses import ENTRIES, LOSSES
from actlab.tasks.batches import Batch, examples
from actlab.tasks.source import Parts, Source

Pair = tuple[Tensor, Tensor]  # guesses and targets: classes (rows,), or numbers (rows, outputs)


class Predictions(TorchFunctionMode):
    """Notes what a step gives to one of PyTorch's losses, and what the model returns."""

    def __init__(self) -> None:
        self.scored: tuple[str, Tensor, Tensor, int] | None = None  # with the ignored class
        self.output: Any = None

    def on_output(self, module: nn.Module, args: tuple, output: Any) -> None:
        self.output = output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := getattr(func, "__name__", "")) in LOSSES and self.scored is None:
            prediction, y, *_ = tensors_in((args, kwargs))
            self.scored = name, prediction, y, kwargs.get("ignore_index", -100)
        return func(*args, **kwargs)

    def pairs(self, batch: Batch, *, paired: bool) -> list[Pair | None]:
        """A loss that is written out is taken to be of the output, and of a tensor of the batch."""
        if self.scored:
            return [_pair(*self.scored)]
        outputs, ys = tensors_in(self.output)[:1], tensors_in(batch[1] if paired else batch)
        return [_pair("", output, y, -100) for output in outputs for y in ys]


def _pair(loss: str, prediction: Tensor, y: Tensor, ignored: int) -> Pair | None:
    if not (prediction.ndim and y.numel() and prediction.is_floating_point()):
        return None
    prediction = prediction.float()
    if prediction.numel() == y.numel():
        y = y.reshape(prediction.shape).float()
        one_hot = y.ndim == 2 and y.shape[1] > 1 and is_binary(y) and (y.sum(1) == 1).all()
        if one_hot or (loss == "cross_entropy" and y.ndim > 1):
            return prediction.argmax(1).flatten(), y.argmax(1).flatten()
        logits = "logits" in loss or (
            not loss and not 0 <= prediction.min() <= prediction.max() <= 1
        )
        if is_binary(y) and (not loss or "binary" in loss):
            return (prediction > (0 if logits else 0.5)).flatten().long(), y.flatten().long()
        prediction = prediction.sigmoid() if "logits" in loss else prediction
        axis = 1 if y.ndim > 3 else -1
        both = (as_rows(own if own.ndim > 1 else own[:, None], axis) for own in (prediction, y))
        return subsample(next(both), ENTRIES), subsample(next(both), ENTRIES)
    axis = min(1, prediction.ndim - 1) if loss else -1
    if prediction.numel() != y.numel() * prediction.shape[axis] or y.is_floating_point():
        return None
    real = y.flatten() != ignored
    return prediction.argmax(axis).flatten()[real], y.flatten()[real].long()


def validate(parts: Parts, source: Source, batches: Iterable[Batch]) -> dict[str, float]:
    """In eval mode. `classes` says whether the score is an accuracy, and `own` is the user's."""
    pairs, losses, own, rows = [], 0.0, 0.0, 0
    modes = {module: module.training for module in parts.model.modules()}
    parts.model.eval()
    try:
        for batch in batches:
            seen = Predictions()
            with torch.no_grad(), parts.model.register_forward_hook(seen.on_output):
                with seen:
                    loss = parts.step(parts.model, batch)
                pairs.append(seen.pairs(batch, paired=source.paired))
                if source.score:
                    given = (seen.output, batch[1]) if source.paired else (parts.model, batch)
                    own += float(source.score(*given)) * examples(batch)
            losses, rows = losses + float(loss) * examples(batch), rows + examples(batch)
    finally:
        for module, training in modes.items():
            module.training = training
    found = {"val_loss": losses / rows, "val_rows": rows}
    found |= {"own": own / rows} if source.score else {}
    # Of several tensors that could be the target, it is the one that the outputs follow best.
    scores = list(filter(None, map(_score, zip(*pairs, strict=False))))
    found |= max(scores, key=lambda own: own["val_score"] - own["val_constant_score"], default={})
    return found | ({"val_score": math.nan} if scores and not math.isfinite(losses) else {})


def _score(pairs: Iterable[Pair | None]) -> dict[str, float]:
    """Accuracy or R², of the pairs that are like the first."""
    known = [pair for pair in pairs if pair and len(pair[1])]
    kinds = [(y.shape[1:], y.dtype) for _, y in known]
    if not (alike := [pair for pair, kind in zip(known, kinds, strict=True) if kind == kinds[0]]):
        return {}
    guesses, y = (torch.cat(side).cpu() for side in zip(*alike, strict=True))
    if y.is_floating_point():
        return {"val_score": score_of(guesses, y), "val_constant_score": 0.0}
    return {
        "val_score": float((guesses == y).double().mean()),
        "val_constant_score": float(y.unique(return_counts=True)[1].max() / len(y)),
        "classes": max(int(y.max()), 1) + 1,
    }
