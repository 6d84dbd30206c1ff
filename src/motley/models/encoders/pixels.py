"""An encoder's image processor, in two halves: the data workers resize to bytes, and the device normalises them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from motley.errors import first_line
from motley.models.encoders.resolution import letterboxed
from motley.models.source import Source

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
TORCHVISION_FILTERS = ("NEAREST", "BILINEAR", "BICUBIC", "LANCZOS")  # Pillow has more
PROBE_SIZES = ((40, 30), (300, 900))  # of images that show whether a processor always gives the same square


def has_processor_file(source: Source) -> bool:
    return any((source.folder / name).exists() for name in PROCESSOR_FILES)


def normalisation(processor: Any) -> tuple[np.ndarray, np.ndarray]:
    """The `scale` and `shift` of an image or video processor, each [1 or 3, 1, 1]."""
    rescale = processor.rescale_factor if processor.do_rescale else 1.0
    mean = np.array(processor.image_mean if processor.do_normalize else 0.0).reshape(-1, 1, 1)
    std = np.array(processor.image_std if processor.do_normalize else 1.0).reshape(-1, 1, 1)
    return rescale / std, -mean / std


class ImagePreprocessor:
    """Resizes images as transformers' `image_processor` does. Its normalisation is `pixels × scale + shift`."""

    backend = "pil"
    size: int  # the side of the square, once `fix_size` has been called

    def __init__(self, source: Source, default_class: str, normalise: bool) -> None:
        """`default_class` and `normalise` describe the image processor for a folder that has none."""
        self.source = source
        self.is_from_file = has_processor_file(source)
        if self.is_from_file:
            processor = _read_image_processor(source, self.backend)
        else:
            processor = getattr(transformers, default_class)(do_normalize=normalise)
        self.image_processor: Any = processor
        self.resample = int(PIL.Image.Resampling.BICUBIC if processor.resample is None else processor.resample)

        self.scale, self.shift = normalisation(processor)
        rescale = processor.rescale_factor if processor.do_rescale else 1.0
        mean_colour = np.broadcast_to(np.ravel(processor.image_mean if processor.do_normalize else 0.0) / rescale, 3)
        self.padding_colour = tuple(round(value) for value in mean_colour)  # it is normalised to 0

    def use_torchvision(self) -> None:
        """Resizes as `AutoProcessor` does unasked. Its pixels differ from Pillow's by a level or two."""
        if PIL.Image.Resampling(self.resample).name not in TORCHVISION_FILTERS:
            return
        self.backend = "torchvision"
        if self.is_from_file:
            processor_class = type(_read_image_processor(self.source, self.backend))
        else:
            processor_class = getattr(transformers, type(self.image_processor).__name__.removesuffix("Pil"))
        self.image_processor = processor_class.from_dict(self.image_processor.to_dict())

    def fix_size(self, asked_size: int | None, config_size: int) -> None:
        """Makes every image a square: of the recipe's size, or else the image processor's, or else the config's."""
        has_its_own_size = self.is_from_file and self.image_processor.do_resize
        if asked_size:
            self._resize_to(asked_size)
        elif not has_its_own_size:
            self._resize_to(config_size)
        shapes = {self.squares([PIL.Image.new("RGB", size)]).shape for size in PROBE_SIZES}
        self.size = next(iter(shapes))[-1]
        if shapes != {(1, 3, self.size, self.size)}:
            raise self.source.error("has an image processor that tiles or keeps aspect ratios in a way of its own")

    def _resize_to(self, size: int) -> None:
        processor = self.image_processor
        square = {"height": size, "width": size}
        if getattr(processor, "do_center_crop", False):
            changes = {"do_resize": True, "size": {"shortest_edge": size}, "crop_size": square}
        else:
            changes = {"do_resize": True, "size": square}
        self.image_processor = type(processor).from_dict({**processor.to_dict(), **changes})

    def squares(self, images: Sequence[PIL.Image.Image]) -> np.ndarray:
        """Each image as one square: [images, 3, size, size] in bytes."""
        return np.stack([self._square(image) for image in images])

    def _square(self, image: PIL.Image.Image) -> np.ndarray:
        return self.image_processor([image], do_rescale=False, do_normalize=False)["pixel_values"][0]

    def tiles(self, image: PIL.Image.Image, rows: int, columns: int) -> np.ndarray:
        """An image as a grid of squares: [rows × columns, 3, size, size] in bytes."""
        size = self.size
        canvas = letterboxed(image, (columns * size, rows * size), self.resample, self.padding_colour)
        grid = np.asarray(canvas).reshape(rows, size, columns, size, 3)
        return grid.transpose(0, 2, 4, 1, 3).reshape(-1, 3, size, size)


def _read_image_processor(source: Source, backend: str) -> Any:
    try:
        return AutoImageProcessor.from_pretrained(source.folder, backend=backend, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise source.error(f"has an unreadable image processor: {first_line(error)}") from None
