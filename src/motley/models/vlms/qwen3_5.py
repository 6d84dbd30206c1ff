"""Qwen3.5, dense and with experts. It has Qwen3-VL's tower and processor, but one set of features."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from motley.models.families import qwen3_5
from motley.models.source import Source
from motley.models.vlms.qwen3_vl import Qwen3Encoder, Qwen3Vl, interleaved_axes
from motley.recipe import Encoder


class Qwen35Encoder(Qwen3Encoder):
    def deepstack_layers(self) -> Sequence[int]:
        return ()


class Qwen35(Qwen3Vl):
    text = replace(qwen3_5.FAMILY, rotary_axes=partial(interleaved_axes, usual=(11, 11, 10)))

    def encoder(self, source: Source, settings: Encoder, whole: Source | None) -> Qwen35Encoder:
        return Qwen35Encoder(source, settings, whole)
