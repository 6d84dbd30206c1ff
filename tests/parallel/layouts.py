"""Layouts to check, each as a number of ranks and overrides."""

import random

import motley
from motley.engine.logging.reporter import Silent
from motley.recipe.ranks import format_ranks
from tests import tiny

FROZEN = "encoders.image.train=frozen"


def case(ranks, image="", llm="", *more, model="llama", encoder="siglip"):
    overrides = [f"encoders.image.layout={{{image}}}", f"llm.layout={{{llm}}}", *more]
    return {"ranks": ranks, "overrides": overrides, "model": model, "encoder": encoder}


MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "pad_token_id": 2}),
    "deep": ("llama", {"num_hidden_layers": 7}),
    "wide heads": (
        "qwen2",
        {"head_dim": 64, "num_attention_heads": 4, "intermediate_size": 96, "num_hidden_layers": 2},
    ),
    "large matmuls": (
        "llama",
        {"hidden_size": 2304, "intermediate_size": 7424, "num_hidden_layers": 2, "initializer_range": 0.02},
    ),
    "window": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "odd-heads": ("qwen3", {"num_attention_heads": 12, "num_key_value_heads": 3}),
    "gpt2": ("gpt2", {}),
    "mamba": ("mamba2", {"tie_word_embeddings": True}),
    "qwen3 moe": ("qwen3_moe", {"num_hidden_layers": 2}),
    "qwen3.5": ("qwen3_5_text", {}),
    "qwen3.5, wide heads": ("qwen3_5_text", tiny.QWEN3_5_KERNELS),
    "qwen3.5 moe": ("qwen3_5_moe_text", {}),
    "qwen3.5 moe, wide heads": ("qwen3_5_moe_text", tiny.QWEN3_5_KERNELS),
    "hybrid": ("nemotron_h", {}),
    "hybrid, dense": ("nemotron_h", {"hybrid_override_pattern": "M-*-", "use_bias": True}),
    "hybrid, three groups": ("nemotron_h", {"mamba_num_heads": 12, "n_groups": 3, "num_attention_heads": 6}),
}
ENCODERS = {kind: (kind, {}) for kind in tiny.ENCODERS}
ENCODERS |= {"swiglu": ("dinov2", {"use_swiglu_ffn": True}), "radio with registers": ("radio", {"num_registers": 3})}
RECOMPUTE = ("llm.recompute=blocks", "encoders.image.recompute=blocks")
SELECTIVE = ("llm.recompute=selective", "encoders.image.recompute=selective")
LORA = ("llm.train=lora", "encoders.image.train=lora")

