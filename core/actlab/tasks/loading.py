"""Finds the code that a task's settings name. Only the command line can name a file of it."""

import runpy
import sys
import threading
from functools import lru_cache
from pathlib import Path

from actlab.errors import InputError
from actlab.settings.task import BUILT_IN_TASKS, TaskSettings, version_of
from actlab.tasks.builtin import built_in
from actlab.tasks.isolation import errors_located
from actlab.tasks.task import Task

_loading = threading.Lock()


def written(network: str, file: Path | None = None) -> Task:
    """A built-in task, or the one in `file` if that is what `network` names."""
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
    if isinstance(settings, Task):
        return settings
    task = written(settings.network, file)
    if task.version != settings.version:
        raise InputError(f"{task.network} has changed since this run was trained")
    return Task.of(task.source, settings.replace(written_lr=task.written_lr))


@lru_cache(maxsize=1)
def _from_file(file: Path, version: str) -> Task:
    """It runs once for each `version`, as an import would: a `__main__` block is skipped."""
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    task = runpy.run_path(str(file), run_name="__task__").get("task")
    if not isinstance(task, Task):
        raise InputError(
            f"{file.name} should set `task = actlab.Task(model, data, loss, optimizer)`"
        )
    return task.replace(network=file.name, version=version).sampled()
