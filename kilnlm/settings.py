"""Every setting, with its type, default, limits and help text, and the combinations that are refused.

config.py reads them from YAML and the command line, and resolve.py fills in what they leave open.
"""

import contextlib
import keyword
from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from typing_extensions import TypedDict

from kilnlm import files
from kilnlm.messages import UserError
from kilnlm.plugins import BUILT_IN, COOLDOWN, REGISTRY, find, known, listed, register

Values = dict[str, Any]  # Settings by name.

# The kind of a setting says when it may change. A resumed run may change only EXECUTION settings, and a branch may
# change TRAINING settings too. MODEL settings shape the weights or the optimizer's state, so they never change.
MODEL, TRAINING, EXECUTION = "model", "training", "execution"


def number(text: Any) -> Decimal:
    """The exact value of a number such as 3e-4 or 1_000_000, so that 1e9 can be a whole number too."""
    with contextlib.suppress(ArithmeticError):
        value = Decimal(str(text))
        if value.is_finite() and abs(value.adjusted()) <= 100:
            return value
    raise ValueError("it should be a finite number, such as 0.001, 3e-4 or 1_000_000")


def _steps(text: Any) -> float:
    value = number(text)
    if str(text).strip() in ("1.", "1.0"):
        raise ValueError("that could mean either one step or the whole budget")
    if value < 0 or (value > 1 and value != int(value)):
        raise ValueError("it should be a whole number, or a fraction below 1 of the budget")
    return float(value) if 0 < value < 1 else int(value)


def _ratio(text: Any) -> str:
    top, slash, bottom = str(text).partition("/")
    numerator, denominator = number(top), number(bottom if slash else 1)
    if numerator <= 0 or denominator <= 0:
        raise ValueError("it should be a positive number, or a ratio such as 8/3")
    return str(Fraction(numerator) / Fraction(denominator))


def _text(value: Any) -> Any:
    if not str(value).isprintable():
        raise ValueError("it should be text without control characters")
    return value if isinstance(value, dict | list | None) else str(value)


def _stage_start(text: Any) -> str:
    text = str(text).strip().lower()
    if text.startswith("step"):
        return f"step {max(int(text.removeprefix('step')), 0)}"
    share = number(text.removesuffix("%")) * (1 if text.endswith("%") else 100)
    if not 0 <= share < 100:
        raise ValueError("a stage starts at a share of the budget below 100%, such as 30%, or at a step, as `step 30`")
    return f"{share.normalize():f}%"


def _in_order(written: Any) -> Any:
    if not isinstance(written, dict):
        return written
    stages = {_stage_start(start): overrides or {} for start, overrides in written.items()}
    if len(stages) < len(written):
        raise ValueError("the same start is given twice")
    if len({start.endswith("%") for start in stages}) > 1:
        raise ValueError("give every stage's start as a share of the budget, or every one as a step")
    return dict(sorted(stages.items(), key=lambda stage: number(stage[0].strip("step %")))) or None


NUMBER = BeforeValidator(number)
ANY_CASE = BeforeValidator(lambda value: str(value).strip().lower())
NOT_EMPTY = AfterValidator(lambda mapping: dict(sorted(mapping.items())) if mapping else None)
Text = Annotated[str, BeforeValidator(_text)]
Whole = Annotated[int, Field(ge=0), NUMBER]
Count = Annotated[int, Field(ge=1), NUMBER]
BatchSize = Annotated[int, Field(ge=1, le=1 << 30), NUMBER]
Real = Annotated[float, Field(ge=0), NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), NUMBER]
Rate = Annotated[float, Field(ge=0, le=1e30), NUMBER]  # Beyond float32's range, torch's optimizers raise an error.
Steps = Annotated[int | float, BeforeValidator(_steps)]  # A whole number of steps, or a fraction of the budget.
Ratio = Annotated[str, BeforeValidator(_ratio)]  # Such as 8/3. It is kept as text so that it stays exact.
Identifier = Annotated[str, Field(pattern=r"^[^\W\d]\w*$")]
Mixture = dict[Text, Real]
NamedSets = Annotated[dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], Text], Field(min_length=1)]


