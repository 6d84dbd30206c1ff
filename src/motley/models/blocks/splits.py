"""The ways in which ranks can share a block. A block's shape names one, and `parallel/decoder.py` carries it out.

Names are those of the block's submodules and parameters. A block that splits has an attribute `hooks`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ChannelSplit:
    """Megatron's tensor parallelism for an MLP: column-parallel linear layers, and then a row-parallel one."""

    column_parallel: tuple[str, ...]
    row_parallel: str


@dataclass(frozen=True)
class HeadSplit:
    """For a block that mixes tokens head by head. `tp` cuts its weights by heads, and `cp` its work, as Ulysses does.

    Several heads may share a group: a key/value head, or Mamba's B and C.
    """

    kind: str  # what messages call the heads
    heads: int
    head_dim: int
    groups: int
    by_head: tuple[str, ...]  # submodules whose outputs stand head by head
    by_group: tuple[str, ...]
    row_parallel: str
    inputs_by_head: int  # channels of each head that `to_heads` exchanges
    inputs_by_group: int
    parameters_by_head: tuple[str, ...] = ()  # of the block itself
    norm_width: int | None = None  # channels that a norm after the mixing takes together


@dataclass(frozen=True)
class ExpertSplit:
    """Expert parallelism: a rank holds some experts whole, and tokens travel to them by `hooks.start_experts`."""

    experts: str  # the submodule, all of whose parameters are the experts' stacked by rows
    router: str
    top_k: int
    routed_width: int | None  # of the rows that travel, if it is not the model's


Split = ChannelSplit | HeadSplit | ExpertSplit
