"""A run as one file: an HTML report, CSV, JSON or a zip."""

import io
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic_core import to_json

from actlab.data import BUILT_IN
from actlab.errors import InputError
from actlab.settings.experiment import Experiment
from actlab.store import format
from actlab.store.folder import write_whole
from actlab.store.record import RunRecord

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")

FORMULA = r"^(\s*[=+\-@])"


def table_csv(table: "pd.DataFrame") -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    import pyarrow as pa
    import pyarrow.csv

    texts = table.select_dtypes(exclude=["number", "bool"]).astype(str)
    cells = {name: texts[name].str.replace(FORMULA, r"'\1", regex=True) for name in texts}
    safe = table.assign(**cells).rename(columns=lambda name: re.sub(FORMULA, r"'\1", name))
    out = io.BytesIO()
    pyarrow.csv.write_csv(pa.Table.from_pandas(safe, preserve_index=False), out)
    return out.getvalue()


def comparison_csv(setting: str, groups: Mapping[str, Sequence[RunRecord]]) -> bytes:
    """The layer tables of several runs, with each one's settings, verdict, loss and score."""
    import pandas as pd

    tables = []
    for label, runs in groups.items():
        for run in (run for run in runs if run.recording.frames):
            history = run.history[["step", "loss", "val_loss", "val_score"]]
            table = run.layers.merge(history.rename(columns={"loss": "train_loss"}))
            value, init, seed = (getattr(run.experiment, n) for n in (setting, "init", "seed"))
            shown = value if isinstance(value, int | float) else label
            first = {setting: shown, "seed": seed, "verdict": run.verdict, "status": run.status}
            first.setdefault("init", init)
            tables.append(table.assign(**first)[[*first, *table]])
    return table_csv(pd.concat(tables))


def summary(run: RunRecord) -> dict[str, Any]:
    return {
        "format": format.VERSION,
        "name": run.name,
        "status": run.status,
        "experiment": run.experiment and run.experiment.without_folders().settings(),
        **asdict(run.diagnosis),
        "state": run.state,
        "weights_step": run.weights_step,
        "dead_units": run.dead_units,
        "fixes": [fix.model_dump() for fix in run.fixes],
    }


def as_json(run: RunRecord) -> bytes:
    tables = {"history": run.history.to_dict("records"), "layers": run.layers.to_dict("records")}
    tables["attention"] = run.attention.to_dict("records")
    return to_json(summary(run) | tables, inf_nan_mode="null")


def as_html(run: RunRecord) -> bytes:
    from actlab.report import html  # the charts take half a second to import

    return html.page(run).encode()


def as_zip(run: RunRecord) -> bytes:
    run = run.snapshot()
    run.experiment = run.experiment and run.experiment.without_folders()  # of the copy
    files = run.files()
    files |= {
        f"{name}.csv": table_csv(getattr(run, name)) for name in ("history", "layers", "units")
    }
    if run.recording.setup.attention:
        files["attention.csv"] = table_csv(run.attention)
    files["findings.json"] = to_json(summary(run), indent=1, inf_nan_mode="null")
    if isinstance(run.experiment, Experiment):
        files["experiment.toml"] = run.experiment.to_toml().encode()
    if isinstance(run.experiment, Experiment) and format.WEIGHTS in files:
        from actlab.report.script import script  # needs torch

        files["network.py"] = script(run.experiment, run.recording.setup, run.model()).encode()
        if run.experiment.dataset in BUILT_IN:
            parts = zip(("x_train", "y_train", "x_val", "y_val"), run.data(), strict=True)
            files["data.safetensors"] = format.encode_weights({n: t.numpy() for n, t in parts})
    return format.encode_zip(files)


FORMATS: dict[str, Callable[[RunRecord], bytes]] = {
    ".html": as_html,
    ".csv": lambda run: table_csv(run.layers),
    ".json": as_json,
    ".zip": as_zip,
}


def check(path: str | Path, formats: Mapping[str, Any], datasets: Iterable[str]) -> Path:
    """Refuse a path that cannot or must not be written. Commands do so before they train."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in formats:
        raise InputError(f"cannot export {path.name}: end its name with {', '.join(formats)}")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise InputError(f"cannot export {path.name}: the folder {folder} does not exist")
    if path.is_dir() or not all(os.access(own, os.W_OK) for own in (path, folder) if own.exists()):
        raise InputError(f"cannot export {path.name}: it cannot be written there")
    files = (Path(name).expanduser() for name in datasets if name not in BUILT_IN)
    if path.exists() and any(own.exists() and own.samefile(path) for own in files):
        raise InputError(f"cannot export {path.name}: it is the data file, which would be lost")
    return path


def write(
    path: str | Path,
    formats: Mapping[str, Callable[[T], bytes]],
    subject: T,
    datasets: Iterable[str],
) -> Path:
    path = check(path, formats, datasets)
    write_whole(path, formats[path.suffix.lower()](subject))
    return path
