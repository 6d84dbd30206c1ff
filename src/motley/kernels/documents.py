"""Where the documents of a pack begin and end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

LONG = 8192


def put(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A host array on the device. The copy to a GPU goes through pinned memory, so the host does not wait."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@dataclass(frozen=True)
class Documents:
    lengths: tuple[int, ...]
    starts: Tensor  # [documents + 1], int32
    span: Tensor  # [longest, 0]: as a size, it can vary without the compiler making a new program
    one_long: bool = False  # a single document of at least `LONG` tokens

    @staticmethod
    def of(lengths: Sequence[int], device: torch.device) -> "Documents":
        starts = put(np.cumsum([0, *lengths], dtype=np.int32), device)
        longest = max([2, *lengths])  # the compiler would treat 1 as a special case
        return Documents(tuple(lengths), starts, starts.new_empty((longest, 0)), len(lengths) == 1 and longest >= LONG)

    @property
    def longest(self) -> int:
        """An upper bound."""
        return self.span.shape[0]
