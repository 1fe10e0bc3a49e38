"""The pages' side of the worker. Nothing here needs torch or Streamlit."""

import itertools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actlab.errors import InputError

if TYPE_CHECKING:
    from actlab.run import Run

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONWARNINGS": "ignore:resource_tracker",  # it tidies up after the worker, and says so
}
AWAY_SECONDS = 120  # as long as Streamlit keeps a disconnected session
KILLED = (
    "The training process ended abruptly, which usually means that memory ran out. What it had "
    "recorded is kept, and a new process has taken its place."
)


@dataclass(eq=False)
class Job:
    """A job in the worker: how it is steered, and all that has come back from it."""

    number: int
    worker: "Worker"
    kind: str
    arguments: dict[str, Any]
    controls: dict[str, Any]  # as last told: see `kinds.Controls`
    folders: Sequence[Path] = ()  # of the runs that it writes
    results: dict[str, Any] = field(default_factory=dict)  # replaced as it grows, never changed
    orders: list[dict[str, Any]] = field(default_factory=list)  # all that it was given
    live: bool = True
    error: str | None = None
    _runs: dict[Path, "Run"] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def cancelled(self) -> bool:
        return self.controls.get("cancelled", False)

    def tell(self, order: dict[str, Any] | None = None, **controls: Any) -> None:
        self.controls |= controls
        self.orders += [] if order is None else [order]
        if self.live:
            self.worker.send({"job": self.number, "controls": controls | {"order": order}})

    def runs(self) -> "list[Run | None]":
        """Its runs with every frame so far; None for one that has not begun."""
        from actlab.run import load  # so that the worker can start before any slow import

        with self._lock:
            for folder in self.folders:
                with suppress(InputError, OSError):  # not there yet, or cancelled and removed
                    if folder in self._runs:
                        self._runs[folder].refresh()
                    else:
                        self._runs[folder] = load(folder)
            return [self._runs.get(folder) for folder in self.folders]


class Worker:
    """The training process, which every tab shares. One that is killed is replaced."""

    def __init__(self, task_file: Path | None = None) -> None:
        self.task_file = task_file  # the one file of a user's code that it may run
        self.jobs: dict[int, Job] = {}  # that have not ended
        self.away: dict[Job, threading.Timer] = {}  # whose tab has gone, and may come back
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._process: subprocess.Popen[str] | None = None
        self._running()

    def start(
        self,
        kind: str,
        arguments: dict[str, Any],
        folders: Sequence[Path] = (),
        results: dict[str, Any] | None = None,
        **controls: Any,
    ) -> Job:
        """`results` are those of an earlier attempt, to show until new ones come."""
        job = Job(next(self._numbers), self, kind, arguments, controls, folders, results or {})
        if folders:
            arguments = arguments | {"folders": [str(folder) for folder in folders]}
        with self._lock:
            self.jobs[job.number] = job
            self.send({"job": job.number, "start": [kind, arguments], "controls": controls})
        return job

    def park(self, job: Job) -> None:
        """Pause a job whose tab has gone. Unless it is claimed in time, it is cancelled."""

        def expire() -> None:
            if self.away.pop(job, None) and job.live:
                job.tell(cancelled=True)

        job.tell(away=True)
        timer = self.away[job] = threading.Timer(AWAY_SECONDS, expire)
        timer.daemon = True
        timer.start()

    def claim(self, wanted: Callable[[Job], bool]) -> Job | None:
        """Take over a parked job, which goes on from where it was."""
        for job in filter(wanted, list(self.away)):
            if timer := self.away.pop(job, None):
                timer.cancel()
                job.tell(away=False)
                return job
        return None

    def send(self, message: dict[str, Any]) -> None:
        with self._lock, suppress(OSError):  # the listener reports a death
            print(json.dumps(message), file=self._running().stdin, flush=True)

    def _running(self) -> "subprocess.Popen[str]":
        if self._process is None:
            # -P keeps the user's working directory off the import path. In a group of its own,
            # Ctrl-C does not reach it: it leaves when this process, and so its stdin, is gone.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "actlab.jobs", str(self.task_file or "")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | ENVIRONMENT,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            threading.Thread(target=self._listen, args=(self._process,), daemon=True).start()
        return self._process

    def _listen(self, process: "subprocess.Popen[str]") -> None:
        ready = False  # one that ends before it says so would do the same again
        for line in process.stdout or ():
            if not line.endswith("\n"):  # killed in mid-sentence
                break
            message = json.loads(line)
            if "ready" in message:
                ready = True
            elif "update" in message:
                job = self.jobs[message["job"]]
                job.results = job.results | message["update"]
            else:
                job = self.jobs.pop(message["job"])
                job.error, job.live = message["error"], False
        process.wait()
        with self._lock:
            self._process = None
            while self.jobs:
                _, job = self.jobs.popitem()
                job.error = KILLED if ready else "The training process failed; see the terminal."
                job.live = False
            if ready:
                self._running()
