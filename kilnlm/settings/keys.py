"""Every setting, with its type, default, limits and help text. Optional layers declare theirs in their own files."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, Self

from kilnlm.settings import effects as idle
from kilnlm.settings.fields import EXECUTION, MODEL, TRAINING, Default, Key, Ratio, Steps, key, layer_keys
from kilnlm.settings.registry import COOLDOWN, known

OPTIM_ARGS = "optim_args"
FORMAT_VERSION = 3  # of checkpoints and run folders
MAX_LR = 1e30  # Beyond the range of float32, torch's optimizers raise an error instead of diverging.
BELOW_ONE = 1 - 1e-9

# The settings that the files in kilnlm/layers/ declare become fields of Settings through this base class.
LAYER_KEYS = layer_keys()
_LayerSettings: Any = dataclasses.make_dataclass(
    "_LayerSettings", [(name, key.type, key.default) for name, key in LAYER_KEYS.items()], frozen=True
)


# fmt: off
@dataclass(frozen=True)
class Settings(_LayerSettings):
    """The settings of one run, as the user gave them. resolve.py fills in what they leave open."""

    # Data
    trainset_path: str | dict[str, float] | None = key(
        None, EXECUTION,
        "training tokens or text: a folder, file or glob, or a mapping from such paths to mixture weights")
    validset_path: str | dict[str, str] | None = key(
        None, EXECUTION, "validation tokens or text, or a mapping from names to such paths")
    seq_len: int = key(1024, MODEL, "tokens in each row (sequence) of a batch", low=1, high=1 << 26)
    vocab_size: int | None = key(None, MODEL, "size of the vocabulary; null takes it from the data", low=1, high=1e15)
    tokenizer: str | None = key(None, EXECUTION, "tokenizer for raw text, and for token files that don't name theirs")
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = key(
        None, EXECUTION, "integer type of raw token files that don't record it", idle_if=idle.DTYPE_IS_KNOWN)
    sampler: Literal["random", "sequential", "stateful_random", "stateful_sequential"] = key(
        "random", TRAINING, "order of the rows; every sampler resumes exactly, so the prefix stateful_ changes nothing")
    sampler_seed: int | None = key(None, TRAINING, "seed of the shuffle; null uses seed", idle_if=idle.SEQUENTIAL)
    num_workers: int = key(2, EXECUTION, "threads that read batches ahead; 0 reads them in the training loop", high=256)
    intra_doc_masking: bool = key(False, TRAINING, "attend only within a document, and restart positions at each one")
    separator_id: int | None = key(
        None, TRAINING, "token id that ends a document; null takes the tokenizer's", idle_if=idle.UNMASKED)

    # Plugins
    plugins: str | None = key(None, EXECUTION, "your own Python files or modules, separated by commas")
    allow_changed_plugins: bool = key(
        False, EXECUTION, "resume, score or export a run even though its plugins have changed")

    # Model
    model: str = key(
        "transformer", MODEL,
        "transformer, a plugin's model, a Pythia size such as pythia-160m, or a Hugging Face name, folder or config")
    init_from: str | None = key(None, MODEL, "take the initial weights from a run, a checkpoint or a pretrained model")
    reinit: str | None = key(
        None, MODEL, "with init_from, patterns of parameters to initialize afresh, such as *.gate_proj.weight")
    trust_remote_code: bool = key(
        False, EXECUTION, "let a Hugging Face model run the code that comes with it", idle_if=idle.OUR_MODEL)
    import_packages: str | None = key(
        None, EXECUTION, "modules that register more Hugging Face architectures, separated by commas",
        idle_if=idle.OUR_MODEL)
    d_model: int = key(768, MODEL, "width of the residual stream", low=1, high=1 << 20, idle_if=idle.HUGGING_FACE)
    n_layers: int = key(12, MODEL, "number of transformer blocks", low=1, high=1 << 16, idle_if=idle.HUGGING_FACE)
    n_heads: int = key(12, MODEL, "number of query heads", low=1, idle_if=idle.HUGGING_FACE)
    n_kv_heads: int | None = key(
        None, MODEL, "number of key and value heads; null uses n_heads", low=1, idle_if=idle.NO_ATTENTION)
    expand: Ratio = key(
        Ratio("8/3"), MODEL, "MLP width divided by d_model; the width is rounded up to a multiple of mlp_multiple",
        idle_if=(idle.HUGGING_FACE, idle.BESIDE_EXPERT_WIDTH))
    mlp_multiple: int = key(
        256, MODEL, "the MLP's width is rounded up to a multiple of this", low=1, high=1 << 20,
        idle_if=(idle.HUGGING_FACE, idle.BESIDE_EXPERT_WIDTH))
    mixers: str = key(
        "attention", MODEL, "token mixer of each block; a pattern such as a,a,b repeats", names="mixer", several=True,
        idle_if=idle.HUGGING_FACE)
    mlp_class: str = key(
        "glu", MODEL, "MLP of each block; glu is SwiGLU, and mlp uses SiLU", names="mlp", idle_if=idle.HUGGING_FACE)
    addons: str | None = key(
        None, MODEL, "extra layers, separated by commas", names="addon", several=True, idle_if=idle.HUGGING_FACE)
    block: str | None = key(
        None, MODEL, "a plugin's block; null uses the pre-norm block", names="block", idle_if=idle.HUGGING_FACE)
    norm: str | None = key(
        None, MODEL, "a plugin's norm, for the blocks and the head; null follows rms_norm", names="norm",
        idle_if=idle.HUGGING_FACE)
    rms_norm: bool = key(
        True, MODEL, "use RMSNorm; false uses LayerNorm", idle_if=(idle.HUGGING_FACE, idle.BESIDE_NORM))
    qk_norm: bool = key(False, MODEL, "apply RMSNorm to each head's queries and keys", idle_if=idle.NO_ATTENTION)
    rope_theta: float = key(500_000.0, MODEL, "base of the rotary position embedding", low=1, idle_if=idle.NO_ATTENTION)
    tie_embeddings: bool = key(False, MODEL, "use the embedding matrix as the output head", idle_if=idle.HUGGING_FACE)
    mup_base_width: int | None = key(
        None, MODEL, "turn on muP, with this d_model as the width at which nothing is scaled", low=1,
        idle_if=idle.HUGGING_FACE)
    mup_input_mult: float = key(1.0, MODEL, "factor on the embedding's output", idle_if=idle.HUGGING_FACE)
    mup_output_mult: float = key(1.0, MODEL, "factor on the logits", idle_if=idle.HUGGING_FACE)
    dropout: float = key(
        0.0, TRAINING, "dropout on the embedding and on each residual branch", high=0.999, idle_if=idle.HUGGING_FACE)
    bfloat16_residual: bool = key(
        False, TRAINING, "under dtype=bfloat16, round the residual stream to it too, which is faster",
        idle_if=(
            idle.HUGGING_FACE, idle.when("with dtype={cfg.dtype}", lambda cfg: cfg.dtype in ("float32", "float16")),
            idle.when("on a run that an earlier release began", lambda cfg: cfg.began_in_format < 3)))

    # Loss
    objective: str = key("cross_entropy", MODEL, "the loss to train on", names="objective")
    logit_softcap: float | None = key(
        None, MODEL, "turn each logit z into c tanh(z / c), with this c; null or 0 leaves it",
        idle_if=idle.objective_ignores)
    z_loss: float = key(
        0.0, TRAINING, "weight of the squared logsumexp of the logits in the loss", idle_if=idle.objective_ignores)

    # Memory (docs/memory.md)
    mode: Literal["pretrain", "amortize"] = key(
        "pretrain", MODEL, "pretrain trains a language model; amortize trains a memory for a frozen one")
    base: str | None = key(
        None, EXECUTION, "amortize: the frozen model, as a run, checkpoint or Hugging Face name",
        idle_if=idle.PRETRAINING)
    encoder: str = key(
        "google-t5/t5-small", MODEL, "amortize: the T5 model that both encoders start from", idle_if=idle.PRETRAINING)
    memory_slots: int = key(
        12, MODEL, "amortize: number of vectors that represent a document", low=1, idle_if=idle.PRETRAINING)
    prefix_length: int = key(
        2, MODEL, "amortize: positions put in front of each of the base's layers", low=1, idle_if=idle.PRETRAINING)
    document_tokens: int = key(
        512, MODEL, "amortize: the most tokens of a text that the encoder reads", low=2, idle_if=idle.PRETRAINING)
    bank_size: int = key(16, TRAINING, "amortize: documents in an episode", low=1, idle_if=idle.PRETRAINING)
    backprop_dropout: float = key(
        0.0, TRAINING, "amortize: fraction of a bank that is encoded without gradients", high=BELOW_ONE,
        idle_if=idle.PRETRAINING)

    # Length and batch
    steps_budget: int | None = key(
        None, TRAINING, "length of the run in steps (optimizer updates)", low=1, idle_if=idle.COOLDOWN_SETS_LENGTH)
    tokens_budget: int | None = key(
        None, TRAINING, "length of the run in tokens, rounded down to whole steps", low=1,
        idle_if=idle.COOLDOWN_SETS_LENGTH)
    tokens_per_param: float | None = key(
        None, TRAINING, "length of the run in tokens for each active parameter, embeddings included", high=1e12,
        idle_if=idle.COOLDOWN_SETS_LENGTH)
    epochs: float | None = key(
        None, TRAINING, "length of the run in passes over the data, rounded down to whole steps",
        idle_if=idle.COOLDOWN_SETS_LENGTH)
    micro_batch_size: int | Literal["auto"] = key(
        8, EXECUTION, "the most rows in one forward pass of one process; auto takes the largest that fits", low=1,
        high=1 << 30)
    grad_accumulation_steps: int | None = key(
        None, TRAINING, "micro-batches per step on each process; an alternative to batch_size", low=1, high=1 << 30)
    batch_size: int | None = key(None, TRAINING, "global batch: rows per step over all processes", low=1, high=1 << 30)
    batch_size_start: int | None = key(
        None, TRAINING, "global batch of the first steps, which doubles until it reaches the full size", low=1,
        high=1 << 30)
    batch_ramp_steps: Steps | None = key(None, TRAINING, "step at which the global batch reaches its full size")

    # Optimizer
    optim: str = key("adamw", MODEL, "the optimizer, or package.Class for an installed one", names="optimizer")
    optim_args: dict[str, Any] | None = key(
        None, TRAINING, "arguments for an optimizer given as package.Class; optim_args.NAME sets one",
        idle_if=idle.optimizer_ignores)
    rest_optim: str | None = key(
        None, MODEL, "optimizer for everything except the hidden matrices; null uses optim, or adamw with muon",
        names="optimizer")
    lr: float = key(1e-3, TRAINING, "peak learning rate", high=MAX_LR)
    embedding_lr: float | None = key(None, TRAINING, "peak learning rate of the embedding; null uses lr", high=MAX_LR)
    head_lr: float | None = key(
        None, TRAINING, "peak learning rate of an untied head; null uses lr", high=MAX_LR, idle_if=idle.TIED)
    vector_lr: float | None = key(
        None, TRAINING, "peak learning rate of norms and other vectors; null uses lr", high=MAX_LR)
    table_lr: float | None = key(
        None, TRAINING, "peak learning rate of the addons' lookup tables; null uses embedding_lr", high=MAX_LR,
        idle_if=idle.NO_ADDONS)
    lr_scales: dict[str, float] | None = key(
        None, TRAINING, "factors on the learning rate by pattern of parameter names, such as {'*.mlp.*': 0.5}")
    weight_decay: float = key(
        Default(0.1), TRAINING,
        "weight decay on everything except vectors; the default is 0 if the optimizer can't decouple it", high=MAX_LR)
    beta1: float = key(
        0.9, TRAINING, "decay of Adam's first moment, or the momentum of sgd and signSGD", high=BELOW_ONE,
        idle_if=idle.optimizer_ignores)
    beta2: float = key(0.95, TRAINING, "decay of Adam's second moment", high=BELOW_ONE, idle_if=idle.optimizer_ignores)
    eps: float = key(1e-8, TRAINING, "added to Adam's denominator", idle_if=idle.optimizer_ignores)
    dampening: float = key(
        0.0, TRAINING, "dampening of the momentum of sgd and signSGD", high=1, idle_if=idle.optimizer_ignores)
    muon_momentum: float = key(
        0.95, TRAINING, "Muon's Nesterov momentum", high=BELOW_ONE, idle_if=idle.optimizer_ignores)
    grad_clip: float | None = key(1.0, TRAINING, "largest global norm of the gradient; null or 0 turns clipping off")
    ema_decay: float | None = key(
        None, TRAINING, "decay of a moving average of the weights, for valid/ema_loss and weights=ema", high=BELOW_ONE)
    callbacks: str | None = key(
        None, TRAINING, "plugins' classes to call at every update, separated by commas", names="callback",
        several=True)
    fused_optim: bool = key(True, EXECUTION, "use the optimizer's fused kernel")

    # Learning rate schedule
    scheduler: str | None = key(
        "warmup_cosine", TRAINING, "learning rate schedule; null keeps lr constant", names="schedule")
    warmup_steps: Steps | None = key(
        None, TRAINING, "length of the linear warm-up, in steps or as a fraction of the run",
        idle_if=(idle.schedule_ignores, idle.WARM_UP_IS_OVER, idle.ROUNDED_AWAY))
    cooldown_steps: Steps | None = key(
        None, TRAINING, "length of the decay of wsd and linear_cooldown, in steps or as a fraction",
        idle_if=(idle.schedule_ignores, idle.ROUNDED_AWAY))
    cooldown_ratio: float | None = key(
        None, TRAINING, "length of that decay as a fraction of the whole run, including the decay", high=BELOW_ONE,
        idle_if=(idle.schedule_ignores, idle.ROUNDED_AWAY))
    cooldown_shape: Literal["linear", "cosine", "sqrt"] = key(
        "linear", TRAINING, "shape of that decay: linear, cosine or sqrt", idle_if=idle.schedule_ignores)
    lr_start: float | None = key(
        None, TRAINING, "learning rate at the start of the warm-up; null is 0", high=MAX_LR,
        idle_if=(idle.schedule_ignores, idle.NO_WARM_UP, idle.WARM_UP_IS_OVER))
    lr_end: float | None = key(
        None, TRAINING, "learning rate at the end of the decay", high=MAX_LR, idle_if=idle.schedule_ignores)
    lr_end_pct: float | None = key(
        None, TRAINING, "lr_end as a fraction of lr; if both are null, the decay ends at 0", high=1,
        idle_if=(idle.schedule_ignores, idle.BESIDE_LR_END))

    # Hardware and numerics
    seed: int = key(0, TRAINING, "seed of the initial weights and of dropout")
    deterministic: bool = key(False, EXECUTION, "use only deterministic kernels")
    device: Literal["auto", "cpu", "cuda", "mps"] = key(
        "auto", EXECUTION, "cpu, cuda or mps; auto prefers CUDA, then MPS")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = key(
        "auto", EXECUTION,
        "precision of matrix products; auto uses a 16-bit type if the hardware has one, else float32")
    torch_compile: bool = key(True, EXECUTION, "compile the blocks and the loss")
    activation_checkpointing: bool = key(False, EXECUTION, "save memory by recomputing each block in the backward pass")
    parallel: Literal["ddp", "fsdp"] = key(
        "ddp", EXECUTION, "under torchrun, ddp copies the model to each process, and fsdp shards it",
        idle_if=idle.ONE_PROCESS)
    shard_within_node: bool = key(
        False, EXECUTION, "with fsdp, shard within each node and replicate across nodes",
        idle_if=(idle.DDP, idle.ONE_PROCESS))
    fsdp_keep_gathered: bool = key(
        False, EXECUTION, "with fsdp, gather the weights once per step and keep them until it ends",
        idle_if=(idle.DDP, idle.ONE_PROCESS))
    cuda_matmul_allow_tf32: bool = key(
        False, EXECUTION, "let float32 matrix products use TF32 on CUDA", idle_if=idle.NO_CUDA)
    cudnn_allow_tf32: bool = key(True, EXECUTION, "let cuDNN use TF32", idle_if=idle.NO_CUDA)
    set_memory_fraction: float | None = key(
        None, EXECUTION, "fraction of the GPU's memory that the run may use", high=1, idle_if=idle.NO_CUDA)

    # Validation
    eval: bool | None = key(None, EXECUTION, "compute the validation loss; null does so if there is a validset_path")
    eval_every_steps: Steps | None = key(
        None, EXECUTION, "steps between validations; the last step is always validated", idle_if=idle.NOTHING_SCORED)
    eval_tasks: str | None = key(
        None, EXECUTION, "JSONL files or lm-eval tasks to score at each validation, separated by commas")
    valid_tokens: int | None = key(
        None, EXECUTION, "validate on only this many tokens, from the start of the set", low=1,
        idle_if=idle.NO_VALIDATION)

    # Logging
    log_every_steps: Steps | None = key(
        Steps(1), EXECUTION, "steps between logged metrics; the last step is always logged")
    log_norms: bool = key(False, EXECUTION, "also log the norms of each layer's weights, gradients and updates")
    print_progress: bool = key(True, EXECUTION, "show a progress bar, or plain lines when not on a terminal")
    print_parameters: bool = key(False, EXECUTION, "print each parameter's shape, role, mean, std and learning rate")
    sample_tokens: int = key(
        0, EXECUTION, "print a sample of this many tokens when the run finishes",
        idle_if=(idle.SHARDED, idle.NO_TOKENIZER))
    profile_steps: int = key(0, EXECUTION, "write a profiler trace of this many steps, after the first three")
    use_wandb: bool = key(False, EXECUTION, "also send the metrics to Weights & Biases")
    wandb_project: str | None = key("kilnlm", EXECUTION, "the wandb project", idle_if=idle.NO_WANDB)
    wandb_dir: str | None = key(
        None, EXECUTION, "where wandb keeps its files; null uses the run folder", idle_if=idle.NO_WANDB)
    wandb_run_name: str | None = key(
        None, EXECUTION, "the run's name in wandb; null uses exp_name", idle_if=idle.NO_WANDB)
    check_existing_wandb_run: bool = key(
        False, EXECUTION, "refuse to start a run that wandb already has as finished", idle_if=idle.NO_WANDB)

    # Run folders and checkpoints
    out_dir: str = key("runs", EXECUTION, "folder that holds the run folders")
    exp_name: str = key("run", EXECUTION, "name of this run's folder below out_dir")
    over_write: bool = key(
        False, EXECUTION, "start afresh, and keep old runs as <exp_name>.previous, .2.previous and so on",
        idle_if=idle.RESUMING)
    resume: bool = key(False, EXECUTION, "require an earlier run to continue from: this one, or resume_exp_name")
    resume_exp_name: str | None = key(None, EXECUTION, "the run below out_dir to branch from")
    resume_step: int | None = key(
        None, EXECUTION, "step of the checkpoint to continue from; null takes the newest", low=1)
    save_last_checkpoint: bool = key(True, EXECUTION, "save a checkpoint when the run finishes")
    save_intermediate_checkpoints: bool = key(True, EXECUTION, "save checkpoints while the run trains")
    save_every_steps: Steps | None = key(None, EXECUTION, "steps between checkpoints", idle_if=idle.NO_PERIODIC_SAVES)
    save_every_minutes: float | None = key(
        20.0, EXECUTION, "also save after this long without a checkpoint; only the newest of these is kept",
        idle_if=idle.NO_INTERMEDIATE_SAVES)
    save_optim: bool = key(True, EXECUTION, "save the optimizer's state; a checkpoint without it can't be resumed")
    keep_checkpoints: int | None = key(
        None, EXECUTION, "how many checkpoints to keep, besides that of save_every_minutes; null keeps all", low=1,
        idle_if=(*idle.NO_PERIODIC_SAVES, idle.NOTHING_TO_KEEP))
    stop_at_step: int | None = key(None, EXECUTION, "save and stop at this step", low=1)
    max_minutes: float | None = key(None, EXECUTION, "save and stop after this many minutes, counted from each start")

    # The last two fields are not settings. `own` holds the values of the settings that plugins declare.
    own: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    # The format version under which this run, or the run that it branches from, began. When a release corrects a
    # default, this lets a run that began earlier continue with the old one.
    began_in_format: int = FORMAT_VERSION
# fmt: on

    def __getattr__(self, name: str) -> Any:
        """Look up the setting of a plugin."""
        if name in ("own", "plugins") or name.startswith("__"):
            raise AttributeError(name)
        if name in self.own:
            return self.own[name]
        declared = known("setting", self.plugins)
        if name in declared:
            return declared[name].default
        raise AttributeError(f"there is no setting {name}: kilnlm.setting declares one")

    @property
    def is_cooldown(self) -> bool:
        """Whether this run is a cooldown: a branch that decays its parent's learning rate and then ends."""
        return self.scheduler == COOLDOWN

    @property
    def width_ratio(self) -> float:
        """The width multiplier of muP, which is 1 without muP."""
        return self.d_model / (self.mup_base_width or self.d_model)

    def replace(self, **changes: Any) -> Self:
        """Like dataclasses.replace, but it also takes plugins' settings and optim_args.NAME."""
        return type(self).from_dict(self.to_dict() | changes, self.began_in_format)

    def to_dict(self, dotted: bool = False) -> dict[str, Any]:
        """One flat mapping, as files store it. With `dotted`, each optim_args.NAME is an entry of its own."""
        values = {name: getattr(self, name) for name in KEYS} | self.own
        if dotted:
            values |= {f"{OPTIM_ARGS}.{name}": value for name, value in (values.pop(OPTIM_ARGS) or {}).items()}
        return values

    @classmethod
    def from_dict(cls, values: dict[str, Any], began_in_format: int = FORMAT_VERSION) -> Self:
        """Names that aren't kilnlm's go into `own`, whether or not a plugin has declared them."""
        ours = {name: value for name, value in values.items() if name in KEYS}
        own = {name: value for name, value in values.items() if name not in KEYS}
        for name in [name for name in own if name.startswith(f"{OPTIM_ARGS}.")]:
            ours[OPTIM_ARGS] = (ours.get(OPTIM_ARGS) or {}) | {name.partition(".")[2]: own.pop(name)}
        if began_in_format < 3:  # Presets have turned this on since, and the same command must still resume the run.
            ours["bfloat16_residual"] = False
        return cls(**ours, own=own, began_in_format=began_in_format)


