"""Image files, read as a viewer shows them."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image

from motley.data import limits
from motley.data.media.locations import name_of, opened
from motley.data.media.modality import IMAGE, EncoderNeeds, Header, Modality, Size
from motley.data.problems import BadSample, changed
from motley.errors import first_line
from motley.schedule.media_layout import MediaSize

# Pillow would hand some other formats, such as EPS, to an outside program.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "ICO")
ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # further pictures in a JPEG or a TIFF are no frames
# Pillow trusts the types of a file's tags, so a damaged file can raise nearly anything.
DECODING_ERRORS = (
    OSError, ValueError, SyntaxError, EOFError, struct.error, TypeError, AttributeError, LookupError, ArithmeticError,
)  # fmt: skip
UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)  # the orientations that swap width and height
TRAILER_BYTES = 2**17  # of a PNG's end, that are searched for tags
CUSTOMARY_WHITES = (1, 255, 65535)
DARKEST = 8  # an image whose brightest value is under this fraction of a customary white is not on that scale


class ImageModality(Modality):
    kind = IMAGE
    noun = "image"
    description = "an image"
    part_types = ("image_url", "input_image", "image")
    tag = "img"
    hints = frozenset(("image", "images", "img", "photo", "picture"))

    def header(self, location: str, offset: float = 0.0, duration: float | None = None) -> Header:
        return image_header(location)

    def decode(self, location: str, indexed: Header, encoder: EncoderNeeds) -> Image.Image:
        """An image may have changed since it was indexed, as long as it takes the same features."""
        image = read_image(location)
        if image.size != (indexed.width, indexed.height) and not _has_same_layout(image, indexed, encoder):
            sizes = f"{image.width} × {image.height}, but was {indexed.width} × {indexed.height}"
            raise changed(IMAGE, f"{name_of(location)} is {sizes}")
        return image

    def blank(self, size: Size, encoder: EncoderNeeds) -> Image.Image:
        return Image.new("RGB", size)


def _has_same_layout(image: Image.Image, indexed: Header, encoder: EncoderNeeds) -> bool:
    try:
        return encoder.layout(MediaSize(IMAGE, *image.size)) == encoder.layout(indexed.size(IMAGE))
    except ValueError:  # the encoder cannot take it as it now is
        return False


def image_header(location: str, is_frame: bool = False) -> Header:
    """An image's upright size. It is decoded only if its header does not tell."""
    with _opened(location) as image:
        if is_frame and image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False):
            detail = f"{name_of(location)} is an animated image; convert it to MP4, or list its frames"
            raise BadSample("not a video", detail, location)
        if image.format == "PNG" and _has_trailing_tags(location):
            image.load()
        # Newer versions of Pillow turn a TIFF's size themselves, so it is taken from the tags.
        tags = getattr(image, "tag_v2", None)
        width, height = image.size
        if tags:
            width = tags[ExifTags.Base.ImageWidth]
            height = tags[ExifTags.Base.ImageLength]
        if _orientation(image) in SIDEWAYS:
            width, height = height, width
        return Header(width, height, wide=_is_wide(image))


def read_image(location: str) -> Image.Image:
    with _opened(location) as stored:
        return as_shown(stored)


def as_shown(stored: Image.Image) -> Image.Image:
    """Upright RGB: the first frame, transparency on white, and deeper values scaled to 8 bits."""
    stored.load()  # which turns a TIFF upright already, and finds tags behind a PNG's pixels
    image = stored
    rotation = UPRIGHT.get(_orientation(stored))
    if _is_wide(stored):
        image = Image.fromarray(_wide_to_bytes(np.asarray(stored, dtype=np.float32)))
    elif stored.mode.startswith("I"):
        image = Image.fromarray((np.asarray(stored).clip(0, 65535) / np.float32(257)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    return image if rotation is None else image.transpose(rotation)


def _orientation(image: Image.Image) -> int:
    """The orientation in an image's EXIF or XMP. As in a viewer, an image with damaged tags is upright."""
    try:
        # A PNG's own `getexif` would decode it.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except DECODING_ERRORS:
        return 1


def _has_trailing_tags(location: str) -> bool:
    """Whether a PNG may have its orientation behind its pixels, where Pillow finds it only by decoding them."""
    with opened(location) as file:
        file.seek(max(file.seek(0, io.SEEK_END) - TRAILER_BYTES, 0))
        tail = file.read()
    trailer = tail[max(tail.rfind(b"IDAT"), 0) :]
    return any(mark in trailer for mark in (b"eXIf", b"XML:com.adobe.xmp", b"Raw profile type"))


def _is_wide(image: Image.Image) -> bool:
    """Whether it holds floats, or signed or 32-bit integers, for which no format says what is white."""
    return image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM"))


def _wide_to_bytes(values: np.ndarray) -> np.ndarray:
    """White is the first customary maximum that the values stay under and come near. Else they are stretched."""
    finite = values[np.isfinite(values)]
    black = float(finite.min(initial=0))
    brightest = float(finite.max(initial=0))
    fitting = (white for white in CUSTOMARY_WHITES if black == 0 and white / DARKEST <= brightest <= white)
    white = next(fitting, brightest)
    shares = np.nan_to_num((values.clip(black, white) - black) / ((white - black) or 1))
    return (shares * 255).round().astype(np.uint8)


@contextmanager
def _opened(location: str) -> Iterator[Image.Image]:
    Image.init()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            opened(location) as file,
            Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN]) as image,
        ):
            if image.width * image.height > limits.PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError as error:
        raise BadSample("missing image", f"there is no file {error.filename}", location) from None
    except Image.DecompressionBombError:
        detail = f"{name_of(location)} is over the limit of {limits.PIXELS:,} pixels"
        raise BadSample("image too large", detail, location) from None
    except DECODING_ERRORS as error:
        cause = "not a known image format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise BadSample("unreadable image", f"{name_of(location)}: {cause}", location) from None
