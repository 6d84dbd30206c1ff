"""Which splits a model allows, and carrying them out."""

import math

from motley.errors import MotleyError, divisors, either
from motley.kernels import nf4
from motley.models.assembly import Assembly
from motley.models.blocks.shape import BlockShape
from motley.models.blocks.splits import ChannelSplit, HeadSplit
from motley.models.blueprint import Blueprint, Network
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.families.family import DecoderBlueprint
from motley.models.llm.decoder import Decoder
from motley.parallel.decoder import shard_decoder
from motley.parallel.encoders import shard_tower
from motley.parallel.mesh import Mesh
from motley.parallel.shards import Shards
from motley.recipe.schema import LLM, key_of
from motley.schedule.stages import split_layers
from motley.schedule.topology import Grid, Topology


def check_layouts(assembly: Assembly, topology: Topology) -> None:
    """Refuse the sizes that these models cannot be split by."""
    check_llm(assembly, topology.llm)
    split_layers([1] * assembly.llm.depth, assembly.recipe.llm.layout)
    for name, tower in assembly.towers.items():
        if tower.encoder.is_inline:
            _check_inline(assembly, name, topology)
        if (tp := topology.encoders[name].tp) == 1:
            continue
        plan = tower.encoder.tensor_parallel_plan()
        if plan is None:
            raise MotleyError(f"{key_of(name)}.layout.tp: this kind of encoder cannot be split; leave it at 1")
        if plan.heads % tp:
            raise MotleyError(f"{key_of(name)}.layout.tp: {_no_divisor(tp, plan.heads)}")


def _check_inline(assembly: Assembly, name: str, topology: Topology) -> None:
    grid = topology.encoders[name]
    cause = (
        f"{assembly.llm.config.model_type} trains through transformers, with a whole tower on each of the LLM's ranks"
    )
    if grid.ranks != topology.llm.ranks:
        module = name if len(grid.ranks) < topology.world else LLM
        raise MotleyError(f"{key_of(module)}.layout.ranks: {cause}; leave it out")
    if grid.tp > 1:
        raise MotleyError(f"{key_of(name)}.layout.tp: {cause}; leave it at 1")
    if assembly.recipe.encoders[name].layout.replicate not in (None, grid.dp):
        raise MotleyError(f"{key_of(name)}.layout.replicate: {cause}; leave it out")


def check_llm(assembly: Assembly, grid: Grid) -> None:
    llm = assembly.llm
    if isinstance(llm, DecoderBlueprint):
        for block in dict.fromkeys(llm.blocks()):
            _check_block(block, grid)
            if assembly.recipe.llm.quantize != "none":
                _check_keeps_nf4_blocks(block, grid)
    elif size := _first_in_use(grid, "tp", "cp", "pp", "ep"):
        raise MotleyError(
            f"llm.layout.{size}: {llm.config.model_type} trains through transformers, which takes dp and replicate "
            "only; leave it at 1"
        )
    if grid.ep > 1 and (not llm.experts() or llm.experts() % grid.ep):
        sizes = either(divisors(math.gcd(llm.experts() or 1, len(grid.stage(0)))))
        raise MotleyError(f"llm.layout.ep: {grid.ep} does not divide the model's {llm.experts()} experts; use {sizes}")


def _first_in_use(grid: Grid, *sizes: str) -> str | None:
    return next((size for size in sizes if getattr(grid, size) > 1), None)


def _check_block(block: BlockShape, grid: Grid) -> None:
    split = block.split()
    if isinstance(split, HeadSplit):
        _check_heads(grid, split.heads, split.kind)
    elif split is None and not block.row_wise and (size := _first_in_use(grid, "tp", "cp")):
        raise MotleyError(
            f"llm.layout.{size}: the model's {block.name} block mixes tokens, and does not say how it splits; "
            "leave it at 1"
        )


def _check_keeps_nf4_blocks(block: BlockShape, grid: Grid) -> None:
    """Tensor parallelism cuts the rows of a block's last weight. A cut within 64 values would give them two scales."""
    split = block.split()
    is_cut = isinstance(split, ChannelSplit) or (isinstance(split, HeadSplit) and grid.splits_heads)
    row_blocks, rest = divmod(block.last_matmul_inputs(), nf4.BLOCK)
    if is_cut and not rest and row_blocks % grid.tp:
        raise MotleyError(
            f"llm.layout.tp: {grid.tp} does not divide the {row_blocks} blocks of {nf4.BLOCK} values that llm.quantize "
            f"makes of a row in the model's {block.name}; use {either(divisors(row_blocks))}"
        )


def _check_heads(grid: Grid, heads: int, kind: str) -> None:
    tp = grid.tp if grid.splits_heads else 1
    if heads % tp:
        raise MotleyError(f"llm.layout.tp: {_no_divisor(tp, heads, kind)}, or set llm.layout.tp_plan to mlp")
    if heads % (tp * grid.cp):
        on_each = f" on each of tp {tp} ranks" if tp > 1 else ""
        raise MotleyError(f"llm.layout.cp: {_no_divisor(grid.cp, heads // tp, kind, on_each)}")


def _no_divisor(size: int, heads: int, kind: str = "attention", where: str = "") -> str:
    return f"{size} does not divide the model's {heads} {kind} heads{where}; use {either(divisors(heads))}"


def split(network: Network, blueprint: Blueprint, mesh: Mesh) -> Shards:
    """Apply tensor, context and expert parallelism to a network on the meta device."""
    if isinstance(network, Decoder) and (mesh.grid.slices > 1 or mesh.experts.connected):
        return shard_decoder(network, mesh)
    if isinstance(blueprint, EncoderBlueprint) and mesh.tp.size > 1:
        return shard_tower(network, blueprint, mesh.tp)
    return {}