KEYS = {f.name: Key(f.type, f.default, **f.metadata) for f in dataclasses.fields(Settings) if f.metadata} | LAYER_KEYS

# The settings of a group say the same thing in different ways, so only one of them is given.
ALTERNATIVES = (
    ("steps_budget", "tokens_budget", "tokens_per_param", "epochs"),
    ("grad_accumulation_steps", "batch_size"),
    ("cooldown_steps", "cooldown_ratio"),
    ("lr_end", "lr_end_pct"),
)

# The settings that shape kilnlm's own model.
TRANSFORMER_KEYS = (
    *("d_model", "n_layers", "n_heads", "n_kv_heads", "expand", "mlp_class", "rms_norm", "qk_norm", "rope_theta"),
    *("tie_embeddings", "mup_base_width", "mup_input_mult", "mup_output_mult", "mixers", "addons", "block", "norm"),
    "mlp_multiple",
    *(name for name, key in LAYER_KEYS.items() if key.kind == MODEL),
)

# Settings of plainLM that are accepted and ignored, with the reason.
PLAINLM_ONLY = {
    "resume_micro_step": "checkpoints lie between updates, and resume_step names them",
    "save_scheduler": "a schedule has no state",
    "save_scaler": "the float16 scaler's state is always saved",
}


def all_keys(plugins: str | None) -> dict[str, Key]:
    return KEYS | known("setting", plugins)


def keys_of_kind(*kinds: str) -> list[str]:
    return [name for name, key in KEYS.items() if key.kind in kinds]


def spell(value: Any) -> str:
    """A value as it would be typed after `key=`."""
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)
