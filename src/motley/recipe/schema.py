"""Every key of a recipe, with its type, default and help. `scripts/reference` writes the docs' tables from this."""

import os
import re
from dataclasses import MISSING, dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import CoreSchema

from motley.recipe.objectives import CrossEntropy, WrittenObjective
from motley.recipe.sections import Section, derived, setting
from motley.recipe.values import (
    EXPONENT_TEXT,
    Amount,
    Bounds,
    ByName,
    Choice,
    Count,
    DataName,
    Flag,
    HardwareName,
    Integer,
    Location,
    ModelName,
    Natural,
    OneOrMore,
    PluginName,
    Ranks,
    Share,
    Text,
    Two,
    is_collection,
)

LLM = "llm"
PRESETS = ("a100", "h100", "h200", "cpu")
DEFAULT_BATCH_SIZE = 32
DEFAULT_TEXT_LENGTH = 4096
EXCLUSIVE_PAIRS = (("steps", "epochs"), ("batch_size", "batch_tokens"))  # keys of `train`: at most one of a pair is set

Columns = ByName[Text | None]  # from Motley's names to a file's; None for a column that is not to be read
Recompute = Literal["none", "selective", "blocks"]
Training = Literal["frozen", "lora", "full"]
_TRAINING_HELP = (
    "Which of the module's weights learn: `frozen` trains none, `lora` trains low-rank adapters on top of them, and "
    "`full` trains all."
)


@dataclass(frozen=True, kw_only=True)
class Layout(Section):
    """Where a module runs, and how it is split."""

    ranks: Ranks | None = setting(
        "The ranks that hold this module, as `0-3`, `0-1,6` or `[7]`. Every rank needs a module.", shown="all"
    )
    dp: Count | None = setting(
        "The data-parallel size. Weights, gradients and optimizer state are sharded over these replicas (FSDP).",
        shown="what is left",
    )
    replicate: Count | None = setting(
        "The number of full copies of the weights among the `dp` replicas (HSDP). It divides `dp`: 1 shards over all "
        "of them, and `dp` shards nothing.",
        shown="1; `dp` for a frozen encoder",
    )
    tp: Count = setting(
        "The tensor-parallel size. In the LLM it includes sequence parallelism and a vocabulary-parallel loss.", 1
    )
    cp: Count = setting(
        "The context-parallel size, for the LLM only. Each of these ranks takes a slice of every pack, and they shard "
        "weights as `dp` ranks do.",
        1,
    )
    pp: Count = setting("The pipeline-parallel size, for the LLM only. The schedule is 1F1B.", 1)
    interleave: Count = setting(
        "The number of virtual pipeline stages on each rank, for the LLM only. It divides the pipeline's bubble, at "
        "the cost of more transfers and more activations in flight.",
        1,
    )
    ep: Count = setting(
        "The expert-parallel size, for the LLM only. The experts are shared out over this many of a pipeline stage's "
        "`dp × cp × tp` ranks, and sharded over the rest.",
        1,
    )
    tp_plan: Choice[Literal["all", "mlp"]] = setting(
        "What tensor parallelism splits in the LLM. `all` splits attention and Mamba too. `mlp` splits only dense MLPs "
        "and the vocabulary, and every `tp` rank computes attention and Mamba whole; use it with `recompute: blocks`.",
        "all",
    )
    stages: OneOrMore[Count] | None = setting(
        "The number of layers in each of the LLM's `pp × interleave` pipeline stages, as `[8, 8, 7, 5]`. The default "
        "counts each kind of block, and the head on the data's supervised tokens.",
        shown="balanced by cost",
    )
    reshard: Flag | None = setting(
        "Whether FSDP frees a layer's gathered weights after each pass. `false` keeps them for the step, which takes "
        "more memory and fewer all-gathers.",
        shown="true, but false under `pp`",
    )
    shard_gradients: Flag | None = setting(
        "Whether FSDP reduce-scatters a layer's gradients in every microbatch. `false` sums them whole in fp32 and "
        "reduces them once a step, which takes more memory.",
        shown="as `reshard`",
    )


