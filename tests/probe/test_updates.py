"""`update_ratio` agrees with a direct calculation, however the update is made."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab
from actlab.capture import ModuleIndex
from actlab.probe import updates
from actlab.probe.checks import LoopChecks
from actlab.probe.updates import UpdateMeter

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


def subtract_in_place(layer, change):
    layer.weight.data -= change


def assign_data(layer, change):
    layer.weight.data = layer.weight.data - change


def replace_parameter(layer, change):
    layer.weight = nn.Parameter(layer.weight.data - change)


def measured_and_direct_ratio(layer, change, update=subtract_in_place):
    before, meter = layer.weight.detach().double().clone(), UpdateMeter(layer)
    meter.start(dict(layer.named_parameters()))
    update(layer, change)
    meter.finish()
    after = layer.weight.detach().double()
    assert meter.moved == {"weight"}
    return meter.sizes["weight"].ratio, float((after - before).norm() / after.norm())


def test_a_loop_that_assigns_to_data_reads_as_one_that_subtracts_in_place(mlp, batch):
    runs = []
    for assigns in (False, True):
        torch.manual_seed(0)
        model = mlp()
        with actlab.watch(model) as run:
            for _ in range(40):
                x, y = batch()
                model.zero_grad()
                F.cross_entropy(model(x), y).backward()
                for parameter in model.parameters():
                    if assigns:
                        parameter.data = parameter.data - 0.5 * parameter.grad
                    else:
                        parameter.data -= 0.5 * parameter.grad
        runs.append(run)
    in_place, assigned = (run.recording.by_layer("update_ratio") for run in runs)
    assert (in_place[1:] > 0).all()
    np.testing.assert_array_equal(assigned, in_place)
    assert runs[1].verdict == runs[0].verdict == "healthy"


@pytest.mark.parametrize("update", [subtract_in_place, assign_data, replace_parameter])
def test_a_layer_that_fits_the_budget_is_measured_exactly(update):
    layer, change = nn.Linear(300, 400), torch.zeros(400, 300)
    change[1] = 0.01  # a row that every second row would miss
    measured, direct = measured_and_direct_ratio(layer, change, update)
    assert measured == pytest.approx(direct, rel=1e-5)


ROWS, COLUMNS = 4100, 512  # a little over two blocks of a sketch


def only_rows(rows):
    change = torch.zeros(ROWS, COLUMNS)
    change[rows] = torch.randn_like(change[rows])
    return change


CHANGES = {
    "one of four interleaved gates": lambda: only_rows(slice(1, None, 4)),
    "one of four stacked gates": lambda: only_rows(slice(1025, 2050)),
    "three rows of an embedding": lambda: only_rows([7, 2051, 4099]),
    "one column": lambda: torch.randn(ROWS, 1) * (torch.arange(COLUMNS) == 5),
    "rank one": lambda: torch.randn(ROWS, 1) ** 3 * torch.rand(COLUMNS),
    "the same everywhere": lambda: torch.ones(ROWS, COLUMNS),
    "at the edge of rounding": lambda: 1e-6 * torch.randn(ROWS, COLUMNS),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_sketched_layer_is_close_to_the_direct_figure(case, monkeypatch):
    monkeypatch.setattr(updates, "COPIED_ENTRIES", 0)
    layer = nn.Linear(COLUMNS, ROWS)
    measured, direct = measured_and_direct_ratio(layer, 1e-3 * CHANGES[case](), assign_data)
    assert measured == pytest.approx(direct, rel=0.03, abs=0)


def test_a_layer_that_is_resized_has_no_ratio():
    layer = nn.Linear(3, 4, bias=False)
    meter = UpdateMeter(layer)
    meter.start({"weight": layer.weight})
    layer.weight.data = torch.ones(5, 3)
    meter.finish()
    assert meter.sizes == {}


@pytest.mark.parametrize("update", [None, subtract_in_place, assign_data, replace_parameter])
def test_only_weights_that_stay_the_same_mean_that_no_step_is_taken(update):
    layer = nn.Linear(3, 4, bias=False)
    checks = LoopChecks(ModuleIndex(layer), None)
    for _ in range(2):
        checks.before_backward()
        checks.after_backward()
    if update:
        update(layer, 0.1)
    faults = [observation.kind for observation in checks.observations(0, ())]
    assert faults == ([] if update else ["no_step"])
