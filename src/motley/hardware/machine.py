"""A machine in a few figures: a preset, a file, or the local device."""

import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import torch
import yaml

from motley.errors import MotleyError, either
from motley.hardware.allocator import prefer_expandable_segments
from motley.kernels.fp8 import FIRST_CAPABILITY
from motley.kernels.triton_operator import nvidia_capability
from motley.recipe import Train
from motley.recipe.parse import BadKey, parse
from motley.recipe.schema import PRESETS
from motley.recipe.sections import Section
from motley.recipe.values import Amount, Bounds, Choice, Count, Flag, Text
from motley.recipe.yaml_text import read_mapping

Rate = Annotated[float, Bounds(1e-6)]
USABLE = 0.92  # of the memory; the rest is for CUDA's context, NCCL's buffers and gaps between tensors


@dataclass(frozen=True, kw_only=True)
class Hardware(Section):
    """Rates are sustained ones, of one GPU. Those of links are for one direction, in gigabytes a second."""

    name: Text = "custom"
    device: Choice[Literal["cuda", "cpu"]] = "cuda"
    fp8: Flag = False
    gpus_per_node: Count
    memory_gib: Rate
    matmul_tflops: Rate  # in bf16
    fp32_tflops: Rate
    attention_tflops: Rate  # on long documents
    memory_gbps: Rate  # read and written together
    node_gbps: Rate
    network_gbps: Rate
    node_latency_us: Amount = 2.0  # of each hop of a collective
    network_latency_us: Amount = 6.0

    @property
    def usable_bytes(self) -> float:
        return USABLE * self.memory_gib * 2**30

    def machines(self, ranks: int) -> tuple[int, ...]:
        """The number of each rank's machine."""
        return tuple(rank // self.gpus_per_node for rank in range(ranks))

    def tflops(self, itemsize: int) -> float:
        """Sustained by matmuls on numbers of so many bytes."""
        return self.matmul_tflops if itemsize == 2 else self.fp32_tflops

    def as_yaml(self) -> str:
        return yaml.safe_dump(asdict(self), sort_keys=False, allow_unicode=True)


def read_hardware(name: str) -> Hardware:
    """A preset, or a file. A file that says `like: PRESET` needs only the figures that differ."""
    preset = name.lower() in PRESETS
    file = Path(__file__).parent / "presets" / f"{name.lower()}.yaml" if preset else Path(name)
    values = read_mapping(file, "hardware file", f"the presets are {either(PRESETS)}")
    try:
        if (like := values.pop("like", None)) is not None:
            if str(like).lower() not in PRESETS:
                raise BadKey("like", f"must be {either(PRESETS)}, got {like!r}")
            values = asdict(read_hardware(like)) | {"name": file.stem} | values
        return parse(Hardware, {"name": file.stem} | values, lambda _: file.parent)
    except BadKey as error:
        raise MotleyError(f"{file}: {error}") from None


def card_preset() -> str | None:
    """The preset of the local GPU's model."""
    card = torch.cuda.get_device_name().lower()
    return next((name for name in PRESETS if re.search(rf"{name}(?!\d)", card)), None)  # an A1000 is no A100


def local_hardware(settings: Train, device: str) -> Hardware:
    """What a job here runs on. Nothing is measured, so that machines of one kind come to the same plan."""
    if settings.hardware or device == "cpu":
        return read_hardware(settings.hardware or "cpu")
    prefer_expandable_segments()
    card = torch.cuda.get_device_properties(0)
    preset = read_hardware(card_preset() or "a100")
    fp8 = nvidia_capability() >= FIRST_CAPABILITY
    return replace(preset, name=card.name, memory_gib=round(card.total_memory / 2**30, 1), fp8=fp8)
