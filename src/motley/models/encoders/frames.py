"""Choosing a video's frames."""

from dataclasses import dataclass

import numpy as np

from motley.schedule.media_layout import MediaSize

# For a model that has no video processor to say.
FPS = 2.0
MAX_FRAMES = 32


@dataclass(frozen=True)
class FrameSampling:
    """The recipe's `fps` and `max_frames`. None leaves one to the model."""

    fps: float | None = None
    max_frames: int | None = None

    def evenly(self, size: MediaSize) -> list[int]:
        """Frames at the wanted rate, or fewer; all of a list that has been chosen already, up to the bound."""
        count = size.frame_count
        if not size.presampled:
            count = min(max(round(size.frame_count / size.fps * (self.fps or FPS)), 1), count)
        return spread(size.frame_count, min(count, self.max_frames or MAX_FRAMES))


def spread(total: int, count: int) -> list[int]:
    """So many of `total` frames, each in the middle of an equal stretch."""
    return ((2 * np.arange(count) + 1) * total // (2 * count)).tolist()
