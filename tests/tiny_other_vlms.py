"""Vision-language models of no family of Motley's, small and with random weights, each with its real processor."""

import torch
import transformers
from tokenizers import processors

from tests import tiny, tiny_vlms
from tests.tiny_vlms import SIGLIP, template

TEXT = {**tiny_vlms.TEXT, "num_hidden_layers": 2}
# As InternVL's own does, it writes a line break behind each medium.
INTERNVL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}{{ '<IMG_CONTEXT>\n' }}"
    "{% elif part.type == 'video' %}{{ '<video>\n' }}{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer_of(start, end, others=(), **named):
    """It puts `start` before every text. `named` are the tokens that a processor asks it for."""
    tokenizer = tiny.tokenizer(None, ("<pad>", start, end), bos_token=start, extra_special_tokens=named)
    tokenizer.add_tokens(list(others), special_tokens=True)
    tokenizer.add_tokens(["\n\n\n", "\n\n"])  # so that a marker's line breaks join those of the text
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, tokenizer.bos_token_id)]
    )
    return tokenizer


def saved(folder, config, processor):
    torch.manual_seed(0)
    model = tiny.shaken(transformers.AutoModelForImageTextToText.from_config(config))
    for name, weight in model.named_parameters():
        if name.endswith(("mm_input_projection_weight", "position_embedding_table")):
            weight.data.normal_(std=0.1)  # Gemma's start as all zeros and all ones, which makes all patches alike
        if name.endswith("k_norm.weight") and config.model_type == "gemma4":
            weight.data *= 0.25  # its attention has no other scale, and a nearly one-hot softmax magnifies rounding
        if name.endswith("A_log"):
            weight.data.fill_(-3.0)  # with a quick decay, its gradient would be little more than rounding
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def gemma3(folder, kind="gemma3", **changes):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = tokenizer_of("<bos>", "<end_of_turn>", ["<start_of_turn>"], **named)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
    config = transformers.Gemma3Config(
        text_config={**TEXT, **layers, **changes},
        vision_config={**SIGLIP, "vision_use_head": False},
        mm_tokens_per_image=4,
        initializer_range=0.1,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()},
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, template("gemma3"), image_seq_length=4)
    return saved(folder, config, processor)


def gemma4(folder, kind="gemma4", **changes):
    """With embeddings for each layer, layers that share keys and values, and a tower for audio."""
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = tokenizer_of("<bos>", "<turn|>", ["<|turn>", "<|video|>", "<|think|>"], **named)
    text = {
        **{**TEXT, "num_hidden_layers": 4, "num_kv_shared_layers": 2, "pad_token_id": 0, "global_head_dim": 16},
        **{"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 100},
        **{"vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 5.0},
        **{"use_bidirectional_attention": "vision", "initializer_range": 0.02},
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    vision = {"hidden_size": 16, "intermediate_size": 18, "num_hidden_layers": 2, "patch_size": 2, **heads}
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8}
    names = ("boi", "eoi", "image", "audio")
    config = transformers.Gemma4Config(
        text_config=text | changes,
        vision_config={**vision, "pooling_kernel_size": 2, "position_embedding_size": 64, "use_clipped_linears": True},
        audio_config={**audio, "subsampling_conv_channels": [4, 2]},
        video_token_id=tokenizer.convert_tokens_to_ids("<|video|>"),
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(named[f"{name}_token"]) for name in names},
    )
    patches = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(**patches),
        tokenizer,
        transformers.Gemma4VideoProcessor(num_frames=3, **patches),
        template("gemma4"),
    )
    return saved(folder, config, processor)


def internvl(folder, kind="internvl", **changes):
    named = {"start_image_token": "<img>", "end_image_token": "</img>"}
    named |= {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
    tokenizer = tiny.tokenizer(None, extra_special_tokens=named)
    config = transformers.InternVLConfig(
        text_config={"model_type": "qwen2", **TEXT, **changes},
        vision_config=SIGLIP,
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    size = {"height": 16, "width": 16}
    images = transformers.GotOcr2ImageProcessor(size=size, max_patches=4)
    videos = transformers.InternVLVideoProcessor(size=size, do_sample_frames=True, num_frames=3)
    return saved(folder, config, transformers.InternVLProcessor(images, tokenizer, videos, 4, INTERNVL_TEMPLATE))


def mistral3(folder, kind="mistral3", **changes):
    marks = ["[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer = tokenizer_of("<s>", "</s>", marks)
    config = transformers.Mistral3Config(
        text_config={"model_type": "mistral", **TEXT, **changes},
        vision_config={"model_type": "pixtral", **SIGLIP, "image_size": 32},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    images = transformers.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4)
    # Its default system prompt is some 2,000 of this tokenizer's tokens.
    short = "{%- if messages[0].role != 'system' %}{% set messages = [{'role': 'system', 'content': 'a'}] + messages %}"
    chat_template = short + "{% endif -%}" + template("mistral_medium_3_5")
    return saved(folder, config, transformers.PixtralProcessor(images, tokenizer, 4, 2, chat_template))


def llava_onevision(folder, kind="llava_onevision", **changes):
    """It cuts an image into tiles only if the sample has no other."""
    tokenizer = tiny_vlms.tokenizer_with("<image>", "<video>")
    grids = [[16, 32], [32, 16], [32, 32]]
    config = transformers.LlavaOnevisionConfig(
        text_config={"model_type": "qwen2", **TEXT, **changes},
        vision_config={"model_type": "siglip_vision_model", **SIGLIP, "vision_use_head": False},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
        image_grid_pinpoints=grids,
    )
    size = {"height": 16, "width": 16}
    processor = transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=grids),
        tokenizer,
        transformers.LlavaOnevisionVideoProcessor(size=size),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=tiny_vlms.PARTS_ONLY,
    )
    return saved(folder, config, processor)


def mllama(folder, kind="mllama", **changes):
    """Its text attends to images in layers of their own, which a sample without one skips."""
    tokenizer = tokenizer_of("<|begin_of_text|>", "<|im_end|>", ["<|im_start|>", "<|image|>", "<|python_tag|>"])
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    vision = {**sizes, "attention_heads": 4, "intermediate_size": 42, "image_size": 16, "patch_size": 4}
    text = {**TEXT, "num_hidden_layers": 3, "cross_attention_layers": [1], "pad_token_id": 0, "bos_token_id": 1}
    config = transformers.MllamaConfig(
        text_config={**text, "head_dim": 8, **changes},
        vision_config={**vision, "vision_output_dim": 64},
        image_token_index=tokenizer.convert_tokens_to_ids("<|image|>"),
    )
    chat_template = "{{ bos_token }}" + tiny_vlms.IMAGES_FIRST.replace("<image>", "<|image|>")
    images = transformers.MllamaImageProcessor(size={"height": 16, "width": 16})
    return saved(folder, config, transformers.MllamaProcessor(images, tokenizer, chat_template))


MAKERS = {
    "llava_onevision": llava_onevision,
    "mllama": mllama,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "internvl": internvl,
    "mistral3": mistral3,
    "qwen3_5": tiny_vlms.qwen3_5,  # with positions on three axes and a recurrent state, once its family is taken away
}
WITH_VIDEO = ("gemma4", "internvl", "qwen3_5")
