"""`actlab.inspect` on pretrained models, against plain passes and hand-written hooks.

    python -m benchmarks.speed.inspection [MODEL ...]

It downloads the models. The hooks take the same measures of each activation, but none of attention.
Their counts are compared with ours.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

import actlab
from benchmarks.speed.timing import ROUNDS, heading, row
from testbed.driver import ROOT

Batches = list[dict[str, Tensor]]


class Activations(NamedTuple):
    """Where the hand-written hooks find a model's activations."""

    pattern: str  # It matches the paths of the activation modules.
    flat_below: float  # The pre-activation at which the flat region ends.
    gated_reader: str | None = None  # In a gated block, the sibling that reads the product.


MODELS = {
    "microsoft/resnet-50": Activations("*activation", flat_below=0.0),
    "distilbert/distilbert-base-uncased": Activations("*ffn.activation", flat_below=-0.63),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Activations(
        "*mlp.act_fn", flat_below=-1.06, gated_reader="down_proj"
    ),
}


def images() -> Batches:
    """Crops of scikit-learn's two photographs."""
    photos = [
        torch.tensor(photo.copy()).permute(2, 0, 1) / 255 for photo in load_sample_images().images
    ]
    corners = np.random.default_rng(0).integers((200, 410), size=(64, 2))
    crops = [photos[n % 2][:, y : y + 224, x : x + 224] for n, (y, x) in enumerate(corners)]
    normalised = (torch.stack(crops) - 0.45) / 0.225
    return [{"pixel_values": batch} for batch in normalised.split(8)]


def texts(name: str) -> Batches:
    """Paragraphs of the manual, padded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    manual = "".join(page.read_text("utf-8") for page in sorted((ROOT / "docs").glob("*.md")))
    prose = [text for text in manual.split("\n\n") if len(text) > 120 and "|" not in text][:32]
    options = {
        "padding": True,
        "truncation": True,
        "max_length": 128,
        "return_token_type_ids": False,
    }
    return [
        dict(tokenizer(prose[n : n + 8], return_tensors="pt", **options)) for n in range(0, 32, 8)
    ]


def plain(model: nn.Module, batches: Batches) -> None:
    with torch.no_grad():
        for batch in batches:
            model(**batch)


def hooked(name: str, model: nn.Module, batches: Batches) -> dict[str, dict[str, Any]]:
    """Measures each activation with hand-written hooks, and returns its totals by its path."""
    activations = MODELS[name]
    totals_by_path: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(int))
    real_tokens = None  # The current batch's mask. Images have none.
    latest_gate = {}

    def as_rows(values: Tensor) -> Tensor:
        """Returns the shape (positions, units), without padding."""
        if real_tokens is None:
            return values.movedim(1, -1).flatten(0, -2)
        return values[real_tokens]

    def measure(path: str, pre: Tensor, out: Tensor) -> None:
        pre, out = as_rows(pre), as_rows(out)
        totals = totals_by_path[path]
        totals["zero"] += (out == 0).sum(0)
        totals["flat"] += (pre <= activations.flat_below).sum(0)
        totals["rows"] += len(out)
        for key, values in {"pre": pre, "out": out, "size": out.abs(), "square": out**2}.items():
            totals[key] += values.sum(0).double()
        totals["max"] = max(totals["max"], out.max().item())

    def after_activation(path: str, module: nn.Module, inputs: tuple, output: Tensor) -> None:
        measure(path, inputs[0], output)

    def before_gate(module: nn.Module, inputs: tuple) -> None:
        latest_gate["pre"] = inputs[0]

    def before_reader(path: str, module: nn.Module, inputs: tuple) -> None:
        measure(path, latest_gate["pre"], inputs[0])

    handles = []
    for path, module in model.named_modules():
        if not fnmatch(path, activations.pattern) or isinstance(module, nn.Identity):
            continue
        if activations.gated_reader:
            block_path, _, _ = path.rpartition(".")
            reader = model.get_submodule(f"{block_path}.{activations.gated_reader}")
            handles.append(module.register_forward_pre_hook(before_gate))
            handles.append(reader.register_forward_pre_hook(partial(before_reader, path)))
        else:
            handles.append(module.register_forward_hook(partial(after_activation, path)))
    for batch in batches:
        real_tokens = batch["attention_mask"].bool() if "attention_mask" in batch else None
        plain(model, [batch])
    for handle in handles:
        handle.remove()
    return totals_by_path


def counts_agree(run: actlab.Run, totals_by_path: dict[str, dict[str, Any]]) -> bool:
    """Says whether `inspect` found the same dead units and mean outputs as the hooks."""
    dead_units, means = {}, []
    for path, totals in totals_by_path.items():
        dead_units[path] = (totals["zero"] == totals["rows"]).nonzero().flatten().tolist()
        means.append(totals["out"].mean().item() / totals["rows"])
    return run.dead_units == dead_units and np.allclose(run.layers.act_mean, means, 1e-3, 1e-5)


def race(name: str) -> None:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    batches = images() if "resnet" in name else texts(name)
    ways: dict[str, Callable[[], Any]] = {
        "plain": partial(plain, model, batches),
        "hooks": partial(hooked, name, model, batches),
        "ours": partial(actlab.inspect, model, batches, quiet=True),
    }
    seconds, results = defaultdict(list), {}
    for _ in range(ROUNDS):
        for way, job in ways.items():
            began = time.perf_counter()
            results[way] = job()
            seconds[way].append(time.perf_counter() - began)
    medians = {way: statistics.median(samples) for way, samples in seconds.items()}
    row(
        name.split("/")[1],
        f"{medians['plain']:.1f} s",
        f"{medians['ours'] / medians['plain']:.2f}×",
        f"{medians['hooks'] / medians['ours']:.2f}×",
        "equal" if counts_agree(results["ours"], results["hooks"]) else "DIFFER",
        results["ours"].state,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS))
    transformers.logging.set_verbosity_error()
    heading(
        ["Model", "Plain passes", "`inspect` ÷ plain", "Hooks ÷ `inspect`", "Counts", "Verdict"]
    )
    with tempfile.TemporaryDirectory() as os.environ["ACTLAB_HOME"]:
        for chosen in parser.parse_args().models:
            race(chosen)
