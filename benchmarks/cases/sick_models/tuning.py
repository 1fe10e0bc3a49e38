"""The 30 cases to tune on."""

from functools import partial

from torch import nn
from torch.nn import BCELoss, CrossEntropyLoss, MSELoss
from torch.optim import SGD, Adam, AdamW, RMSprop

from . import data
from . import tuning_models as m
from .faults import HandBCE, Momentum, TokenCrossEntropy, biases, constant, frozen, normal, only
from .recipe import Recipe, first_output

deep_net = partial(m.MLP, [64, 48, 48, 48, 48, 48, 10])
churn_net = partial(m.MLP, [12, 64, 32, 1], last=nn.Sigmoid)
pixel_net = partial(m.Autoencoder, 64, last=nn.Sigmoid)
images, strips, rows = (partial(data.digits, shape) for shape in (data.IMAGE, (4, 16), data.ROWS))

deep = Recipe("mlp", deep_net, data.digits, "loader", Adam, 2e-3, 300, CrossEntropyLoss)
churn = Recipe("mlp", churn_net, data.churn, "pair", Adam, 5e-3, 300, HandBCE)
price = Recipe("mlp", partial(m.Regressor, 6), data.houses, "list", Momentum, 0.01, 300, MSELoss)
conv = Recipe("cnn", m.ConvNet, images, "loader", Momentum, 0.03, 200, CrossEntropyLoss)
signal = Recipe(
    "cnn", m.SignalNet, data.tones, "list", Adam, 5e-3, 250, step=m.dict_step, pack=m.as_dict
)
skip = Recipe(
    "residual",
    partial(m.SkipMLP, 64, 10),
    data.digits,
    "pair",
    Momentum,
    0.02,
    250,
    CrossEntropyLoss,
)
curve = Recipe(
    "residual", partial(m.SkipMLP, 10, 1, 3), data.friedman, "loader", AdamW, 3e-3, 300, MSELoss
)
encoder = Recipe("transformer", m.RowEncoder, strips, "loader", AdamW, 3e-3, 200, CrossEntropyLoss)
reverser = Recipe(
    "transformer", m.Reverser, data.reversal, "pair", Adam, 5e-3, 250, TokenCrossEntropy
)
rnn = Recipe("recurrent", m.RowRNN, rows, "list", Adam, 4e-3, 300, CrossEntropyLoss)
lstm = Recipe("recurrent", m.Forecaster, data.forecast, "pair", Adam, 0.01, 250, MSELoss)
tagger = Recipe(
    "recurrent", m.Tagger, partial(data.tags, True), "loader", Adam, 0.01, 150, step=m.masked_step
)
pixels = Recipe("autoencoder", pixel_net, data.copied_digits, "loader", Adam, 5e-3, 400, BCELoss)
sensor = Recipe(
    "autoencoder", partial(m.Autoencoder, 20), data.sensors, "list", RMSprop, 2e-3, 300, MSELoss
)
vae = Recipe(
    "autoencoder",
    m.SmallVAE,
    data.sensors,
    "pair",
    Adam,
    3e-3,
    300,
    step=m.vae_step,
    predict=first_output,
)

CASES = [
    deep.case("deep-sigmoid", "deep sigmoid stack", 0.86, model=partial(deep_net, nn.Sigmoid)),
    deep.case("deep-zeros", "all weights zero", 0.86, init=constant(0)),
    deep.case("deep-dropout", "dropout of 0.8", 0.86, model=partial(deep_net, dropout=0.8)),
    churn.case(
        "churn-log-zero", "raw inputs and log(0) in the loss", 0.86, task=partial(data.churn, True)
    ),
    price.case("price-raw-inputs", "raw inputs", 0.88, task=partial(data.houses, raw_x=True)),
    price.case("price-raw-targets", "raw targets", 0.88, task=partial(data.houses, raw_y=True)),
    conv.case("conv-fast", "momentum SGD rate too high", 0.84, lr=1.0),
    conv.case("conv-softmax", "softmax before cross-entropy", 0.84, model=partial(m.ConvNet, True)),
    conv.case("conv-nll", "NLL on logits", 0.84, loss=nn.NLLLoss),
    signal.case("signal-biases", "negative biases", 0.92, init=biases(-3, "features")),
    signal.case(
        "signal-frozen-slow", "frozen features and low rate", 0.92, init=frozen("features"), lr=2e-4
    ),
    skip.case("skip-large", "weights too large", 0.89, init=normal(0.5)),
    skip.case("skip-slow", "SGD rate too low", 0.89, opt=SGD, lr=1e-3),
    skip.case(
        "skip-bytes-fast",
        "raw inputs and high rate",
        0.89,
        task=partial(data.digits, scale="bytes"),
        lr=0.3,
    ),
    curve.case(
        "curve-broadcast", "shapes broadcast in MSE", 0.88, task=partial(data.friedman, True)
    ),
    curve.case("curve-head-only", "optimizer has only the head", 0.88, params=only("head")),
    encoder.case("encoder-fast", "AdamW rate too high", 0.84, lr=0.2),
    encoder.case("encoder-slow", "AdamW rate too low", 0.84, lr=5e-5),
    encoder.case("encoder-decay", "Adam with heavy weight decay", 0.84, opt=Adam, decay=0.5),
    reverser.case("reverser-saturated", "saturated attention", 0.91, init=normal(2, "qkv")),
    reverser.case(
        "reverser-tiny-sgd", "tiny weights and slow SGD", 0.91, init=normal(1e-3), opt=SGD
    ),
    rnn.case("rnn-exploding", "exploding recurrence", 0.86, init=normal(1, "rnn.weight_hh")),
    lstm.case("lstm-sigmoid", "sigmoid on signed targets", 0.89, model=partial(m.Forecaster, True)),
    lstm.case("lstm-raw-inputs", "raw inputs", 0.89, task=partial(data.forecast, raw=True)),
    tagger.case("tagger-frozen", "frozen recurrent layer", 0.92, init=frozen("embed", "gru")),
    pixels.case("pixels-constant", "constant weights", 0.67, init=constant(0.1)),
    sensor.case("sensor-fast", "RMSprop rate too high", 0.88, lr=0.1),
    sensor.case(
        "sensor-relu-slow",
        "ReLU on signed targets and low rate",
        0.88,
        model=partial(m.Autoencoder, 20, last=nn.ReLU),
        lr=2e-5,
    ),
    vae.case("vae-large", "encoder weights too large", 0.87, init=normal(1, "encoder")),
    vae.case("vae-decay", "heavy weight decay", 0.87, decay=0.3),
]
