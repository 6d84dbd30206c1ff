"""Every key of a recipe, with its type, default and meaning. Their texts make the reference and the JSON Schema."""

import os
from dataclasses import MISSING, dataclass, field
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
    PLUGIN = "plugin"  # a path if it ends in .py, else a module's name
    RANKS = "ranks"


Count = Annotated[int, Bounds(1)]
Natural = Annotated[int, Bounds(0)]
Amount = Annotated[float, Bounds(0)]
Share = Annotated[float, Bounds(0, below=1)]
Location = Annotated[str, Spelling.PATH]
ModelName = Annotated[str, Spelling.MODEL]
Columns = dict[str, str | None]  # from Motley's names to a file's; None for one that is not to be read
Training = Literal["frozen", "lora", "full"]


def about(meaning: str, default: Any = None, shown: str | None = None) -> Any:
    """A key. `shown` stands for its default where that is worked out later."""
    given = {"default_factory": default} if default is dict else {"default": default}
    return field(**given, metadata={"meaning": meaning, "shown": shown})


@dataclass(frozen=True, kw_only=True)
class Layout:
    ranks: Annotated[tuple[int, ...], Spelling.RANKS] | None = about(
        "`0-3`, `0-1,6` or `[7]`. Every rank needs a module.", shown="all"
    )
    dp: Count | None = about(
        "Replicas. Weights, gradients and optimizer state are sharded over them (FSDP2).", shown="what is left"
    )
    replicate: Count | None = about(
        "Into how many full copies the replicas fall (HSDP). It divides `dp`.", shown="1; `dp` for a frozen encoder"
    )
    tp: Count = about("Tensor parallelism. In the LLM it includes sequence parallelism and a parallel loss.", 1)
    cp: Count = about("LLM only. Each rank takes a slice of every pack. They shard weights as `dp` ranks do.", 1)
    pp: Count = about("LLM only. Ranks of a pipeline, run as 1F1B.", 1)
    interleave: Count = about(
        "LLM only. Each rank takes so many stages, dealt out in turn. That divides the pipeline's bubble, for more "
        "transfers and more activations in flight.",
        1,
    )
    ep: Count = about(
        "LLM only. The experts are shared out over this many of a stage's `dp × cp × tp` ranks, and sharded over the "
        "rest.",
        1,
    )
    tp_plan: Literal["all", "mlp"] = about(
        "`mlp` splits only dense MLPs and the vocabulary, and every `tp` rank computes attention and Mamba whole. Use "
        "it with `recompute: blocks`.",
        "all",
    )
    stages: tuple[Count, ...] | None = about(
        "The layers in each of the `pp × interleave` stages, as `[8, 8, 7, 5]`. The default counts each kind of block, "
        "and the head on the data's supervised tokens.",
        shown="balanced by cost",
    )
    reshard: bool | None = about(
        "Whether gathered weights are dropped after each pass. If not, gradients are reduced once a step.",
        shown="true, but false under `pp`",
    )


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: Count = about("Adapters go on the linear layers of every block.", 16)
    alpha: Amount = about("They are scaled by `alpha / rank`.", 32.0)


@dataclass(frozen=True, kw_only=True)
class Module:
    """What the LLM and an encoder have in common."""

    model: ModelName | None = about(
        "A folder if there is one, else a hub name. An encoder's defaults to `llm.model` if that has a vision tower."
    )
    revision: str | None = about("A hub branch, tag or commit. The run keeps the commit.", shown="the latest")
    init: Literal["pretrained", "random"] = about(
        "`random` reads only the config and the tokenizer or image processor.", "pretrained"
    )
    config: dict[str, Any] = about(
        "Fields that replace those in the model's `config.json`, as `{num_hidden_layers: 4}`.", dict
    )
    train: Training = about("`frozen`, `lora` or `full`.", "frozen", "LLM `full`, encoder `frozen`")
    lr: Amount | None = about("The module's peak learning rate.", shown="`train.lr`")
    lora: Lora = Lora()
    recompute: Literal["none", "blocks"] = about(
        "`blocks` keeps only each layer's input, and runs the layer again in the backward pass.", "none"
    )
    layout: Layout = Layout()


@dataclass(frozen=True, kw_only=True)
class Projector:
    merge: Count | None = about("`n` turns each `n × n` patches, or `n` frames of audio, into one token.", shown="1")
    width: Count | None = about("The projector's inner width.", shown="the LLM's")
    train: Literal["frozen", "full"] = about("Or `frozen`.", "full")
    lr: Amount | None = about("Its peak learning rate.", shown="`train.lr`")


