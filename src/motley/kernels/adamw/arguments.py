"""What the PyTorch and Triton versions of AdamW both take."""

from typing import NamedTuple

from torch import Tensor


class AdamwTensors(NamedTuple):
    """One weight's tensors. The optimizer's state has the names that it has in `torch.optim.AdamW`."""

    value: Tensor  # the master weight, in fp32
    gradient: Tensor  # in fp32 or bf16
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor  # the number of updates so far
    bf16_copy: Tensor | None  # of the value, which the update keeps current


class AdamwSettings(NamedTuple):
    lr: float
    weight_decay: float
    betas: tuple[float, float]
    eps: float
