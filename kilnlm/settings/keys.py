"""Every setting: its type, default and help, what its change means for a run, and when it has no effect."""

import dataclasses
import keyword
import math
from dataclasses import dataclass
from typing import Any, Literal, NewType, Self, TypeVar

from kilnlm.messages import UserError
from kilnlm.settings import effects as idle
from kilnlm.settings.decay import Default
from kilnlm.settings.registry import COOLDOWN, known, register

T = TypeVar("T")

Steps = NewType("Steps", float)  # a whole number of steps, or a fraction below 1 of the budget
Ratio = NewType("Ratio", str)  # '8/3' or a number, kept as written so that it stays exact

# On whose change a run is no longer the same run. A branch may change all but MODEL's.
MODEL, TRAINING, EXECUTION = "model", "training", "execution"
OPTIM_ARGS = "optim_args"
FORMAT_VERSION = 3  # of checkpoints and run folders
MAX_RATE = 1e30  # Above float32's range, torch's optimizers fail instead of diverging.


@dataclass(frozen=True)
class Key:
    type: Any
    default: Any
    kind: str
    help: str
    low: float = 0
    high: float = math.inf
    idle_if: tuple[idle.Idle, ...] = ()
    names: str | None = None  # the kind of registered thing that its value names


def key(default: T, kind: str, help: str, low: float = 0, high: float = math.inf, **more: Any) -> T:
    if callable(more.get("idle_if")):
        more["idle_if"] = (more["idle_if"],)
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, "low": low, "high": high} | more)


