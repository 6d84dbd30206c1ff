"""A data file as its reader sees it."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from motley.data.media.locations import Slice
from motley.data.problems import BadSample
from motley.errors import MotleyError

HEAD = 4096  # bytes by which a format may know its files
UNPACKERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\x00": lzma.open}
BOMS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
BLANK = " \t\r\n\ufeff\x1a"  # a byte-order mark turns up inside files that were joined
ENCODING_CURE = "Save the file as UTF-8, or name its encoding, as in `data.encoding: cp1252`"
_UNDECODED = re.compile("[\udc80-\udcff]")


class Row(NamedTuple):
    place: str  # `line 7`
    value: Any  # or a `BadSample`
    size: int  # about its bytes in memory


class DataFile:
    def __init__(self, path: Path, columns: Collection[str], media: Path, encoding: str | None = None) -> None:
        """`columns` are the names worth reading. Media that cannot be read in place are copied to `media`."""
        self.path = path
        self.columns = columns
        self.encoding = encoding
        self.share: Callable[[], float] = lambda: 0.0  # of the file, that has been read
        self._media = media
        self._open = ExitStack()

    def error(self, problem: str, place: str = "") -> MotleyError:
        where = f"{self.path}, {place}" if place else str(self.path)
        return MotleyError(f"{where}: {problem}")

    @cached_property
    def _unpacker(self) -> Callable[..., Any] | None:
        with self.path.open("rb") as raw:
            start = raw.read(8)
        return next((unpack for mark, unpack in UNPACKERS.items() if start.startswith(mark)), None)

    @property
    def compressed(self) -> bool:
        return self._unpacker is not None

    @cached_property
    def head(self) -> bytes:
        return self.stream().read(HEAD)

    def stream(self) -> BinaryIO:
        """The file's bytes from the beginning, unpacked."""
        raw = self._open.enter_context(self.path.open("rb"))
        size = max(self.path.stat().st_size, 1)
        self.share = lambda: 1.0 if raw.closed else raw.tell() / size
        return self._open.enter_context(self._unpacker(raw)) if self._unpacker else raw

    def text(self) -> TextIO:
        """The file's text. Bytes that don't fit its encoding come through as surrogates, for `undecoded` to find."""
        encoding = encoding_of(self.head, self.encoding)
        return self._open.enter_context(io.TextIOWrapper(self.stream(), encoding, errors="surrogateescape"))

    @cached_property
    def _store(self) -> BinaryIO:
        # Never emptied first: the same bytes go to the same places, and another job may be reading them.
        descriptor = os.open(self._media, os.O_WRONLY | os.O_CREAT, 0o666)
        return self._open.enter_context(os.fdopen(descriptor, "wb"))

    def keep(self, content: bytes) -> Slice:
        """Copies an embedded medium into the cache, and returns its location there."""
        try:
            self._store.write(content)
            self._store.flush()
        except OSError as error:
            raise MotleyError(f"data.cache: cannot copy media to {self._media}: {error.strerror}") from None
        return Slice.of(self._media, self._store.tell() - len(content), len(content))

    def close(self) -> None:
        if "_store" in vars(self) and not self._store.closed:
            os.fsync(self._store.fileno())
        self._open.close()


def encoding_of(head: bytes, named: str | None) -> str:
    """The encoding that a byte-order mark names, or else the recipe. Nothing is guessed."""
    return next((name for bom, name in BOMS.items() if head.startswith(bom)), named or "utf-8")


def undecoded(text: str) -> BadSample | None:
    """The fault of a text in which a byte did not fit the encoding, if there is one."""
    if not text.isascii() and (stray := _UNDECODED.search(text)):
        return BadSample("wrong encoding", f"byte 0x{ord(stray[0]) - 0xDC00:02x} does not fit it. {ENCODING_CURE}")
    return None
