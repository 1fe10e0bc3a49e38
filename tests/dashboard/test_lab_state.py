"""The Lab's state against the real worker, without a browser."""

import io
import random
import time

import numpy as np
import pytest
import torch

import actlab
from actlab import Event, Experiment
from actlab.jobs import client
from actlab.jobs.client import Worker
from actlab.report import export
from ui.lab import MORE_STEPS, Lab
from ui.tab import Tab

SMALL = Experiment(dataset="xor", depth=2, width=8, lr=0.01, steps=120)

pytestmark = pytest.mark.xdist_group("lab")  # one worker for all


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACTLAB_HOME", str(tmp_path_factory.mktemp("worker")))
        worker = Worker()
    yield worker
    worker._process.stdin.close()


def until(lab, reached):
    deadline = time.monotonic() + 90
    while not (lab.follow() or reached()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def finish(lab):
    lab.set_speed(0)
    if lab.active:
        lab.play(True)
    until(lab, lambda: not lab.active and lab.current and lab.run.status != "running")


@pytest.fixture
def lab(worker):
    """Paused at step 0."""
    lab = Lab(Tab(worker))
    lab.start(SMALL, playing=False)
    until(lab, lambda: lab.current)
    yield lab
    lab.tab.cancel("lab")


def step_to(lab, step):
    while (before := lab.step) < step:
        lab.single_step()
        until(lab, lambda: lab.step > before)


def test_it_steps_while_paused_and_plays_to_the_end(lab):
    step_to(lab, 3)
    assert (lab.run.recording.steps.tolist(), lab.playing, lab.moving()) == (
        [0, 1, 2, 3],
        False,
        False,
    )
    finish(lab)
    assert (lab.step, lab.run.status) == (120, "finished")


def test_stepping_through_the_past_trains_nothing(lab):
    step_to(lab, 3)
    lab.index = 1
    lab.single_step()
    assert (lab.step, len(lab.run.recording.frames)) == (2, 4)
    lab.single_step()
    assert (lab.step, lab.index) == (3, -1)


def test_a_change_in_mid_run_keeps_the_run_and_leaves_the_tab_alone(lab):
    step_to(lab, 2)
    name = lab.name
    lab.intervene(lr=0.3)
    finish(lab)
    assert (lab.name, lab.tab.experiment, lab.rate) == (name, SMALL, 0.3)
    assert lab.run.name.endswith("rate 0.3 at step 2")
    assert lab.experiment == SMALL.replace(events=[Event(step=2, lr=0.3)])
    np.testing.assert_equal(lab.run.weights, actlab.train(lab.experiment, frames=2).weights)

    lab.tab.use(SMALL.replace())  # as when a cell of the map is opened
    until(lab, lambda: lab.name != name and lab.current)
    assert lab.experiment == SMALL


def test_a_change_in_the_past_branches_there_and_keeps_later_ones(lab):
    step_to(lab, 4)
    lab.intervene(lr=0.3)
    until(lab, lambda: lab.experiment.events)
    name, lab.index = lab.name, 1
    lab.intervene(revive=True)
    finish(lab)
    assert lab.name != name
    assert lab.experiment.events == (Event(step=1, revive=True), Event(step=4, lr=0.3))


def test_a_change_at_the_end_makes_the_run_longer(lab):
    finish(lab)
    lab.intervene(lr=0.1)
    finish(lab)
    assert lab.step == lab.tab.experiment.steps == 120 + MORE_STEPS


def test_only_a_different_experiment_starts_again(lab):
    name = lab.name
    lab.tab.use(SMALL.replace())
    lab.follow()
    assert lab.name == name
    lab.tab.use(SMALL.replace(bias=-1))
    until(lab, lambda: lab.name != name and lab.current)
    assert lab.run.experiment.bias == -1


def test_a_reload_takes_the_run_over_but_a_second_tab_does_not(lab, worker):
    step_to(lab, 2)
    second, reloaded = Lab(Tab(worker, SMALL)), Lab(Tab(worker, SMALL))
    second.follow(lab.name)
    second.tab.cancel("lab")
    lab.tab.leave()
    reloaded.follow(lab.name)
    assert second.name != lab.name == reloaded.name
    assert (reloaded.step, reloaded.playing) == (2, False)
    step_to(reloaded, 3)


def settle(lab):
    until(lab, lambda: lab.current and not lab.moving())


def test_the_past_stays_still_after_a_step(lab):
    step_to(lab, 3)
    settle(lab)
    for lab.index in (1, 0):
        assert not lab.moving()  # or the replay slider would vanish


def test_play_goes_on_from_the_frame_on_screen_and_step_stops_at_the_end(lab):
    finish(lab)
    name, seen = lab.name, []
    lab.single_step()
    assert (lab.name, lab.step) == (name, 120)
    lab.index = 50
    start = lab.step
    lab.play(True)
    until(lab, lambda: seen.append(lab.step) or not lab.moving())
    assert (lab.name, seen[-1]) == (name, 120)
    assert start <= seen[0] and seen == sorted(seen)


def test_a_revival_shows_while_paused_and_changes_of_one_step_are_one_event(lab):
    lab.start(SMALL.replace(bias=-3), playing=False)
    settle(lab)
    dead = sum(map(len, lab.run.dead_units.values()))
    for rate in (0.1, 0.03):
        lab.intervene(lr=rate)
    lab.intervene(revive=True)
    settle(lab)
    assert lab.experiment.events == (Event(step=0, lr=0.03, revive=True),)
    assert (lab.step, lab.playing) == (1, False)
    assert sum(map(len, lab.run.dead_units.values())) < dead


def test_a_lost_connection_pauses_every_job_and_coming_back_resumes_it(lab):
    lab.start(SMALL.replace(steps=10**6))
    grid = {"experiment": SMALL.settings(), "axes": {"seed": list(range(40))}, "own_init": False}
    study = lab.tab.follow("map", grid)
    lab.tab.leave()
    time.sleep(1)
    lab.poll()
    step, name = lab.step, lab.name
    time.sleep(0.5)
    lab.poll()
    assert lab.step == step and study.live
    lab.tab.come_back()
    until(lab, lambda: lab.step > step and not study.live)
    assert (lab.name, len(study.results)) == (name, 40)


def test_after_a_long_absence_the_run_goes_on_from_where_it_was(lab, monkeypatch):
    monkeypatch.setattr(client, "PARKED_SECONDS", 0)
    step_to(lab, 3)
    job = lab.job
    lab.tab.leave()
    while job.live:
        time.sleep(0.01)
    lab.tab.come_back()
    lab.follow()
    assert lab.step >= 3 and lab.playing
    finish(lab)
    assert lab.step == 120


def test_fixes_and_the_sick_run_outlast_applying_one(lab):
    lab.start(SMALL.replace(bias=-5))
    finish(lab)
    sick = lab.run
    lab.try_fixes()
    until(lab, lambda: not lab.tab.jobs["fixes"].live and sick.fixes)
    lab.poll()
    for fix in sick.fixes[:2]:
        lab.apply(fix)
        finish(lab)
        assert (lab.tried, lab.run.experiment) == (sick, sick.experiment.replace(**fix.changes))
    lab.apply(next(fix for fix in sick.fixes if not fix.changes))
    lab.follow()
    assert (lab.run, lab.active, lab.experiment) == (sick, False, sick.experiment)


def test_a_study_is_found_as_it_was_left_but_for_the_users_changes():
    tab = Tab(None, SMALL, page="map")
    tab.send_to_lab(SMALL.replace(activation="tanh", lr=1, seed=2))
    tab.experiment = tab.experiment.replace(bias=-1)
    tab.go_to("map")
    assert tab.experiment == SMALL.replace(bias=-1)


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_controls_shows_the_run_that_the_link_describes(lab, seed):
    moves, rates = random.Random(seed), iter(np.geomspace(0.001, 0.05, 40).tolist())

    def scrub():
        if lab.current and not lab.moving():
            lab.index = moves.randrange(-1, len(lab.run.recording.frames) - 1)

    def change_rate():
        asked.append(next(rates))
        lab.intervene(lr=asked[-1])
        assert asked[-1] in (lab.rate, *(event.lr for event in lab.experiment.events))

    def step():
        before, still = lab.step, not lab.moving() and not lab.at_end
        lab.single_step()
        settle(lab)
        assert lab.step > before if still else lab.step >= before

    def play():
        before = 0 if lab.at_end else lab.step
        lab.play(not lab.playing)
        assert lab.step >= before

    def reconnect():
        lab.tab.leave()
        lab.tab.come_back()

    asked = []
    controls = [
        scrub, scrub, change_rate, step, step, play, play, reconnect,
        lambda: lab.intervene(revive=True),
        lambda: lab.set_speed(moves.choice([0, 1, 4])),
        lambda: time.sleep(0.05),
    ]  # fmt: skip
    for _ in range(30):
        moves.choice(controls)()
        lab.follow()
    lab.play(False)
    settle(lab)

    steps = [event.step for event in lab.experiment.events]
    assert steps == sorted(set(steps))
    assert not asked or asked[-1] in [event.lr for event in lab.experiment.events]
    copy = actlab.load(io.BytesIO(export.as_zip(lab.run)))
    last = lab.run.recording.frames[-1].step
    again = actlab.train(lab.experiment.replace(steps=last), frames=2)
    assert (copy.experiment, copy.history.step.iloc[-1]) == (lab.experiment, last)
    torch.testing.assert_close(copy.weights, again.weights, rtol=0, atol=0)