PICKED = {
    "one rank, small packs": case(1, "", "", "train.wave=2", *RECOMPUTE),
    "fsdp": case(2),
    "fsdp, uneven shards": case(3, model="tied"),
    "fsdp, weights kept": case(2, "reshard: false", "reshard: false"),
    "fsdp, weights kept and gradients sharded": case(
        3, "", "reshard: false, shard_gradients: true", "train.micro_tokens=40"
    ),
    "hsdp, gradients kept": case(4, "", "replicate: 2, shard_gradients: false", "train.micro_tokens=40"),
    "selective recomputation": case(4, "tp: 2", "tp: 2, cp: 2", *SELECTIVE),
    "plain replicas": case(2, "replicate: 2", "replicate: 2"),
    "hsdp": case(4, "replicate: 2", "replicate: 2", model="qwen2"),
    "more replicas than samples": case(8),
    "tp": case(2, "tp: 2", "tp: 2", model="tied", encoder="dinov2"),
    "tp past the kv heads": case(4, "tp: 4", "tp: 4", model="qwen3", encoder="vit"),
    "tp on odd kv heads": case(2, "tp: 2", "tp: 2", model="odd-heads", encoder="swiglu"),
    "cp with a window": case(2, "", "cp: 2", model="window"),
    "cp past the kv heads": case(4, "", "cp: 4", model="qwen2"),
    "tp and cp on odd kv heads": case(6, "tp: 2", "tp: 2, cp: 3", model="odd-heads", encoder="clip"),
    "pp": case(2, "", "pp: 2"),
    "pp, tied, uneven": case(3, "", "pp: 3, stages: [1, 1, 2]", model="tied"),
    "pp of four, waves of one": case(4, "", "pp: 4", "train.wave=1", "train.micro_tokens=40", model="qwen2"),
    "interleaved stages": case(2, "", "pp: 2, interleave: 2", "train.micro_tokens=40", model="tied"),
    "interleaved stages in a ring of three": case(
        7, "ranks: [0]", "ranks: 1-6, pp: 3, interleave: 2", "train.micro_tokens=40", "train.wave=2", model="deep"
    ),
    "pp and fsdp": case(4, "", "pp: 2", model="tied"),
    "pp and fsdp, resharded": case(4, "", "pp: 2, reshard: true", "train.micro_tokens=40", model="tied"),
    "pp and hsdp": case(8, "replicate: 4", "pp: 2, replicate: 2", "train.micro_tokens=40", model="qwen2"),
    "tp, cp and pp": case(8, "tp: 2", "tp: 2, cp: 2, pp: 2", *RECOMPUTE, model="tied"),
    "tp, cp and hsdp": case(8, "tp: 4", "tp: 2, cp: 2, replicate: 2", model="qwen3"),
    "disjoint": case(2, "ranks: [0]", "ranks: [1]"),
    "disjoint, 3 to 2": case(5, "ranks: 0-2", "ranks: 3-4"),
    "disjoint, 1 to 7": case(8, "ranks: [7]", "ranks: 0-6"),
    "disjoint, 7 to 1": case(8, "ranks: 1-7", "ranks: [0]"),
    "encoder tp2 dp2 on 0-3, llm on 4-7": case(8, "ranks: 0-3, tp: 2, dp: 2", "ranks: 4-7, tp: 2, pp: 2"),
    "the same with a frozen llm": case(8, "ranks: 0-3, tp: 2, dp: 2", "ranks: 4-7, tp: 2", "llm.train=frozen"),
    "frozen llm in a pipeline": case(4, "", "pp: 2", "llm.train=frozen", FROZEN, model="tied"),
    "partly shared": case(4, "ranks: 0-2", "ranks: 2-3, cp: 2"),
    "encoder on the last stage": case(4, "ranks: 2-3", "pp: 2, tp: 2"),
    "interleaved ranks": case(5, "ranks: [0, 2, 4]", "ranks: [1, 3], pp: 2"),
    "lora": case(4, "tp: 2", "tp: 2", *LORA, model="tied"),
    "lora, cp, pp, recomputed": case(4, "", "cp: 2, pp: 2", *LORA, *RECOMPUTE, encoder="dinov2"),
    "frozen encoder and projector": case(
        3, "ranks: [0]", "ranks: 1-2", FROZEN, "encoders.image.projector.train=frozen"
    ),
    "frozen projector, trained encoder": case(2, "", "", "encoders.image.projector.train=frozen"),
    "merged patches": case(4, "tp: 2", "cp: 2, tp: 2", "encoders.image.projector.merge=2"),
    "fewer rows than tp ranks": case(4, "tp: 4", "", "encoders.image.projector.merge=4"),
    "prefetch, shared": case(2, "", "pp: 2", FROZEN, "encoders.image.prefetch=2", "train.wave=1"),
    "prefetch, sharded encoder": case(
        5, "ranks: 0-3, tp: 2, replicate: 1", "ranks: [4]", FROZEN, "encoders.image.prefetch=3"
    ),
    "random weights": case(4, "tp: 2", "tp: 2", "llm.init=random", "encoders.image.init=random"),
    "through transformers": case(3, "ranks: [0]", "", "llm.recompute=blocks", model="gpt2"),
    "through transformers, selective": case(2, "", "", "llm.recompute=selective", model="gpt2"),
    "through transformers, lora": case(2, "", "", "llm.train=lora", model="gpt2"),
}


def drawn(seed):
    rng = random.Random(seed)
    while True:
        tp, cp, pp, dp = (rng.choice(sizes) for sizes in ([1, 2, 4], [1, 2], [1, 2, 3], [1, 2, 3]))
        image_tp, image_dp = rng.choice([1, 2]), rng.choice([1, 2, 3])
        sizes, world = (tp * cp * pp * dp, image_tp * image_dp), rng.randint(2, 8)
        if max(sizes) <= world:
            llm, image = (rng.sample(range(world), size) for size in sizes)
            if len({*llm, *image}) == world:
                break
    image_training = rng.choice(["frozen", "lora", "full"])
    return case(
        world,
        f"ranks: [{format_ranks(image)}], tp: {image_tp}, replicate: {rng.choice([1, image_dp])}",
        f"ranks: [{format_ranks(llm)}], tp: {tp}, cp: {cp}, pp: {pp}, replicate: {rng.choice([1, dp])}, "
        f"reshard: {rng.choice([True, False])}",
        f"llm.train={rng.choice(['frozen', 'lora', 'full', 'full'])}",
        f"llm.recompute={rng.choice(['none', 'blocks'])}",
        f"encoders.image.train={image_training}",
        f"encoders.image.prefetch={rng.randint(0, 2) * (image_training == 'frozen')}",
        f"encoders.image.projector.merge={rng.choice([1, 2])}",
        f"train.micro_tokens={rng.choice([30, 100, 400])}",
        f"train.wave={rng.randint(1, 3)}",
        model=rng.choice(["llama", "tied", "window", "qwen2", "qwen3"]),
        encoder=rng.choice(["siglip", "clip", "dinov2", "vit", "swiglu"]),
    )


def recipe_of(chosen, shelf, folder, **train):
    (llm, llm_changes), (encoder, changes) = MODELS[chosen["model"]], ENCODERS[chosen["encoder"]]
    return tiny.recipe(shelf.llm(llm, **llm_changes), shelf.encoder(encoder, **changes), shelf.data, folder, **train)


def assert_equals_one_process(recipe, overrides, ranks):
    overrides = [*overrides, "train.weight_decay=0.1"]
    comparison = motley.verify(recipe, overrides, nproc=ranks, tolerance=1e-5, reporter=Silent())
    assert len(comparison.losses) == 3
    assert comparison.gradients
    assert comparison.largest <= 1e-5, comparison
    return comparison
