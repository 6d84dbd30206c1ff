"""How an image, a clip or a video stands in a sample. It follows from the medium's size alone.

Encoders make layouts, and indexing applies them. Neither needs to know the other.
"""

from dataclasses import dataclass
from typing import NamedTuple

IMAGE = "image"
AUDIO = "audio"
VIDEO = "video"

Patches = tuple[int, int]  # rows and columns of an encoder's features


class MediaSize(NamedTuple):
    kind: str
    width: int  # of an image or a frame; for a clip, its number of samples
    height: int  # for a clip, its sampling rate
    frame_count: int = 0  # of a video, within the stretch that is wanted
    fps: float = 0.0  # of a video; 0 for a list of frames that does not say
    presampled: bool = False  # the video is a list of frames that someone has chosen already


class Piece(NamedTuple):
    """What an encoder takes as one item: a whole image or clip, a tile, a frame, or a pair of frames."""

    patches: Patches
    frames: tuple[int, ...] = ()  # of a video, counted from the start of the wanted stretch
    time: int = 0  # its place on the time axis of rotary positions, after the piece that its run begins with


@dataclass(frozen=True)
class MediaLayout:
    segments: tuple[str | Piece, ...]  # the pieces, with the markers and timestamps between them as text
    replaces_markers: bool = False  # it takes the place of the template's own `MediaTokens.before` and `after` too

    @property
    def pieces(self) -> list[Piece]:
        return [segment for segment in self.segments if isinstance(segment, Piece)]


class MediaTokens(NamedTuple):
    """How a published model's chat template writes a medium."""

    placeholder: str
    before: str = ""
    after: str = ""
    feature: str | None = None  # the token that its processor repeats for each feature, if not the placeholder

    @property
    def spelled(self) -> str:
        return self.before + self.placeholder + self.after

    @property
    def repeated(self) -> str:
        """The token that stands where features go."""
        return self.feature or self.placeholder
