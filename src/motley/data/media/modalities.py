"""The kinds of media that Motley reads."""

from motley.data.media.audio import AudioModality
from motley.data.media.images import ImageModality
from motley.data.media.modality import Modality

# By kind. Media that have no placeholder stand before the question in this order.
MODALITIES: dict[str, Modality] = {modality.kind: modality for modality in (ImageModality(), AudioModality())}
# Kinds that data sets have, and for which a row is refused until they get a modality.
UNSUPPORTED_KINDS = tuple(kind for kind in ("video",) if kind not in MODALITIES)
