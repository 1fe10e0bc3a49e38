"""The `Run` that users hold: what is kept of a run, together with its exports."""

from pathlib import Path
from typing import IO

from actlab.report import export
from actlab.store.record import RunRecord


class Run(RunRecord):
    """One training, with its measures and diagnosis. In a notebook it displays its report."""

    def export(self, path: str | Path) -> Path:
        """Write a .html report, a .csv of the layer table, .json, or a .zip of everything."""
        datasets = self.experiment.files if self.experiment else []
        return export.write(path, export.FORMATS, self, datasets)

    def _repr_html_(self) -> str:
        from actlab.report import html  # the charts take half a second to import

        return html.embedded(html.page(self))


def load(source: str | Path | IO[bytes]) -> Run:
    """Open a run's folder, a zip export, or the id of a run under ACTLAB_HOME."""
    return Run.open(source)
