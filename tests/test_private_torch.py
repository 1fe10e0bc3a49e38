"""A release of PyTorch that lacks a private name is refused, with that name."""

import tomllib
from operator import attrgetter
from pathlib import Path

import pytest
import torch
import torch._dynamo
from packaging.requirements import Requirement

from actlab import InputError
from actlab.private_torch import required


def check_everything():
    required.check_torch()
    required.check_compiler()


@pytest.mark.parametrize(
    "path",
    [name for name in required.ATTRIBUTES + required.COMPILER_ATTRIBUTES if "Tensor" not in name],
)
def test_a_missing_attribute_is_named(path, monkeypatch):
    owner, _, name = path.rpartition(".")
    monkeypatch.delattr(attrgetter(owner)(torch) if owner else torch, name)
    with pytest.raises(InputError, match=f"no longer has torch.{path}, "):
        check_everything()


@pytest.mark.parametrize(
    ("path", "name"), required.NAMES_IN_FUNCTIONS + required.COMPILER_NAMES_IN_FUNCTIONS
)
def test_a_name_that_would_only_go_unmatched_is_named_too(path, name, monkeypatch):
    names_used_by = required._names_used_by
    monkeypatch.setattr(required, "_names_used_by", lambda code: names_used_by(code) - {name})
    with pytest.raises(InputError, match=f"no longer has `{name}` in torch.{path}"):
        check_everything()


def test_the_releases_of_pytorch_are_bounded_and_include_this_one():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    (wanted,) = (Requirement(line) for line in project["dependencies"] if line.startswith("torch"))
    assert torch.__version__.partition("+")[0] in wanted.specifier
    assert "2.99" not in wanted.specifier
