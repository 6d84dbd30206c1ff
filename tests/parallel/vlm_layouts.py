"""Layouts of published VLMs: their kind, a number of ranks, the tower's layout, the LLM's, and further overrides."""

from tests import tiny

SMALL = "train.micro_tokens=90"
FROZEN = "encoders.image.train=frozen"
BALANCED = "llm.balance_loss=0.05"

CASES = {
    "qwen3_vl: tp, cp and pp, shared": ("qwen3_vl", 8, "tp: 2", "tp: 2, cp: 2, pp: 2", SMALL),
    "qwen3_vl: a layer a stage, disjoint": ("qwen3_vl", 4, "ranks: 0-1", "ranks: 2-3, pp: 2, interleave: 2", SMALL),
    "qwen3_vl_moe: ep, cp, pp, disjoint": ("qwen3_vl_moe", 5, "ranks: [0]", "ranks: 1-4, cp: 2, ep: 2, pp: 2"),
    "qwen3_vl_moe: tp and ep, shared, lora": (
        "qwen3_vl_moe", 2, "tp: 2", "tp: 2, ep: 2", "encoders.image.train=lora", "llm.recompute=blocks"
    ),
    "qwen3_5: tp, cp and pp, shared": ("qwen3_5", 8, "tp: 2", "tp: 2, cp: 2, pp: 2", SMALL),
    "qwen3_5_moe: ep, disjoint": ("qwen3_5_moe", 3, "ranks: [0]", "ranks: 1-2, ep: 2", BALANCED),
    "qwen2_5_vl: tp and cp, shared": ("qwen2_5_vl", 4, "tp: 2", "tp: 2, cp: 2", "encoders.image.recompute=blocks"),
    "qwen2_5_vl: pp, disjoint, prefetch": (
        "qwen2_5_vl", 3, "ranks: [0]", "ranks: 1-2, pp: 2", FROZEN, "encoders.image.prefetch=2", SMALL
    ),
    "smolvlm: tp and cp, shared": ("smolvlm", 4, "tp: 2", "tp: 2, cp: 2"),
    "idefics3: pp, disjoint": ("idefics3", 4, "ranks: 0-1", "ranks: 2-3, pp: 2", SMALL),
    "nemotron_h_omni: tp, cp and ep, shared": ("nemotron_h_omni", 4, "tp: 2", "tp: 2, cp: 2, ep: 2", BALANCED),
    "nemotron_h_omni: pp, disjoint": ("nemotron_h_omni", 3, "ranks: [0]", "ranks: 1-2, pp: 2", SMALL),
    "aya_vision: fsdp": ("aya_vision", 2, "", ""),
}  # fmt: skip


def job_of(name, shelf, folder, **train):
    """The recipe, its overrides, and the number of ranks."""
    kind, ranks, tower, llm, *more = CASES[name]
    overrides = ["encoders.image.train=full", f"encoders.image.layout={{{tower}}}", f"llm.layout={{{llm}}}", *more]
    return tiny.recipe(shelf.vlm(kind), None, shelf.data_for(kind), folder, **train), overrides, ranks
