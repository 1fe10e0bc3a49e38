"""The files that users have uploaded: keeping them, and finding them for a link or a run."""

import hashlib
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import streamlit as st

from actlab import data
from actlab.data.files import IDX_NAME
from actlab.errors import InputError
from actlab.run import Run
from actlab.settings.experiment import Experiment
from actlab.store import home
from actlab.store.folder import Reader, write_whole
from ui import show

KEPT_SECONDS = 24 * 3600  # for an upload that no run uses
LISTED = 20


def holds(dataset: str) -> bool:
    return Path(dataset).resolve().is_relative_to((home.home() / "uploads").resolve())


def find(digest: str, name: str) -> Path | None:
    """Only names that are already among the uploads match, so neither argument can lead out."""
    return next(
        (p for p in home.home().glob("uploads/*/*") if p.parts[-2:] == (digest, name)), None
    )


def listed() -> dict[str, str]:
    """The latest uploads' labels, by path. Namesakes are told apart by when they came."""
    found = {}
    for path in home.home().glob("uploads/*/[!.]*"):
        with suppress(OSError):
            found[path] = path.stat().st_mtime
    paths = sorted(found, key=found.__getitem__, reverse=True)[:LISTED]
    names = [path.name for path in paths]
    when = {
        path: time.strftime(" (%d %b, %H:%M:%S)", time.localtime(found[path])) for path in paths
    }
    return {str(path): path.name + when[path] * (names.count(path.name) > 1) for path in paths}


def check_allowed(dataset: str) -> None:
    """The pages train on built-in data and uploads, and never follow a path from elsewhere."""
    if dataset not in data.BUILT_IN and not holds(dataset):
        raise InputError(
            f"dataset: upload {Path(dataset).name} under “Your own data” to use it here."
        )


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
    named = (p for p in home.home().glob("uploads/*/*") if p.name == experiment.value("dataset"))
    return next(filter(None, (_if_same_data(run, experiment, path) for path in named)), None)


def _if_same_data(run: Run, experiment: Experiment, path: Path) -> Experiment | None:
    with suppress(InputError):
        moved = experiment.replace(dataset=path)
        return moved if run.data_checksum in (None, moved.split().checksum) else None
    return None


@st.dialog("Its data", on_dismiss=lambda: st.session_state.pop("wanted_run", None))
def _ask_for_data(run: Run, experiment: Experiment) -> None:
    name = experiment.value("dataset")
    st.text(f"This run was trained on {name}. Upload that file to train it here.")
    if files := st.file_uploader(
        "Its data", accept_multiple_files=True, label_visibility="collapsed"
    ):
        path = store(files)
        if not (same := _if_same_data(run, experiment, path)):
            show.problem("This is not the data that the run was trained on.")
        if same or st.button("Train on it all the same"):
            st.session_state.found_data = same or experiment.replace(dataset=path)
            st.rerun()


def store(files: Sequence[Any]) -> Path:
    """The file that was added last, with the other IDX files if it is one of those."""
    together = [file for file in files if IDX_NAME.fullmatch(file.name)]
    files = together if files[-1] in together else files[-1:]
    return _stored(tuple(file.file_id for file in files), files)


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
