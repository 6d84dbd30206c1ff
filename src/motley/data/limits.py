"""The largest inputs that are read. `docs/data.md` states them."""

from typing import Any

from motley.data.problems import BadSample

ROW_BYTES = 2**26  # of a row of JSON or CSV, or the text of a tar's member
MEDIA_BYTES = 2**30  # of a file that is downloaded, or held in a data file
COCO_BYTES = 2**29  # of a file in that format, which is read whole
TEXT_CHARACTERS = 8_000_000  # in a sample
NESTING = 64  # levels of lists and objects in a row
PIXELS = 150_000_000  # of an image
SECONDS = 3600  # of a clip
VIDEO_SECONDS = 6 * 3600  # of a video, or of the stretch that is wanted of it
FPS = 1000
FRAME_PIXELS = 8192 * 4320  # of a video's frame
PIXELS_AFTER_KEYFRAME = 5 * 10**10  # that are decoded to reach a frame: 24,000 frames of 1080p
LISTED_FRAMES = 10_000  # of a video that is a list of images
VIDEO_TOKENS = 2**20  # that a sample's videos take together

LONG_ROW = f"it is over the limit of {ROW_BYTES >> 20} MiB"
DEEP_ROW = f"it is nested too deeply; the limit is {NESTING} levels"


def check_media_bytes(size: int, name: str) -> None:
    if size > MEDIA_BYTES:
        raise BadSample("media too large", f"{name} is over the limit of {MEDIA_BYTES >> 30} GiB")


def too_deep(value: Any, text: str) -> bool:
    """Whether a value is nested beyond the limit. `text` is what it was parsed from, and mostly settles that."""
    if not isinstance(value, dict | list) or text.count("[") + text.count("{") <= NESTING:
        return False
    containers = [value]
    for _ in range(NESTING):
        contents = (outer.values() if isinstance(outer, dict) else outer for outer in containers)
        containers = [entry for entries in contents for entry in entries if isinstance(entry, dict | list)]
    return bool(containers)