@dataclass(frozen=True, kw_only=True)
class Lora(Section):
    """The adapters of a module with `train: lora`."""

    rank: Count = setting("The rank of the LoRA adapters.", 16)
    alpha: Amount = setting("The strength of the LoRA adapters: their output is scaled by `alpha / rank`.", 32.0)
    targets: OneOrMore[Choice[Literal["attention", "mlp", "experts"]]] | None = setting(
        "The linear layers that get LoRA adapters. `attention` is those of all blocks that mix tokens, Mamba too. "
        "`mlp` is those of MLPs and shared experts. `experts` is those of each routed expert, in an LLM of one of "
        "Motley's own families; they get adapters only if it is named.",
        shown="all but routed experts",
    )


@dataclass(frozen=True, kw_only=True)
class Module(Section):
    """What the LLM and an encoder have in common."""

    model: ModelName | None = setting(
        "The model to load: a folder if there is one, else a hub name. An encoder's defaults to `llm.model` if that "
        "has a vision tower."
    )
    revision: Text | None = setting(
        "The branch, tag or commit of a model on the hub. The run keeps the commit.", shown="the latest"
    )
    init: Choice[Literal["pretrained", "random"]] = setting(
        "Where the first weights come from. `pretrained` loads the model's. `random` draws new ones, and reads only "
        "the config and the tokenizer or image processor.",
        "pretrained",
    )
    config: ByName[Any] = setting(
        "Fields that replace those in the model's `config.json`, as `{num_hidden_layers: 4}`.", dict
    )
    train: Choice[Training] = setting(_TRAINING_HELP, "frozen", "LLM `full`, encoder `frozen`")
    lr: Amount | None = setting("The module's peak learning rate.", shown="`train.lr`")
    lora: Lora = setting("The rank and strength of the adapters, with `train: lora`.", Lora())
    recompute: Choice[Recompute] = setting(
        "Activation checkpointing. `none` keeps activations for the backward pass. `blocks` keeps only each layer's "
        "input, and runs the layer again in the backward pass. `selective` also keeps what is dear to redo: the "
        "results of attention and of exchanges between ranks.",
        "none",
        "`none`, if that fits",
        changes_result=False,
    )
    layout: Layout = setting(
        "The module's ranks and parallel sizes. `auto` leaves them to the planner.", Layout(), changes_result=False
    )


@dataclass(frozen=True, kw_only=True)
class Projector(Section):
    """The MLP between an encoder and the LLM."""

    merge: Count | None = setting(
        "How many of the encoder's features make one token of the LLM: `n` merges `n × n` patches, or `n` frames of "
        "audio.",
        shown="1",
    )
    width: Count | None = setting("The hidden width of the projector's MLP.", shown="the LLM's")
    train: Choice[Literal["frozen", "full"]] = setting(
        "Whether the projector learns: `full` trains it, and `frozen` leaves it as it is.", "full"
    )
    lr: Amount | None = setting("The projector's peak learning rate.", shown="`train.lr`")


@dataclass(frozen=True, kw_only=True)
class Encoder(Module):
    """An encoder of images or audio, with its projector."""

    modality: Choice[Literal["image", "audio"]] | None = setting(
        "Which of the data's media this encoder takes: `image` or `audio`.", shown="the encoder's name"
    )
    image_size: Count | None = setting(
        "The side, in pixels, of the square that images are resized to, or of a tile. Position embeddings are "
        "interpolated.",
        shown="the processor's",
    )
    min_tokens: Count | None = setting("The fewest of the LLM's tokens that an image takes.", shown="1")
    max_tokens: Count | None = setting(
        "The most of the LLM's tokens that an image takes. If it is set, an image [keeps its shape](models.md#images)."
    )
    fps: Annotated[float, Bounds(1e-6)] | None = setting(
        "How many frames a second are taken of a [video](data.md#video).", shown="the processor's, or 2"
    )
    max_frames: Count | None = setting(
        "The most frames that are taken of a video. Those of a longer one lie further apart.",
        shown="the processor's, or 32",
    )
    window: Annotated[float, Bounds(0.1)] | None = setting(
        "The seconds of [audio](models.md#audio) that the encoder takes at once.", shown="30"
    )
    feature_layer: Integer | None = setting(
        "Which layer's output goes to the projector, as an index into transformers' `hidden_states`. An image's "
        "features come before the final norm. Later layers don't run.",
        shown="-1",
    )
    projector: Projector = setting("The MLP that turns the encoder's features into the LLM's tokens.", Projector())
    prefetch: Natural = setting(
        "How many waves of microbatches a frozen encoder may [encode ahead](layouts.md#prefetch) of the LLM. 0 turns "
        "that off.",
        0,
        changes_result=False,
    )
    cache: Location | None = setting(
        "A folder that [keeps a frozen encoder's features](data.md#cached-features) for later epochs and runs.",
        changes_result=False,
    )


