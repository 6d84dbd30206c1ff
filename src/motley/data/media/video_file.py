"""A video file, read with PyAV: when its frames are on screen, and the frames at given times.

Times are in ticks of the stream's time base. Frame `n` is the picture on screen `n / fps` seconds after the first.
"""

import io
import struct
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, repeat
from typing import Any, NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import VideoReformatter
from PIL import Image

from motley.data import limits
from motley.data.media.containers import AVI, MATROSKA, MOV, Container, container_of
from motley.data.media.locations import name_of, opened
from motley.data.media.video_packets import packets_of
from motley.data.problems import BadSample
from motley.errors import first_line

# FFmpeg reads through Python's file object. It may open nothing by itself, such as the tracks that a MOV refers to.
OPEN_OPTIONS = {"protocol_whitelist": "none", "enable_drefs": "0", "max_pixels": str(limits.FRAME_PIXELS)}
# A title need not be UTF-8. PyAV 19 takes any by itself and has no such argument, but it needs Python 3.12.
ANY_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
READ_BYTES = 2**16
ROUNDING = Fraction(2, 1000)  # seconds by which a timestamp may be late, since Matroska keeps whole milliseconds
SHORTFALL = 1  # seconds by which the last packet may end before the header says
REORDERING = 16  # the most packets by which the order of decoding differs from that of display
SMALLEST_COST = 2**18  # pixels that a frame counts as at least, towards `limits.PIXELS_AFTER_KEYFRAME`
FAR_FUTURE = 2**48  # ticks
UPRIGHT = {  # by the signs of the display matrix's a, b, c and d
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


class Timing(NamedTuple):
    frame_count: int
    fps: Fraction
    step: Fraction  # the ticks from one frame to the next


class _Timed(NamedTuple):
    time: int
    frame: av.VideoFrame


@contextmanager
def open_video(location: str) -> Iterator["VideoFile"]:
    """Whatever is wrong with the file becomes a `BadSample`, also while its frames are read."""
    try:
        with opened(location) as file:
            container = container_of(file)
            size = file.seek(0, io.SEEK_END)
            if container.length and size < container.length:
                raise ValueError(f"it is cut short, at {size:,} of {container.length:,} bytes")
            file.seek(0)
            with av.open(file, "r", container.name, OPEN_OPTIONS, buffer_size=READ_BYTES, **ANY_METADATA) as demuxer:
                yield VideoFile(demuxer, container, location)
    except FileNotFoundError as error:
        raise BadSample("missing video", f"there is no file {error.filename}", location) from None
    except (av.FFmpegError, OSError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise BadSample("unreadable video", f"{name_of(location)}: {cause}", location) from None


class VideoFile:
    """Opening one reads its header, and its first frame, since PyAV tells the rotation only with a frame."""

    def __init__(self, demuxer: InputContainer, container: Container, location: str) -> None:
        self._demuxer = demuxer
        self._container = container
        self._location = location
        self._stream = _main_stream(demuxer)
        self._tick = _fraction(self._stream.time_base) or Fraction(1)
        self._decoder = self._stream.codec_context
        self._check_size(self._decoder.width, self._decoder.height)
        self._decoder.options = {"max_pixels": OPEN_OPTIONS["max_pixels"]}
        self._decoder.thread_count = 1  # there is a data worker for each core already
        self._converter = VideoReformatter()
        self._wanted: list[int] = []  # the times whose frames are being read, in order
        self._end = 0  # the latest time at which a packet that has been read may still be on screen

        first = next(self._decoded(self._packets(lookahead=False), is_beginning=True), None)
        if first is None:
            raise ValueError("it has no frame")
        self._origin = first.time
        self._stored_size = (first.frame.width, first.frame.height)
        self._rotation = _rotation(first.frame)
        self.timing = self._stated_timing() or self._measured_timing()

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of an upright frame."""
        width, height = self._stored_size
        is_sideways = any(self._rotation == rotation and not signs[0] for signs, rotation in UPRIGHT.items())
        return (height, width) if is_sideways else (width, height)

    def _check_size(self, width: int, height: int) -> None:
        if width * height > limits.FRAME_PIXELS:
            detail = f"{name_of(self._location)} is over the limit of {limits.FRAME_PIXELS:,} pixels a frame"
            raise BadSample("video too large", detail, self._location)

    def _stated_timing(self) -> Timing | None:
        """From the header alone, if that counts the frames."""
        stream = self._stream
        fps = _fraction(stream.average_rate)
        is_counted = stream.frames and self._container.length and self._container.name != MATROSKA
        if not (is_counted and fps and stream.duration):
            return None
        step = 1 / (fps * self._tick)
        # The duration leaves out the frames that an edit list hides, and has those of a fragmented file's fragments.
        frame_count = max(round(stream.duration / step), 1)
        spacing = self._even_spacing()
        if spacing and abs(stream.duration - stream.frames * spacing) <= spacing:
            # A last frame without a duration raises the average rate, though the rate is constant.
            return Timing(stream.frames, fps, Fraction(spacing))
        return Timing(frame_count, fps, step)

    def _even_spacing(self) -> int | None:
        """The ticks between the frames that an MP4's header lists, if they are evenly spaced and none is hidden."""
        entries = self._stream.index_entries
        if self._container.name != MOV or len(entries) != self._stream.frames or len(entries) < 2:
            return None
        first, second, last = entries[0], entries[1], entries[len(entries) - 1]
        spacing = second.timestamp - first.timestamp
        is_even = last.timestamp - first.timestamp == (len(entries) - 1) * spacing
        return spacing if is_even and not first.is_discard and not last.is_discard else None

    def _measured_timing(self) -> Timing:
        """From the packets after the last keyframe; or from all, if the rate is not stated either. None is decoded."""
        fps = _fraction(self._stream.average_rate) if self._container.length else None
        self._seek(FAR_FUTURE if fps else None)
        count, last, duration = self._scan()
        if fps and not count:
            self._seek(None)
            count, last, duration = self._scan()
        span = last - (0 if self._container.name == AVI else self._origin)
        fps = fps or self._counted_rate(count, span)
        step = 1 / (fps * self._tick)
        return Timing(round(span / step) + max(round(duration / step), 1), fps, step)

    def _scan(self) -> tuple[int, int, int]:
        """The count of the remaining packets, and the time and duration of the last on screen."""
        count = 0
        last = (self._origin, 0)
        for packet in packets_of(self._demuxer, self._stream, self._container.name):
            time = self._time_of(packet)
            if time is not None:
                count += 1
                last = max(last, (time, packet.duration or 0))
        return count, *last

    def _counted_rate(self, count: int, span: int) -> Fraction:
        """The rate that FFmpeg guesses, if that gives this count of frames, since it is exact; else their average."""
        guessed = _fraction(self._stream.guessed_rate)
        if guessed and round(span * self._tick * guessed) == count - 1:
            return guessed
        return (count - 1) / (span * self._tick) if count > 1 and span > 0 else Fraction(1)

    def frames(self, numbers: Sequence[int]) -> Iterator[Image.Image]:
        """These frames, upright. The numbers never fall. Only two frames are held at a time, beside the decoder's."""
        step = self.timing.step
        lateness = min(max(ROUNDING / self._tick, Fraction(1)), step / 2)
        self._wanted = [int(self._origin + number * step + lateness) for number in numbers]
        later: Iterator[_Timed] = iter(())
        shown: _Timed | None = None
        upcoming: _Timed | None = None
        for time in self._wanted:
            if shown is None or (upcoming and self._keyframe_before(time) > upcoming.time):
                shown, later = self._from_keyframe_before(time)
                upcoming = next(later, None)
            while upcoming and upcoming.time <= time:
                shown = upcoming
                upcoming = next(later, None)
            if upcoming is None and time > self._end + SHORTFALL / self._tick:
                raise ValueError(f"its frames end at {float(shown.time * self._tick):.1f} s, before its header says")
            yield self._upright(shown.frame)

    def _keyframe_before(self, time: int) -> int:
        entries = self._stream.index_entries
        found = entries.search_timestamp(time)
        return entries[found].timestamp if found >= 0 else self._origin

    def _from_keyframe_before(self, time: int) -> tuple[_Timed, Iterator[_Timed]]:
        """A frame that is not after this time, and those that follow it.

        Keyframes are listed by when they are decoded, so a seek can land on one that is shown too late.
        """
        back = 0
        while True:
            is_beginning = time - back <= self._origin
            self._seek(None if is_beginning else time - back)
            later = self._decoded(self._packets(lookahead=True), is_beginning)
            first = next(later, None)
            if first and first.time <= time:
                return first, later
            if is_beginning:
                raise ValueError("its first frame cannot be found again")
            back = 4 * max(back, int(self.timing.step), 1)

    def _seek(self, time: int | None) -> None:
        """To the keyframe before this time, or to the beginning."""
        if time is None:
            entries = self._stream.index_entries
            time = min(entries[0].timestamp, self._origin) if len(entries) else 0
        self._demuxer.seek(time, stream=self._stream)

    def _time_of(self, packet: av.Packet) -> int | None:
        """An AVI has no times of display, only the order of decoding."""
        return packet.dts if self._container.name == AVI else packet.pts

    def _packets(self, lookahead: bool) -> Iterator[av.Packet | None]:
        """The packets from here on, and then None, which drains the decoder."""
        packets: Iterator[av.Packet] = self._checked_packets()
        if lookahead and self._decoder.name == "h264" and self._container.name != AVI:
            packets = self._skipping_unwanted(packets)
        return chain(packets, [None])

    def _checked_packets(self) -> Iterator[av.Packet]:
        cost = max(self._decoder.width * self._decoder.height, SMALLEST_COST)
        most = limits.PIXELS_AFTER_KEYFRAME // cost
        since_keyframe = 0
        latest = 0
        longest = 0
        for packet in packets_of(self._demuxer, self._stream, self._container.name):
            latest = max(latest, self._time_of(packet) or 0)
            longest = max(longest, packet.duration or 0)  # with B-frames, the last frame's may stand on another packet
            self._end = latest + longest
            since_keyframe = 0 if packet.is_keyframe else since_keyframe + 1
            if since_keyframe > most:
                detail = f"{name_of(self._location)} has over {most:,} frames after a keyframe; encode it again"
                raise BadSample("video too slow to read", detail, self._location)
            yield packet

    def _skipping_unwanted(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Has the decoder pass over each frame that is not wanted, unless another refers to it.

        A frame is on screen until the next, whose packet is near its own. Only for H.264 does FFmpeg skip safely.
        """
        nearby: deque[int] = deque(maxlen=2 * REORDERING + 1)
        waiting: deque[av.Packet | None] = deque([None] * REORDERING)
        for ahead in chain(packets, repeat(None, REORDERING)):
            if ahead is not None and ahead.pts is not None:
                nearby.append(ahead.pts)
            waiting.append(ahead)
            if (packet := waiting.popleft()) is not None:
                self._decoder.skip_frame = "DEFAULT" if self._may_be_wanted(packet.pts, nearby) else "NONREF"
                yield packet

    def _may_be_wanted(self, time: int | None, nearby: deque[int]) -> bool:
        if time is None:
            return True
        replaced_at = min((other for other in nearby if other > time), default=FAR_FUTURE)
        return bisect_left(self._wanted, time) < bisect_left(self._wanted, replaced_at)

    def _decoded(self, packets: Iterator[av.Packet | None], is_beginning: bool) -> Iterator[_Timed]:
        """The frames in the order of display. FFmpeg paints over the damage in one, but marks it."""
        time = -1
        step = 1
        has_time = is_beginning
        for packet in packets:
            for frame in self._decoder.decode(packet):
                stamp = frame.dts if self._container.name == AVI else frame.pts
                if stamp is None and not has_time:
                    return
                if stamp is None:  # an AVI's last frames can only be counted on from those before
                    stamp = time + step
                step = max(stamp - time, 1) if time >= 0 else 1
                time = stamp
                has_time = True
                if frame.is_corrupt:
                    raise ValueError(f"a frame is damaged, at {float(time * self._tick):.1f} s")
                yield _Timed(time, frame)

    def _upright(self, frame: av.VideoFrame) -> Image.Image:
        """A stream may change its size on the way, as a call's recording does. All frames get the size of the first."""
        width, height = self._stored_size
        pixels = self._converter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
        image = Image.fromarray(pixels)
        return image if self._rotation is None else image.transpose(self._rotation)


def _fraction(ratio: Any) -> Fraction | None:
    """One of PyAV's ratios, if it is set. From version 19 on they have a type of their own."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else None


def _main_stream(demuxer: InputContainer) -> av.VideoStream:
    """The first stream of video that is no cover picture."""
    streams = [stream for stream in demuxer.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise ValueError("it holds no video")
    if streams[0].codec_context is None:
        raise ValueError("PyAV has no decoder for its codec")
    return streams[0]


def _rotation(frame: av.VideoFrame) -> Image.Transpose | None:
    """What turns a frame upright, to the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    kept = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    first, second, third, fourth = ((value > 0) - (value < 0) for value in kept)
    return UPRIGHT.get((first, second, third, fourth))
