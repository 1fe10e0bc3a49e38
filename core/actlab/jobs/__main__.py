"""The worker: takes orders as JSON lines on stdin, answers on stdout, and leaves with stdin.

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
from typing import Any

from actlab.errors import InputError
from actlab.jobs import kinds
from actlab.jobs.kinds import JOBS, Controls
from actlab.studies import parallel
from actlab.studies.train import cancelled

_answers = os.fdopen(os.dup(1), "w", buffering=1)
_answering = threading.Lock()
_jobs: dict[int, Controls] = {}


def _answer(**message: Any) -> None:
    with _answering:
        print(json.dumps(message), file=_answers)


def _work(job: int, kind: str, arguments: dict[str, Any]) -> None:
    controls, error = _jobs[job], None
    cancelled.set(controls.stopped)
    try:
        with suppress(CancelledError), closing(JOBS[kind](controls, **arguments)) as updates:
            for update in () if controls.cancelled else updates:
                if update is not None:
                    _answer(job=job, update=update)
                if controls.stopped():
                    break
    except InputError as problem:
        error = str(problem)
    except OSError as problem:
        error = f"Could not write the run to disk: {problem.strerror or problem}."
    except Exception as problem:
        logging.exception("job %s failed", kind)
        error = f"Training failed ({type(problem).__name__}). The terminal has the details."
    del _jobs[job]
    _answer(job=job, ended=True, error=error)


def main() -> None:
    os.dup2(2, 1)  # nothing that a library prints may pass for an answer
    # On Windows, loading a library that looks at stdin hangs while another thread is reading it.
    orders = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.argv = sys.argv[1:]  # a task's file finds itself there, with no arguments
    kinds.task_file = Path(sys.argv[0]) if any(sys.argv) else None
    parallel.is_our_process = True
    gc.freeze()
    _answer(ready=True)
    for line in orders:
        message = json.loads(line)
        job = message["job"]
        if "start" in message:
            _jobs[job] = Controls()
        if controls := _jobs.get(job):
            controls.tell(**message["controls"])
        if "start" in message:
            threading.Thread(target=_work, args=(job, *message["start"]), daemon=True).start()
    os._exit(0)  # the runs are safe on disk, and nobody is left to wait for the threads


if __name__ == "__main__":
    main()
