"""The networks on offer: the MLP, the built-in tasks, and the task that the command line named."""

import time

import streamlit as st

from actlab.errors import InputError
from actlab.settings.experiment import Experiment
from actlab.settings.labels import NETWORKS
from actlab.settings.task import BUILT_IN_TASKS, AnySettings, TaskSettings, version_of
from ui.tab import Tab


def offered(tab: Tab) -> dict[str, str]:
    """Their labels, by name."""
    file = tab.worker.task_file
    return ({file.name: file.name} if file else {}) | NETWORKS


def name_of(experiment: AnySettings) -> str:
    return experiment.network if isinstance(experiment, TaskSettings) else "mlp"


def as_written(tab: Tab, name: str) -> AnySettings:
    """Only the worker runs a user's file. If that fails, so does the run, which shows why."""
    if name not in offered(tab):
        raise InputError(
            f"network: {name[:60]!r} is not built in, and only `actlab --task` can open a file."
        )
    if name in NETWORKS or not (file := tab.worker.task_file):
        return BUILT_IN_TASKS.get(name) or Experiment()
    version = version_of(file)
    job = tab.follow("task", {"network": name, "version": version})
    while job.live:
        time.sleep(0.02)
    tab.written[version] = TaskSettings(**job.results or job.arguments)
    return tab.written[version]


def start(tab: Tab) -> None:
    """A new tab opens on the user's task. The spinner can end the rerun, so it comes first."""
    if file := tab.worker.task_file:
        with st.empty():  # keeps everything below in its place
            if not tab.page:
                with st.spinner("Loading your task…"):
                    tab.use(as_written(tab, file.name))


def switch(tab: Tab, name: str) -> None:
    """Each network is found as it was left. What the pages varied may not exist in this one."""
    tab.left[name_of(tab.experiment)] = tab.experiment
    tab.choices = {
        page: {"view": own["view"]} for page, own in tab.choices.items() if "view" in own
    }
    tab.sent.clear()
    tab.use(tab.left.get(name) or as_written(tab, name))


def follow_edits(tab: Tab) -> None:
    """Once the user's file has been saved again, its new task gets the changes made to the old."""
    own, file = tab.experiment, tab.worker.task_file
    if not (file and isinstance(own, TaskSettings) and own.network == file.name):
        return
    if own.version != version_of(file):
        old = tab.written.get(own.version, TaskSettings(network=file.name))
        made = {name: getattr(own, name) for name in own.offered if name != "events"}
        made = {name: value for name, value in made.items() if value != getattr(old, name)}
        tab.use(as_written(tab, file.name).replace(**made))