@dataclass(frozen=True, kw_only=True)
class Encoder(Module):
    modality: Literal["image", "audio"] | None = about("`image` or `audio`.", shown="the encoder's name")
    image_size: Count | None = about(
        "The side of the square that images are resized to, or of a tile. Positions are interpolated.",
        shown="the processor's",
    )
    min_tokens: Count | None = about("The fewest of the LLM's tokens that an image takes.", shown="1")
    max_tokens: Count | None = about("The most. With it, an image [keeps its shape](models.md#images).")
    window: Annotated[float, Bounds(0.1)] | None = about(
        "Seconds of [audio](models.md#audio) that are heard at once.", shown="30"
    )
    feature_layer: int | None = about(
        "Which of transformers' `hidden_states` are the features. An image's come before the final norm. Later layers "
        "don't run.",
        shown="-1",
    )
    projector: Projector = Projector()
    prefetch: Natural = about("Waves [encoded ahead](layouts.md#prefetch). Frozen encoders only.", 0)
    cache: Location | None = about(
        "A folder that [keeps its features](data.md#cached-features) for later epochs and runs. Frozen encoders only."
    )


@dataclass(frozen=True, kw_only=True)
class Llm(Module):
    train: Training = about("`frozen`, `lora` or `full`.", "full")
    balance_loss: Amount | None = about(
        "The factor of the [experts'](models.md#experts) balance loss. 0 turns it off.", shown="1e-4 if `full`, else 0"
    )
    router_bias_rate: Amount | None = about(
        "How far a router's selection bias moves in a step.", shown="1e-3 if `full`, else 0"
    )


@dataclass(frozen=True, kw_only=True)
class DataSet:
    path: Annotated[str, Spelling.PATTERN] = about("A file, folder, glob or hub name.", MISSING)
    weight: Amount | None = about(
        "Its share of the samples in a [mixture](data.md#mixtures). For `train` only, and for all entries or none."
    )
    columns: Columns | None = about("What this data set's columns hold.", shown="`data.columns`")
    ignore: tuple[str, ...] | None = about("Keys of this data set that are not to be read.", shown="`data.ignore`")
    encoding: str | None = about("The encoding of this data set's text files.", shown="`data.encoding`")
    prompt: str | None = about("The question for this data set's captions and transcripts.", shown="`data.prompt`")
    media_root: Location | None = about("What this data set's media paths are relative to.", shown="`data.media_root`")
    subset: str | None = about("Of a hub name.")
    split: str | None = about("Of a hub name.", shown="`train`; for `eval`, `validation` or else `test`")
    revision: str | None = about("Of a hub name.", shown="the latest")

    @property
    def on_hub(self) -> bool:
        """Paths are absolute once a recipe is loaded."""
        return not os.path.isabs(self.path)


@dataclass(frozen=True, kw_only=True)
class Data:
    train: tuple[DataSet, ...] = about("A file, folder, glob or hub name, or a list: see [Data](data.md).", MISSING)
    eval: tuple[DataSet, ...] = about("The same, held out.", ())
    media_root: Location | None = about("What media paths are relative to.", shown="the data file's folder")
    columns: Columns = about(
        "Motley's name for a column, and the file's: `{image: photo}`. A text may [join](data.md#columns) several, as "
        'in `{prompt: "{question}\\n{choices}"}`.',
        dict,
    )
    ignore: tuple[str, ...] = about("Keys that are not to be read, in a row, a turn or a part.", ())
    encoding: str | None = about(
        "The encoding of text files without a byte-order mark, such as `cp1252` for a CSV from Excel.", shown="UTF-8"
    )
    prompt: str | None = about("The question for rows that have only media and their text.")
    allow_downloads: bool = about("Lets indexing fetch media from `http` addresses.", False)
    chat_template: Location | None = about("A Jinja file to use.", shown="the model's")
    template_args: dict[str, Any] = about(
        "Switches of the chat template, as `{enable_thinking: false}`. They become the export's defaults.", dict
    )
    special_tokens: Literal["tokens", "text"] | None = about(
        "Whether the spelling of a special token in the data is that token, or stays text.",
        shown="text, but a file of rendered chats is refused",
    )
    max_length: Annotated[int, Bounds(2)] | None = about(
        "The most tokens in a sample, those of media included. Plain text is split at it, and a chat meets `too_long`.",
        shown="4096 for plain text; the model's context for a chat",
    )
    too_long: Literal["truncate", "skip", "error"] | None = about(
        "What becomes of a chat over `max_length`: it is cut, left out, or ends the run. The last two also apply to "
        "plain text.",
        shown="`truncate` if `max_length` is set; else it is a bad sample",
    )
    shuffle: bool = about("A new order in each epoch.", True)
    on_bad_sample: Literal["error", "skip"] = about("Or `skip`.", "error")
    max_bad_share: Amount = about("With `skip`, a larger share of bad samples ends the run.", 0.5)
    workers: Natural | None = about(
        "Processes for each rank that decode and plan ahead. With 0, the rank does it itself. If set, it is also the "
        "number that index.",
        shown="a rank's cores less one, at most 8",
    )
    cache: Location | None = about(
        "Where indexes are kept. It can be emptied between runs.", shown="`$MOTLEY_CACHE`, else `~/.cache/motley`"
    )