@dataclass(frozen=True, kw_only=True)
class Llm(Module):
    """The language model."""

    train: Choice[Training] = setting(_TRAINING_HELP, "full")
    quantize: Choice[Literal["none", "nf4"]] = setting(
        "How the frozen matrices of the LLM's layers are held: with `none` in the run's precision, and with "
        "[`nf4`](one-card.md#4-bit-weights) in 4 bits, as in QLoRA. It needs `train: lora` or `frozen`.",
        "none",
    )
    offload: Flag = setting(
        "Whether the inputs that recomputed layers keep [wait in host memory](one-card.md#long-samples) for the "
        "backward pass. With it, `recompute` is `blocks` unless it is set.",
        False,
        "false, if that fits",
        changes_result=False,
    )
    balance_loss: Amount | None = setting(
        "The factor of the load-balancing loss of a model with [experts](models.md#experts). 0 turns it off.",
        shown="1e-4 if `full`, else 0",
    )
    router_bias_rate: Amount | None = setting(
        "How far a router's selection bias moves in a step, to balance the experts' load. 0 keeps the bias fixed.",
        shown="1e-3 if `full`, else 0",
    )


@dataclass(frozen=True, kw_only=True)
class DataSet(Section):
    """An entry of `data.train` or `data.eval`."""

    path: DataName = setting("Where this data set is: a file, folder, glob or hub name.", MISSING)
    weight: Amount | None = setting(
        "This data set's share of the samples in a [mixture](data.md#mixtures), relative to the other weights. For "
        "`data.train` only, and for all of its entries or none."
    )
    columns: Columns | None = setting(
        "Motley's name for a column, and this data set's, as `{image: photo}`.", shown="`data.columns`"
    )
    ignore: OneOrMore[Text] | None = setting(
        "Keys of this data set that are not to be read, in a row, a turn or a part.", shown="`data.ignore`"
    )
    encoding: Text | None = setting("The encoding of this data set's text files.", shown="`data.encoding`")
    prompt: Text | None = setting("The question for this data set's captions and transcripts.", shown="`data.prompt`")
    media_root: Location | None = setting(
        "The folder that this data set's media paths are relative to.", shown="`data.media_root`"
    )
    subset: Text | None = setting("Which subset (configuration) of a data set on the hub is read.")
    split: Text | None = setting(
        "Which split of a data set on the hub is read.", shown="`train`; for `eval`, `validation` or else `test`"
    )
    revision: Text | None = setting("The branch, tag or commit of a data set on the hub.", shown="the latest")

    @property
    def on_hub(self) -> bool:
        """Whether `path` is a hub name. All other paths are absolute once a recipe is loaded."""
        return not os.path.isabs(self.path)


def _expand_bare_path(entry: Any) -> Any:
    return entry if is_collection(entry) else {"path": entry}


DataSets = OneOrMore[Annotated[DataSet, BeforeValidator(_expand_bare_path, json_schema_input_type=str | DataSet)]]


def _read_held_out(value: Any, read_data_sets: ValidatorFunctionWrapHandler) -> Any:
    """A fraction is a share of the training data. All else names data sets."""
    in_exponent_form = isinstance(value, str) and re.match(EXPONENT_TEXT["pattern"], value)
    if not isinstance(value, float) and not in_exponent_form:
        return read_data_sets(value)
    share = float(value)
    if not 0 < share < 1:
        raise ValueError(f"a share of data.train is above 0 and below 1, as in 0.05, got {value}")
    return share


