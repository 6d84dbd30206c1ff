"""Rows that other tools nest in ways of their own, brought to plain columns: Lhotse, Label Studio, OpenAI's pairs."""

from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlparse

from motley.data.media.locations import looks_like_media
from motley.data.problems import BadSample
from motley.errors import excerpt, first_line

OVERHANG = 0.05  # seconds by which a supervision may reach beyond its cut

Row = dict[str, Any]


def flattened(row: Row, exists: Callable[[str], bool]) -> Row:
    """Any other row is returned as it is. `exists` says whether a path names a file."""
    if isinstance(row.get("input"), dict) and "messages" in row["input"]:
        return {name: value for name, value in row.items() if name != "input"} | row["input"]
    try:
        if "supervisions" in row or str(row.get("type")).endswith("Shard"):
            return _lhotse_cut(dict(row))
        if isinstance(row.get("data"), dict) and "annotations" in row:
            return _label_studio_task(dict(row), exists)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise BadSample("unsupported row", f"it looks like one from Lhotse or Label Studio, but {cause}") from None
    return row


def _lhotse_cut(cut: Row) -> Row:
    """As a row of a NeMo manifest. Its supervisions' texts follow each other."""
    if (kind := cut.pop("type", "MonoCut")) not in ("MonoCut", "MultiCut", "Shard"):
        raise BadSample("unsupported cut", f"it is a {excerpt(kind)}; save such cuts as audio with Lhotse first")
    recording, duration = cut.pop("recording"), cut.pop("duration")
    if recording.get("transforms"):
        raise BadSample("unsupported cut", "its recording has transforms; save it as audio with Lhotse first")
    supervisions = sorted(cut.pop("supervisions", None) or (), key=lambda supervision: supervision.get("start", 0))
    for supervision in supervisions:
        start = supervision.get("start", 0)
        if start < -OVERHANG or start + supervision.get("duration", 0) > duration + OVERHANG:
            raise BadSample("unsupported cut", "a supervision reaches beyond it; trim the cuts to their supervisions")
    extras = [own.get("custom") or {} for own in supervisions] + [cut.pop("custom", None) or {}]
    cut.pop("features", None)
    return {
        **{name: value for custom in extras for name, value in custom.items()},
        "audio_filepath": _file_of_channels(recording, cut.pop("channel", None)),
        "offset": cut.pop("start", 0),
        "duration": duration,
        "text": " ".join(supervision["text"] for supervision in supervisions if supervision.get("text")),
        **cut,
    }


def _file_of_channels(recording: Row, channel: int | list[int] | None) -> str:
    """Motley takes the mean of a file's channels, so the cut must have just those."""
    wanted = channel if isinstance(channel, list) else [channel]
    for source in recording["sources"]:
        if channel is None or set(source.get("channels", wanted)) == set(wanted):
            if source.get("type", "file") not in ("file", "url"):
                raise BadSample("unsupported cut", f"its source is of type {excerpt(source['type'])}, and no file")
            return source["source"]
    raise BadSample("unsupported cut", f"no file holds just its channel {channel}; save it as audio with Lhotse first")


def _label_studio_task(task: Row, exists: Callable[[str], bool]) -> Row:
    """Each text that a person has written for the task's media is a caption."""
    shown = task["data"]
    media = {name: _local_name(value, exists) for name, value in shown.items() if _names_a_medium(value)}
    annotations = [own for own in task["annotations"] or () if not own.get("was_cancelled")]
    results = [result for annotation in annotations for result in annotation["result"]]
    for result in results:
        if result["type"] != "textarea" or result["value"].keys() != {"text"}:
            raise BadSample("unsupported annotation", f"{excerpt(result['value'])} is no caption of a whole medium")
    if len(fields := sorted({str(result.get("from_name")) for result in results})) > 1:
        raise BadSample("unsupported annotation", f"it has several text fields, {fields}, where a caption has one")
    texts = [result["value"]["text"] for result in results]
    captions = [caption for own in texts for caption in (own if isinstance(own, list) else [own])]
    others = {name: value for name, value in shown.items() if name not in media}
    if not captions:
        return {"messages": None}  # nobody has worked on it yet
    return {**others, "file_name": list(media.values()), "captions": captions}


def _names_a_medium(value: Any) -> bool:
    return isinstance(value, str) and (looks_like_media(value) or looks_like_media(value.partition("?")[0]))


def _local_name(address: str, exists: Callable[[str], bool]) -> str:
    """Label Studio names media by their address on its own server."""
    if address.startswith("/data/local-files/"):
        path = parse_qs(urlparse(address).query)["d"][0]
    elif address.startswith("/data/upload/") and not exists(address):
        path = unquote(address.removeprefix("/data/"))
    else:
        return address
    beside = PurePosixPath(path).name
    return beside if not exists(path) and exists(beside) else path
