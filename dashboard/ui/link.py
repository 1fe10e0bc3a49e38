"""The page's address holds the whole experiment, so that a link repeats it."""

import streamlit as st

from actlab.data import BUILT_IN
from actlab.errors import InputError
from actlab.experiment import Experiment
from actlab.runs import home
from actlab.runs.folder import read_header
from ui import uploads
from ui.tab import Tab

# What pages add to a link beside the experiment's own settings.
EXTRAS = (
    "run",
    "vary",
    "values",
    "seeds",
    "fair",
    "across",
    "across_values",
    "up",
    "up_values",
    "beside",
)


def parse(link: dict[str, str]) -> Experiment:
    """A link never names a file to read: an upload is found through the run that used it."""
    experiment = Experiment.from_text({k: v for k, v in link.items() if k not in EXTRAS})
    if experiment.dataset in BUILT_IN:
        return experiment
    folder = home.find(link.get("run", ""))
    earlier = folder and read_header(folder).experiment
    if earlier and uploads.holds(earlier.dataset):
        return experiment.replace(dataset=earlier.dataset)
    raise InputError(
        f"dataset: {experiment.dataset[:60]!r} is not built in, and a link cannot open a file. "
        "Upload it under “Your own data”."
    )


def read(tab: Tab) -> None:
    """Take the link that opened this tab, once: later reruns may carry an address that is stale."""
    if not tab.opened:
        link = st.query_params.to_dict()
        try:
            tab.experiment = parse(link)
        except InputError as error:
            tab.refused_link, link = f"This link was not used. {error}", {}
        tab.extras = {name: text for name, text in link.items() if name in EXTRAS}
        tab.opened = True


def write(tab: Tab, **extras: object) -> None:
    link = tab.experiment.without_folders().to_text() | {k: str(v) for k, v in extras.items() if v}
    if link != st.query_params.to_dict():
        st.query_params.from_dict(link)
