"""Mamba-2 without attention."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from motley.errors import MotleyError
from motley.models.blocks import BlockShape, MambaShape
from motley.models.families.family import DecoderBlueprint, Family
from motley.models.llm.protocol import LanguageBlueprint

NAMES = (
    (r"^embed$", "embeddings.weight"),
    (r"^norm\.", "norm_f."),
    (r"\.(mamba|attention|mlp|moe)\.norm\.", ".norm."),
    (r"\.mamba\.(z|x|b|c|dt)\.", ".mixer.in_proj."),
    (r"\.mamba\.conv_[xbc]\.", ".mixer.conv1d."),
    (r"\.mamba\.gain$", ".mixer.norm.weight"),
    (r"\.mamba\.out\.", ".mixer.out_proj."),
    (r"\.mamba\.", ".mixer."),
)


def shape_of(mixer_class: type[nn.Module], config: PreTrainedConfig, layer: int) -> MambaShape:
    """Read off transformers' own mixer: its versions differ in the step size's limits and in the norm's groups."""
    with torch.device("meta"):
        mixer = mixer_class(config, layer)
    sizes = vars(mixer)
    if sizes["activation"] not in ("silu", "swish"):
        raise MotleyError(f"llm.model: Mamba's activation must be silu, not {sizes['activation']}")
    least, most = map(float, sizes["time_step_limit"])
    return MambaShape(
        heads=sizes["num_heads"],
        head_dim=sizes["head_dim"],
        groups=config.n_groups,
        state=sizes["ssm_state_size"],
        kernel=config.conv_kernel,
        norm_width=getattr(mixer.norm, "group_size", sizes["intermediate_size"]),
        bias=config.use_bias,
        conv_bias=config.use_conv_bias,
        dt_limit=(least, most),
        dt_start=(config.time_step_min, config.time_step_max, config.time_step_floor),
    )


def layers(config: PreTrainedConfig) -> Iterator[tuple[BlockShape, ...]]:
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer  # slow to import

    yield from [(shape_of(Mamba2Mixer, config, 0),)] * config.num_hidden_layers


FAMILY = Family(layers, NAMES, body="backbone.", eps="layer_norm_epsilon", rotary=False)


def version_dependent_function(llm: LanguageBlueprint) -> dict[str, Any] | None:
    """What versions of transformers disagree on in a model's Mamba blocks, and the config's values behind that."""
    if not isinstance(llm, DecoderBlueprint):
        return None
    shape = next((block for block in llm.blocks() if isinstance(block, MambaShape)), None)
    if shape is None:
        return None
    given = repr((shape.inner, shape.groups, shape.dt_start[0], llm.configured_dt_limit))
    return {"given": given, "dt_limit": list(map(str, shape.dt_limit)), "norm_width": shape.norm_width}


def pin_function(llm: DecoderBlueprint, pinned: Mapping[str, Any]) -> None:
    """Makes the model compute what its run began with, unless the config has been edited since."""
    installed = version_dependent_function(llm)
    if installed is None or installed == pinned or installed["given"] != pinned["given"]:
        return
    least, most = map(float, pinned["dt_limit"])

    def as_pinned(block: BlockShape) -> BlockShape:
        if isinstance(block, MambaShape):
            return replace(block, dt_limit=(least, most), norm_width=pinned["norm_width"])
        return block

    layers = tuple(tuple(map(as_pinned, layer)) for layer in llm.architecture.layers)
    llm.architecture = replace(llm.architecture, layers=layers)
    llm.differs_from_transformers = True
    if installed["dt_limit"] != pinned["dt_limit"]:
        llm.config.time_step_limit = [least, most]  # for an export, where the installed version heeds it
