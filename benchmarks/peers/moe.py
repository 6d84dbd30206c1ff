"""Training throughput of transformers' Qwen3-MoE on the MoE workload: packed, with grouped matmuls and Liger's loss."""

import argparse
from itertools import accumulate

import torch
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy
from torch import Tensor, nn
from transformers import AttentionInterface, Qwen3MoeConfig, Qwen3MoeForCausalLM

import measure
import workloads
from dense import CHUNK_MEM_CONST, IGNORED, pack_evenly, varlen_attention
from measure import Batch
from moe_workload import MOE, MOE_MICRO_TOKENS


def build(experts: str, compiled: bool) -> Qwen3MoeForCausalLM:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**MOE, use_cache=False)).train()
    measure.embed_in_bf16(model)
    AttentionInterface.register("varlen", varlen_attention)
    model.set_attn_implementation("varlen")
    model.set_experts_implementation(experts)
    for layer in model.model.layers:
        # Autocast does not reach grouped matmuls, so they are handed bf16 weights as a linear layer would be.
        layer.mlp.experts.forward = in_bf16(layer.mlp.experts)
        if compiled:
            layer.forward = torch.compile(layer.forward, dynamic=True)
    return model


def in_bf16(experts: nn.Module):
    def forward(hidden: Tensor, *routing: Tensor) -> Tensor:
        view = Bf16View(experts)
        return type(experts).forward(view, hidden.bfloat16(), *routing)

    return forward


class Bf16View:
    def __init__(self, experts: nn.Module) -> None:
        self.experts = experts
        self.gate_up_proj, self.down_proj = experts.gate_up_proj.bfloat16(), experts.down_proj.bfloat16()

    def __getattr__(self, name: str) -> object:
        return getattr(self.experts, name)


def collate(lengths: list[int], step_targets: int) -> Batch:
    ids, starts = torch.randint(MOE["vocab_size"], (sum(lengths),)), torch.tensor([0, *accumulate(lengths)])
    targets = ids.roll(-1)
    targets[starts[1:] - 1] = IGNORED
    positions = torch.cat([torch.arange(length) for length in lengths])
    tensors = {"input_ids": ids[None], "position_ids": positions[None], "starts": starts.int(), "targets": targets}
    return {name: tensor.pin_memory() for name, tensor in tensors.items()} | {
        "longest": max(lengths),
        "count": step_targets,
    }


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    inputs = {name: batch[name] for name in ("input_ids", "position_ids", "starts", "longest")}
    hidden, weight = model.model(**inputs).last_hidden_state[0].bfloat16(), model.lm_head.weight.bfloat16()
    total = liger_fused_linear_cross_entropy(
        hidden, weight, batch["targets"], reduction="sum", chunk_mem_const=CHUNK_MEM_CONST
    )
    return total / batch["count"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", default="grouped_mm", help="one of transformers' experts implementations")
    parser.add_argument("--compile", action="store_true", help="torch.compile on each layer")
    args = parser.parse_args()
    steps, tokens = [], []
    for samples in map(workloads.dense_step, range(workloads.WARMUP_STEPS + workloads.TIMED_STEPS)):
        tokens.append(sum(sample.tokens for sample in samples))
        packs = pack_evenly(samples, MOE_MICRO_TOKENS)
        steps.append([collate([sample.tokens for sample in pack], tokens[-1] - len(samples)) for pack in packs])
    result = measure.train(build(args.experts, args.compile), loss_of, steps, tokens, [0] * len(steps))
    del result["model_tflops"]
    measure.report(peer="moe", **vars(args), **result)


if __name__ == "__main__":
    main()
