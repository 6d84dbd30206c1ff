"""Writing the files of each kind of export: a language model, a stock VLM, or parts."""

import copy
import json
import shutil
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedTokenizerBase

from motley import private_apis
from motley.data.media.modality import IMAGE
from motley.data.text.chat import Chat
from motley.engine.checkpoint.stored import StoredPart
from motley.errors import first_line
from motley.exports.hf_classes.config import MotleyConfig
from motley.exports.stock_class import stock_family, ties_head
from motley.exports.weights import Tensors, stored_tensors, write_weights
from motley.models.assembly import Assembly
from motley.models.connectors.projector import ProjectorBlueprint
from motley.models.encoders.layered import LayeredBlueprint
from motley.models.encoders.pixels import PROCESSOR_FILES
from motley.models.encoders.vision import ImageBlueprint
from motley.models.families.family import HEAD
from motley.models.llm.fallback_blueprint import media_parts
from motley.models.llm.protocol import LanguageBlueprint
from motley.models.source import in_fp32
from motley.models.tower import Tower
from motley.models.vlms.family import ComposableFamily
from motley.recipe.schema import LLM

CODE_REFERENCES = ("auto_map", "custom_pipelines")
GENERATION = "generation_config.json"
# An encoder's settings that an export keeps. The files of Motley's own families hold the second kind already.
SIZING = ("min_tokens", "max_tokens", "window")
BUILT_IN = ("config", "image_size", "feature_layer")


def write_language_model(folder: Path, assembly: Assembly, parts: dict[str, StoredPart], chat: Chat) -> None:
    write_weights(folder, stored_tensors(parts[LLM]))
    describe_language_model(folder, assembly, chat)


def describe_language_model(folder: Path, assembly: Assembly, chat: Chat) -> None:
    """All of its export but the weights."""
    config = in_fp32(assembly.llm.config)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    _tokenizer(chat).save_pretrained(folder)
    _write_generation_settings(folder, assembly, chat)
    if media_parts(config):  # its own towers have ridden along, and still need their processor
        for name in PROCESSOR_FILES:
            if (file := assembly.llm.source.folder / name).exists():
                shutil.copyfile(file, folder / name)
    _drop_code_references(folder)


def write_tower(folder: Path, name: str, tower: Tower, parts: dict[str, StoredPart]) -> None:
    for part in ("encoder", "projector"):
        write_weights(folder / part, stored_tensors(parts[f"{name}.{part}"]))
    assert isinstance(tower.projector, ProjectorBlueprint)
    described = {f.name: getattr(tower.projector, f.name) for f in fields(tower.projector) if f.name != "source"}
    if isinstance(encoder := tower.encoder, LayeredBlueprint):
        config = in_fp32(encoder.config)
        config.architectures = [encoder.model_class().__name__]
        config.save_pretrained(folder / "encoder")
        encoder.save_processor(folder / "encoder")
        described["hidden_states"] = encoder.feature_layers
    else:
        for file in encoder.source.folder.glob("*config.json"):
            shutil.copyfile(file, folder / "encoder" / file.name)
    _drop_code_references(folder / "encoder")
    if isinstance(encoder, ImageBlueprint):
        described["dropped_tokens"] = encoder.dropped_tokens
    (folder / "projector" / "config.json").write_text(json.dumps(described, indent=2), encoding="utf-8")


def write_own_class(folder: Path, assembly: Assembly, chat: Chat) -> None:
    """What makes one model of the parts."""
    tokenizer = _with_placeholders(chat)
    encoders = []
    placeholder_ids = {}
    for name, tower in assembly.towers.items():
        modality = tower.encoder.modality
        kept = SIZING if isinstance(tower.encoder, LayeredBlueprint) else SIZING + BUILT_IN
        settings = {setting: getattr(assembly.recipe.encoders[name], setting) for setting in kept}
        encoders.append({"name": name, "modality": modality, **settings})
        placeholder_ids[modality] = tokenizer.convert_tokens_to_ids(chat.placeholders[modality])
    MotleyConfig(encoders, placeholder_ids, architectures=["MotleyForConditionalGeneration"]).save_pretrained(folder)
    tokenizer.init_kwargs.pop("processor_class", None)  # AutoProcessor would follow it
    private_apis.forget_processor_class(tokenizer)
    tokenizer.save_pretrained(folder)
    _drop_code_references(folder)


