"""What plain pickling refuses still reaches another process, and computes the same there."""

import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from actlab import InputError
from actlab.isolation.sending import from_bytes, to_bytes


def sent(value):
    return from_bytes(to_bytes({"value": value}))["value"]


def doubled(x: torch.Tensor):
    return 2 * x


MODELS = {
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(8, 3)),
    "spectral norm": lambda: nn.Sequential(parametrizations.spectral_norm(nn.Linear(8, 3))).eval(),
    "an orthogonal GRU": lambda: parametrizations.orthogonal(nn.GRU(8, 3), "weight_hh_l0"),
    "a scripted part": lambda: nn.Sequential(torch.jit.script(nn.Linear(8, 3))),
    "a traced model": lambda: torch.jit.trace(nn.Linear(8, 3), torch.ones(8)),
    "a scripted function": lambda: torch.jit.script(doubled),
    "a decorated function": lambda: torch.no_grad()(lambda x: 2 * x),
    "a compiled function": lambda: torch.compile(lambda x: 2 * x, backend="eager"),
    "a compiled part": lambda: nn.Sequential(torch.compile(nn.Linear(8, 3), backend="eager")),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_a_model_gives_the_same_outputs(name):
    model, x = MODELS[name](), torch.randn(5, 8)
    torch.testing.assert_close(sent(model)(x), model(x), rtol=0, atol=0)


def test_a_held_lock_arrives_free():
    with (lock := threading.Lock()):
        assert sent(lock).acquire(blocking=False)


def test_open_and_closed_files_arrive_as_sinks(tmp_path):
    with (tmp_path / "binary").open("wb") as binary, (tmp_path / "text").open("a") as text:
        sent(binary).write(b"a trial")
    sent(text).write("a trial")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"", b""]


def test_an_attribute_that_cannot_be_sent_is_named():
    model = nn.Linear(8, 3)
    model.stream = (number for number in range(3))
    with pytest.raises(InputError, match=r"a generator, `Linear\.stream`"):
        sent(model)
