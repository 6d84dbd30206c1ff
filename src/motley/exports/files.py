"""Writing weights, configs and processors as transformers reads them."""

import copy
import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, LlavaProcessor, PreTrainedTokenizerBase

from motley import private_apis
from motley.data.conversation import IMAGE
from motley.data.text.chat import Chat
from motley.engine.checkpoint.stored import StoredPart
from motley.errors import first_line
from motley.exports.hf_classes.config import MotleyConfig
from motley.exports.stock_class import stock_config, ties_head
from motley.models.assembly import Assembly, Tower
from motley.models.blueprint import Stored, whole
from motley.models.encoders.layered import LayeredBlueprint
from motley.models.encoders.pixels import PROCESSOR_FILES
from motley.models.encoders.vision import ImageBlueprint, VisionBlueprint
from motley.models.families.family import HEAD
from motley.models.linear import ADAPTERS
from motley.models.llm.fallback import media_parts
from motley.models.source import in_fp32
from motley.models.vlms import stock
from motley.recipe.schema import LLM

CODE_REFERENCES = ("auto_map", "custom_pipelines")
GENERATION = "generation_config.json"
SHARD_BYTES = 2**31
SIZING = ("min_tokens", "max_tokens", "window")
BUILT_IN = ("config", "image_size", "feature_layer")  # to the files of Motley's own families of encoders
Tensors = Iterator[tuple[str, Tensor]]


def stored_tensors(part: StoredPart) -> Tensors:
    """A part's weights under transformers' keys, with LoRA merged, read one at a time."""
    places: dict[Stored, dict[int, str]] = {}
    for name, shape in part.shapes.items():
        if not name.endswith(ADAPTERS):
            stored = part.spec.blueprint.stored(name, shape)
            places.setdefault(stored._replace(row=0), {})[stored.row] = name

    def rows(name: str, piece: int = 0, pieces: int = 1) -> Tensor:
        box = whole(part.shapes[name])
        if pieces > 1:
            box = (slice(piece * box[0].stop // pieces, (piece + 1) * box[0].stop // pieces), *box[1:])
        return part.merged(name)(box)

    for stored, names in places.items():
        if stored.partial:
            yield stored.key, torch.cat([rows(names[row]) for row in sorted(names)])
        else:
            yield from ((key, rows(names[0], piece, stored.pieces)) for piece, key in enumerate(stored.keys()))


def _in_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """One dictionary, filled again and again, so that two shards are never in memory."""
    shard, size = dict[str, Tensor](), 0
    for name, tensor in tensors:
        shard[name] = tensor.detach().contiguous()
        if (size := size + tensor.nbytes) >= SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
    if shard:
        yield shard


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    shards, size = list[list[str]](), 0
    for batch in _in_shards(tensors):
        save_file(batch, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(batch))
        size += sum(tensor.nbytes for tensor in batch.values())
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, keys in enumerate(shards):
        file = (folder / str(number)).rename(folder / f"model-{number + 1:05}-of-{len(shards):05}.safetensors")
        places |= dict.fromkeys(keys, file.name)
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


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
    described = {f.name: getattr(tower.projector, f.name) for f in fields(tower.projector) if f.name != "source"}
    if isinstance(encoder := tower.encoder, LayeredBlueprint):
        config = in_fp32(encoder.config)
        config.architectures = [encoder.model_class().__name__]
        config.save_pretrained(folder / "encoder")
        encoder.save_processor(folder / "encoder")
        described["hidden_states"] = encoder.taps
    else:
        for file in encoder.source.folder.glob("*config.json"):
            shutil.copyfile(file, folder / "encoder" / file.name)
    _drop_code_references(folder / "encoder")
    if isinstance(encoder, ImageBlueprint):
        described["dropped_tokens"] = encoder.dropped
    (folder / "projector" / "config.json").write_text(json.dumps(described, indent=2), encoding="utf-8")


def write_own_class(folder: Path, assembly: Assembly, chat: Chat) -> None:
    """What makes one model of the parts."""
    encoders, tokenizer = [], _with_placeholders(chat)
    for name, tower in assembly.towers.items():
        kept = SIZING if isinstance(tower.encoder, LayeredBlueprint) else SIZING + BUILT_IN
        settings = {setting: getattr(assembly.recipe.encoders[name], setting) for setting in kept}
        encoders.append({"name": name, "modality": tower.encoder.modality, **settings})
    ids = {own["modality"]: tokenizer.convert_tokens_to_ids(chat.placeholders[own["modality"]]) for own in encoders}
    MotleyConfig(encoders, ids, architectures=["MotleyForConditionalGeneration"]).save_pretrained(folder)
    tokenizer.init_kwargs.pop("processor_class", None)  # AutoProcessor would follow it
    private_apis.forget_processor_class(tokenizer)
    tokenizer.save_pretrained(folder)
    _drop_code_references(folder)


def write_stock_model(folder: Path, assembly: Assembly, parts: dict[str, StoredPart], chat: Chat) -> None:
    ((name, tower),) = assembly.towers.items()
    llm, encoder, tokenizer = assembly.llm, cast(VisionBlueprint, tower.encoder), _with_placeholders(chat)
    image_id = tokenizer.convert_tokens_to_ids(chat.placeholders[IMAGE])
    vocabulary, by_token = max(llm.vocabulary, image_id + 1), llm.vocabulary_keys()

    def tensors() -> Tensors:
        for key, tensor in stored_tensors(parts[LLM]):
            if key in by_token:  # a row for the image token: the mean of all, so that its logit is never the largest
                tensor = torch.cat([tensor, *[tensor.mean(dim=0, keepdim=True)] * (vocabulary - len(tensor))])
                if llm.tied() and not ties_head(llm):
                    yield stock.LANGUAGE_HEAD + HEAD, tensor.clone()
            inside = key.startswith(llm.body)
            yield (stock.LANGUAGE_BODY if inside else stock.LANGUAGE_HEAD) + key.removeprefix(llm.body), tensor
        for prefix, part in ((stock.TOWER, "encoder"), (stock.PROJECTOR, "projector")):
            yield from ((prefix + key, tensor) for key, tensor in stored_tensors(parts[f"{name}.{part}"]))

    write_weights(folder, tensors())
    config = stock_config(assembly, tower, image_id, vocabulary)
    config.save_pretrained(folder)
    LlavaProcessor(
        image_processor=encoder.pixels.processor,
        tokenizer=tokenizer,
        patch_size=encoder.config.patch_size * tower.projector.merge,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=encoder.class_tokens,
        chat_template=chat.template,
        image_token=chat.placeholders[IMAGE],
    ).save_pretrained(folder)
    _write_generation_settings(folder, assembly, chat)
    _drop_code_references(folder)


def _tokenizer(chat: Chat) -> PreTrainedTokenizerBase:
    tokenizer = copy.deepcopy(chat.tokenizer)
    tokenizer.chat_template = chat.template
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(_padding_id(chat))
    return tokenizer


def _padding_id(chat: Chat) -> int:
    candidates = chat.tokenizer.pad_token_id, chat.tokenizer.eos_token_id, chat.stop_ids()[0]
    return next(token for token in candidates if token is not None)


def _with_placeholders(chat: Chat) -> PreTrainedTokenizerBase:
    tokenizer, marks = _tokenizer(chat), list(chat.placeholders.values())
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

    own_ends = settings.get("eos_token_id")
    ends = [*chat.stop_ids(), *(own_ends if isinstance(own_ends, list) else [own_ends])]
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
