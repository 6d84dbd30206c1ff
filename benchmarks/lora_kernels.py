"""The kernels for LoRA's gated layer and for nf4, at Qwen2.5-7B's shape, beside their PyTorch versions."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
from triton.testing import do_bench

from motley.kernels import nf4
from motley.kernels.lora import gated, gated_triton

ROWS, WIDTH, INNER, RANK = 4096, 3584, 18944, 16
SETTINGS = ("BLOCK_M", "BLOCK_N", "SPAN", "STAGES", "num_warps")
OTHER_TILES = [(64, 32, 1024, 3, 4), (64, 64, 512, 1, 4), (128, 32, 512, 3, 8), (128, 64, 512, 2, 8)]


def show(name: str, work: Callable[[], object]) -> None:
    print(json.dumps({"kernel": name, "us": round(1e3 * do_bench(work, warmup=5, rep=30))}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", action="store_true", help=f"also try other values of {', '.join(SETTINGS)}")
    options = parser.parse_args()
    noise = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    gates, ups, d_products = noise(3, ROWS, INNER)
    wide = noise(3, INNER, RANK) / 100
    passes = {
        "swiglu": (gated_triton.FORWARD_CONFIG, (gates, ups, noise(ROWS, 2 * RANK), wide)),
        "swiglu_backward": (gated_triton.BACKWARD_CONFIG, (d_products, gates, ups, noise(ROWS, 3 * RANK), wide)),
    }
    show("a copy of the inner values", gates.clone)
    show("dequantize", partial(nf4.dequantize, nf4.quantize(noise(INNER, WIDTH)), torch.bfloat16))
    for name, (config, arguments) in passes.items():
        show(f"{name}, PyTorch", partial(getattr(gated, name), *arguments))
        show(name, partial(getattr(gated_triton, name), *arguments))
        for tiles in OTHER_TILES if options.tiles else ():
            with patch.dict(config, zip(SETTINGS, tiles, strict=True)):
                show(f"{name} {tiles}", partial(getattr(gated_triton, name), *arguments))


if __name__ == "__main__":
    main()
