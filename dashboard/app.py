"""Activation Lab. Run it with `streamlit run dashboard/app.py`, or with `actlab`."""

import argparse
from pathlib import Path

import streamlit as st

from actlab import resources
from actlab.jobs.client import Worker


@st.cache_resource(show_spinner=False)
def shared_worker() -> Worker:
    parser = argparse.ArgumentParser()
    parser.add_argument("--task", type=lambda text: Path(text).resolve())
    return Worker(parser.parse_known_args()[0].task)


shared_worker()  # before the other imports, so that torch loads while the page does

from ui import browser, link, networks, settings, show  # noqa: E402
from ui.tab import Tab  # noqa: E402

LOGO = resources.folder("assets") / "logo.svg"
PAGES = {
    "lab": ("Lab", "science"),
    "compare": ("Compare", "stacked_line_chart"),
    "map": ("Map", "grid_on"),
    "guide": ("Guide", "menu_book"),
    "runs": ("Runs", "folder_open"),
}


@st.cache_resource(scope="session", on_release=Tab.leave, show_spinner=False)
def this_tab() -> Tab:
    """Made again after each lost connection, and not only for a new tab."""
    tab = st.session_state.setdefault("tab", Tab(shared_worker()))
    tab.come_back()
    return tab


st.set_page_config("Activation Lab", LOGO, layout="wide")
st.logo(LOGO)
show.styles(settings.styles())
browser.install(stepwise="/runs", owners=link.OWNERS)
pages = [
    st.Page(f"app_pages/{name}.py", title=title, icon=f":material/{icon}:")
    for name, (title, icon) in PAGES.items()
]
page = st.navigation(pages, position="top")
networks.start(this_tab())
link.read(this_tab(), page.url_path or "lab")
page.run()
