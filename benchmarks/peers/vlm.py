"""Training throughput of transformers' Qwen3-VL on the VLM workload, tuned by hand.

Samples are packed, and both tower and LLM use varlen attention. Every layer, the mergers and the tower's stem are
compiled. The patch embedding is a linear layer, and Liger's loss runs on supervised tokens only. All that depends only
on sizes is computed before the clock starts. The model's parts are called directly, so nothing waits for the device.
"""

import argparse
from itertools import accumulate

import torch
import torch.nn.functional as F
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, Qwen3VLConfig, Qwen3VLForConditionalGeneration
from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb_vision
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids
from vlm_workload import MERGE, PATCH_VALUES, VlmSample, vlm_config, vlm_flops, vlm_step

import measure
import workloads
from dense import CHUNK_MEM_CONST, pack_evenly
from measure import Batch

MICRO_TOKENS = 16384


def causal_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    scaling: float,
    starts: Tensor,
    longest: int,
    **_: object,
) -> tuple[Tensor, None]:
    """Causal attention within each document of a pack. The kernel takes grouped queries as they are."""
    q, k, v = (x.squeeze(0).transpose(0, 1).bfloat16() for x in (query, key, value))
    out = varlen_attn(q, k, v, starts, starts, longest, longest, scale=scaling, window_size=(-1, 0))
    return out.unsqueeze(0), None


@torch.compile(dynamic=True, fullgraph=True)
def tower_stem(tower: nn.Module, pixels: Tensor, corners: Tensor, corner_weights: Tensor) -> Tensor:
    convolution = tower.patch_embed.proj
    embedded = F.linear(pixels, convolution.weight.flatten(1), convolution.bias)
    positions = (tower.pos_embed(corners) * corner_weights[:, :, None]).sum(1)
    return embedded + positions.to(embedded.dtype)


@torch.compile(dynamic=True, fullgraph=True)
def tower_layer(block: nn.Module, hidden: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, longest: int) -> Tensor:
    """transformers' layer, which without the flash-attn package would attend image by image."""
    attention = block.attn
    q, k, v = attention.qkv(block.norm1(hidden)).unflatten(1, (3, attention.num_heads, -1)).unbind(1)
    q, k = apply_rotary_pos_emb_vision(q, k, cos, sin)
    hidden = hidden + attention.proj(varlen_attn(q, k, v, starts, starts, longest, longest).flatten(1))
    return hidden + block.mlp(block.norm2(hidden))


def deep_mergers(tower: nn.Module) -> dict[int, nn.Module]:
    """By the number of the layer that each follows. Qwen3.5's tower has none."""
    if not hasattr(tower, "deepstack_merger_list"):
        return {}
    return dict(zip(tower.deepstack_visual_indexes, tower.deepstack_merger_list, strict=True))


def build(config: Qwen3VLConfig) -> Qwen3VLForConditionalGeneration:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Qwen3VLForConditionalGeneration(config).train()
    measure.embed_in_bf16(model)
    tower, decoder = model.model.visual, model.model.language_model
    AttentionInterface.register("varlen", causal_attention)
    decoder.set_attn_implementation("varlen")
    for module in (tower.merger, *tower.deepstack_merger_list, *decoder.layers, decoder.norm):
        module.forward = torch.compile(module.forward, dynamic=True, fullgraph=True)
    return model


def token_ids(sample: VlmSample, config: Qwen3VLConfig) -> Tensor:
    ids = []
    for photo in sample.photos:
        ids += [config.vision_start_token_id, *[config.image_token_id] * photo.tokens, config.vision_end_token_id]
    generator = torch.Generator().manual_seed(sample.seed)
    text = torch.randint(config.vision_start_token_id, (sample.text,), generator=generator)
    return torch.cat([torch.tensor(ids, dtype=torch.long), text])


def grids_of(samples: list[VlmSample]) -> Tensor:
    """transformers' `image_grid_thw`."""
    grids = [[1, photo.rows * MERGE, photo.columns * MERGE] for sample in samples for photo in sample.photos]
    return torch.tensor(grids, dtype=torch.long).view(-1, 3)


