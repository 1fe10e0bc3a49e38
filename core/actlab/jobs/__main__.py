"""The worker: the process that trains for the dashboard. It exits when its stdin closes.

It reads one JSON message a line from stdin:

    {"job": 3, "start": [kind, arguments], "controls": {...}}    starts a job
    {"job": 3, "controls": {...}}                                steers it

It answers in the same way on stdout:

    {"ready": true}                                              once, after its imports
    {"job": 3, "update": {...}}                                  whatever the job yields
    {"job": 3, "ended": true, "error": null}                     the job's last message

Each job has a thread. Torch computes outside the interpreter's lock, so one user's huge network
does not hold up the others.
"""

import gc
import json
import logging
import os
import sys
import threading
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TextIO

from actlab.errors import InputError
from actlab.jobs import kinds
from actlab.jobs.controls import Controls
from actlab.studies import parallel
from actlab.studies.train import cancelled

STDIN = 0
STDOUT = 1
STDERR = 2


class JobRunner:
    """Starts a thread for each job that is asked for, and sends back what comes of it."""

    def __init__(self, answers: TextIO) -> None:
        self._answers = answers
        self._answer_lock = threading.Lock()  # keeps the lines of two threads apart
        self._controls: dict[int, Controls] = {}  # of the jobs that have not ended, by number

    def answer(self, **message: Any) -> None:
        with self._answer_lock:
            print(json.dumps(message), file=self._answers)

    def receive(self, message: dict[str, Any]) -> None:
        """Start or steer a job. A message for a job that has just ended is dropped."""
        number = message["job"]
        if "start" in message:
            self._controls[number] = Controls()
        controls = self._controls.get(number)
        if controls is None:
            return
        controls.update(**message["controls"])
        if "start" in message:
            kind, arguments = message["start"]
            threading.Thread(target=self._run, args=(number, kind, arguments), daemon=True).start()

    def _run(self, number: int, kind: str, arguments: dict[str, Any]) -> None:
        """Run a job to its end. However it ends, the page is told."""
        message = None
        try:
            with suppress(CancelledError):
                self._send_updates(number, kind, arguments)
        except InputError as error:
            message = str(error)
        except OSError as error:
            message = f"Could not write the run to disk: {error.strerror or error}."
        except Exception as error:
            logging.exception("job %s failed", kind)
            message = f"Training failed ({type(error).__name__}). The terminal has the details."
        del self._controls[number]
        self.answer(job=number, ended=True, error=message)

    def _send_updates(self, number: int, kind: str, arguments: dict[str, Any]) -> None:
        controls = self._controls[number]
        cancelled.set(controls.should_stop)  # lets a training stop between two yields as well
        with closing(kinds.JOBS[kind](controls, **arguments)) as updates:
            if controls.cancelled:
                return
            for update in updates:
                if update is not None:
                    self.answer(job=number, update=update)
                if controls.should_stop():
                    return


def _take_over_pipes() -> tuple[TextIO, TextIO]:
    """Return private copies of stdin and stdout, and point the public ones elsewhere."""
    # Nothing that a library prints may pass for an answer.
    answers = os.fdopen(os.dup(STDOUT), "w", buffering=1)
    os.dup2(STDERR, STDOUT)
    # On Windows, loading a library that looks at stdin hangs while another thread is reading it.
    requests = os.fdopen(os.dup(STDIN))
    os.dup2(os.open(os.devnull, os.O_RDONLY), STDIN)
    return requests, answers


def main() -> None:
    """Serve until stdin closes. The one argument is a task's file, or the empty string."""
    requests, answers = _take_over_pipes()
    sys.argv = sys.argv[1:]  # a task's file finds itself there, with no arguments
    kinds.task_file = Path(sys.argv[0]) if any(sys.argv) else None
    parallel.is_our_process = True
    gc.freeze()  # later collections need not walk through all that has been imported

    runner = JobRunner(answers)
    runner.answer(ready=True)
    for line in requests:
        runner.receive(json.loads(line))
    os._exit(0)  # the runs are safe on disk, and nobody is left to wait for the threads


if __name__ == "__main__":
    main()