def write_stock_model(folder: Path, assembly: Assembly, parts: dict[str, StoredPart], chat: Chat) -> None:
    ((name, tower),) = assembly.towers.items()
    family = stock_family(tower)
    assert family is not None
    tokenizer = _with_placeholders(chat)
    image_token = chat.placeholders[IMAGE]
    image_id = tokenizer.convert_tokens_to_ids(image_token)
    text_config = in_fp32(assembly.llm.config)
    text_config.vocab_size = max(assembly.llm.vocabulary, image_id + 1)
    text_config.tie_word_embeddings = ties_head(assembly.llm)

    tensors = chain(
        _language_tensors(family, assembly.llm, parts[LLM], text_config.vocab_size),
        ((family.stored("encoder", key), tensor) for key, tensor in stored_tensors(parts[f"{name}.encoder"])),
        ((family.stored("projector", key), tensor) for key, tensor in stored_tensors(parts[f"{name}.projector"])),
    )
    write_weights(folder, tensors)
    family.config(text_config, tower, image_id).save_pretrained(folder)
    family.processor(tower, tokenizer, image_token).save_pretrained(folder)
    _write_generation_settings(folder, assembly, chat)
    _drop_code_references(folder)


def _language_tensors(family: ComposableFamily, llm: LanguageBlueprint, part: StoredPart, vocabulary: int) -> Tensors:
    """The LLM's weights within a VLM, whose vocabulary may have grown by the image token."""
    by_token = llm.vocabulary_keys()
    for key, tensor in stored_tensors(part):
        if key in by_token:
            mean_row = tensor.mean(dim=0, keepdim=True)  # so that a new token's logit is never the largest
            tensor = torch.cat([tensor, *[mean_row] * (vocabulary - len(tensor))])
            if llm.tied() and not ties_head(llm):
                yield family.stored("head", HEAD), tensor.clone()
        if key.startswith(llm.body):
            yield family.stored("body", key.removeprefix(llm.body)), tensor
        else:
            yield family.stored("head", key), tensor


def _tokenizer(chat: Chat) -> PreTrainedTokenizerBase:
    tokenizer = copy.deepcopy(chat.tokenizer)
    tokenizer.chat_template = chat.template
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(_padding_id(chat))
    return tokenizer


def _padding_id(chat: Chat) -> int:
    candidates = chat.tokenizer.pad_token_id, chat.tokenizer.eos_token_id, chat.stop_ids()[0]
    return next(token for token in candidates if token is not None)


def _with_placeholders(chat: Chat) -> PreTrainedTokenizerBase:
    tokenizer = _tokenizer(chat)
    marks = list(chat.placeholders.values())
    tokenizer.add_special_tokens({"extra_special_tokens": marks}, replace_extra_special_tokens=False)
    tokenizer.backend_tokenizer.post_processor = None  # the processor must add no token that the template doesn't
    return tokenizer


def _write_generation_settings(folder: Path, assembly: Assembly, chat: Chat) -> None:
    """The source's, with the end mark that was trained beside its own end tokens.

    It is written as plain JSON, since transformers refuses to save some settings that published models have.
    """
    source = assembly.llm.source
    try:
        settings = dict(json.loads((source.folder / GENERATION).read_text(encoding="utf-8-sig")))
    except FileNotFoundError:
        settings = GenerationConfig.from_model_config(assembly.llm.config).to_diff_dict()
    except (ValueError, TypeError) as error:
        raise source.error(f"has an unreadable {GENERATION}: {first_line(error)}") from None
    settings.pop("_from_model_config", None)  # with it, transformers would take the end tokens from config.json

    source_ends = settings.get("eos_token_id")
    ends = [*chat.stop_ids(), *(source_ends if isinstance(source_ends, list) else [source_ends])]
    settings["eos_token_id"] = list(dict.fromkeys(token for token in ends if token is not None))
    if settings.get("pad_token_id") is None:
        settings["pad_token_id"] = _padding_id(chat)
    (folder / GENERATION).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _drop_code_references(folder: Path) -> None:
    """Code that comes with a model is neither run nor exported, so no file may point to it."""

    def without_references(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in CODE_REFERENCES}

    for file in folder.glob("*config.json"):
        text = file.read_text(encoding="utf-8-sig")
        if any(f'"{key}"' in text for key in CODE_REFERENCES):
            values = json.loads(text, object_hook=without_references)
            file.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
