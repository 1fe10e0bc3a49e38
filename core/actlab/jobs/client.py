"""The pages' side of the worker. Nothing here needs torch or Streamlit.

The messages that pass between the two sides are listed in `jobs/__main__.py`.
"""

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

WORKER_ENVIRONMENT = {
    # The worker shares the cores with the server and the browser.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Python's resource tracker tidies up after the worker, and would say so.
    "PYTHONWARNINGS": "ignore:resource_tracker",
}
# How long a parked job waits for its tab: as long as Streamlit keeps a disconnected session.
PARKED_SECONDS = 120

KILLED = (
    "The training process ended abruptly, which usually means that memory ran out. What it had "
    "recorded is kept, and a new process has taken its place."
)
FAILED_TO_START = "The training process failed; see the terminal."


@dataclass(eq=False)
class Job:
    """A page's handle on a job in the worker. It steers the job, and holds what has come back.

    Another thread sets `results`, `error` and `live` at any moment. `results` is replaced as it
    grows and never changed in place, so a page can safely loop over it.
    """

    number: int
    worker: "Worker"
    kind: str  # a key of `kinds.JOBS`
    arguments: dict[str, Any]
    controls: dict[str, Any]  # the values last sent; see `controls.Controls`
    folders: Sequence[Path] = ()  # of the runs that it writes
    results: dict[str, Any] = field(default_factory=dict)
    orders: list[dict[str, Any]] = field(default_factory=list)  # every order sent, oldest first
    live: bool = True  # until the worker reports that it has ended
    error: str | None = None
    _runs: dict[Path, "Run"] = field(default_factory=dict)
    _runs_lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def cancelled(self) -> bool:
        return self.controls.get("cancelled", False)

    def tell(self, order: dict[str, Any] | None = None, **controls: Any) -> None:
        """Send the job new values of its controls, and an order if there is one."""
        self.controls |= controls
        if order is not None:
            self.orders.append(order)
        if self.live:
            self.worker.send({"job": self.number, "controls": controls | {"order": order}})

    def runs(self) -> "list[Run | None]":
        """Return the run in each folder with every frame so far, or None if it has not begun."""
        from actlab.run import load  # imported late, so that the worker can be started first

        with self._runs_lock:
            for folder in self.folders:
                with suppress(InputError, OSError):  # not there yet, or cancelled and removed
                    if folder in self._runs:
                        self._runs[folder].refresh()
                    else:
                        self._runs[folder] = load(folder)
            return [self._runs.get(folder) for folder in self.folders]


class Worker:
    """The training process, which every tab shares. If it is killed, a new one replaces it."""

    def __init__(self, task_file: Path | None = None) -> None:
        self.task_file = task_file  # the one file of a user's code that it may run
        self._live_jobs: dict[int, Job] = {}  # by number
        self._parked: dict[Job, threading.Timer] = {}  # each with the timer that will cancel it
        self._job_numbers = itertools.count()
        self._lock = threading.RLock()
        self._process: subprocess.Popen[str] | None = None
        self._ensure_process()

    def start(
        self,
        kind: str,
        arguments: dict[str, Any],
        folders: Sequence[Path] = (),
        results: dict[str, Any] | None = None,
        **controls: Any,
    ) -> Job:
        """Start a job. `results` are those of an earlier attempt, to show until new ones come."""
        job = Job(
            number=next(self._job_numbers),
            worker=self,
            kind=kind,
            arguments=arguments,
            controls=controls,
            folders=folders,
            results=results or {},
        )
        if folders:
            arguments = arguments | {"folders": [str(folder) for folder in folders]}
        with self._lock:
            self._live_jobs[job.number] = job
            self.send({"job": job.number, "start": [kind, arguments], "controls": controls})
        return job

    def park(self, job: Job) -> None:
        """Pause a job whose tab has gone. Unless it is claimed in time, it is cancelled."""

        def expire() -> None:
            still_parked = self._parked.pop(job, None) is not None
            if still_parked and job.live:
                job.tell(cancelled=True)

        job.tell(away=True)
        timer = threading.Timer(PARKED_SECONDS, expire)
        timer.daemon = True
        self._parked[job] = timer
        timer.start()

    def claim(self, is_wanted: Callable[[Job], bool]) -> Job | None:
        """Take over the first parked job that is wanted. It goes on from where it was."""
        for job in list(self._parked):
            if not is_wanted(job):
                continue
            timer = self._parked.pop(job, None)
            if timer is None:  # it has just expired, or another tab was quicker
                continue
            timer.cancel()
            job.tell(away=False)
            return job
        return None

    def send(self, message: dict[str, Any]) -> None:
        """Write a message to the process. If that has died, the listener reports it."""
        with self._lock, suppress(OSError):
            print(json.dumps(message), file=self._ensure_process().stdin, flush=True)

    def _ensure_process(self) -> "subprocess.Popen[str]":
        if self._process is None:
            # -P keeps the user's working directory off the import path. In a group of its own,
            # Ctrl-C does not reach it: it leaves when this process, and so its stdin, is gone.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "actlab.jobs", str(self.task_file or "")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | WORKER_ENVIRONMENT,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            threading.Thread(target=self._listen, args=(self._process,), daemon=True).start()
        return self._process

    def _listen(self, process: "subprocess.Popen[str]") -> None:
        """Pass a process's answers on to their jobs, until the process ends."""
        assert process.stdout is not None
        was_ready = False
        for line in process.stdout:
            if not line.endswith("\n"):  # it was killed in the middle of a message
                break
            message = json.loads(line)
            if "ready" in message:
                was_ready = True
            elif "update" in message:
                job = self._live_jobs[message["job"]]
                job.results = job.results | message["update"]
            else:
                _mark_ended(self._live_jobs.pop(message["job"]), message["error"])
        process.wait()
        self._on_process_ended(was_ready)

    def _on_process_ended(self, was_ready: bool) -> None:
        with self._lock:
            self._process = None
            while self._live_jobs:
                _, job = self._live_jobs.popitem()
                _mark_ended(job, KILLED if was_ready else FAILED_TO_START)
            if was_ready:  # a process that failed while starting would only fail again
                self._ensure_process()


def _mark_ended(job: Job, error: str | None) -> None:
    job.error = error  # first, so that a page which sees the job end also sees why
    job.live = False
