"""The files that users have uploaded: keeping them, and finding them for a link or a run.

An upload lies at uploads/DIGEST/NAME under the home, where DIGEST is a hash of its content. So a
link or a run can find it again, and no upload overwrites another.
"""

import hashlib
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import streamlit as st

from actlab import data
from actlab.data.files import IDX_NAME
from actlab.errors import InputError
from actlab.store import home
from actlab.store.folder import FolderReader, write_whole

KEPT_SECONDS = 24 * 3600  # for an upload that no run uses
MOST_LISTED = 20  # in the sidebar's Data control
DIGEST_LENGTH = 32  # hexadecimal digits


def _root() -> Path:
    return home.home() / "uploads"


def named(name: str) -> Iterator[Path]:
    """Yield every upload of this name. It is only compared, so it cannot lead out of the folder."""
    for path in _root().glob("*/*"):
        if path.name == name:
            yield path


def find(digest: str, name: str) -> Path | None:
    """Return the upload that a link names, if there is one."""
    return next((path for path in named(name) if path.parent.name == digest), None)


def labels_of_latest() -> dict[str, str]:
    """Return the latest uploads' labels by path. Namesakes are told apart by when they came."""
    upload_times = {}
    for path in _root().glob("*/[!.]*"):
        with suppress(OSError):
            upload_times[path] = path.stat().st_mtime
    latest = sorted(upload_times, key=lambda path: upload_times[path], reverse=True)[:MOST_LISTED]

    name_counts = Counter(path.name for path in latest)
    labels = {}
    for path in latest:
        label = path.name
        if name_counts[path.name] > 1:
            label += time.strftime(" (%d %b, %H:%M:%S)", time.localtime(upload_times[path]))
        labels[str(path)] = label
    return labels


def check_allowed(dataset: str) -> None:
    """Refuse all but built-in data and uploads: the pages never follow a path from elsewhere."""
    if dataset in data.BUILT_IN:
        return
    if not Path(dataset).resolve().is_relative_to(_root().resolve()):
        raise InputError(
            f"dataset: upload {Path(dataset).name} under “Your own data” to use it here."
        )


def store(files: Sequence[Any]) -> Path:
    """Save the file that was last added to an uploader, and return the path to train on.

    If it is one of the IDX files of an MNIST-style set, all of those are saved in one folder.
    """
    if IDX_NAME.fullmatch(files[-1].name):
        files = [file for file in files if IDX_NAME.fullmatch(file.name)]
    else:
        files = [files[-1]]
    return _store_once(tuple(file.file_id for file in files), files)


@st.cache_resource(scope="session", max_entries=1, show_spinner="Reading…")
def _store_once(file_ids: tuple[str, ...], _files: Sequence[Any]) -> Path:
    """Save files unless the last call did. The cache skips a parameter that starts with "_"."""
    _delete_unused()
    digest = hashlib.sha256()
    for file in _files:
        digest.update(file.name.encode())
        digest.update(file.getbuffer())

    is_image_set = len(_files) > 1
    folder = _root() / digest.hexdigest()[:DIGEST_LENGTH]
    if is_image_set:
        folder /= "images"
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / (Path(file.name).name.strip(".") or "data") for file in _files]
    for path, file in zip(paths, _files, strict=True):
        write_whole(path, file.getbuffer())
    return folder if is_image_set else paths[0]


def _delete_unused() -> None:
    """Delete the old uploads that no run was trained on."""
    cutoff = time.time() - KEPT_SECONDS
    old_folders = [folder for folder in _root().glob("*") if folder.stat().st_mtime < cutoff]
    if not old_folders:
        return
    with suppress(InputError, OSError):  # if a run cannot be read, it may need any of them
        names_in_use: set[str] = set()
        for run_folder in home.folders("runs") + home.folders("lab"):
            experiment = FolderReader(run_folder).header().experiment
            if experiment:
                names_in_use.update(Path(experiment.dataset).parts)
        for folder in old_folders:
            if folder.name not in names_in_use:
                shutil.rmtree(folder)