def _held_out_schema(_: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    # As a union, it would put its members' names into an error's place.
    share = Annotated[float, Field(gt=0, lt=1)]
    reader = WrapValidator(_read_held_out, json_schema_input_type=DataSets | share)
    return handler.generate_schema(Annotated[DataSets, reader])


HeldOut = Annotated[tuple[DataSet, ...] | float, GetPydanticSchema(_held_out_schema)]


@dataclass(frozen=True, kw_only=True)
class Data(Section):
    """The data sets, and how their rows become samples."""

    train: DataSets = setting(
        "The [data](data.md) to train on: a file, folder, glob or hub name, or a list of them.", MISSING
    )
    eval: HeldOut = setting(
        "Held-out data for the evaluation loss and `motley eval`: a file, folder, glob or hub name, or a list of them. "
        "A [share](data.md#held-out-data) such as `0.05` holds out that much of `train`, and is not free to edit.",
        (),
        changes_result=False,  # `result_changes` compares a share
    )
    eval_seed: Natural | None = setting(
        "The seed that picks the held-out rows, if `eval` is a share of `train`.", shown="`train.seed`"
    )
    media_root: Location | None = setting(
        "The folder that the data's media paths are relative to.", shown="the data file's folder"
    )
    columns: Columns = setting(
        "Motley's name for a column, and the file's, as `{image: photo}`. A text may [join](data.md#columns) several "
        'columns, as in `{prompt: "{question}\\n{choices}"}`.',
        dict,
    )
    ignore: OneOrMore[Text] = setting("Keys of the data that are not to be read, in a row, a turn or a part.", ())
    encoding: Text | None = setting(
        "The encoding of text files without a byte-order mark, such as `cp1252` for a CSV from Excel.", shown="UTF-8"
    )
    prompt: Text | None = setting("The question for rows that have only media and their caption or transcript.")
    allow_downloads: Flag = setting("Whether indexing may fetch media that the data gives as `http` addresses.", False)
    chat_template: Location | None = setting(
        "A Jinja file that takes the place of the model's chat template.", shown="the model's"
    )
    template_args: ByName[Any] = setting(
        "Switches of the chat template, as `{enable_thinking: false}`. They become the export's defaults.", dict
    )
    special_tokens: Choice[Literal["tokens", "text"]] | None = setting(
        "What the spelling of a special token in the data becomes: with `tokens` that special token, and with `text` "
        "ordinary text.",
        shown="text, but a file of rendered chats is refused",
    )
    max_length: Annotated[int, Bounds(2)] | None = setting(
        "The most tokens in a sample, those of media included. Longer plain text is split into several samples, and "
        "`too_long` decides what becomes of a longer chat.",
        shown="4096 for plain text; the model's context for a chat",
    )
    too_long: Choice[Literal["truncate", "skip", "error"]] | None = setting(
        "What becomes of a chat over `max_length`: `truncate` cuts it, `skip` leaves it out, and `error` ends the run. "
        "The last two also apply to plain text.",
        shown="`truncate` if `max_length` is set; else it is a bad sample",
    )
    shuffle: Flag = setting(
        "Whether each epoch draws the samples in a new order. `false` keeps the files' order.", True
    )
    on_bad_sample: Choice[Literal["error", "skip"]] = setting(
        "What becomes of a sample that cannot be read: `error` ends the run, and `skip` leaves it out and lists it in "
        "`skipped.jsonl`.",
        "error",
        changes_result=False,
    )
    max_bad_share: Amount = setting(
        "The largest share of bad samples that `on_bad_sample: skip` lets pass, from 0 to 1. More end the run.",
        0.5,
        changes_result=False,
    )
    workers: Natural | None = setting(
        "The number of processes for each rank that decode media and plan steps ahead. With 0, the rank does it "
        "itself. If set, it is also the number of processes that index.",
        shown="a rank's cores less one; at most 8, or 16 with videos",
        changes_result=False,
    )
    cache: Location | None = setting(
        "The folder that keeps the data's indexes. It can be emptied between runs.",
        shown="`$MOTLEY_CACHE`, else `~/.cache/motley`",
        changes_result=False,
    )

    @property
    def eval_share(self) -> float | None:
        """The share of `train` that is held out, if `eval` is one."""
        return self.eval if isinstance(self.eval, float) else None

    @property
    def eval_sets(self) -> tuple[DataSet, ...]:
        """The data sets that `eval` names. A share names none."""
        return self.eval if isinstance(self.eval, tuple) else ()


@dataclass(frozen=True, kw_only=True)
class Train(Section):
    """The run's length, batches, optimizer, checkpoints and logs."""

    # A run may be made longer or shorter when it resumes. It is then told that its schedule stretches.
    steps: Natural | None = setting("The run's length in optimizer steps, in place of `epochs`.", changes_result=False)
    epochs: Amount | None = setting(
        "The run's length in passes over the data. Epochs follow each other without a break, so only the last batch "
        "is short.",
        shown="1",
        changes_result=False,
    )
    batch_size: Count | None = setting("The global batch size: the samples of one step, over all ranks.", shown="32")
    batch_tokens: Count | None = setting(
        "The global batch size in tokens, in place of `batch_size`: a step takes as many whole samples as fit."
    )
    micro_tokens: Count = setting(
        "The most tokens in a pack, which is one replica's microbatch. A longer sample has a pack to itself. It "
        "changes memory and speed, not the result.",
        8192,
        "8192, if that fits",
        changes_result=False,
    )
    wave: Count | None = setting(
        "The number of microbatches whose media are encoded and sent to the LLM together.",
        shown="the LLM's `pp`; at least 4 if all encoders are frozen and on its ranks",
        changes_result=False,
    )
    optimizer: Choice[Literal["adamw", "muon"]] = setting(
        "The [update rule](optimizers.md): `adamw`, or `muon` for the layers' matrices with AdamW for all other "
        "weights.",
        "adamw",
    )
    lr: Amount = setting("The peak learning rate of every module and projector that sets no `lr` of its own.", 1e-4)
    warmup: Amount = setting(
        "The length of the learning rate's linear warm-up: below 1 a share of the steps, otherwise a number of steps. "
        "The first update has `lr / warmup`.",
        0.03,
    )
    decay: Choice[Literal["cosine", "linear", "constant"]] = setting(
        "How the learning rate falls to `decay_to` after the warm-up: along half a `cosine`, along a `linear` slope, "
        "or with `constant` not at all.",
        "cosine",
    )
    decay_to: Share = setting("The learning rate that the decay ends at, as a share of its peak.", 0.1)
    weight_decay: Amount = setting("The decoupled weight decay. It never applies to norms or biases.", 0.0)
    betas: Two[Share] = setting("The decay rates of AdamW's first and second moments.", (0.9, 0.999))
    eps: Annotated[float, Bounds(1e-30)] = setting("The term that AdamW adds to the denominator of its update.", 1e-8)
    momentum: Share = setting("The decay rate of Muon's momentum.", 0.95)
    max_grad_norm: Amount = setting(
        "The norm that gradients are clipped to, over all modules together. 0 turns clipping off.", 1.0
    )
    max_skips: Count = setting(
        "A step whose loss or gradient is not finite is skipped, and this many in a row end the run.",
        10,
        changes_result=False,
    )
    seed: Natural = setting("The seed for the order of samples and for new weights.", 0)
    precision: Choice[Literal["auto", "fp32", "bf16", "fp8"]] = setting(
        "The precision that modules compute in: `fp32`, `bf16` or [`fp8`](models.md#fp8). `auto` is `bf16` on GPUs "
        "that have it, else `fp32`. Trained weights, the optimizer's state and gradients summed over packs or ranks "
        "always stay fp32.",
        "auto",
    )
    device: Choice[Literal["auto", "cpu", "cuda"]] = setting(
        "What the ranks compute on: `cuda` or `cpu`. `auto` is `cuda` if there is a GPU.", "auto", changes_result=False
    )
    share_gpus: Flag = setting(
        "Whether several ranks may use one GPU, to try a layout. Such a run is slow.", False, changes_result=False
    )
    compile: Flag | None = setting(
        "Whether each layer runs through `torch.compile`. `true` is refused except in bf16 or fp8 on a GPU.",
        shown="on GPUs, except in fp32",
        changes_result=False,
    )
    eval_every: Natural = setting(
        "The steps between evaluations on `data.eval`. The last step always has one, and with 0 it has the only one. "
        "The step with the [best](checkpoints.md#the-best-checkpoint) held-out loss is saved.",
        0,
        changes_result=False,
    )
    patience: Count | None = setting(
        "The number of evaluations in a row without a better held-out loss after which the run "
        "[stops early](checkpoints.md#stopping-early). It needs `eval_every`.",
        shown="it never stops early",
        changes_result=False,
    )
    save_every: Natural = setting(
        "The steps between checkpoints that are kept. The last step always has one, and with 0 it has the only one.",
        0,
        changes_result=False,
    )
    save_minutes: Amount = setting(
        "The greatest age, in minutes, of the newest checkpoint. A rolling one is written in time, and replaced by the "
        "next. 0 turns that off.",
        10.0,
        changes_result=False,
    )
    keep_checkpoints: Count | None = setting(
        "How many of the latest checkpoints are kept, beside the rolling one and the one with the best held-out loss.",
        shown="all",
        changes_result=False,
    )
    save_in_background: Flag = setting(
        "Whether training goes on while a checkpoint is written, if the host has memory for a copy of it.",
        True,
        changes_result=False,
    )
    timeout: Annotated[float, Bounds(1, below=1e8)] = setting(
        "The seconds without progress after which a rank counts as hung, which ends the job.",
        1800.0,
        changes_result=False,
    )
    tensorboard: Flag = setting(
        "Whether metrics go to TensorBoard as well as to `metrics.jsonl`.", True, changes_result=False
    )
    wandb: Text | None = setting(
        "A Weights & Biases project, or `team/project`, to log to. It needs the `wandb` extra.", changes_result=False
    )
    trace_steps: OneOrMore[Count] | None = setting(
        "The steps whose [timeline](runs.md#timelines) is recorded; `[]` for none.",
        shown="5, or a shorter run's last, on up to 64 ranks",
        changes_result=False,
    )
    hardware: HardwareName | None = setting(
        "The machine that the planner and the `utilisation` metric assume: a [preset or a file](planner.md#hardware).",
        shown="the local device",
        changes_result=False,
    )


@dataclass(frozen=True, kw_only=True)
class Recipe(Section):
    """What to train, on which data, and how."""

    version: Choice[Literal[1]] = setting("The version of the recipe's format, which can only be `1`.", 1)
    plugins: OneOrMore[PluginName] | None = setting(
        "[Your own code](extending.md), which every command and rank imports first: names of Python modules, or files "
        "that end in `.py`.",
        changes_result=False,  # so that a file may move
    )
    encoders: ByName[Encoder] = setting(
        "The encoders of images and audio, by name. Without any, text alone trains.", dict
    )
    llm: Llm = setting("The language model, and how it trains.", MISSING)
    objective: WrittenObjective = setting(
        "The [loss](objectives.md) that training lowers: `cross_entropy`, `dpo`, `distill`, `grpo` or a `plugin`'s. "
        "With settings, it is written as `{kind: dpo, beta: 0.1}`.",
        CrossEntropy(),
        "`cross_entropy`",
    )
    data: Data = setting("What to train and evaluate on, and how it is read.", MISSING)
    train: Train = setting("How long to train, with which batches and optimizer, and what to save and log.", Train())
    start_from: Location | None = setting(
        "Another run, whose weights this one [starts from](checkpoints.md#stages). `RUN@best` takes its best ones."
    )
    output: Annotated[Location, Field(validate_default=True)] = setting(
        "The [folder](runs.md) for the run's checkpoints and metrics. If it holds a run, that run resumes.",
        "runs/first",  # validated, since it is relative to the recipe too
        changes_result=False,
    )
    open_keys: SkipJsonSchema[tuple[str, ...]] = derived(())  # the dotted keys that are left to `layout: auto`
    # The dotted keys of the memory settings that it does not set. A run changes them if it would not fit.
    unset_keys: SkipJsonSchema[tuple[str, ...]] = derived((), compare=False)

    def modules(self) -> dict[str, Module]:
        """The encoders, then the LLM, by name."""
        return {**self.encoders, LLM: self.llm}


def modality_of(name: str, encoder: Encoder) -> str:
    return encoder.modality or name


def key_of(module: str) -> str:
    """The dotted key of a module's settings in the recipe."""
    return LLM if module == LLM else f"encoders.{module}"
