"""A model's own processor, asked for a medium's layout at indexing and for a sample's inputs in training.

The index holds ids and no text. So the processor is only ever given media, each between two end tokens that stand for
the text around it. What it returns for each token, such as token types, is then stretched over the real sample.
"""

import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from transformers.video_utils import VideoMetadata

from motley.errors import first_line
from motley.models.llm.inputs import ModelInputs
from motley.models.vlms.published import Frames
from motley.schedule.media_layout import IMAGE, VIDEO, MediaLayout, MediaSize, MediaTokens, Piece

# A processor takes all of a video's frames at once. Together they keep at most so many pixels: 32 frames of 1080p.
VIDEO_PIXELS = 2**26
PROBE_SIDE = 224  # pixels
NOT_FOR_THE_MODEL = ("labels", "video_metadata")

Planned = tuple[MediaSize, Frames | None]  # a medium's size, and of a video the frames that are taken


class Medium(NamedTuple):
    """An image or a video, as the processor takes it."""

    kind: str
    pixels: PIL.Image.Image | Tensor  # a video's are [frames, 3, height, width], in bytes
    metadata: VideoMetadata | None = None

    @staticmethod
    def of(size: MediaSize, pixels: PIL.Image.Image | Tensor, frames: Frames | None) -> "Medium":
        if frames is None:
            return Medium(size.kind, pixels)
        duration = size.frame_count / frames.fps
        metadata = VideoMetadata(
            size.frame_count, frames.fps, size.width, size.height, duration=duration, frames_indices=frames.numbers
        )
        return Medium(size.kind, pixels, metadata)

    @staticmethod
    def blank(size: MediaSize, frames: Frames | None = None, device: str = "cpu") -> "Medium":
        """On the meta device it takes neither time nor memory to process, but not every processor can do that."""
        if frames is None and device == "cpu":
            return Medium.of(size, PIL.Image.new("RGB", (size.width, size.height)), frames)
        count = (len(frames.numbers),) if frames else ()
        width, height = frame_size(size.width, size.height, *count) if frames else (size.width, size.height)
        return Medium.of(size, torch.zeros((*count, 3, height, width), dtype=torch.uint8, device=device), frames)


class _Run(NamedTuple):
    """Media with no token between them. Llama 3.2's text attends to all of those, but else only to the last."""

    start: int  # in the sample
    stop: int
    media: list[Medium]


def _runs(spans: Sequence[tuple[int, int]], media: Sequence[Medium]) -> list[_Run]:
    runs: list[_Run] = []
    for (start, stop), medium in zip(spans, media, strict=True):
        if runs and runs[-1].stop == start:
            runs[-1] = _Run(runs[-1].start, stop, [*runs[-1].media, medium])
        else:
            runs.append(_Run(start, stop, [medium]))
    return runs


def frame_size(width: int, height: int, frames: int) -> tuple[int, int]:
    """The size at which the processor gets each of so many frames."""
    scale = min(math.sqrt(VIDEO_PIXELS / (width * height * frames)), 1.0)
    return max(int(width * scale), 1), max(int(height * scale), 1)


