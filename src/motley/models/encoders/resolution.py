"""How many cells an image is cut into, when its size is free."""

import math
from functools import lru_cache

from PIL import Image


@lru_cache(maxsize=2**14)
def grid(width: int, height: int, cell: int, least: int, most: int) -> tuple[int, int]:
    """Rows and columns of `cell` pixels, from `least` to `most` in all, that are closest to the image's shape and size.

    It uses no function that machines may round differently, since all ranks must agree.
    """
    aspect, area = max(width, height) / min(width, height), min(max(width * height / cell**2, least), most)
    best = (math.inf, 0, 0)
    for short in range(1, math.isqrt(most) + 1):
        for wanted in (int(short * aspect), int(short * aspect) + 1):
            long = min(max(wanted, -(-least // short)), most // short)
            if short * long >= least:
                distortion = _apart(long / short, aspect)
                best = min(best, (distortion * distortion * _apart(short * long, area), short, long))
    return (best[1], best[2]) if width >= height else (best[2], best[1])


def _apart(one: float, other: float) -> float:
    return max(one / other, other / one)


def letterboxed(image: Image.Image, size: tuple[int, int], resample: int, colour: tuple[int, ...]) -> Image.Image:
    """As large as fits, in the middle of a plain canvas."""
    scale = min(size[0] / image.width, size[1] / image.height)
    fitted = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)), resample)
    canvas = Image.new("RGB", size, colour)
    canvas.paste(fitted, ((size[0] - fitted.width) // 2, (size[1] - fitted.height) // 2))
    return canvas
