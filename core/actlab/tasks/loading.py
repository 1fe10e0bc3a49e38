"""Finds the code that a task's settings name. Only the command line can name a file of it."""

import runpy
import sys
import threading
from functools import lru_cache
from pathlib import Path

from actlab.errors import InputError
from actlab.settings.task import BUILT_IN_TASKS, TaskSettings, version_of
from actlab.tasks.builtin import built_in
from actlab.tasks.task import Task
from actlab.tasks.user_code import errors_located

_loading = threading.Lock()  # so that two jobs that start together run a file once


def load_task(network: str, file: Path | None = None) -> Task:
    """Load a task as it is written: a built-in one, or that of `file` if `network` names it."""
    with _loading:
        if network in BUILT_IN_TASKS:
            return built_in(network)
        if file is None or network != file.name:
            raise InputError(
                f"the code of {network[:60]} is not kept with a run or a link. Build its Task "
                "again, or start `actlab --task` on its file"
            )
        with errors_located():
            return _from_file(file, version_of(file))


def with_code(settings: TaskSettings, file: Path | None = None) -> Task:
    """Join the settings of a page or a saved run to the code that they name."""
    if isinstance(settings, Task):
        return settings
    task = load_task(settings.network, file)
    if task.version != settings.version:
        raise InputError(f"{task.network} has changed since this run was trained")
    return Task.of(task.source, settings.replace(written_lr=task.written_lr))


@lru_cache(maxsize=1)
def _from_file(file: Path, version: str) -> Task:
    """Run a file as an import would, without its `__main__` block. `version` keys the cache."""
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    task = runpy.run_path(str(file), run_name="__task__").get("task")
    if not isinstance(task, Task):
        raise InputError(
            f"{file.name} should set `task = actlab.Task(model, data, loss, optimizer)`"
        )
    return task.replace(network=file.name, version=version).sampled()
