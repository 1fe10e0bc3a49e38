"""Which frame of a run is on screen."""

from typing import NamedTuple

from actlab.diagnose import Diagnosis, diagnose
from actlab.run import Run

LATEST = -1  # as the index of a frame: the last one, also when more arrive


class ShownFrame(NamedTuple):
    """A run, and the index of the frame of it that is on screen."""

    run: Run
    frame_index: int

    def diagnosis(self) -> Diagnosis:
        """Return the diagnosis as it stood at this frame."""
        if self.frame_index == LATEST:
            return self.run.diagnosis
        return diagnose(self.run.recording.until(self.frame_index))
