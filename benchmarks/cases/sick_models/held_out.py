"""The 64 cases to report on. Do not tune on them."""

from functools import partial

import torch
from torch import nn
from torch.nn import BCELoss, BCEWithLogitsLoss, CrossEntropyLoss, MSELoss, NLLLoss
from torch.optim import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop

from . import data
from .faults import (
    HandBCE,
    HandCrossEntropy,
    Momentum,
    TokenCrossEntropy,
    biases,
    both,
    constant,
    frozen,
    normal,
    only,
    uniform,
)
from .held_out_models import autoencoders as ae
from .held_out_models import feedforward as ff
from .held_out_models import sequence as seq
from .recipe import Recipe, first_output

images, rows = partial(data.digits, data.IMAGE), partial(data.digits, data.ROWS)
windows, frames = partial(data.forecast, 8), partial(data.tones, (8, 4))
noisy_images = partial(data.copied_digits, data.IMAGE, noise=0.15)
centred_digits = partial(data.copied_digits, scale="standard")

net = Recipe("mlp", ff.Net, images, "loader", Adadelta, 1.0, 250, NLLLoss)
stack = Recipe("mlp", ff.Stack, data.spirals, "pair", Momentum, 0.05, 400, CrossEntropyLoss)
cancer = Recipe("mlp", ff.Diagnosis, data.cancer, "loader", Adam, 0.01, 200, BCELoss)
house = Recipe("mlp", ff.PriceModel, data.houses, "list", Adam, 1e-3, 300, MSELoss)
wine = Recipe(
    "mlp", ff.WineModel, data.wine, "pair", SGD, 0.1, 200, partial(HandCrossEntropy, stable=True)
)

lenet = Recipe("cnn", ff.LeNet, images, "loader", Momentum, 0.05, 300, CrossEntropyLoss)
locator = Recipe("cnn", ff.Locator, data.spot_centres, "pair", Adam, 3e-3, 250, nn.SmoothL1Loss)
segmenter = Recipe(
    "cnn",
    ff.Segmenter,
    data.spot_masks,
    "loader",
    Adam,
    5e-3,
    200,
    step=ff.dice_step,
    pack=ff.as_sample,
)
pitch = Recipe("cnn", ff.PitchNet, data.tones, "list", RMSprop, 2e-3, 250, CrossEntropyLoss)

resnet = Recipe("residual", ff.ResNet, images, "loader", Momentum, 0.05, 150, CrossEntropyLoss)
tower = Recipe("residual", ff.Tower, data.friedman, "pair", Momentum, 0.01, 350, MSELoss)
tabular = Recipe(
    "residual", ff.TabularResNet, data.churn, "list", AdamW, 3e-3, 250, BCEWithLogitsLoss
)
tcn = Recipe("residual", ff.TCN, windows, "loader", Adam, 5e-3, 250, MSELoss)

vit = Recipe("transformer", seq.ViT, images, "loader", AdamW, 6e-3, 180, CrossEntropyLoss)
gpt = Recipe("transformer", seq.TinyGPT, data.tags, "list", AdamW, 6e-3, 180, TokenCrossEntropy)
review = Recipe(
    "transformer",
    seq.ReviewEncoder,
    data.reviews,
    "loader",
    Adam,
    3e-3,
    150,
    step=seq.review_step,
    pack=seq.as_encoding,
    predict=seq.review_logits,
)
series = Recipe("transformer", seq.SeriesAttention, windows, "pair", Adam, 6e-3, 250, MSELoss)

elman = Recipe("recurrent", seq.Elman, rows, "loader", Momentum, 0.03, 300, CrossEntropyLoss)
gru = Recipe("recurrent", seq.ToneGRU, frames, "pair", Adam, 8e-3, 200, CrossEntropyLoss)
bilstm = Recipe(
    "recurrent",
    seq.BiLSTMTagger,
    partial(data.tags, padded=True),
    "list",
    Adam,
    0.01,
    150,
    step=seq.tagging_step,
    pack=seq.with_mask,
)
stacked = Recipe("recurrent", seq.StackedRNN, data.forecast, "list", Adam, 4e-3, 250, MSELoss)
recall = Recipe("recurrent", seq.Recall, data.first_word, "pair", Adam, 0.01, 250, CrossEntropyLoss)

