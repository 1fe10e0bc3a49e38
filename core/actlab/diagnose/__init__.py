"""A recording in, findings and a verdict out."""

from actlab.diagnose.findings import SICK, VERDICTS, Diagnosis, Finding
from actlab.recording import Recording

__all__ = ["SICK", "VERDICTS", "Diagnosis", "Finding", "diagnose"]


def diagnose(recording: Recording) -> Diagnosis:
    return Diagnosis("undetermined", "No rule has been applied.", ())
