"""The `Run` that users hold: what is kept of a run, together with its exports.

The exports themselves read a `RunRecord`, so they cannot be methods of that class.
"""

from pathlib import Path
from typing import IO

from actlab.report import export
from actlab.store.record import RunRecord


class Run(RunRecord):
    """One training, with its measures and diagnosis. In a notebook it displays its report."""

    def export(self, path: str | Path) -> Path:
        """Write a .html report, a .csv of the layer table, .json, or a .zip of everything."""
        # An export must never overwrite the data that the run was trained on.
        data_files = self.experiment.files if self.experiment else []
        return export.write(path, export.FORMATS, self, data_files)

    def _repr_html_(self) -> str:
        from actlab.report import html  # The charts take half a second to import.

        return html.notebook_iframe(html.page(self))


def load(source: str | Path | IO[bytes]) -> Run:
    """Open a run's folder, a zip export, or the id of a run under ACTLAB_HOME."""
    return Run.open(source)
