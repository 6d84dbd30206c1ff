"""A sample's inputs for a model that runs its own tower: its media are decoded, and go through its processor."""

from collections.abc import Sequence

import numpy as np

from motley.data.problems import BadSample
from motley.data.sample import Item
from motley.engine.input.items import read_lazily
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.llm.inputs import ModelInputs
from motley.models.vlms.fallback.blueprints import InlineEncoderBlueprint


def model_inputs(ids: Sequence[int] | np.ndarray, items: Sequence[Item], encoder: EncoderBlueprint) -> ModelInputs:
    """Raises `BadSample` if a medium is damaged, or if the processor does not give it the tokens that it has."""
    assert isinstance(encoder, InlineEncoderBlueprint)
    decoded = read_lazily(items, encoder)
    media = [encoder.medium(item.header.size(item.kind), decoded[number]) for number, item in enumerate(items)]
    spans = [(item.position, item.position + item.rows) for item in items]
    try:
        return encoder.processing.model_inputs(np.asarray(ids), spans, media)
    except ValueError as error:
        raise BadSample("unsuitable media", f"the model's processor fails on them: {error}") from None
