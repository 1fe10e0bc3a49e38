"""Layers that no single curve describes: PReLU with its own slopes, and sparse codes."""

import numpy as np
import pytest
import torch
from torch import nn

import actlab

pytestmark = pytest.mark.usefixtures("nothing_left_behind")

SLOPES = [0.0, 0.004, -0.1, 0.3, 0.9, -0.6]  # the first three are flat


@pytest.mark.parametrize("slopes", [SLOPES, [0.5, -0.5] * 3, [0.004]])
@pytest.mark.parametrize("images", [False, True])
def test_each_unit_of_a_prelu_is_flat_by_its_own_slope(slopes, images):
    first = nn.Conv2d(4, 6, 1) if images else nn.Linear(4, 6)
    x = torch.randn(32, 4, 3, 3) if images else torch.randn(32, 4)
    model = nn.Sequential(first, nn.PReLU(len(slopes)), nn.Flatten(), nn.LazyLinear(2))
    model(x)
    model[1].weight.data = torch.tensor(slopes)
    first.bias.data = torch.tensor([-50.0, -50, 0, -50, 0, 0])
    (layer,) = actlab.inspect(model, x).layers.itertuples()

    pre = first(x)
    output = model[1](pre)
    (slope,) = torch.autograd.grad(output.sum(), pre)
    is_flat = ((slope <= 0.05) & (slope >= -0.25)).transpose(0, 1).flatten(1)
    is_zero = (output == 0).transpose(0, 1).flatten(1)
    assert layer.flat == pytest.approx(is_flat.float().mean().item())
    assert layer.stuck == layer.off == pytest.approx(is_flat.all(1).float().mean().item())
    assert layer.sparsity == pytest.approx(is_zero.float().mean().item())
    assert layer.dead == pytest.approx(is_zero.all(1).float().mean().item())


class TopK(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.encoder, self.decoder = nn.Linear(4, 8), nn.Linear(8, 32), nn.Linear(32, 4)

    def code(self, x):
        pre = self.encoder(self.up(x).relu())
        values, chosen = pre.topk(4)
        return torch.zeros_like(pre).scatter(-1, chosen, values)

    def forward(self, x):
        return self.decoder(self.code(x))


def test_a_code_has_no_figures_of_pre_activations(tmp_path):
    model, x = TopK(), torch.randn(64, 4)
    run = actlab.inspect(model, x)
    up, code = run.layers.itertuples()
    assert up.pre_mean == pytest.approx(model.up(x).mean().item(), abs=1e-6)
    assert np.isnan(code.pre_mean) and code.overflow == 0
    of_values = run.layers.filter(regex="^pre_(?!grad)")  # so also any metric that is added later
    assert of_values.iloc[0].notna().all() and of_values.iloc[1].isna().all()
    assert code.act_mean == pytest.approx(model.code(x).mean().item(), rel=1e-5)
    assert code.sparsity == pytest.approx(28 / 32)
    histograms = run.recording.frames[-1].pictures["pre_histogram"]
    assert histograms[0].sum() == 64 * 8 and np.isnan(histograms[1]).all()
    run.export(tmp_path / "report.html")  # its charts can still be drawn
    run.export(tmp_path / "run.zip")
