"""The kinds of media that Motley reads."""

from motley.data.media.audio import AudioModality
from motley.data.media.images import ImageModality
from motley.data.media.modality import Modality
from motley.data.media.video import VideoModality

# By kind. Media that have no placeholder stand before the question in this order.
MODALITIES: dict[str, Modality] = {
    modality.kind: modality for modality in (ImageModality(), VideoModality(), AudioModality())
}