class StageOverrides(TypedDict, total=False):
    __pydantic_config__ = ConfigDict(extra="forbid")  # type: ignore[misc]
    trainset_path: Text | Mixture
    seq_len: Count
    batch_size: BatchSize


Stages = Annotated[dict[str, StageOverrides] | None, BeforeValidator(_in_order)]


def _of_kind(kind: str) -> Any:
    return lambda default, help, **limits: Field(default, description=help, title=kind, **limits)


shaping, training, execution = _of_kind(MODEL), _of_kind(TRAINING), _of_kind(EXECUTION)


# fmt: off
class Settings(BaseModel):
    """The settings of one run, as the user gave them. Those that plugins declare are attributes like the others."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    # Data
    trainset_path: Text | Mixture | None = execution(
        None, "training tokens or text: a folder, file or glob, or a mapping from such paths to mixture weights")
    validset_path: Text | NamedSets | None = execution(
        None, "validation tokens or text, or a mapping from names to such paths")
    seq_len: Count = shaping(1024, "tokens in each row (sequence) of a batch", le=1 << 26)
    vocab_size: Count | None = shaping(None, "size of the vocabulary; null takes it from the data", le=10**15)
    tokenizer: Text | None = execution(None, "tokenizer for raw text, and for token files that don't name theirs")
    token_dtype: Annotated[Literal["uint8", "uint16", "uint32", "int32", "int64"], ANY_CASE] | None = execution(
        None, "integer type of raw token files that don't record it")
    sampler: Annotated[Literal["random", "sequential", "stateful_random", "stateful_sequential"], ANY_CASE] = training(
        "random", "order of the rows; every sampler resumes exactly, so the prefix stateful_ changes nothing")
    sampler_seed: Whole | None = training(None, "seed of the shuffle; null uses seed")
    num_workers: Whole = execution(2, "threads that read batches ahead; 0 reads them in the training loop", le=256)
    intra_doc_masking: bool = training(False, "attend only within a document, and restart positions at each one")
    separator_id: Whole | None = training(None, "token id that ends a document; null takes the tokenizer's")

    # Plugins
    plugins: Text | None = execution(None, "your own Python files or modules, separated by commas")
    allow_changed_plugins: bool = execution(
        False, "use a run whose plugins have changed, or continue a study under other kilnlm code")

    # Model
    model: Text = shaping(
        "transformer",
        "transformer, a plugin's model, a Pythia size such as pythia-160m, or a Hugging Face name, folder or config")
    init_from: Text | None = shaping(None, "take the initial weights from a run, a checkpoint or a pretrained model")
    reinit: Text | None = shaping(
        None, "with init_from, patterns of parameters to initialize afresh, such as *.gate_proj.weight")
    trust_remote_code: bool = execution(False, "let a Hugging Face model run the code that comes with it")
    import_packages: Text | None = execution(
        None, "modules that register more Hugging Face architectures, separated by commas")
    d_model: Count = shaping(768, "width of the residual stream", le=1 << 20)
    n_layers: Count = shaping(12, "number of transformer blocks", le=1 << 16)
    n_heads: Count = shaping(12, "number of query heads")
    n_kv_heads: Count | None = shaping(None, "number of key and value heads; null uses n_heads")
    expand: Ratio = shaping(
        "8/3", "MLP width divided by d_model; the width is rounded up to a multiple of mlp_multiple")
    mlp_multiple: Count = shaping(256, "the MLP's width is rounded up to a multiple of this", le=1 << 20)
    mixers: Text = shaping("attention", "token mixer of each block; a pattern such as a,a,b repeats")
    mlp_class: Text = shaping("glu", "MLP of each block; glu is SwiGLU, and mlp uses SiLU")
    addons: Text | None = shaping(None, "extra layers, separated by commas")
    block: Text | None = shaping(None, "a plugin's block; null uses the pre-norm block")
    norm: Text | None = shaping(None, "a plugin's norm, for the blocks and the head; null follows rms_norm")
    rms_norm: bool = shaping(True, "use RMSNorm; false uses LayerNorm")
    qk_norm: bool = shaping(False, "apply RMSNorm to each head's queries and keys")
    rope_theta: Real = shaping(500_000.0, "base of the rotary position embedding", ge=1)
    tie_embeddings: bool = shaping(False, "use the embedding matrix as the output head")
    mup_base_width: Count | None = shaping(
        None, "turn on muP, with this d_model as the width at which nothing is scaled")
    mup_input_mult: Real = shaping(1.0, "factor on the embedding's output", gt=0)
    mup_output_mult: Real = shaping(1.0, "factor on the logits", gt=0)
    dropout: Real = training(0.0, "dropout on the embedding and on each residual branch", le=0.999)
    bfloat16_residual: bool = training(
        False, "under dtype=bfloat16, round the residual stream to it too, which is faster")

    # Loss
    objective: Text = shaping("cross_entropy", "the loss to train on")
    logit_softcap: Real | None = shaping(None, "turn each logit z into c tanh(z / c), with this c; null or 0 leaves it")
    z_loss: Real = training(0.0, "weight of the squared logsumexp of the logits in the loss")

    # Memory (docs/memory.md)
    mode: Annotated[Literal["pretrain", "amortize"], ANY_CASE] = shaping(
        "pretrain", "pretrain trains a language model; amortize trains a memory for a frozen one")
    base: Text | None = execution(None, "amortize: the frozen model, as a run, checkpoint or Hugging Face name")
    encoder: Text = shaping("google-t5/t5-small", "amortize: the T5 model that both encoders start from")
    memory_slots: Count = shaping(12, "amortize: number of vectors that represent a document")
    prefix_length: Count = shaping(2, "amortize: positions put in front of each of the base's layers")
    document_tokens: Count = shaping(512, "amortize: the most tokens of a text that the encoder reads", ge=2)
    bank_size: Count = training(16, "amortize: documents in an episode")
    backprop_dropout: BelowOne = training(0.0, "amortize: fraction of a bank that is encoded without gradients")

    # Length and batch
    steps_budget: Count | None = training(None, "length of the run in steps (optimizer updates)")
    tokens_budget: Count | None = training(None, "length of the run in tokens, rounded down to whole steps")
    tokens_per_param: Real | None = training(
        None, "length of the run in tokens for each active parameter, embeddings included", gt=0, le=1e12)
    epochs: Real | None = training(None, "length of the run in passes over the data, rounded down to whole steps")
    micro_batch_size: BatchSize | Annotated[Literal["auto"], ANY_CASE] = execution(
        8, "the most rows in one forward pass of one process; auto takes the largest that fits")
    grad_accumulation_steps: BatchSize | None = training(
        None, "micro-batches per step on each process; an alternative to batch_size")
    batch_size: BatchSize | None = training(None, "global batch: rows per step over all processes")
    batch_size_start: BatchSize | None = training(
        None, "global batch of the first steps, which doubles until it reaches the full size")
    batch_ramp_steps: Steps | None = training(None, "step at which the global batch reaches its full size")
    stages: Stages = training(
        None, "another trainset_path, seq_len or batch_size from shares of the budget on, as in {80%: {seq_len: 64}}")

    # Optimizer
    optim: Text = shaping("adamw", "the optimizer, or package.Class for an installed one")
    optim_args: Annotated[dict[Identifier, Any] | None, NOT_EMPTY] = training(
        None, "arguments for an optimizer given as package.Class; optim_args.NAME sets one")
    rest_optim: Text | None = shaping(
        None, "optimizer for everything except the hidden matrices; null uses optim, or adamw with muon")
    lr: Rate = training(1e-3, "peak learning rate")
    embedding_lr: Rate | None = training(None, "peak learning rate of the embedding; null uses lr")
    head_lr: Rate | None = training(None, "peak learning rate of an untied head; null uses lr")
    vector_lr: Rate | None = training(None, "peak learning rate of norms and other vectors; null uses lr")
    table_lr: Rate | None = training(None, "peak learning rate of the addons' lookup tables; null uses embedding_lr")
    lr_scales: Annotated[dict[str, Rate] | None, NOT_EMPTY] = training(
        None, "factors on the learning rate by pattern of parameter names, such as {'*.mlp.*': 0.5}")
    weight_decay: Rate = training(
        0.1, "weight decay on everything except vectors; the default is 0 if the optimizer can't decouple it")
    beta1: BelowOne = training(0.9, "decay of Adam's first moment, or the momentum of sgd and signSGD")
    beta2: BelowOne = training(0.95, "decay of Adam's second moment")
    eps: Real = training(1e-8, "added to Adam's denominator")
    dampening: Real = training(0.0, "dampening of the momentum of sgd and signSGD", le=1)
    muon_momentum: BelowOne = training(0.95, "Muon's Nesterov momentum")
    grad_clip: Real | None = training(1.0, "largest global norm of the gradient; null or 0 turns clipping off")
    ema_decay: BelowOne | None = training(
        None, "decay of a moving average of the weights, for valid/ema_loss and weights=ema")
    callbacks: Text | None = training(None, "plugins' classes to call at every update, separated by commas")
    fused_optim: bool = execution(True, "use the optimizer's fused kernel")

    # Learning rate schedule
    scheduler: Text | None = training("warmup_cosine", "learning rate schedule; null keeps lr constant")
    warmup_steps: Steps | None = training(None, "length of the linear warm-up, in steps or as a fraction of the run")
    cooldown_steps: Steps | None = training(
        None, "length of the decay of wsd and linear_cooldown, in steps or as a fraction")
    cooldown_ratio: BelowOne | None = training(
        None, "length of that decay as a fraction of the whole run, including the decay")
    cooldown_shape: Annotated[Literal["linear", "cosine", "sqrt"], ANY_CASE] = training(
        "linear", "shape of that decay: linear, cosine or sqrt")
    lr_start: Rate | None = training(None, "learning rate at the start of the warm-up; null is 0")
    lr_end: Rate | None = training(None, "learning rate at the end of the decay")
    lr_end_pct: Real | None = training(None, "lr_end as a fraction of lr; if both are null, the decay ends at 0", le=1)

    # Hardware and numerics
    seed: Whole = training(0, "seed of the initial weights and of dropout")
    deterministic: bool = execution(False, "use only deterministic kernels")
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], ANY_CASE] = execution(
        "auto", "cpu, cuda or mps; auto prefers CUDA, then MPS")
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], ANY_CASE] = execution(
        "auto", "precision of matrix products; auto uses a 16-bit type if the hardware has one, else float32")
    torch_compile: bool = execution(True, "compile the blocks and the loss")
    activation_checkpointing: bool = execution(False, "save memory by recomputing each block in the backward pass")
    parallel: Annotated[Literal["ddp", "fsdp"], ANY_CASE] = execution(
        "ddp", "under torchrun, ddp copies the model to each process, and fsdp shards it")
    shard_within_node: bool = execution(False, "with fsdp, shard within each node and replicate across nodes")
    fsdp_keep_gathered: bool = execution(
        False, "with fsdp, gather the weights once per step and keep them until it ends")
    cuda_matmul_allow_tf32: bool = execution(False, "let float32 matrix products use TF32 on CUDA")
    cudnn_allow_tf32: bool = execution(True, "let cuDNN use TF32")
    set_memory_fraction: Real | None = execution(None, "fraction of the GPU's memory that the run may use", gt=0, le=1)

    # Validation
    eval: bool | None = execution(None, "compute the validation loss; null does so if there is a validset_path")
    eval_every_steps: Steps | None = execution(None, "steps between validations; the last step is always validated")
    eval_tasks: Text | None = execution(
        None, "JSONL files or lm-eval tasks to score at each validation, separated by commas")
    valid_tokens: Count | None = execution(None, "validate on only this many tokens, from the start of the set")

    # Logging
    log_every_steps: Steps | None = execution(1, "steps between logged metrics; the last step is always logged")
    log_norms: bool = execution(False, "also log the norms of each layer's weights, gradients and updates")
    print_progress: bool = execution(True, "show a progress bar, or plain lines when not on a terminal")
    print_parameters: bool = execution(False, "print each parameter's shape, role, mean, std and learning rate")
    sample_tokens: Whole = execution(0, "print a sample of this many tokens when the run finishes")
    profile_steps: Whole = execution(0, "write a profiler trace of this many steps, after the first three")
    use_wandb: bool = execution(False, "also send the metrics to Weights & Biases")
    wandb_project: Text | None = execution("kilnlm", "the wandb project")
    wandb_dir: Text | None = execution(None, "where wandb keeps its files; null uses the run folder")
    wandb_run_name: Text | None = execution(None, "the run's name in wandb; null uses exp_name")
    check_existing_wandb_run: bool = execution(False, "refuse to start a run that wandb already has as finished")

    # Run folders and checkpoints
    out_dir: Text = execution("runs", "folder that holds the run folders")
    exp_name: Text = execution("run", "name of this run's folder below out_dir")
    over_write: bool = execution(False, "start afresh, and keep old runs as <exp_name>.previous, .2.previous and so on")
    resume: bool = execution(False, "require an earlier run to continue from: this one, or resume_exp_name")
    resume_exp_name: Text | None = execution(None, "the run below out_dir to branch from")
    resume_step: Count | None = execution(None, "step of the checkpoint to continue from; null takes the newest")
    save_last_checkpoint: bool = execution(True, "save a checkpoint when the run finishes")
    save_intermediate_checkpoints: bool = execution(True, "save checkpoints while the run trains")
    save_every_steps: Steps | None = execution(None, "steps between checkpoints")
    save_every_minutes: Real | None = execution(
        20.0, "also save after this long without a checkpoint; the newest two of these are kept")
    save_optim: bool = execution(True, "save the optimizer's state; a checkpoint without it can't be resumed")
    keep_checkpoints: Count | None = execution(
        None, "how many checkpoints of save_every_steps and of stops to keep; null keeps all")
    stop_at_step: Count | None = execution(None, "save and stop at this step")
    max_minutes: Real | None = execution(None, "save and stop after this many minutes, counted from each start")

    # The optional layers (docs/architectures.md)
    bigram_rows: Count = shaping(32_749, "bigrams: rows in the table of hashed bigrams", le=1 << 32)
    n_experts: Count = shaping(8, "moe: experts in each layer", le=4096)
    experts_per_token: Count = shaping(2, "moe: how many experts each token goes through")
    expert_width: Count | None = shaping(None, "moe: width of one expert; null uses the MLP's width", le=1 << 26)
    n_memories: Count = shaping(4, "mom: memories in each layer, besides the shared one", le=256)
    memories_per_token: Count = shaping(2, "mom: how many memories each token writes and reads")
    balance_weight: Real = training(0.01, "moe, mom: weight of the router's load-balancing loss")
    attention_window: Count = shaping(128, "window: how many tokens each token sees, with itself", le=1 << 26)
# fmt: on

    def __getattr__(self, name: str) -> Any:
        if ("setting", name) in REGISTRY:
            return REGISTRY["setting", name].default
        raise AttributeError(f"there is no setting {name}: kilnlm.setting declares one")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and vars(self) == vars(other)  # pydantic would ignore the plugins' settings.

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """From values that have been validated already. They may include a plugin's settings and optim_args.NAME."""
        return cls.model_construct().replace(**values)

    def replace(self, **changes: Any) -> Self:
        for name in [name for name in changes if name.startswith("optim_args.")]:
            arguments = changes.get("optim_args", self.optim_args) or {}
            changes["optim_args"] = arguments | {name.partition(".")[2]: changes.pop(name)}
        return self.model_copy(update=changes)

    def to_dict(self) -> Values:
        return dict(vars(self))

    @property
    def is_cooldown(self) -> bool:
        """Whether this run is a cooldown: a branch that decays its parent's learning rate and then ends."""
        return self.scheduler == COOLDOWN

    @property
    def width_ratio(self) -> float:
        """The width multiplier of muP, which is 1 without muP."""
        return self.d_model / (self.mup_base_width or self.d_model)


