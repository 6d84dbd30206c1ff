"""One compiled layer of some published towers, trained and frozen, with Motley's kernels for it or without them."""

import argparse
import json
import random
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch import nn
from triton.testing import do_bench

from motley.engine.model.compiling import tune_blocks
from motley.kernels.documents import Documents
from motley.models.blueprint import Network
from motley.models.encoders.packed_vit import VitLayer, VitShape
from motley.models.rotary import angles_of

GELU = "gelu_pytorch_tanh"
PHOTOS = [4 * tokens for tokens in random.Random(0).choices(range(64, 1025), k=16)]  # in patches
QWEN_2_5 = VitShape(1280, 16, 3420, "silu", 1e-6, rms_norm=True, gated=True)
TOWERS = {  # the layer, the lengths of its documents, and whether it has a rotary embedding
    "Qwen3-VL-8B": (VitShape(1152, 16, 4304, GELU, 1e-6), PHOTOS, True),
    "Qwen2.5-VL, whole images": (QWEN_2_5, PHOTOS, True),
    "Qwen2.5-VL, windows": (QWEN_2_5, [64] * 512, True),
    "SmolVLM-256M": (VitShape(768, 12, 3072, GELU, 1e-6), [1024] * 34, False),
}


class OneLayer(Network):
    def __init__(self, shape: VitShape) -> None:
        super().__init__()
        self.layer = VitLayer(shape).to_empty(device="cuda").bfloat16()
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02 if weight.dim() > 1 else 1.0)

    def blocks(self) -> list[nn.Module]:
        return [self.layer]


def milliseconds(shape: VitShape, lengths: list[int], rotary: bool) -> dict[str, float]:
    network = OneLayer(shape)
    tune_blocks(network, recompute="none", compile_blocks=True)
    hidden, outer = torch.randn(2, sum(lengths), shape.width, device="cuda", dtype=torch.bfloat16)
    hidden = hidden.clone().requires_grad_()
    documents = Documents.of(lengths, hidden.device)
    angles = angles_of(torch.randn(len(hidden), shape.head_dim // 2, device="cuda")) if rotary else None

    def trained() -> None:
        torch.autograd.grad(network.layer(hidden, documents, angles), [hidden, *network.parameters()], outer)

    @torch.no_grad()
    def frozen() -> None:
        network.layer(hidden, documents, angles)

    return {
        f"{work.__name__}_ms": round(do_bench(work, 100, 200, return_mode="median"), 2) for work in (trained, frozen)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--without-kernels", action="store_true", help="torch's attention, the compiler's GELU and norm"
    )
    args = parser.parse_args()
    with ExitStack() as changes:
        if args.without_kernels:
            changes.enter_context(patch("motley.kernels.attention.on_hopper", _never))
            changes.enter_context(patch("motley.kernels.mlp.gelu.on_hopper", _never))
            changes.enter_context(patch("motley.kernels.norm.TRITON_MAX_WIDTH", 0))
        for name, tower in TOWERS.items():
            print(json.dumps({"tower": name, "kernels": not args.without_kernels, **milliseconds(*tower)}), flush=True)


def _never() -> bool:
    return False


if __name__ == "__main__":
    main()
