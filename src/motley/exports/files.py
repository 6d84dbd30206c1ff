"""All files of an export but its weights: configs, tokenizer, processor, template and generation settings."""

import copy
import json
import shutil
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from motley import private_apis
from motley.data.media.modality import IMAGE
from motley.data.text.chat import Chat
from motley.data.text.template import Template
from motley.errors import first_line
from motley.exports.hf_classes.config import MotleyConfig
from motley.exports.source_class import source_config, source_processor
from motley.exports.stock_class import stock_family, ties_head
from motley.models.assembly import Assembly
from motley.models.connectors.projector import ProjectorBlueprint
from motley.models.encoders.layered import LayeredBlueprint
from motley.models.encoders.pixels import PROCESSOR_FILES
from motley.models.encoders.vision import ImageBlueprint
from motley.models.llm.fallback_blueprint import media_parts
from motley.models.source import Source, in_dtype
from motley.models.tower import Tower

CODE_REFERENCES = ("auto_map", "custom_pipelines")
DTYPE_FIELDS = ("dtype", "torch_dtype")
GENERATION = "generation_config.json"
# An encoder's settings that an export keeps. The files of Motley's own families hold the second kind already.
SIZING = ("min_tokens", "max_tokens", "window")
BUILT_IN = ("config", "image_size", "feature_layer")


def describe_source(folder: Path, assembly: Assembly, chat: Chat, dtype: torch.dtype) -> None:
    """For a model that is one source."""
    processor = source_processor(assembly)
    if processor is None:
        describe_language_model(folder, assembly, chat, dtype)
        return
    config = source_config(assembly)
    model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    _write_config(folder, config, model_class.__name__, assembly.llm.source, dtype)
    describe_prompting(folder, assembly, chat)


def describe_language_model(folder: Path, assembly: Assembly, chat: Chat, dtype: torch.dtype) -> None:
    config = assembly.llm.config
    _write_config(folder, config, _causal_class(config), assembly.llm.source, dtype)
    _tokenizer(chat).save_pretrained(folder)
    _write_generation_settings(folder, assembly, chat)
    if media_parts(config):  # its own towers have ridden along, and still need their processor
        for name in PROCESSOR_FILES:
            if (file := assembly.llm.source.folder / name).exists():
                shutil.copyfile(file, folder / name)
    _drop_code_references(folder)


def describe_prompting(folder: Path, assembly: Assembly, chat: Chat) -> None:
    """The source's processor or else its tokenizer, with the run's template; and the generation settings."""
    if processor := source_processor(assembly):
        processor = copy.copy(processor)
        processor.tokenizer = _tokenizer(chat, processor.tokenizer)
        if _adds_start_token(chat, processor.chat_template):
            processor.tokenizer.backend_tokenizer.post_processor = None  # or a prompt would begin with two
        processor.chat_template = chat.template
        processor.save_pretrained(folder)
    else:
        _tokenizer(chat).save_pretrained(folder)
    _write_generation_settings(folder, assembly, chat)
    _drop_code_references(folder)


def _adds_start_token(chat: Chat, source_template: Any) -> bool:
    """Whether the run's template writes a start token that the source's left to the tokenizer."""
    start = chat.marks.start
    question = [{"role": "user", "content": [{"type": "text", "text": "?"}]}]
    templates = chat.template, source_template if isinstance(source_template, str) else ""
    ours, theirs = (Template(text, chat.tokenizer).attempt(question, prompt=True) for text in templates)
    return bool(start) and ours.startswith(start) and not theirs.startswith(start)


def _causal_class(config: PreTrainedConfig) -> str:
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__


def _write_config(folder: Path, config: PreTrainedConfig, model_class: str, source: Source, dtype: torch.dtype) -> None:
    """An unedited config keeps the source's spelling, since other readers know other fields than transformers."""
    folder.mkdir(parents=True, exist_ok=True)
    if config.to_dict() != source.config.to_dict():
        config = in_dtype(config, dtype)
        config.architectures = [model_class]
        config.save_pretrained(folder)
        return

    def with_dtype(values: dict[str, Any]) -> dict[str, Any]:
        values.pop("_name_or_path", None)
        return values | {field: str(dtype).removeprefix("torch.") for field in DTYPE_FIELDS if values.get(field)}

    values = json.loads((source.folder / "config.json").read_text(encoding="utf-8-sig"), object_hook=with_dtype)
    if not any(map(values.get, DTYPE_FIELDS)):
        values["dtype"] = str(dtype).removeprefix("torch.")
    # A name that transformers lacks is one that servers know the model by.
    if all(name in dir(transformers) for name in values.get("architectures") or ()):
        values["architectures"] = [model_class]
    (folder / "config.json").write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def describe_tower(folder: Path, tower: Tower, dtype: torch.dtype) -> None:
    """The folders `encoder` and `projector` are there already."""
    assert isinstance(tower.projector, ProjectorBlueprint)
    described = {f.name: getattr(tower.projector, f.name) for f in fields(tower.projector) if f.name != "source"}
    if isinstance(encoder := tower.encoder, LayeredBlueprint):
        config = in_dtype(encoder.config, dtype)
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
        described["resizing"] = encoder.preprocessor.backend
    (folder / "projector" / "config.json").write_text(json.dumps(described, indent=2), encoding="utf-8")


def describe_own_class(folder: Path, assembly: Assembly, chat: Chat) -> None:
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
    private_apis.forget_processor_class(tokenizer)
    tokenizer.save_pretrained(folder)
    _drop_code_references(folder)


def stock_vocabulary(assembly: Assembly, chat: Chat) -> int:
    """The size of the vocabulary in a stock class, which needs a row for the image token."""
    image_id = _with_placeholders(chat).convert_tokens_to_ids(chat.placeholders[IMAGE])
    return max(assembly.llm.vocabulary, image_id + 1)


def describe_stock_model(folder: Path, assembly: Assembly, chat: Chat, dtype: torch.dtype) -> None:
    """For a model that was built from parts."""
    (tower,) = assembly.towers.values()
    family = stock_family(tower)
    assert family is not None
    tokenizer = _with_placeholders(chat)
    image_token = chat.placeholders[IMAGE]
    text_config = copy.deepcopy(assembly.llm.config)
    text_config.vocab_size = stock_vocabulary(assembly, chat)
    text_config.tie_word_embeddings = ties_head(assembly.llm)
    text_config.architectures = [_causal_class(text_config)]  # by this, vLLM chooses its language model
    config = family.config(text_config, tower, tokenizer.convert_tokens_to_ids(image_token))
    in_dtype(config, dtype).save_pretrained(folder)
    family.processor(tower, tokenizer, image_token).save_pretrained(folder)
    _write_generation_settings(folder, assembly, chat)
    _drop_code_references(folder)


def _tokenizer(chat: Chat, original: PreTrainedTokenizerBase | None = None) -> PreTrainedTokenizerBase:
    """A copy of the run's tokenizer, or of a processor's, with the run's template."""
    tokenizer = copy.deepcopy(chat.tokenizer if original is None else original)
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

    given = settings.get("eos_token_id")
    source_ends = given if isinstance(given, list) else [given]
    if not set(chat.stop_ids()).issubset(source_ends):
        ends = dict.fromkeys([*chat.stop_ids(), *source_ends])
        settings["eos_token_id"] = [token for token in ends if token is not None]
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
