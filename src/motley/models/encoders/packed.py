"""transformers' encoder layers on packed items: `[tokens, width]`, where an item attends only to itself.

Each takes over the child modules of the layer that it replaces, so that weights keep their names.
"""

from typing import Any

from torch import Tensor, nn

from motley.kernels.attention import bidirectional_attention
from motley.kernels.documents import Documents

PROJECTION_NAMES = (  # of q, k, v and the output, in the various families and versions of transformers
    ("q_proj", "k_proj", "v_proj", "out_proj"),
    ("q_proj", "k_proj", "v_proj", "o_proj"),
    ("attention.query", "attention.key", "attention.value", "output.dense"),
)


class PackedLayer(nn.Module):
    attention_name = "attention"  # of the child that holds the projections

    def __init__(self, layer: nn.Module, head_dim: int) -> None:
        super().__init__()
        for name, child in layer.named_children():
            self.add_module(name, child)
        self.head_dim = head_dim
        present = {name for name, _ in layer.get_submodule(self.attention_name).named_modules()}
        names = next(names for names in PROJECTION_NAMES if present.issuperset(names))
        self.projection_paths = [tuple(name.split(".")) for name in names]

    def attend(self, hidden: Tensor, documents: Documents) -> Tensor:
        *qkv_projections, out_projection = (self._projection(path) for path in self.projection_paths)
        q, k, v = (projection(hidden).unflatten(1, (-1, self.head_dim)) for projection in qkv_projections)
        return out_projection(bidirectional_attention(q, k, v, documents).flatten(1))

    def _projection(self, path: tuple[str, ...]) -> Any:
        """A projection is looked up at each call, since LoRA and tensor parallelism replace it."""
        module = getattr(self, self.attention_name)
        for name in path:
            module = getattr(module, name)
        return module


class Dinov2Layer(PackedLayer):
    """A pre-norm layer with LayerScale, which RADIO has too."""

    def forward(self: Any, hidden: Tensor, documents: Documents) -> Tensor:
        hidden = hidden + self.layer_scale1(self.attend(self.norm1(hidden), documents))
        return hidden + self.layer_scale2(self.mlp(self.norm2(hidden)))


class SiglipLayer(PackedLayer):
    attention_name = "self_attn"

    def forward(self: Any, hidden: Tensor, documents: Documents) -> Tensor:
        hidden = hidden + self.attend(self.layer_norm1(hidden), documents)
        return hidden + self.mlp(self.layer_norm2(hidden))


class PostNormLayer(PackedLayer):
    """The layer of the original wav2vec2."""

    def forward(self: Any, hidden: Tensor, documents: Documents) -> Tensor:
        hidden = self.layer_norm(hidden + self.attend(hidden, documents))
        return self.final_layer_norm(hidden + self.feed_forward(hidden))


class PreNormLayer(PackedLayer):
    """The layer of wav2vec2 with `do_stable_layer_norm`."""

    def forward(self: Any, hidden: Tensor, documents: Documents) -> Tensor:
        hidden = hidden + self.attend(self.layer_norm(hidden), documents)
        return hidden + self.feed_forward(self.final_layer_norm(hidden))
