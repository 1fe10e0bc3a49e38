"""The networks on offer: the MLP, the built-in tasks, and the task that the command line named."""

import time

import streamlit as st

from actlab.errors import InputError
from actlab.settings.experiment import Experiment
from actlab.settings.labels import NETWORKS
from actlab.settings.task import BUILT_IN_TASKS, AnySettings, TaskSettings, version_of
from ui.common.tab import Tab

POLL_SECONDS = 0.02  # while the worker loads the user's task


def offered(tab: Tab) -> dict[str, str]:
    """Return the networks' labels by name, with the user's own first."""
    task_file = tab.worker.task_file
    if task_file is None:
        return dict(NETWORKS)
    return {task_file.name: task_file.name} | NETWORKS


def name_of(experiment: AnySettings) -> str:
    return experiment.network if isinstance(experiment, TaskSettings) else "mlp"


def as_written(tab: Tab, name: str) -> AnySettings:
    """Return a network's settings before any control has changed them.

    Only the worker runs a user's file, so for that network this waits for the worker.
    """
    if name not in offered(tab):
        raise InputError(
            f"network: {name[:60]!r} is not built in, and only `actlab --task` can open a file."
        )
    task_file = tab.worker.task_file
    if name in NETWORKS or task_file is None:
        return BUILT_IN_TASKS.get(name) or Experiment()

    version = version_of(task_file)
    job = tab.ensure_job("task", {"network": name, "version": version})
    while job.live:
        time.sleep(POLL_SECONDS)
    # A file that fails to load gives no results. Its run then fails too, and shows why.
    task = TaskSettings(**(job.results or job.arguments))
    tab.task_by_version[version] = task
    return task


def open_new_tab_on_task(tab: Tab) -> None:
    """If the command line named a task, make it a new tab's experiment.

    Drawing the spinner can end the rerun, so call this before the tab is given its first page.
    """
    task_file = tab.worker.task_file
    if task_file is None:
        return
    with st.empty():  # keeps everything below in its place
        if not tab.page:
            with st.spinner("Loading your task…"):
                tab.use(as_written(tab, task_file.name))


def switch(tab: Tab, name: str) -> None:
    """Put another network on the controls, with the settings that it was left with."""
    tab.settings_by_network[name_of(tab.experiment)] = tab.experiment
    # A setting that a page was varying may not exist in the new network.
    tab.choices_by_page = {
        page: {"view": choices["view"]}
        for page, choices in tab.choices_by_page.items()
        if "view" in choices
    }
    tab.sent_to_lab.clear()
    tab.use(tab.settings_by_network.get(name) or as_written(tab, name))


def reload_if_edited(tab: Tab) -> None:
    """Once the user's file has been saved again, give its new task the changes made to the old."""
    task = tab.experiment
    task_file = tab.worker.task_file
    if task_file is None or not isinstance(task, TaskSettings) or task.network != task_file.name:
        return
    if task.version == version_of(task_file):
        return
    unchanged = tab.task_by_version.get(task.version, TaskSettings(network=task_file.name))
    changes = {
        name: getattr(task, name)
        for name in task.offered
        if name != "events" and getattr(task, name) != getattr(unchanged, name)
    }
    tab.use(as_written(tab, task_file.name).replace(**changes))
