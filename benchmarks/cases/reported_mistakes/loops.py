"""Reported mistakes in the training loop or its wiring. The labels are model-labelled."""

import copy

import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.cases.records import FIRST_SET, SECOND_SET, ReportedMistake
from benchmarks.cases.reported_mistakes.parts import (
    ConvNet,
    Transformer,
    above,
    accuracy,
    digits,
    epochs,
    evaluate,
    images,
    loader,
    loop,
    masks,
    mlp,
    r2,
    sampled,
    sentences,
    surface,
)


def cleared_before_the_step(fixed=False):
    """The gradients are cleared between the backward pass and the step.

    https://github.com/Tony-Y/pytorch_warmup/issues/12
    """
    x, y = images()
    model = ConvNet()
    optimizer = AdamW(model.parameters(), 5e-3)
    warmup = LambdaLR(optimizer, lambda step: min(1, (step + 1) / 30))

    def train():
        for inputs, labels in epochs(x, y, 8):
            F.cross_entropy(model(inputs), labels).backward()
            if not fixed:
                optimizer.zero_grad()
            optimizer.step()
            warmup.step()
            if fixed:
                optimizer.zero_grad()
        return evaluate(model, accuracy, x, y)

    return model, optimizer, train


def copied_after_the_optimizer(fixed=False):
    """The model is deep-copied, and the optimizer does not hold the copy's weights.

    https://github.com/skorch-dev/skorch/issues/317
    """
    x, y = surface()
    original = mlp(6, 48, 1)
    model = copy.deepcopy(original)
    optimizer = SGD((model if fixed else original).parameters(), 0.03, 0.9)
    return loop(model, optimizer, epochs(x, y, 20), nn.MSELoss(), r2, (x, y))


def schedule_too_short(fixed=False):
    """A linear decay is told of far fewer steps than are run, and the rate stays at 0 after them.

    https://github.com/determined-ai/determined/pull/711
    """
    (x, y), model = sentences(), Transformer()
    optimizer = AdamW(model.parameters(), 3e-3)
    total = 300 if fixed else 8
    schedule = LambdaLR(optimizer, lambda step: max(0, 1 - step / total))

    def train():
        for tokens, labels in sampled(x, y, 300, 32):
            F.cross_entropy(model(tokens), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            model.zero_grad()
        return evaluate(model, accuracy, x, y)

    return model, optimizer, train


def features_detached(fixed=False):
    """A wrapper hands on a detached copy of the encoder's output, so only the head learns.

    https://github.com/lucidrains/CoCa-pytorch/issues/6
    """

    class Net(Transformer):
        def forward(self, x):
            features = self.blocks(self.embed(x)).clone()
            return self.head((features if fixed else features.detach())[:, 0])

    (x, y), model = sentences(), Net()
    optimizer = Adam(model.parameters(), 3e-3)
    return loop(model, optimizer, epochs(x, y, 8, 32), F.cross_entropy, accuracy, (x, y))


def cleared_once_an_epoch(fixed=False):
    """The gradients are cleared at the start of each epoch, not of each batch.

    https://github.com/pytorch/pytorch/issues/47175
    """
    x, y = digits()
    model = mlp(64, 64, 32, 10)
    optimizer = SGD(model.parameters(), 0.03, 0.9)

    def train():
        for _ in range(6):
            optimizer.zero_grad()
            for inputs, labels in loader(x, y, 16):
                if fixed:
                    optimizer.zero_grad()
                F.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
        return evaluate(model, accuracy, x, y)

    return model, optimizer, train


def layer_built_in_forward(fixed=False):
    """The decoder is built inside `forward`, so every call has a new, untrained one.

    https://github.com/gupta-abhay/setr-pytorch/issues/4
    """

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Conv2d(1, 8, 3, padding=1)
            self.decoder = nn.Conv2d(8, 1, 1) if fixed else None

        def forward(self, x):
            decoder = self.decoder if fixed else nn.Conv2d(8, 1, 1)
            return decoder(F.gelu(self.encoder(x)))

    (x, y), model = masks(), Net()
    optimizer = Adam(model.parameters(), 1e-2)
    return loop(model, optimizer, sampled(x, y, 250, 32), nn.BCEWithLogitsLoss(), above(0), (x, y))


def step_outside_the_batches(fixed=False):
    """The step is indented one level too little, so only each epoch's last batch is used.

    https://github.com/XinyiYS/Gradient-Driven-Rewards-to-Guarantee-Fairness-in-Collaborative-Machine-Learning/pull/3
    """
    x, y = digits()
    model = mlp(64, 64, 10, act=nn.Tanh).append(nn.LogSoftmax(1))
    optimizer = SGD(model.parameters(), 0.15)

    def train():
        for _ in range(8):
            for inputs, labels in loader(x, y, 32):
                optimizer.zero_grad()
                F.nll_loss(model(inputs), labels).backward()
                if fixed:
                    optimizer.step()
            if not fixed:
                optimizer.step()
        return evaluate(model, accuracy, x, y)

    return model, optimizer, train


def accumulation_outlasts_the_epoch(fixed=False):
    """Gradients accumulate over more batches than an epoch has, so the step is never reached.

    https://github.com/huggingface/transformers/issues/2995
    """
    x, y = sentences(192)
    model = nn.Sequential(nn.EmbeddingBag(60, 16), mlp(16, 32, 6, act=nn.GELU))
    optimizer = AdamW(model.parameters(), 1e-2)
    batches, every = loader(x, y, 32), 8

    def train():
        for _ in range(60):
            for n, (tokens, labels) in enumerate(batches, 1):
                (F.cross_entropy(model(tokens), labels) / every).backward()
                if n % every == 0 or (fixed and n == len(batches)):
                    optimizer.step()
                    model.zero_grad()
        return evaluate(model, accuracy, x, y)

    return model, optimizer, train


CASES = (
    ReportedMistake(cleared_before_the_step, FIRST_SET, verdicts={"broken_loop"}),
    ReportedMistake(copied_after_the_optimizer, FIRST_SET, verdicts={"broken_loop"}),
    ReportedMistake(schedule_too_short, FIRST_SET, verdicts={"broken_loop"}),
    ReportedMistake(features_detached, FIRST_SET, verdicts={"broken_loop"}),
    ReportedMistake(cleared_once_an_epoch, SECOND_SET, verdicts={"broken_loop"}),
    ReportedMistake(layer_built_in_forward, SECOND_SET, verdicts={"broken_loop"}),
    ReportedMistake(step_outside_the_batches, SECOND_SET, verdicts={"broken_loop"}),
    ReportedMistake(accumulation_outlasts_the_epoch, SECOND_SET, verdicts={"broken_loop"}),
)
