"""Models with side effects, and a script that trains each and prints all that could have changed.

usage: side_effects.py TOOL FOLDER CASE...

TOOL is "none", "watch", "inspect" or "try_fixes". Each case trains for a while, has the tool used
on it, and then trains on, so that anything which the tool disturbed goes on to matter.
"""

import csv
import hashlib
import json
import logging
import os
import random
import sys
import tempfile
import threading
import warnings
import weakref
from collections import deque, namedtuple
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

STEPS = 12
CASES = {}
calls = []  # of the hooks, and of anything else that a case wants to count
counter = 0


def case(build):
    CASES[build.__name__] = build
    return build


def around(*middle):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), *middle, nn.Linear(16, 3))


class Doing(nn.Module):
    """A layer that holds anything, and passes its input through any function."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.fc = function, nn.Linear(16, 16)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        changed = self.function(self, x)
        return self.fc(x if changed is None else changed).relu()


# The forward pass changes the model.


@case
def momentum_encoder():
    def follow(self, x):
        with torch.no_grad():
            self.key.weight.lerp_(self.fc.weight, 0.1)
        return x + self.key(x)

    return around(Doing(follow, key=nn.Linear(16, 16).requires_grad_(False)))


@case
def moving_codebook():
    def quantise(self, x):
        nearest = torch.cdist(x.detach(), self.codes).argmin(1)
        self.codes.data[nearest[0]] = 0.8 * self.codes[nearest[0]] + 0.2 * x[0].detach()
        return x + 0.1 * self.codes[nearest]

    return around(Doing(quantise, codes=nn.Parameter(torch.randn(4, 16), requires_grad=False)))


@case
def constraints():
    def limit(self, x):
        self.fc.weight.data = 0.9 * self.fc.weight.data.renorm(2, 0, 0.5)
        self.fc.bias.detach().numpy()[0] += 0.01
        return x + self.table(torch.randint(500, (len(x),)))

    return around(Doing(limit, table=nn.Embedding(500, 16, max_norm=1)))


@case
def large_weights_written_in_place():
    def decay(self, x):
        self.large.data.mul_(0.9)
        self.mapped.add_(1)
        return x + self.large[0, :16]

    mapped = torch.from_numpy(np.zeros(1 << 19, np.float32))
    return around(Doing(decay, large=nn.Parameter(torch.randn(512, 1024)), mapped=mapped))


class Memory:
    def __init__(self):
        self.entries, self.totals = deque(), np.zeros(1)


@case
def nested_caches():
    def remember(self, x):
        self.nested[0]["seen"].append(len(x))
        self.memory.entries.append(x.detach().sum())
        self.memory.totals += 1
        self.note(len(x))
        self.last = x

    notes = []
    layer = Doing(remember, nested=[{"seen": []}], memory=Memory(), notes=notes, note=notes.append)
    return around(layer)


@case
def references_to_itself():
    def through(self, x):
        return self.by_lambda(x) + self.by_weakref()(x) + self.by_method(x)

    norm = nn.BatchNorm1d(16)
    references = {"by_lambda": lambda x: norm(x), "by_weakref": weakref.ref(norm)}
    return around(Doing(through, norm=norm, by_method=norm.forward, **references))


@case
def every_generator():
    def jitter(self, x):
        noise = random.random() + np.random.rand() + torch.rand(()) + self.numpy.random()
        return x + 0.01 * (noise + torch.rand((), generator=self.torch))

    generators = {"numpy": np.random.default_rng(0), "torch": torch.Generator().manual_seed(0)}
    return around(Doing(jitter, **generators), nn.Dropout(0.2), nn.RReLU())


@case
def scripted():
    with warnings.catch_warnings(action="ignore"):
        block = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.3))
        return around(torch.jit.script(block))


@case
def reparametrised():
    with warnings.catch_warnings(action="ignore"):
        old = nn.utils.weight_norm(nn.Linear(16, 16))
    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))
    return around(old, nn.Tanh(), spectral, nn.BatchNorm1d(16).eval(), nn.ReLU())


class CountingActivation(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope, self.seen = nn.Parameter(torch.ones(())), [[]]

    def forward(self, x):
        self.seen[0].append(1)
        self.slope.data.mul_(0.999)
        return x * torch.sigmoid(self.slope * x)


@case
def activation_with_state():
    return around(nn.Linear(16, 16), CountingActivation())


@case
def holds_what_cannot_be_copied():
    def log(self, x):
        with self.lock:
            self.file.write("pass\n")
            self.logger.warning("pass")

    logger = logging.getLogger("side_effects")
    logger.handlers = [logging.FileHandler("logger.txt")]
    file = Path("log.txt").open("w", buffering=1)  # noqa: SIM115
    temporary = tempfile.NamedTemporaryFile(dir=".", prefix="temporary")  # noqa: SIM115
    return around(Doing(log, lock=threading.Lock(), file=file, logger=logger, temporary=temporary))


# Hooks.


class Tally:
    count = 0

    def __call__(self, *_):
        Tally.count += 1
        calls.append("object")


@case
def hooks_that_observe():
    def to_file(module, args, output):
        with Path("hook.txt").open("a") as file:
            file.write("called\n")

    def count(module, args):
        global counter
        counter += 1

    model = around()
    model.register_forward_hook(lambda *_: calls.append("lambda"))
    model[0].register_forward_hook(to_file)
    model[0].register_forward_hook(lambda *_: print("from a hook"))
    model[1].register_forward_pre_hook(count)
    model[1].register_forward_hook(Tally())
    model[2].register_full_backward_hook(lambda *_: calls.append("backward"))
    model[2].weight.register_hook(lambda _: calls.append("gradient"))
    return model


@case
def hooks_that_compute():
    def double(module, args, output):
        calls.append("double")
        return 2 * output

    model = around()
    model.register_forward_pre_hook(lambda _, args: args[0] - 0.5)
    model[0].register_forward_hook(double)
    return model


@case
def global_hook():
    model = around()
    handle = nn.modules.module.register_module_forward_hook(lambda *_: calls.append("global"))
    cleanups.append(handle.remove)
    return model


# The forward pass reaches outside the model. `inspect` runs it, as it has been asked to.


def reaches_outside(build):
    build.reaches_outside = True
    return case(build)


@reaches_outside
def prints_logs_and_saves():
    folder = Path.cwd()

    def report(self, x):
        self.count += 1
        if self.count % 5 == 0:
            torch.save(self.fc.state_dict(), folder / "partial.pt")
            (folder / "partial.pt").replace(folder / "snapshot.pt")
            np.save("weights.npy", self.fc.weight.detach().numpy())
            print("saved", self.count)
            with Path("log.csv").open("a") as file:
                csv.writer(file).writerow([self.count])

    return around(Doing(report, count=0))


class Counts(nn.Linear):
    def forward(self, x):
        global counter
        counter += 1
        return super().forward(x) * (1 + 0.01 * counter)


class Appends(nn.Linear):
    def forward(self, x):
        calls.append(len(x))
        return super().forward(x)


class Chatty(nn.Module):
    def forward(self, x):
        print(tuple(x.shape), file=sys.stderr)
        return x.tanh()


@reaches_outside
def global_counter():
    return around(Counts(16, 16))


@reaches_outside
def global_list():
    return around(Appends(16, 16))


@reaches_outside
def activation_that_prints():
    return around(nn.Linear(16, 16), Chatty())


class UsesTeacher(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            hint = teacher(x)
        return super().forward(x) + hint


@reaches_outside
def module_outside_the_model():
    global teacher
    teacher = nn.BatchNorm1d(16)
    return around(UsesTeacher(16, 16))


# Unusual ways to run.


@case
def conditional():
    def branch(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    return around(Doing(branch))


class Overwrites(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


@case
def overwrites_its_input():
    return Overwrites(*around())


Pair = namedtuple("Pair", "x y")
cleanups, teacher = [], None


def describe(value, seen):
    """Return a form of any value that can be compared between processes."""
    if isinstance(value, torch.Tensor):
        gradient = describe(value.grad, seen) if value.is_leaf else None
        return [describe(value.detach().numpy(), seen), value.requires_grad, gradient]
    if isinstance(value, np.ndarray):
        return hashlib.sha1(value.tobytes()).hexdigest()[:12]
    if isinstance(value, torch.Generator):
        return describe(value.get_state(), seen)
    if isinstance(value, np.random.Generator):
        return str(value.bit_generator.state)
    if isinstance(value, int | float | str | None):
        return repr(value)
    if isinstance(value, torch.jit.ScriptModule):
        modes = [module.training for module in value.modules()]
        return describe([value.state_dict(keep_vars=True), modes], seen)
    if isinstance(value, dict):  # hooks are kept by a number that counts all hooks ever made
        return [[isinstance(k, str) and k, describe(part, seen)] for k, part in value.items()]
    if isinstance(value, list | tuple | deque):
        return [describe(part, seen) for part in value]
    if isinstance(value, nn.Module | Memory) and id(value) not in seen:
        seen.add(id(value))
        # While a model is watched, its calls are reported through this private slot of PyTorch's.
        attributes = {k: v for k, v in vars(value).items() if k != "_compiled_call_impl"}
        return describe(attributes, seen)
    return type(value).__name__


def files():
    """A temporary file has a random name."""
    paths = sorted(Path().iterdir())
    return [[path.name[:9], hashlib.sha1(path.read_bytes()).hexdigest()] for path in paths]


def settings():
    stance = torch._dynamo.eval_frame._stance.stance
    grad_modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    filters = [str(entry) for entry in warnings.filters if "hook" in str(entry)]
    return [stance, grad_modes, filters, torch.get_num_threads(), sys.getprofile(), Path.cwd().name]


def train(model, optimizer, data, seen_settings):
    for x, y in data:
        optimizer.zero_grad()
        F.cross_entropy(model(x.clone()), y).backward()
        seen_settings.append(settings())
        optimizer.step()


def run_case(name, tool):
    """Returns what is compared, and what the tool itself reported."""
    global counter, teacher
    counter, teacher, Tally.count = 0, None, 0
    calls.clear()
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = CASES[name]()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    data = [Pair(x, x[:, :3].argmax(1)) for x in torch.randn(STEPS, 64, 8)]
    seen_settings, run = [], None
    if tool != "none":
        import actlab
    if tool in ("watch", "try_fixes"):
        run = actlab.watch(model, quiet=True)
    train(model, optimizer, data, seen_settings)
    report = {}
    if run:
        run.close()
    if tool == "inspect":
        run = actlab.inspect(model, data, loss=F.cross_entropy, quiet=True)
    if tool == "try_fixes":
        try:
            fixes = actlab.try_fixes(run, progress=lambda done, planned: None)
            report["had_trials"] = any(fix.changes and fix.scores for fix in fixes)
        except actlab.InputError as error:
            report["refusal"] = str(error)
    if run:
        steps, unobserved = run.recording.steps.tolist(), run.recording.setup.unobserved
        report |= {"status": run.status, "last_step": steps[-1], "unobserved": unobserved}
    model_after_tool = describe(model, set())
    train(model, optimizer, data[:3], seen_settings)
    state = {
        "model_after_tool": model_after_tool,
        "data": describe(data, set()),
        "model": describe([model.state_dict(), teacher], set()),
        "optimizer": describe(deepcopy(optimizer.state_dict()), set()),
        "random": describe([torch.get_rng_state(), np.random.rand(), random.random()], set()),
        "calls": [list(calls), counter, Tally.count],
        "files": files(),
        "settings": seen_settings,
    }
    while cleanups:
        cleanups.pop()()
    return state, report


def main(tool, folder, *names):
    torch.set_num_threads(1)
    results = {}
    for name in names:
        Path(folder, name).mkdir(parents=True)
        os.chdir(Path(folder, name))
        print("CASE", name, flush=True), print("CASE", name, file=sys.stderr, flush=True)
        results[name] = run_case(name, tool)
    Path(folder, "results.json").write_text(json.dumps(results))
    sys.exit(5)


if __name__ == "__main__":
    main(*sys.argv[1:])
