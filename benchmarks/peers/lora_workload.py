"""The frozen workloads of fine-tuning on one card: LoRA of rank 16 on all linear layers of Qwen2.5-7B's shape."""

import random

from transformers import Qwen2Config

from workloads import WARMUP_STEPS, Sample

QWEN25_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}
LORA_RANK, LORA_ALPHA = 16, 32
STEPS = WARMUP_STEPS + 4
DOCUMENT = 4096  # tokens
DOCUMENTS_PER_STEP = 8
CHATS_PER_STEP = 32
SHORTEST_CHAT, LONGEST_CHAT = 100, 2000


def config_7b() -> Qwen2Config:
    return Qwen2Config(**QWEN25_7B)


def document_step(step: int) -> list[Sample]:
    """All of a document is supervised."""
    return [Sample(0, DOCUMENT, 1000 * step + at) for at in range(DOCUMENTS_PER_STEP)]


def chat_step(step: int) -> list[Sample]:
    """Their lengths are uniform, and the end of each is supervised."""
    rng = random.Random(f"chats-{step}")
    return [Sample(0, rng.randint(SHORTEST_CHAT, LONGEST_CHAT), rng.getrandbits(31)) for _ in range(CHATS_PER_STEP)]
