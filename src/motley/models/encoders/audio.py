"""What audio encoders share: a clip is cut into windows, which are heard apart and whose features follow each other."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from motley.errors import first_line
from motley.models.encoders.layered import EncoderFamily, LayeredBlueprint
from motley.models.encoders.pixels import PROCESSOR_FILES
from motley.models.source import Source
from motley.recipe import Encoder


class AudioBlueprint(LayeredBlueprint):
    modality = "audio"
    window: int  # samples
    final_norm: str | None = None  # it counts as part of the last layer, as in transformers' `hidden_states`

    def __init__(
        self, family: EncoderFamily, source: Source, config: PreTrainedConfig, settings: Encoder, default: Any
    ) -> None:
        """`default` is the feature extractor for a folder that has none."""
        super().__init__(family, source, config, settings)
        self.extractor = default
        if any((source.folder / name).exists() for name in PROCESSOR_FILES):
            try:
                self.extractor = type(default).from_pretrained(source.folder)
            except (OSError, ValueError, TypeError) as error:
                raise source.error(f"has an unreadable feature extractor: {first_line(error)}") from None
        self.rate = self.extractor.sampling_rate

    @property
    def normed(self) -> bool:
        return self.final_norm is not None and self.taps == (self.config.num_hidden_layers,)

    def unused(self, name: str) -> bool:
        if self.final_norm and name.startswith(f"{self.final_norm}."):
            return not self.normed
        return super().unused(name)

    @abstractmethod
    def frames(self, samples: int) -> int:
        """The features of a window that holds so many samples."""

    def patches(self, frames: int, rate: int) -> tuple[int, int]:
        full, rest = divmod(-(-frames * self.rate // rate), self.window)
        return 1, full * self.frames(self.window) + (self.frames(rest) if rest else 0)

    def sequences(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        windows = -(-features // self.frames(self.window))
        return windows, features / windows

    def windows(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [clip[start : start + self.window] for clip in clips for start in range(0, len(clip), self.window)]

    def save_processor(self, folder: Path) -> None:
        self.extractor.save_pretrained(folder)
