"""The recipe's bounds on images and videos, set through whatever means a model's processor has for them."""

import math
from contextlib import suppress
from typing import Any

from motley.models.encoders.frames import FrameSampling, spread
from motley.models.vlms.published import MOST_FRAMES, Frames
from motley.schedule.media_layout import MediaSize

SOFT_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # the only ones that Gemma 4's processor takes


def bound_images(processor: Any, max_tokens: int) -> bool:
    """Returns whether the processor has a known means for that. A bound that is too low gives the lowest there is."""
    images = processor.image_processor
    longest_edge = getattr(getattr(images, "size", None), "longest_edge", None)
    if hasattr(images, "max_soft_tokens"):  # Gemma 4
        fitting = (budget for budget in SOFT_TOKEN_BUDGETS if budget <= max_tokens)
        images.max_soft_tokens = max(fitting, default=SOFT_TOKEN_BUDGETS[0])
    elif hasattr(images, "max_patches") and hasattr(processor, "image_seq_length"):  # InternVL: tiles and a thumbnail
        images.max_patches = max(max_tokens // processor.image_seq_length - 1, 1)
    elif longest_edge and hasattr(processor, "image_break_token"):  # Pixtral: a side's length
        side = math.isqrt(max_tokens) * processor.patch_size * processor.spatial_merge_size
        images.size = type(images.size)(longest_edge=side)
    elif longest_edge and hasattr(images, "merge_size"):  # Qwen and GLM: an area
        area = max_tokens * (images.patch_size * images.merge_size) ** 2
        images.size = type(images.size)(shortest_edge=min(images.size.shortest_edge, area // 4), longest_edge=area)
    else:
        return False
    return True


def bound_videos(videos: Any, sampling: FrameSampling) -> None:
    """`videos` is a video processor."""
    if sampling.fps:
        videos.do_sample_frames = True
        videos.fps = sampling.fps
        videos.num_frames = None
    if sampling.max_frames and hasattr(videos, "max_frames"):
        videos.max_frames = sampling.max_frames
    if sampling.max_frames and videos.num_frames:
        videos.num_frames = min(videos.num_frames, sampling.max_frames)


def chosen_frames(videos: Any, size: MediaSize, sampling: FrameSampling) -> Frames:
    """The processor's choice, thinned out where it does not heed the bounds."""
    frames = Frames.of(size._replace(presampled=True), videos, sampling.max_frames)
    with suppress(ValueError):  # of a video with fewer frames than the processor wants, all are taken
        frames = Frames.of(size, videos, sampling.max_frames)
    most = sampling.max_frames or MOST_FRAMES
    if sampling.fps and not size.presampled:
        at_that_rate = math.ceil(size.frame_count / size.fps * sampling.fps)
        most = min(most, max(at_that_rate, getattr(videos, "min_frames", None) or 1))
    numbers = frames.numbers or [0]  # a short video at a low rate may be left with none
    kept = spread(len(numbers), min(len(numbers), most))
    return Frames([int(numbers[place]) for place in kept], frames.fps)
