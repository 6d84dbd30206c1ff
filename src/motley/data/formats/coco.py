"""COCO's captions: one JSON object, whose annotations name their images by id."""

import json
import re
from collections.abc import Iterator
from typing import Any

from motley.data import limits
from motley.data.formats.file import BLANK, DataFile, Row, undecoded
from motley.data.problems import BadSample

LOOKED_AT = 2**20  # characters, to recognise a file
ROW_SIZE = 256  # about a row's bytes in memory
_FIRST_KEY = re.compile(rf'[{BLANK}]*\{{\s*"(info|licenses|images|annotations|categories|type)"')
_LIST_OF_OBJECTS = re.compile(r'"(images|annotations)"\s*:\s*\[\s*\{')


def recognises(file: DataFile) -> bool:
    beginning = file.text().read(LOOKED_AT)
    if not _FIRST_KEY.match(beginning) or not _LIST_OF_OBJECTS.search(beginning):
        return False
    try:
        first = json.JSONDecoder().raw_decode(beginning.lstrip(BLANK))[0]
    except (ValueError, RecursionError):  # it is longer than any row with such a beginning
        return len(beginning) == LOOKED_AT and ('"file_name"' in beginning or '"image_id"' in beginning)
    return _is_coco(first)


def _is_coco(content: dict[str, Any]) -> bool:
    annotations = content.get("annotations")
    first = annotations[0] if isinstance(annotations, list) and annotations else None
    return isinstance(content.get("images"), list) and isinstance(first, dict) and "image_id" in first


def rows(file: DataFile) -> Iterator[Row]:
    content = _whole(file)
    images = {str(image.get("id")): image for image in content["images"] if isinstance(image, dict)}
    annotations = content["annotations"]
    number = 0
    file.share = lambda: number / len(annotations)
    for number, annotation in enumerate(annotations, 1):
        yield Row(f"annotation {number}", _row(annotation, images), ROW_SIZE)


def _whole(file: DataFile) -> dict[str, Any]:
    text = file.text().read(limits.COCO_BYTES + 1)
    if len(text) > limits.COCO_BYTES:
        raise file.error(f"is over the limit of {limits.COCO_BYTES >> 20} MiB for COCO's format; use JSON Lines")
    if bad := undecoded(text):
        raise file.error(str(bad))
    try:
        content = json.loads(text.strip(BLANK))
    except json.JSONDecodeError as error:
        raise file.error(f"invalid JSON: {error.msg}", f"line {error.lineno}, column {error.colno}") from None
    except (ValueError, RecursionError):
        raise file.error(f"invalid JSON: {limits.DEEP_ROW}") from None
    if not _is_coco(content):
        raise file.error("looks like COCO's format, but lacks `images`, or `annotations` with an `image_id`")
    return content


def _row(annotation: Any, images: dict[str, dict[str, Any]]) -> Any:
    image = images.get(str(annotation.get("image_id"))) if isinstance(annotation, dict) else None
    if image is None:
        return BadSample("missing image", "no entry of `images` has its `image_id`")
    return {**image, **annotation}
