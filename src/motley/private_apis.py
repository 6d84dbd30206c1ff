"""Every private function of torch and transformers that Motley uses. `tests/test_private_apis.py` tests each.

Nothing here falls back: if a new version drops one of these names, Motley fails loudly, and this is the file to mend.
"""

from datetime import timedelta
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.chat_template_utils import _compile_jinja_template

compile_chat_template = _compile_jinja_template  # in the sandbox and with the filters of `apply_chat_template`
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm
scaled_mm = torch._scaled_mm
maybe_mark_dynamic = torch._dynamo.maybe_mark_dynamic
tree_leaves = _pytree.tree_leaves

# Unlike `scaled_dot_product_attention`, these return and take the log-sum-exp, so they fit into an operator of ours.
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward


def allow_recompilations(count: int) -> None:
    """Let the compiler keep at least so many programs for one function."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)


def gloo_with_one_thread(store: dist.Store, rank: int, size: int, timeout: timedelta) -> "dist.ProcessGroupGloo":
    """A group on the network devices that torch would choose, which runs its collectives one after the other."""
    usual: Any = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, timeout)
    options = type(usual.options)()
    options._devices = usual.options._devices
    options._timeout = timeout
    options._threads = 1
    return dist.ProcessGroupGloo(store, rank, size, options)


def model_from_config(
    model_class: type[PreTrainedModel], config: PreTrainedConfig, attention: str, dtype: torch.dtype
) -> PreTrainedModel:
    """Like `AutoModel.from_config`, for a class that no auto class gives, such as Whisper's encoder."""
    return model_class._from_config(config, attn_implementation=attention, dtype=dtype)


def initialise_as(model: PreTrainedModel, module: nn.Module) -> None:
    """Give `module` the random values that `model` gives modules of its kind."""
    module.apply(model._init_weights)


def expected_missing(model: PreTrainedModel) -> list[str]:
    """Patterns for the weights that a model's class does not expect to find in its files."""
    return list(model._keys_to_ignore_on_load_missing or ())


def forget_processor_class(tokenizer: PreTrainedTokenizerBase) -> None:
    """A tokenizer that came with a processor names that processor's class when it is saved. This ends that."""
    tokenizer.init_kwargs.pop("processor_class", None)
    tokenizer._processor_class = None


def revert_conversion(
    model: PreTrainedModel, converter: object, tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The weights as they were before one of transformers' `WeightConverter`s made them."""
    model._weight_conversions = [converter]
    try:
        return revert_weight_conversion(model, tensors)
    finally:
        del model._weight_conversions
