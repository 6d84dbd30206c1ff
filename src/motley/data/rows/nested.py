"""Rows that other tools nest in ways of their own, brought to plain columns: Lhotse, Label Studio, OpenAI, Gemini."""

from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlparse

from motley.data.media.locations import looks_like_media
from motley.data.problems import BadSample
from motley.data.rows import cells
from motley.data.rows.messages import is_message
from motley.errors import excerpt, first_line

OVERHANG = 0.05  # seconds by which a supervision may reach beyond its cut
READABLE_CUTS = ("MonoCut", "MultiCut", "Cut")  # the last is what early versions of Lhotse call the first
OTHER_CUTS = ("MixedCut", "PaddingCut")

Fields = dict[str, Any]
Exists = Callable[[str], bool]  # whether a path names a file


def flattened(row: Fields, exists: Exists) -> Fields:
    """The row with plain columns. One from none of these tools is returned as it is."""
    if isinstance(row.get("input"), dict) and "messages" in row["input"]:  # a preference pair for OpenAI
        return _without(row, "input") | row["input"]
    if "messages" not in row and isinstance(row.get("contents"), list) and any(map(is_message, row["contents"])):
        return _gemini_chat(row)
    try:
        if "supervisions" in row or row.get("type") in OTHER_CUTS:
            return _lhotse_cut(row)
        if isinstance(row.get("data"), dict) and "annotations" in row:
            return _label_studio_task(row, exists)
        if "annotation_id" in row and "lead_time" in row:
            return _label_studio_row(row, exists)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise BadSample("unsupported row", f"it looks like one from Lhotse or Label Studio, but {cause}") from None
    return row


def _without(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


def _gemini_chat(row: Fields) -> Fields:
    messages = row["contents"]
    for name in ("systemInstruction", "system_instruction"):
        if isinstance(row.get(name), dict):
            messages = [row[name] | {"role": "system"}, *messages]
            row = _without(row, name)
    return _without(row, "contents") | {"messages": messages}


def _lhotse_cut(cut: Fields) -> Fields:
    """A cut as a row of a NeMo manifest. Its supervisions' texts follow each other."""
    kind = cut.get("type", "MonoCut")
    if kind not in READABLE_CUTS:
        raise BadSample("unsupported cut", f"it is a {excerpt(kind)}; save such cuts as audio with Lhotse first")
    recording = cut["recording"]
    if recording.get("transforms"):
        raise BadSample("unsupported cut", "its recording has transforms; save it as audio with Lhotse first")
    supervisions = sorted(cut.get("supervisions") or (), key=lambda supervision: supervision.get("start", 0))
    for supervision in supervisions:
        start = supervision.get("start", 0)
        if start < -OVERHANG or start + supervision.get("duration", 0) > cut["duration"] + OVERHANG:
            raise BadSample("unsupported cut", "a supervision reaches beyond it; trim the cuts to their supervisions")

    row: Fields = {}
    for owner in (*supervisions, cut):
        row |= owner.get("custom") or {}
    row["audio_filepath"] = _file_of_channels(recording, cut.get("channel"))
    row["offset"] = cut.get("start", 0)
    row["duration"] = cut["duration"]
    row["text"] = " ".join(supervision["text"] for supervision in supervisions if supervision.get("text"))
    return row | _without(cut, "type", "recording", "supervisions", "custom", "features", "channel", "start")


def _file_of_channels(recording: Fields, channel: int | list[int] | None) -> str:
    """The file that holds just the cut's channels, since Motley takes the mean of all in a file."""
    wanted = cells.as_list(channel)
    for source in recording["sources"]:
        if channel is None or set(source.get("channels", wanted)) == set(wanted):
            if source.get("type", "file") not in ("file", "url"):
                raise BadSample("unsupported cut", f"its source is of type {excerpt(source['type'])}, and no file")
            return source["source"]
    raise BadSample("unsupported cut", f"no file holds just its channel {channel}; save it as audio with Lhotse first")


def _label_studio_task(task: Fields, exists: Exists) -> Fields:
    """A task of the JSON export. Each text that a person has written for its media is a caption."""
    annotations = [annotation for annotation in task["annotations"] or () if not annotation.get("was_cancelled")]
    results = [result for annotation in annotations for result in annotation["result"]]
    for result in results:
        if result["type"] != "textarea" or result["value"].keys() != {"text"}:
            raise BadSample("unsupported annotation", f"{excerpt(result['value'])} is no caption of a whole medium")
    fields = sorted({str(result.get("from_name")) for result in results})
    if len(fields) > 1:
        raise BadSample("unsupported annotation", f"it has several text fields, {fields}, where a caption has one")
    captions = [caption for result in results for caption in cells.as_list(result["value"]["text"])]
    if not captions:
        return {"messages": None}  # nobody has worked on it yet
    return _with_file_names(task["data"], exists) | {"captions": captions}


def _label_studio_row(row: Fields, exists: Exists) -> Fields:
    """A row of the JSON-MIN or the CSV export, which is flat already."""
    return _with_file_names(_without(row, "lead_time"), exists)


def _with_file_names(fields: Fields, exists: Exists) -> Fields:
    """Lists the media under `file_name`, since a project in Label Studio may call their fields anything."""
    names = [name for name, value in fields.items() if _names_a_medium(value)]
    return _without(fields, *names) | {"file_name": [_local_name(fields[name], exists) for name in names]}


def _names_a_medium(value: Any) -> bool:
    return isinstance(value, str) and (looks_like_media(value) or looks_like_media(value.partition("?")[0]))


def _local_name(address: str, exists: Exists) -> str:
    """Label Studio names media by their address on its own server."""
    if address.startswith("/data/local-files/"):
        path = parse_qs(urlparse(address).query)["d"][0]
    elif address.startswith("/data/upload/") and not exists(address):
        path = unquote(address.removeprefix("/data/"))
    else:
        return address
    bare_name = PurePosixPath(path).name
    return bare_name if not exists(path) and exists(bare_name) else path
