"""Published kinds of vision-language models, small and with random weights, each saved with its own processor.

Their chat templates are the real ones that the `trl` package installs.
"""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.videos import write

TEXT = {**tiny.TEXT, "vocab_size": 400, "head_dim": 16}
CHATML = ("<|endoftext|>", "<|im_start|>")
QWEN_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 42, "num_heads": 4, "patch_size": 4, "out_hidden_size": 64}
SIGLIP = {**tiny.VISION, "intermediate_size": 42, "initializer_range": 0.1}
# As Aya's does, it puts a turn's images before its text.
IMAGES_FIRST = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content if part.type == 'image' %}<image>{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As LLaVA-1.5's does, it takes only parts, and writes a line break behind each image.
PARTS_ONLY = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% for part in m.content | selectattr('type', 'equalto', 'image') %}<image>\n{% endfor %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_with(*tokens, end="<|im_end|>"):
    tokenizer = tiny.tokenizer(None, (*CHATML, end))
    tokenizer.add_special_tokens({"extra_special_tokens": list(tokens)})
    return tokenizer


def saved(folder, config, processor, model_class=transformers.AutoModelForImageTextToText):
    torch.manual_seed(0)
    tiny.shaken(model_class.from_config(config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def qwen_token_ids(tokenizer):
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True))


def qwen_images():
    return transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 128, "longest_edge": 1024})


def qwen3_processor(tokenizer):
    images = qwen_images()
    colours = {"image_mean": images.image_mean, "image_std": images.image_std}
    videos = transformers.Qwen3VLVideoProcessor(
        patch_size=4, size={"shortest_edge": 128, "longest_edge": 4096}, **colours
    )
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, template("qwen3_vl"))


def qwen3_vl(folder, kind="qwen3_vl", vision=None, **changes):
    tokenizer = tokenizer_with(*QWEN_TOKENS)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = {**TEXT, "rope_parameters": rope, **changes}
    if kind == "qwen3_vl_moe":
        text = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24, **text}
    sizes = {"depth": 4, "deepstack_visual_indexes": [0, 1, 2], "num_position_embeddings": 25, "initializer_range": 0.1}
    vision = {**QWEN_VISION, **sizes, **(vision or {})}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=kind == "qwen3_vl",
        **qwen_token_ids(tokenizer),
    )
    saved(folder, config, qwen3_processor(tokenizer))
    if kind == "qwen3_vl_moe":
        store_experts_as_published(Path(folder) / "model.safetensors")
    return str(folder)


def qwen3_5(folder, kind="qwen3_5", **changes):
    tokenizer = tokenizer_with(*QWEN_TOKENS)
    tied = {"tie_word_embeddings": kind == "qwen3_5"}  # published configs say it twice
    text = {**tiny.OTHER_SIZES[f"{kind}_text"], "vocab_size": 400, **tied, **changes}
    vision = {**QWEN_VISION, "depth": 2, "num_position_embeddings": 25, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, **tied, **qwen_token_ids(tokenizer)
    )
    return saved(folder, config, qwen3_processor(tokenizer))


def store_experts_as_published(file):
    """That is as [experts, inputs, outputs]."""
    weights = load_file(file)
    for key, weight in weights.items():
        if weight.ndim == 3 and (weight.shape[1] != 64 if key.endswith("gate_up_proj") else weight.shape[2] != 64):
            weights[key] = weight.transpose(1, 2).contiguous()
    save_file(weights, file, {"format": "pt"})


def qwen2_5_vl(folder, kind="qwen2_5_vl", **changes):
    tokenizer = tokenizer_with(*QWEN_TOKENS)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = {**tiny.TEXT, "vocab_size": 400, "rope_parameters": rope, **changes}
    windows = {"depth": 3, "window_size": 16, "fullatt_block_indexes": [1], "initializer_range": 0.1}
    vision = {**QWEN_VISION, **windows, "tokens_per_second": 25}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **qwen_token_ids(tokenizer))
    videos = transformers.Qwen2VLVideoProcessor(patch_size=4, size={"shortest_edge": 128, "longest_edge": 512})
    return saved(
        folder, config, transformers.Qwen2_5_VLProcessor(qwen_images(), tokenizer, videos, template("qwen2_5_vl"))
    )


