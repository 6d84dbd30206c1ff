"""A recipe with the same widths and layout on its models' first few layers."""

import math
from dataclasses import replace

from transformers import PreTrainedConfig

from motley.engine.logging.reporter import Reporter
from motley.models.assembly import Assembly, assemble
from motley.models.encoders.layered import LayeredBlueprint
from motley.models.families.family import DecoderBlueprint
from motley.models.llm.protocol import LanguageBlueprint
from motley.recipe import Recipe

LAYERS = 2
EXPERTS = 8
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")  # as configs call it


def shrunk(recipe: Recipe, reporter: Reporter) -> Recipe:
    assembly, layout = assemble(recipe), recipe.llm.layout
    config = assembly.llm.config
    depth = min(assembly.llm.depth, max(LAYERS, layout.pp * layout.interleave, all_kinds_within(assembly.llm)))
    changes = first_layers(assembly, depth)
    least = _fewest_experts(config, layout.ep)
    experts = {name: least for name in EXPERT_COUNTS if (vars(config).get(name) or 0) > least}
    llm = replace(recipe.llm, config=recipe.llm.config | changes | experts, layout=replace(layout, stages=None))
    if experts:  # a pretrained router has a row for each of its experts
        llm = replace(llm, init="random")

    encoders = dict(assembly.recipe.encoders)
    for name, tower in assembly.towers.items():
        if isinstance(tower.encoder, LayeredBlueprint) and tower.encoder.config.num_hidden_layers > LAYERS:
            shallow = encoders[name].config | {"num_hidden_layers": LAYERS}
            encoders[name] = replace(encoders[name], config=shallow, feature_layer=-1)
    reporter.note(
        f"Shrunk to the LLM's first {depth} of {assembly.llm.depth} layers"
        + (f", with {least} experts and random weights" if experts else "")
        + (f", and at most {LAYERS} of each encoder" if encoders else "")
    )
    return replace(recipe, llm=llm, encoders=encoders)


def first_layers(assembly: Assembly, depth: int) -> dict[str, object]:
    """The entries of `llm.config` that cut the LLM to this depth."""
    if "hybrid_override_pattern" in assembly.recipe.llm.config:
        return {"hybrid_override_pattern": assembly.llm.config.hybrid_override_pattern[:depth]}
    return {"num_hidden_layers": depth}


def _fewest_experts(config: PreTrainedConfig, ep: int) -> int:
    """Enough for `ep`, and for every group of experts to offer two, and all of a token's choices."""
    groups, chosen = getattr(config, "n_group", None) or 1, getattr(config, "num_experts_per_tok", None) or 0
    multiple = math.lcm(ep, 2 * groups)
    return -(-max(EXPERTS, chosen * groups) // multiple) * multiple


def all_kinds_within(llm: LanguageBlueprint) -> int:
    """How many layers it takes to meet every kind of block."""
    layers = llm.architecture.layers if isinstance(llm, DecoderBlueprint) else ()
    first = {type(block): number for number, layer in reversed(list(enumerate(layers, 1))) for block in layer}
    return max(first.values(), default=0)
