"""A recipe with the same widths and layout on its models' first few layers."""

import math
from dataclasses import replace

from transformers import PreTrainedConfig

from motley.engine.logging.reporter import Reporter
from motley.models.assembly import Assembly, assemble
from motley.models.encoders.layered import LayeredBlueprint
from motley.models.families.family import DecoderBlueprint
from motley.models.llm.protocol import LanguageBlueprint
from motley.models.vlms.published import PublishedEncoder
from motley.recipe import Recipe

LAYERS = 2
EXPERTS = 8
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")  # as configs call it


def shrunk(recipe: Recipe, reporter: Reporter) -> Recipe:
    """The recipe with as few layers and experts as still show every kind of block under its layout."""
    assembly = assemble(recipe)
    layout = recipe.llm.layout
    stages = layout.pp * layout.interleave
    depth = min(assembly.llm.depth, max(LAYERS, stages, all_kinds_within(assembly.llm)))
    config = recipe.llm.config | first_layers(assembly, depth)
    llm = replace(recipe.llm, config=config, layout=replace(layout, stages=None))
    note = f"Shrunk to the LLM's first {depth} of {assembly.llm.depth} layers"

    experts = _fewest_experts(assembly.llm.config, layout.ep)
    fewer_experts = {key: experts for key in EXPERT_COUNTS if (vars(assembly.llm.config).get(key) or 0) > experts}
    if fewer_experts:  # a pretrained router has a row for each of its experts, so its weights no longer fit
        llm = replace(llm, config=config | fewer_experts, init="random")
        note += f", with {experts} experts and random weights"

    encoders = dict(assembly.recipe.encoders)
    for name, tower in assembly.towers.items():
        encoder = tower.encoder
        if not isinstance(encoder, LayeredBlueprint | PublishedEncoder):
            continue
        depth_field = "depth" if "depth" in vars(encoder.config) else "num_hidden_layers"  # Qwen's towers say `depth`
        if getattr(encoder.config, depth_field) > LAYERS:
            shallow = encoders[name].config | {depth_field: LAYERS}
            feature_layer = None if encoder.processor else -1  # a published tower's features are its last layer's
            encoders[name] = replace(encoders[name], config=shallow, feature_layer=feature_layer)
    if encoders:
        note += f", and at most {LAYERS} of each encoder"
    reporter.note(note)
    return replace(recipe, llm=llm, encoders=encoders)


def first_layers(assembly: Assembly, depth: int) -> dict[str, object]:
    """The entries of `llm.config` that cut the LLM to this depth."""
    if "hybrid_override_pattern" in assembly.recipe.llm.config:
        return {"hybrid_override_pattern": assembly.llm.config.hybrid_override_pattern[:depth]}
    return {"num_hidden_layers": depth}


def _fewest_experts(config: PreTrainedConfig, ep: int) -> int:
    """A count of experts that `ep` divides, and with which each routing group has two, and all of a token's choices."""
    groups = getattr(config, "n_group", None) or 1
    top_k = getattr(config, "num_experts_per_tok", None) or 0
    multiple = math.lcm(ep, 2 * groups)
    return math.ceil(max(EXPERTS, top_k * groups) / multiple) * multiple


def all_kinds_within(llm: LanguageBlueprint) -> int:
    """How many of the first layers it takes to meet every kind of block."""
    if not isinstance(llm, DecoderBlueprint):
        return 0
    first_met: dict[type, int] = {}
    for number, layer in enumerate(llm.architecture.layers, start=1):
        for block in layer:
            first_met.setdefault(type(block), number)
    return max(first_met.values(), default=0)
