"""What audio encoders share: a clip is cut into windows, which are encoded apart, and their features are joined."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from motley.errors import first_line
from motley.models.encoders.layered import EncoderFamily, LayeredBlueprint
from motley.models.encoders.pixels import has_processor_file
from motley.models.source import Source
from motley.recipe import Encoder


class AudioBlueprint(LayeredBlueprint):
    modality = "audio"
    window: int  # in samples
    final_norm: str | None = None  # its name; it counts as part of the last layer, as in transformers' `hidden_states`

    def __init__(
        self, family: EncoderFamily, source: Source, config: PreTrainedConfig, settings: Encoder, default_extractor: Any
    ) -> None:
        """`default_extractor` is the feature extractor for a folder that has none."""
        super().__init__(family, source, config, settings)
        self.extractor = default_extractor
        if has_processor_file(source):
            try:
                self.extractor = type(default_extractor).from_pretrained(source.folder)
            except (OSError, ValueError, TypeError) as error:
                raise source.error(f"has an unreadable feature extractor: {first_line(error)}") from None
        self.rate = self.extractor.sampling_rate

    @property
    def uses_final_norm(self) -> bool:
        return self.final_norm is not None and self.feature_layers == (self.config.num_hidden_layers,)

    def unused(self, name: str) -> bool:
        if self.final_norm and name.startswith(f"{self.final_norm}."):
            return not self.uses_final_norm
        return super().unused(name)

    @abstractmethod
    def frames(self, samples: int) -> int:
        """The number of features for a window that holds so many samples."""

    def patches(self, clip_samples: int, clip_rate: int) -> tuple[int, int]:
        resampled = -(-clip_samples * self.rate // clip_rate)
        full_windows, rest = divmod(resampled, self.window)
        features = full_windows * self.frames(self.window)
        if rest:
            features += self.frames(rest)
        return 1, features

    def sequences(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        windows = -(-features // self.frames(self.window))
        return windows, features / windows

    def windows(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [clip[start : start + self.window] for clip in clips for start in range(0, len(clip), self.window)]

    def save_processor(self, folder: Path) -> None:
        self.extractor.save_pretrained(folder)
