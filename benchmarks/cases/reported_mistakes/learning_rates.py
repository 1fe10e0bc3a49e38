"""Reported mistakes that make the updates too large or too small. The labels are model-labelled."""

import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adadelta, Adam, AdamW

from benchmarks.cases.records import FIRST_SET, SECOND_SET, ReportedMistake
from benchmarks.cases.reported_mistakes.parts import (
    ConvNet,
    Transformer,
    accuracy,
    digits,
    epochs,
    images,
    loop,
    mlp,
    r2,
    ratings,
    sampled,
    sentences,
)


def summed_over_a_large_batch(fixed=False):
    """The loss is summed, so a larger batch multiplies the step.

    https://github.com/jax-ml/jax/pull/3113
    """
    x, y = digits()
    model = mlp(64, 64, 64, 10, act=nn.SiLU)
    loss = nn.CrossEntropyLoss(reduction="mean" if fixed else "sum")
    return loop(
        model, SGD(model.parameters(), 0.3), sampled(x, y, 400, 512), loss, accuracy, (x, y)
    )


def transformer_rate_too_high(fixed=False):
    """At too high a rate a post-norm encoder comes to give one output for every sentence.

    https://github.com/huggingface/transformers/issues/735
    """
    (x, y), model = sentences(), Transformer(3)
    optimizer = AdamW(model.parameters(), 3e-3 if fixed else 0.1)
    return loop(model, optimizer, sampled(x, y, 150, 32), F.cross_entropy, accuracy, (x, y))


def adam_kills_the_rectifiers(fixed=False):
    """Adam at too high a rate, with no schedule, switches off a recommender's dense layers.

    https://cyberinsist.com/blog/debugging-dead-neurons-relu-production-fixes
    """
    x, y = ratings()
    model = nn.Sequential(nn.Embedding(60, 8), nn.Flatten(), *mlp(16, 64, 32, 16, 1))
    optimizer = Adam(model.parameters(), 5e-3 if fixed else 0.3)
    return loop(model, optimizer, sampled(x, y, 600), F.mse_loss, r2, (x, y))


def adadelta_at_adams_rate(fixed=False):
    """Adadelta runs at a rate of 0.001 where it expects 1.

    https://github.com/tensorflow/tensorflow/issues/39083
    """
    (x, y), model = images(), ConvNet()
    optimizer = Adadelta(model.parameters(), 1.0 if fixed else 1e-3)
    return loop(model, optimizer, epochs(x, y, 12), F.cross_entropy, accuracy, (x, y))


CASES = (
    ReportedMistake(summed_over_a_large_batch, FIRST_SET, verdicts={"exploding_gradients"}),
    ReportedMistake(transformer_rate_too_high, SECOND_SET, verdicts={"collapse"}),
    ReportedMistake(adam_kills_the_rectifiers, SECOND_SET, verdicts={"dying_units"}),
    ReportedMistake(adadelta_at_adams_rate, SECOND_SET, verdicts={"slow_learning"}),
)
