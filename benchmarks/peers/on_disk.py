"""The workloads' tokenizer, processor, photographs and videos as files, for the trainers that read files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import av
import numpy as np
import PIL.Image
from dpo_workload import Pair
from sklearn.datasets import load_sample_images
from tokenizers import pre_tokenizers
from transformers import Qwen2Tokenizer, Qwen2VLImageProcessor, Qwen3VLConfig, Qwen3VLProcessor, Qwen3VLVideoProcessor
from vlm_workload import MARKERS, VIDEO_BIT_RATE, VIDEO_FPS, VIDEO_SIZE, Photo, VlmSample

END = "<|endoftext|>"
# A word is a token and the templates add only the end mark and the media's markers, so each sample has exactly the
# workload's counts.
TEMPLATE = "{% for m in messages %}{{ m['content'] }}{{ eos_token if m['role'] == 'assistant' }}{% endfor %}"
VLM_TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token if m.role == 'assistant' }}{% endfor %}"
)
GRAIN = 6  # the most that noise adds to a value of a video's frame


def word_tokenizer(size: int) -> tuple[Qwen2Tokenizer, list[str]]:
    """Byte-level BPE of this size, and its words: a space and up to four letters, one token each."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spellings = ("".join(letters) for length in range(1, 5) for letters in product(ascii_lowercase, repeat=length))
    words = list(islice(spellings, size - len(alphabet) - 1))
    vocabulary = {token: at for at, token in enumerate([*alphabet, *(f"Ġ{word}" for word in words), END])}
    merges = [(f"Ġ{word[:-1]}", word[-1]) for word in words]
    return Qwen2Tokenizer(vocab=vocabulary, merges=merges, chat_template=TEMPLATE), [f" {word}" for word in words]


def write_vlm(folder: Path, config: Qwen3VLConfig) -> list[str]:
    """A model's folder without weights, with the published processor's settings. Returns its tokenizer's words."""
    tokenizer, words = word_tokenizer(config.text_config.vocab_size - len(MARKERS))
    tokenizer.add_special_tokens({"extra_special_tokens": list(MARKERS.values())})
    pixels = {"patch_size": config.vision_config.patch_size, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images = Qwen2VLImageProcessor(size={"shortest_edge": 2**16, "longest_edge": 2**24}, **pixels)
    videos = Qwen3VLVideoProcessor(size={"shortest_edge": 2**12, "longest_edge": 3 * 2**23}, **pixels)
    Qwen3VLProcessor(images, tokenizer, videos, VLM_TEMPLATE).save_pretrained(folder)
    config.save_pretrained(folder)
    return words


def write_rows(folder: Path, samples: Sequence[VlmSample], words: Sequence[str]) -> list[dict[str, Any]]:
    """Writes the samples' media, and returns the samples as rows of prompt and completion."""
    photos = {photo for sample in samples for photo in sample.photos}
    lengths = {sample.video_seconds for sample in samples if sample.video_seconds}
    with ThreadPoolExecutor() as pool:
        photo_files = pool.map(lambda photo: _write_photo(folder, photo), photos)
        video_files = pool.map(lambda seconds: _write_video(folder, seconds), lengths)
        photo_file = dict(zip(photos, photo_files, strict=True))
        video_file = dict(zip(lengths, video_files, strict=True))

    rows = []
    for sample in samples:
        text = [words[at] for at in np.random.default_rng(sample.seed).integers(len(words), size=sample.text - 1)]
        asked = sample.text - sample.supervised
        row = {
            "prompt": [{"role": "user", "content": "".join(text[:asked])}],
            "completion": [{"role": "assistant", "content": "".join(text[asked:])}],
            "images": [photo_file[photo] for photo in sample.photos],
        }
        if sample.video_seconds:
            row["videos"] = [video_file[sample.video_seconds]]
        rows.append(row)
    return rows


def write_pairs(folder: Path, pairs: Sequence[Pair], words: Sequence[str]) -> list[dict[str, Any]]:
    """The same for pairs, as rows with a chosen and a rejected answer."""
    rows = write_rows(folder, [pair.chosen for pair in pairs], words)
    for pair, row in zip(pairs, rows, strict=True):
        numbers = np.random.default_rng(pair.chosen.seed + 1).integers(len(words), size=pair.rejected - 1)
        row["chosen"] = row.pop("completion")
        row["rejected"] = [{"role": "assistant", "content": "".join(words[at] for at in numbers)}]
    return rows


@cache
def _originals() -> list[PIL.Image.Image]:
    """scikit-learn's two sample photographs."""
    return [PIL.Image.fromarray(pixels) for pixels in load_sample_images().images]


def _write_photo(folder: Path, photo: Photo) -> str:
    width, height = photo.size
    file = folder / f"{width}x{height}.jpg"
    _originals()[width % 2].resize(photo.size).save(file, quality=92)
    return str(file)


def _write_video(folder: Path, seconds: int) -> str:
    """A grainy pan across a photograph, with x264's default distance between key frames."""
    width, height = VIDEO_SIZE
    frames = seconds * VIDEO_FPS
    scene = np.minimum(np.asarray(_originals()[0].resize((width + 2 * frames, height + frames))), 255 - GRAIN)
    grains = np.random.default_rng(seconds).integers(GRAIN + 1, size=(7, height, width, 3), dtype=np.uint8)
    file = folder / f"{seconds}s.mp4"
    with av.open(file, "w") as container:
        stream = container.add_stream("libx264", VIDEO_FPS, {"preset": "veryfast"}, width=width, height=height)
        stream.codec_context.bit_rate = VIDEO_BIT_RATE
        for number in range(frames):
            view = scene[number : number + height, 2 * number : 2 * number + width]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view + grains[number % len(grains)], "rgb24")))
        container.mux(stream.encode())
    return str(file)
