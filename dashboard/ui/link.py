"""The page's address holds the whole experiment, so that a link repeats it."""

import re
from pathlib import Path

import streamlit as st

from actlab.data import BUILT_IN
from actlab.errors import InputError
from actlab.settings.experiment import SETTINGS, Experiment, parse_setting, unknown
from actlab.settings.task import AnySettings, TaskSettings
from ui import networks, uploads
from ui.tab import Tab

# What each page adds to a link beside the experiment's own settings.
EXTRAS = {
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
OWNERS = {"view": "/compare", "across": "/map", "seed": "/"}  # see `browser.install`
KNOWN = {
    *SETTINGS,
    *TaskSettings.offered,
    "network",
    "upload",
    *(name for names in EXTRAS.values() for name in names),
}
TRACKING = re.compile(r"(utm|mc|pk|hsa|mtm)?_.*|.*(clid|_id|_tok)|ref|source|si|igshid")


def parse(link: dict[str, str]) -> Experiment:
    """A link never names a path: an upload is found by the hash of its content."""
    experiment = Experiment.from_text({k: v for k, v in link.items() if k in SETTINGS})
    if experiment.dataset in BUILT_IN:
        return experiment
    if upload := uploads.find(link.get("upload", ""), experiment.dataset.removeprefix("./")):
        return experiment.replace(dataset=upload)
    raise InputError(
        f"dataset: {experiment.dataset[:60]!r} is not built in, and a link cannot open a file. "
        "Upload it under “Your own data”."
    )


def parse_task(tab: Tab, link: dict[str, str]) -> AnySettings:
    """Nor does it name code: its network has to be on offer already."""
    given = {
        k: parse_setting(k, v) for k, v in link.items() if k in SETTINGS | TaskSettings.offered
    }
    return networks.as_written(tab, link["network"]).replace(**given)


def read(tab: Tab, page: str) -> None:
    """Take the address on coming to a page, as by a link or by Back. Later reruns on that page may
    carry one that is stale. The menu's own links carry none."""
    link = {k: v for k, v in st.query_params.to_dict().items() if not TRACKING.fullmatch(k)}
    with tab.lock:
        if page == tab.page:
            return
        tab.go_to(page)
        if not (link and page in EXTRAS):
            return
        try:
            tab.use(parse(link) if link.get("network", "mlp") == "mlp" else parse_task(tab, link))
        except InputError as error:
            tab.link_fault = f"This link was not used. {error}"
            return
        # A link that names no view is of runs side by side.
        tab.choices[page] = {"view": "side"} | {k: v for k, v in link.items() if k in EXTRAS[page]}
        if strange := [unknown(name) for name in link if name not in KNOWN][:5]:
            tab.link_fault = f"Part of this link was left out. {'; '.join(strange)}"


def write(experiment: AnySettings, **extras: object) -> None:
    for file in experiment.files:
        extras["upload"] = Path(file).parent.name
    link = experiment.without_folders().to_text() | {
        k: str(v) for k, v in extras.items() if v not in ("", None)
    }
    if link != st.query_params.to_dict():
        st.query_params.from_dict(link)


def open_in_lab(tab: Tab, experiment: AnySettings) -> None:
    address = st.query_params.to_dict()  # or it would be wiped from the page that Back returns to
    tab.send_to_lab(experiment)
    st.switch_page("app_pages/lab.py", query_params=address)
