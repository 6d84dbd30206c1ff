"""The containers of video that are read, known by their first bytes, and the length that each says it has.

FFmpeg is told the container and never guesses it, so it cannot take a file for a playlist that names other files.
It reads a file that is cut short as a shorter video, without a word, which the stated length shows.
"""

import struct
from typing import BinaryIO, NamedTuple

NAMES = "MP4, MOV, WebM, MKV and AVI"
# FFmpeg's names for them. The first is also MP4, and the second also WebM.
MOV = "mov"
MATROSKA = "matroska"
AVI = "avi"

FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"free", b"wide", b"skip", b"pnot")
ESSENTIAL_BOXES = (b"moov", b"moof", b"mdat")  # some cameras write bytes behind the last box that are no box
BOX_HEADER_BYTES = 8
MOST_BOXES = 100_000  # that are looked at
EBML_HEADER = b"\x1a\x45\xdf\xa3"
EBML_SEGMENT = b"\x18\x53\x80\x67"
UNKNOWN_RIFF_SIZES = (0, 2**32 - 1)


class Container(NamedTuple):
    name: str
    length: int | None  # in bytes. None for a file that was written as a stream


def container_of(file: BinaryIO) -> Container:
    """Raises `ValueError` for a file of any other kind."""
    head = file.read(12)
    if head[4:8] in FIRST_BOXES:
        return Container(MOV, _mov_length(file))
    if head.startswith(EBML_HEADER):
        return Container(MATROSKA, _matroska_length(file))
    if head.startswith(b"RIFF") and head[8:] == b"AVI ":
        return Container(AVI, _avi_length(file))
    raise ValueError(f"not a known video format; {NAMES} are read")


def _mov_length(file: BinaryIO) -> int:
    """The end of the last essential box. Each box begins with its size and its name."""
    position = 0
    length = 0
    file_size = file.seek(0, 2)
    for _ in range(MOST_BOXES):
        if position >= file_size:
            break
        file.seek(position)
        size, name, long_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        if size == 1:
            size = long_size
        if size < BOX_HEADER_BYTES:  # 0 stands for the rest of the file
            break
        position += size
        if name in ESSENTIAL_BOXES:
            length = position
        if name == b"moof":  # it only describes a fragment, whose data are in the next box
            length += BOX_HEADER_BYTES
    return length


def _matroska_length(file: BinaryIO) -> int | None:
    """The end of the segment, which follows the header and holds all else."""
    file.seek(len(EBML_HEADER))
    header_size = _ebml_size(file)
    file.seek(header_size or 0, 1)
    if file.read(len(EBML_SEGMENT)) != EBML_SEGMENT:
        return None
    size = _ebml_size(file)
    return file.tell() + size if size else None


def _ebml_size(file: BinaryIO) -> int | None:
    """A number whose leading zeros say how many further bytes it has. All ones stand for an unknown size."""
    first = file.read(1)
    width = 9 - int.from_bytes(first).bit_length()
    all_ones = 2 ** (7 * width) - 1
    size = int.from_bytes(first + file.read(width - 1)) & all_ones
    return None if size == all_ones else size


def _avi_length(file: BinaryIO) -> int | None:
    """The end of the last RIFF chunk. A file over 1 GiB has several."""
    length = 0
    for _ in range(MOST_BOXES):
        file.seek(length + length % 2)
        name, size = struct.unpack("<4sI", file.read(8).ljust(8, b"\0"))
        if name != b"RIFF":
            break
        if size in UNKNOWN_RIFF_SIZES:
            return None
        length = file.tell() + size
    return length
