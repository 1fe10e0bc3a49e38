"""A task's trials run in helper processes, and leave no mark on the user's process or files."""

import importlib
import os
import pickle
import random
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import actlab
from actlab import InputError, Task
from actlab.studies import parallel
from actlab.studies.helpers import shared_helpers

pytestmark = pytest.mark.slow


def in_helper(work):
    (helper,) = shared_helpers(1, confined=True)
    return helper.submit(work).result(timeout=300)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The user's working directory."""
    folder = tmp_path / "project"
    (folder / "kept").mkdir(parents=True)
    for name in ("best.pt", "log.txt", "best.npy", "kept/notes.txt"):
        (folder / name).write_text("the user's")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("absolute", [False, True])
def test_writes_seem_to_work_and_change_nothing(absolute, project):
    def work(folder):
        import gzip
        import logging
        import shutil
        import tempfile

        import numpy as np
        from safetensors.torch import save_file

        assert (folder / "kept" / "notes.txt").read_text() == "the user's"
        assert "log.txt" in os.listdir(folder) and (folder / "best.pt").exists()  # noqa: PTH208
        with open(folder / "log.txt", "r+") as file:  # noqa: PTH123
            file.write("THE")
        assert (folder / "log.txt").read_text() == "THE user's"
        logging.FileHandler(folder / "log.txt").emit(logging.makeLogRecord({"msg": "a trial"}))
        torch.save(torch.ones(2), folder / "new.pt")
        os.replace(folder / "new.pt", folder / "best.pt")  # noqa: PTH105
        assert torch.load(folder / "best.pt").tolist() == [1, 1]
        torch.save(torch.zeros(2), f=str(folder / "best.pt"))
        save_file({"weight": torch.ones(2)}, folder / "best.pt")
        np.save(folder / "best.npy", np.ones(2))
        np.savetxt(folder / "log.txt", np.ones(2))
        np.ones(2).tofile(folder / "best.npy")
        (folder / "deep" / "er").mkdir(parents=True)
        shutil.copy(folder / "best.pt", folder / "deep" / "er")
        with gzip.open(folder / ".." / "beside.gz", "wt") as file:
            file.write("a trial")
        (folder / "latest").symlink_to(folder / "kept" / "notes.txt")
        (folder / "latest").write_text("a trial")
        (folder / "best.npy").unlink()
        shutil.rmtree(folder / "kept")
        with tempfile.TemporaryDirectory() as temporary:
            Path(temporary, "file").touch()
        return Path.cwd()

    before = files_in(project.parent)
    working_directory = in_helper(partial(work, project if absolute else Path()))
    assert files_in(project.parent) == before
    assert not working_directory.exists()


def test_a_write_that_cannot_be_redirected_is_refused(project):
    def work():
        import io

        io.FileIO(project / "log.txt", "w")

    with pytest.raises(PermissionError, match=r"a trial may not change .*log\.txt"):
        in_helper(work)
    assert (project / "log.txt").read_text() == "the user's"


SCRIPT = """
import csv, logging, multiprocessing, os, pickle, random, signal, sys, threading, warnings
from pathlib import Path
import numpy as np, torch
from torch import nn
from actlab import compare, stress, try_fixes, watch
from actlab.studies import parallel

parallel.cores = lambda: 1
print("ran", flush=True)
HERE, LOCK, calls = Path(__file__).parent, threading.Lock(), []
LOG = open(HERE / "handle.log", "a", buffering=1)
TABLE = csv.writer(LOG)

class Net(nn.Sequential):
    def forward(self, x):
        with LOCK:
            calls.append(1)
        if len(calls) % 20 == 1:
            print("NOISE"); os.write(2, b"NOISE"); warnings.warn("NOISE"); logging.error("NOISE")
            LOG.write("step"); TABLE.writerow([1])
            with open("relative.log", "a") as file:
                file.write(Path("settings.txt").read_text())
            torch.save(self.state_dict(), HERE / "best.pt")
        return super().forward(x)

torch.manual_seed(0)
model = Net(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
model.register_forward_hook(lambda *_: calls.append(1))
nn.init.constant_(model[0].bias, -9)
optimizer = torch.optim.Adam(model.parameters(), 0.02)
with watch(model, quiet=True) as run:
    for x in torch.randn(40, 64, 8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        optimizer.step()

def state():
    return (
        len(calls), {path: path.read_bytes() for path in HERE.iterdir()},
        random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
        dict(os.environ), os.getcwd(), sys.path[:], torch.get_num_threads(),
        [signal.getsignal(number) for number in signal.valid_signals()],
        multiprocessing.get_start_method(allow_none=True),
    )

before = state()
print("TRIALS", flush=True); print("TRIALS", file=sys.stderr, flush=True)
best = try_fixes(run, progress=lambda *_: None)[0]
assert best.works and best.changes == {"bias": 0}, best
stress(run.task().replace(steps=3), ["tanh"], seeds=1)
compare(run.task().replace(steps=3), lr=[0.1])
changed = [(old, new) for old, new in zip(before, state()) if old != new]
assert not changed, changed
Path(sys.argv[1]).write_bytes(pickle.dumps(run.task()))
"""