# fmt: off
@dataclass(frozen=True)
class Settings:
    trainset_path: str | dict[str, float] | None = key(
        None, EXECUTION, "training tokens or text (a folder, file or glob), or a mapping from such paths to weights")
    validset_path: str | dict[str, str] | None = key(
        None, EXECUTION, "validation tokens or text, or a mapping from names to such paths")
    seq_len: int = key(1024, MODEL, "tokens in a row", low=1, high=1 << 26)
    vocab_size: int | None = key(None, MODEL, "rows of the embedding; null takes it from the data", low=1, high=1e15)
    tokenizer: str | None = key(None, EXECUTION, "the tokenizer of text, and of token files that name none")
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = key(
        None, EXECUTION, "the width of raw token files that don't say theirs", idle_if=idle.DTYPE_IS_KNOWN)
    sampler: Literal["random", "sequential", "stateful_random", "stateful_sequential"] = key(
        "random", TRAINING, "the order of rows; all resume exactly, so `stateful_` changes nothing")
    sampler_seed: int | None = key(None, TRAINING, "seed of the shuffle; null uses seed", idle_if=idle.SEQUENTIAL)
    num_workers: int = key(2, EXECUTION, "threads that read updates ahead; 0 reads in the loop", high=256)
    intra_doc_masking: bool = key(False, TRAINING, "keep attention within a document, and restart positions")
    separator_id: int | None = key(
        None, TRAINING, "the id that ends a document; null takes the tokenizer's", idle_if=idle.UNMASKED)

    plugins: str | None = key(None, EXECUTION, "Python files or modules with ideas of your own, with commas between")
    allow_changed_plugins: bool = key(False, EXECUTION, "go on with, score or export a run whose plugins have changed")
    model: str = key("transformer", MODEL, "or pythia-160m and its kin, or a Hugging Face name, folder or config.json")
    init_from: str | None = key(None, MODEL, "take the first weights from a run, a checkpoint or a pretrained model")
    reinit: str | None = key(None, MODEL, "patterns of parameter names, such as *.gate_proj.weight, to draw again")
    trust_remote_code: bool = key(
        False, EXECUTION, "let a Hugging Face model run the code that comes with it", idle_if=idle.OUR_MODEL)
    import_packages: str | None = key(
        None, EXECUTION, "modules that register more architectures, with commas between", idle_if=idle.OUR_MODEL)
    d_model: int = key(768, MODEL, "width of the residual stream", low=1, high=1 << 20, idle_if=idle.HUGGING_FACE)
    n_layers: int = key(12, MODEL, "transformer blocks", low=1, high=1 << 16, idle_if=idle.HUGGING_FACE)
    n_heads: int = key(12, MODEL, "query heads", low=1, idle_if=idle.HUGGING_FACE)
    n_kv_heads: int | None = key(
        None, MODEL, "key and value heads; null uses n_heads", low=1, idle_if=idle.NO_ATTENTION)
    expand: Ratio = key(
        Ratio("8/3"), MODEL, "MLP width over d_model; the width is rounded up to a multiple of 256",
        idle_if=(idle.HUGGING_FACE, idle.BESIDE_EXPERT_WIDTH))
    mixers: str = key(
        "attention", MODEL, "attention, window, deltanet, mom or a plugin's; a pattern such as a,a,b repeats",
        names="mixer", idle_if=idle.HUGGING_FACE)
    mlp_class: str = key(
        "glu", MODEL, "glu (SwiGLU), mlp (plain SiLU), mlp_relu_sq, moe, or a plugin's", names="mlp",
        idle_if=idle.HUGGING_FACE)
    attention_window: int = key(
        128, MODEL, "tokens that a token of window sees, itself included", low=1, high=1 << 26, idle_if=idle.NO_WINDOW)
    n_memories: int = key(4, MODEL, "memories of mom, beside its shared one", low=1, high=256, idle_if=idle.NO_MOM)
    memories_per_token: int = key(2, MODEL, "how many of them a token writes and reads", low=1, idle_if=idle.NO_MOM)
    n_experts: int = key(8, MODEL, "experts in each layer of moe", low=1, high=4096, idle_if=idle.NO_MOE)
    experts_per_token: int = key(2, MODEL, "how many of them a token goes through", low=1, idle_if=idle.NO_MOE)
    expert_width: int | None = key(
        None, MODEL, "one expert's width; null uses the width from expand", low=1, high=1 << 26, idle_if=idle.NO_MOE)
    balance_weight: float = key(0.01, TRAINING, "weight of the balance loss of moe and mom", idle_if=idle.NO_ROUTER)
    addons: str | None = key(
        None, MODEL, "of short_conv, bigrams, value_embeddings, ngram_copy and plugins', with commas",
        names="addon", idle_if=idle.HUGGING_FACE)
    bigram_rows: int = key(32_749, MODEL, "rows of the table of bigrams", low=1, high=1 << 32, idle_if=idle.NO_BIGRAMS)
    rms_norm: bool = key(True, MODEL, "RMSNorm; false gives LayerNorm", idle_if=idle.HUGGING_FACE)
    qk_norm: bool = key(False, MODEL, "RMS-normalise each head's queries and keys", idle_if=idle.NO_ATTENTION)
    rope_theta: float = key(500_000.0, MODEL, "base of the rotary positions", low=1, idle_if=idle.NO_ATTENTION)
    tie_embeddings: bool = key(False, MODEL, "use the embedding matrix as the head", idle_if=idle.HUGGING_FACE)
    mup_base_width: int | None = key(
        None, MODEL, "use muP, with the d_model at which nothing is scaled", low=1, idle_if=idle.HUGGING_FACE)
    mup_input_mult: float = key(1.0, MODEL, "multiplies the embedding's output", idle_if=idle.HUGGING_FACE)
    mup_output_mult: float = key(1.0, MODEL, "multiplies the logits", idle_if=idle.HUGGING_FACE)
    dropout: float = key(
        0.0, TRAINING, "dropout on the embedding and on each residual branch", high=0.999, idle_if=idle.HUGGING_FACE)

    mode: Literal["pretrain", "amortize"] = key("pretrain", MODEL, "amortize trains a memory for a frozen model")
    base: str | None = key(
        None, EXECUTION, "amortize: the frozen model, as a run, checkpoint or Hugging Face name",
        idle_if=idle.PRETRAINING)
    encoder: str = key(
        "google-t5/t5-small", MODEL, "amortize: the T5 model that both encoders start from", idle_if=idle.PRETRAINING)
    memory_slots: int = key(12, MODEL, "amortize: vectors that stand for a document", low=1, idle_if=idle.PRETRAINING)
    prefix_length: int = key(
        2, MODEL, "amortize: positions put in front of each of the base's layers", low=1, idle_if=idle.PRETRAINING)
    document_tokens: int = key(
        512, MODEL, "amortize: the encoder reads at most so many tokens of a text", low=2, idle_if=idle.PRETRAINING)
    bank_size: int = key(16, TRAINING, "amortize: documents in an episode", low=1, idle_if=idle.PRETRAINING)
    backprop_dropout: float = key(
        0.0, TRAINING, "amortize: share of a bank encoded without gradient", high=1 - 1e-9, idle_if=idle.PRETRAINING)

    steps_budget: int | None = key(
        None, TRAINING, "the run's length in updates", low=1, idle_if=idle.COOLDOWN_SETS_LENGTH)
    tokens_budget: int | None = key(
        None, TRAINING, "or in tokens, rounded down to whole updates", low=1, idle_if=idle.COOLDOWN_SETS_LENGTH)
    epochs: float | None = key(
        None, TRAINING, "or in passes over the data, rounded down to whole updates", idle_if=idle.COOLDOWN_SETS_LENGTH)
    micro_batch_size: int = key(8, EXECUTION, "most rows in one forward pass of one process", low=1, high=1 << 30)
    grad_accumulation_steps: int | None = key(
        None, TRAINING, "micro-batches an update on each process", low=1, high=1 << 30)
    batch_size: int | None = key(None, TRAINING, "or rows an update over all processes", low=1, high=1 << 30)
    batch_size_start: int | None = key(
        None, TRAINING, "rows of the first updates, which double until they reach the batch", low=1, high=1 << 30)
    batch_ramp_steps: Steps | None = key(None, TRAINING, "the step from which the batch is whole")

    optim: str = key("adamw", MODEL, "one of docs/optimizers.md, a plugin's, or package.Class", names="optimizer")
    optim_args: dict[str, Any] | None = key(
        None, TRAINING, "arguments of a package.Class; optim_args.NAME sets one", idle_if=idle.optimizer_ignores)
    rest_optim: str | None = key(
        None, MODEL, "keeps optim to the hidden matrices and takes the rest; adamw beside muon", names="optimizer")
    lr: float = key(1e-3, TRAINING, "the peak learning rate", high=MAX_RATE)
    embedding_lr: float | None = key(None, TRAINING, "the embedding's own peak rate; null uses lr", high=MAX_RATE)
    head_lr: float | None = key(
        None, TRAINING, "the untied head's own peak rate; null uses lr", high=MAX_RATE, idle_if=idle.TIED)
    vector_lr: float | None = key(None, TRAINING, "the norms' own peak rate; null uses lr", high=MAX_RATE)
    table_lr: float | None = key(
        None, TRAINING, "that of the addons' tables; null uses embedding_lr", high=MAX_RATE,
        idle_if=idle.NO_ADDONS)
    weight_decay: float = key(
        Default(0.1), TRAINING, "on all parameters but norms; 0 by default if the optimizer can't decouple it",
        high=MAX_RATE)
    beta1: float = key(
        0.9, TRAINING, "decay of the first moment; momentum for sgd and signSGD", high=1 - 1e-9,
        idle_if=idle.optimizer_ignores)
    beta2: float = key(0.95, TRAINING, "decay of the second moment", high=1 - 1e-9, idle_if=idle.optimizer_ignores)
    eps: float = key(1e-8, TRAINING, "added to Adam's denominator", idle_if=idle.optimizer_ignores)
    dampening: float = key(
        0.0, TRAINING, "dampening of the momentum of sgd and signSGD", high=1, idle_if=idle.optimizer_ignores)
    muon_momentum: float = key(
        0.95, TRAINING, "Muon's Nesterov momentum", high=1 - 1e-9, idle_if=idle.optimizer_ignores)
    grad_clip: float | None = key(1.0, TRAINING, "largest norm of an update's gradient; null or 0 doesn't clip")
    ema_decay: float | None = key(
        None, TRAINING, "keep a moving average of the weights, for valid/ema_loss and weights=ema", high=1 - 1e-9)
    fused_optim: bool = key(True, EXECUTION, "use the optimizer's fused kernel")

    scheduler: str | None = key(
        "warmup_cosine", TRAINING, "one of docs/training.md, or a plugin's; null keeps lr throughout", names="schedule")
    warmup_steps: Steps | None = key(
        None, TRAINING, "length of the linear warm-up",
        idle_if=(idle.schedule_ignores, idle.WARM_UP_IS_OVER, idle.ROUNDED_AWAY))
    cooldown_steps: Steps | None = key(
        None, TRAINING, "length of the decay of wsd and linear_cooldown",
        idle_if=(idle.schedule_ignores, idle.ROUNDED_AWAY))
    cooldown_ratio: float | None = key(
        None, TRAINING, "or that length as a share of the whole run", high=1 - 1e-9,
        idle_if=(idle.schedule_ignores, idle.ROUNDED_AWAY))
    cooldown_shape: Literal["linear", "cosine", "sqrt"] = key(
        "linear", TRAINING, "the shape of that decay", idle_if=idle.schedule_ignores)
    lr_start: float | None = key(
        None, TRAINING, "the rate at which warm-up starts; null is 0", high=MAX_RATE,
        idle_if=(idle.schedule_ignores, idle.NO_WARM_UP, idle.WARM_UP_IS_OVER))
    lr_end: float | None = key(
        None, TRAINING, "the rate at which a decay ends", high=MAX_RATE, idle_if=idle.schedule_ignores)
    lr_end_pct: float | None = key(
        None, TRAINING, "or that rate as a share of lr; with both null it is 0", high=1,
        idle_if=(idle.schedule_ignores, idle.BESIDE_LR_END))

    seed: int = key(0, TRAINING, "seed of the initial weights and of dropout")
    deterministic: bool = key(False, EXECUTION, "use only deterministic kernels")
    device: Literal["auto", "cpu", "cuda", "mps"] = key("auto", EXECUTION, "auto takes CUDA, then MPS, then the CPU")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = key(
        "auto", EXECUTION, "precision of matrix products; auto is the 16 bits that the hardware has, else float32")
    torch_compile: bool = key(True, EXECUTION, "compile the blocks and the loss")
    activation_checkpointing: bool = key(False, EXECUTION, "save memory by running each block again in backward")
    parallel: Literal["ddp", "fsdp"] = key(
        "ddp", EXECUTION, "under torchrun, copy the model to each rank or shard it", idle_if=idle.ONE_PROCESS)
    shard_within_node: bool = key(
        False, EXECUTION, "with fsdp, give each node a copy, sharded over its own ranks",
        idle_if=(idle.DDP, idle.ONE_PROCESS))
    fsdp_keep_gathered: bool = key(
        False, EXECUTION, "gather weights once an update, and hold them whole meanwhile",
        idle_if=(idle.DDP, idle.ONE_PROCESS))
    cuda_matmul_allow_tf32: bool = key(
        False, EXECUTION, "let float32 matrix products use TF32 on CUDA", idle_if=idle.NO_CUDA)
    cudnn_allow_tf32: bool = key(True, EXECUTION, "let cuDNN use TF32", idle_if=idle.NO_CUDA)
    set_memory_fraction: float | None = key(
        None, EXECUTION, "share of the GPU's memory that may be used", high=1, idle_if=idle.NO_CUDA)

    eval: bool | None = key(None, EXECUTION, "compute the validation loss; null does if there is a validset_path")
    eval_every_steps: Steps | None = key(
        None, EXECUTION, "interval of validation; the last step always has one", idle_if=idle.NOTHING_SCORED)
    eval_tasks: str | None = key(None, EXECUTION, "JSONL files or lm-eval's tasks to score then, with commas between")
    valid_tokens: int | None = key(
        None, EXECUTION, "score only the first so many validation tokens", low=1, idle_if=idle.NO_VALIDATION)

    log_every_steps: Steps | None = key(Steps(1), EXECUTION, "interval of metrics; the last step is always logged")
    log_norms: bool = key(False, EXECUTION, "log each layer's weight, gradient and update norms too")
    print_progress: bool = key(True, EXECUTION, "show a progress bar, or plain lines when not on a terminal")
    print_parameters: bool = key(False, EXECUTION, "print each parameter's shape, role, mean, std and rate")
    sample_tokens: int = key(
        0, EXECUTION, "print a sample of so many tokens when the run finishes",
        idle_if=(idle.SHARDED, idle.NO_TOKENIZER))
    profile_steps: int = key(0, EXECUTION, "write a profiler trace of so many steps, after the first three")
    use_wandb: bool = key(False, EXECUTION, "send the metrics to Weights & Biases too")
    wandb_project: str | None = key("kilnlm", EXECUTION, "the wandb project", idle_if=idle.NO_WANDB)
    wandb_dir: str | None = key(
        None, EXECUTION, "where wandb keeps its files; null uses the run folder", idle_if=idle.NO_WANDB)
    wandb_run_name: str | None = key(
        None, EXECUTION, "the run's name in wandb; null uses exp_name", idle_if=idle.NO_WANDB)
    check_existing_wandb_run: bool = key(
        False, EXECUTION, "refuse to start what wandb has as a finished run", idle_if=idle.NO_WANDB)

    out_dir: str = key("runs", EXECUTION, "the folder that holds run folders")
    exp_name: str = key("run", EXECUTION, "this run's folder below out_dir")
    over_write: bool = key(
        False, EXECUTION, "start afresh; old runs are kept, as <exp_name>.previous, .2.previous and so on",
        idle_if=idle.RESUMING)
    resume: bool = key(False, EXECUTION, "insist on an earlier run: this one, or resume_exp_name")
    resume_exp_name: str | None = key(None, EXECUTION, "the run below out_dir to branch from")
    resume_step: int | None = key(None, EXECUTION, "the checkpoint to go on from; null takes the newest", low=1)
    save_last_checkpoint: bool = key(True, EXECUTION, "save when the run finishes")
    save_intermediate_checkpoints: bool = key(True, EXECUTION, "save while the run trains")
    save_every_steps: Steps | None = key(None, EXECUTION, "interval of checkpoints", idle_if=idle.NO_PERIODIC_SAVES)
    save_every_minutes: float | None = key(
        20.0, EXECUTION, "also save after so long without a checkpoint, and keep the newest such one",
        idle_if=idle.NO_INTERMEDIATE_SAVES)
    save_optim: bool = key(True, EXECUTION, "save the optimizer's moments; a checkpoint without them can't be resumed")
    keep_checkpoints: int | None = key(
        None, EXECUTION, "how many to keep, beside that of save_every_minutes; null keeps all", low=1,
        idle_if=(*idle.NO_PERIODIC_SAVES, idle.NOTHING_TO_KEEP))
    stop_at_step: int | None = key(None, EXECUTION, "save and stop at this step", low=1)
    max_minutes: float | None = key(None, EXECUTION, "save and stop this long after this start")

    own: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)  # the values of plugins' keys
    # The format version under which this run, or the run that it branches from, began. It is no key. Where a release
    # corrects a default, the runs that began before it go on as they began.
    began_in_format: int = FORMAT_VERSION
