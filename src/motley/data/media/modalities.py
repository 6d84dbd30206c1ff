"""The kinds of media that Motley reads."""

from motley.data.media.audio import AudioModality
from motley.data.media.images import ImageModality
from motley.data.media.modality import Modality

# By kind. Media that have no placeholder stand before the question in this order.
MODALITIES: dict[str, Modality] = {modality.kind: modality for modality in (ImageModality(), AudioModality())}


def unsupported_kinds() -> list[str]:
    """The kinds that data sets have, but that have no modality. A row with one is refused."""
    return [kind for kind in ("video",) if kind not in MODALITIES]
