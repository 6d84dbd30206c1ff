"""The gated delta rule, forward and backward: Motley's and then fla-core's, on one sample and on a pack.

Both normalise queries and keys, and give the gradients of all five inputs. Peak memory is what a pass adds to its
inputs, results included.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from files import qwen3_5, workloads
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from motley.kernels.delta import gated_delta_rule
from motley.kernels.documents import Documents

import measure

NAMES = ("y", "dq", "dk", "dv", "d_log_decay", "d_beta")
Rule = Callable[..., Tensor]


def draw(tokens: int, key_heads: int, heads: int) -> tuple[list[Tensor], Tensor]:
    """Inputs whose heads range from slow decays to fast ones, and a gradient for the result."""
    torch.manual_seed(0)
    normal = partial(torch.randn, device="cuda")
    q, k = normal(2, tokens, key_heads, qwen3_5.DELTA_HEAD_DIM).bfloat16()
    v, dy = normal(2, tokens, heads, qwen3_5.DELTA_HEAD_DIM).bfloat16()
    log_decay = -torch.logspace(-3, 1, heads, device="cuda") * F.softplus(normal(tokens, heads))
    beta = normal(tokens, heads).sigmoid()
    return [x.requires_grad_() for x in (q, k, v, log_decay, beta)], dy


def fla_rule(lengths: list[int]) -> Rule:
    starts = torch.tensor([0, *accumulate(lengths)])
    bounds = {"cu_seqlens": starts.cuda(), "cu_seqlens_cpu": starts} if len(lengths) > 1 else {}

    def rule(*inputs: Tensor) -> Tensor:
        y, _ = chunk_gated_delta_rule(*(x.unsqueeze(0) for x in inputs), use_qk_l2norm_in_kernel=True, **bounds)
        return y.squeeze(0)

    return rule


def both_ways(rule: Rule, inputs: list[Tensor], dy: Tensor) -> list[Tensor]:
    y = rule(*inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, dy)]


def run(rule: Rule, inputs: list[Tensor], dy: Tensor) -> tuple[list[Tensor], dict[str, object]]:
    """A rule's results and costs."""
    step = partial(both_ways, rule, inputs, dy)
    costs: dict[str, object] = {"first_call_s": round(measure.seconds(step), 1)}
    costs["fwd_ms"] = measure.milliseconds(lambda: rule(*inputs))
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    costs["fwd_bwd_ms"] = measure.milliseconds(step)
    costs["peak_gib"] = round((torch.cuda.max_memory_allocated() - held) / 2**30, 2)
    return step(), costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=qwen3_5.DELTA_TOKENS)
    parser.add_argument("--key-heads", type=int, default=qwen3_5.DELTA_KEY_HEADS)
    parser.add_argument("--heads", type=int, default=qwen3_5.DELTA_HEADS)
    args = parser.parse_args()
    inputs, dy = draw(args.tokens, args.key_heads, args.heads)
    for packed in (False, True):
        lengths = workloads.ssd_documents(args.tokens, packed)
        case = vars(args) | {"documents": len(lengths)}
        ours, costs = run(partial(gated_delta_rule, documents=Documents.of(lengths, dy.device)), inputs, dy)
        measure.report(rule="motley", **case, **costs)
        theirs, costs = run(fla_rule(lengths), inputs, dy)
        differences = dict(zip(NAMES, map(measure.relative_error, ours, theirs), strict=True))
        measure.report(rule="fla", **case, **costs, relative_difference=differences)


if __name__ == "__main__":
    main()
