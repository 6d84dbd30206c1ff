"""Audio files, read as mono at any rate."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from motley.data import limits
from motley.data.media.locations import file_of, name_of, opened, stamp
from motley.data.media.modality import AUDIO, EncoderNeeds, Header, Modality, Size
from motley.data.problems import BadSample, changed
from motley.errors import first_line

BLOCK = 2**18  # frames that are in memory with all their channels
MP3_RUN_UP = 2  # seconds that are decoded before a stretch
LONGEST_OGG_PAGE = 2**20  # frames
UNRECOGNISED_FORMAT = 1  # libsndfile's code for that error
UNKNOWN_LENGTH = 2**63 - 1  # what libsndfile gives for a file that was written as a stream
SHORTFALL = 0.1  # seconds. An MP3's header counts its encoder's padding too


class Stretch(NamedTuple):
    """A part of a file, in its own frames."""

    start: int
    frames: int
    rate: int
    file_frames: int = 0  # of the whole file

    def length_at(self, rate: int) -> int:
        """Its count of samples after resampling, rounded up."""
        return -(-self.frames * rate // self.rate)


class AudioModality(Modality):
    kind = AUDIO
    noun = "clip"
    description = "audio"
    is_timed = True
    part_types = ("audio_url", "input_audio", "audio")
    tag = "audio"
    hints = frozenset(("audio", "audios", "wav"))

    @property
    def columns(self) -> tuple[str, ...]:
        return (*super().columns, "audio_filepath")

    def header(self, location: str, offset: float = 0.0, duration: float | None = None) -> Header:
        stretch = clip_size(location, offset, duration)
        return Header(stretch.frames, stretch.rate, start=stretch.start, file_frames=stretch.file_frames)

    def decode(self, location: str, indexed: Header, encoder: EncoderNeeds) -> np.ndarray:
        stretch = Stretch(indexed.start, frames=indexed.width, rate=indexed.height, file_frames=indexed.file_frames)
        return read_clip(location, stretch, encoder.rate)

    def blank(self, size: Size, encoder: EncoderNeeds) -> np.ndarray:
        frames, rate = size
        return np.zeros(Stretch(0, frames, rate).length_at(encoder.rate), dtype=np.float32)


def clip_size(location: str, offset: float = 0.0, duration: float | None = None) -> Stretch:
    """The frames that these seconds name. A duration that reaches past the file's end stops there."""
    with _opened(location) as file:
        rate = file.samplerate
        file_frames = _length(file, location)
    start = round(min(offset * rate, file_frames))
    frames = file_frames - start
    if duration is not None:
        frames = round(min(duration * rate, frames))
    if frames <= 0:
        asked = f", and the clip begins at {offset:g} s" if offset else ""
        raise BadSample("empty audio", f"{name_of(location)} is {file_frames / rate:g} s long{asked}", location)
    if frames > limits.SECONDS * rate:
        detail = f"{name_of(location)}: {frames / rate:,.0f} s is over the limit of {limits.SECONDS:,} s"
        raise BadSample("audio too long", f"{detail}; cut it with `offset` and `duration`", location)
    return Stretch(start, frames, rate, file_frames)


def read_clip(location: str, stretch: Stretch, rate: int) -> np.ndarray:
    """The mean of the channels, in `ceil(seconds × rate)` samples."""
    import soxr

    with _opened(location) as file:
        file_frames = _length(file, location)
        if (file_frames, file.samplerate) != (stretch.file_frames, stretch.rate):
            now = _described(file_frames, file.samplerate)
            before = _described(stretch.file_frames, stretch.rate)
            raise changed(AUDIO, f"{name_of(location)} is {now}, but was {before}")
        samples = np.concatenate([block.mean(axis=1) for block in _blocks(file, stretch)])
        missing_seconds = (stretch.frames - len(samples)) / stretch.rate
        if missing_seconds > SHORTFALL:
            raise ValueError(f"it ends {missing_seconds:.1f} s before its header says")
        if not np.isfinite(samples).all():
            raise ValueError("it holds values that are not finite")
    if rate != stretch.rate:
        samples = soxr.resample(samples, stretch.rate, rate)
    length = stretch.length_at(rate)
    return np.pad(samples[:length], (0, max(length - len(samples), 0)))


def _described(frames: int, rate: int) -> str:
    return f"{frames / rate:g} s at {rate:,} Hz"


def _length(file: Any, location: str) -> int:
    """An open file's frames: from its header if that has them, and else by decoding it."""
    if file.frames != UNKNOWN_LENGTH:
        return file.frames
    return _counted_frames(location, stamp(file_of(location)))


@lru_cache(maxsize=16)  # many rows may name stretches of one recording
def _counted_frames(location: str, _stamp: str) -> int:
    with _opened(location) as file:
        return sum(iter(lambda: len(file.read(BLOCK, "int16")), 0))


def _blocks(file: Any, stretch: Stretch) -> Iterator[np.ndarray]:
    """A stretch as blocks of `[frames, channels]`. libsndfile's seeks are not exact in MP3 and OGG."""
    seek_to = stretch.start
    block_frames = BLOCK
    if file.format == "MP3":
        seek_to = max(seek_to - MP3_RUN_UP * stretch.rate, 0)
        block_frames = stretch.frames  # in one read, since soundfile also seeks between reads
    elif file.format == "OGG":  # a seek into the last page lands elsewhere
        seek_to = max(min(seek_to, file.frames - LONGEST_OGG_PAGE), 0)
    if seek_to:
        file.seek(seek_to)
    for done in range(0, stretch.frames, block_frames):
        surplus = 0 if done else stretch.start - seek_to
        wanted = min(stretch.frames - done, block_frames)
        yield file.read(surplus + wanted, "float32", always_2d=True)[surplus:]


@contextmanager
def _opened(location: str) -> Iterator[Any]:
    import soundfile

    try:
        with opened(location) as stream, soundfile.SoundFile(_Nameless(stream)) as file:
            if file.frames == UNKNOWN_LENGTH:
                file.seekable = lambda: False  # soundfile seeks after each read, which fails at such a file's end
            yield file
    except FileNotFoundError as error:
        raise BadSample("missing audio", f"there is no file {error.filename}", location) from None
    except (OSError, ValueError, soundfile.SoundFileError) as error:
        cause = getattr(error, "error_string", "").rstrip(".") or first_line(error)
        if getattr(error, "code", None) == UNRECOGNISED_FORMAT:
            cause += "; WAV, FLAC, OGG and MP3 are read"
        raise BadSample("unreadable audio", f"{name_of(location)}: {cause}", location) from None


class _Nameless:
    """A stream without its file's name, from which soundfile would guess the format."""

    def __init__(self, stream: Any) -> None:
        self.readinto = stream.readinto
        self.seek = stream.seek
        self.tell = stream.tell