def smolvlm(folder, kind="smolvlm", **changes):
    tags = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = tokenizer_with("<fake_token_around_image>", "<image>", "<global-img>", *tags, end="<end_of_utterance>")
    config = transformers.AutoConfig.for_model(
        kind,
        text_config={"model_type": "llama", **TEXT, **changes},
        vision_config=SIGLIP,
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    tile = {"max_image_size": {"longest_edge": 16}}
    if kind == "idefics3":
        images = transformers.Idefics3ImageProcessor(size={"longest_edge": 48}, **tile)
        return saved(folder, config, transformers.Idefics3Processor(images, tokenizer, 4, template("idefics3")))
    images = transformers.SmolVLMImageProcessor(size={"longest_edge": 32}, **tile)
    sampling = {"fps": 1, "max_frames": 4, "video_size": {"longest_edge": 16}}
    videos = transformers.SmolVLMVideoProcessor(video_sampling=sampling, **tile)
    return saved(folder, config, transformers.SmolVLMProcessor(images, tokenizer, videos, 4, template("smolvlm")))


def llava(folder, kind="llava", **changes):
    tokenizer = tokenizer_with("<image>")
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", **TEXT, **changes},
        vision_config={"model_type": "clip_vision_model", **SIGLIP},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    processor = transformers.LlavaProcessor(images, tokenizer, 4, "default", PARTS_ONLY, num_additional_image_tokens=1)
    return saved(folder, config, processor)


def aya_vision(folder, kind="aya_vision", **changes):
    markers = ("<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>", "<|IMG_LINE_BREAK|>")
    tokenizer = tokenizer_with(*markers)
    config = transformers.AyaVisionConfig(
        text_config={"model_type": "llama", **TEXT, "logit_scale": 1.0, **changes},
        vision_config={"model_type": "siglip_vision_model", **SIGLIP, "vision_use_head": False},
        image_token_index=tokenizer.convert_tokens_to_ids("<|IMG_PATCH|>"),
        downsample_factor=2,
    )
    images = transformers.GotOcr2ImageProcessor(size={"height": 16, "width": 16}, max_patches=4)
    processor = transformers.AyaVisionProcessor(
        images, tokenizer, patch_size=4, img_size=16, downsample_factor=2, chat_template=IMAGES_FIRST
    )
    return saved(folder, config, processor)


def nemotron_h_omni(folder, kind="nemotron_h_omni", **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("needs transformers 5.18")
    tokenizer = tokenizer_with("<image>", "<img>", "</img>", "<video>", "<so_embedding>")
    radio = {**SIGLIP, "max_img_size": 32, "num_cls_tokens": 2, "num_registers": 1, "summary_idxs": [0]}
    text = {**tiny.OTHER_SIZES["nemotron_h"], "vocab_size": 400, "num_nextn_predict_layers": 1, **changes}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config={"model_type": "nemotron_h", **text},
        vision_config={"model_type": "radio", **radio, "video_temporal_patch_size": 2},
        vision_hidden_size=32,
        projector_hidden_size=48,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    prefix = "NemotronH_Omni_Reasoning_V3"
    images = getattr(transformers, f"{prefix}ImageProcessor")(patch_size=4, min_num_patches=8, max_num_patches=40)
    videos = getattr(transformers, f"{prefix}VideoProcessor")(patch_size=4)
    sounds = transformers.WhisperFeatureExtractor()
    processor = getattr(transformers, f"{prefix}Processor")(images, videos, tokenizer, sounds, IMAGES_FIRST)
    return saved(folder, config, processor)


MAKERS = {
    "idefics3": smolvlm,
    "smolvlm": smolvlm,
    "qwen3_vl": qwen3_vl,
    "qwen3_vl_moe": qwen3_vl,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5,
    "qwen2_5_vl": qwen2_5_vl,
    "nemotron_h_omni": nemotron_h_omni,
    "llava": llava,
    "aya_vision": aya_vision,
}
WITH_VIDEO = ("smolvlm", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen2_5_vl")


def ragged_with_video(folder):
    """`tiny.ragged`, with videos of unlike sizes, rates and lengths: alone, beside images, and two in one sample."""
    file = Path(tiny.ragged(folder, tiny.IMAGE_COUNTS))
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    write(folder / "long.mp4", frames=47, fps=10, size=(48, 24))
    write(folder / "odd.mp4", frames=7, fps=3, size=(20, 36), seed=1)
    for number, names in {1: ["long.mp4"], 2: ["odd.mp4"], 12: ["odd.mp4", "long.mp4"]}.items():
        rows[number]["messages"][0]["content"] += " on <video>" * len(names) + "why"
        rows[number]["videos"] = names
    return tiny.write_rows(file, rows)