KEYS: dict[str, Any] = Settings.model_fields
SEEDS = ("seed", "sampler_seed")
BUDGETS = ("steps_budget", "tokens_budget", "tokens_per_param", "epochs")
# The settings of a group say the same thing in different ways, so only one of them is given.
ALTERNATIVES = (
    BUDGETS,
    ("grad_accumulation_steps", "batch_size"),
    ("cooldown_steps", "cooldown_ratio"),
    ("lr_end", "lr_end_pct"),
)
# The settings that select registered parts, and the kind of those parts. The plural ones may name several.
LAYER_KEYS = {"mixers": "mixer", "mlp_class": "mlp", "addons": "addon", "block": "block", "norm": "norm"}
PART_KEYS = {
    "model": "model", **LAYER_KEYS, "objective": "objective", "optim": "optimizer", "rest_optim": "optimizer",
    "callbacks": "callback", "scheduler": "schedule",
}  # fmt: skip
# The settings that shape kilnlm's own model.
TRANSFORMER_KEYS = (
    *LAYER_KEYS, "d_model", "n_layers", "n_heads", "n_kv_heads", "expand", "mlp_multiple", "rms_norm", "qk_norm",
    "rope_theta", "tie_embeddings", "mup_base_width", "mup_input_mult", "mup_output_mult", "bigram_rows", "n_experts",
    "experts_per_token", "expert_width", "n_memories", "memories_per_token", "attention_window",
)  # fmt: skip
MEMORY_KEYS = ("encoder", "memory_slots", "prefix_length", "document_tokens", "bank_size", "backprop_dropout")
PRETRAINING_KEYS = (
    *TRANSFORMER_KEYS, "model", "init_from", "dropout", "tokenizer", "token_dtype", "intra_doc_masking",
    "tokens_budget", "tokens_per_param", "valid_tokens", "parallel", "activation_checkpointing", "sample_tokens",
    "head_lr", "batch_size_start", "ema_decay", "eval_tasks", "objective", "logit_softcap", "z_loss",
    "bfloat16_residual", "stages",
)  # fmt: skip
# Names that a plugin's setting can't have, because config files, reports or the settings' own methods use them.
TAKEN = (
    "variants", "job_numbers", "config", "job_idx", "data", "replace", "to_dict", "from_dict", "is_cooldown",
    "width_ratio", "last_step", "decay_start", "is_due", "timeline", "stage_at", "rows_in", "tokens_in", "during",
    "model_copy", "model_fields_set",
)  # fmt: skip
PLUGIN_TYPES: dict[type, Any] = {bool: bool, str: Text, int: Annotated[int, NUMBER], float: Annotated[float, NUMBER]}


