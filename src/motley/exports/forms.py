"""The forms that an export takes: its source's class, a stock class made of parts, Motley's own class, or the parts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from motley.engine.checkpoint.stored import StoredPart
from motley.errors import MotleyError
from motley.exports import files
from motley.exports.source_class import is_taken_apart, own_processor, source_processor
from motley.exports.source_weights import RunDescription, Tensors, as_in_source, llm_alone
from motley.exports.stock_class import stock_family, ties_head, why_no_stock_class
from motley.exports.weights import Bundle, WeightName, main_dtype, renamed, standalone_bundles, write_weights
from motley.models.assembly import Assembly
from motley.models.connectors.projector import ProjectorBlueprint
from motley.models.families.family import HEAD
from motley.models.llm.protocol import LanguageBlueprint
from motley.recipe.schema import LLM

Parts = Mapping[str, StoredPart]
TOWER_PARTS = ("encoder", "projector")


@dataclass(frozen=True)
class Form:
    """All that an export writes. No weight has been read yet."""

    tensors: Mapping[str, Tensors]  # by subfolder
    describe: Callable[[Path], None]  # writes the other files
    dtype: torch.dtype  # of most weights
    needs_motley: str | None = None  # why no stock class fits
    write_tensors: Callable[[Path, list[Bundle]], None] = write_weights

    def bundles(self) -> list[Bundle]:
        return [bundle for tensors in self.tensors.values() for bundle in tensors.bundles]

    def dtypes(self) -> dict[WeightName, torch.dtype]:
        """What each of the run's weights is written in."""
        return {weight: bundle.dtype for bundle in self.bundles() if bundle.dtype for weight in bundle.weights}

    def carried(self) -> tuple[str, ...]:
        return tuple(key for tensors in self.tensors.values() for key in tensors.carried)

    def left_out(self) -> tuple[str, ...]:
        return tuple(key for tensors in self.tensors.values() for key in tensors.left_out)

    def write(self, folder: Path) -> None:
        for subfolder, tensors in self.tensors.items():
            self.write_tensors(folder / subfolder, tensors.bundles)
        self.describe(folder)


def is_one_source(assembly: Assembly) -> bool:
    """Whether the class of `llm.model` computes the whole model."""
    return not assembly.towers or source_processor(assembly) is not None


def whole_forms(run: RunDescription, parts: Parts, dtype: torch.dtype | None) -> Iterator[Form]:
    """The forms that may compute what the run does, the best first."""
    assembly = run.assembly
    if not assembly.towers or own_processor(assembly):
        yield _as_source(run, parts, dtype)
        return
    if is_one_source(assembly) and all(module.init == "pretrained" for module in assembly.recipe.modules().values()):
        yield _as_source(run, parts, dtype)
    reason = why_no_stock_class(assembly)
    if reason is None:
        yield _as_stock_class(run, parts, dtype)
    yield _as_own_class(run, parts, dtype, reason or "Llava and AyaVision compute another function with this LLM")


def as_parts(run: RunDescription, parts: Parts, dtype: torch.dtype | None) -> Form:
    assembly = run.assembly
    if not all(isinstance(tower.projector, ProjectorBlueprint) for tower in assembly.towers.values()):
        kind = assembly.llm.source.config.model_type
        raise MotleyError(f"--parts: transformers loads a published {kind} model only whole; leave the option out")
    llm = _in_dtype(_language_model(run, parts[LLM]), dtype)
    dtype = main_dtype(llm.bundles)
    tensors = {LLM: llm}
    for name in assembly.towers:
        for part in TOWER_PARTS:
            tensors[f"{name}/{part}"] = Tensors(_standalone(parts[f"{name}.{part}"], dtype))

    def describe(folder: Path) -> None:
        files.describe_language_model(folder / LLM, assembly, run.builder.chat, dtype)
        for name, tower in assembly.towers.items():
            files.describe_tower(folder / name, tower, dtype)

    return Form(tensors, describe, dtype)


