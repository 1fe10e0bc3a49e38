"""Every measure against a plain recomputation, and the traps that other tools fall into."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from actlab import Experiment, train
from actlab.measure.device import norms
from actlab.measure.reduce import gram_of, rank_of
from actlab.metrics import BY_LAYER
from actlab.recording import HISTOGRAM_BINS, PRE_ACTIVATION_LIMIT
from testbed import plain
from tests.engine.reference import settings_of, twin

KINDS = tuple(plain.ACTIVATIONS.values())


def passes(experiment, weights, x, y):
    """Each hidden layer's linear module, pre-activations and outputs, with gradients."""
    model, seen = twin(experiment, weights), []

    def note(module, inputs, output):
        inputs[0].retain_grad()
        seen.append((module, inputs[0], output))

    for module in model.modules():
        if isinstance(module, KINDS):
            module.register_forward_hook(note)
    loss = plain.loss(settings_of(experiment), model(x.double()), y.double() if y.ndim > 1 else y)
    loss.backward()
    return [module for module in model.modules() if isinstance(module, nn.Linear)], seen, loss


def recomputed(module, pre, out, weight, earlier):
    def slopes(x):
        x = x.detach().clone().requires_grad_()
        return torch.autograd.grad(module.forward(x).sum(), x)[0]

    flat = slopes(pre) <= 0.05 * slopes(torch.linspace(-8, 8, 1025).double()).max()
    zero = (out == 0) & isinstance(module, nn.ReLU | nn.ReLU6)
    tails = isinstance(module, nn.Tanh | nn.Sigmoid | nn.ELU)
    rectifier = not isinstance(module, nn.Tanh | nn.Sigmoid)
    size, singular = out.abs().mean(0), torch.linalg.svdvals(out)
    shares = singular[singular > 0] / singular.sum()
    dormant = size <= 0.1 * size.mean()
    measures = {
        "sparsity": zero,
        "dead": zero.all(0),
        "stuck": flat.all(0),
        "saturated": flat & (tails | (pre > 0)),
        "dormant": dormant,
        "act_mean": out,
        "act_std": out.std(correction=0),
        "act_max": out.max(),
        "grad_norm": weight.grad.norm(),
        "pre_grad_rms": (len(pre) * pre.grad).square().mean().sqrt(),
        "unit_grad_rms": (len(pre) * pre.grad).square().mean().sqrt(),
        "overflow": torch.tensor(0),
        "weight_norm": weight.norm(),
        "update_ratio": (weight - earlier).norm() / weight.norm(),
        "rank": (-shares * shares.log()).sum().exp(),
        "rows": torch.tensor(len(pre)),
        "flat": flat,
        "off": (flat & (pre <= 0)).all(0) & rectifier,
        "always_on": (~flat).all(0),
        "duplicates": torch.tensor(1 - pre.unique(dim=1).shape[1] / pre.shape[1]),
        "signal": out.var(0, correction=0).mean().sqrt(),
        "pre_mean": pre,
    }
    state = np.select([zero.all(0), flat.all(0), dormant], ["dead", "stuck", "dormant"], "active")
    firing = 1 - flat.double().mean(0).numpy()
    return {name: v.double().mean().item() for name, v in measures.items()}, firing, list(state)


