"""Videos: files, and lists of frames that are images."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

from PIL import Image

from motley.data import limits
from motley.data.media.images import image_header, read_image
from motley.data.media.locations import FrameList, file_of, frame_list_of, name_of, stamp
from motley.data.media.modality import VIDEO, EncoderNeeds, Header, Modality, Size
from motley.data.problems import BadSample, changed
from motley.recipe.columns import COLUMNS

ROUNDING = 0.02  # of a frame, by which a row's time may miss the frame that it means


class VideoModality(Modality):
    kind = VIDEO
    noun = "video"
    description = "a video"
    is_timed = True
    part_types = ("video_url", "input_video", "video")
    tag = "video"
    hints = frozenset(("video", "videos"))

    @property
    def columns(self) -> tuple[str, ...]:
        return (*super().columns, *COLUMNS["video_path"])

    def header(self, location: str, offset: float = 0.0, duration: float | None = None) -> Header:
        if frames := frame_list_of(location):
            whole = _list_header(frames)
        elif location.startswith("data:"):
            whole = _file_header(location)
        else:
            whole = _remembered_file_header(location, stamp(file_of(location)))
        return _stretch(whole, offset, duration, location)

    def decode(self, location: str, indexed: Header, encoder: EncoderNeeds) -> list[Image.Image]:
        raise NotImplementedError("a video is never decoded whole; the pieces of its layout must name their frames")

    def decode_frames(self, location: str, indexed: Header, numbers: Sequence[int]) -> Iterator[Image.Image]:
        in_whole = [indexed.start + number for number in numbers]
        if frames := frame_list_of(location):
            return (_listed_frame(frames.images[number], indexed) for number in in_whole)
        return _file_frames(location, indexed, in_whole)

    def blank(self, size: Size, encoder: EncoderNeeds) -> Image.Image:
        return Image.new("RGB", size)


def _stretch(whole: Header, offset: float, duration: float | None, location: str) -> Header:
    """The frames from the offset on that begin before its end. A duration that reaches past the video stops there."""
    name = name_of(location)
    if not whole.fps:
        if offset or duration is not None:
            raise BadSample("not a time", "a list of frames has no times unless it has an `fps`")
        return whole

    def frames_before(seconds: float) -> int:
        return math.ceil(min(seconds * whole.fps - ROUNDING, whole.file_frames))

    start = frames_before(offset)
    stop = whole.file_frames if duration is None else frames_before(offset + duration)
    if stop <= start:
        length = f"{whole.file_frames / whole.fps:g} s long at {whole.fps:g} frames a second"
        raise BadSample("empty video", f"{name} is {length}, and has none in the stretch from {offset:g} s", location)
    seconds = (stop - start) / whole.fps
    if seconds > limits.VIDEO_SECONDS:
        detail = f"{name}: {seconds:,.0f} s is over the limit of {limits.VIDEO_SECONDS:,} s"
        raise BadSample("video too long", f"{detail}; cut it with `video_start` and `video_end`", location)
    if whole.fps > limits.FPS:
        detail = f"{name}: {whole.fps:,.0f} frames a second are over the limit of {limits.FPS:,}"
        raise BadSample("video too fast", detail, location)
    return whole._replace(start=start, frame_count=stop - start)


def _whole(size: Size, frame_count: int, fps: float) -> Header:
    return Header(*size, file_frames=frame_count, frame_count=frame_count, fps=fps)


def _file_header(location: str) -> Header:
    from motley.data.media.video_file import open_video  # PyAV is slow to import

    with open_video(location) as video:
        return _whole(video.size, video.timing.frame_count, float(video.timing.fps))


@lru_cache(maxsize=16)  # many rows may name stretches of one file
def _remembered_file_header(location: str, _stamp: str) -> Header:
    return _file_header(location)


def _file_frames(location: str, indexed: Header, numbers: Sequence[int]) -> Iterator[Image.Image]:
    from motley.data.media.video_file import open_video

    with open_video(location) as video:
        now = _whole(video.size, video.timing.frame_count, float(video.timing.fps))
        before = _whole((indexed.width, indexed.height), indexed.file_frames, indexed.fps)
        if now != before:
            raise changed(VIDEO, f"{name_of(location)} has {_described(now)}, but had {_described(before)}")
        yield from video.frames(numbers)


def _described(whole: Header) -> str:
    return f"{whole.file_frames:,} frames of {whole.width} × {whole.height} at {whole.fps:g} a second"


def _list_header(frames: FrameList) -> Header:
    """Reads every frame's header, so that one that is missing is found before training."""
    first = image_header(frames.images[0], is_frame=True)
    for image in frames.images[1:]:
        header = image_header(image, is_frame=True)
        if (header.width, header.height) != (first.width, first.height):
            sizes = f"{header.width} × {header.height}, but the first frame is {first.width} × {first.height}"
            raise BadSample("frames of unlike sizes", f"{name_of(image)} is {sizes}", image)
    whole = _whole((first.width, first.height), len(frames.images), frames.fps)
    return whole._replace(presampled=True, wide=first.wide)


def _listed_frame(location: str, indexed: Header) -> Image.Image:
    image = read_image(location)
    if image.size != (indexed.width, indexed.height):
        sizes = f"{image.width} × {image.height}, but was {indexed.width} × {indexed.height}"
        raise changed(VIDEO, f"{name_of(location)} is {sizes}")
    return image
