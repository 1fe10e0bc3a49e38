"""A member is bit-identical to the same run alone, whatever trains beside it."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab import Experiment, InputError, train
from actlab.engine.evaluator import SnapshotEvaluator
from actlab.engine.group import FrameDetail
from actlab.engine.kernels import one_thread
from actlab.engine.population import Population
from actlab.engine.spec import PopulationSpec
from actlab.measure import device
from actlab.settings.experiment import choices
from tests.engine.reference import FORMULA, assert_same_run, train_members


def assert_independent(experiments, frames=4):
    """Assert that each trains beside the others as it does alone, and return the members."""
    together = train_members(experiments, frames=frames)
    for member, experiment in zip(together, experiments, strict=True):
        assert_same_run(member, train_members([experiment], frames=frames)[0])
    return together


@pytest.mark.slow
def test_over_300_steps_where_relus_die():
    base = Experiment(lr=0.1, steps=300)
    first, *_ = assert_independent([base, base.replace(seed=1), base.replace(activation="gelu")])
    assert first.recording.by_layer("dead")[-1].mean() > 0.5


@pytest.mark.parametrize("seeds", [(0, 0, 0, 0, 0), (0, 1, 2, 3, 4)])
def test_beside_members_that_diverge(seeds):
    base = Experiment(dataset="diabetes", depth=4, width=9, optimizer="momentum", dropout=0.1)
    changes = [{"lr": 1e3}, {}, {"lr": 1}, {"init_scale": 1e6}, {"activation": "tanh"}]
    members = assert_independent(
        [
            base.replace(steps=60, seed=seed, **change)
            for seed, change in zip(seeds, changes, strict=True)
        ]
    )
    diverged = [member.recording.status == "diverged" for member in members]
    assert diverged == [True, False, True, True, False]


def test_beside_a_longer_warm_up():
    base = Experiment(dataset="wine", depth=1, width=4, steps=60, lr=0.1)
    assert_independent([base.replace(warmup=steps) for steps in (41, 47, 55)])


@pytest.mark.parametrize(
    "changes",
    [
        {"dataset": "circles", "width": 32},
        {"dataset": "sine", "width": [1, 3, 3], "activation": "tanh", "norm": "layer"},
        {"dataset": "diabetes", "width": [33, 7], "activation": FORMULA, "norm": "batch"},
        {"width": 48, "depth": 3, "output": "sigmoid", "loss": "mse"},
    ],
)
def test_among_members_that_are_measured_in_one_batch(changes):
    base = Experiment(steps=12, **changes)
    assert_independent([base.replace(lr=0.003 * 2**n, seed=n // 5) for n in range(11)])


@pytest.mark.parametrize("norm", ["none", "batch"])
def test_on_more_rows_than_a_frame_rests_on(tmp_path, norm):
    random = np.random.default_rng(0)
    np.savez(tmp_path / "big.npz", x=random.normal(size=(11_000, 3)), y=np.arange(11_000) % 2)
    base = Experiment(dataset=tmp_path / "big.npz", width=[40, 40, 8], steps=1, lr=0, norm=norm)
    members = assert_independent([base.replace(bias=b, seed=b % 2) for b in (9, -4, -3, -4, -5)])
    dead = np.array([member.recording.share("dead") for member in members])
    assert (dead[:, 1] < dead[:, 0]).any()


@st.composite
def populations(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    widths = draw(st.lists(st.sampled_from([1, 2, 3, 7, 16, 33, 64]), min_size=1, max_size=3))
    widths += widths[-1:] * one_of(0, 1)
    names = st.sampled_from([*choices("activation"), FORMULA, "sin(x) + max(x, 0) ** 1.5"])
    dropout, clip = one_of(0, 1), one_of(0, 1)
    base = Experiment(
        dataset=one_of("wine", "diabetes", "moons", "sine"),
        width=widths,
        batch_size=one_of(2, 3, 17, 32, 64, 100),
        loss=one_of("auto", "mse"),
        residual=one_of(False, True),
        steps=12,
        **{name: one_of(*choices(name)) for name in ("norm", "optimizer", "output")},
    )
    events = [{"step": 3, "lr": 0.3}], [{"step": 5, "revive": True}], []
    return [
        base.replace(
            activation=draw(names | st.tuples(*[names] * len(widths))),
            init=one_of(*choices("init")),
            lr=one_of(0.01, 0.1, 1e3),
            seed=one_of(0, 1, 2),
            leak=one_of(0.01, 0.2),
            dropout=dropout * one_of(0.1, 0.5),
            clip=clip * one_of(0.1, 10),
            weight_decay=one_of(0, 0.01),
            warmup=one_of(0, 5),
            events=one_of([], *events, [{"step": 2, "revive_every": 4}]),
        )
        for _ in range(one_of(2, 3, 5))
    ]


@pytest.mark.slow
@settings(max_examples=25)
@given(populations())
def test_any_population(experiments):
    assert_independent(experiments, frames=2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this computer has a GPU")
def test_a_missing_gpu_is_a_clear_error():
    with pytest.raises(InputError, match=r"device: .* finds no GPU 'cuda'"):
        train(Experiment(device="cuda"))


@pytest.mark.parametrize("optimizer", choices("optimizer"))
def test_steps_never_read_from_the_device(optimizer):
    """Tensors on the meta device have no values, so any read of one, or a mix with the CPU's,
    raises."""
    base = Experiment(
        dataset="wine", depth=2, width=5, optimizer=optimizer, norm="batch", residual=True
    ).replace(clip=1, warmup=2, weight_decay=0.1)
    experiments = [base, base.replace(activation=FORMULA, seed=1)]
    spec = PopulationSpec.of(base.model_copy(update={"device": "meta"}))
    with one_thread():
        population = Population(spec, experiments)
        for _ in range(2):
            population.forward()
            population.update()
            population.set_lr(0, 0.1)
        with pytest.raises(RuntimeError, match="meta"):
            population.diverged()


@pytest.mark.parametrize("last", [False, True])
def test_the_device_is_read_no_more_often_for_more_members(monkeypatch, last):
    """The meta device makes any read raise, except those that are counted here."""
    read = Mock(side_effect=lambda tensors, **_: [np.ones(tensor.shape) for tensor in tensors])
    monkeypatch.setattr(device, "read", read)
    base, counts = Experiment(dataset="moons", depth=2, width=5), []
    spec = PopulationSpec.of(base.model_copy(update={"device": "meta"}))
    for size in (1, 23):
        read.reset_mock()
        names = ["relu", "tanh", "relu"]
        experiments = [base.replace(activation=names[n % 3], seed=n % 2) for n in range(size)]
        with one_thread():
            evaluator = SnapshotEvaluator(spec)
            snapshots = Population(spec, experiments).snapshots(range(size))
            detail = FrameDetail(
                last=last, sampled=not last, pictures=True, rank=True, responses=True
            )
            assert len(evaluator.frames(snapshots, detail)) == size
            assert len(evaluator.state_dicts(snapshots)) == size
        counts.append(read.call_count)
    assert 0 < counts[0] == counts[1]


def test_a_training_reads_no_more_often_for_more_members(monkeypatch):
    monkeypatch.setattr(device, "read", read := Mock(wraps=device.read))
    base = Experiment(dataset="moons", depth=2, width=5, steps=9)
    train_members([base])
    alone = read.call_count
    train_members([base.replace(seed=seed) for seed in range(23)])
    assert read.call_count == 2 * alone > 0
