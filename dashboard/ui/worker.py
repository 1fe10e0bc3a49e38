"""The pages' side of the training process (`actlab.live`): one process, shared by every tab."""

import itertools
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import streamlit as st

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONWARNINGS": "ignore:resource_tracker",  # it tidies up after the worker, and says so
}
KILLED = (
    "The training process was killed, which usually means that memory ran out. What it had "
    "recorded is kept, and a new process has taken its place."
)


@dataclass(eq=False)
class Job:
    number: int
    worker: "Worker"
    arguments: dict[str, Any]
    controls: dict[str, Any]  # as last told: see actlab.live.controls
    updates: SimpleQueue[Any] = field(default_factory=SimpleQueue)
    ended: bool = False
    error: str | None = None

    @property
    def cancelled(self) -> bool:
        return self.controls.get("cancelled", False)

    def tell(self, order: dict[str, Any] | None = None, **controls: Any) -> None:
        self.controls |= controls
        if not self.ended:
            self.worker.send({"job": self.number, "controls": controls | {"order": order}})

    def news(self) -> list[Any]:
        """The updates since the last call."""
        return [self.updates.get_nowait() for _ in range(self.updates.qsize())]


class Worker:
    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}  # that have not ended
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._process: subprocess.Popen[str] | None = None
        self._running()

    def start(self, kind: str, arguments: dict[str, Any], **controls: Any) -> Job:
        job = Job(next(self._numbers), self, arguments, controls)
        with self._lock:
            self.jobs[job.number] = job
            self.send({"job": job.number, "start": [kind, arguments], "controls": controls})
        return job

    def send(self, message: dict[str, Any]) -> None:
        with self._lock, suppress(BrokenPipeError):  # the listener reports a death
            print(json.dumps(message), file=self._running().stdin, flush=True)

    def _running(self) -> "subprocess.Popen[str]":
        if self._process is None:
            # -P keeps the user's working directory off the import path. In a session of its own,
            # Ctrl-C does not reach it: it leaves when this process, and so its stdin, is gone.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "actlab.live"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | ENVIRONMENT,
                start_new_session=True,
            )
            threading.Thread(target=self._listen, args=(self._process,), daemon=True).start()
        return self._process

    def _listen(self, process: "subprocess.Popen[str]") -> None:
        for line in process.stdout or ():
            if not line.endswith("\n"):  # killed in mid-sentence
                break
            message = json.loads(line)
            if "update" in message:
                self.jobs[message["job"]].updates.put(message["update"])
            else:
                job = self.jobs.pop(message["job"])
                job.error, job.ended = message["error"], True
        killed = process.wait() < 0
        with self._lock:
            self._process = None
            while self.jobs:
                _, job = self.jobs.popitem()
                job.error = KILLED if killed else "The training process failed; see the terminal."
                job.ended = True
            if killed:
                self._running()


@st.cache_resource(show_spinner=False)
def shared_worker() -> Worker:
    return Worker()
