"""Audio files, read as mono at any rate."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from motley.data import limits
from motley.data.media.locations import file_of, name_of, opened, stamp
from motley.data.problems import BadSample, changed
from motley.errors import first_line

BLOCK = 2**18  # frames that are in memory with all their channels
RUN_UP = 2  # seconds
LONGEST_PAGE = 2**20  # frames
UNKNOWN_LENGTH = 2**63 - 1  # what libsndfile gives for a file that was written as a stream
SHORTFALL = 0.1  # seconds. An MP3's header counts its encoder's padding too


class Stretch(NamedTuple):
    """A part of a file, in its own frames."""

    start: int
    frames: int
    rate: int
    file_frames: int = 0  # of the whole file

    def length_at(self, rate: int) -> int:
        return -(-self.frames * rate // self.rate)


def clip_size(location: str, offset: float = 0.0, duration: float | None = None) -> Stretch:
    """From the header, if that has the length. A duration that reaches past the file's end stops there."""
    with _opened(location) as file:
        rate, total = file.samplerate, _length(file, location)
    start = round(min(offset * rate, total))
    frames = total - start if duration is None else round(min(duration * rate, total - start))
    if frames <= 0:
        asked = f", and the clip begins at {offset:g} s" if offset else ""
        raise BadSample("empty audio", f"{name_of(location)} is {total / rate:g} s long{asked}", location)
    if frames > limits.SECONDS * rate:
        detail = f"{name_of(location)}: {frames / rate:,.0f} s is over the limit of {limits.SECONDS:,} s"
        raise BadSample("audio too long", f"{detail}; cut it with `offset` and `duration`", location)
    return Stretch(start, frames, rate, total)


def read_clip(location: str, stretch: Stretch, rate: int) -> np.ndarray:
    """The mean of the channels, in `ceil(seconds × rate)` samples."""
    import soxr

    with _opened(location) as file:
        frames = _length(file, location)
        if (frames, file.samplerate) != (stretch.file_frames, stretch.rate):
            now, before = _described(frames, file.samplerate), _described(stretch.file_frames, stretch.rate)
            raise changed("audio", f"{name_of(location)} is {now}, but was {before}")
        samples = np.concatenate([block.mean(axis=1) for block in _blocks(file, stretch)])
        if (missing := (stretch.frames - len(samples)) / stretch.rate) > SHORTFALL:
            raise ValueError(f"it ends {missing:.1f} s before its header says")
        if not np.isfinite(samples).all():
            raise ValueError("it holds values that are not finite")
    samples = samples if rate == stretch.rate else soxr.resample(samples, stretch.rate, rate)
    length = stretch.length_at(rate)
    return np.pad(samples[:length], (0, max(length - len(samples), 0)))


def _described(frames: int, rate: int) -> str:
    return f"{frames / rate:g} s at {rate:,} Hz"


def _length(file: Any, location: str) -> int:
    return _counted_frames(location, stamp(file_of(location))) if file.frames == UNKNOWN_LENGTH else file.frames


@lru_cache(maxsize=16)  # many rows may name stretches of one recording
def _counted_frames(location: str, _stamp: str) -> int:
    with _opened(location) as file:
        return sum(iter(lambda: len(file.read(BLOCK, "int16")), 0))


def _blocks(file: Any, stretch: Stretch) -> Iterator[np.ndarray]:
    """The library's seeks are not exact in two formats, and it seeks between reads too."""
    begin, size = stretch.start, BLOCK
    if file.format == "MP3":  # its decoder needs a run-up
        begin, size = max(begin - RUN_UP * stretch.rate, 0), stretch.frames
    elif file.format == "OGG":  # a seek into the last page lands elsewhere
        begin = max(min(begin, file.frames - LONGEST_PAGE), 0)
    if begin:
        file.seek(begin)
    for at in range(0, stretch.frames, size):
        early = 0 if at else stretch.start - begin
        yield file.read(early + min(stretch.frames - at, size), "float32", always_2d=True)[early:]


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
        formats = "; WAV, FLAC, OGG and MP3 are read" * (getattr(error, "code", None) == 1)
        raise BadSample("unreadable audio", f"{name_of(location)}: {cause}{formats}", location) from None


class _Nameless:
    """A stream without its file's name, from which soundfile would guess the format."""

    def __init__(self, stream: Any) -> None:
        self.readinto, self.seek, self.tell = stream.readinto, stream.seek, stream.tell