# fmt: on

    def __getattr__(self, name: str) -> Any:
        if name in ("own", "plugins") or name.startswith("__"):
            raise AttributeError(name)
        if name in self.own:
            return self.own[name]
        if name in (declared := known("setting", self.plugins)):
            return declared[name].default
        raise AttributeError(f"there is no setting {name}: kilnlm.setting declares one")

    @property
    def is_cooldown(self) -> bool:
        """Whether this run is a cooldown: a branch that decays its parent's learning rate and then ends."""
        return self.scheduler == COOLDOWN

    @property
    def width_ratio(self) -> float:
        """muP's m."""
        return self.d_model / (self.mup_base_width or self.d_model)

    def replace(self, **changes: Any) -> Self:
        """Like dataclasses.replace, and for plugins' keys and optim_args.NAME too."""
        return type(self).from_dict(self.to_dict() | changes, self.began_in_format)

    def to_dict(self, dotted: bool = False) -> dict[str, Any]:
        """One flat mapping, as files have it. With `dotted`, each of optim_args is a key."""
        values = {name: getattr(self, name) for name in KEYS} | self.own
        if dotted:
            values |= {f"{OPTIM_ARGS}.{name}": value for name, value in (values.pop(OPTIM_ARGS) or {}).items()}
        return values

    @classmethod
    def from_dict(cls, values: dict[str, Any], began_in_format: int = FORMAT_VERSION) -> Self:
        """Keys that aren't kilnlm's are kept as they are, known or not."""
        ours = {name: value for name, value in values.items() if name in KEYS}
        own = {name: value for name, value in values.items() if name not in KEYS}
        for name in [name for name in own if name.startswith(f"{OPTIM_ARGS}.")]:
            ours[OPTIM_ARGS] = (ours.get(OPTIM_ARGS) or {}) | {name.partition(".")[2]: own.pop(name)}
        return cls(**ours, own=own, began_in_format=began_in_format)


