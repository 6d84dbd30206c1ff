"""An encoder's image processor, in two halves: workers resize to bytes, and the device normalises them."""

from collections.abc import Sequence

import numpy as np
import PIL.Image
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from motley.errors import first_line
from motley.models.source import Source

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Pixels:
    def __init__(self, source: Source, default: str, size: int | None, config_size: int, normalise: bool) -> None:
        if any((source.folder / name).exists() for name in PROCESSOR_FILES):
            try:
                # The back end is named, so that pixels don't depend on whether torchvision is installed.
                processor = AutoImageProcessor.from_pretrained(source.folder, backend="pil", trust_remote_code=False)
            except (OSError, ValueError) as error:
                raise source.error(f"has an unreadable image processor: {first_line(error)}") from None
        else:
            processor, size = getattr(transformers, default)(do_normalize=normalise), size or config_size
        size = size or (None if processor.do_resize else config_size)
        if size is not None:
            square = {"height": size, "width": size}
            crops = getattr(processor, "do_center_crop", False)
            changes = {"do_resize": True, "size": {"shortest_edge": size} if crops else square}
            changes |= {"crop_size": square} if crops else {}
            processor = type(processor).from_dict({**processor.to_dict(), **changes})
        self.processor = processor

        shapes = {self([PIL.Image.new("RGB", probe)]).shape for probe in ((40, 30), (300, 900))}
        self.size = next(iter(shapes))[-1]
        if shapes != {(1, 3, self.size, self.size)}:
            raise source.error("has an image processor that tiles or keeps aspect ratios; only one square is supported")

        factor = processor.rescale_factor if processor.do_rescale else 1.0
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        mean, std = (np.array(values).reshape(-1, 1, 1) for values in (mean, std))
        self.scale, self.shift = factor / std, -mean / std

    def __call__(self, images: Sequence[PIL.Image.Image]) -> np.ndarray:
        """[items, 3, size, size] in bytes."""
        return np.stack(self.processor(list(images), do_rescale=False, do_normalize=False)["pixel_values"])
