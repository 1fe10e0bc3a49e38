"""Reported mistakes of too much or too little regularisation. The labels are model-labelled."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam

from benchmarks.cases.records import FIRST_SET, SECOND_SET, ReportedMistake
from benchmarks.cases.reported_mistakes.parts import (
    above,
    accuracy,
    digits,
    evaluate,
    fit,
    loop,
    mlp,
    r2,
    rings,
    sampled,
    weighted,
)


def weight_penalty_in_the_loss(fixed=False):
    """An L1 penalty on the weights of a small network outweighs the error.

    https://github.com/tensorflow/playground/issues/94
    """
    x, y = rings()
    y, model = 2.0 * y[:, None] - 1, mlp(2, 8, 8, 8, 1, act=nn.Tanh)

    def loss(out, target):
        penalty = sum(layer.weight.abs().sum() for layer in weighted(model))
        return F.mse_loss(out, target) / 2 + (1e-4 if fixed else 0.1) * penalty

    optimizer = SGD(model.parameters(), 0.03, 0.9)
    return loop(model, optimizer, sampled(x, y, 800, 32), loss, above(0), (x, y))


def dropout_in_every_layer(fixed=False):
    """A network of four hidden layers learns without dropout, and not with it after each.

    https://github.com/mdenil/dropout/issues/13
    """
    x, y = digits()
    model = mlp(64, 64, 24, 12, 12, 10, dropout=0 if fixed else 0.5)
    optimizer = SGD(model.parameters(), 0.05, 0.9)
    return loop(model, optimizer, sampled(x, y, 800), F.cross_entropy, accuracy, (x, y))


def augmentation_has_no_effect(fixed=False):
    """A bug leaves the few training rows unaugmented, and the network memorises them.

    https://github.com/eiriniar/gleason_CNN/issues/1
    """

    def shifted(rows):
        return rows.gather(1, (torch.arange(96) + torch.randint(96, (len(rows), 1))) % 96)

    y = torch.arange(424) % 3
    x = shifted(torch.randn(3, 96)[y]) + 0.2 * torch.randn(424, 96)
    validation, model = (x[24:], y[24:]), mlp(96, 128, 3)
    optimizer = Adam(model.parameters(), 3e-3)

    def batches():
        for rows, labels in sampled(x[:24], y[:24], 50):
            augmented = shifted(rows)
            yield augmented if fixed else rows, labels

    def train(log=None):
        for _ in range(12):
            fit(model, optimizer, batches(), F.cross_entropy)
            score = evaluate(model, accuracy, *validation)
            if log:
                log(val_loss=evaluate(model, F.cross_entropy, *validation), val_score=score)
        return score

    return model, optimizer, train


def activity_penalty(fixed=False):
    """An L1 penalty summed over a batch's codes outweighs the mean reconstruction error.

    https://github.com/keras-team/keras/issues/5414
    """
    x, _ = digits()
    encoder, decoder = nn.Linear(64, 32), nn.Linear(32, 64)
    model = nn.Sequential(encoder, nn.ReLU(), decoder, nn.Sigmoid())
    optimizer = Adam(model.parameters(), 1e-2)

    def train():
        for batch, _ in sampled(x, x, 500, 256):
            code = model[:2](batch)
            error = F.binary_cross_entropy(model[2:](code), batch)
            optimizer.zero_grad()
            (error + (1e-8 if fixed else 1e-4) * code.abs().sum()).backward()
            optimizer.step()
        return evaluate(model, r2, x, x)

    return model, optimizer, train


def tiny_training_set(fixed=False):
    """A large network is trained on a very small set, and learns it by heart.

    https://github.com/liuch37/sar-pytorch/issues/4
    """
    x = torch.randn(6500, 24)
    y = (x[:, 0] * x[:, 1] > 0).long()
    rows, validation = slice(6000 if fixed else 60), (x[6000:], y[6000:])
    model = mlp(24, 128, 64, 2)
    optimizer = Adam(model.parameters(), 3e-3)

    def train(log=None):
        for _ in range(12):
            fit(model, optimizer, sampled(x[rows], y[rows], 50), F.cross_entropy)
            score = evaluate(model, accuracy, *validation)
            if log:
                log(val_loss=evaluate(model, F.cross_entropy, *validation), val_score=score)
        return score

    return model, optimizer, train


CASES = (
    ReportedMistake(weight_penalty_in_the_loss, FIRST_SET, verdicts={"over_regularised"}),
    ReportedMistake(dropout_in_every_layer, FIRST_SET, verdicts={"over_regularised"}),
    ReportedMistake(augmentation_has_no_effect, FIRST_SET, verdicts={"overfitting"}),
    ReportedMistake(activity_penalty, SECOND_SET, verdicts={"over_regularised"}),
    ReportedMistake(tiny_training_set, SECOND_SET, verdicts={"overfitting"}),
)
