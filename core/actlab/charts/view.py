"""What the charts of one run are drawn from."""

from dataclasses import dataclass

import numpy as np

from actlab.recording import Frame, Recording


@dataclass(frozen=True)
class View:
    """A recording at one of its frames, with one unit chosen."""

    recording: Recording
    index: int = -1
    layer: int = 0  # by position
    unit: int = 0
    outlined: bool = False  # whether the map of units points it out

    @property
    def frames(self) -> list[Frame]:
        """Up to the one in view."""
        return self.recording.frames[: self.index + 1 or None]

    @property
    def frame(self) -> Frame:
        return self.recording.frames[self.index]

    @property
    def numbers(self) -> np.ndarray:
        return np.arange(1, len(self.recording.setup.layers) + 1)

    @property
    def names(self) -> np.ndarray:
        return np.array([str(name) for name in self.recording.names])

    def picture(self, name: str) -> np.ndarray | None:
        """The latest of a picture that not every frame has."""
        return next((f.pictures[name] for f in reversed(self.frames) if name in f.pictures), None)
