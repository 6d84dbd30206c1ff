"""Runs of checkpoint format 2: the defaults that they keep, and the mended faults that may have touched them."""

from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

from motley.data.index.notes import WIDE
from motley.data.index.reader import Index
from motley.engine.checkpoint.format import Checkpoint
from motley.engine.job import Job
from motley.engine.logging.metrics import SKIPPED, read_log
from motley.models.assembly import lost_parts
from motley.models.families import FAMILIES
from motley.models.linear import ADAPTERS
from motley.models.llm.fallback import MEDIA_WEIGHTS
from motley.models.llm.fallback_blueprint import FallbackBlueprint
from motley.models.source import Source
from motley.recipe import Recipe
from motley.recipe.schema import LLM

READ_DIFFERENTLY = (
    "data.train: if you have not edited it, Motley now reads it differently: it reads more of each row, prompts as "
    "generation does, and splits long texts. CHANGELOG.md says which data gives other tokens"
)
FORMER_MAX_LENGTH = 4096
FORMER_FALLBACKS = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")  # which have a family by now
# Models that scale the embeddings of ids, but not those that they are handed; each with its config's field for that.
SCALED_FROM_IDS = {"falcon_h1": "embedding_multiplier", "mvp": "scale_embedding"}


def former_defaults(recipe: Recipe, earlier: Recipe) -> dict[str, Any]:
    """By key, the defaults of format 2 that differ from today's in a way that would change this recipe's result."""
    defaults: dict[str, Any] = {}
    config = Source.find(LLM, recipe.llm.model or "", recipe.llm.revision).config.get_text_config()
    if recipe.data.max_length is None:
        defaults["data.max_length"] = _former_max_length(earlier, config)
    if config.model_type not in FAMILIES.keys() - FORMER_FALLBACKS:  # transformers ran it, without a balance loss
        defaults["llm.balance_loss"] = 0.0
    return defaults


def _former_max_length(earlier: Recipe, config: Any) -> int:
    """The default, or the model's context if it was lowered to that. Any other length was a line of the recipe."""
    length = earlier.data.max_length
    if length is not None and length == getattr(config, "max_position_embeddings", None):
        return min(length, FORMER_MAX_LENGTH)
    return FORMER_MAX_LENGTH


def day_of(run: Path) -> date:
    """The day on which the run last started, which is the date that a chat template then wrote into its samples."""
    recipe = run / "recipe.yaml"
    return date.fromtimestamp(recipe.stat().st_mtime) if recipe.exists() else date.today()


def misplaced_adapters(checkpoint: Checkpoint) -> list[str]:
    """Adapters that were put on a multimodal LLM's own tower, where no gradient reached them."""
    llm_weights = (name for name in checkpoint.weights.shapes() if name.startswith(f"{LLM}."))
    return [name for name in llm_weights if name.endswith(ADAPTERS) and MEDIA_WEIGHTS.search(name)]


def mended_faults(job: Job, resume: Checkpoint) -> Iterator[str]:
    """A line for each mended fault that touched this run, which therefore will not go on as it began."""
    assert job.train is not None
    if problem := lost_parts(job.assembly):
        yield f"llm.model: {job.recipe.llm.model} {problem}"
    if isinstance(job.assembly.llm, FallbackBlueprint):
        yield from _faults_of_fallback(job.assembly.llm, job.train, resume)
    if place := _first_wide_image(job.train):
        yield f"data.train: images of floats or 32-bit integers were read as black or clipped, first at {place}"
    skipped = read_log(Path(job.recipe.output) / SKIPPED)
    misread = [line.get("place") for line in skipped if str(line.get("reason")).startswith("changed image")]
    if misread:
        yield f"data.train: images whose size was misread, or out of date, were skipped, first at {misread[0]}"


def _faults_of_fallback(llm: FallbackBlueprint, index: Index, resume: Checkpoint) -> Iterator[str]:
    """The faults that touched only models that transformers runs."""
    config = llm.config.get_text_config()
    if _scales_embeddings(config):
        yield f"llm: {config.model_type} was trained without the scaling of its embeddings"
    if config.model_type == "gemma3n_text":
        yield "llm: Gemma 3n was trained without its per-layer embeddings"
    if misplaced_adapters(resume):
        yield "llm: LoRA's adapters were on the vision tower, and learnt nothing; new ones go on the language model"
    switch = llm.rotary_switch()
    if switch is not None and index.tokens.max() > switch:
        yield f"llm: samples of over {switch:,} tokens changed the rotary frequencies of others in their batch"


def _scales_embeddings(config: Any) -> bool:
    if config.model_type not in SCALED_FROM_IDS:
        return False
    scale = getattr(config, SCALED_FROM_IDS[config.model_type], None)  # a switch in one model, a factor in another
    return scale is True or scale not in (None, False, 1)


def _first_wide_image(index: Index) -> str | None:
    """The place of the first sample with an image of floats or 32-bit integers."""
    if not index.count(WIDE):
        return None
    for sample in index.with_items():
        if any(item.wide for item in index.items_of(sample)):
            return index.place(sample)
    return None
