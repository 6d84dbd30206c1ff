"""A video's packets, with a check for holes. FFmpeg passes over a damaged part of a Matroska or AVI file.

What remains would look like a variable frame rate, or have the wrong times.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import av
import av.logging
from av.container import InputContainer

from motley.data.media.containers import AVI, MATROSKA

CHUNK_HEADER_BYTES = 8  # in an AVI
OPEN_END = "File ended prematurely"  # FFmpeg says this of many a browser's recording, which states no length


def packets_of(demuxer: InputContainer, stream: av.VideoStream, container: str) -> Iterator[av.Packet]:
    """Those with data, from the demuxer's place on. Raises `ValueError` at a hole."""
    packets = demuxer.demux(stream)
    if container == MATROSKA:
        packets = _without_logged_errors(packets)
    for packet in packets:
        if not packet.size:
            continue
        if container == AVI and not _is_as_listed(packet, stream):
            raise ValueError(f"it is damaged before byte {packet.pos:,}")
        yield packet


def _is_as_listed(packet: av.Packet, stream: av.VideoStream) -> bool:
    """An AVI's packets are timed by counting them, so after a hole each has the time of another in the index."""
    entries = stream.index_entries
    found = entries.search_timestamp(packet.dts or 0, any_frame=True)
    if found < 0 or entries[found].timestamp != packet.dts or packet.pos is None:
        return True
    return entries[found].size == packet.size or 0 <= packet.pos - entries[found].pos <= CHUNK_HEADER_BYTES


def _without_logged_errors(packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
    while True:
        with _logged_errors() as errors:
            packet = next(packets, None)
        for _, source, message in errors:
            if source.startswith(MATROSKA) and not message.startswith(OPEN_END):
                raise ValueError(f"it is damaged: {message.strip()}")
        if packet is None:
            return
        yield packet


@contextmanager
def _logged_errors() -> Iterator[list[tuple[int, str, str]]]:
    """FFmpeg's log is the process's, so it is put back as it was."""
    level = av.logging.get_level()
    skips_repeated = av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as errors:
            yield errors
    finally:
        av.logging.set_skip_repeated(skips_repeated)
        av.logging.set_level(level)
