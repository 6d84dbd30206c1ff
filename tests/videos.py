"""Small videos for tests, written with PyAV, and their frames as a plain reader decodes them."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".webm": "libvpx-vp9", ".avi": "mpeg4"}
B_FRAMES = {"bf": "2", "b_strategy": "0"}
SETTINGS = {"mpeg4": B_FRAMES, "libx264": B_FRAMES | {"x264-params": "asm=0"}}  # with SIMD, its output varies
KEYFRAME_EVERY = 12
MILLISECOND = Fraction(1, 1000)


def pictures(count, size=(32, 24), seed=0):
    """A pattern that drifts, so that each frame differs from all others and is still predicted from its neighbours."""
    width, height = size
    blocks = np.random.default_rng(seed).integers(256, size=(height // 4 + 1, (width + count) // 4 + 1, 3))
    pattern = blocks.astype(np.uint8).repeat(4, axis=0).repeat(4, axis=1)
    return [np.ascontiguousarray(pattern[:height, number : number + width]) for number in range(count)]


def write(
    path, frames=30, fps=10, size=(32, 24), seed=0, *, codec=None, times=None, options=None, muxer=None, edit=None
):
    """Writes a video, with B-frames where the codec has them, and returns its path.

    `size` is the width and height. `times` are the frames' milliseconds, for a variable rate or a late start.
    `options` go to the encoder and `muxer` to the container. `edit` is given the stream before anything is written.
    """
    codec = codec or CODECS[Path(path).suffix]
    with av.open(str(path), "w", container_options=muxer or {}) as container:
        settings = {"g": str(KEYFRAME_EVERY), **SETTINGS.get(codec, {}), **(options or {})}
        stream = container.add_stream(codec, Fraction(fps), settings)
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.thread_count = 1
        stream.codec_context.time_base = MILLISECOND if times else 1 / Fraction(fps)
        if edit:
            edit(stream)
        with ThreadPoolExecutor(1) as thread:  # as root, SVT-AV1 gives the thread that opens it real-time priority
            thread.submit(stream.codec_context.open, strict=False).result()
        for picture, time in zip(
            pictures(len(times) if times else frames, size, seed), times or range(frames), strict=True
        ):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts = time
            frame.time_base = stream.codec_context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def decoded(path):
    """Every frame as an array, from one pass without a seek, as transformers' PyAV reader gives them."""
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
