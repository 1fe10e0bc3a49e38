"""Capture on its own: one pass of any module, with no optimizer and no loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from actlab.capture import ModuleIndex, Tracer
from actlab.measure.frame import Measurements, make_frames


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc, self.out = nn.Conv1d(1, 4, 3), nn.Linear(24, 5), nn.Linear(5, 2)
        self.conv.bias.data[1] = -50

    def forward(self, x):
        return self.out(torch.tanh(self.fc(F.relu(self.conv(x)).flatten(1))))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_pass_is_measured_in_any_gradient_mode(mode):
    torch.manual_seed(0)
    model, x = Net(), torch.randn(32, 1, 8)
    index = ModuleIndex(model)
    with mode(), Tracer(index) as tracer:
        model(x)
    ((sites, stats),) = (zip(*own.layers.items(), strict=True) for own in tracer.passes)
    (frame,), zeros = make_frames([Measurements(0, stats, {}, {})]), model.conv(x) <= 0
    assert index.names(sites) == ["conv", "fc"]
    assert frame.layers["sparsity"] == pytest.approx([zeros.float().mean().item(), 0])
    assert frame.layers["dead"].tolist() == [0.25, 0]
    assert not nn.modules.module._has_any_global_hook()
    assert torch._C._len_torch_function_stack() == 0


def test_gradients_that_come_back_are_measured():
    torch.manual_seed(0)
    model, x = Net(), torch.randn(32, 1, 8)
    with Tracer(ModuleIndex(model)) as tracer:
        model(x).square().sum().backward()
    pre = model.fc(F.relu(model.conv(x)).flatten(1))
    (gradient,) = torch.autograd.grad(model.out(pre.tanh()).square().sum(), pre)
    *_, last = tracer.passes[0].layers.values()
    assert last.gradient.rms == pytest.approx(gradient.square().mean().sqrt().item())