def collate(samples: list[VlmSample], step_targets: int, model: nn.Module, pixels: Tensor) -> Batch:
    """One pack in pinned memory. Its pixels are the first rows of `pixels`, which is pinned already."""
    ids = [token_ids(sample, model.config) for sample in samples]
    is_image = [sample_ids == model.config.image_token_id for sample_ids in ids]
    positions = [
        model.model.get_rope_index(sample_ids[None], kinds[None].int(), grids_of([sample]))[0]
        for sample, sample_ids, kinds in zip(samples, ids, is_image, strict=True)
    ]
    ends = list(accumulate(sample.tokens for sample in samples))
    target_rows = torch.cat([torch.arange(end - s.supervised, end) - 1 for s, end in zip(samples, ends, strict=True)])

    grids = grids_of(samples)
    patches = grids.prod(1).tolist()
    corners, corner_weights = get_vision_interpolation_indices_and_weights(
        grids, model.model.visual.num_grid_per_side, align_corners=True, spatial_merge_size=MERGE
    )
    batch = {
        "input_ids": torch.cat(ids).unsqueeze(0),
        "position_ids": torch.cat(positions, dim=2),
        "starts": torch.tensor([0, *ends], dtype=torch.int32),
        "longest": max(sample.tokens for sample in samples),
        "lengths": [sample.tokens for sample in samples],
        "image_rows": torch.cat(is_image).nonzero().squeeze(1),
        "target_rows": target_rows,
        "targets": torch.cat(ids)[target_rows + 1],
        "step_targets": step_targets,
        "pixels": pixels[: sum(patches)],
        "corners": corners,
        "corner_weights": corner_weights,
        "places": get_vision_position_ids(grids, MERGE),
        "image_starts": torch.tensor([0, *accumulate(patches)], dtype=torch.int32),
        "largest_image": max(patches),
    }
    return {k: v.pin_memory() if isinstance(v, Tensor) else v for k, v in batch.items()}


def image_features(tower: nn.Module, batch: Batch) -> list[Tensor]:
    """The rows that replace embeddings, and then those that are added after each of the LLM's first layers."""
    hidden = tower_stem(tower, batch["pixels"], batch["corners"], batch["corner_weights"])
    cos, sin = tower.rotary_pos_emb(hidden, batch["places"])
    mergers = deep_mergers(tower)
    deep_features = []
    for number, block in enumerate(tower.blocks):
        hidden = tower_layer(block, hidden, cos, sin, batch["image_starts"], batch["largest_image"])
        if number in mergers:
            deep_features.append(mergers[number](hidden))
    return [tower.merger(hidden), *deep_features]


def packed_loss(model: nn.Module, batch: Batch) -> Tensor:
    decoder = model.model.language_model
    features, *deep_features = image_features(model.model.visual, batch)
    hidden = decoder.embed_tokens(batch["input_ids"]).index_copy(1, batch["image_rows"], features[None])
    angles = decoder.rotary_emb(hidden, batch["position_ids"])
    for layer in decoder.layers:
        hidden = layer(hidden, angles, starts=batch["starts"], longest=batch["longest"])
        if deep_features:
            hidden = hidden.index_add(1, batch["image_rows"], deep_features.pop(0)[None])
    return head_loss(model, hidden, batch)


def head_loss(model: nn.Module, hidden: Tensor, batch: Batch) -> Tensor:
    decoder = model.model.language_model
    loss = liger_fused_linear_cross_entropy(
        decoder.norm(hidden.squeeze(0).index_select(0, batch["target_rows"])).bfloat16(),
        model.lm_head.weight.bfloat16(),
        batch["targets"],
        reduction="sum",
        chunk_mem_const=CHUNK_MEM_CONST,
    )
    return loss / batch["step_targets"]


def packed_steps(model: nn.Module, micro_tokens: int) -> tuple[list[list[Batch]], list[int]]:
    """Each step's packs, and its tokens."""
    most_patches = 2 * micro_tokens * MERGE**2
    pixels = torch.randn(most_patches, PATCH_VALUES, device="cuda", dtype=torch.bfloat16).cpu().pin_memory()
    steps, tokens = [], []
    for samples in map(vlm_step, range(workloads.WARMUP_STEPS + workloads.TIMED_STEPS)):
        step_targets = sum(sample.supervised for sample in samples)
        steps.append([collate(pack, step_targets, model, pixels) for pack in pack_evenly(samples, micro_tokens)])
        tokens.append(sum(sample.tokens for sample in samples))
    return steps, tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--micro-tokens", type=int, default=MICRO_TOKENS, help="the mean of a pack's tokens, at most")
    args = parser.parse_args()
    model = build(vlm_config())
    steps, tokens = packed_steps(model, args.micro_tokens)
    result = measure.train(model, packed_loss, steps, tokens, [vlm_flops(number) for number in range(len(steps))])
    matmul_tflops = round(measure.matmul_tflops())
    measure.report(peer="vlm", micro_tokens=args.micro_tokens, **result, matmul_tflops=matmul_tflops)


if __name__ == "__main__":
    main()
