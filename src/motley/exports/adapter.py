"""A run as a PEFT adapter for its source: LoRA's weights, and whole those modules of a tower that have trained."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from motley.engine.checkpoint.stored import StoredPart
from motley.engine.inference import Run
from motley.errors import MotleyError
from motley.exports import files
from motley.exports.forms import Form, Parts, is_one_source
from motley.exports.placement import fallback_names, located, reading
from motley.exports.source_class import runs_in_transformers, source_config, source_loader
from motley.exports.source_weights import Tensors
from motley.exports.weights import Bundle, WeightName, single
from motley.models.assembly import Assembly
from motley.models.blueprint import whole
from motley.models.conversions import Conversions, skeleton
from motley.models.linear import adapter_names
from motley.recipe.schema import LLM, key_of

PREFIX = "base_model.model."  # of all keys in an adapter's file
WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
# PEFT refuses LoRA on `out_proj` in these models, since fused Mamba kernels read its weight past any adapter.
MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")

Sources = Mapping[str, list[WeightName]]  # by name in transformers' memory: the weights that make it, in order of rows


class _Adapter(NamedTuple):
    """PEFT's LoRA for one module, or for one parameter that holds all of a layer's routed experts."""

    rank: int
    alpha: float
    bundles: list[Bundle]


def as_adapter(run: Run, parts: Parts, dtype: torch.dtype | None) -> Form:
    assembly = run.assembly
    dtype = dtype or torch.float32
    _check_has_base(assembly)
    conversions = Conversions(skeleton(source_loader(assembly), assembly.llm.source.config))
    sources = _sources(assembly, parts, conversions)
    saved_modules = _changed_modules(parts, sources)

    adapters = {}
    for name, weights in sources.items():
        module = _owner(name)
        if not parts[weights[0].part].adapters(weights[0].name) or _is_within(module, saved_modules):
            continue
        if conversions.model.config.model_type in MAMBA_TYPES and module.endswith(".out_proj"):
            saved_modules.append(module)
        else:
            adapters[module] = _joined(module, parts[weights[0].part], weights, dtype)
    expert_adapters = _expert_adapters(assembly, parts[LLM], conversions, dtype)
    if not adapters and not expert_adapters:
        raise MotleyError("--adapter: no module of this run has `train: lora`; export it whole")

    bundles = [bundle for adapter in (adapters | expert_adapters).values() for bundle in adapter.bundles]
    for name, weights in sources.items():
        if _is_within(name, saved_modules):
            shape = tuple(conversions.weights[name].shape)
            bundles.append(single(PREFIX + name, shape, dtype, weights, partial(_stacked, parts, weights)))
    config = _config(assembly, conversions, adapters, expert_adapters, saved_modules)

    def describe(folder: Path) -> None:
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        files.describe_prompting(folder, assembly, run.builder.chat)

    return Form({"": Tensors(bundles)}, describe, dtype, write_tensors=_write_tensors)


def _check_has_base(assembly: Assembly) -> None:
    """An adapter is loaded onto `llm.model` as that is published."""
    recipe = assembly.recipe
    if not is_one_source(assembly):
        raise MotleyError(
            "--adapter: the class of llm.model does not compute this model, whose encoders or image sizes are the "
            "recipe's own, so an adapter would have no base; export it whole"
        )
    if recipe.llm.train == "full":
        raise MotleyError("--adapter: llm.train is full, so all of the LLM has changed; export it whole")
    for name, module in recipe.modules().items():
        if module.init != "pretrained":
            raise MotleyError(f"--adapter: {key_of(name)}.init is random, so it has no base; export it whole")
    if source_config(assembly).to_dict() != assembly.llm.source.config.to_dict():
        edits = [f"{key_of(name)}.config" for name, module in recipe.modules().items() if module.config]
        edits += [
            f"{key_of(name)}.feature_layer"
            for name, encoder in recipe.encoders.items()
            if encoder.feature_layer is not None
        ]
        raise MotleyError(
            f"--adapter: cannot hold an edit of the base's config ({', '.join(edits) or LLM}); export it whole"
        )


def _sources(assembly: Assembly, parts: Parts, conversions: Conversions) -> Sources:
    """Weights that transformers joins in other ways than by rows, as it does experts, are left out."""
    specs = reading(assembly, assembly.llm.source.tensors).parts()
    sources: dict[str, list[WeightName]] = {}
    for part_name, part in parts.items():
        if runs_in_transformers(assembly, part_name):
            names = fallback_names(assembly, part, conversions).items()
            sources |= {name: [WeightName(part_name, own_name)] for name, own_name in names}
            continue
        for key, runs in located(part, specs[part_name].blueprint).items():
            weights = [run.weight for run in sorted(runs, key=lambda run: run.row)]
            is_in_pieces = any(run.box != whole(part.shapes[run.weight.name]) for run in runs)
            if is_in_pieces or weights[0].name in part.expert_counts:
                continue
            loading = conversions.loading(key)
            if loading.converter is None:
                sources[loading.names[0]] = weights
            elif len(loading.names) == len(weights):  # it splits the tensor as Motley does
                sources |= {name: [weight] for name, weight in zip(loading.names, weights, strict=True)}
    return {name: weights for name, weights in sources.items() if name in conversions.weights}


def _changed_modules(parts: Parts, sources: Sources) -> list[str]:
    """The paths of the modules whose own weights are no longer the base's. None lies within another."""
    names = {weight: name for name, weights in sources.items() for weight in weights}
    modules = set()
    for part_name, part in parts.items():
        for weight_name in filter(part.has_changed, part.base_names()):
            name = names.get(WeightName(part_name, weight_name))
            if name is None or part_name == LLM:
                cause = " (start_from and llm.router_bias_rate do that)" if part_name == LLM else ""
                raise MotleyError(
                    f"--adapter: cannot hold {part_name}.{weight_name}, which is no longer the base's{cause}; "
                    "export it whole"
                )
            if any(weights[0].part == LLM and _is_within(other, [_owner(name)]) for other, weights in sources.items()):
                raise MotleyError(
                    f"--adapter: cannot hold {name}, which has trained and lies in no module of the tower's own. "
                    "Export it whole, or train with a frozen projector"
                )
            modules.add(_owner(name))
    return sorted(module for module in modules if not _is_within(_owner(module), modules))


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _is_within(path: str, modules: Iterable[str]) -> bool:
    return any(path == module or path.startswith(f"{module}.") for module in modules)