@pytest.mark.parametrize(
    "changes",
    [
        {"bias": -1},
        {"activation": ["relu6", "tanh", "leaky_relu", "elu"], "init_scale": 3, "bias": -2},
        {"activation": ["sigmoid", "swish", "gelu", "relu"], "init_scale": 3, "optimizer": "sgd"},
        {"norm": "batch", "dropout": 0.3, "bias": -2, "optimizer": "adamw", "weight_decay": 1},
        {"norm": "layer", "residual": True, "warmup": 10, "optimizer": "momentum"},
        {"dataset": "diabetes", "clip": 0.1, "optimizer": "rmsprop"},
    ],
)
def test_every_measure_equals_a_plain_recomputation(changes):
    experiment = Experiment(dataset="wine", width=[12, 12, 9, 5], lr=0.02).replace(**changes)
    run, before = (train(experiment.replace(steps=steps), frames=2) for steps in (5, 4))
    x, y, x_val, y_val = run.data()
    linears, seen, loss = passes(experiment, run.weights, x, y)
    layers, units = run.layers.query("step == 5"), run.units.query("step == 5")
    for index, (module, pre, out) in enumerate(seen):
        earlier = torch.tensor(before.weights[f"{index}.0.weight"])
        expected, firing, state = recomputed(module, pre, out, linears[index].weight, earlier)
        ours = layers.iloc[index][list(BY_LAYER)].to_dict()
        assert ours == pytest.approx(expected, rel=2e-4, abs=1e-7)
        own = units[units.layer == index + 1]
        np.testing.assert_allclose(own.firing_rate, firing, atol=1e-6)
        assert list(own.state) == state
        counts, _ = np.histogram(
            pre.detach().clamp(-PRE_ACTIVATION_LIMIT, PRE_ACTIVATION_LIMIT),
            HISTOGRAM_BINS,
            (-PRE_ACTIVATION_LIMIT, PRE_ACTIVATION_LIMIT),
        )
        np.testing.assert_equal(run.recording.frames[-1].pictures["pre_histogram"][index], counts)
    last, output = run.history.iloc[-1], run.model()(x_val)
    assert last.loss == pytest.approx(loss.item(), rel=1e-4)
    assert last.val_loss == pytest.approx(plain.loss({}, output, y_val).item(), rel=1e-4)
    assert last.val_score == pytest.approx(plain.score(output, y_val), abs=1e-5)


COUNTED = ["sparsity", "dead", "stuck", "saturated", "flat", "off", "always_on"]


