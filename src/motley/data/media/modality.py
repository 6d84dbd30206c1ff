"""What Motley needs to know of a kind of media. A new kind is one subclass, and an entry in `modalities.py`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from motley.recipe.columns import COLUMNS
from motley.schedule.media_layout import AUDIO as AUDIO
from motley.schedule.media_layout import IMAGE as IMAGE
from motley.schedule.media_layout import VIDEO as VIDEO
from motley.schedule.media_layout import MediaLayout, MediaSize

Size = tuple[int, int]  # an image's width and height; a clip's frames, and its frames a second


class Header(NamedTuple):
    """What indexing learns of a medium without decoding it."""

    width: int  # see `Size`
    height: int
    start: int = 0  # a clip's or a video's first frame in its file
    file_frames: int = 0  # the length of that whole file
    wide: bool = False  # whether an image holds floats or 32-bit integers
    frame_count: int = 0  # see `MediaSize`, as for the next two
    fps: float = 0.0
    presampled: bool = False

    def size(self, kind: str) -> MediaSize:
        return MediaSize(kind, self.width, self.height, self.frame_count, self.fps, self.presampled)


class EncoderNeeds(Protocol):
    """The part of an encoder that says how media are to be decoded for it."""

    rate: int  # of audio

    def layout(self, size: MediaSize) -> MediaLayout: ...


class Modality(ABC):
    kind: str  # its name in recipes, in the index, and as the `type` of a message's part
    noun: str  # what a count of them is called: `3 clips`
    description: str  # what a row is said to have: `an image`
    is_timed: bool = False  # whether a row can name a stretch of a file, by offset and duration

    # How data sets spell it.
    part_types: tuple[str, ...]  # the `type` of a part
    tag: str  # around a path in a text, as in `<img>cat.jpg</img>`
    hints: frozenset[str]  # words which suggest that a column of another name holds such media

    @property
    def placeholder(self) -> str:
        """The mark for a medium's place in a row's text."""
        return f"<{self.kind}>"

    @property
    def columns(self) -> tuple[str, ...]:
        """The keys under which a row or a turn lists such media. The recipe has the table, since it checks them."""
        return COLUMNS[self.kind]

    @abstractmethod
    def header(self, location: str, offset: float = 0.0, duration: float | None = None) -> Header:
        """Reads a medium's size, or raises `BadSample`. The times are in seconds."""

    @abstractmethod
    def decode(self, location: str, indexed: Header, encoder: EncoderNeeds) -> Any:
        """Reads a medium as the encoder's `prepare` takes it. Raises `BadSample` if it no longer fits the index."""

    def decode_frames(self, location: str, indexed: Header, numbers: Sequence[int]) -> Iterator[Any]:
        """For video, in place of `decode`: these frames, one at a time, as upright RGB images.

        The numbers count from `indexed.start`. They never fall, but may repeat.
        """
        raise NotImplementedError(f"{self.description} has no frames")

    @abstractmethod
    def blank(self, size: Size, encoder: EncoderNeeds) -> Any:
        """A stand-in for a decoded medium, or for one frame of a video, of this size."""
