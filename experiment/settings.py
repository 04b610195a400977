"""Every setting with its type, default and help, and the checks that need no data."""

import dataclasses
import os
from dataclasses import dataclass
from fractions import Fraction
from pathlib import PurePath
from typing import Any, Literal, NewType, TypeVar

from experiment.messages import UserError, notice

T = TypeVar("T")

Steps = NewType("Steps", float)  # a whole number of steps, or a fraction below 1 of the budget
Ratio = NewType("Ratio", str)  # '8/3' or a number, kept as written so that it stays exact

# On whose change a run is no longer the same run. A branch may change all but MODEL's.
MODEL, TRAINING, EXECUTION = "model", "training", "execution"


def key(default: T, kind: str, help: str, low: float = 0, high: float = float("inf")) -> T:
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, "low": low, "high": high})


# fmt: off
@dataclass(frozen=True)
class Settings:
    trainset_path: str | dict[str, float] | None = key(
        None, EXECUTION, "the training tokens (a folder, file or glob), or a mapping from such paths to weights")
    validset_path: str | None = key(None, EXECUTION, "the validation tokens")
    seq_len: int = key(1024, MODEL, "tokens in a row", low=1)
    vocab_size: int | None = key(None, MODEL, "rows of the embedding; null takes it from the data", low=1)
    tokenizer: str | None = key(None, EXECUTION, "the tokenizer of token files that don't name theirs")
    token_dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = key(
        None, EXECUTION, "the width of raw token files that don't say theirs")
    sampler: Literal["random", "sequential", "stateful_random", "stateful_sequential"] = key(
        "random", TRAINING, "the order of rows; all resume exactly, so `stateful_` changes nothing")
    sampler_seed: int | None = key(None, TRAINING, "seed of the shuffle; null uses seed")
    num_workers: int = key(2, EXECUTION, "threads that read updates ahead; 0 reads in the loop", high=256)
    intra_doc_masking: bool = key(False, TRAINING, "keep attention within a document, and restart positions")
    separator_id: int | None = key(None, TRAINING, "the id that ends a document; null takes the tokenizer's")

    model: str = key("transformer", MODEL, "or pythia-160m and its kin, or a Hugging Face name, folder or config.json")
    init_from: str | None = key(None, MODEL, "take the first weights from a run, a checkpoint or a pretrained model")
    reinit: str | None = key(None, MODEL, "patterns of parameter names, such as *.gate_proj.weight, to draw again")
    trust_remote_code: bool = key(False, EXECUTION, "let a Hugging Face model run the code that comes with it")
    import_packages: str | None = key(None, EXECUTION, "modules that register more architectures, with commas between")
    d_model: int = key(768, MODEL, "width of the residual stream", low=1)
    n_layers: int = key(12, MODEL, "transformer blocks", low=1)
    n_heads: int = key(12, MODEL, "query heads", low=1)
    n_kv_heads: int | None = key(None, MODEL, "key and value heads; null uses n_heads", low=1)
    expand: Ratio = key(Ratio("8/3"), MODEL, "MLP width over d_model; the width is rounded up to a multiple of 256")
    mlp_class: Literal["glu", "mlp", "mlp_relu_sq"] = key("glu", MODEL, "SwiGLU, plain SiLU, or squared ReLU")
    rms_norm: bool = key(True, MODEL, "RMSNorm; false gives LayerNorm")
    qk_norm: bool = key(False, MODEL, "RMS-normalise each head's queries and keys")
    rope_theta: float = key(500_000.0, MODEL, "base of the rotary positions", low=1)
    tie_embeddings: bool = key(False, MODEL, "use the embedding matrix as the head")
    mup_base_width: int | None = key(None, MODEL, "use muP, with the d_model at which nothing is scaled", low=1)
    mup_input_mult: float = key(1.0, MODEL, "multiplies the embedding's output")
    mup_output_mult: float = key(1.0, MODEL, "multiplies the logits")
    dropout: float = key(0.0, TRAINING, "dropout on the embedding and on each residual branch", high=0.999)

    mode: Literal["pretrain", "amortize"] = key("pretrain", MODEL, "amortize trains a memory for a frozen model")
    base: str | None = key(None, EXECUTION, "amortize: the frozen model, as a run, checkpoint or Hugging Face name")
    encoder: str = key("google-t5/t5-small", MODEL, "amortize: the T5 model that both encoders start from")
    memory_slots: int = key(12, MODEL, "amortize: vectors that stand for a document", low=1)
    prefix_length: int = key(2, MODEL, "amortize: positions put in front of each of the base's layers", low=1)
    document_tokens: int = key(512, MODEL, "amortize: the encoder reads at most so many tokens of a text", low=2)
    bank_size: int = key(16, MODEL, "amortize: documents in an episode", low=1)
    backprop_dropout: float = key(0.0, TRAINING, "amortize: share of a bank encoded without gradient", high=1 - 1e-9)

    steps_budget: int | None = key(None, TRAINING, "the run's length in updates", low=1)
    tokens_budget: int | None = key(None, TRAINING, "or in tokens, rounded down to whole updates", low=1)
    epochs: float | None = key(None, TRAINING, "or in passes over the data, rounded down to whole updates")
    micro_batch_size: int = key(8, EXECUTION, "most rows in one forward pass of one process", low=1)
    grad_accumulation_steps: int | None = key(None, TRAINING, "micro-batches an update on each process", low=1)
    batch_size: int | None = key(None, TRAINING, "or rows an update over all processes", low=1)

    optim: Literal["adamw", "nadamw", "muon", "sgd", "signSGD", "adafactor", "sfo_adamw"] = key(
        "adamw", MODEL, "the optimizer; muon takes the hidden matrices, and leaves the rest to adamw")
    lr: float = key(1e-3, TRAINING, "the peak learning rate")
    embedding_lr: float | None = key(None, TRAINING, "the embedding's own peak rate; null uses lr")
    head_lr: float | None = key(None, TRAINING, "the untied head's own peak rate; null uses lr")
    vector_lr: float | None = key(None, TRAINING, "the norms' own peak rate; null uses lr")
    weight_decay: float = key(0.1, TRAINING, "on all parameters but norms")
    beta1: float = key(0.9, TRAINING, "decay of the first moment; momentum for sgd and signSGD", high=1 - 1e-9)
    beta2: float = key(0.95, TRAINING, "decay of the second moment", high=1 - 1e-9)
    eps: float = key(1e-8, TRAINING, "added to Adam's denominator")
    dampening: float = key(0.0, TRAINING, "dampening of the momentum of sgd and signSGD", high=1)
    muon_momentum: float = key(0.95, TRAINING, "Muon's Nesterov momentum", high=1 - 1e-9)
    grad_clip: float | None = key(1.0, TRAINING, "largest norm of an update's gradient; null or 0 doesn't clip")
    fused_optim: bool = key(True, EXECUTION, "use the optimizer's fused kernel")

    scheduler: Literal[
        "warmup_cosine", "wsd", "warmup_constant", "warmup_linear", "inverse_sqrt", "linear_cooldown"
    ] | None = key("warmup_cosine", TRAINING, "the learning-rate schedule; null keeps lr throughout")
    warmup_steps: Steps | None = key(None, TRAINING, "length of the linear warm-up")
    cooldown_steps: Steps | None = key(None, TRAINING, "length of the decay of wsd and linear_cooldown")
    cooldown_ratio: float | None = key(None, TRAINING, "or that length as a share of the whole run", high=1 - 1e-9)
    cooldown_shape: Literal["linear", "cosine", "sqrt"] = key("linear", TRAINING, "the shape of that decay")
    lr_start: float | None = key(None, TRAINING, "the rate at which warm-up starts; null is 0")
    lr_end: float | None = key(None, TRAINING, "the rate at which a decay ends")
    lr_end_pct: float | None = key(None, TRAINING, "or that rate as a share of lr; with both null it is 0", high=1)

    seed: int = key(0, TRAINING, "seed of the initial weights and of dropout")
    deterministic: bool = key(False, EXECUTION, "use only deterministic kernels")
    device: Literal["auto", "cpu", "cuda", "mps"] = key("auto", EXECUTION, "auto takes CUDA, then MPS, then the CPU")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = key(
        "auto", EXECUTION, "precision of matrix products; auto is bfloat16 where the hardware has it, else float32")
    torch_compile: bool = key(True, EXECUTION, "compile the blocks and the loss")
    activation_checkpointing: bool = key(False, EXECUTION, "save memory by running each block again in backward")
    parallel: Literal["ddp", "fsdp"] = key("ddp", EXECUTION, "under torchrun, copy the model to each rank or shard it")
    shard_within_node: bool = key(False, EXECUTION, "with fsdp, give each node a copy, sharded over its own ranks")
    cuda_matmul_allow_tf32: bool = key(False, EXECUTION, "let float32 matrix products use TF32 on CUDA")
    cudnn_allow_tf32: bool = key(True, EXECUTION, "let cuDNN use TF32")
    set_memory_fraction: float | None = key(None, EXECUTION, "share of the GPU's memory that may be used", high=1)

    eval: bool | None = key(None, EXECUTION, "compute the validation loss; null does if there is a validset_path")
    eval_every_steps: Steps | None = key(None, EXECUTION, "interval of validation; the last step always has one")
    valid_tokens: int | None = key(None, EXECUTION, "score only the first so many validation tokens", low=1)

    log_every_steps: Steps | None = key(Steps(1), EXECUTION, "interval of metrics; the last step is always logged")
    print_progress: bool = key(True, EXECUTION, "show a progress bar, or plain lines when not on a terminal")
    print_parameters: bool = key(False, EXECUTION, "print each parameter's shape, role, mean, std and rate")
    sample_tokens: int = key(0, EXECUTION, "print a sample of so many tokens when the run finishes")
    profile_steps: int = key(0, EXECUTION, "write a profiler trace of so many steps, after the first three")
    use_wandb: bool = key(False, EXECUTION, "send the metrics to Weights & Biases too")
    wandb_project: str | None = key("kilnlm", EXECUTION, "the wandb project")
    wandb_dir: str | None = key(None, EXECUTION, "where wandb keeps its files; null uses the run folder")
    wandb_run_name: str | None = key(None, EXECUTION, "the run's name in wandb; null uses exp_name")
    check_existing_wandb_run: bool = key(False, EXECUTION, "refuse to start what wandb has as a finished run")

    out_dir: str = key("runs", EXECUTION, "the folder that holds run folders")
    exp_name: str = key("run", EXECUTION, "this run's folder below out_dir")
    over_write: bool = key(False, EXECUTION, "start afresh, and keep the folder's old run as <exp_name>.previous")
    resume: bool = key(False, EXECUTION, "insist on an earlier run: this one, or resume_exp_name")
    resume_exp_name: str | None = key(None, EXECUTION, "the run below out_dir to branch from")
    resume_step: int | None = key(None, EXECUTION, "the checkpoint to go on from; null takes the newest", low=1)
    save_last_checkpoint: bool = key(True, EXECUTION, "save when the run finishes")
    save_intermediate_checkpoints: bool = key(True, EXECUTION, "save every save_every_steps")
    save_every_steps: Steps | None = key(None, EXECUTION, "interval of checkpoints")
    save_optim: bool = key(True, EXECUTION, "save the optimizer's moments; a checkpoint without them can't be resumed")
    keep_checkpoints: int | None = key(None, EXECUTION, "how many of the newest to keep; null keeps all", low=1)
    stop_at_step: int | None = key(None, EXECUTION, "save and stop at this step", low=1)
    max_minutes: float | None = key(None, EXECUTION, "save and stop this long after this start")