def setting(
    name: str,
    default: bool | int | float | str | None,
    help: str,
    model: bool = False,
    low: float | None = None,
    high: float | None = None,
    type: type | None = None,
) -> None:
    """Declare a setting, which is then read as `cfg.<name>`. Pass `model=True` if it shapes the parameters.

    It has the type of its default. If the default is None, `type` gives the type, and the setting may be null.
    """
    value_type: Any = type if default is None else default.__class__
    if value_type not in PLUGIN_TYPES or type not in (None, value_type):
        raise UserError(
            f"the setting {name} takes its type from its default, which must be a bool, number or text. "
            "A default of None needs type=int, float, str or bool."
        )
    if not name.isidentifier() or keyword.iskeyword(name) or name != name.lower() or name.startswith("_"):
        raise UserError(f"a setting needs a name in lower case that can follow `cfg.`, not {name!r}")
    if name in KEYS or name in TAKEN:
        raise UserError(f"kilnlm has the name {name} already: choose another for the setting, such as plugin_{name}")
    key = _of_kind(MODEL if model else TRAINING)(default, help, ge=low, le=high)
    key.annotation = PLUGIN_TYPES[value_type] | None if default is None else PLUGIN_TYPES[value_type]
    if not is_valid(key, default):
        raise UserError(f"the default of the setting {name} lies outside its own limits")
    register("setting", name, key)


