"""From text, images and clips to the inputs of an exported model, read as in training."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from transformers import AutoProcessor, AutoTokenizer, BatchFeature, ProcessorMixin

from motley import private_apis
from motley.data.media.audio import clip_size, read_clip
from motley.data.media.images import as_shown, read_image
from motley.data.media.locations import locate
from motley.data.media.modality import AUDIO, IMAGE
from motley.data.problems import BadSample
from motley.data.rows.messages import PART_TYPES
from motley.data.rows.references import PAYLOADS, reference_of
from motley.exports.hf_classes.config import MotleyConfig
from motley.exports.hf_classes.folder import (
    local_folder,
    read_descriptions,
    refuse_upload,
    towers_in,
    write_descriptions,
)
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.tower import Tower


class MotleyProcessor(ProcessorMixin):
    towers: dict[str, Tower]
    placeholders: dict[str, str]
    config: MotleyConfig
    descriptions: dict[Path, bytes]

    def __init__(self, tokenizer: Any, chat_template: str | None = None) -> None:
        super().__init__(tokenizer, chat_template=chat_template)

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], **options: Any) -> "MotleyProcessor":
        folder = local_folder(name, options)
        config = MotleyConfig.from_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder, padding_side=options.get("padding_side", "left"))
        processor = cls(tokenizer, tokenizer.chat_template)
        processor.towers = towers_in(folder, config)
        processor.placeholders = {k: tokenizer.convert_ids_to_tokens(n) for k, n in config.placeholder_ids.items()}
        processor.config = config
        processor.descriptions = read_descriptions(folder, config)
        return processor

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Writes the tokenizer, and the configs that say how media are prepared."""
        refuse_upload(options)
        folder = Path(save_directory)
        self.config.save_pretrained(folder)
        write_descriptions(folder, self.descriptions)
        private_apis.forget_processor_class(self.tokenizer)
        self.tokenizer.save_pretrained(folder)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.towers)})"

    def __call__(
        self, images: Any = None, text: Any = None, audio: Any = None, sampling_rate: int | None = None, **others: Any
    ) -> BatchFeature:
        """`text` has a placeholder for each item. An image is a path or one of PIL's. A clip is a path, a dictionary
        with `array` and `sampling_rate`, or an array at `sampling_rate`, which defaults to the encoder's.
        """
        texts = [text] if isinstance(text, str) else list(text)
        media: dict[str, Any] = {}
        for kind, given in ((IMAGE, _flat(images)), (AUDIO, _flat(audio))):
            towers = {name: tower for name, tower in self.towers.items() if tower.encoder.modality == kind}
            if not towers:
                if given:
                    raise ValueError(f"this model has no {kind} encoder")
                continue
            mark = self.placeholders[kind]
            places = sum(own.count(mark) for own in texts)
            if places != len(given):
                raise ValueError(f"the text has {places} {mark}, but {len(given)} were given")
            if given:
                media |= {name: _prepared(given, tower, sampling_rate) for name, tower in towers.items()}
                widths = map(sum, zip(*(media[name]["rows"] for name in towers), strict=True))
                texts = _with_room(texts, mark, widths)
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False, **others}
        return BatchFeature({**self.tokenizer(texts, **options | {"add_special_tokens": False}), "media": media})

    def apply_chat_template(
        self, conversation: Any, *, tokenize: bool = False, return_dict: bool = False, **others: Any
    ) -> Any:
        names = ("return_tensors", "padding", "sampling_rate")
        options = {name: others.pop(name) for name in names if name in others} | (others.pop("processor_kwargs", {}))
        text = self.tokenizer.apply_chat_template(conversation, tokenize=False, **others)
        if not tokenize:
            return text
        media: dict[str, list[Any]] = {IMAGE: [], AUDIO: []}
        for message in _flat(conversation):
            for part in () if isinstance(message["content"], str) else message["content"]:
                if (kind := PART_TYPES.get(part["type"])) in media:
                    media[kind] += [part[name] for name in PAYLOADS if name in part][:1]
        inputs = self(media[IMAGE], text, media[AUDIO], **options)
        return inputs if return_dict else inputs["input_ids"]

    def post_process_image_text_to_text(self, generated: Any, skip_special_tokens: bool = True, **others: Any) -> Any:
        return self.tokenizer.batch_decode(generated, skip_special_tokens=skip_special_tokens, **others)


def _with_room(texts: list[str], mark: str, widths: Iterator[int]) -> list[str]:
    """Each placeholder is repeated for as many tokens as its item has."""
    return [re.sub(re.escape(mark), lambda _: mark * next(widths), text) for text in texts]


def _flat(given: Any) -> list[Any]:
    if isinstance(given, list | tuple):
        return [entry for inner in given for entry in _flat(inner)]
    return [] if given is None else [given]


def _prepared(given: list[Any], tower: Tower, rate: int | None) -> dict[str, Any]:
    encoder = tower.encoder
    try:
        items = [_clip(own, encoder, rate) if encoder.modality == AUDIO else _image(own) for own in given]
    except BadSample as bad:
        raise ValueError(str(bad)) from None
    sizes = [(len(item), encoder.rate) if encoder.modality == AUDIO else item.size for item in items]
    grids = [encoder.patches(*size) for size in sizes]
    return {"inputs": encoder.prepare(items), "grids": grids, "rows": list(map(tower.projector.rows, grids))}


def _location(given: Any) -> str:
    return locate(reference_of(os.fspath(given) if isinstance(given, os.PathLike) else given) or "", Path.cwd())


def _image(given: Any) -> Any:
    if isinstance(given, str | os.PathLike | dict):
        return read_image(_location(given))
    return as_shown(given if isinstance(given, PIL.Image.Image) else PIL.Image.fromarray(np.asarray(given)))


def _clip(given: Any, encoder: EncoderBlueprint, rate: int | None) -> Any:
    if not isinstance(given, str | os.PathLike | dict):
        given = {"array": given, "sampling_rate": rate or encoder.rate}
    if isinstance(given, dict) and "array" in given:
        given = given | {"array": np.asarray(given["array"]).tolist()}
    location = _location(given)
    return read_clip(location, clip_size(location), encoder.rate)


AutoProcessor.register(MotleyConfig, MotleyProcessor, exist_ok=True)
