"""Watches models on a make-believe accelerator, and prints how often the device was read."""

import json

import torch
import torch.nn.functional as F
from torch import nn

import actlab
from testbed.accelerator import DEVICE, OnDevice


def train(depth, device):
    torch.manual_seed(0)
    hidden = (part for _ in range(depth) for part in (nn.Linear(300, 300), nn.ReLU()))
    model = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), *hidden, nn.Linear(300, 3)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, foreach=False)
    reads_before = OnDevice.reads
    with actlab.watch(model, quiet=True) as run:
        for _ in range(12):
            x = torch.randn(64, 8)
            loss = F.cross_entropy(model(x.to(device)), x[:, :3].argmax(1).to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    measures = run.layers[["sparsity", "act_std", "pre_grad_rms", "weight_norm"]]
    return {
        "reads": OnDevice.reads - reads_before,
        "steps": run.history.step.tolist(),
        "measures": measures.to_numpy().tolist(),
    }


print(json.dumps([train(4, "cpu"), train(4, DEVICE), train(16, DEVICE)]))
