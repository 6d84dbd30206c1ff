"""Every key of a recipe, with its type and default. `docs/recipe.md` explains them."""

import os
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated, Any, Literal


@dataclass(frozen=True)
class Bounds:
    least: float
    below: float | None = None


class Spelling(Enum):
    """Values that are written in a way of their own."""

    PATH = "path"  # relative to the recipe
    PATTERN = "pattern"  # a path that may be a glob, or a hub name
    MODEL = "model"  # a folder if there is one, else a hub name
    HARDWARE = "hardware"  # a preset's name, else a path
    RANKS = "ranks"


Count = Annotated[int, Bounds(1)]
Natural = Annotated[int, Bounds(0)]
Amount = Annotated[float, Bounds(0)]
Share = Annotated[float, Bounds(0, below=1)]
Location = Annotated[str, Spelling.PATH]
ModelName = Annotated[str, Spelling.MODEL]
Columns = dict[str, str | None]  # from Motley's names to a file's; None for one that is not to be read
Training = Literal["frozen", "lora", "full"]


@dataclass(frozen=True, kw_only=True)
class Layout:
    ranks: Annotated[tuple[int, ...], Spelling.RANKS] | None = None
    dp: Count | None = None
    replicate: Count | None = None
    tp: Count = 1
    cp: Count = 1
    pp: Count = 1
    interleave: Count = 1
    ep: Count = 1
    tp_plan: Literal["all", "mlp"] = "all"
    stages: tuple[Count, ...] | None = None
    reshard: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: Count = 16
    alpha: Amount = 32.0


@dataclass(frozen=True, kw_only=True)
class Module:
    """What the LLM and an encoder have in common."""

    model: ModelName | None = None
    revision: str | None = None
    init: Literal["pretrained", "random"] = "pretrained"
    config: dict[str, Any] = field(default_factory=dict)
    train: Training = "frozen"
    lr: Amount | None = None
    lora: Lora = Lora()
    recompute: Literal["none", "blocks"] = "none"
    layout: Layout = Layout()


@dataclass(frozen=True, kw_only=True)
class Projector:
    merge: Count | None = None
    width: Count | None = None
    train: Literal["frozen", "full"] = "full"
    lr: Amount | None = None


@dataclass(frozen=True, kw_only=True)
class Encoder(Module):
    modality: Literal["image", "audio"] | None = None
    image_size: Count | None = None
    min_tokens: Count | None = None
    max_tokens: Count | None = None
    window: Annotated[float, Bounds(0.1)] | None = None
    feature_layer: int | None = None
    projector: Projector = Projector()
    prefetch: Natural = 0


@dataclass(frozen=True, kw_only=True)
class Llm(Module):
    train: Training = "full"
    balance_loss: Amount | None = None
    router_bias_rate: Amount | None = None


@dataclass(frozen=True, kw_only=True)
class DataSet:
    path: Annotated[str, Spelling.PATTERN]
    weight: Amount | None = None
    columns: Columns | None = None  # this and the next two take the place of those in `Data`
    prompt: str | None = None
    media_root: Location | None = None
    subset: str | None = None  # this and the next two are for the hub
    split: str | None = None
    revision: str | None = None

    @property
    def on_hub(self) -> bool:
        """Paths are absolute once a recipe is loaded."""
        return not os.path.isabs(self.path)


@dataclass(frozen=True, kw_only=True)
class Data:
    train: tuple[DataSet, ...]
    eval: tuple[DataSet, ...] = ()
    media_root: Location | None = None
    columns: Columns = field(default_factory=dict)
    prompt: str | None = None
    allow_downloads: bool = False
    chat_template: Location | None = None
    max_length: Annotated[int, Bounds(2)] = 4096
    too_long: Literal["truncate", "skip", "error"] = "truncate"
    shuffle: bool = True
    on_bad_sample: Literal["error", "skip"] = "error"
    max_bad_share: Amount = 0.5
    workers: Natural | None = None
    cache: Location | None = None


@dataclass(frozen=True, kw_only=True)
class Train:
    steps: Natural | None = None
    epochs: Amount | None = None
    batch_size: Count | None = None
    batch_tokens: Count | None = None
    micro_tokens: Count = 8192
    wave: Count | None = None
    lr: Amount = 1e-4
    warmup: Amount = 0.03
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    decay_to: Share = 0.1
    weight_decay: Amount = 0.0
    betas: tuple[Share, Share] = (0.9, 0.999)
    eps: Annotated[float, Bounds(1e-30)] = 1e-8
    max_grad_norm: Amount = 1.0
    max_skips: Count = 10
    seed: Natural = 0
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    share_gpus: bool = False
    compile: bool | None = None
    eval_every: Natural = 0
    save_every: Natural = 0
    keep_checkpoints: Count | None = None
    save_in_background: bool = True
    timeout: Annotated[float, Bounds(1, below=1e8)] = 1800.0
    tensorboard: bool = True
    wandb: str | None = None
    trace_steps: tuple[Count, ...] | None = None
    hardware: Annotated[str, Spelling.HARDWARE] | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    version: Literal[1] = 1
    encoders: dict[str, Encoder] = field(default_factory=dict)
    llm: Llm
    data: Data
    train: Train = Train()
    start_from: Location | None = None
    output: Location = "runs/first"
    open_keys: tuple[str, ...] = field(default=(), metadata={"derived": True})  # those left to `layout: auto`

    def modules(self) -> dict[str, Module]:
        """The encoders, then the LLM, by name."""
        return {**self.encoders, LLM: self.llm}


LLM = "llm"
PRESETS = ("a100", "h100", "h200", "cpu")
DEFAULT_BATCH_SIZE = 32
RIVALS = (("steps", "epochs"), ("batch_size", "batch_tokens"))  # keys of `train` of which one at most is set


def modality_of(name: str, encoder: Encoder) -> str:
    return encoder.modality or name


def key_of(module: str) -> str:
    """Where a module's settings stand in the recipe."""
    return LLM if module == LLM else f"encoders.{module}"
