"""The page's address holds the whole experiment, so that a link repeats it.

A link can come from anyone. So it never names a path or code, and all of it is validated.
"""

import re
from pathlib import Path

import streamlit as st

from actlab.data import BUILT_IN
from actlab.errors import InputError
from actlab.settings.experiment import SETTINGS, Experiment, unknown_setting_message
from actlab.settings.parsing import parse_setting
from actlab.settings.task import AnySettings, TaskSettings
from ui.common import networks, uploads
from ui.common.tab import Tab

# What each page adds to a link beside the experiment's own settings.
PAGE_PARAMETERS = {
    "lab": ("run",),
    "compare": (
        "view",
        "activations",
        "stress_seeds",
        "vary",
        "values",
        "seeds",
        "fair",
        "along",
        "step",
    ),
    "map": ("across", "across_values", "up", "up_values", "beside", "fair", "colour"),
}
KNOWN_PARAMETERS = {
    *SETTINGS,
    *TaskSettings.offered,
    "network",
    "upload",
    *(name for names in PAGE_PARAMETERS.values() for name in names),
}
# Tells the browser which page wrote a link: the path of the first of these that the link holds.
PATH_BY_PARAMETER = {"view": "/compare", "across": "/map", "seed": "/"}
# Parameters that mail programs and social sites add to a link. They are ignored without a word.
TRACKING_PARAMETER = re.compile(r"(utm|mc|pk|hsa|mtm)?_.*|.*(clid|_id|_tok)|ref|source|si|igshid")
MOST_UNKNOWN_NAMED = 5  # parameters, in the message about those that were left out


def read(tab: Tab, page: str) -> None:
    """Apply the address to the tab on coming to a page, as by a link or by the Back button.

    Later reruns on that page ignore the address, since theirs may be stale. The menu's own links
    have no parameters, and so leave the experiment as it is.
    """
    link = {
        name: text
        for name, text in st.query_params.to_dict().items()
        if not TRACKING_PARAMETER.fullmatch(name)
    }
    with tab.lock:
        if page == tab.page:
            return
        tab.go_to(page)
        if link and page in PAGE_PARAMETERS:
            _apply(tab, page, link)


def _apply(tab: Tab, page: str, link: dict[str, str]) -> None:
    try:
        if link.get("network", "mlp") == "mlp":
            tab.use(parse_experiment(link))
        else:
            tab.use(_parse_task(tab, link))
    except InputError as error:
        tab.link_error = f"This link was not used. {error}"
        return

    choices = {name: text for name, text in link.items() if name in PAGE_PARAMETERS[page]}
    choices.setdefault("view", "side")  # a link that names no view is of runs side by side
    tab.choices_by_page[page] = choices

    complaints = [unknown_setting_message(name) for name in link if name not in KNOWN_PARAMETERS]
    if complaints:
        listed = "; ".join(complaints[:MOST_UNKNOWN_NAMED])
        tab.link_error = f"Part of this link was left out. {listed}"


def parse_experiment(link: dict[str, str]) -> Experiment:
    """Return a link's experiment. An upload is found by the hash of its content, not by a path."""
    experiment = Experiment.from_text(
        {name: text for name, text in link.items() if name in SETTINGS}
    )
    if experiment.dataset in BUILT_IN:
        return experiment
    upload = uploads.find(link.get("upload", ""), experiment.dataset.removeprefix("./"))
    if upload is None:
        raise InputError(
            f"dataset: {experiment.dataset[:60]!r} is not built in, and a link cannot open a file. "
            "Upload it under “Your own data”."
        )
    return experiment.replace(dataset=upload)


def _parse_task(tab: Tab, link: dict[str, str]) -> AnySettings:
    """Return a link's task. Its network has to be on offer already."""
    changes = {
        name: parse_setting(name, text)
        for name, text in link.items()
        if name in SETTINGS or name in TaskSettings.offered
    }
    return networks.as_written(tab, link["network"]).replace(**changes)


def write(experiment: AnySettings, **page_parameters: object) -> None:
    """Put an experiment into the address, with those of the page's parameters that have values."""
    link = experiment.without_folders().to_text()
    for name, value in page_parameters.items():
        if value not in ("", None):
            link[name] = str(value)
    if experiment.files:
        digest = Path(experiment.files[-1]).parent.name
        if digest:
            link["upload"] = digest
    if link != st.query_params.to_dict():
        st.query_params.from_dict(link)


def open_in_lab(tab: Tab, experiment: AnySettings) -> None:
    """Switch to the Lab and train an experiment there. This ends the rerun."""
    # Without its parameters, the switch would wipe them from the page that Back returns to.
    address = st.query_params.to_dict()
    tab.send_to_lab(experiment)
    st.switch_page("app_pages/lab.py", query_params=address)
