"""A published VLM as transformers runs it: its own processor and class, on one sample at a time."""

import copy
import json
import shutil
from pathlib import Path

import PIL.Image
import torch
import torch.nn.functional as F
import transformers
from packaging.version import Version
from transformers.video_utils import load_video

from motley import recipe as recipes
from motley.models.assembly import assemble
from motley.models.blueprint import whole

# Earlier versions wrap Qwen3's videos in a second pair of marks, misplace Qwen2.5's text behind one, and miscount
# SmolVLM's frames beside a longer video. Motley follows the later ones whichever is installed.
IS_ORACLE_FOR_VIDEO = Version(transformers.__version__) >= Version("5.27")


def fetch_with_pyav(paths, sample_indices_fn=None):
    """transformers' own PyAV reader. Unasked it takes torchcodec, which is not installed."""
    loaded = [load_video(path, backend="pyav", sample_indices_fn=sample_indices_fn) for path in paths]
    return [frames for frames, _ in loaded], [metadata for _, metadata in loaded]


class StockVlm:
    def __init__(self, folder, data, **processor_options):
        self.folder = folder
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.processor_options = processor_options
        if hasattr(self.processor, "video_processor"):
            self.processor.video_processor.fetch_videos = fetch_with_pyav
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, attn_implementation="eager", dtype=torch.float32
        ).eval()
        self.media_root = Path(data).parent
        self.rows = [json.loads(line) for line in Path(data).read_text().splitlines()]

    def messages(self, row):
        """With parts in place of the placeholders."""
        images = iter(row.get("images", ()))
        videos = iter(row.get("videos", ()))
        messages = []
        for message in row["messages"]:
            parts = []
            for piece in (
                message["content"].replace("<image>", "\0<image>\0").replace("<video>", "\0<video>\0").split("\0")
            ):
                if piece == "<image>":
                    parts.append({"type": "image", "image": PIL.Image.open(self.media_root / next(images))})
                elif piece == "<video>":
                    parts.append({"type": "video", "video": str(self.media_root / next(videos))})
                elif piece:
                    parts.append({"type": "text", "text": piece})
            messages.append({"role": message["role"], "content": parts})
        return messages

    def encoded(self, messages, prompt=False):
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": prompt}
        inputs = self.processor.apply_chat_template(messages, processor_kwargs=dict(self.processor_options), **options)
        media = [part for message in messages for part in message["content"] if part["type"] != "text"]
        if self.model.config.model_type == "smolvlm" and len(media) > 1:
            # Its processor lets a video's pixels overwrite the images', so each medium goes through it alone.
            alone = [self.encoded([{"role": "user", "content": [part]}]) for part in media]
            for name in ("pixel_values", "pixel_attention_mask"):
                inputs[name] = torch.cat([medium[name] for medium in alone], dim=1)
        return inputs

    def inputs(self, row):
        """And the labels: each answer, from the end of its prompt through the end token."""
        messages = self.messages(row)
        inputs = self.encoded(messages)
        ids = inputs["input_ids"][0]
        labels = torch.full_like(ids, -100)
        for turn in range(1, len(messages), 2):
            start = self.encoded(messages[:turn], prompt=True)["input_ids"].shape[1]
            stop = start + ids[start:].tolist().index(self.processor.tokenizer.eos_token_id) + 1
            labels[start:stop] = ids[start:stop]
        return inputs, labels

    def loss(self, rows):
        total, count = 0, 0
        for inputs, labels in map(self.inputs, rows):
            if hasattr(self.model.base_model, "rope_deltas"):
                self.model.base_model.rope_deltas = None  # Qwen remembers the sample before
            logits = self.model(**inputs, use_cache=False).logits[0]
            total += F.cross_entropy(logits[:-1], labels[1:], reduction="sum")
            count += int((labels != -100).sum())
        return total / count

    def gradients(self, rows, trainer, folder):
        """The loss, and the gradients under Motley's names: they are saved as a model, which Motley then reads."""
        loss = self.loss(rows)
        loss.backward()
        as_weights = copy.deepcopy(self.model)
        for target, weight in zip(as_weights.parameters(), self.model.parameters(), strict=True):
            target.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
        shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        as_weights.save_pretrained(folder)
        specs = assemble(recipes.load({"llm": {"model": str(folder)}, "data": {"train": "none"}})).parts()
        found = {}
        for name, part in trainer.rank.parts.items():
            for weight in part.trained:
                fill, _ = specs[name].initial(weight.name.removeprefix(f"{name}."), weight.shape)
                found[weight.name] = fill(whole(weight.shape))
        return loss.item(), found
