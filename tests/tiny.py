"""Small models with random weights, and ragged data for them. Nothing here needs the network."""

import json
import random
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SENTENCE = "the a red blue small large cat dog bird sits runs on under near tree house river what is this and why"
WORDS = SENTENCE.split()
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
VOCABULARY = 331  # odd, so that no split of it is even
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 70,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": 2,
    "pad_token_id": None,
}
VISION = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 16, "patch_size": 4}
ENCODERS = {
    "siglip": ("SiglipVisionConfig", "SiglipImageProcessor"),
    "clip": ("CLIPVisionConfig", "CLIPImageProcessor"),
    "dinov2": ("Dinov2Config", "BitImageProcessor"),
    "vit": ("ViTConfig", "ViTImageProcessor"),
    "radio": ("RadioConfig", "CLIPImageProcessor"),
}
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2}
QWEN3_5 = {
    **TEXT,
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 4},
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 0.5,
    },
    "rms_norm_eps": 1e-2,  # a head whose result is nearly zero would have its rounding magnified by its norm
}
QWEN3_5_KERNELS = {  # the published models' heads, which take the Triton kernels
    **{"linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    **{"head_dim": 256, "num_attention_heads": 4, "num_key_value_heads": 2},
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "initializer_range": 0.05,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
    },
}
OTHER_SIZES = {
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": {
        **{name: size for name, size in QWEN3_5.items() if name != "intermediate_size"},
        **{
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "shared_expert_intermediate_size": 20,
        },
    },
    "gpt2": {**TOKENS, "n_embd": 64, "n_layer": 2, "n_head": 4},
    "gemma2": {**TEXT, "head_dim": 16},
    "qwen3": {**TEXT, "head_dim": 16},
    "qwen3_moe": {**TEXT, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "mamba2": {
        **TOKENS,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_heads": 8,
        "head_dim": 8,
        "n_groups": 2,
        "state_size": 8,
        "chunk_size": 16,
    },
    "nemotron_h": {
        **{name: size for name, size in TEXT.items() if name != "num_hidden_layers"},
        **{"hybrid_override_pattern": "ME*-ME", "head_dim": 8, "chunk_size": 16},
        **{"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8},
        **{"n_routed_experts": 8, "num_experts_per_tok": 2, "routed_scaling_factor": 2.5},
        **{"moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 40},
    },
}


def tokenizer(template=CHATML, specials=("<|endoftext|>", "<|im_start|>", "<|im_end|>"), **named):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=list(specials), initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([SENTENCE, "user", "assistant"] * 2, trainer)
    named = {"eos_token": specials[-1], "unk_token": specials[0], "pad_token": specials[0], **named}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


def shaken(model):
    """Biases and norms start at 0 and 1, where a mistake with them would not show."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        for name, parameter in model.named_parameters():
            if name.endswith("linear_attn.A_log"):  # as drawn, its state would not outlast a token
                parameter -= 5
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer += 0.05 * torch.randn_like(buffer)
    return model


def llm(folder, kind="llama", **changes):
    torch.manual_seed(0)
    sizes = OTHER_SIZES.get(kind, TEXT)
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **changes})
    shaken(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def gemma3(folder):
    """With a tower as deep as its language model."""
    torch.manual_seed(0)
    text = {**TEXT, "num_hidden_layers": 2, "head_dim": 16}
    vision = {**VISION, "intermediate_size": 42}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    shaken(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    image_processor("siglip").save_pretrained(folder)
    return str(folder)


def qwen3_5(folder):
    torch.manual_seed(0)
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
    text = {**TEXT, **linear, "linear_value_head_dim": 8, "head_dim": 16}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 42, "num_heads": 4, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def image_processor(kind, size=16, pillow=False):
    square = {"height": size, "width": size}
    sizes = {"size": square} if kind in ("siglip", "vit") else {"size": {"shortest_edge": size}, "crop_size": square}
    name = ENCODERS[kind][1] + ("Pil" if pillow else "")
    return getattr(transformers, name)(**sizes, do_normalize=kind != "radio")


def encoder(folder, kind="siglip", **changes):
    torch.manual_seed(1)
    sizes = {**VISION, "intermediate_size": 42, "initializer_range": 0.1, **changes}
    if kind == "radio":  # one class token and no registers, or it would not fit the stock classes
        sizes = {"max_img_size": 32, "num_cls_tokens": 1, "num_registers": 0, "summary_idxs": [0], **sizes}
    config = getattr(transformers, ENCODERS[kind][0])(**sizes)
    shaken(transformers.AutoModel.from_config(config)).save_pretrained(folder)
    image_processor(kind).save_pretrained(folder)
    return str(folder)


AUDIO = {
    "whisper": {  # hears 0.6 s at once
        **{"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 42, "init_std": 0.1},
        **{"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 8, "max_source_positions": 30},
        **{"vocab_size": 8, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 0},
    },
    "wav2vec2": {
        **{"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 42},
        **{"conv_dim": [8] * 7, "num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2},
        "initializer_range": 0.1,
    },
}
STABLE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}  # the large wav2vec2 models' layers


def audio_encoder(folder, kind="whisper", **changes):
    torch.manual_seed(2)
    config = transformers.AutoConfig.for_model(kind, **{**AUDIO[kind], **changes})
    shaken(transformers.AutoModel.from_config(config)).save_pretrained(folder)
    return str(folder)


def naflex(folder, kind="siglip2"):
    torch.manual_seed(1)
    sizes = {name: size for name, size in VISION.items() if name != "image_size"}
    config = transformers.Siglip2VisionConfig(**sizes, intermediate_size=42, num_patches=16)
    shaken(transformers.AutoModel.from_config(config)).save_pretrained(folder)
    transformers.Siglip2ImageProcessorPil(patch_size=4, max_num_patches=24).save_pretrained(folder)
    return str(folder)


def hiss(path, seed=0, seconds=0.3, rate=16_000):
    import soundfile

    soundfile.write(path, np.random.default_rng(seed).uniform(-0.5, 0.5, round(seconds * rate)), rate)
    return str(path)


def noise(path, seed=0, size=(20, 24)):
    PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)).save(path)
    return str(path)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_recipe(folder, values):
    (file := Path(folder) / "recipe.yaml").write_text(yaml.safe_dump(values))
    return file


def chat(*texts, **fields):
    """A row whose texts are spoken by the user and the assistant in turn."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)], **fields}


def ragged(folder, image_counts, seed=0, clip_counts=()):
    """A sample for each count of images, with one or two answers of very unequal lengths."""
    folder, rng, rows = Path(folder), random.Random(seed), []
    folder.mkdir(parents=True, exist_ok=True)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    for number, count in enumerate(image_counts):
        images = [f"{number}-{at}.png" for at in range(count)]
        for name in images:
            noise(folder / name, rng.getrandbits(30), (rng.randint(8, 30), rng.randint(8, 30)))
        later = rng.randint(0, count) if rng.random() < 0.4 else None
        texts = [words(3) + "<image>" * (count - (later or 0)) + words(6), words(rng.choice([1, 4, 30]))]
        texts += [] if later is None else ["<image>" * later + words(4), words(8)]
        rows.append(chat(*texts, images=images))
    for number, count in enumerate(clip_counts):
        rows[number]["audios"] = [f"{number}-{at}.wav" for at in range(count)]
        for name in rows[number]["audios"]:
            hiss(folder / name, rng.getrandbits(30), rng.uniform(0.01, 0.9), rng.choice([8000, 16_000, 44_100]))
    return write_rows(folder / "data.jsonl", rows)


# Three steps of 6, 6 and 2 samples. In the first, one sample has most images, so some replicas see only text;
# the second has no image; the third has fewer samples than most layouts have replicas.
IMAGE_COUNTS = [5, 0, 1, 0, 2, 0, *[0] * 6, 1, 3]
# With those images, the first step has samples with either, both and neither; the second only clips; the third none.
CLIP_COUNTS = [1, 2, 0, 0, 1, 0, 0, 3, 0, 1, 0, 0, 0, 0]


def recipe(llm, encoder, data, output, **train):
    values = {
        "llm": {"model": llm},
        "data": {"train": data, "shuffle": False, "workers": 0},
        "train": {"batch_size": 6, "micro_tokens": 120, "lr": 1e-3, "tensorboard": False, "device": "cpu", **train},
        "output": str(output),
    }
    return {"encoders": {"image": {"model": encoder, "train": "full"}}, **values} if encoder else values