# fmt: on

    @property
    def width_ratio(self) -> float:
        """muP's m."""
        return self.d_model / (self.mup_base_width or self.d_model)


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
    *("tie_embeddings", "mup_base_width", "mup_input_mult", "mup_output_mult"),
)

PRETRAINING_KEYS = (
    *(name for name in TRANSFORMER_KEYS if name != "n_kv_heads"),  # A run's config.yaml always has that one set.
    *("model", "init_from", "dropout", "tokenizer", "token_dtype", "intra_doc_masking", "tokens_budget"),
    *("valid_tokens", "parallel", "activation_checkpointing", "sample_tokens", "head_lr"),
)

MEMORY_KEYS = "base encoder memory_slots prefix_length document_tokens bank_size backprop_dropout"

PLAINLM_ONLY = {
    "resume_micro_step": "checkpoints lie between updates, and resume_step names them",
    "save_scheduler": "a schedule has no state",
    "save_scaler": "the float16 scaler's state is always saved",
}


def keys_of_kind(*kinds: str) -> list[str]:
    return [field.name for field in dataclasses.fields(Settings) if field.metadata["kind"] in kinds]


def spell(value: Any) -> str:
    """A value as it would be typed after `key=`."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def reference() -> str:
    return "\n".join(
        f"  {f'{field.name}={spell(field.default)}':<36}{field.metadata['help']}"
        for field in dataclasses.fields(Settings)
    )


def check(cfg: Settings) -> None:
    """Refuse settings that contradict each other. Single values were checked as they were read."""
    for group in ALTERNATIVES[:3]:
        if len(given := [name for name in group if getattr(cfg, name) is not None]) > 1:
            raise UserError(f"{' and '.join(given)} say the same thing: keep one")
    for broken, message in _rules(cfg):
        if broken:
            raise UserError(message)
    for name, reason in _idle_keys(cfg):
        note_idle(cfg, (name,), reason)


def note_idle(cfg: Settings, names: tuple[str, ...], reason: str) -> None:
    if given := [name for name in names if getattr(cfg, name) not in (None, 0, getattr(Settings, name))]:
        notice(f"note: {', '.join(given)} {'have' if given[1:] else 'has'} no effect {reason}")


def _rules(cfg: Settings) -> list[tuple[object, str]]:
    cooldown = cfg.scheduler == "linear_cooldown"
    no_budget = cfg.steps_budget is None and cfg.tokens_budget is None and cfg.epochs is None
    amortize = cfg.mode == "amortize"
    unfit = [name for name in PRETRAINING_KEYS if getattr(cfg, name) != getattr(Settings, name)]
    unfit += ["a mixture"] * isinstance(cfg.trainset_path, dict)
    decays = cfg.scheduler not in (None, "warmup_constant")
    return [
        (not cfg.trainset_path, "trainset_path is not set: name a folder that `kilnlm prepare` wrote"),
        (cfg.eval and not cfg.validset_path, "eval is on but validset_path is not set: set it, or eval=false"),
        (
            isinstance(cfg.trainset_path, dict) and len(cfg.trainset_path) > 1 and cfg.epochs is not None,
            "a mixture's sources each have their own epochs: set steps_budget or tokens_budget",
        ),
        (no_budget and not cooldown, "the run has no length: set steps_budget, tokens_budget or epochs"),
        (
            cfg.d_model % (2 * cfg.n_heads),
            f"d_model ({cfg.d_model}) must be n_heads ({cfg.n_heads}) times an even head size",
        ),
        (
            cfg.n_heads % (cfg.n_kv_heads or 1),
            f"n_heads ({cfg.n_heads}) must be a multiple of n_kv_heads ({cfg.n_kv_heads})",
        ),
        (Fraction(cfg.expand) * cfg.d_model < 1, f"expand ({cfg.expand}) leaves the MLP no width"),
        (
            cfg.scheduler in ("wsd", "linear_cooldown") and cfg.cooldown_steps is None and cfg.cooldown_ratio is None,
            f"scheduler={cfg.scheduler} needs cooldown_steps or cooldown_ratio",
        ),
        (
            cfg.scheduler == "inverse_sqrt" and not cfg.warmup_steps,
            "scheduler=inverse_sqrt needs warmup_steps, which sets how fast it decays",
        ),
        (
            decays and (cfg.lr_end or 0) > cfg.lr,
            f"lr_end ({cfg.lr_end}) is above lr ({cfg.lr}), so the decay would climb: lower it or use lr_end_pct",
        ),
        (
            cooldown and not (cfg.resume and cfg.resume_step),
            "scheduler=linear_cooldown branches from a checkpoint: set resume=true and resume_step",
        ),
        (
            not cfg.resume and (cfg.resume_step or cfg.resume_exp_name),
            "resume_step and resume_exp_name need resume=true; set them to null to start a new run",
        ),
        (
            cfg.lr == 0 and {cfg.embedding_lr, cfg.head_lr, cfg.vector_lr} != {None},
            "embedding_lr, head_lr and vector_lr follow the schedule of lr, so lr must be above 0",
        ),
        (
            cfg.mup_base_width and cfg.optim in ("sgd", "adafactor"),
            f"kilnlm has no muP rule for optim={cfg.optim}: choose another optimizer, or mup_base_width=null",
        ),
        (amortize and not cfg.base, "mode=amortize needs base, the model to freeze"),
        (amortize and unfit, f"mode=amortize can't take {', '.join(unfit)}: see docs/memory.md"),
        (cfg.reinit and not cfg.init_from, "reinit draws weights of init_from again, so it needs init_from"),
        (not cfg.mup_input_mult * cfg.mup_output_mult, "mup_input_mult and mup_output_mult must be above 0"),
        (cfg.optim == "sfo_adamw" and cfg.beta1 == 0, "optim=sfo_adamw needs a beta1 above 0"),
        (
            cfg.optim == "adafactor" and cfg.parallel == "fsdp",
            "optim=adafactor averages over whole matrices, so it can't be sharded: use parallel=ddp",
        ),
        (cfg.set_memory_fraction == 0, "set_memory_fraction must be above 0"),
        (not _is_below(cfg.exp_name), f"exp_name ({cfg.exp_name}) must name a folder below out_dir"),
        (
            cfg.resume_exp_name is not None and not _is_below(cfg.resume_exp_name),
            f"resume_exp_name ({cfg.resume_exp_name}) must name a run folder below out_dir",
        ),
        (not cfg.out_dir, "out_dir is empty: name a folder, or . for this one"),
    ]


def _is_below(name: str) -> bool:
    parts = PurePath(name).parts
    return bool(parts) and not os.path.isabs(name) and ".." not in parts


def _idle_keys(cfg: Settings) -> list[tuple[str, str]]:
    """Keys that another key switches off. A sweep over that other key has to be allowed to carry them."""
    scheduler, optim = f"with scheduler={spell(cfg.scheduler)}", f"with optim={cfg.optim}"
    cases = [
        (cfg.scheduler not in ("wsd", "linear_cooldown"), "cooldown_steps cooldown_ratio cooldown_shape", scheduler),
        (cfg.scheduler in (None, "warmup_constant"), "lr_end lr_end_pct", scheduler),
        (cfg.scheduler is None, "warmup_steps lr_start", scheduler),
        (cfg.lr_end is not None, "lr_end_pct", "beside lr_end"),
        (cfg.optim not in ("sgd", "signSGD"), "dampening", optim),
        (cfg.optim in ("sgd", "signSGD", "adafactor"), "beta2 eps", optim),
        (cfg.optim == "adafactor", "beta1", optim),
        (cfg.optim != "muon", "muon_momentum", optim),
        (cfg.tie_embeddings, "head_lr", "with tie_embeddings=true"),
        (cfg.parallel == "ddp", "shard_within_node", "with parallel=ddp"),
        (cfg.parallel == "fsdp", "sample_tokens", "on a sharded model"),
        (cfg.sampler.endswith("sequential"), "sampler_seed", f"with sampler={cfg.sampler}"),
        (not cfg.save_intermediate_checkpoints, "save_every_steps", "with save_intermediate_checkpoints=false"),
        (cfg.eval is None and not cfg.validset_path, "eval_every_steps valid_tokens", "without validset_path"),
        (not cfg.intra_doc_masking, "separator_id", "with intra_doc_masking=false"),
        (cfg.mode == "pretrain", MEMORY_KEYS, "with mode=pretrain"),
        (cfg.resume, "over_write", "on a resume"),
    ]
    return [(name, reason) for idle, names, reason in cases if idle for name in names.split()]