def test_a_script_whose_forward_logs_prints_and_saves_is_untouched(project, tmp_path):
    (project / "train.py").write_text(SCRIPT)
    (project / "kept" / "notes.txt").rename("settings.txt")
    (project / "kept").rmdir()
    (tmp_path / "tmp").mkdir()
    done = subprocess.run(
        [sys.executable, "train.py", tmp_path / "task.pickle"],
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("ran") == 1
    assert done.stdout.endswith("TRIALS\n") and done.stderr.endswith("TRIALS\n")
    assert not list((tmp_path / "tmp").glob("actlab*"))

    # The script has exited, and its task loads in a process that never saw its classes.
    task = pickle.loads((tmp_path / "task.pickle").read_bytes())
    before = files_in(project)
    assert actlab.sweep(task, bias=[0]).verdict[0] == "healthy"
    assert files_in(project) == before


def test_a_task_that_cannot_be_sent_names_the_object(mlp, rows):
    class Counter:
        def __init__(self):
            self.ticks = (tick for tick in range(10**6))
            self.calls = 0

    counter = Counter()

    def counting_loss(output, y):
        counter.calls += 1
        return F.cross_entropy(output, y)

    task = Task(mlp, rows, counting_loss, steps=3)
    message = r"cannot be sent.* a generator, `counter\.ticks` in .*counting_loss"
    with pytest.raises(InputError, match=message):
        actlab.try_fixes(actlab.train(task))
    with pytest.raises(InputError, match=message):
        cloudpickle.dumps(task)


@pytest.mark.parametrize("can_be_sent", [True, False])
def test_progress_and_the_trials_draw_from_their_own_streams(can_be_sent, mlp, rows):
    attached = None if can_be_sent else (number for number in range(3))
    threads, drawn = set(), []

    def loss(output, y, attached=attached):
        threads.add(threading.get_ident())
        return F.cross_entropy(output + random.random(), y)

    def draw(done, total):
        drawn.extend(torch.rand(()).item() for _ in range(2000))

    task = Task(mlp(nn.Dropout(0.2)), rows, loss, steps=10)
    quiet = actlab.sweep(task, seed=range(3))
    torch.manual_seed(5)
    assert actlab.sweep(task, seed=range(3), progress=draw).equals(quiet)
    torch.manual_seed(5)
    assert drawn == [torch.rand(()).item() for _ in drawn]
    assert threads == (set() if can_be_sent else {threading.get_ident()})


def test_an_error_in_a_trial_names_the_users_line(mlp, rows):
    parent = os.getpid()
    task = Task(
        mlp, rows, lambda *pair: F.cross_entropy(*pair) * (1 / (os.getpid() == parent)), steps=3
    )
    with pytest.raises(InputError, match=r"test_helpers.py, line \d+: ZeroDivisionError.*getpid"):
        actlab.try_fixes(actlab.train(task))


def test_a_notebooks_lines_are_quoted_too(mlp, rows, monkeypatch):
    import linecache

    cell, names = "def loss(output, y):\n    return 1 / 0\n", {}
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    exec(compile(cell, "<cell>", "exec"), names)
    with pytest.raises(InputError, match=r"line 2: ZeroDivisionError.*`return 1 / 0`"):
        actlab.sweep(Task(mlp, rows, names["loss"]), lr=[0.1])


def test_a_comparison_equals_train_with_a_loader_that_has_workers_and_in_float64(mlp, rows):
    torch.set_default_dtype(torch.float64)
    try:
        loader = DataLoader(TensorDataset(rows[0].double(), rows[1]), 512, True, num_workers=1)
        task = Task(mlp, loader, F.cross_entropy, steps=2)
        (run,) = actlab.compare(task, lr=[0.1])
        assert run.task().source is task.source and run.experiment.lr == 0.1
        alone = actlab.train(task.replace(lr=0.1))
        torch.testing.assert_close(run.weights, alone.weights, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_module_that_helpers_cannot_import_trains_here_but_gets_no_trials(mlp, rows, monkeypatch):
    module = type(sys)("made_in_memory")
    exec(
        "import torch\ndef loss(*pair): return torch.nn.functional.cross_entropy(*pair)",
        vars(module),
    )
    monkeypatch.setitem(sys.modules, module.__name__, module)
    task = Task(mlp, rows, module.loss, steps=3)
    assert list(actlab.sweep(task, lr=[0.01, 0.1]).status) == ["finished"] * 2
    with pytest.raises(InputError, match=r"cannot be loaded in another process.*made_in_memory"):
        actlab.try_fixes(actlab.train(task))


def test_a_module_that_was_edited_is_imported_again(mlp, rows, project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for value in (1, 22):
        (project / "edited_score.py").write_text(f"def score(output, y): return {value}")
        importlib.invalidate_caches()
        score = importlib.reload(importlib.import_module("edited_score")).score
        task = Task(mlp, rows, F.cross_entropy, steps=1, score=score)
        assert actlab.sweep(task, lr=[0.1]).val_score[0] == value
    del sys.modules["edited_score"]


def test_a_trial_that_kills_its_helper_is_tried_twice_and_then_reported(mlp, rows):
    task = Task(mlp, rows, F.cross_entropy)
    scratch_folder = in_helper(lambda: os.environ["TMPDIR"])
    (result,) = parallel.train_many([(0, task)], train=lambda _: os._exit(1), trials=True)
    assert "died twice" in str(result[0])
    assert in_helper(lambda: os.environ["TMPDIR"]) == scratch_folder  # so it had been removed