class Processing:
    """Its methods raise ValueError for media that the processor does not take."""

    def __init__(self, processor: Any, feature_ids: Sequence[int]) -> None:
        """`feature_ids` are the tokens in whose place the model's config says that features go."""
        self.processor = processor
        self.media_tokens: dict[str, MediaTokens] = {}
        self._feature_ids = feature_ids
        self._gap = processor.tokenizer.eos_token or processor.tokenizer.pad_token
        self._gap_id = self._id_of(self._gap)
        self._needs_pixels: set[frozenset[str]] = set()  # the kinds of media that fail on the meta device
        self._added_ids = set(processor.tokenizer.added_tokens_decoder)

        picture = Medium.blank(MediaSize(IMAGE, PROBE_SIDE, PROBE_SIDE))
        self.learn(picture)
        self._token_axes = _axes_that_differ(self._process([[picture]]), self._process([[picture], []]))
        self._text_outputs: dict[str, Any] = {"input_ids": torch.tensor([[self._gap_id]])}
        with suppress(ValueError):  # some processors insist on an image
            self._text_outputs = self._process([])

    def learn(self, medium: Medium) -> None:
        """Finds out from an example how the template writes this kind of media, and which token takes its features."""
        kind = medium.kind
        self.media_tokens[kind] = self._template_tokens(kind)
        try:
            (expansion,) = self._expansions(self._process([[medium]]), 1)
        except ValueError:
            del self.media_tokens[kind]
            raise
        named = [token for token in expansion if token in self._feature_ids]
        [(feature, _)] = Counter(named or expansion).most_common(1)
        self.media_tokens[kind] = self.media_tokens[kind]._replace(feature=self._decode([feature]))

    def layouts(self, media: Sequence[Planned]) -> list[MediaLayout]:
        """Of one sample's media."""
        expansions = self._expansions(self._process_blanks(media), len(media))
        return [self._layout(expansion, *medium) for expansion, medium in zip(expansions, media, strict=True)]

    def _layout(self, expansion: list[int], size: MediaSize, frames: Frames | None) -> MediaLayout:
        """One piece from the medium's first feature to its last. The tokens in between are left to training."""
        start, stop = self._feature_span(expansion, size.kind)
        before, after = self._decode(expansion[:start]), self._decode(expansion[stop:])
        tokens = self.media_tokens[size.kind]
        keeps_markers = before.startswith(tokens.before) and after.endswith(tokens.after)
        if keeps_markers:
            before, after = before.removeprefix(tokens.before), after.removesuffix(tokens.after)
        piece = Piece((1, stop - start), tuple(frames.numbers) if frames else ())
        return MediaLayout((before, piece, after), replaces_markers=not keeps_markers)

    def count_features(self, size: MediaSize) -> int:
        """Of an image."""
        (expansion,) = self._expansions(self._process_blanks([(size, None)]), 1)
        return expansion.count(self._id_of(self.media_tokens[size.kind].repeated))

    def model_inputs(self, ids: np.ndarray, spans: Sequence[tuple[int, int]], media: Sequence[Medium]) -> ModelInputs:
        """The arguments of the model's forward pass for a sample. `spans` are the tokens that its media take."""
        runs = _runs(spans, media)
        outputs = self._process([run.media for run in runs]) if runs else self._text_outputs
        processed_ids = np.asarray(outputs["input_ids"][0])
        gaps = self._gaps(outputs, len(runs))
        origins = np.full(len(ids), gaps[0])  # for each of the sample's tokens, the processed one that it is like
        filled_ids = ids.astype(np.int64)
        for (start, stop, run_media), (gap, next_gap) in zip(runs, pairwise(gaps), strict=True):
            expansion = processed_ids[gap + 1 : next_gap].tolist()
            first, _ = self._feature_span(expansion, run_media[0].kind)
            _, last = self._feature_span(expansion, run_media[-1].kind)
            what = f"one {run_media[0].kind}" if len(run_media) == 1 else f"{len(run_media)} media in a row"
            if last - first != stop - start:
                raise ValueError(
                    f"it gives {what} {last - first:,} tokens, but gave {stop - start:,} at indexing. "
                    "That must follow from the sizes of the sample's media alone"
                )
            filled_ids[start:stop] = expansion[first:last]
            markers_before = _shared_length(ids[:start][::-1], expansion[:first][::-1])
            markers_after = _shared_length(ids[stop:], expansion[last:])
            # Plain text at either end may have joined the sample's own text in other tokens.
            unmatched = expansion[: first - markers_before] + expansion[last + markers_after :]
            if any(self._is_marker(token) for token in unmatched):
                raise ValueError(f"it puts other markers around {what} than it did at indexing")
            origins[stop:] = next_gap
            own = np.arange(start - markers_before, stop + markers_after)
            origins[own] = own - start + gap + 1 + first

        inputs = dict(outputs)
        for name, axis in self._token_axes.items():
            if name in inputs:
                inputs[name] = inputs[name].index_select(axis, torch.from_numpy(origins))
        return inputs | {"input_ids": torch.from_numpy(filled_ids)[None]}

    def _process_blanks(self, media: Sequence[Planned]) -> dict[str, Any]:
        kinds = frozenset(size.kind for size, _ in media)
        if kinds not in self._needs_pixels:
            with suppress(ValueError):
                return self._process([[Medium.blank(size, frames, "meta")] for size, frames in media])
        outputs = self._process([[Medium.blank(size, frames)] for size, frames in media])
        self._needs_pixels.add(kinds)
        return outputs

    def _process(self, runs: Sequence[Sequence[Medium]]) -> dict[str, Any]:
        """The processor's outputs for these runs of media, with an end token before, between and behind them."""
        written = ("".join(self.media_tokens[medium.kind].spelled for medium in run) for run in runs)
        text = self._gap.join(["", *written, ""]) if runs else self._gap
        media = [medium for run in runs for medium in run]
        arguments: dict[str, Any] = {}
        if images := [medium.pixels for medium in media if medium.kind == IMAGE]:
            arguments["images"] = [images]
        if videos := [medium for medium in media if medium.kind == VIDEO]:
            arguments["videos"] = [[video.pixels for video in videos]]
            arguments["video_metadata"] = [video.metadata for video in videos]
            arguments["do_sample_frames"] = False
        try:
            outputs = self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **arguments)
        except Exception as error:  # each model's processor fails in ways of its own
            raise ValueError(first_line(error)) from None
        return {name: value for name, value in outputs.items() if name not in NOT_FOR_THE_MODEL}

    def _gaps(self, outputs: dict[str, Any], runs: int) -> list[int]:
        """Where the tokens stand that are in place of text."""
        gaps = np.flatnonzero(np.asarray(outputs["input_ids"][0]) == self._gap_id).tolist()
        if len(gaps) != runs + 1:
            raise ValueError("it rewrites the text around its media")
        return gaps

    def _expansions(self, outputs: dict[str, Any], media: int) -> list[list[int]]:
        """The ids that each medium has become."""
        ids = outputs["input_ids"][0].tolist()
        return [ids[gap + 1 : next_gap] for gap, next_gap in pairwise(self._gaps(outputs, media))]

    def _feature_span(self, expansion: list[int], kind: str) -> tuple[int, int]:
        feature = self._id_of(self.media_tokens[kind].repeated)
        if feature not in expansion:
            raise ValueError(f"it gives this {kind} no tokens")
        return expansion.index(feature), len(expansion) - expansion[::-1].index(feature)

    def _template_tokens(self, kind: str) -> MediaTokens:
        """The placeholder, with the markers that the template puts directly around it."""
        placeholder = getattr(self.processor, f"{kind}_token", None)
        written = self._written_for(kind)
        if placeholder is None and kind == IMAGE:
            placeholder = next((self._decode([token]) for token in written if self._is_marker(token)), None)
        if placeholder is None:
            raise ValueError(f"it has no token for an {kind}" if kind == IMAGE else f"it has no token for a {kind}")
        placeholder = str(placeholder)  # some are AddedToken
        if self._id_of(placeholder) not in written:
            return MediaTokens(placeholder)
        place = written.index(self._id_of(placeholder))
        before = list(takewhile(self._is_marker, written[:place][::-1]))[::-1]
        after = list(takewhile(self._is_marker, written[place + 1 :]))
        return MediaTokens(placeholder, self._decode(before), self._decode(after))

    def _written_for(self, kind: str) -> list[int]:
        """The ids that a prompt gains by a medium of this kind."""

        def prompt(*parts: dict[str, str]) -> list[int]:
            turn = {"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}
            text = self.processor.apply_chat_template([turn], add_generation_prompt=True)
            return self.processor.tokenizer.encode(text, add_special_tokens=False)

        try:
            without, with_medium = prompt(), prompt({"type": kind})
        except Exception:  # a template is a program. If it takes no such part, the placeholder is written for it
            return []
        start = _shared_length(without, with_medium)
        end = _shared_length(without[start:][::-1], with_medium[start:][::-1])
        return with_medium[start : len(with_medium) - end]

    def _is_marker(self, token: int) -> bool:
        return token in self._added_ids and not self._decode([token]).isspace()

    def _id_of(self, token: str) -> int:
        return self.processor.tokenizer.convert_tokens_to_ids(token)

    def _decode(self, ids: list[int]) -> str:
        """Behind another token, since some tokenizers drop a space at the start."""
        backend = self.processor.tokenizer.backend_tokenizer
        return backend.decode([self._gap_id, *ids], skip_special_tokens=False).removeprefix(self._gap)


def _shared_length(one: Sequence[int] | np.ndarray, other: Sequence[int]) -> int:
    """Of the beginning that both have."""
    return len(os.path.commonprefix([list(one[: len(other)]), list(other)]))  # noqa: RUF071


def _axes_that_differ(outputs: dict[str, Any], longer: dict[str, Any]) -> dict[str, int]:
    """Of the outputs that have an entry for each token, the axis of the tokens."""
    axes = {}
    for name, value in outputs.items():
        if isinstance(value, Tensor) and value.shape != longer[name].shape:
            axes[name] = _shared_length(value.shape, longer[name].shape)
    return axes