KEYS = {f.name: Key(f.type, f.default, **f.metadata) for f in dataclasses.fields(Settings) if f.metadata}


# Of each group, one key says it all.
ALTERNATIVES = (
    ("steps_budget", "tokens_budget", "epochs"),
    ("grad_accumulation_steps", "batch_size"),
    ("cooldown_steps", "cooldown_ratio"),
    ("lr_end", "lr_end_pct"),
)

# What shapes kilnlm's own model.
TRANSFORMER_KEYS = (
    *("d_model", "n_layers", "n_heads", "n_kv_heads", "expand", "mlp_class", "rms_norm", "qk_norm", "rope_theta"),
    *("tie_embeddings", "mup_base_width", "mup_input_mult", "mup_output_mult", "mixers", "addons", "bigram_rows"),
    *("attention_window", "n_memories", "memories_per_token", "n_experts", "experts_per_token", "expert_width"),
)

# By files, reports and Resolved.
TAKEN = ("own", "variants", "job_numbers", "config", "job_idx", "data", "last_step", "is_due", "rows_at", "rows_in")

PLAINLM_ONLY = {
    "resume_micro_step": "checkpoints lie between updates, and resume_step names them",
    "save_scheduler": "a schedule has no state",
    "save_scaler": "the float16 scaler's state is always saved",
}


