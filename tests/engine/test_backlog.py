"""Frames that are put off, batched or taken on another thread are the frames taken at once."""

import gc
import threading
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actlab import Event, Experiment, load, train
from actlab.engine import spec
from actlab.engine.backlog import Backlog
from actlab.engine.evaluator import SnapshotEvaluator
from actlab.engine.training import Training
from actlab.threads import threads
from tests.engine.reference import FORMULA, assert_same_run, train_members

BASE = Experiment(depth=3, width=20, steps=40)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dataset": "spirals", "activation": FORMULA, "residual": True, "norm": "layer"},
        {"dataset": "sine", "width": [9, 9, 4], "norm": "batch", "dropout": 0.1},
        {"optimizer": "sgd", "lr": 20.0, "activation": "elu"},  # diverges
        {"events": [Event(step=7, lr=0.3), Event(step=20, revive=True)]},
        {"depth": 1, "steps": 1000},  # with ranks on the way
    ],
)
def test_a_run_is_the_same_whenever_its_frames_are_taken(changes, count):
    experiment = BASE.replace(**changes)
    with threads(count):
        assert_same_run(train(experiment), train_members([experiment])[0])


@pytest.mark.parametrize("count", [1, 2])
def test_a_member_ends_at_the_frame_that_shows_its_divergence(monkeypatch, count):
    """Its batches stay finite, so it has trained on by the time that frame is taken."""
    frames = SnapshotEvaluator.frames

    def with_a_nan_loss(self, snapshots, detail):
        measured = frames(self, snapshots, detail)
        for snapshot, frame in measured.items():
            if (snapshot.experiment.seed, snapshot.step) == (1, 11):
                frame.overall["loss"] = float("nan")
        return measured

    monkeypatch.setattr(SnapshotEvaluator, "frames", with_a_nan_loss)
    experiments = [BASE.replace(seed=seed) for seed in range(3)]
    with threads(count):
        late = train_members(experiments, synchronous=False)
    assert [member.recording.frames[-1].step for member in late] == [40, 11, 40]
    for ours, theirs in zip(late, train_members(experiments), strict=True):
        assert_same_run(ours, theirs)


@pytest.mark.parametrize(("room", "batched"), [(spec.BACKLOG_BYTES, True), (0, False)])
def test_frames_are_batched_on_another_thread_if_their_weights_may_wait(monkeypatch, room, batched):
    frames = SnapshotEvaluator.frames
    calls = []

    def recording_calls(self, snapshots, detail):
        calls.append((len(snapshots), threading.current_thread() is threading.main_thread()))
        return frames(self, snapshots, detail)

    monkeypatch.setattr(SnapshotEvaluator, "frames", recording_calls)
    monkeypatch.setattr(spec, "BACKLOG_BYTES", room)
    with threads(2):
        train(BASE.replace(steps=2000))
    assert any(size > 1 and not on_main_thread for size, on_main_thread in calls) == batched


@pytest.mark.slow
def test_no_frame_waits_if_the_run_is_written_to_disk(tmp_path):
    folder, lags = tmp_path / "run", []
    with threads(2):
        train(
            BASE, folder=folder, progress=lambda n: lags.append(n - load(folder).history.step.max())
        )
    assert lags == [0] * 41


def test_buffers_are_freed_without_waiting_for_the_garbage_collector():
    """A map makes thousands of trainings."""
    gc.disable()
    try:
        training = Training([BASE], synchronous=False)
        while not training.done:
            training.advance()
        population = weakref.ref(training.population)
        group = weakref.ref(training._evaluator._groups[1])
        del training
        assert population() is None and group() is None
    finally:
        gc.enable()


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=12),
    st.integers(1, 4),
    st.integers(0, 6),
    st.booleans(),
)
def test_every_result_comes_once_and_in_order(calls, batch_size, max_submitted, background):
    working = threading.Lock()

    def work(jobs):
        assert working.acquire(blocking=False)
        threading.Event().wait(0.001)
        working.release()
        return [-job for job in jobs]

    backlog = Backlog(
        work, batch_size=batch_size, max_submitted=max_submitted, background=background
    )
    results = []
    given = 0
    for count, wait in [*calls, (0, True)]:
        jobs = range(given, given + count)
        given += count
        if wait:
            results += backlog.finish(jobs)
            assert len(results) == given
        else:
            results += backlog.add(jobs)
            assert given - len(results) < max_submitted + batch_size
    assert results == [-job for job in range(given)]
