"""SigLIP 2's NaFlex tower, which has no fixed size. Its fixed-size checkpoints are of SigLIP's type."""

import math
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from motley.models.encoders import siglip
from motley.models.encoders.layered import mark_built_in
from motley.models.encoders.packed import SiglipLayer


def embed(embeddings: Any, pixels: Tensor) -> Tensor:
    """From [images, 3, height, width] to [images, patches, width]."""
    size = embeddings.patch_size
    # [images, rows, columns, size, size, 3]
    patches = pixels.unflatten(3, (-1, size)).unflatten(2, (-1, size)).permute(0, 2, 4, 3, 5, 1)
    table = embeddings.position_embedding.weight
    square = table.T.unflatten(1, (math.isqrt(len(table)), -1))[None].float()  # [1, width, side, side]
    positions = F.interpolate(square, patches.shape[1:3], mode="bilinear", align_corners=False, antialias=True)
    embedded = embeddings.patch_embedding(patches.flatten(3).flatten(1, 2))
    return embedded + positions.flatten(2).mT.to(pixels.dtype)


FAMILY = replace(
    siglip.FAMILY,
    default_processor="Siglip2ImageProcessorPil",
    position_table=None,
    pack_layer=SiglipLayer,
    embed=embed,
)
mark_built_in("siglip2", FAMILY)
