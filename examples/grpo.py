"""GRPO on a small chat model, which learns to answer a sum rightly and within a few tokens.

python examples/grpo.py                         # further arguments change the recipe, as train.lr=3e-4
torchrun --nproc-per-node 2 examples/grpo.py
"""

import random
import re
import sys

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, LlamaForCausalLM

from motley.rl import Engine, Rollout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 12
PROMPTS = 4  # in a step
ANSWERS = 8  # to each prompt
NEW_TOKENS = 12
RECIPE = {
    "llm": {"model": MODEL, "train": "lora"},
    "objective": "grpo",
    "train": {"lr": 1e-3, "tensorboard": False},
    "output": "runs/grpo",
}

SUMS = [(a, b) for a in range(10) for b in range(10)]
random.Random(0).shuffle(SUMS)
HELD_OUT, TRAINING = SUMS[:20], SUMS[20:]
tokenizer = AutoTokenizer.from_pretrained(MODEL)


def reward(terms, answer):
    """1 if the answer has ended, and its last number is the sum."""
    numbers = re.findall(r"\d+", tokenizer.decode(answer))
    is_right = bool(numbers) and int(numbers[-1]) == sum(terms)
    return float(is_right and answer[-1] == tokenizer.eos_token_id)


class Sampler:
    """An inference server takes the place of this class."""

    def load(self, weights):
        """With vLLM or SGLang, the same pairs of a name and a tensor go to the model's `load_weights`."""
        config = AutoConfig.from_pretrained(MODEL)
        self.model = LlamaForCausalLM.from_pretrained(None, config=config, state_dict=dict(weights), dtype="float32")

    def sample(self, prompt):
        """Answers, each as its tokens and their log-probabilities."""
        ids = torch.tensor([prompt])
        result = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=True,
            top_k=0,
            max_new_tokens=NEW_TOKENS,
            num_return_sequences=ANSWERS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs = self.model.compute_transition_scores(result.sequences, result.logits, normalize_logits=True)
        for tokens, values in zip(result.sequences[:, len(prompt) :].tolist(), logprobs.tolist(), strict=True):
            length = tokens.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in tokens else len(tokens)
            yield tokens[:length], values[:length]


def group(sampler, terms):
    """The rollouts for one sum, and their mean reward."""
    question = "What is {} + {}?".format(*terms)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    answers = list(sampler.sample(prompt))
    rewards = torch.tensor([reward(terms, tokens) for tokens, _ in answers])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    rollouts = [
        Rollout(prompt, tokens, {"advantage": advantage, "logprobs": logprobs})
        for (tokens, logprobs), advantage in zip(answers, advantages.tolist(), strict=True)
    ]
    return rollouts, rewards.mean().item()


def play(engine, sampler, sums):
    """Each rank samples for some of the sums. All get all rollouts, and their mean reward."""
    sampler.load(engine.weights(torch.float32))
    torch.manual_seed(engine.steps * engine.ranks + engine.rank)
    own = [group(sampler, terms) for terms in sums[engine.rank :: engine.ranks]]
    groups = [each for of_a_rank in engine.gather(own) for each in of_a_rank]
    rollouts = [rollout for rollouts, _ in groups for rollout in rollouts]
    return rollouts, sum(mean for _, mean in groups) / len(groups)


def main():
    transformers.logging.disable_progress_bar()
    sampler = Sampler()
    with Engine(RECIPE, sys.argv[1:]) as engine:
        say = print if engine.rank == 0 else lambda line: None
        _, before = play(engine, sampler, HELD_OUT)
        while engine.steps < STEPS:  # a run that has been saved goes on where it was
            rollouts, mean = play(engine, sampler, random.Random(engine.steps).sample(TRAINING, PROMPTS))
            engine.forward_backward(rollouts)
            engine.step()
            say(f"step {engine.steps}: reward {mean:.2f}")
        _, after = play(engine, sampler, HELD_OUT)
        say(f"held-out reward: {before:.2f} before, {after:.2f} after")


if __name__ == "__main__":
    main()
