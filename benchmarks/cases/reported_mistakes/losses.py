"""Reported mistakes in the loss. The labels are model-labelled."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop

from benchmarks.cases.records import FIRST_SET, SECOND_SET, ReportedMistake
from benchmarks.cases.reported_mistakes.parts import (
    above,
    accuracy,
    digits,
    epochs,
    evaluate,
    loop,
    masks,
    matches,
    mlp,
    r2,
    sampled,
    segmenter,
    surface,
    tumours,
)


def missing_targets_times_mask(fixed=False):
    """Missing targets are NaN, and the loss multiplies them by a mask, which leaves them NaN.

    https://github.com/INRIA/geoarches/pull/88
    """
    x, truth = surface()
    y = truth.masked_fill(torch.rand_like(truth) < 0.1, torch.nan)
    model = mlp(6, 48, 48, 1, act=nn.GELU)

    def loss(out, target):
        known = target.isfinite()
        error = torch.where(known, out - target, 0) if fixed else (out - target) * known
        return error.square().sum() / known.sum()

    return loop(model, AdamW(model.parameters(), 3e-3), sampled(x, y, 400), loss, r2, (x, truth))


def column_minus_row(fixed=False):
    """A hand-written squared error takes targets of shape (n,) from outputs of shape (n, 1).

    https://github.com/manzilzaheer/DeepSets/pull/2
    """
    x, y = surface()
    y = y.flatten()
    model = mlp(6, 48, 48, 1, act=nn.ELU)

    def loss(out, target):
        return (((out.squeeze(1) if fixed else out) - target) ** 2).mean()

    return loop(model, Adam(model.parameters(), 5e-3), sampled(x, y, 400, 128), loss, r2, (x, y))


def dice_without_minus(fixed=False):
    """The Dice overlap is minimised instead of its negative.

    https://github.com/IAmSuyogJadhav/3d-mri-brain-tumor-segmentation-using-autoencoder-regularization/issues/7
    """
    x, y = masks()
    model = segmenter().append(nn.Sigmoid())

    def loss(p, mask):
        overlap = 2 * (p * mask).sum() / (p.square().sum() + mask.square().sum() + 1e-8)
        return -overlap if fixed else overlap

    optimizer = Adam(model.parameters(), 1e-2)
    return loop(model, optimizer, sampled(x, y, 250, 16), loss, above(0.5), (x, y))


def reshaped_not_permuted(fixed=False):
    """Scores of shape (batch, class, frame) are reshaped to rows of classes without a permute.

    https://github.com/weirme/FCSN/issues/32
    """
    x = torch.randn(600, 4, 16)
    y = (x[:, 0] + x[:, 1].abs() > 0.8).long()
    model = nn.Sequential(nn.Conv1d(4, 16, 3, padding=1), nn.ReLU(), nn.Conv1d(16, 2, 1))

    def loss(out, target):
        logs = out.log_softmax(1)
        return F.nll_loss((logs.mT if fixed else logs).reshape(-1, 2), target.flatten())

    optimizer = SGD(model.parameters(), 0.05, 0.9)
    return loop(model, optimizer, epochs(x, y, 10, 20), loss, accuracy, (x, y))


def hardest_triplets(fixed=False):
    """Mining only the hardest triplets, with some labels wrong, draws all embeddings to a point.

    https://github.com/VisualComputingInstitute/triplet-reid/issues/4
    """
    x, truth = digits()
    y = torch.where(torch.rand(len(x)) < 0.1, torch.randint_like(truth, 10), truth)
    model = mlp(64, 64, 16)

    def loss(out, labels):
        distance, same = torch.cdist(out, out), labels[:, None] == labels
        if fixed:
            gaps = distance[:, :, None] - distance[:, None, :]
            valid = same[:, :, None] & ~same[:, None, :]
            return (F.softplus(gaps) * valid).sum() / valid.sum()
        nearest = distance.masked_fill(same, 1e6).amin(1)
        return F.softplus((distance * same).amax(1) - nearest).mean()

    optimizer = Adam(model.parameters(), 3e-3)
    return loop(
        model, optimizer, sampled(x, y, 600, 64), loss, matches(3.2), (x[:500], truth[:500])
    )


def sign_in_the_loss(fixed=False):
    """A loss on the direction of change passes the output through `sign`, which has no slope.

    https://github.com/snap-stanford/GEARS/issues/86
    """
    x, y = tumours()
    y, model = 2 * y - 1, mlp(30, 32, 1)

    def loss(out, direction):
        return ((out.tanh() if fixed else out.sign()) - direction).square().mean()

    return loop(model, Adam(model.parameters(), 1e-3), epochs(x, y, 20, 32), loss, above(0), (x, y))


def root_of_zero_distance(fixed=False):
    """A contrastive loss takes the square root of the distance between two equal rows.

    https://github.com/adambielski/siamese-triplet/issues/18
    """
    x, y = digits()
    model = mlp(64, 64, 8, act=nn.PReLU)
    optimizer = Adam(model.parameters(), 3e-3)

    def train():
        for _ in range(500):
            a, b = torch.randint(len(x), (2, 64))
            squared = (model(x[a]) - model(x[b])).square().sum(1)
            distance = (squared + (1e-9 if fixed else 0)).sqrt()
            same = (y[a] == y[b]).float()
            loss = (same * squared + (1 - same) * F.relu(1 - distance).square()).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return evaluate(model, matches(0.7), x[:500], y[:500])

    return model, optimizer, train


def masks_of_255(fixed=False):
    """Binary cross-entropy is given masks of 0 and 255, and goes far below zero.

    https://github.com/milesial/Pytorch-UNet/issues/84
    """
    x, mask = masks()
    y, model = mask if fixed else 255 * mask, segmenter()
    optimizer = RMSprop(model.parameters(), 3e-3)
    return loop(model, optimizer, epochs(x, y, 5, 32), nn.BCEWithLogitsLoss(), above(0), (x, mask))


def loss_arguments_swapped(fixed=False):
    """A hand-written cross-entropy expects the labels first and is given the logits first.

    https://github.com/isaaccorley/detcon-pytorch/issues/1
    """
    x, y = digits()
    model = mlp(64, 64, 10)

    def entropy(labels, logits):
        return -(labels * logits.log_softmax(1)).sum(1).mean()

    def loss(out, target):
        labels = F.one_hot(target, 10).float()
        return entropy(labels, out) if fixed else entropy(out, labels)

    optimizer = SGD(model.parameters(), 0.05, 0.9)
    return loop(model, optimizer, sampled(x, y, 400), loss, accuracy, (x, y))


def summed_divergence_mean_error(fixed=False):
    """A VAE sums its KL term but averages its error, and decodes every row to the mean.

    https://github.com/zdebruine/MMVAE/pull/19
    """

    class VAE(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(64, 96, 64), mlp(32, 96, 64)

        def forward(self, x):
            mean, logvar = self.encoder(x).chunk(2, 1)
            self.kl = (mean.square() + logvar.exp() - logvar - 1) / 2
            noise = (logvar / 2).exp() * torch.randn_like(mean) if self.training else 0
            return self.decoder(mean + noise)

    (x, _), model = digits(), VAE()

    def loss(out, target):
        if fixed:
            return F.mse_loss(out, target, reduction="sum") / len(out) + model.kl.mean()
        return F.mse_loss(out, target) + model.kl.sum()

    return loop(model, Adam(model.parameters(), 5e-3), sampled(x, x, 1200), loss, r2, (x, x))


CASES = (
    ReportedMistake(missing_targets_times_mask, FIRST_SET, verdicts={"bad_data", "wrong_loss"}),
    ReportedMistake(column_minus_row, FIRST_SET, verdicts={"wrong_loss"}),
    ReportedMistake(dice_without_minus, FIRST_SET, verdicts={"wrong_loss"}),
    ReportedMistake(reshaped_not_permuted, FIRST_SET, verdicts={"wrong_loss"}),
    ReportedMistake(hardest_triplets, FIRST_SET, verdicts={"collapse"}),
    ReportedMistake(sign_in_the_loss, FIRST_SET, verdicts={"no_gradient", "wrong_loss"}),
    ReportedMistake(root_of_zero_distance, SECOND_SET, verdicts={"wrong_loss"}),
    ReportedMistake(masks_of_255, SECOND_SET, verdicts={"wrong_loss", "unscaled_data"}),
    ReportedMistake(loss_arguments_swapped, SECOND_SET, verdicts={"wrong_loss"}),
    ReportedMistake(
        summed_divergence_mean_error,
        SECOND_SET,
        verdicts={"collapse", "wrong_loss", "over_regularised"},
    ),
)
