"""Weights that FSDP gathers and reduces together, each cut by rows over the ranks of a shard group.

A unit's collectives are coalesced: one launch moves each weight straight into its own tensor, or out of its own
gradient. So nothing is copied into a flat buffer or out of one.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from motley import private_apis
from motley.kernels.main_grad import MainGrad
from motley.parallel.groups import Pending
from motley.parallel.mesh import FsdpGroups


class ShardedParameter:
    """A parameter that has memory only while it is gathered, and this rank's rows of it: in fp32, if it trains.

    The parameter's storage is resized in place, so the views of it that autograd has saved stay valid.
    """

    def __init__(self, parameter: nn.Parameter, shape: torch.Size, groups: FsdpGroups) -> None:
        """`parameter` has its device and its compute dtype, but no elements yet. It is given the `shape`."""
        self.parameter = parameter
        self._ranks = groups.shard.size
        rows = shape[0] if shape else 1
        self._piece_shape = (math.ceil(rows / self._ranks), *shape[1:])  # with padding, the same on all ranks
        by_rank = parameter.new_empty((self._ranks, *self._piece_shape))
        self.gathered = by_rank.flatten(0, 1)
        self.place = by_rank[groups.shard.index]  # of this rank's piece
        parameter.data = by_rank.flatten()[: shape.numel()].view(shape)

        dtype = torch.float32 if parameter.requires_grad else parameter.dtype
        self.is_resident = self._ranks == 1 and dtype == parameter.dtype  # the shard is the parameter itself
        self.piece = self.place if self.is_resident else parameter.new_zeros(self._piece_shape, dtype=dtype)
        own_rows = groups.rows(rows)
        self._shard_shape = torch.Size((own_rows.stop - own_rows.start, *shape[1:]) if shape else ())
        self.shard = self._without_padding(self.piece)

        self.main_grad = MainGrad(parameter) if parameter.requires_grad else None  # of the whole parameter
        self.gradient: Tensor | None = None  # of the shard, summed over all ranks
        if self.main_grad:
            self.main_grad.single_pack = False  # the ranks sum it, so it is wanted in fp32
        if not self.is_resident:
            self.free()

    def allocate(self) -> None:
        self.gathered.untyped_storage().resize_(self.gathered.nbytes)

    def free(self) -> None:
        self.gathered.untyped_storage().resize_(0)

    def take_whole_gradient(self) -> Tensor:
        """This rank's term of the whole parameter's gradient, in fp32 and padded. It is zero if there was none."""
        assert self.main_grad is not None
        self.main_grad.widen()
        total, self.main_grad.total = self.main_grad.total, None
        if total is None:
            return self.piece.new_zeros(self.gathered.shape)
        if total.shape != self.gathered.shape:
            total = F.pad(total.flatten(), (0, self.gathered.numel() - total.numel())).view(self.gathered.shape)
        return total.contiguous()

    def new_piece(self) -> Tensor:
        return torch.empty_like(self.piece)

    def add_gradient(self, piece: Tensor) -> None:
        gradient = self._without_padding(piece)
        self.gradient = gradient if self.gradient is None else self.gradient.add_(gradient)

    def _without_padding(self, piece: Tensor) -> Tensor:
        return piece.flatten()[: self._shard_shape.numel()].view(self._shard_shape)


class Unit:
    """Each method that starts a collective returns at once. All ranks of the groups call them in the same order."""

    def __init__(self, parameters: Sequence[ShardedParameter], groups: FsdpGroups) -> None:
        self.parameters = parameters
        self.groups = groups
        self.on_gathered: Callable[[], None] = lambda: None
        self._movable = [parameter for parameter in parameters if not parameter.is_resident]
        self._trained = [parameter for parameter in parameters if parameter.main_grad]
        self._has_memory = False
        self._gathering: Pending | None = None
        self._scattering: Pending | None = None
        self._is_last = False  # that one is the step's last
        self._partial: list[Tensor] = []  # pieces of gradients that are summed over the shard group alone
        self._summing: list[Pending] = []  # such pieces, on their way through the all-reduce over the copies

    @torch.no_grad()
    def start_gather(self) -> None:
        if self._has_memory:
            return
        self._has_memory = True
        for parameter in self._movable:
            parameter.allocate()
        places = [parameter.place for parameter in self._movable]
        if places:
            private_apis.foreach_copy_(places, [parameter.piece for parameter in self._movable])  # which rounds them
        self._gathering = self.groups.shard.all_gather([parameter.gathered for parameter in self._movable], places)

    def gather(self) -> None:
        """From here on, the weights may be read."""
        self.start_gather()
        if self._gathering:
            self._gathering.wait()
            self._gathering = None
            self.on_gathered()

    def free(self) -> None:
        if self._gathering:  # it was prefetched in vain
            self._gathering.wait()
            self._gathering = None
        if self._has_memory:
            for parameter in self._movable:
                parameter.free()
        self._has_memory = False

    @torch.no_grad()
    def start_reduce_scatter(self, last: bool) -> None:
        """Of the gradients that have gathered since the one before. `end_reduce_scatter` must follow."""
        self._is_last = last
        wholes = [parameter.take_whole_gradient() for parameter in self._trained]
        if self.groups.shard.size == 1:
            self._scattering = Pending(wholes)
        else:
            pieces = [parameter.new_piece() for parameter in self._trained]
            self._scattering = self.groups.shard.reduce_scatter(pieces, wholes)

    @torch.no_grad()
    def end_reduce_scatter(self) -> None:
        """If it was the step's last, the all-reduce over the copies starts here."""
        assert self._scattering is not None
        pieces = self._scattering.wait()
        self._scattering = None
        if self._partial:
            private_apis.foreach_add_(self._partial, pieces)
        else:
            self._partial = pieces
        if self._is_last:
            self._summing.append(self.groups.copies.all_reduce(self._partial))
            self._partial = []

    @torch.no_grad()
    def finish_gradients(self) -> None:
        for pending in self._summing:
            for parameter, piece in zip(self._trained, pending.wait(), strict=True):
                parameter.add_gradient(piece)
        self._summing.clear()
        late = [
            parameter for parameter in self._trained if parameter.main_grad and parameter.main_grad.total is not None
        ]
        assert not late, "a weight got a gradient after its layer's backward pass was over"
