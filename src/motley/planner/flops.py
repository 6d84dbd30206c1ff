"""The arithmetic that a step needs: no filler, no recomputation, and the head on supervised tokens only."""

import math

import numpy as np

from motley.models.blocks import PACES, AttentionShape
from motley.models.llm.protocol import LanguageBlueprint
from motley.planner.cost.anatomy import Anatomy, Blocks, Body, TowerAnatomy
from motley.planner.cost.loads import (
    LONG_PAIRS,
    NEAR_PAIRS,
    NOTHING,
    PAIRS,
    ROWS,
    TOKENS,
    Form,
    documents_load,
    items_load,
)
from motley.schedule.packs import ATTENTION_PACE
from motley.schedule.sizes import Sizes


def layer_flops(body: Body, blocks: Blocks, backward: bool, paced: bool = False) -> Form:
    """`paced`: as many as a plain matmul does in the same time."""
    flops = NOTHING
    for block in blocks:
        work = block.work(body.width) / (PACES[type(block)] if paced else 1)
        flops = flops + 2 * _matmuls(body, backward) * work * TOKENS
        if isinstance(block, AttentionShape):
            pairs = (NEAR_PAIRS if block.window else PAIRS + LONG_PAIRS) / (ATTENTION_PACE if paced else 1)
            flops = flops + (12 if backward else 4) * block.heads * block.head_dim * pairs
    return flops


def _matmuls(body: Body, backward: bool) -> int:
    """For each of the forward pass: itself, one for the input's gradient, one for the weight's."""
    return 1 + backward + (body.spec.train == "full")


def head_flops(llm: Body) -> Form:
    assert isinstance(llm.spec.blueprint, LanguageBlueprint)
    return 2 * _matmuls(llm, True) * llm.width * llm.spec.blueprint.vocabulary * ROWS


def tower_flops(tower: TowerAnatomy) -> Form:
    body, matrices = tower.body, [piece for piece in tower.projector.pieces if len(piece.shape) > 1]
    flops = sum((layer_flops(body, blocks, body.spec.trains) for blocks in body.layers), NOTHING)
    flops = flops + 2 * (1 + (body.spec.train == "full")) * body.stem_work * TOKENS
    for number, piece in enumerate(matrices):
        passes_on = body.spec.trains or (number > 0 and piece.trains)
        flops = flops + 2 * (1 + piece.trains + passes_on) * math.prod(piece.shape) * ROWS
    return flops


class Flops:
    def __init__(self, anatomy: Anatomy) -> None:
        self.window, llm = anatomy.llm.window, anatomy.llm
        self.llm = sum((layer_flops(llm, blocks, True) for blocks in llm.layers), head_flops(llm))
        self.towers = [(tower.tower, tower_flops(tower)) for tower in anatomy.towers.values()]

    def __call__(self, sizes: Sizes) -> float:
        total = documents_load(sizes.tokens, sizes.supervised, self.window).sum(axis=0) @ self.llm
        for number, (tower, flops) in enumerate(self.towers):
            total += items_load(tower, sizes.item_rows[sizes.item_encoder == number]).sum(axis=0) @ flops
        return float(total)


def layer_costs(llm: Body, tokens: np.ndarray, supervised: np.ndarray) -> tuple[int, ...]:
    """Of each layer, for a token of these samples; the last one's includes the head."""
    some = slice(None, None, max(len(tokens) // 2**14, 1))
    load = documents_load(tokens[some].astype(np.int64), supervised[some], llm.window).sum(axis=0)
    forms = [layer_flops(llm, blocks, True, paced=True) for blocks in llm.layers]
    forms[-1] = forms[-1] + head_flops(llm)
    return tuple(round(load @ form / (load @ TOKENS)) for form in forms)