@dataclass(frozen=True, kw_only=True)
class Train:
    steps: Natural | None = about("The run's length, in place of `epochs`.")
    epochs: Amount | None = about("They follow each other without a break, so only the last batch is short.", shown="1")
    batch_size: Count | None = about("Samples for one update, in the whole job.", shown="32")
    batch_tokens: Count | None = about("In its place: as many whole samples as fit in so many tokens.")
    micro_tokens: Count = about(
        "The most tokens in a pack; a longer sample has a pack to itself. Changes memory and speed, not the result.",
        8192,
    )
    wave: Count | None = about(
        "Microbatches whose media are encoded together.",
        shown="the LLM's `pp`; at least 4 if all encoders are frozen and on its ranks",
    )
    lr: Amount = about("AdamW's peak rate.", 1e-4)
    warmup: Amount = about(
        "Below 1, a share of the steps; otherwise a number of steps. The first update has `lr / warmup`.", 0.03
    )
    decay: Literal["cosine", "linear", "constant"] = about("Or `linear` or `constant`.", "cosine")
    decay_to: Share = about("The share of the peak that the decay ends at.", 0.1)
    weight_decay: Amount = about("Never on norms or biases.", 0.0)
    betas: tuple[Share, Share] = about("AdamW's.", (0.9, 0.999))
    eps: Annotated[float, Bounds(1e-30)] = about("AdamW's.", 1e-8)
    max_grad_norm: Amount = about("Clips the norm over all modules together. 0 turns it off.", 1.0)
    max_skips: Count = about("This many steps in a row with a loss or gradient that is not finite end the run.", 10)
    seed: Natural = about("Of the order of samples and of new weights.", 0)
    precision: Literal["auto", "fp32", "bf16", "fp8"] = about(
        "`bf16` on GPUs that have it, else `fp32`; or [`fp8`](models.md#fp8). Trained weights, Adam's state and "
        "gradients summed over packs or ranks always stay fp32.",
        "auto",
    )
    device: Literal["auto", "cpu", "cuda"] = about("Or `cpu` or `cuda`.", "auto")
    share_gpus: bool = about("Lets several ranks use one GPU, to try a layout. Such a run is slow.", False)
    compile: bool | None = about(
        "`torch.compile` on each layer. It is refused elsewhere.", shown="on GPUs, except in fp32"
    )
    eval_every: Natural = about("Steps between evaluations. With `data.eval`, the last step always has one.", 0)
    save_every: Natural = about("Steps between checkpoints that are kept. The last step always has one.", 0)
    save_minutes: Amount = about(
        "The greatest age of the newest checkpoint. A rolling one is written in time, and replaced by the next. "
        "0 turns that off.",
        10.0,
    )
    keep_checkpoints: Count | None = about(
        "How many of the latest checkpoints are kept, beside the rolling one and the one with the best held-out loss.",
        shown="all",
    )
    save_in_background: bool = about(
        "Whether training goes on while a checkpoint is written, if the host has memory for a copy of it.", True
    )
    timeout: Annotated[float, Bounds(1, below=1e8)] = about(
        "Seconds without progress after which a rank counts as hung.", 1800.0
    )
    tensorboard: bool = about("Whether metrics go to TensorBoard too.", True)
    wandb: str | None = about("A Weights & Biases project, or `team/project`, to log to. It needs the `wandb` extra.")
    trace_steps: tuple[Count, ...] | None = about(
        "Steps whose [timeline](runs.md#timelines) is recorded; `[]` for none.",
        shown="5, or a shorter run's last, on up to 64 ranks",
    )
    hardware: Annotated[str, Spelling.HARDWARE] | None = about(
        "A [preset or file](planner.md#hardware), for the planner and for `utilisation`.", shown="the local device"
    )


@dataclass(frozen=True, kw_only=True)
class Recipe:
    version: Literal[1] = about("The recipe's format.", 1)
    plugins: tuple[Annotated[str, Spelling.PLUGIN], ...] | None = about(
        "Python modules, or files that end in `.py`, which every command and rank imports first."
    )
    encoders: dict[str, Encoder] = field(default_factory=dict)
    llm: Llm
    data: Data
    train: Train = Train()
    start_from: Location | None = about("Another run, whose weights this one [starts from](checkpoints.md#stages).")
    output: Location = about("The [run's folder](runs.md).", "runs/first")
    open_keys: tuple[str, ...] = field(default=(), metadata={"derived": True})  # those left to `layout: auto`

    def modules(self) -> dict[str, Module]:
        """The encoders, then the LLM, by name."""
        return {**self.encoders, LLM: self.llm}


LLM = "llm"
PRESETS = ("a100", "h100", "h200", "cpu")
DEFAULT_BATCH_SIZE = 32
DEFAULT_TEXT_LENGTH = 4096
RIVALS = (("steps", "epochs"), ("batch_size", "batch_tokens"))  # keys of `train` of which one at most is set


def modality_of(name: str, encoder: Encoder) -> str:
    return encoder.modality or name


def key_of(module: str) -> str:
    """Where a module's settings stand in the recipe."""
    return LLM if module == LLM else f"encoders.{module}"
