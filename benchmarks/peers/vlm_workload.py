"""The frozen workloads of a published vision-language model: Qwen3-VL-2B's shape, all of it trained."""

import math
import random
from dataclasses import dataclass

from transformers import AutoConfig, PreTrainedConfig

from workloads import text_length

TEXT = {
    "hidden_size": 2048,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 6144,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
TOWER = {
    "hidden_size": 1024,
    "depth": 24,
    "num_heads": 16,
    "intermediate_size": 4096,
    "deepstack_visual_indexes": [5, 11, 17],
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
MERGE = TOWER["spatial_merge_size"]
TOKEN_SIDE = TOWER["patch_size"] * MERGE  # in pixels
PATCH_VALUES = 3 * TOWER["temporal_patch_size"] * TOWER["patch_size"] ** 2
MARKERS = {  # by their names in the config. They are the vocabulary's last tokens
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}

# VLM: the number of a sample's photographs and the tokens of each are uniform.
SAMPLES_PER_STEP = 64
MOST_PHOTOS = 4
FEWEST_TOKENS, MOST_TOKENS = 64, 1024
ASPECT_RATIOS = (4 / 3, 3 / 2, 16 / 9, 1, 3 / 4, 2 / 3)

# VIDEO: a sample has one H.264 clip, of which the model's processor takes two frames a second.
VIDEO_SAMPLES_PER_STEP = 8
VIDEO_STEPS = 32  # twice as many as eight data workers prepare ahead
VIDEO_SECONDS = (4, 8, 12)
VIDEO_SIZE, VIDEO_FPS, VIDEO_BIT_RATE = (1280, 720), 30, 3_000_000
VIDEO_MAX_TOKENS = 512  # of a pair of frames


@dataclass(frozen=True)
class Photo:
    rows: int  # of tokens, as the next
    columns: int
    size: tuple[int, int]  # its file's width and height, which the processor has to round

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def patches(self) -> int:
        return self.tokens * MERGE**2


@dataclass(frozen=True)
class VlmSample:
    """Its media, each between two markers, and then its text, of which the last 60% is supervised."""

    photos: tuple[Photo, ...]
    text: int
    seed: int  # of its words
    video_seconds: int = 0

    @property
    def tokens(self) -> int:
        """Without a video's, which the processor decides."""
        return sum(photo.tokens + 2 for photo in self.photos) + self.text

    @property
    def supervised(self) -> int:
        return self.text * 3 // 5


def _photo(rng: random.Random) -> Photo:
    tokens = rng.randint(FEWEST_TOKENS, MOST_TOKENS)
    rows = round(math.sqrt(tokens / rng.choice(ASPECT_RATIOS)))
    columns = min(max(round(tokens / rows), math.ceil(FEWEST_TOKENS / rows)), MOST_TOKENS // rows)
    slack = TOKEN_SIDE // 2 - 1
    width, height = (count * TOKEN_SIDE + rng.randint(-slack, slack) for count in (columns, rows))
    return Photo(rows, columns, (width, height))


def vlm_step(step: int) -> list[VlmSample]:
    """The samples of one optimizer step."""
    rng = random.Random(f"vlm-{step}")
    samples = []
    for _ in range(SAMPLES_PER_STEP):
        photos = tuple(_photo(rng) for _ in range(rng.randint(0, MOST_PHOTOS)))
        samples.append(VlmSample(photos, text_length(rng), rng.getrandbits(31)))
    return samples


def video_step(step: int) -> list[VlmSample]:
    rng = random.Random(f"video-{step}")
    return [
        VlmSample((), text_length(rng), rng.getrandbits(31), rng.choice(VIDEO_SECONDS))
        for _ in range(VIDEO_SAMPLES_PER_STEP)
    ]


def vlm_config(text: dict = TEXT, tower: dict = TOWER, model_type: str = "qwen3_vl") -> PreTrainedConfig:
    first_marker = text["vocab_size"] - len(MARKERS)
    return AutoConfig.for_model(
        model_type,
        text_config={"rope_parameters": dict(ROPE), "use_cache": False, **text},
        vision_config={**tower, "out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=text["tie_word_embeddings"],
        **{name: first_marker + number for number, name in enumerate(MARKERS)},
    )


def vlm_flops(step: int) -> int:
    """Useful FLOPs of a step: no padding or recomputation, the head on supervised tokens only."""
    samples = vlm_step(step)
    photos = [photo for sample in samples for photo in sample.photos]
    tower_width, width = TOWER["hidden_size"], TEXT["hidden_size"]

    # Multiply-adds of one forward pass.
    stem = sum(photo.patches for photo in photos) * PATCH_VALUES * tower_width
    tower_linear = 4 * tower_width + 2 * TOWER["intermediate_size"]
    tower = TOWER["depth"] * tower_width * sum(p.patches * (tower_linear + 2 * p.patches) for p in photos)
    merged_width = tower_width * MERGE**2
    mergers = 1 + len(TOWER["deepstack_visual_indexes"])
    connector = mergers * sum(photo.tokens for photo in photos) * merged_width * (merged_width + width)
    q_width = TEXT["num_attention_heads"] * TEXT["head_dim"]
    kv_width = TEXT["num_key_value_heads"] * TEXT["head_dim"]
    linear = width * (2 * q_width + 2 * kv_width + 3 * TEXT["intermediate_size"])
    decoder = TEXT["num_hidden_layers"] * sum(s.tokens * (linear + q_width * (s.tokens + 1)) for s in samples)
    head = sum(sample.supervised for sample in samples) * width * TEXT["vocab_size"]
    return 4 * stem + 6 * (tower + connector + decoder + head)  # pixels need no gradient
