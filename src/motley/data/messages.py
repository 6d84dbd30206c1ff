"""Messages, their parts and references to media, however a row spells them."""

import io
import re
from typing import Any

import numpy as np

from motley.data.conversation import AUDIO, IMAGE, Media, Part, Turn
from motley.data.locations import data_uri
from motley.data.problems import BadSample
from motley.errors import either, excerpt

ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), IMAGE),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), AUDIO),
}
PAYLOADS = ("bytes", "image_url", "audio_url", "input_audio", "image", "audio", "url", "path")
_SURROGATE = re.compile("[\ud800-\udfff]")


def present(fields: dict[str, Any]) -> dict[str, Any]:
    """Absent, null and empty fields read alike, whatever the case of their names. pandas writes NaN for null."""
    return {name.strip().lower(): value for name, value in fields.items() if not is_empty(value)}


def is_empty(value: Any) -> bool:
    return value != value or (not value and not isinstance(value, int | float))


def turn_of(message: Any) -> Turn:
    match message:  # nearly all are as plain as this
        case {"role": str(role), "content": str(text)} | {"from": str(role), "value": str(text)}:
            if len(message) == 2 and role in ROLES:
                return Turn(ROLES[role], (text_of(text),), ROLES[role] == "assistant")
    if not isinstance(message, dict):
        raise BadSample("not a message", f"expected an object with `role` and `content`, got {excerpt(message)}")
    fields = present(message)
    written = fields.get("role") or fields.get("from")
    if not (role := ROLES.get(str(written).strip().lower(), "")):
        raise BadSample("unknown role", f"{excerpt(written)} is not {either(ROLES)}")
    if "tool_calls" in fields or "function_call" in fields:
        raise BadSample("unsupported message", "tool calls are not read")
    has_content = any(name.strip().lower() in ("content", "value") for name in message)  # if only an empty one
    if not has_content and set(fields) - {"role", "from", "weight"}:
        raise BadSample("not a message", f"expected `content` or `value`; it has {list(message)}")
    content = fields.get("content", fields.get("value", ""))
    parts = tuple(_part(part) for part in (content if isinstance(content, list) else [content]) if part is not None)
    if role == "assistant" and any(isinstance(part, Media) for part in parts):
        raise BadSample("unsupported message", "an answer holds an image or a clip")
    masked = str(fields.get("weight")).lower() in ("0", "0.0", "false")
    return Turn(role, parts, supervised=role == "assistant" and not masked)


def _part(part: Any) -> Part:
    if not isinstance(part, dict):
        return text_of(part)
    fields = present(part)
    written = str(fields.get("type", next(iter(fields), "text"))).strip().lower()
    if (kind := PART_TYPES.get(written)) is None:
        raise BadSample("unsupported media", f"a part of type {excerpt(written)}; text, images and audio are read")
    return text_of(fields.get("text", "")) if kind == "text" else Media(reference_of(fields), kind)


def text_of(value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise BadSample("not a text", f"expected text, got {excerpt(value)}")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)  # half an emoji, as cut by a careless tool


def reference_of(entry: Any) -> str | None:
    """None for a part or an entry that holds nothing."""
    if not isinstance(entry, dict):
        if isinstance(entry, str) and not _SURROGATE.search(entry):
            return entry
        raise BadSample("not a media reference", f"expected a path, got {excerpt(entry)}")
    fields = present(entry)
    if isinstance(fields.get("data"), str):
        return fields["data"] if fields["data"].startswith("data:") else f"data:;base64,{fields['data']}"
    if "array" in fields:
        return _as_wav(fields["array"], fields.get("sampling_rate"))
    if payload := next((name for name in PAYLOADS if name in fields), None):
        return reference_of(fields[payload])
    if set(fields) - {"type", "index", "detail"}:
        raise BadSample("not a media reference", f"expected `path`, `url` or `bytes`; it has {list(entry)}")
    return None


def _as_wav(samples: Any, rate: Any) -> str:
    import soundfile

    try:
        wave = np.asarray(samples, dtype=np.float32)
        wave = wave.T if wave.ndim == 2 and len(wave) < wave.shape[1] else wave  # channels may come first
        soundfile.write(file := io.BytesIO(), wave, int(rate), "FLOAT", format="WAV")
    except (TypeError, ValueError, OverflowError, IndexError, soundfile.SoundFileError):
        raise BadSample("unreadable audio", "`array` must hold numbers, with a `sampling_rate` beside it") from None
    return data_uri(file.getvalue())
