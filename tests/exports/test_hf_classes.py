"""Exports that no stock class fits."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest
import soundfile
import torch
import transformers

import motley
from motley import MotleyError
from motley.engine.logging.reporter import Silent
from tests import tiny

BRISK = ["train.lr=1e-2", "train.steps=2"]
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def files(tmp_path):
    return tiny.noise(tmp_path / "a.png", size=(20, 45)), tiny.hiss(tmp_path / "a.wav", seconds=0.7, rate=44_100)


def ask(*media, text="why"):
    parts = [{"type": kind, kind: own} for kind, own in media]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


@pytest.mark.parametrize(
    ("eye", "seeing", "ear", "llm"),
    [
        ("dinov2", "max_tokens: 9, projector: {merge: 2}, train: lora", "whisper", "llama"),
        ("siglip", "max_tokens: 32, image_size: 12, feature_layer: 1", "wav2vec2", "nemotron_h"),
        ("siglip2", "train: full", "wav2vec2", "gpt2"),
        ("radio", "max_tokens: 20", "whisper", "mamba2"),
    ],
)
def test_the_auto_classes_answer_as_the_run_does(eye, seeing, ear, llm, both, shelf, files, tmp_path):
    overrides = [f"encoders.image={{model: {shelf.encoder(eye)}, {seeing}}}", f"llm.model={shelf.llm(llm)}"]
    overrides += [f"encoders.audio.model={shelf.encoder(ear)}", "encoders.audio.window=0.4"]
    run = motley.train(both, [*overrides, *BRISK], reporter=Silent())
    exported = motley.export(run, tmp_path / "export")
    assert exported.classes == ("MotleyForConditionalGeneration",) and exported.needs_motley
    assert exported.difference <= 1e-5

    model = transformers.AutoModelForMultimodalLM.from_pretrained(exported.folder)
    processor = transformers.AutoProcessor.from_pretrained(exported.folder)
    chats = [ask(("image", files[0]), ("audio", files[1])), ask(("audio", files[1]), text="what is this")]
    inputs = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=True, return_dict=True)
    tokens = model.generate(**inputs.to("cpu"), max_new_tokens=6)
    assert torch.equal(tokens[:, : inputs["input_ids"].shape[1]], inputs["input_ids"])
    answers = processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert [answer.strip() for answer in answers] == [
        motley.generate(run, "why", *files, max_new_tokens=6),
        motley.generate(run, "what is this", audio=files[1], max_new_tokens=6),
    ]


def test_it_loads_after_importing_motley_and_takes_media_from_memory(both, files, tmp_path):
    run = motley.train(both, BRISK, reporter=Silent())
    folder = motley.export(run, tmp_path / "export").folder
    script = (
        "import sys, motley; assert 'torch' not in sys.modules; import transformers;"
        "print(type(transformers.AutoProcessor.from_pretrained(sys.argv[1])).__name__,"
        "transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype='bfloat16').dtype)"
    )
    printed = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
    assert printed.stdout == "MotleyProcessor torch.bfloat16\n", printed.stderr

    pipeline = transformers.pipeline("image-text-to-text", str(folder), device="cpu")
    (answer,) = pipeline(text=ask(("image", files[0])), max_new_tokens=6, return_full_text=False)
    assert answer["generated_text"].strip() == motley.generate(run, "why", files[0], max_new_tokens=6)

    samples, rate = soundfile.read(files[1])
    from_files = pipeline.processor(files[0], "<audio><image>", files[1])
    from_memory = pipeline.processor(PIL.Image.open(files[0]), "<audio><image>", samples, sampling_rate=rate)
    assert torch.equal(pipeline.model(**from_files).logits, pipeline.model(**from_memory).logits)
    with pytest.raises(ValueError, match="the text has 2 <audio>, but 1 were given"):
        pipeline.processor(text="<audio><audio>", audio=files[1])
    with pytest.raises(MotleyError, match="start_from"):
        motley.train(both, [f"llm.model={folder}", f"output={tmp_path / 'next'}"])


@pytest.mark.parametrize("eye", ["siglip", "radio"])
def test_model_and_processor_are_saved_as_they_are_then(eye, both, shelf, files, tmp_path):
    seeing = f"encoders.image={{model: {shelf.encoder(eye)}, max_tokens: 32}}"
    run = motley.train(both, [seeing, "train.steps=0"], reporter=Silent())
    folder = motley.export(run, tmp_path / "export", dtype="bf16").folder
    model = transformers.AutoModelForMultimodalLM.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    shutil.rmtree(folder)
    tiny.shaken(model)
    for _ in range(2):  # also over what is there
        model.save_pretrained(tmp_path / "saved")
    processor.save_pretrained(tmp_path / "saved")
    processor.save_pretrained(tmp_path / "processor")

    def logits(model, processor):
        chat = ask(("image", files[0]), ("audio", files[1]))
        return model(**processor.apply_chat_template(chat, tokenize=True, return_dict=True)).logits

    again = transformers.AutoModelForMultimodalLM.from_pretrained(tmp_path / "saved")
    for place in ("saved", "processor"):
        assert torch.equal(
            logits(again, transformers.AutoProcessor.from_pretrained(tmp_path / place)), logits(model, processor)
        )


def test_an_export_of_the_first_release_gives_the_logits_that_it_gave_then():
    folder = STORED / "export-0.1.0"
    expected = json.loads((folder / "expected.json").read_text())
    model = transformers.AutoModelForMultimodalLM.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    chat = ask(("image", str(STORED / "data" / "2-0.png")))
    inputs = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True, return_dict=True)
    assert inputs["input_ids"][0].tolist() == expected["input_ids"]
    logits = model(**inputs, use_cache=False).logits[0, -1]
    torch.testing.assert_close(logits, torch.tensor(expected["last_logits"]), rtol=0, atol=1e-5)
