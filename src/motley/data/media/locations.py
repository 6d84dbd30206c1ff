"""Where a piece of media lies.

A location is an absolute path, a data URI, a slice of a file, or a list of frames that are any of those.
"""

import base64
import io
import json
import os
import re
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote, urlparse

from motley.data.problems import BadSample
from motley.errors import redacted
from motley.paths import is_url, url_refusal

MEDIA_ENDINGS = {
    **dict.fromkeys(("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "jp2", "avif"), "image"),
    **dict.fromkeys(("wav", "flac", "ogg", "opus", "oga", "mp3", "aiff", "m4a"), "audio"),
    **dict.fromkeys(("mp4", "m4v", "webm", "mkv", "mov", "avi"), "video"),
}
CHECKED_BYTES = 4096  # of a slice, for its checksum
LONGEST_ENDING = 6  # characters, with the dot
_SLICE = re.compile(r"slice:(?P<start>\d+)\+(?P<size>\d+):(?P<file>.*)", re.DOTALL)
_FRAMES = "frames:"
# As files of JPEG, PNG, GIF, RIFF, FLAC, OGG, Matroska and MP4 begin.
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR|ZkxhQ|T2dnU|GkXfo|AAAA.GZ0eX)[A-Za-z0-9+/\r\n]{60}")


class Slice(str):
    """Some bytes of a file, such as a tar's member. Only readers make one, so it is never taken for a user's path."""

    @staticmethod
    def of(file: Path, start: int, size: int) -> "Slice":
        return Slice(f"slice:{start}+{size}:{file}")


class FrameList(NamedTuple):
    """A video that is given as its frames."""

    images: tuple[str, ...]  # a row's references, or their locations
    fps: float = 0.0  # 0 if the row does not say


Reference = str | FrameList


@lru_cache(maxsize=1)  # each of a video's items asks
def frame_list_of(location: str) -> FrameList | None:
    """The frames of a location that lists some."""
    if not location.startswith(_FRAMES):
        return None
    images, fps = json.loads(location.removeprefix(_FRAMES))
    return FrameList(tuple(images), fps)


def parts_of(location: str) -> tuple[str, ...]:
    """The locations that can be opened: those of a list's frames, or else this one."""
    frames = frame_list_of(location)
    return frames.images if frames else (location,)


def data_uri(content: bytes) -> str:
    return f"data:;base64,{base64.b64encode(content).decode()}"


def locate(reference: Reference, root: Path, downloads: Path | None = None) -> str:
    """The location that a row's reference names. Web addresses are fetched into `downloads`, or refused without it."""
    if isinstance(reference, FrameList):
        return _FRAMES + json.dumps([[locate(image, root, downloads) for image in reference.images], reference.fps])
    if isinstance(reference, Slice) or reference.startswith("data:"):
        return str(reference)
    if _BARE_BASE64.match(reference):
        return f"data:;base64,{reference}"
    if re.match(r"\s*https?://", reference, re.IGNORECASE):
        return _downloaded(reference.strip(), downloads)
    if is_url(reference) and not reference.startswith("file://"):
        raise BadSample("media at a URL", url_refusal(reference)[:400])
    path = unquote(urlparse(reference).path) if reference.startswith("file://") else reference
    tidied = path.strip().replace("\\", "/")
    spellings = [os.path.join(root, os.path.expanduser(name)) for name in (path, tidied)]
    return next(filter(os.path.exists, spellings), spellings[0])


def _downloaded(address: str, downloads: Path | None) -> str:
    if downloads is None:
        cure = "save it and give its path, or set data.allow_downloads to true"
        raise BadSample("media on the web", f"{redacted(address)[:200]} is not downloaded; {cure}")
    from motley.data.media.downloads import download  # its libraries are slow to import

    file = download(address, downloads)
    return str(Slice.of(file, 0, file.stat().st_size))


def kind_by_name(value: object) -> str | None:
    """`image`, `audio` or `video`, for a file's name or a list of them."""
    if isinstance(value, list):
        return kind_by_name(value[0]) if value else None
    if not isinstance(value, str) or "\n" in value:
        return None
    _, dot, ending = value[-LONGEST_ENDING:].rpartition(".")
    return MEDIA_ENDINGS.get(ending.lower()) if dot else None


def is_named_as_image(reference: str) -> bool:
    return kind_by_name(reference) == "image"


def looks_like_media(value: object) -> bool:
    """Whether a cell seems to name or hold a medium, or a list of them."""
    if isinstance(value, str):
        is_embedded = isinstance(value, Slice) or value.startswith(("data:image/", "data:audio/", "data:video/"))
        return bool(is_embedded or _BARE_BASE64.match(value) or kind_by_name(value))
    if isinstance(value, list):
        return bool(value) and looks_like_media(value[0])
    if isinstance(value, dict):
        return _holds_media(value)
    return isinstance(value, bytes)


def _holds_media(value: dict[str, Any]) -> bool:
    return "bytes" in value or "sampling_rate" in value or any(kind_by_name(value.get(key)) for key in ("path", "url"))


def is_path(location: str) -> bool:
    return not location.startswith(("data:", "slice:", _FRAMES))


def file_of(location: str) -> str:
    """The file that holds a path's or a slice's bytes, or those of a list's first frame."""
    location = parts_of(location)[0]
    part = _SLICE.fullmatch(location)
    return part["file"] if part else location


def slice_checksum(location: str) -> int:
    """The CRC of a slice's first bytes, which shows an archive that was rewritten. 0 for any other location."""
    location = parts_of(location)[0]
    if not _SLICE.fullmatch(location):
        return 0
    with opened(location) as stream:
        return zlib.crc32(stream.read(CHECKED_BYTES))


def stamp(path: str | Path) -> str:
    """A text that changes when the file changes, appears or goes."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def opened(location: str) -> BinaryIO:
    if location.startswith("data:"):
        return io.BytesIO(base64.b64decode(location.partition(",")[2] + "=="))  # the padding is often left off
    if part := _SLICE.fullmatch(location):
        return io.BufferedReader(_Window(io.FileIO(part["file"]), int(part["start"]), int(part["size"])))
    if os.path.exists(location) and not os.path.isfile(location):
        raise OSError("it is not a file")  # a pipe would block for ever
    return open(location, "rb")


class _Window(io.RawIOBase):
    """A slice as a file of its own, so that reading its header does not read the rest."""

    def __init__(self, file: io.FileIO, start: int, size: int) -> None:
        self.file = file
        self.start = start
        self.size = size
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}[whence]
        self.position = max(origin + offset, 0)
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.size:
            return 0
        self.file.seek(self.start + self.position)
        count = self.file.readinto(memoryview(buffer)[: self.size - self.position]) or 0
        self.position += count
        return count

    def close(self) -> None:
        self.file.close()
        super().close()


def name_of(location: str) -> str:
    """What a message calls the location."""
    if is_path(location):
        return location[:1000]
    if location.startswith(_FRAMES):
        return "its list of frames"
    return "its data URI" if location.startswith("data:") else "its embedded file"


def portable(location: str, root: str) -> str:
    """The part of a location that stays the same when the data or the cache is moved."""
    if frames := frame_list_of(location):
        return json.dumps([[portable(image, root) for image in frames.images], frames.fps])
    part = _SLICE.fullmatch(location)
    return f"{part['size']} bytes" if part else location.removeprefix(root)
