"""A check, before the first step, that a model which transformers runs computes in packs what it computes alone."""

import numpy as np
import torch

from motley.engine.input.packs import build_pack
from motley.engine.model.part import Part
from motley.engine.runtime.world import World
from motley.errors import MotleyError, first_line
from motley.kernels.documents import to_device
from motley.models.llm.fallback_blueprint import FallbackBlueprint

LENGTHS = (11, 3, 6)
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.15}


@torch.no_grad()
def check_equals_stock(part: Part, llm: FallbackBlueprint, world: World) -> None:
    """All ranks of the LLM call this, with the same probe."""
    generator = np.random.default_rng(0)
    samples = [generator.integers(llm.vocabulary // 8, llm.vocabulary // 2, length) for length in LENGTHS]
    pack = build_pack(LENGTHS, [(ids, ()) for ids in samples])
    try:
        packed, alone = part.network(to_device(pack.ids, world.device), pack.on_device(world.device)).value
    except (MotleyError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise llm.source.error(f"cannot be trained, since it fails on a padded batch: {first_line(error)}") from None
    part.release()

    by_token = (packed - alone).norm(dim=1) / alone.norm(dim=1)
    # The median passes over a token that rounding has sent to another expert.
    difference = max(document.median().item() for document in by_token.split(list(LENGTHS)))
    if difference > TOLERANCES[world.dtype]:
        raise llm.source.error(
            f"cannot be trained: in a padded batch its logits differ by {difference:.1e} from those that it gives each "
            "sample alone. It may attend to later tokens"
        )
