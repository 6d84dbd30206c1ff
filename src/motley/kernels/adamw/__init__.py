"""AdamW on fp32 values. Whether to update, and how far to scale the gradients down, is read on the device."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

from motley.kernels.adamw.arguments import AdamwSettings, AdamwTensors


def adamw(weights: Sequence[AdamwTensors], settings: AdamwSettings, clip_divisor: Tensor, skip: Tensor) -> None:
    """Updates the weights in place, by their gradients over `clip_divisor`.

    `skip` is 1 to leave everything as it is, or else 0.
    """
    if weights and clip_divisor.is_cuda:
        from motley.kernels.adamw import adamw_triton

        return adamw_triton.adamw(weights, settings, clip_divisor, skip)
    torch_adamw(
        params=[weight.value for weight in weights],
        grads=[weight.gradient.float() for weight in weights],
        exp_avgs=[weight.exp_avg for weight in weights],
        exp_avg_sqs=[weight.exp_avg_sq for weight in weights],
        max_exp_avg_sqs=[],
        state_steps=[weight.step for weight in weights],
        fused=True,
        grad_scale=clip_divisor,
        found_inf=skip,
        amsgrad=False,
        beta1=settings.betas[0],
        beta2=settings.betas[1],
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        eps=settings.eps,
        maximize=False,
    )
    for weight in weights:
        if weight.bf16_copy is not None:
            weight.bf16_copy.copy_(weight.value)
