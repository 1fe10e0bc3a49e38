"""Activation Lab. Run it with `streamlit run dashboard/app.py`, or with `actlab`.

Streamlit runs this file from the top on every rerun. It draws what all pages have, and then runs
one of the files in app_pages/.
"""

import argparse
from pathlib import Path

import streamlit as st

from actlab import resources
from actlab.jobs.client import Worker


@st.cache_resource(show_spinner=False)
def shared_worker() -> Worker:
    """Start the one training process that all tabs use."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--task", type=lambda text: Path(text).resolve())
    arguments, _ = parser.parse_known_args()
    return Worker(arguments.task)


shared_worker()  # before the other imports, so that torch loads while the page does

from ui.common import browser, link, networks, private_streamlit, show, sidebar  # noqa: E402
from ui.common.tab import Tab  # noqa: E402

LOGO = resources.folder("assets") / "logo.svg"
# The title and the icon of each file in app_pages/. The first is the home page.
PAGES = {
    "lab": ("Lab", "science"),
    "compare": ("Compare", "stacked_line_chart"),
    "map": ("Map", "grid_on"),
    "guide": ("Guide", "menu_book"),
    "runs": ("Runs", "folder_open"),
}


@st.cache_resource(scope="session", on_release=Tab.disconnect, show_spinner=False)
def this_tab() -> Tab:
    """Return this browser tab's state.

    Streamlit empties this cache whenever the connection is lost. So the body runs for a new tab,
    and again for each one that comes back.
    """
    tab = st.session_state.setdefault("tab", Tab(shared_worker()))
    tab.reconnect()
    return tab


def check_streamlit() -> None:
    """Warn of an untested Streamlit, and stop if it lacks an option: some keep the server safe."""
    missing_options = private_streamlit.missing_options()
    if missing_options:
        names = "; ".join(f"the option {name}" for name in missing_options)
        show.problem(private_streamlit.missing_message(names))
        st.stop()
    version_warning = private_streamlit.version_warning()
    if version_warning:
        show.problem(version_warning)


st.set_page_config("Activation Lab", LOGO, layout="wide")
st.logo(LOGO)
show.styles(browser.STYLES, sidebar.styles())
check_streamlit()
browser.install(path_with_history="/runs", path_by_parameter=link.PATH_BY_PARAMETER)

pages = [
    st.Page(f"app_pages/{name}.py", title=title, icon=f":material/{icon}:")
    for name, (title, icon) in PAGES.items()
]
page = st.navigation(pages, position="top")
tab = this_tab()
networks.open_new_tab_on_task(tab)
link.read(tab, page.url_path or "lab")
page.run()
