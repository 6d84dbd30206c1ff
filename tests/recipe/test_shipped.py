"""The recipes under `recipes/` fit the hardware that they name. Configs of the same shapes stand in for the hub."""

from pathlib import Path

import pytest
import transformers

from motley import recipe as recipes
from motley.engine.auto_layout import Planning
from motley.engine.job import Job
from motley.engine.logging.reporter import Silent
from motley.hardware.machine import read_hardware
from motley.parallel.sharding import check_layouts
from motley.planner.search.search import Search
from motley.schedule.topology import arrange
from tests import tiny, tiny_vlms

FOLDER = Path(__file__).parents[2] / "recipes"


def sizes(width, layers, heads, inner, **more):
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": inner,
        **more,
    }


SHAPES = {
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", sizes(3584, 28, 28, 18944, num_key_value_heads=4, vocab_size=152064)),
    "Qwen/Qwen3-1.7B": ("qwen3", sizes(2048, 28, 16, 6144, num_key_value_heads=8, tie_word_embeddings=True)),
    "Qwen/Qwen3-8B": ("qwen3", sizes(4096, 36, 32, 12288, num_key_value_heads=8)),
    "Qwen/Qwen3-32B": ("qwen3", sizes(5120, 64, 64, 25600, num_key_value_heads=8)),
    "google/siglip-so400m-patch14-384": (
        "siglip_vision_model",
        sizes(1152, 27, 16, 4304, image_size=384, patch_size=14),
    ),
    "google/siglip-so400m-patch14-224": ("siglip_vision_model", sizes(1152, 27, 16, 4304, patch_size=14)),
    "google/siglip2-so400m-patch16-naflex": ("siglip2_vision_model", sizes(1152, 27, 16, 4304)),
    "openai/whisper-large-v3": (
        "whisper",
        {
            "d_model": 1280,
            "encoder_layers": 32,
            "encoder_attention_heads": 20,
            "encoder_ffn_dim": 5120,
            "num_mel_bins": 128,
        },
    ),
}
PUBLISHED_VLMS = {  # with the sizes in which their language models differ from the defaults
    "Qwen/Qwen3.5-9B": ("qwen3_5", None),
    "Qwen/Qwen3.5-35B-A3B": ("qwen3_5_moe", None),
    "Qwen/Qwen3-VL-8B-Instruct": ("qwen3_vl", SHAPES["Qwen/Qwen3-8B"][1]),
}
JOBS = {  # GPUs, and the GiB of each. `tests/parallel` runs the hybrid reference.
    "llava-stage-1": (8, 79.2),
    "llava-stage-2": (8, 79.2),
    "lora-24gb": (1, 22.3),
    "nf4-32b": (1, 23.6),
    "nf4-32k": (1, 22.3),
    "vlm-8b-lora": (1, 22.3),
    "speech": (1, 22.3),
    "image-and-audio": (8, 79.2),
    "context-32k": (8, 79.2),
    "64-gpus": (64, 79.2),
    "qwen3.5-lora": (1, 39.4),
    "qwen3.5-16-gpus": (16, 79.2),
}


def write_qwen_vlm(folder, kind, text_sizes):
    tokenizer = tiny_vlms.tokenizer_with(*tiny_vlms.QWEN_TOKENS)
    config = transformers.AutoConfig.for_model(kind, text_config=text_sizes, **tiny_vlms.qwen_token_ids(tokenizer))
    config.vision_config.out_hidden_size = config.text_config.hidden_size
    config.save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size)
    videos = transformers.Qwen3VLVideoProcessor(image_mean=images.image_mean, image_std=images.image_std)
    transformers.Qwen3VLProcessor(images, tokenizer, videos, tiny_vlms.template("qwen3_vl")).save_pretrained(folder)


def stand_ins(recipe, folder):
    """Writes each model's config, and returns the overrides that name them."""
    if recipe.llm.model in PUBLISHED_VLMS:
        write_qwen_vlm(folder / "llm", *PUBLISHED_VLMS[recipe.llm.model])
        return [f"llm.model={folder / 'llm'}"]
    overrides = []
    for module, settings in recipe.modules().items():
        kind, shape = SHAPES[settings.model]
        transformers.AutoConfig.for_model(kind, **shape).save_pretrained(folder / module)
        overrides.append(f"{'' if module == 'llm' else 'encoders.'}{module}.model={folder / module}")
    tiny.tokenizer().save_pretrained(folder / "llm")
    return overrides


@pytest.mark.parametrize("name", sorted({file.stem for file in FOLDER.glob("*.yaml")} - {"hybrid-reference"}))
def test_a_recipe_fits_with_samples_of_its_greatest_length(name, tmp_path):
    written, (gpus, memory) = recipes.load(FOLDER / f"{name}.yaml"), JOBS[name]
    overrides = ["train.steps=1", *stand_ins(written, tmp_path)]
    media = {
        "image": tiny.noise(tmp_path / "a.png", size=(900, 1200)),
        "audio": tiny.hiss(tmp_path / "a.wav", seconds=20),
    }
    own = {kind: media[kind] for kind in written.encoders}
    greatest = written.data.max_length or 4096
    overrides.append(f"data.max_length={greatest}")
    rows = [tiny.chat("what", " cat" * (greatest >> shift), **own) for shift in (0, 2, 3, 4, 5)]
    loaded = recipes.load(written, [*overrides, f"data.train={tiny.write_rows(tmp_path / 'data.jsonl', rows)}"])

    (card := tmp_path / "card.yaml").write_text(f"like: h100\nmemory_gib: {memory}\n")
    planning = Planning.of(loaded, read_hardware(str(card)), Silent())
    assert planning.predictor.workload.longest == greatest
    if loaded.open_keys:
        assert Search(planning.predictor, gpus, planning.open_keys).least_excess() == 0
    else:
        check_layouts(planning.assembly, topology := arrange(planning.assembly.recipe, gpus))
        prediction = planning.predictor.predict(Job(planning.assembly, topology, planning.index).setup())
        assert prediction.fits(planning.hardware), prediction.peak_gib
