"""Fitting an image of any size to a grid of square cells, which are patches or tiles."""

import math
from functools import lru_cache

from PIL import Image


@lru_cache(maxsize=2**14)
def closest_grid(width: int, height: int, cell_size: int, min_cells: int, max_cells: int) -> tuple[int, int]:
    """The rows and columns of the grid that is closest to the image's aspect ratio and area.

    It uses no function that machines may round differently, since all ranks must agree.
    """
    aspect = max(width, height) / min(width, height)
    area = min(max(width * height / cell_size**2, min_cells), max_cells)  # in cells
    best = (math.inf, 0, 0)
    for short in range(1, math.isqrt(max_cells) + 1):
        min_long = -(-min_cells // short)
        max_long = max_cells // short
        for wanted_long in (int(short * aspect), int(short * aspect) + 1):
            long = min(max(wanted_long, min_long), max_long)
            if short * long >= min_cells:
                distortion = _ratio(long / short, aspect)
                cost = distortion * distortion * _ratio(short * long, area)
                best = min(best, (cost, short, long))
    _, short, long = best
    return (short, long) if width >= height else (long, short)


def _ratio(a: float, b: float) -> float:
    """The larger over the smaller."""
    return max(a / b, b / a)


def letterboxed(image: Image.Image, size: tuple[int, int], resample: int, colour: tuple[int, ...]) -> Image.Image:
    """The image as large as fits, in the middle of a canvas of one colour."""
    width, height = size
    scale = min(width / image.width, height / image.height)
    fitted = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)), resample)
    canvas = Image.new("RGB", size, colour)
    canvas.paste(fitted, ((width - fitted.width) // 2, (height - fitted.height) // 2))
    return canvas
