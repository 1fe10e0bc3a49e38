"""A user's own data: upload it, pick the target, and see what was read before training on it."""

import hashlib
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import streamlit as st

from actlab import data
from actlab.errors import InputError
from actlab.report import tables
from actlab.run import Run
from actlab.settings.experiment import Experiment
from actlab.store import home
from actlab.store.folder import Reader, write_whole
from ui import show
from ui.tab import Tab

KEPT_SECONDS = 24 * 3600  # for an upload that no run uses
SHOWN_COLUMNS = 200


def holds(dataset: str) -> bool:
    return Path(dataset).resolve().is_relative_to((home.home() / "uploads").resolve())


def find(digest: str, name: str) -> Path | None:
    """Only names that are already among the uploads match, so neither argument can lead out."""
    return next(
        (p for p in home.home().glob("uploads/*/*") if p.parts[-2:] == (digest, name)), None
    )


def check_allowed(dataset: str) -> None:
    """The pages train on built-in data and uploads, and never follow a path from elsewhere."""
    if dataset not in data.BUILT_IN and not holds(dataset):
        raise InputError(
            f"dataset: upload {Path(dataset).name} under “Your own data” to use it here."
        )


def button(tab: Tab) -> None:
    if st.button("Your own data", width="stretch"):
        st.session_state.uploading = True
    if st.session_state.get("uploading"):
        _dialog(tab)


def open_button(run: Run, experiment: Experiment) -> Experiment | None:
    """Returns a run's experiment once the user wants it in the Lab, and its data is here."""
    state = st.session_state
    if st.button("Open in the Lab"):
        state.wanted_run = run.created
    if state.get("wanted_run") != run.created:
        return None
    here = state.pop("found_data", None) or _with_its_data(run, experiment)
    if here:
        del state.wanted_run
    else:
        _ask_for_data(run, experiment)
    return here


def _with_its_data(run: Run, experiment: Experiment) -> Experiment | None:
    if experiment.dataset in data.BUILT_IN:
        return experiment
    name = PureWindowsPath(experiment.dataset).name  # which takes either slash
    named = (path for path in home.home().glob("uploads/*/*") if path.name == name)
    return next(filter(None, (_if_same_data(run, experiment, path) for path in named)), None)


def _if_same_data(run: Run, experiment: Experiment, path: Path) -> Experiment | None:
    with suppress(InputError):
        moved = experiment.replace(dataset=path)
        return moved if run.data_checksum in (None, moved.split().checksum) else None
    return None


@st.dialog("Its data", on_dismiss=lambda: st.session_state.pop("wanted_run", None))
def _ask_for_data(run: Run, experiment: Experiment) -> None:
    name = PureWindowsPath(experiment.dataset).name
    st.text(f"This run was trained on {name}. Upload that file to train it here.")
    if files := st.file_uploader(
        "Its data", accept_multiple_files=True, label_visibility="collapsed"
    ):
        path = _stored(tuple(file.file_id for file in files), files)
        if not (same := _if_same_data(run, experiment, path)):
            show.problem("This is not the data that the run was trained on.")
        if same or st.button("Train on it all the same"):
            st.session_state.found_data = same or experiment.replace(dataset=path)
            st.rerun()


def _close() -> None:
    st.session_state.uploading = False


@st.dialog("Your own data", width="large", on_dismiss=_close)
def _dialog(tab: Tab) -> None:
    files = st.file_uploader(
        "One CSV, text, Parquet or NPZ file, or the IDX files of an MNIST-style set. "
        "It stays on this computer.",
        accept_multiple_files=True,
    )
    if not files:
        return
    try:
        path = _stored(tuple(file.file_id for file in files), files)
        names = data.columns(path)
        left, right = st.columns(2)
        target = left.selectbox("Column to predict", names, index=len(names) - 1)
        task = right.segmented_control("It holds", data.TASKS, default="auto", required=True)
        preview = data.preview(path, target, task or "auto")
    except (InputError, OSError) as error:
        show.problem(error)
        return
    show.part("notice", " ".join([tables.reading(preview), *preview.notes]), "note")
    if st.button("Train on it", type="primary"):
        changes = {"dataset": path, "target": target, "task": task, "loss": "auto", "events": ()}
        tab.use(tab.experiment.replace(**changes))
        _close()
        st.rerun()
    for table in (preview.columns.head(SHOWN_COLUMNS), preview.head.iloc[:, :SHOWN_COLUMNS]):
        cells = table.astype(object).fillna("").astype(str).to_numpy().tolist()
        show.part("table", tables.Table(list(table.columns), cells))


@st.cache_resource(scope="session", max_entries=1, show_spinner="Reading…")
def _stored(ids: tuple[str, ...], _files: Sequence[Any]) -> Path:
    """Under a name made from the content: runs can find it again, and none is overwritten."""
    _prune()
    digest = hashlib.sha256()
    for file in _files:
        digest.update(file.name.encode())
        digest.update(file.getbuffer())
    folder = home.home() / "uploads" / digest.hexdigest()[:32]
    inside = folder / "images" if len(_files) > 1 else folder
    inside.mkdir(parents=True, exist_ok=True)
    paths = [inside / (Path(file.name).name.strip(".") or "data") for file in _files]
    for path, file in zip(paths, _files, strict=True):
        write_whole(path, file.getbuffer())
    return inside if len(_files) > 1 else paths[0]


def _prune() -> None:
    old = [
        f for f in home.home().glob("uploads/*") if f.stat().st_mtime < time.time() - KEPT_SECONDS
    ]
    with suppress(InputError, OSError):  # if a run cannot be read, it may need any of them
        headers = (
            Reader(run).header() for run in home.folders("runs") + home.folders("lab") if old
        )
        used = {part for h in headers if h.experiment for part in Path(h.experiment.dataset).parts}
        for folder in old:
            if folder.name not in used:
                shutil.rmtree(folder)
