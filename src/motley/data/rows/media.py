"""The media that a row lists in its columns, and the stretch of a clip that it names."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from motley.data.conversation import Media
from motley.data.media.locations import looks_like_media
from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import AUDIO, IMAGE
from motley.data.problems import BadSample
from motley.data.rows import cells
from motley.data.rows.references import ReferenceReader
from motley.data.rows.schema import RowCells
from motley.recipe.columns import NUMBERED_MEDIUM

MEDIA_MEANINGS = (*MODALITIES, "audio_filepath", "file_name")
TIME_MEANINGS = ("offset", "duration", "start", "end")


class MediaFiles(NamedTuple):
    """What reading a row may ask about a reference to a medium."""

    kind_of: Callable[[str], str] = lambda reference: IMAGE
    exists: Callable[[str], bool] = lambda reference: True


def listed_media(row: RowCells, references: ReferenceReader, files: MediaFiles) -> list[Media]:
    if len(row.keys.names) == 1 and row.meanings.isdisjoint(MEDIA_MEANINGS):  # most chats have only `messages`
        return []

    media = [Media(reference, kind) for kind in MODALITIES for reference in _of_kind(row, kind, references)]
    is_manifest = row.column("audio_filepath") is not None and all(medium.kind != AUDIO for medium in media)
    if is_manifest:
        media += [Media(reference, AUDIO) for reference in references.all_of(row.take("audio_filepath"))]
    if not media:
        media = [Media(reference, files.kind_of(reference)) for reference in _file_names(row, references, files)]
    if not any(map(_is_timed, media)):
        return media
    offset, duration = _stretch(row, is_manifest)
    return [replace(medium, offset=offset, duration=duration) if _is_timed(medium) else medium for medium in media]


def _is_timed(medium: Media) -> bool:
    return MODALITIES[medium.kind].is_timed


def _of_kind(row: RowCells, kind: str, references: ReferenceReader) -> list[str]:
    """The references in the kind's own column, and then in numbered ones, such as `image_2`."""
    numbered = []
    for name in row.keys.values.keys() - row.schema.named:
        match = NUMBERED_MEDIUM.fullmatch(name)
        if match and match[1] == kind:
            numbered.append((int(match[2]), name))
    values = [row.take(kind), *(row.keys.take(name) for _, name in sorted(numbered))]
    return [reference for value in values if value is not None for reference in references.all_of(value)]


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
    offset = seconds.get("start") or seconds.get("offset") or 0.0
    end = seconds.get("end")
    if end is None:
        return offset, seconds.get("duration") or None
    if end <= offset:
        raise BadSample("not a time", f"the clip ends at {end:g} s, but begins at {offset:g} s")
    return offset, end - offset
