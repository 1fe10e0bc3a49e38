"""Recordings with gaps, as a watched model leaves them, and recordings of anything at all."""

import math
import subprocess
import sys
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab.diagnose import SICK, VERDICTS, diagnose
from actlab.diagnose.findings import Chart
from actlab.engine.modules import curve_of
from actlab.metrics import BY_LAYER, OVERALL
from actlab.recording import Frame, Layer, Recording, Setup, Status

BASELINES = ("constant_loss", "linear_loss", "neighbour_loss", "score")


def altered(run, without=(), overall=lambda frame: {}, status=None, **setup):
    """The run's recording with some measures left out or replaced."""
    frames = [
        replace(
            frame,
            overall={k: v for k, v in frame.overall.items() if k not in without} | overall(frame),
            layers={k: v for k, v in frame.layers.items() if k not in without},
        )
        for frame in run.recording.frames
    ]
    return Recording(run.recording.setup.model_copy(update=setup), frames, status or run.status)


def test_no_frames():
    assert diagnose(Recording()).verdict == "undetermined"


def test_never_healthy_or_slow_while_blind(trained):
    reason = "A scripted module could not be observed."
    for run in (trained(), trained(lr=1e-6)):
        diagnosis = diagnose(altered(run, unobserved=(reason,)))
        assert diagnosis.verdict == "undetermined"
        assert reason in diagnosis.summary
    assert diagnose(altered(trained(), without=BY_LAYER)).verdict == "undetermined"
    assert diagnose(altered(trained(), without=BY_LAYER, layers=())).verdict == "undetermined"
    assert diagnose(altered(trained(bias=-3.0), unobserved=(reason,))).verdict == "dying_units"


@pytest.mark.parametrize("without", [BASELINES, BASELINES[1:], ("pre_grad_rms", "val_score")])
def test_copes_without_some_measures(trained, without):
    assert diagnose(altered(trained(), without)).verdict == "healthy"
    assert diagnose(altered(trained(lr=1.0, depth=5), without)).verdict == "dying_units"


def test_without_a_loss_only_plain_damage_is_a_verdict(trained):
    assert diagnose(altered(trained(), ("loss", "score"))).verdict == "undetermined"
    assert diagnose(altered(trained(bias=-3.0), ("loss", "score"))).verdict == "dying_units"


def test_a_network_that_starts_trained(trained):
    recording = trained().recording
    frames = [replace(recording.frames[-1], step=step) for step in (2, 5, 40)]
    setup = recording.setup.model_copy(update={"steps": None})
    assert diagnose(Recording(setup, frames[:1], "running")).verdict == "healthy"
    assert diagnose(Recording(setup, frames, "finished")).verdict == "healthy"


def test_one_odd_frame_decides_nothing_unless_it_is_of_the_final_weights(trained):
    def spiked(status):
        spike = lambda frame: {"loss": 2.0} if frame.step == 200 else {}  # noqa: E731
        return diagnose(altered(trained(frames=60), ("score",), spike, status))

    assert spiked("running").verdict == "healthy"
    assert spiked("finished").learning == "worsened"


def test_with_no_planned_length_a_run_is_not_slow_early(trained):
    recording = altered(trained(lr=1e-6), status="running", steps=None)
    assert diagnose(recording).verdict == "undetermined"


def test_layers_go_by_their_names(trained):
    run = trained(bias=-3.0)
    layers = [la.model_copy(update={"name": f"net.{la.name}"}) for la in run.recording.setup.layers]
    finding = diagnose(altered(run, layers=tuple(layers))).findings[0]
    assert finding.layers == tuple(f"net.{name}" for name in run.findings[0].layers)
    assert finding.layers[0] in finding.message


def test_a_broadcast_is_not_blamed_on_activations(trained):
    diagnosis = diagnose(altered(trained(lr=1.0, depth=5), overall=lambda _: {"broadcast": 1.0}))
    assert diagnosis.verdict == "wrong_loss"
    assert "(N, 1)" in diagnosis.summary
    assert [f.severity for f in diagnosis.findings if f.kind == "dying_units"] == ["warning"]


@pytest.mark.parametrize("output", ["softmax", "sigmoid", "relu"])
def test_an_output_activation_is_inferred_from_its_values(trained, output):
    run = trained(dataset="abs", output=output)
    assert diagnose(altered(run, ("output_squashed",))).verdict == "output_activation"


VALUES = (0.0, 1.0, 1.0, 0.3, 0.6, 0.95, -1.0, 1e-30, 50.0, 1e30, math.nan)


@st.composite
def recordings(draw):
    names = st.sampled_from(["relu", "tanh", "sigmoid", "elu", "linear", "relu6", "step"])
    layers = tuple(
        Layer(name=f"n.{i}", activation=name, units=draw(st.integers(1, 9)), curve=curve_of(name))
        for i, name in enumerate(draw(st.lists(names, max_size=4)))
    )
    random = np.random.default_rng(draw(st.integers(0, 10_000)))
    absent = draw(st.sets(st.sampled_from([*OVERALL, *BY_LAYER])))
    frames = [
        Frame(
            step,
            {name: random.choice(VALUES) for name in OVERALL if name not in absent},
            {n: random.choice(VALUES, len(layers)) for n in BY_LAYER if n not in absent},
            {},
        )
        for step in sorted(draw(st.sets(st.integers(0, 3000), max_size=6)))
    ]
    setup = Setup(
        layers=layers,
        steps=draw(st.none() | st.integers(0, 3000)),
        loss=draw(st.sampled_from(["", "mse", "cross_entropy"])),
        watched=draw(st.booleans()),
        objective=draw(st.sampled_from(["supervised", "supervised", "contrastive"])),
        classes=draw(st.sampled_from([(), ("a", "b")])),
        unobserved=draw(st.sampled_from([(), (), ("Something was not seen.",)])),
    )
    return Recording(setup, frames, draw(st.sampled_from(get_args(Status))))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@settings(max_examples=400)
@given(recordings())
def test_any_recording_gets_a_verdict(recording):
    diagnosis = diagnose(recording)
    problems = [f.kind for f in diagnosis.findings if f.severity == "problem"]
    assert diagnosis.verdict in VERDICTS
    assert problems[:1] == ([diagnosis.verdict] if diagnosis.verdict in SICK else [])
    assert not (diagnosis.verdict == "healthy" and recording.setup.unobserved)
    for finding in diagnosis.findings:
        assert set(finding.layers) <= set(recording.names)
        assert finding.step in recording.steps
        assert finding.chart in get_args(Chart)
        assert "nan" not in finding.message
    if diagnosis.learning in ("partial", "stalled", "worsened", "diverged"):
        assert diagnosis.verdict != "healthy"


@pytest.mark.slow
def test_needs_neither_torch_nor_pandas():
    code = (
        "import sys, actlab.diagnose; sys.exit('torch' in sys.modules or 'pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
