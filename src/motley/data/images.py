"""Image files, read as a viewer shows them."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps

from motley.data import limits
from motley.data.locations import name_of, opened
from motley.data.problems import BadSample
from motley.errors import first_line

# Pillow would hand some other formats, such as EPS, to an outside program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "ICO")


def image_size(location: str) -> tuple[int, int]:
    """Upright width and height, from the header alone."""
    with _opened(location) as image:
        # Asking a PNG that has no orientation in its header would decode it.
        has_tags = image.format != "PNG" or "exif" in image.info
        turned = has_tags and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        # Newer versions of Pillow turn a TIFF's size themselves, so it is taken from the tags.
        tags = getattr(image, "tag_v2", None)
        width, height = (tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]) if tags else image.size
        return (height, width) if turned else (width, height)


def read_image(location: str) -> Image.Image:
    with _opened(location) as stored:
        return as_shown(stored)


def as_shown(stored: Image.Image) -> Image.Image:
    """Upright RGB: the first frame, transparency on white, 16 bits scaled to 8."""
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(location: str) -> Iterator[Image.Image]:
    Image.init()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            opened(location) as file,
            Image.open(file, formats=[f for f in FORMATS if f in Image.OPEN]) as image,
        ):
            if image.width * image.height > limits.PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError as error:
        raise BadSample("missing image", f"there is no file {error.filename}", location) from None
    except Image.DecompressionBombError:
        detail = f"{name_of(location)} is over the limit of {limits.PIXELS:,} pixels"
        raise BadSample("image too large", detail, location) from None
    except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
        cause = "not a known image format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise BadSample("unreadable image", f"{name_of(location)}: {cause}", location) from None
