"""What Motley needs to know of a kind of media. A new kind is one subclass, and an entry in `modalities.py`."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

from motley.recipe.columns import COLUMNS

IMAGE = "image"
AUDIO = "audio"

Size = tuple[int, int]  # an image's width and height; a clip's frames, and its frames a second


class Header(NamedTuple):
    """What indexing learns of a medium without decoding it."""

    width: int  # see `Size`
    height: int
    start: int = 0  # a clip's first frame in its file
    file_frames: int = 0  # the length of a clip's whole file
    wide: bool = False  # whether an image holds floats or 32-bit integers


class EncoderNeeds(Protocol):
    """The part of an encoder that says how media are to be decoded for it."""

    rate: int  # of audio

    def patches(self, width: int, height: int, /) -> tuple[int, int]: ...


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

    @abstractmethod
    def blank(self, size: Size, encoder: EncoderNeeds) -> Any:
        """A stand-in for a decoded medium of this size."""