@pytest.mark.parametrize(
    ("changes", "rows"),
    [
        ({"bias": -1.5}, 128),
        ({"activation": ["relu6", "tanh", "elu"], "init_scale": 3, "loss": "mse"}, 128),
        ({"norm": "layer", "residual": True, "dropout": 0.2, "dataset": "diabetes"}, 128),
        ({"norm": "batch", "bias": -2}, 1438),
    ],
)
def test_a_frame_in_mid_run_counts_on_all_rows_and_takes_the_rest_on_its_sample(changes, rows):
    experiment = Experiment(width=[24, 24, 9], lr=0.02, steps=4).replace(**changes)
    run = train(experiment)
    before, now = (train(experiment.replace(steps=steps)).weights for steps in (2, 3))
    x, y, _, _ = run.data()
    frame, last = run.recording.at(3), run.recording.frames[-1]
    assert (set(frame.layers["rows"]), set(last.layers["rows"])) == ({rows}, {len(x)})
    (linears, whole, loss), (sampled, some, _) = (
        passes(experiment, now, x[:count], y[:count]) for count in (len(x), rows)
    )
    assert frame.overall["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for index in range(3):
        earlier = torch.tensor(before[f"{index}.0.weight"])
        exact, firing, _ = recomputed(*whole[index], linears[index].weight, earlier)
        expected, _, _ = recomputed(*some[index], sampled[index].weight, earlier)
        if changes == {"bias": -1.5} and index == 1:  # the sample alone would be wrong
            assert expected["dead"] > exact["dead"] > 0
        expected |= {name: exact[name] for name in COUNTED} | {"rank": np.nan}
        ours = {name: values[index] for name, values in frame.layers.items()}
        assert ours == pytest.approx(expected, rel=2e-4, abs=1e-7, nan_ok=True)
        own = frame.units["firing_rate"][run.recording.unit_range(index)]
        np.testing.assert_allclose(own, firing, atol=1e-6)


def test_the_frame_that_shows_a_divergence_rests_on_all_rows():
    run = train(Experiment(depth=10, init_scale=1e6))
    assert run.status == "diverged" and set(run.layers.rows) == {1438}


@pytest.mark.parametrize(("steps", "ranked"), [(999, [11]), (1000, [0, 10, 11])])
def test_only_a_long_run_has_ranks_before_its_last_frame(steps, ranked):
    run = train(Experiment(dataset="xor", depth=1, width=4, steps=steps), frames=12)
    assert list(np.flatnonzero(run.layers["rank"].notna())) == ranked


def test_the_last_frame_checks_dead_units_on_every_row(tmp_path):
    random = np.random.default_rng(0)
    np.savez(tmp_path / "big.npz", x=random.normal(size=(11_000, 3)), y=np.arange(11_000) % 2)
    experiment = Experiment(dataset=tmp_path / "big.npz", depth=1, width=200, bias=-5, lr=0)
    run = train(experiment.replace(steps=1))
    x, _, x_val, y_val = run.data()
    silent = run.model()[0](x) == 0
    on_fixed_rows, on_all = silent[:2048].all(0), silent.all(0)
    assert on_fixed_rows.sum() > on_all.sum() > 0
    assert list(run.layers.dead * 200) == pytest.approx(
        [sum(on_fixed_rows.tolist()), sum(on_all.tolist())]
    )
    assert run.dead_units == {1: on_all.nonzero().flatten().tolist()}
    assert list(run.layers.rows) == [128, 2048]
    assert run.history.val_score.iloc[-1] == pytest.approx(plain.score(run.model()(x_val), y_val))


def at_start(**settings):
    return train(Experiment(steps=0, **settings)).layers


def test_copies_are_counted():
    assert list(at_start(depth=2, width=8, init="constant").duplicates) == [7 / 8, 7 / 8]


def test_sparsity_is_not_death():
    first = at_start().iloc[0]
    assert first.sparsity == pytest.approx(0.5, abs=0.03) and first.dead == 0


def test_a_deep_he_network_is_born_with_silent_units():
    assert 0.2 <= at_start(depth=20).dead.max() <= 0.5


def test_weight_gradients_miss_the_vanishing_that_pre_activations_show():
    layers = at_start(depth=30, init="xavier")
    assert 0.1 < layers.grad_norm.iloc[0] / layers.grad_norm.iloc[-1] < 10
    assert layers.pre_grad_rms.iloc[0] / layers.pre_grad_rms.iloc[-1] < 1e-3


def test_swish_units_on_the_negative_side_are_stuck_and_not_dead():
    layer = at_start(dataset="xor", depth=1, activation="swish", init_scale=0.1, bias=-2.5).iloc[0]
    assert (layer.stuck, layer.dead, layer.sparsity, layer.saturated) == (1, 0, 0, 0)


@pytest.mark.parametrize("size", [1e-25, 1e20])
def test_sizes_survive_where_float32_squares_do_not(size):
    found = norms(torch.full((count,), size) for count in (100, 40_000))
    assert found == pytest.approx([10 * size, 200 * size], rel=1e-5, abs=0)
    assert rank_of(gram_of(size * torch.eye(4)).numpy()) == pytest.approx(4)
    unscaled, scaled = (
        at_start(depth=5, activation="linear", init_scale=scale).act_std.iloc[-1]
        for scale in (1, size**0.2)
    )
    assert scaled == pytest.approx(size * unscaled, rel=1e-4, abs=0)


def test_a_diverged_layer_is_missing_and_not_dead():
    run = train(Experiment(depth=10, init_scale=1e6, steps=0))
    shares = run.layers[["sparsity", "dead", "stuck", "saturated", "dormant"]]
    assert shares.iloc[0].notna().all() and shares.iloc[-1].isna().all()
    last = run.units.query("layer == 10")
    assert set(last.state) == {"missing"} and last.firing_rate.isna().all()


def test_a_curve_beyond_float32_is_still_measured():
    assert at_start(dataset="xor", depth=1, activation="x ** 60", init_scale=0.1).dead[0] == 0


def test_the_docs_define_every_column():
    page = (Path(__file__).parents[2] / "docs" / "measures.md").read_text("utf-8")
    defined = {name for cell in re.findall(r"^\|(.*?)\|", page, re.M) for name in cell.split("`")}
    run = train(Experiment(steps=0, depth=1))
    assert {*BY_LAYER, *run.layers, *run.history, *run.units} <= defined
