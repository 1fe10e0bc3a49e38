"""A user's own data on the page: upload it, see what was read, and choose what each column is."""

from pathlib import Path
from typing import Any

import streamlit as st

from actlab import data
from actlab.errors import InputError
from actlab.report import tables
from actlab.settings.experiment import Experiment
from ui import show, uploads
from ui.tab import Tab

SHOWN_COLUMNS = 200
USES = {"number": "Read as numbers", "category": "Read as categories", "leave_out": "Leave out"}


def reading(tab: Tab, dataset: str) -> dict[str, Any]:
    """How a data set was last read in this tab."""
    return tab.readings.get(dataset, {"target": None, "task": "auto", "columns": ()})


def remember(tab: Tab) -> None:
    if isinstance(own := tab.experiment, Experiment):
        tab.readings[own.dataset] = {n: getattr(own, n) for n in ("target", "task", "columns")}


def button(tab: Tab, experiment: Experiment) -> None:
    if st.button("Your own data", width="stretch"):
        st.session_state.uploading = True
    if st.session_state.get("uploading"):
        _dialog(tab, experiment)


def _close() -> None:
    st.session_state.uploading = False


@st.dialog("Your own data", width="large", on_dismiss=_close)
def _dialog(tab: Tab, experiment: Experiment) -> None:
    files = st.file_uploader(
        "A table (CSV or other text, Excel, ODS, ARFF, Parquet or NPZ, zipped or not), or the IDX "
        "files of an MNIST-style set. It stays on this computer.",
        accept_multiple_files=True,
    )
    if not (files or experiment.files):
        return
    try:
        path = uploads.store(files) if files else Path(experiment.dataset)
        chosen = _choices(path, reading(tab, str(path)))
        preview = data.preview(path, **chosen)
    except (InputError, OSError) as error:
        show.problem(error)
        return
    show.part(
        "notice", " ".join([f"{path.name}:", tables.reading(preview), *preview.notes]), "note"
    )
    if st.button("Train on it", type="primary"):
        tab.use(experiment.replace(dataset=path, **chosen, loss="auto", events=()))
        _close()
        st.rerun()
    for table in (preview.columns.head(SHOWN_COLUMNS), preview.head.iloc[:, :SHOWN_COLUMNS]):
        cells = table.astype(object).fillna("").astype(str).to_numpy().tolist()
        show.part("table", tables.Table(list(table.columns), cells))


def _choices(path: Path, held: dict[str, Any]) -> dict[str, Any]:
    names, key = data.columns(path), path.parent.name
    left, right = st.columns(2)
    first = names.index(held["target"]) if held["target"] in names else len(names) - 1
    target = left.selectbox("Column to predict", names, first, key=f"target_{key}")
    task = right.segmented_control(
        "It holds", data.TASKS, default=held["task"], required=True, key=f"task_{key}"
    )
    uses: list[tuple[str, str]] = []
    for place, (use, title) in zip(st.columns(len(USES)), USES.items(), strict=True):
        before = [name for name, own in held["columns"] if own == use and name in names]
        uses += [
            (name, use) for name in place.multiselect(title, names, before, key=f"{use}_{key}")
        ]
    if twice := [name for name, use in uses if dict(uses)[name] != use]:
        raise InputError(f"'{twice[0]}' is in two of these lists. Take it out of one.")
    return {"target": target, "task": task or "auto", "columns": dict(uses)}
