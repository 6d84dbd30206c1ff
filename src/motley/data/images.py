"""Image files, read as a viewer shows them."""

import base64
import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
from PIL import ExifTags, Image, ImageOps

from motley.data.problems import BadSample
from motley.errors import first_line

# Pillow would hand some other formats, such as EPS, to an outside program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "ICO")
MISSING = "missing image"


def locate(reference: str, root: Path) -> str:
    """An absolute path, or the data URI as it is."""
    if reference.startswith("data:"):
        return reference
    if re.match(r"https?://", reference, re.IGNORECASE):
        raise BadSample("image on the web", f"{reference} is not downloaded; save it and give its path")
    path = unquote(urlparse(reference).path) if reference.startswith("file://") else reference
    spellings = [os.path.join(root, os.path.expanduser(name)) for name in (path, path.strip().replace("\\", "/"))]
    return next(filter(os.path.exists, spellings), spellings[0])


def image_size(location: str) -> tuple[int, int]:
    """Upright width and height, from the header alone."""
    with _opened(location) as image:
        # Asking a PNG that has no orientation in its header would decode it.
        has_tags = image.format != "PNG" or "exif" in image.info
        turned = has_tags and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def read_image(location: str) -> Image.Image:
    """Upright RGB: the first frame, transparency on white, 16 bits scaled to 8."""
    with _opened(location) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _opened(location: str) -> Iterator[Image.Image]:
    inline = location.startswith("data:")
    name = "its data URI" if inline else location
    Image.init()
    try:
        file = io.BytesIO(base64.b64decode(location.partition(",")[2])) if inline else location
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(file, formats=[f for f in FORMATS if f in Image.OPEN]) as image,
        ):
            yield image
    except FileNotFoundError:
        raise BadSample(MISSING, f"there is no file {location}") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = "not a known image format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise BadSample("unreadable image", f"{name}: {cause}") from None
