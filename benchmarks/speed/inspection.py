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
from typing import Any

import numpy as np
import torch
import transformers
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

import actlab
from benchmarks.speed.timing import heading, row
from testbed.driver import ROOT

Batches = list[dict[str, Tensor]]
# Each model's activation modules, the modules that read a gated product, and its flat region's end.
MODELS = {
    "microsoft/resnet-50": ("*activation", None, 0.0),
    "distilbert/distilbert-base-uncased": ("*ffn.activation", None, -0.63),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("*mlp.act_fn", "down_proj", -1.06),
}


def images() -> Batches:
    """Crops of scikit-learn's two photographs."""
    photos = [
        torch.tensor(own.copy()).permute(2, 0, 1) / 255 for own in load_sample_images().images
    ]
    corners = np.random.default_rng(0).integers((200, 410), size=(64, 2))
    crops = [photos[n % 2][:, y : y + 224, x : x + 224] for n, (y, x) in enumerate(corners)]
    return [{"pixel_values": own} for own in ((torch.stack(crops) - 0.45) / 0.225).split(8)]


def texts(name: str) -> Batches:
    """Paragraphs of the manual, padded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    manual = "".join(page.read_text("utf-8") for page in sorted((ROOT / "docs").glob("*.md")))
    prose = [own for own in manual.split("\n\n") if len(own) > 120 and "|" not in own][:32]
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
    pattern, reader, flat = MODELS[name]
    totals: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(int))
    real, held, handles = None, {}, []

    def measure(path: str, pre: Tensor, out: Tensor) -> None:
        pre, out = (
            own.movedim(1, -1).flatten(0, -2) if real is None else own[real] for own in (pre, out)
        )
        own = totals[path]
        own["zero"] += (out == 0).sum(0)
        own["flat"] += (pre <= flat).sum(0)
        own["rows"] += len(out)
        for key, values in {"pre": pre, "out": out, "size": out.abs(), "square": out**2}.items():
            own[key] += values.sum(0).double()
        own["max"] = max(own["max"], out.max().item())

    for path, module in model.named_modules():
        if fnmatch(path, pattern) and not isinstance(module, nn.Identity):
            if reader:
                after = model.get_submodule(f"{path.rpartition('.')[0]}.{reader}")
                handles += [
                    module.register_forward_pre_hook(lambda _, args: held.update(pre=args[0])),
                    after.register_forward_pre_hook(
                        lambda _, a, p=path: measure(p, held["pre"], a[0])
                    ),
                ]
            else:
                handles.append(
                    module.register_forward_hook(lambda _, a, out, p=path: measure(p, a[0], out))
                )
    for batch in batches:
        real = batch["attention_mask"].bool() if "attention_mask" in batch else None
        plain(model, [batch])
    for handle in handles:
        handle.remove()
    return totals


def race(name: str) -> None:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    batches = images() if "resnet" in name else texts(name)
    ways: dict[str, Callable[[], Any]] = {
        "plain": partial(plain, model, batches),
        "hooks": partial(hooked, name, model, batches),
        "ours": partial(actlab.inspect, model, batches, quiet=True),
    }
    seconds, results = defaultdict(list), {}
    for way, run in [*ways.items()] * 3:
        began = time.perf_counter()
        results[way] = run()
        seconds[way].append(time.perf_counter() - began)
    bare, hooks, ours = (statistics.median(own) for own in seconds.values())
    inspected, counted = results["ours"], results["hooks"]
    dead = {
        n: (own["zero"] == own["rows"]).nonzero().flatten().tolist() for n, own in counted.items()
    }
    means = [own["out"].mean().item() / own["rows"] for own in counted.values()]
    same = inspected.dead_units == dead and np.allclose(
        inspected.layers.act_mean, means, 1e-3, 1e-5
    )
    ratios = (f"{ours / bare:.2f}×", f"{hooks / ours:.2f}×")
    row(
        name.split("/")[1], f"{bare:.1f} s", *ratios, "equal" if same else "DIFFER", inspected.state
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
