"""Videos, however a row spells them: files and lists of frames, with their rates and their stretches."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from motley.data import limits
from motley.data.conversation import Media
from motley.data.media.locations import FrameList
from motley.data.media.modality import VIDEO
from motley.data.problems import BadSample
from motley.data.rows import cells
from motley.data.rows.keys import Keys, is_empty, nested_names
from motley.data.rows.references import PAYLOADS, ReferenceReader
from motley.recipe.columns import COLUMNS

START_KEYS = (*COLUMNS["video_start"], *COLUMNS["start"], "offset")
END_KEYS = (*COLUMNS["video_end"], *COLUMNS["end"])
# How other trainers choose and resize one video's frames. Some of these look like sizes, which are harmless elsewhere.
SAMPLING_KEY = re.compile(r"nframes|(.+_)?fps|.+_(pixels|tokens|frames)|resized_.+")


class VideoReader:
    def __init__(self, references: ReferenceReader, is_image: Callable[[str], bool], unread: set[str]) -> None:
        """`unread` collects the keys that ask for something that no single video can have."""
        self.references = references
        self.is_image = is_image
        self.unread = unread

    def all_of(self, value: Any) -> list[Media]:
        """The videos in a cell. A list of images is one video, and any other list has one in each entry."""
        entries = [entry for entry in cells.as_list(cells.decoded(value)) if not is_empty(entry)]
        _check_length(entries)
        videos = [video for video in map(self._one, entries) if _names_something(video)]
        whole = (video.reference for video in videos if not video.is_stretch)
        images = [reference for reference in whole if isinstance(reference, str) and self.is_image(reference)]
        if not images:
            return videos
        if len(images) < len(videos):
            detail = "it lists both images and videos as videos; give each video's frames a list of their own"
            raise BadSample("not a video", detail)
        return [Media(FrameList(tuple(images)), VIDEO)]

    def _one(self, entry: Any) -> Media:
        if isinstance(entry, list):
            return self._single(entry)
        if not isinstance(entry, dict):
            return Media(self.references.one(entry), VIDEO)
        keys = Keys(entry, self.references.ignored)
        keys.take("type")
        video = self.take(keys)
        self.references.finish(keys, found=video.reference is not None)
        return video

    def _single(self, entries: list[Any]) -> Media:
        """A list that stands where one video belongs."""
        videos = self.all_of(entries)
        if len(videos) > 1:
            raise BadSample("not a video", f"a list of frames must hold images, but this holds {len(videos)} videos")
        return videos[0] if videos else Media(kind=VIDEO)

    def take(self, keys: Keys) -> Media:
        """Takes the keys that name an object's video, and its rate and stretch."""
        name = "frames" if isinstance(keys.values.get("frames"), list) else keys.first(*PAYLOADS)
        if name and isinstance(keys.values[name], list | dict):
            video = self._one(keys.take(name))
        else:
            video = Media(self.references.take(keys), VIDEO)
        return self.with_settings(video, keys)

    def with_settings(self, video: Media, keys: Keys) -> Media:
        """Gives a video the rate and the stretch that stand beside it. The keys of its sampling are refused."""
        if lacks_rate(video):
            video = with_rate(video, keys.take(*COLUMNS["fps"]))
        start = cells.seconds_of(keys.take(*START_KEYS), keys.first(*START_KEYS) or "")
        end = cells.seconds_of(keys.take(*END_KEYS), keys.first(*END_KEYS) or "")
        duration = cells.seconds_of(keys.take("duration"), "duration") if end is None else None
        self.unread.update(filter(SAMPLING_KEY.fullmatch, keys.unread))
        self.unread.update(name for name, value in keys.unread.items() if _holds_a_setting(value, video))
        return video.within(*cells.stretch_of(start, end, duration))


def lacks_rate(video: Media) -> bool:
    return isinstance(video.reference, FrameList) and not video.reference.fps


def with_rate(video: Media, written: Any) -> Media:
    """A list of frames with the frames a second that a row has written for it, if any."""
    assert isinstance(video.reference, FrameList)
    return replace(video, reference=video.reference._replace(fps=cells.rate_of(written, "fps") or 0.0))


def _holds_a_setting(value: Any, video: Media) -> bool:
    """Even under a harmless name such as `metadata`. A file has its own rate, so a written one only describes it."""
    settings = {*START_KEYS, *END_KEYS, *(COLUMNS["fps"] if lacks_rate(video) else ())}
    return not settings.isdisjoint(nested_names(value))


def _names_something(video: Media) -> bool:
    return isinstance(video.reference, FrameList) or bool((video.reference or "").strip())


def _check_length(entries: list[Any]) -> None:
    if len(entries) > limits.LISTED_FRAMES:
        detail = f"a list of {len(entries):,} is over the limit of {limits.LISTED_FRAMES:,} frames"
        raise BadSample("video too long", detail)
