"""The helper processes that studies train in, and that later studies use again.

This module does not import torch, so that helpers can start while their caller imports it, and so
that a helper for tasks can confine itself first.
"""

import atexit
import gc
import multiprocessing
import os
import secrets
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import loky
import psutil

from actlab.isolation import scratch
from actlab.isolation.imports import ModuleVersions, import_path, users_module_versions

HELPER_BYTES = 1 << 30  # of memory set aside for each process; torch itself takes a third of this
IDLE_SECONDS = 120  # without work, after which a helper exits
PARENT_CHECK_SECONDS = 0.5  # between a helper's checks that its parent is still alive


class Helper:
    """One helper process. It starts with its first job, and again after it has exited or died.

    A `confined` one is for tasks: it runs a user's code, with no console and in a scratch folder.
    MLPs have helpers of their own, whose global state no user's code can have changed.
    """

    def __init__(self, *, confined: bool) -> None:
        self._scratch: Path | None = None
        if confined:
            self._scratch = Path(tempfile.gettempdir(), f"actlab-{secrets.token_hex(8)}")
        self._lock = threading.Lock()
        self._executor = self._new_executor()

    def start(self) -> Future:
        """The future is done when the process is ready for work."""
        return self._submit(os.getpid)

    def submit(self, work: Callable[[], Any], *, enter_scratch: bool = True) -> Future:
        """The future raises `loky.BrokenProcessPool` if the process dies."""
        if self._scratch is None:
            return self._submit(work)
        job = ConfinedJob(
            pickled_work=cloudpickle.dumps(work),
            scratch_folder=self._scratch,
            enter_scratch=enter_scratch,
            users_directory=Path.cwd(),
            import_path=import_path(),
            environment=dict(os.environ),
        )
        future = self._submit(job.run)
        future.add_done_callback(self._clean_up_if_dead)
        return future

    def close(self) -> None:
        """The process exits once it has finished the jobs that it has."""
        self._executor.shutdown(wait=False)

    def _submit(self, work: Callable[[], Any]) -> Future:
        with self._lock:
            try:
                return self._executor.submit(work)
            except RuntimeError:  # it has died, or was closed
                self._executor = self._new_executor()
                return self._executor.submit(work)

    def _new_executor(self) -> loky.ProcessPoolExecutor:
        return loky.ProcessPoolExecutor(
            max_workers=1,
            timeout=IDLE_SECONDS,
            initializer=_set_up_helper,
            initargs=(os.getpid(), self._scratch),
            # By default loky takes 300 MB for a leak, and restarts. A task's data is that much.
            env={"LOKY_MAX_MEMORY_LEAK_SIZE": str(2 * HELPER_BYTES)},
        )

    def _clean_up_if_dead(self, future: Future) -> None:
        if self._scratch and isinstance(future.exception(), loky.BrokenProcessPool):
            scratch.remove(self._scratch)


@dataclass(frozen=True)
class ConfinedJob:
    """Work for a confined helper. It is unpickled only inside the scratch folder, since that
    imports the user's modules."""

    pickled_work: bytes
    scratch_folder: Path
    enter_scratch: bool
    users_directory: Path
    import_path: list[str]
    environment: dict[str, str]  # the helper may have started before the user set a variable

    def run(self) -> Any:
        sys.path[:] = self.import_path
        os.environ.update(self.environment)
        with scratch.scratch_folder(
            self.scratch_folder, self.users_directory, enter=self.enter_scratch
        ):
            try:
                return cloudpickle.loads(self.pickled_work)()
            finally:
                _exit_if_gpu_is_broken()


_lock = threading.Lock()
_shared: dict[bool, list[Helper]] = {False: [], True: []}  # by whether they are confined
_module_versions: ModuleVersions = {}  # that the confined ones may have imported


def shared_helpers(count: int, *, confined: bool) -> list[Helper]:
    """Helpers that all of this process's studies share, so none of those may kill one."""
    with _lock:
        helpers = _shared[confined]
        if confined and _users_modules_changed():
            for helper in helpers:
                helper.close()
            helpers.clear()
        while len(helpers) < count:
            helpers.append(Helper(confined=confined))
        return helpers[:count]


def can_start_helpers() -> bool:
    """A worker of a `multiprocessing.Pool` or a DataLoader may have no child processes."""
    return not multiprocessing.current_process().daemon


def _forget_helpers() -> None:
    for helpers in _shared.values():
        helpers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)  # they answer only to the parent


def _users_modules_changed() -> bool:
    """Whether a module has been edited since the last call, or now comes from another file."""
    versions = users_module_versions()
    changed = any(_module_versions.get(name, now) != now for name, now in versions.items())
    _module_versions.update(versions)
    return changed


def _set_up_helper(parent: int, scratch_folder: Path | None) -> None:
    """Runs in a new helper, before its first job."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent cancels the work
    atexit.register(os._exit, 0)  # the parent would wait while Python takes torch apart
    threading.Thread(target=_exit_with, args=(parent, scratch_folder), daemon=True).start()
    gc.disable()  # imports make many objects, and next to no garbage
    if scratch_folder:
        scratch.confine_this_process()
        # loky has made its own start method the default, which a DataLoader's workers cannot use.
        multiprocessing.set_start_method(None, force=True)
    import actlab.studies.train  # noqa: F401

    gc.freeze()
    gc.enable()


def _exit_with(parent: int, scratch_folder: Path | None) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(PARENT_CHECK_SECONDS)
    if scratch_folder:
        scratch.remove(scratch_folder)
    os._exit(0)


def _exit_if_gpu_is_broken() -> None:
    """After a failed assertion on the device, every later CUDA call in the process fails."""
    import torch

    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
