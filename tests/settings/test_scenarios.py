import numpy as np
import pytest

from actlab import Experiment
from actlab.charts import board
from actlab.diagnose import VERDICTS
from actlab.settings.scenarios import SCENARIOS
from actlab.studies.train import train_together

SHOWN_BY = {
    "healthy": {"sparsity", "dead", "gradient"},
    "dying_units": {"dead"},
    "unscaled_data": {"signal", "loss", "dead"},
    "vanishing_gradients": {"gradient"},
    "saturation": {"saturation", "inputs"},
    "exploding_gradients": {"loss", "signal"},
    "no_gradient": {"gradient"},
}


def test_the_first_is_the_default_experiment():
    assert next(iter(SCENARIOS)) == "healthy"
    assert SCENARIOS["healthy"].experiment == Experiment()


def test_each_fits_on_a_button_and_says_what_to_look_for():
    assert len({scenario.experiment for scenario in SCENARIOS.values()}) == len(SCENARIOS) == 11
    for scenario in SCENARIOS.values():
        assert len(scenario.title.split()) <= 3
        assert scenario.look_for.endswith(".")
        assert scenario.verdict in VERDICTS


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.slow
def test_shows_its_verdict_on_five_seeds(name):
    scenario = SCENARIOS[name]
    experiments = [scenario.experiment.replace(seed=seed) for seed in range(5)]
    together = [experiments] if scenario.experiment.settings().get("depth") else zip(experiments)
    runs = [run for group in together for run in train_together(group, frames=3, verdict_only=True)]
    assert [run.verdict for run in runs] == [scenario.verdict] * 5
    first_screen = board.first_row_names(runs[0].recording.setup, runs[0].diagnosis)
    assert ({"attention"} if "attention" in name else SHOWN_BY[scenario.verdict]) <= set(
        first_screen
    )


def test_the_explosion_builds_up_over_several_frames():
    (run,) = train_together([SCENARIOS["exploding_relu"].experiment], verdict_only=True)
    loss = run.recording.overall("loss")
    assert run.status == "diverged"
    assert np.count_nonzero(loss[np.nanargmin(loss) :] > 2 * np.nanmin(loss)) >= 3


def test_large_steps_do_what_its_sentence_says():
    (run,) = train_together([SCENARIOS["large_steps"].experiment], verdict_only=True)
    dead = run.units.assign(dead=lambda t: t.state == "dead").pivot(
        index="step", columns=["layer", "unit"], values="dead"
    )
    assert dead.loc[:6].iloc[-1].mean() >= 0.5
    assert (dead.cummax() & ~dead).any().sum() > 20  # have come back at some time
    assert dead.iloc[-1].sum() > dead.loc[:6].iloc[-1].sum()
    assert run.layers.query("step == 500").pre_grad_rms.max() == 0
