"""transformers' encoder layers on `[tokens, width]`, where items of any lengths follow each other and never meet.

Each keeps the children of the layer that it stands for, so that weights keep their names.
"""

from typing import Any

from torch import Tensor, nn

from motley.kernels.attention import bidirectional_attention
from motley.kernels.documents import Documents

PROJECTIONS = (  # as the families and versions of transformers call them
    ("q_proj", "k_proj", "v_proj", "out_proj"),
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("attention.query", "attention.key", "attention.value", "output.dense"),
)


class PackedLayer(nn.Module):
    def __init__(self, layer: nn.Module, head_width: int) -> None:
        super().__init__()
        for name, child in layer.named_children():
            self.add_module(name, child)
        inside = dict(layer.get_submodule(self.attention_name).named_modules())
        self.paths = next([tuple(name.split(".")) for name in own] for own in PROJECTIONS if set(own) <= set(inside))
        self.head_width = head_width

    attention_name = "attention"

    def attend(self, hidden: Tensor, documents: Documents) -> Tensor:
        *inputs, output = (self._projection(path) for path in self.paths)
        q, k, v = (projection(hidden).unflatten(1, (-1, self.head_width)) for projection in inputs)
        return output(bidirectional_attention(q, k, v, documents).flatten(1))

    def _projection(self, path: tuple[str, ...]) -> Any:
        """Looked up at each call, since adapters and splits replace it."""
        module = getattr(self, self.attention_name)
        for name in path:
            module = getattr(module, name)
        return module


class ScaledLayer(PackedLayer):
    """DINOv2's and RADIO's."""

    def forward(self: Any, hidden: Tensor, documents: Documents) -> Tensor:
        hidden = hidden + self.layer_scale1(self.attend(self.norm1(hidden), documents))
        return hidden + self.layer_scale2(self.mlp(self.norm2(hidden)))


class SiglipLayer(PackedLayer):
    attention_name = "self_attn"

    def forward(self: Any, hidden: Tensor, documents: Documents) -> Tensor:
        hidden = hidden + self.attend(self.layer_norm1(hidden), documents)
        return hidden + self.mlp(self.layer_norm2(hidden))


class NormAfterLayer(PackedLayer):
    """wav2vec2's."""

    def forward(self: Any, hidden: Tensor, documents: Documents) -> Tensor:
        hidden = self.layer_norm(hidden + self.attend(hidden, documents))
        return self.final_layer_norm(hidden + self.feed_forward(hidden))


class NormBeforeLayer(PackedLayer):
    """That of wav2vec2 with `do_stable_layer_norm`."""

    def forward(self: Any, hidden: Tensor, documents: Documents) -> Tensor:
        hidden = hidden + self.attend(self.layer_norm(hidden), documents)
        return hidden + self.feed_forward(self.final_layer_norm(hidden))
