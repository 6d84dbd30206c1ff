"""The setting of torch's allocator for GPUs. It is read when CUDA is first used, even if only for a card's name."""

import os


def prefer_expandable_segments() -> None:
    """No two packs have one size, so fixed segments would leave gaps. A user's own setting stands."""
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
