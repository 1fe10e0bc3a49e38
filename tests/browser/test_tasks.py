"""The dashboard on a user's own model, as `actlab --task` opens it."""

import pytest
from playwright.sync_api import expect

from testbed import driver

FILE = """
import torch
import torch.nn.functional as F
from torch import nn

import actlab


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc, self.head = nn.Conv1d(2, 8, 3), nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(F.relu(self.fc(F.relu(self.conv(x)).flatten(1))))


x = torch.randn(1000, 2, 4, generator=torch.Generator().manual_seed(0))
task = actlab.Task(Net, (x, x[:, 0, :3].argmax(1)), F.cross_entropy, steps=150, lr=0.01)
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("code") / "my_model.py"


@pytest.fixture(scope="module")
def server(file, tmp_path_factory):
    file.write_text(FILE)
    with driver.serving(tmp_path_factory.mktemp("served"), task=file) as server:
        yield server


def test_the_rate_slider_kills_the_relus_and_a_fix_cures_them(visit):
    tab = visit()
    tab.finish()
    tab.says("Healthy")
    driver.control(tab.page, "set_lr").get_by_role("slider").press("End")
    tab.awaits_link("lr", "10.0")
    expect(tab.button("Try fixes")).to_be_enabled()
    tab.says("Step 150 of 150")
    tab.says("Dying units")
    tab.button("Try fixes").click()
    tab.shows("Best first")
    tab.button("Apply").first.click()
    tab.shows("Before: Dying units")
    tab.shows("After: Healthy")
    tab.shows('group["lr"]')


def test_studies_take_it_and_their_cells_open_in_the_lab(visit):
    tab = visit("compare", network="my_model.py", steps=20, values="relu, tanh")
    tab.shows("Training has finished")
    tab.choose("Open in the Lab", "Tanh")
    tab.awaits_link("activation", "tanh")
    assert tab.link["network"] == "my_model.py"
    axes = {"across_values": "0.01, 10", "up_values": "1"}
    visit("map", network="my_model.py", steps=20, **axes).shows("2 of 2 runs")


def test_an_error_shows_its_line_and_harms_nothing_else(visit, file):
    try:
        file.write_text(FILE.replace("nn.Linear(16, 16)", "nn.Linear(15, 16)"))
        tab = visit()
        expect(tab.alert).to_contain_text("my_model.py, line 15: RuntimeError")
        file.write_text("import sys\nsys.exit(1)")
        driver.nudge(tab.page, "set_lr", 1)
        expect(tab.alert).to_contain_text("my_model.py, line 2: SystemExit")
        tab.page.get_by_role("radio", name="Dead channels").click()
        tab.says("conv2")
    finally:
        file.write_text(FILE)
    tab.choose("Network", "my_model.py")
    tab.says("of 150")


def test_a_link_cannot_name_a_file(visit, file):
    other = file.with_name("other.py")
    other.write_text(f"open({str(file.with_name('ran'))!r}, 'w')")
    for network in (other, other.name):
        expect(visit(network=network).alert).to_contain_text("only `actlab --task` can open a file")
    assert not file.with_name("ran").exists()