def _as_source(run: RunDescription, parts: Parts, dtype: torch.dtype | None) -> Form:
    in_source = as_in_source(run, parts) if run.assembly.towers else _language_model(run, parts[LLM])
    tensors = _in_dtype(in_source, dtype)
    dtype = main_dtype(tensors.bundles)
    describe = partial(files.describe_source, assembly=run.assembly, chat=run.builder.chat, dtype=dtype)
    return Form({"": tensors}, describe, dtype)


def _language_model(run: RunDescription, part: StoredPart) -> Tensors:
    llm = run.assembly.llm
    is_whole_source = not is_taken_apart(run.assembly) and type(llm.config) is type(llm.source.config)
    return as_in_source(run, {LLM: part}) if is_whole_source else llm_alone(run, part)


def _as_own_class(run: RunDescription, parts: Parts, dtype: torch.dtype | None, reason: str) -> Form:
    in_parts = as_parts(run, parts, dtype)

    def describe(folder: Path) -> None:
        in_parts.describe(folder)
        files.describe_own_class(folder, run.assembly, run.builder.chat)

    return replace(in_parts, describe=describe, needs_motley=reason)


def _as_stock_class(run: RunDescription, parts: Parts, dtype: torch.dtype | None) -> Form:
    assembly = run.assembly
    chat = run.builder.chat
    ((name, tower),) = assembly.towers.items()
    family = stock_family(tower)
    assert family is not None

    def in_vlm(key: str) -> str:
        if key.startswith(assembly.llm.body):
            return family.stored("body", key.removeprefix(assembly.llm.body), tower)
        return family.stored("head", key, tower)

    alone = _in_dtype(llm_alone(run, parts[LLM]), dtype).bundles
    dtype = main_dtype(alone)
    grown = _with_vocabulary(alone, assembly.llm, files.stock_vocabulary(assembly, chat))
    bundles = [renamed(bundle, in_vlm) for bundle in grown]
    for bundle in _standalone(parts[f"{name}.encoder"], dtype):
        bundles.append(renamed(bundle, lambda key: family.stored("encoder", key, tower)))
    for bundle in _standalone(parts[f"{name}.projector"], dtype):
        bundles.append(renamed(bundle, lambda key: family.stored("projector", key, tower)))
    describe = partial(files.describe_stock_model, assembly=assembly, chat=chat, dtype=dtype)
    return Form({"": Tensors(bundles)}, describe, dtype)


def _with_vocabulary(bundles: list[Bundle], llm: LanguageBlueprint, vocabulary: int) -> Iterator[Bundle]:
    """The LLM's tensors for a VLM, whose vocabulary may have grown by the image token."""
    by_token = llm.vocabulary_keys()
    for bundle in bundles:
        shape = next(iter(bundle.shapes.values()))
        usual_key = llm.stored(bundle.weights[0].name, shape).key
        if usual_key not in by_token:
            yield bundle
            continue
        yield _grown(bundle, usual_key, vocabulary)
        if llm.tied() and not ties_head(llm) and usual_key.startswith(llm.body):
            yield _grown(bundle, HEAD, vocabulary)


def _grown(bundle: Bundle, key: str, vocabulary: int) -> Bundle:
    (shape,) = bundle.shapes.values()

    def make(dtype: torch.dtype | None) -> dict[str, Tensor]:
        (tensor,) = bundle.make(dtype).values()
        mean_row = tensor.mean(dim=0, keepdim=True)  # so that a new token's logit is never the largest
        return {key: torch.cat([tensor, *[mean_row] * (vocabulary - len(tensor))])}

    return replace(bundle, shapes={key: (vocabulary, *shape[1:])}, make=make)


def _standalone(part: StoredPart, dtype: torch.dtype) -> list[Bundle]:
    shapes = {name: part.shapes[name] for name in part.base_names()}
    return list(standalone_bundles(part.spec.name, part.spec.blueprint, shapes, part.merged, dtype))


def _in_dtype(tensors: Tensors, dtype: torch.dtype | None) -> Tensors:
    """With `dtype`, all floating-point tensors take that one."""
    if dtype is None:
        return tensors
    return replace(tensors, bundles=[replace(bundle, dtype=bundle.dtype and dtype) for bundle in tensors.bundles])
