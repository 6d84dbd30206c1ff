"""An encoder's image processor, in two halves: workers resize to bytes, and the device normalises them."""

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


class Pixels:
    size: int  # of the square, once `to_square` has been called

    def __init__(self, source: Source, default: str, normalise: bool) -> None:
        self.source, self.own = source, any((source.folder / name).exists() for name in PROCESSOR_FILES)
        if self.own:
            try:
                # The back end is named, so that pixels don't depend on whether torchvision is installed.
                processor = AutoImageProcessor.from_pretrained(source.folder, backend="pil", trust_remote_code=False)
            except (OSError, ValueError) as error:
                raise source.error(f"has an unreadable image processor: {first_line(error)}") from None
        else:
            processor = getattr(transformers, default)(do_normalize=normalise)
        self.processor: Any = processor
        self.resample = int(PIL.Image.Resampling.BICUBIC if processor.resample is None else processor.resample)
        factor = processor.rescale_factor if processor.do_rescale else 1.0
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        mean, std = (np.array(values).reshape(-1, 1, 1) for values in (mean, std))
        self.scale, self.shift = factor / std, -mean / std
        self.neutral = tuple(round(value) for value in np.broadcast_to(mean.ravel() / factor, 3))  # normalised to 0

    def to_square(self, size: int | None, config_size: int) -> None:
        processor = self.processor
        if size := size or (None if self.own and processor.do_resize else config_size):
            square = {"height": size, "width": size}
            crops = getattr(processor, "do_center_crop", False)
            changes = {"do_resize": True, "size": {"shortest_edge": size} if crops else square}
            changes |= {"crop_size": square} if crops else {}
            self.processor = type(processor).from_dict({**processor.to_dict(), **changes})
        shapes = {self([PIL.Image.new("RGB", probe)]).shape for probe in ((40, 30), (300, 900))}
        self.size = next(iter(shapes))[-1]
        if shapes != {(1, 3, self.size, self.size)}:
            raise self.source.error("has an image processor that tiles or keeps aspect ratios in a way of its own")

    def __call__(self, images: Sequence[PIL.Image.Image]) -> np.ndarray:
        """[items, 3, size, size] in bytes."""
        return np.stack([self._square(image) for image in images])

    def _square(self, image: PIL.Image.Image) -> np.ndarray:
        return self.processor([image], do_rescale=False, do_normalize=False)["pixel_values"][0]

    def tiles(self, image: PIL.Image.Image, rows: int, columns: int) -> np.ndarray:
        """[rows × columns, 3, size, size] in bytes."""
        size = self.size
        canvas = np.asarray(letterboxed(image, (columns * size, rows * size), self.resample, self.neutral))
        return canvas.reshape(rows, size, columns, size, 3).transpose(0, 2, 4, 1, 3).reshape(-1, 3, size, size)
