"""The largest inputs that are read. `docs/data.md` states them."""

from typing import Any

from motley.data.problems import BadSample

ROW_BYTES = 2**26  # of a row of JSON or CSV, or the text of a tar's member
MEDIA_BYTES = 2**30  # of a file that is downloaded, or held in a data file
COCO_BYTES = 2**29  # of a file in that format, which is read whole
TEXT_CHARACTERS = 8_000_000  # in a sample
NESTING = 64
PIXELS = 150_000_000
SECONDS = 3600

LONG_ROW = f"it is over the limit of {ROW_BYTES >> 20} MiB"
DEEP_ROW = f"it is nested too deeply; the limit is {NESTING} levels"


def check_media_bytes(size: int, name: str) -> None:
    if size > MEDIA_BYTES:
        raise BadSample("media too large", f"{name} is over the limit of {MEDIA_BYTES >> 30} GiB")


def too_deep(value: Any, text: str) -> bool:
    """Of a value that was parsed from this text."""
    level = [value] if isinstance(value, dict | list) and text.count("[") + text.count("{") > NESTING else []
    for _ in range(NESTING if level else 0):
        inner = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [entry for entries in inner for entry in entries if isinstance(entry, dict | list)]
    return bool(level)