def _stacked(parts: Parts, weights: list[WeightName]) -> Tensor:
    values = [parts[part].merged(name)(whole(parts[part].shapes[name])) for part, name in weights]
    return values[0] if len(values) == 1 else torch.cat(values)


def _joined(module: str, part: StoredPart, weights: list[WeightName], dtype: torch.dtype) -> _Adapter:
    """Adapters on the parts of a fused projection make one, of their ranks' sum: each B reads its own A's rows."""
    assert part.lora is not None
    names_a, names_b = zip(*(adapter_names(weight.name) for weight in weights), strict=True)
    experts = part.expert_counts.get(weights[0].name, 1)

    def by_expert(names: Sequence[str]) -> Iterator[tuple[Tensor, ...]]:
        matrices = [part.merged(name)(whole(part.shapes[name])) for name in names]
        return zip(*(matrix.chunk(experts) for matrix in matrices), strict=True)

    def joined_a() -> Tensor:
        """[experts × rank, inputs]."""
        return torch.cat([torch.cat(matrices) for matrices in by_expert(names_a)])

    def joined_b() -> Tensor:
        """[outputs, rank × experts]: unlike in A, PEFT has the experts innermost."""
        return torch.stack([torch.block_diag(*matrices) for matrices in by_expert(names_b)], dim=2).flatten(1)

    def named(names: Sequence[str]) -> list[WeightName]:
        return [WeightName(part.spec.name, name) for name in names]

    rank = part.lora.rank * len(weights)
    inputs = part.shapes[names_a[0]][1]
    outputs = sum(part.shapes[name][0] for name in names_b) // experts
    path = PREFIX + module
    a = single(f"{path}.lora_A.weight", (experts * rank, inputs), dtype, named(names_a), joined_a)
    b = single(f"{path}.lora_B.weight", (outputs, rank * experts), dtype, named(names_b), joined_b)
    return _Adapter(rank, part.lora.alpha * len(weights), [a, b])


def _expert_adapters(
    assembly: Assembly, llm: StoredPart, conversions: Conversions, dtype: torch.dtype
) -> dict[str, _Adapter]:
    """By the name of each parameter in which transformers holds routed experts that have adapters."""
    adapted = [WeightName(LLM, name) for name in llm.expert_counts if llm.adapters(name)]  # `gate` before `up`
    if not adapted:
        return {}
    reader = reading(assembly, assembly.llm.source.tensors).llm
    keys = {run.weight: key for key, runs in located(llm, reader).items() for run in runs}
    sources = defaultdict(list)
    for weight in adapted:
        sources[conversions.loading(keys[weight]).names[0]].append(weight)

    # PEFT wraps a module once for each such parameter, in their order. So the last one's adapter is the outermost.
    adapters: dict[str, _Adapter] = {}
    for name in reversed(conversions.weights):
        if name in sources:
            outer_wrappers = sum(_owner(other) == _owner(name) for other in adapters)
            adapters[name] = _joined(_owner(name) + ".base_layer" * outer_wrappers, llm, sources[name], dtype)
    return adapters


def _config(
    assembly: Assembly,
    conversions: Conversions,
    of_modules: Mapping[str, _Adapter],
    of_parameters: Mapping[str, _Adapter],
    saved_modules: list[str],
) -> dict[str, Any]:
    adapters = {**of_modules, **of_parameters}
    usual = min(adapters.values(), key=lambda adapter: adapter.rank)
    source = assembly.llm.source
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name,
        "revision": source.revision,
        "inference_mode": True,
        "r": usual.rank,
        "lora_alpha": _plain_number(usual.alpha),
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(isinstance(conversions.model.get_submodule(module), Conv1D) for module in of_modules),
        "target_modules": sorted(of_modules),
        "rank_pattern": {module: adapter.rank for module, adapter in adapters.items() if adapter.rank != usual.rank},
        "alpha_pattern": {
            module: _plain_number(adapter.alpha) for module, adapter in adapters.items() if adapter.alpha != usual.alpha
        },
        "modules_to_save": saved_modules or None,
    }
    if of_parameters:  # older readers do not know the key
        config["target_parameters"] = sorted(of_parameters)
    return config


def _plain_number(value: float) -> float:
    """Readers expect an alpha without a decimal point."""
    return int(value) if value == int(value) else value


def _write_tensors(folder: Path, bundles: list[Bundle]) -> None:
    """PEFT reads one file, however large."""
    tensors = {key: tensor for bundle in bundles for key, tensor in bundle.make(bundle.dtype).items()}
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
