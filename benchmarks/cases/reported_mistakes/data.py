"""Reported mistakes in the data, or in how it is scaled. The labels are model-labelled."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW

from benchmarks.cases.records import FIRST_SET, SECOND_SET, ReportedMistake
from benchmarks.cases.reported_mistakes.parts import (
    ConvNet,
    above,
    accuracy,
    digits,
    epochs,
    evaluate,
    fit,
    images,
    loop,
    masks,
    mlp,
    r2,
    sampled,
    segmenter,
    standard,
    surface,
    tones,
)


def shuffled_apart(fixed=False):
    """Inputs and labels are each shuffled in an order of their own.

    https://github.com/mlcommons/GaNDLF/pull/870
    """
    x, y = images()
    model = ConvNet()
    optimizer = Adam(model.parameters(), 3e-3)

    def train():
        for _ in range(10):
            order = torch.randperm(len(x))
            labels = y[order if fixed else torch.randperm(len(y))]
            batches = zip(x[order].split(64), labels.split(64), strict=True)
            fit(model, optimizer, batches, F.cross_entropy)
        return evaluate(model, accuracy, x, y)

    return model, optimizer, train


def divided_by_zero_maximum(fixed=False):
    """Each feature is divided by its maximum, which for some is 0.

    https://github.com/evandowning/deepreflect/issues/11
    """
    x, _ = digits()
    top = x.amax(0)
    x = x / (top.where(top > 0, 1) if fixed else top)
    model = mlp(64, 64, 24, 64, 64, act=nn.ELU)
    return loop(model, Adam(model.parameters(), 5e-3), sampled(x, x, 500), F.mse_loss, r2, (x, x))


def prices_in_dollars(fixed=False):
    """Squared error on house prices in the hundreds of thousands overflows under SGD.

    https://github.com/rstudio-conf-2020/dl-keras-tf/issues/9
    """
    x, y = surface()
    prices = 180_000 * (0.3 * y).exp()
    y, model = standard(prices.log()) if fixed else prices, mlp(6, 64, 64, 1)
    return loop(model, SGD(model.parameters(), 0.05), epochs(x, y, 10, 16), F.mse_loss, r2, (x, y))


def scaled_in_integers(fixed=False):
    """Pixels are scaled to [0, 1] inside an integer array, so all become 0.

    https://github.com/keras-team/keras/issues/255
    """
    x, y = images()
    pixels = (x * 240).to(torch.float32 if fixed else torch.int32)
    pixels[:] = pixels / 255
    x, model = pixels.float(), ConvNet()
    optimizer = SGD(model.parameters(), 0.05, 0.9)
    return loop(model, optimizer, epochs(x, y, 10), F.cross_entropy, accuracy, (x, y))


def mask_scaled_like_an_image(fixed=False):
    """The image transform divides the class mask by 255 too, and as integers all are class 0.

    https://github.com/pytorch/vision/issues/2497
    """
    x, mask = masks()
    y = (mask if fixed else mask / 255).long()[:, 0]
    model = segmenter(2)

    def score(out, truth):
        return above(0)(out[:, 1:] - out[:, :1], truth)

    optimizer = Adam(model.parameters(), 1e-2)
    return loop(model, optimizer, epochs(x, y, 4, 32), F.cross_entropy, score, (x, mask))


def silent_clip(fixed=False):
    """Each clip is divided by its peak, and one clip is silent.

    https://github.com/bshall/hifigan/issues/4
    """
    x, y = tones(4000)
    x[0] = 0
    peak = x.abs().amax(2, keepdim=True)
    x = x / (peak.clamp(min=1e-3) if fixed else peak)
    model = nn.Sequential(
        nn.Conv1d(1, 12, 7),
        nn.LeakyReLU(0.1),
        nn.Conv1d(12, 12, 5, 2),
        nn.LeakyReLU(0.1),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(12, 4),
    )
    optimizer = AdamW(model.parameters(), 5e-3)
    return loop(model, optimizer, epochs(x, y, 2, 32), F.cross_entropy, accuracy, (x, y))


def divided_by_255_twice(fixed=False):
    """Images that are already between 0 and 1 are divided by 255 again.

    https://github.com/pkmital/pycadl/pull/5
    """
    x, y = images()
    x, model = x if fixed else x / 255, ConvNet()
    optimizer = Adam(model.parameters(), 2e-3)
    return loop(model, optimizer, sampled(x, y, 300), F.cross_entropy, accuracy, (x, y))


CASES = (
    ReportedMistake(shuffled_apart, FIRST_SET, verdicts={"bad_data"}),
    ReportedMistake(divided_by_zero_maximum, FIRST_SET, verdicts={"bad_data"}),
    ReportedMistake(prices_in_dollars, FIRST_SET, verdicts={"unscaled_data"}),
    ReportedMistake(scaled_in_integers, SECOND_SET, verdicts={"bad_data"}),
    ReportedMistake(mask_scaled_like_an_image, SECOND_SET, verdicts={"bad_data"}),
    ReportedMistake(silent_clip, SECOND_SET, verdicts={"bad_data"}),
    ReportedMistake(divided_by_255_twice, SECOND_SET, verdicts={"unscaled_data"}),
)
