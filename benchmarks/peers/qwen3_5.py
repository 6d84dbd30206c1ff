"""Training throughput of transformers' Qwen3.5-2B on the VLM workload, tuned by hand as `vlm.py` is.

transformers' own delta net lets packed samples leak through its convolution. This one gives their bounds to fla-core's
convolution and delta rule, and is compiled on both sides of those.
"""

import argparse

import torch
import torch.nn.functional as F
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from qwen3_5_workload import config_2b
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, Qwen3_5ForConditionalGeneration
from vlm import MICRO_TOKENS, causal_attention, head_loss, image_features, packed_steps

import measure
from measure import Batch


@torch.compile(dynamic=True, fullgraph=True)
def before_the_rule(layer: nn.Module, hidden: Tensor) -> tuple[Tensor, ...]:
    """q, k and v have a matmul each, since fla would copy them out of a joint result."""
    net = layer.linear_attn
    normed = layer.input_layernorm(hidden)
    weights = net.in_proj_qkv.weight.split([net.key_dim, net.key_dim, net.value_dim])
    q, k, v = (F.linear(normed, weight) for weight in weights)
    log_decay = -net.A_log.float().exp() * F.softplus(net.in_proj_a(normed).float() + net.dt_bias)
    return q, k, v, log_decay, net.in_proj_b(normed).sigmoid(), net.in_proj_z(normed)


@torch.compile(dynamic=True, fullgraph=True)
def after_the_rule(layer: nn.Module, hidden: Tensor, y: Tensor, z: Tensor) -> Tensor:
    net = layer.linear_attn
    hidden = hidden + net.out_proj(net.norm(y, z.view_as(y)).flatten(2))
    return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


def delta_layer(layer: nn.Module, hidden: Tensor, bounds: dict[str, Tensor]) -> Tensor:
    net = layer.linear_attn
    *raw, log_decay, beta, z = before_the_rule(layer, hidden)
    taps = net.conv1d.weight.squeeze(1).split([net.key_dim, net.key_dim, net.value_dim])
    convolved = (causal_conv1d(x, weight, activation="silu", **bounds)[0] for x, weight in zip(raw, taps, strict=True))
    q, k, v = (x.unflatten(2, (-1, net.head_k_dim)) for x in convolved)
    y, _ = chunk_gated_delta_rule(q, k, v, log_decay, beta, use_qk_l2norm_in_kernel=True, **bounds)
    return after_the_rule(layer, hidden, y, z)


def build(config: PreTrainedConfig) -> Qwen3_5ForConditionalGeneration:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Qwen3_5ForConditionalGeneration(config).train()
    measure.embed_in_bf16(model)
    decoder = model.model.language_model
    AttentionInterface.register("varlen", causal_attention)
    decoder.set_attn_implementation("varlen")
    attention_layers = [layer for layer in decoder.layers if hasattr(layer, "self_attn")]
    for module in (model.model.visual.merger, *attention_layers, decoder.norm):
        module.forward = torch.compile(module.forward, dynamic=True, fullgraph=True)
    return model


def packed_loss(model: nn.Module, batch: Batch) -> Tensor:
    decoder = model.model.language_model
    (features,) = image_features(model.model.visual, batch)
    hidden = decoder.embed_tokens(batch["input_ids"]).index_copy(1, batch["image_rows"], features[None])
    angles = decoder.rotary_emb(hidden, batch["position_ids"])
    bounds = {"cu_seqlens": batch["starts"], "cu_seqlens_cpu": torch.tensor([0, *batch["lengths"]]).cumsum(0)}
    for layer in decoder.layers:
        if hasattr(layer, "self_attn"):
            hidden = layer(hidden, angles, starts=batch["starts"], longest=batch["longest"])
        else:
            hidden = delta_layer(layer, hidden, bounds)
    return head_loss(model, hidden, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--micro-tokens", type=int, default=MICRO_TOKENS, help="the mean of a pack's tokens, at most")
    args = parser.parse_args()
    model = build(config_2b())
    steps, tokens = packed_steps(model, args.micro_tokens)
    result = measure.train(model, packed_loss, steps, tokens, flops=None)
    measure.report(peer="qwen3.5", micro_tokens=args.micro_tokens, **result)


if __name__ == "__main__":
    main()
