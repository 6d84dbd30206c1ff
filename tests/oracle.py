"""The same training with nothing but stock transformers, one sample at a time."""

import copy
import json
from contextlib import contextmanager
from pathlib import Path

import PIL.Image
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from motley import recipe as recipes
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.engine.runtime.world import LaunchInfo, join
from motley.engine.trainer import Trainer

BF16 = 2**-8  # one rounding


@contextmanager
def trainer_of(recipe, *overrides):
    job, _ = prepare(recipes.load(recipe, overrides), 1, Silent())
    with join(job.recipe.train, LaunchInfo()) as world:
        yield Trainer(job, world, Silent())


def first_step(trainer):
    """The first step's metrics, and its raw gradients by weight name."""
    gradients = {}

    def observe():
        gradients.update({w.name: w.gradient().cpu().clone() for part in trainer.optimizer.parts for w in part.trained})

    with trainer.feed() as feed:
        return trainer.step(next(feed), feed, observe), gradients


def error(got, expected):
    return ((got - expected).norm() / expected.norm()).item() if expected.any() else got.norm().item()


class Stock:
    """A causal LM, or Llava or AyaVision put together from the recipe's two folders and Motley's new projector."""

    def __init__(self, trainer):
        recipe, self.trainer = trainer.job.recipe, trainer
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.llm.model)
        self.model = language = transformers.AutoModelForCausalLM.from_pretrained(
            recipe.llm.model, attn_implementation="eager"
        )
        self.data = Path(recipe.data.train[0].path)
        self.rows = [json.loads(line) for line in self.data.read_text().splitlines()]
        if recipe.encoders:
            self._add_vision(language, recipe.encoders["image"])
        self.model.eval()

    def _add_vision(self, language, settings):
        tower, merge = transformers.AutoModel.from_pretrained(settings.model), settings.projector.merge or 1
        self.processor = AutoImageProcessor.from_pretrained(settings.model)
        self.image_rows = (16 // tower.config.patch_size // merge) ** 2
        text = copy.deepcopy(language.config)
        text.logit_scale, text.tie_word_embeddings = 1.0, False  # its own head takes the place of the new one
        shared = {
            "vision_config": tower.config,
            "text_config": text,
            "image_token_index": 0,  # no sample has this token
            "vision_feature_layer": settings.feature_layer or -1,
            "vision_feature_select_strategy": "full" if "siglip" in tower.config.model_type else "default",
            "tie_word_embeddings": False,
        }
        if merge == 1:
            self.model = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(**shared))
        else:
            config = transformers.AyaVisionConfig(downsample_factor=merge, alignment_intermediate_size=128, **shared)
            self.model = transformers.AyaVisionForConditionalGeneration(config)
        core = self.model.model
        core.vision_tower, core.language_model, self.model.lm_head = tower, language.base_model, language.lm_head
        core.multi_modal_projector.load_state_dict(self.trainer.rank.parts["image.projector"].network.state_dict())

    def _ids(self, messages, prompt=False):
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        text = text.replace("<image>", "<|endoftext|>" * getattr(self, "image_rows", 0))
        return self.tokenizer.encode(text, add_special_tokens=False)

    def inputs(self, row):
        messages = row["messages"]
        ids = torch.tensor(self._ids(messages))
        labels = torch.full_like(ids, -100)
        for at in range(1, len(messages), 2):
            answer = slice(len(self._ids(messages[:at], prompt=True)), len(self._ids(messages[: at + 1])) - 1)
            labels[answer] = ids[answer]  # all but the line break after the end mark
        inputs = {"input_ids": ids[None]}
        if row["images"]:
            inputs |= self.processor(
                [PIL.Image.open(self.data.parent / name) for name in row["images"]], return_tensors="pt"
            )
        return inputs, labels

    def loss(self, rows):
        total, count = 0, 0
        for inputs, labels in map(self.inputs, rows):
            # transformers' dynamic RoPE remembers the longest sample so far.
            for module in self.model.modules():
                if hasattr(module, "original_inv_freq"):
                    module.inv_freq = module.original_inv_freq.clone()
                    module.max_seq_len_cached = module.original_max_seq_len
            total += F.cross_entropy(self.model(**inputs).logits[0, :-1], labels[1:], reduction="sum")
            count += int((labels != -100).sum())
        return total / count

    def by_motley_name(self, read, folder):
        """`read` of each parameter, under Motley's names. transformers itself translates, by saving them."""
        model = copy.deepcopy(self.model)
        for mine, theirs in zip(model.parameters(), self.model.parameters(), strict=True):
            mine.data = read(theirs).detach().clone()
        pieces = {"llm": model}
        if self.trainer.job.recipe.encoders:
            language = transformers.AutoModelForCausalLM.from_pretrained(self.trainer.job.recipe.llm.model)
            language.base_model.load_state_dict(model.model.language_model.state_dict())
            language.lm_head.load_state_dict(model.lm_head.state_dict())
            pieces = {"llm": language, "image.encoder": model.model.vision_tower}
        found = {}
        for name, part in self.trainer.rank.parts.items():
            if name in pieces:
                pieces[name].save_pretrained(folder / name)
                stored = {
                    k.removeprefix("vision_model."): v
                    for k, v in load_file(folder / name / "model.safetensors").items()
                }
            else:
                stored = model.model.multi_modal_projector.state_dict()
            for weight in part.trained:
                place = part.spec.blueprint.stored(weight.name.removeprefix(f"{name}."), weight.shape)
                found[weight.name] = torch.cat([stored[key] for key in place.keys()])[place.row :][: weight.shape[0]]  # noqa: SIM118
        return found

    def gradients(self, rows, folder):
        loss = self.loss(rows)
        loss.backward()
        return loss.item(), self.by_motley_name(lambda p: torch.zeros_like(p) if p.grad is None else p.grad, folder)