def is_valid(key: Any, value: Any) -> bool:
    return files.fits_schema(value, Annotated[key.annotation, key], strict=False)


def all_keys() -> dict[str, Any]:
    """pydantic's description of each setting, ours and those of this process's plugins. Its title is its kind."""
    return KEYS | known("setting")


def default_of(name: str) -> Any:
    key = KEYS.get(name) or REGISTRY.get(("setting", name))
    return key and key.default


def flat(values: Values) -> Values:
    """The same settings, with an entry optim_args.NAME for each of optim_args."""
    arguments = {f"optim_args.{name}": value for name, value in (values.get("optim_args") or {}).items()}
    return arguments | {name: value for name, value in values.items() if name != "optim_args"}


def spell(value: Any) -> str:
    """A value as it would be typed after `key=`."""
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def describe_values(values: Values) -> str:
    return " ".join(f"{name}={spell(value)}" for name, value in values.items())


# The parts that the settings select


def is_whole_model(cfg: Settings) -> bool:
    """Whether `model` names a plugin's model, and not kilnlm's transformer or a Hugging Face model."""
    return ("model", cfg.model) in REGISTRY


def selected_parts(cfg: Settings, keys: Iterable[str] = PART_KEYS) -> list[tuple[str, str]]:
    """The kind and the name of each part that these keys select."""
    names = {key: listed(getattr(cfg, key)) for key in keys if key != "model" or is_whole_model(cfg)}
    return [(PART_KEYS[key], name) for key in names for name in names[key]]


def mixtures_of(cfg: Settings) -> list[Any]:
    """The top-level trainset_path, and then that of each stage which has its own."""
    stages = (cfg.stages or {}).values()
    return [cfg.trainset_path, *(stage["trainset_path"] for stage in stages if "trainset_path" in stage)]


def weights_by_path(trainset_path: Any) -> dict[str, float]:
    mixture = trainset_path if isinstance(trainset_path, dict) else {trainset_path: 1.0}
    return {path: weight for path, weight in mixture.items() if weight}


def mixer_of_each_layer(cfg: Settings) -> list[str]:
    pattern = listed(cfg.mixers)
    return [pattern[index % len(pattern)] for index in range(cfg.n_layers)]


def optimizer_names(cfg: Settings) -> tuple[str, str]:
    """The optimizer of the hidden matrices, and that of all other parameters."""
    return cfg.optim, cfg.rest_optim or ("adamw" if find("optimizer", cfg.optim).matrices_only else cfg.optim)


def optimizers_to_try(cfg: Settings) -> list[str]:
    """The optimizers that a run tests at its start. kilnlm's own are known to apply every setting that they read."""
    return [name for name in dict.fromkeys(optimizer_names(cfg)) if ("optimizer", name) not in BUILT_IN]
