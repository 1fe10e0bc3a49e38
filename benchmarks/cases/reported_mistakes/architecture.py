"""Reported mistakes in a model's layers or its output activation. The labels are model-labelled."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam

from benchmarks.cases.records import FIRST_SET, SECOND_SET, ReportedMistake
from benchmarks.cases.reported_mistakes.parts import (
    ConvNet,
    above,
    accuracy,
    digits,
    epochs,
    images,
    loop,
    masks,
    mlp,
    r2,
    rings,
    sampled,
    segmenter,
    surface,
)


def layer_norm_of_one_feature(fixed=False):
    """Layer norm over a single feature turns every input into the same value.

    https://github.com/ZiyaoLi/fast-kan/issues/7
    """
    x = torch.linspace(-1, 1, 200)[:, None]
    y = (4 * x).sin()
    model = nn.Sequential(
        nn.Identity() if fixed else nn.LayerNorm(1), *mlp(1, 32, 32, 1, act=nn.SiLU)
    )
    return loop(model, Adam(model.parameters(), 1e-2), [(x, y)] * 400, F.mse_loss, r2, (x, y))


def rectified_reconstruction(fixed=False):
    """An autoencoder whose output cannot be negative is given standardised images.

    https://github.com/mikesj-public/convolutional_autoencoder/pull/9
    """
    x, _ = images()
    x = x if fixed else (x - x.mean()) / x.std()
    model = nn.Sequential(
        nn.Conv2d(1, 8, 4, 2, 1),
        nn.ReLU(),
        nn.ConvTranspose2d(8, 8, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(8, 1, 1),
        nn.ReLU(),
    )
    nn.init.constant_(model[-2].bias, 0.1)
    return loop(
        model, Adam(model.parameters(), 3e-3), sampled(x, x, 300, 32), F.mse_loss, r2, (x, x)
    )


def softmax_before_cross_entropy(fixed=False):
    """The classifier ends in a softmax, and the loss applies another.

    https://github.com/NaJaeMin92/pytorch-DANN/issues/7
    """
    x, y = images()
    model = ConvNet() if fixed else nn.Sequential(ConvNet(), nn.Softmax(1))
    optimizer = SGD(model.parameters(), 0.02, 0.9)
    return loop(model, optimizer, epochs(x, y, 10, 32), nn.CrossEntropyLoss(), accuracy, (x, y))


def vgg_without_batch_norm(fixed=False):
    """Batch norm is taken out of a deep plain CNN that keeps the default initialisation.

    https://github.com/kuangliu/pytorch-cifar/issues/28
    """
    x, y = images()
    model = nn.Sequential()
    for n in range(9):
        model.append(nn.Conv2d(12 if n else 1, 12, 3, padding=1))
        model.extend([*([nn.BatchNorm2d(12)] if fixed else []), nn.ReLU(inplace=True)])
        model.extend([nn.MaxPool2d(2)] if n in (1, 4) else [])
    model.extend([nn.Flatten(), nn.Linear(48, 10)])
    optimizer = SGD(model.parameters(), 0.03, 0.9, weight_decay=5e-4)
    return loop(model, optimizer, sampled(x, y, 300, 32), F.cross_entropy, accuracy, (x, y))


def leak_of_true(fixed=False):
    """`LeakyReLU(True)` is meant to work in place, but sets the slope to 1.

    https://github.com/PantoMatrix/PantoMatrix/issues/52
    """
    x, y = surface()
    model = mlp(
        6, 48, 48, 1, act=lambda: nn.LeakyReLU(inplace=True) if fixed else nn.LeakyReLU(True)
    )
    return loop(
        model, Adam(model.parameters(), 3e-3), epochs(x, y, 20), F.smooth_l1_loss, r2, (x, y)
    )


def softmax_of_one_channel(fixed=False):
    """A mask of one channel ends in a softmax, which is always 1.

    https://github.com/AyanKumarBhunia/Deep-One-Shot-Logo-Retrieval/issues/7
    """
    x, y = masks()
    model = segmenter().append(nn.Sigmoid() if fixed else nn.Softmax(1))
    optimizer = Adam(model.parameters(), 1e-2)
    return loop(model, optimizer, sampled(x, y, 250, 32), nn.BCELoss(), above(0.5), (x, y))


def squashed_regression(fixed=False):
    """The hidden layers' tanh also follows the last layer of a regression.

    https://github.com/UC-IIC2613/Syllabus/issues/208
    """
    x, y = surface()
    y, model = 4 + 1.5 * y, mlp(6, 32, 32, 1, act=nn.Tanh)
    if not fixed:
        model.append(nn.Tanh())
    return loop(model, Adam(model.parameters(), 1e-2), epochs(x, y, 25), nn.MSELoss(), r2, (x, y))


def argmax_between_two_networks(fixed=False):
    """A second network is fed the first one's argmax, so the first gets no gradient.

    https://github.com/pytorch/pytorch/issues/1339
    """

    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = mlp(64, 48, 32), mlp(32, 32, 10)

        def forward(self, x):
            scores = self.first(x)
            return self.second(
                scores.softmax(1) if fixed else F.one_hot(scores.argmax(1), 32).float()
            )

    (x, y), model = digits(), Chain()
    optimizer = Adam(model.parameters(), 3e-3)
    return loop(model, optimizer, sampled(x, y, 700), F.cross_entropy, accuracy, (x, y))


def layers_without_activations(fixed=False):
    """Three dense layers follow each other with nothing between them.

    https://github.com/aymericdamien/TensorFlow-Examples/issues/270
    """

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc2, self.fc3 = nn.Linear(2, 32), nn.Linear(32, 32), nn.Linear(32, 2)

        def forward(self, x):
            for layer in (self.fc1, self.fc2):
                x = torch.relu(layer(x)) if fixed else layer(x)
            return self.fc3(x)

    data, model = rings(), Net()
    return loop(
        model, Adam(model.parameters(), 1e-2), [data] * 300, F.cross_entropy, accuracy, data
    )


CASES = (
    ReportedMistake(layer_norm_of_one_feature, FIRST_SET, verdicts={"collapse"}),
    ReportedMistake(rectified_reconstruction, FIRST_SET, verdicts={"output_activation"}),
    ReportedMistake(
        softmax_before_cross_entropy, FIRST_SET, verdicts={"output_activation", "wrong_loss"}
    ),
    ReportedMistake(vgg_without_batch_norm, FIRST_SET, verdicts={"vanishing_gradients"}),
    ReportedMistake(leak_of_true, FIRST_SET, verdicts={"no_nonlinearity"}),
    ReportedMistake(softmax_of_one_channel, SECOND_SET, verdicts={"output_activation"}),
    ReportedMistake(squashed_regression, SECOND_SET, verdicts={"output_activation"}),
    ReportedMistake(
        argmax_between_two_networks, SECOND_SET, verdicts={"no_gradient", "broken_loop"}
    ),
    ReportedMistake(layers_without_activations, SECOND_SET, verdicts={"no_nonlinearity"}),
)