def setting(
    name: str,
    default: bool | int | float | str,
    help: str,
    model: bool = False,
    low: float | None = None,
    high: float | None = None,
) -> None:
    """Declare a key, typed by its default and read as `cfg.<name>`. `model` if it shapes the parameters."""
    if type(default) not in (bool, int, float, str):
        raise UserError(f"the setting {name} takes its type from its default, which must be a bool, number or text")
    if not name.isidentifier() or keyword.iskeyword(name) or name != name.lower() or name.startswith("_"):
        raise UserError(f"a setting needs a name in lower case that can follow `cfg.`, not {name!r}")
    if name in KEYS or name in PLAINLM_ONLY or name in TAKEN or hasattr(Settings, name):
        raise UserError(f"kilnlm has the name {name} already: choose another for the setting")
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if not isinstance(default, str) and not low <= default <= high:
        raise UserError(f"the default of the setting {name} lies outside its own limits")
    register("setting", name, Key(type(default), default, MODEL if model else TRAINING, help, low, high))


def all_keys(plugins: str | None) -> dict[str, Key]:
    return KEYS | known("setting", plugins)


def keys_of_kind(*kinds: str) -> list[str]:
    return [name for name, key in KEYS.items() if key.kind in kinds]


def spell(value: Any) -> str:
    """A value as it would be typed after `key=`."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def reference(plugins: str | None = None) -> str:
    return "\n".join(f"  {f'{name}={spell(key.default)}':<36}{key.help}" for name, key in all_keys(plugins).items())
