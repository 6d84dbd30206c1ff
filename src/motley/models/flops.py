"""Model FLOPs, the arithmetic that a step needs: no filler, no recomputation, the head on supervised tokens only."""

from typing import NamedTuple

import numpy as np

from motley.models.assembly import Assembly
from motley.models.llm.protocol import LanguageBlueprint
from motley.models.part_spec import PartSpec
from motley.models.stack import Blocks, Stack
from motley.models.tower import Tower
from motley.recipe.schema import LLM
from motley.schedule.packs import ATTENTION_PACE
from motley.schedule.sizes import Sizes

SAMPLES_FOR_LAYER_COSTS = 2**14


class Work(NamedTuple):
    """What FLOPs are proportional to; or, in the same order, the FLOPs for one of each."""

    tokens: float = 0.0
    pairs: float = 0.0  # of a query and a key that it attends to
    window_pairs: float = 0.0  # the pairs within the model's sliding window
    rows: float = 0.0  # that go through the LM head, or through an encoder's projector


def total(parts: list[Work]) -> Work:
    return Work(*np.sum([Work(), *parts], axis=0).tolist())


def flops_of(work: Work, rates: Work) -> float:
    return float(np.dot(work, rates))


def documents_work(lengths: np.ndarray, supervised: np.ndarray, window: int | None) -> Work:
    """Of documents of the LLM, whose attention is causal."""
    lengths = lengths.astype(np.float64)
    within_window = np.minimum(lengths, window or 0)
    pairs = lengths * (lengths + 1) / 2
    window_pairs = within_window * (lengths - (within_window - 1) / 2)
    return Work(lengths.sum(), pairs.sum(), window_pairs.sum(), supervised.sum(dtype=np.float64))


def items_work(tower: Tower, rows: np.ndarray) -> Work:
    """Of an encoder's items that take so many of the LLM's tokens."""
    sequences, length = tower.sequences(rows)
    tokens = sequences * length.astype(np.float64)
    return Work(tokens=tokens.sum(), pairs=(tokens * length).sum(), rows=rows.sum(dtype=np.float64))


def _matmuls(stack: Stack, backward: bool) -> int:
    """For each matmul of the forward pass: itself, one for the input's gradient, and one for the weight's."""
    return 1 + backward + (stack.spec.train == "full")


def layer_rates(stack: Stack, blocks: Blocks, backward: bool, as_matmul_time: bool = False) -> Work:
    """With `as_matmul_time`, the FLOPs that a plain matmul does in the time that the layer takes."""
    rates = []
    for block in blocks:
        efficiency = block.efficiency if as_matmul_time else 1
        rates.append(Work(tokens=2 * _matmuls(stack, backward) * block.work(stack.width) / efficiency))
        if span := block.attention():
            per_pair = (12 if backward else 4) * span.channels / (ATTENTION_PACE if as_matmul_time else 1)
            rates.append(Work(window_pairs=per_pair) if span.window else Work(pairs=per_pair))
    return total(rates)


def head_rates(llm: Stack) -> Work:
    assert isinstance(llm.spec.blueprint, LanguageBlueprint)
    return Work(rows=2 * _matmuls(llm, backward=True) * llm.width * llm.spec.blueprint.vocabulary)


def tower_rates(encoder: Stack, projector: PartSpec) -> Work:
    trains = encoder.spec.trains
    rates = [layer_rates(encoder, blocks, backward=trains) for blocks in encoder.layers]
    rates.append(Work(tokens=2 * _matmuls(encoder, backward=False) * encoder.stem_work))  # pixels need no gradient
    matrices = [weight for weight in projector.skeleton().parameters() if weight.dim() > 1]
    for number, matrix in enumerate(matrices):
        input_needs_gradient = trains or (number > 0 and matrix.requires_grad)
        rates.append(Work(rows=2 * (1 + matrix.requires_grad + input_needs_gradient) * matrix.numel()))
    return total(rates)


class ModelFlops:
    """Called with the sizes of a step's samples."""

    def __init__(self, assembly: Assembly) -> None:
        parts = assembly.parts()
        llm = Stack(parts[LLM])
        self.window = llm.window
        self.llm_rates = total([head_rates(llm), *(layer_rates(llm, blocks, backward=True) for blocks in llm.layers)])
        self.towers = assembly.towers
        self.tower_rates = {
            name: tower_rates(Stack(parts[f"{name}.encoder"]), parts[f"{name}.projector"]) for name in self.towers
        }

    def __call__(self, sizes: Sizes) -> float:
        flops = flops_of(documents_work(sizes.sequence_lengths(), sizes.supervised, self.window), self.llm_rates)
        for number, (name, tower) in enumerate(self.towers.items()):
            rows = sizes.item_rows[sizes.item_encoder == number]
            flops += flops_of(items_work(tower, rows), self.tower_rates[name])
        return flops


def layer_costs(llm: Stack, tokens: np.ndarray, supervised: np.ndarray) -> tuple[int, ...]:
    """Each layer's time for a token of these samples, in FLOPs of a plain matmul. The last one's includes the head."""
    stride = max(len(tokens) // SAMPLES_FOR_LAYER_COSTS, 1)
    work = documents_work(tokens[::stride], supervised[::stride], llm.window)
    rates = [layer_rates(llm, blocks, backward=True, as_matmul_time=True) for blocks in llm.layers]
    rates[-1] = total([rates[-1], head_rates(llm)])
    return tuple(round(flops_of(work, layer) / work.tokens) for layer in rates)