hourglass = Recipe("autoencoder", ae.Hourglass, data.sensors, "pair", Adam, 3e-3, 350, MSELoss)
denoiser = Recipe("autoencoder", ae.Denoiser, noisy_images, "loader", Adam, 5e-3, 400, MSELoss)
tied = Recipe(
    "autoencoder", ae.TiedAutoencoder, centred_digits, "list", Adagrad, 0.05, 400, MSELoss
)
vae = Recipe(
    "autoencoder",
    ae.VAE,
    data.copied_digits,
    "loader",
    Adam,
    5e-3,
    350,
    step=ae.elbo_step,
    predict=first_output,
)

CASES = [
    net.case("net-slow", "Adadelta with Adam's rate", 0.88, lr=1e-3),
    net.case("net-nll", "NLL on logits", 0.88, model=partial(ff.Net, log_softmax=False)),
    net.case("net-dropout", "dropout of 0.95", 0.88, model=partial(ff.Net, dropout=0.95)),
    net.case("net-uniform", "weights uniform on [0, 1]", 0.88, init=uniform(0, 1)),
    stack.case("stack-sigmoid", "deep sigmoid stack", 0.92, model=partial(ff.Stack, torch.sigmoid)),
    stack.case("stack-saturated", "deep tanh stack with large weights", 0.92, init=normal(3)),
    stack.case("stack-small", "deep tanh stack with small weights", 0.92, init=normal(0.01)),
    cancer.case("cancer-log-zero", "log(0) in a hand-written loss", 0.93, loss=HandBCE),
    cancer.case("cancer-biases", "negative biases", 0.93, init=biases(-5, ("layer_1", "layer_2"))),
    house.case("house-raw-targets", "raw targets", 0.88, task=partial(data.houses, raw_y=True)),
    house.case("house-raw-inputs", "raw inputs", 0.88, task=partial(data.houses, raw_x=True)),
    wine.case(
        "wine-raw-log-zero",
        "raw inputs and log(0) in the loss",
        0.90,
        task=partial(data.wine, raw=True),
        loss=HandCrossEntropy,
    ),
    lenet.case("lenet-sigmoid", "deep sigmoid stack", 0.86, model=partial(ff.LeNet, nn.Sigmoid)),
    lenet.case(
        "lenet-softmax", "softmax before cross-entropy", 0.86, model=partial(ff.LeNet, softmax=True)
    ),
    lenet.case("lenet-bytes", "raw inputs", 0.86, task=partial(images, "bytes")),
    lenet.case("lenet-zeros", "classifier weights zero", 0.86, init=constant(0, "classifier")),
    locator.case("locator-relu", "ReLU on signed targets", 0.86, model=partial(ff.Locator, True)),
    locator.case("locator-large", "weights too large", 0.86, init=normal(1)),
    segmenter.case("segmenter-fast", "Adam rate too high", 0.92, lr=1.0),
    segmenter.case(
        "segmenter-biases", "negative biases in one layer", 0.92, init=biases(-2, "middle")
    ),
    pitch.case("pitch-raw-inputs", "raw inputs", 0.92, task=partial(data.tones, raw=True)),
    pitch.case("pitch-decay", "heavy weight decay", 0.92, decay=1.0),
    pitch.case(
        "pitch-dropout-slow",
        "dropout of 0.9 and low rate",
        0.92,
        model=partial(ff.PitchNet, 0.9),
        lr=1e-4,
    ),
    resnet.case("resnet-slow", "momentum SGD rate too low", 0.87, lr=5e-4),
    resnet.case("resnet-decay", "heavy weight decay", 0.87, decay=0.5),
    resnet.case(
        "resnet-frozen-nll",
        "frozen backbone and NLL on logits",
        0.87,
        init=frozen("stem", "layer1"),
        loss=NLLLoss,
    ),
    tower.case("tower-kaiming", "He weights in every branch, no norm", 0.88, init=normal(0.22)),
    tower.case("tower-fast", "momentum SGD rate too high", 0.88, lr=0.2),
    tower.case(
        "tower-broadcast", "shapes broadcast in MSE", 0.88, task=partial(data.friedman, flat=True)
    ),
    tabular.case("tabular-raw-inputs", "raw inputs", 0.86, task=partial(data.churn, raw=True)),
    tabular.case("tabular-head-only", "optimizer has only the head", 0.86, params=only("head")),
    tcn.case("tcn-constant", "constant weights", 0.83, init=constant(0.5)),
    tcn.case(
        "tcn-tanh-large",
        "tanh on wide targets and large weights",
        0.83,
        model=partial(ff.TCN, True),
        init=normal(1),
    ),
    vit.case("vit-fast", "AdamW rate too high", 0.84, lr=0.3),
    vit.case("vit-dropout", "dropout of 0.9", 0.84, model=partial(seq.ViT, 0.9)),
    vit.case(
        "vit-bytes-slow", "raw inputs and low rate", 0.84, task=partial(images, "bytes"), lr=1e-4
    ),
    gpt.case(
        "gpt-saturated", "saturated attention", 0.92, init=normal(10, ("attn.query", "attn.key"))
    ),
    gpt.case(
        "gpt-omitted",
        "attention left out of the optimizer",
        0.92,
        params=only("mlp", "lm_head", "ln"),
    ),
    gpt.case("gpt-sgd", "plain SGD with Adam's rate", 0.92, opt=SGD),
    review.case("review-slow", "Adam rate too low", 0.95, lr=2e-5),
    review.case("review-decay", "heavy weight decay", 0.95, decay=0.5),
    series.case("series-raw-inputs", "raw inputs", 0.82, task=partial(windows, raw=True)),
    series.case(
        "series-broadcast-fast",
        "shapes broadcast in MSE and high rate",
        0.82,
        task=partial(windows, flat=True),
        lr=0.3,
    ),
    elman.case("elman-chaotic", "recurrent weights too large", 0.87, init=normal(1, "h2h")),
    elman.case("elman-sigmoid", "sigmoid cell", 0.87, model=partial(seq.Elman, torch.sigmoid)),
    elman.case("elman-fast", "momentum SGD rate too high", 0.87, lr=0.5),
    gru.case("gru-raw-inputs", "raw inputs", 0.92, task=partial(frames, raw=True)),
    gru.case(
        "gru-softmax-sgd",
        "softmax before cross-entropy and slow SGD",
        0.92,
        model=partial(seq.ToneGRU, softmax=True),
        opt=SGD,
    ),
    bilstm.case("bilstm-zeros", "all weights zero", 0.92, init=constant(0)),
    bilstm.case(
        "bilstm-frozen-tiny",
        "frozen embedding with tiny weights",
        0.92,
        init=both(normal(1e-3, "embedding"), frozen("embedding")),
    ),
    stacked.case("stacked-exploding", "exploding recurrence", 0.86, init=normal(0.6, "rnn")),
    stacked.case("stacked-fast", "RMSprop rate too high", 0.86, opt=RMSprop, lr=0.1),
    recall.case("recall-gate-bias", "negative gate bias", 0.91, init=biases(-20, "cell.gate")),
    hourglass.case(
        "hourglass-sigmoid", "deep sigmoid stack", 0.87, model=partial(ae.Hourglass, nn.Sigmoid)
    ),
    hourglass.case(
        "hourglass-dropout",
        "dropout of 0.6 in the bottleneck",
        0.87,
        model=partial(ae.Hourglass, dropout=0.6),
    ),
    hourglass.case(
        "hourglass-constant-decay",
        "constant weights and heavy decay",
        0.87,
        init=constant(0.01),
        decay=0.1,
    ),
    denoiser.case("denoiser-decay", "weight decay outweighs a small loss", 0.56, decay=0.01),
    denoiser.case("denoiser-large", "decoder weights too large", 0.56, init=normal(5, "decoder")),
    denoiser.case(
        "denoiser-biases-slow",
        "negative biases and low rate",
        0.56,
        init=biases(-1, "encoder"),
        lr=1e-4,
    ),
    tied.case(
        "tied-sigmoid", "sigmoid on signed targets", 0.74, model=partial(ae.TiedAutoencoder, True)
    ),
    tied.case("tied-slow", "Adagrad rate too low", 0.74, lr=2e-3),
    vae.case("vae-fast", "Adam rate too high", 0.62, lr=0.1),
    vae.case("vae-omitted", "encoder left out of the optimizer", 0.62, params=only("fc3", "fc4")),
    vae.case("vae-overflow", "large weights overflow the variance", 0.62, init=normal(1)),
]
