"""The media that a row lists in its columns, and the stretch of a clip or a video that it names."""

from collections.abc import Callable
from typing import Any, NamedTuple

from motley.data.conversation import Conversation, Media
from motley.data.media.locations import is_named_as_image, looks_like_media
from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import AUDIO, IMAGE, VIDEO
from motley.data.rows import cells
from motley.data.rows.messages import MessageReader
from motley.data.rows.references import ReferenceReader
from motley.data.rows.schema import RowCells
from motley.data.rows.videos import lacks_rate, with_rate
from motley.recipe.columns import NUMBERED_MEDIUM

MEDIA_MEANINGS = (*MODALITIES, "audio_filepath", "video_path", "file_name")
TIME_MEANINGS = ("offset", "duration", "start", "end")
VIDEO_MEANINGS = frozenset(("video_start", "video_end", "fps", *TIME_MEANINGS))  # that say something of a video


class MediaFiles(NamedTuple):
    """What reading a row may ask about a reference to a medium."""

    kind_of: Callable[[str], str] = lambda reference: IMAGE
    exists: Callable[[str], bool] = lambda reference: True
    is_image: Callable[[str], bool] = is_named_as_image


def listed_media(row: RowCells, reader: MessageReader, files: MediaFiles) -> list[Media]:
    if len(row.keys.names) == 1 and row.meanings.isdisjoint(MEDIA_MEANINGS):  # most chats have only `messages`
        return []

    media = [medium for kind in MODALITIES for cell in _cells_of(row, kind) for medium in reader.media_in(cell, kind)]
    is_manifest = row.column("audio_filepath") is not None and all(medium.kind != AUDIO for medium in media)
    if is_manifest:
        media += reader.media_in(row.take("audio_filepath"), AUDIO)
    if not media:
        media = [Media(name, files.kind_of(name)) for name in _file_names(row, reader.references, files)]
    if not media:  # beside other media, it may only say where those came from
        media = reader.media_in(row.take("video_path"), VIDEO)
    if not any(map(_is_clip, media)):
        return media
    stretch = _stretch(row, is_manifest)
    return [medium.within(*stretch) if _is_clip(medium) else medium for medium in media]


def with_video_columns(conversation: Conversation, row: RowCells) -> Conversation:
    """Gives the row's stretch to all its videos, also those in messages, and its rate to lists that have none."""
    if all(medium.kind != VIDEO for medium in conversation.media()):
        return conversation
    start = cells.seconds_of(row.take("video_start"), "video_start")
    end = cells.seconds_of(row.take("video_end"), "video_end")
    stretch = cells.stretch_of(start, end, None)
    shared_stretch = _stretch(row, is_manifest=row.column("audio_filepath") is not None)

    def with_columns(medium: Media) -> Media:
        if medium.kind != VIDEO:
            return medium
        if lacks_rate(medium):
            medium = with_rate(medium, row.take("fps"))
        return medium.within(*stretch).within(*shared_stretch)

    return conversation.with_changed_media(with_columns)


def _is_clip(medium: Media) -> bool:
    return MODALITIES[medium.kind].is_timed and medium.kind != VIDEO


def _cells_of(row: RowCells, kind: str) -> list[Any]:
    """The cell in the kind's own column, and then those in numbered ones, such as `image_2`."""
    numbered = []
    for name in row.keys.values.keys() - row.schema.named:
        match = NUMBERED_MEDIUM.fullmatch(name)
        if match and match[1] == kind:
            numbered.append((int(match[2]), name))
    values = [row.take(kind), *(row.keys.take(name) for _, name in sorted(numbered))]
    return [value for value in values if value is not None]


def _file_names(row: RowCells, references: ReferenceReader, files: MediaFiles) -> list[str]:
    """The references in a column that does not say their kind: `file_name`, or Common Voice's `path`."""
    if (names := row.take("file_name")) is not None:
        return references.all_of(names)
    path = row.keys.values.get("path")
    if not isinstance(path, str) or not looks_like_media(path) or "path" in row.schema.named:
        return []
    row.keys.take("path")
    in_clips = f"clips/{path}"  # where Common Voice keeps them
    return [in_clips if not files.exists(path) and files.exists(in_clips) else path]


def _stretch(row: RowCells, is_manifest: bool) -> tuple[float, float | None]:
    """The offset and duration of the row's clips. They count in NeMo's manifests, and where the recipe says so."""
    meanings: tuple[str, ...] = ()
    if any(row.schema.chosen.get(meaning) for meaning in TIME_MEANINGS):
        meanings = TIME_MEANINGS
    elif is_manifest:
        meanings = ("offset", "duration")
    seconds = {meaning: cells.seconds_of(row.take(meaning), meaning) for meaning in meanings}
    start = seconds.get("start") or seconds.get("offset")
    return cells.stretch_of(start, seconds.get("end"), seconds.get("duration"))
