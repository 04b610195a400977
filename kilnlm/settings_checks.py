"""Refuse settings that contradict each other, and point out those that a user gave in vain."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import PurePath

from kilnlm.isolation import with_plugins
from kilnlm.messages import UserError, notice
from kilnlm.plugins import BUILT_IN, LOADED, REGISTRY, code_labels, find, installed_class, listed
from kilnlm.settings import (
    ALTERNATIVES,
    BUDGETS,
    KEYS,
    MEMORY_KEYS,
    PART_KEYS,
    PRETRAINING_KEYS,
    TRANSFORMER_KEYS,
    Settings,
    default_of,
    describe_values,
    is_whole_model,
    mixtures_of,
    optimizer_names,
    selected_parts,
    weights_by_path,
)

MAX_MLP_WIDTH = 1 << 26


class NoTrainingData(UserError):
    """This has a class of its own because `kilnlm check` can go on without the data."""


def check(cfg: Settings) -> None:
    """Raise a UserError for the first problem. The process must have the plugins of these settings."""
    if not cfg.trainset_path:
        raise NoTrainingData("trainset_path is not set: name some text, or a folder that `kilnlm prepare` wrote")
    for problems in (_run, _model, _optimizer):
        for problem in problems(cfg):
            raise UserError(problem)
    for kind, name in selected_parts(cfg):
        if (own_check := find(kind, name).check) and (message := own_check(cfg)):
            raise UserError(str(message))


def _given(cfg: Settings, names: Iterable[str]) -> list[str]:
    """Those of `names` that are turned on and differ from their defaults."""
    return [name for name in names if getattr(cfg, name) not in (None, 0, default_of(name))]


def _run(cfg: Settings) -> Iterator[str]:
    for group in ALTERNATIVES[:-1]:  # lr_end overrides lr_end_pct, with a note.
        given = [name for name in group if getattr(cfg, name) is not None]
        if len(given) > 1:
            yield f"{' and '.join(given)} say the same thing: keep one"
    if cfg.eval and not cfg.validset_path:
        yield "eval is on but validset_path is not set: set it, or eval=false"
    stages, paths = (cfg.stages or {}).values(), mixtures_of(cfg)
    if not all(map(weights_by_path, paths)):
        yield "trainset_path needs a weight above 0"
    if cfg.epochs is not None and (len(paths) > 1 or (isinstance(paths[0], dict) and len(paths[0]) > 1)):
        yield "a mixture's sources each have their own epochs: set steps_budget or tokens_budget"
    if (longest := max((stage.get("seq_len", 0) for stage in stages), default=0)) > cfg.seq_len:
        yield f"the model is built for seq_len, so set that to {longest}, and give the other stages their shorter rows"
    if any(key.endswith("%") for key in cfg.stages or ()) and not _given(cfg, BUDGETS):
        yield "stages start at shares of the budget, so give the budget too"
    if not _given(cfg, BUDGETS) and not cfg.is_cooldown:
        yield "the run has no length: set steps_budget, tokens_budget, tokens_per_param or epochs"
    if cfg.micro_batch_size == "auto" and not cfg.batch_size:
        yield "micro_batch_size=auto needs batch_size, or else the global batch would depend on the device's memory"
    if (cfg.batch_size_start is None) != (not cfg.batch_ramp_steps):
        yield "a batch that grows needs both batch_size_start and batch_ramp_steps"
    if cfg.is_cooldown and not (cfg.resume and cfg.resume_step):
        yield "scheduler=linear_cooldown branches from a checkpoint: set resume=true and resume_step"
    if not cfg.resume and (cfg.resume_step or cfg.resume_exp_name):
        yield "resume_step and resume_exp_name need resume=true; set them to null to start a new run"
    for key in ("exp_name", "resume_exp_name"):
        name = getattr(cfg, key)
        if name is not None and (os.path.isabs(name) or not PurePath(name).parts or ".." in PurePath(name).parts):
            yield f"{key} ({name}) must name a folder below out_dir"
    if not cfg.out_dir:
        yield "out_dir is empty: name a folder, or . for this one"


def _model(cfg: Settings) -> Iterator[str]:
    for key in ("addons", "callbacks"):
        names = listed(getattr(cfg, key))
        if len(set(names)) < len(names):
            yield f"{key} ({getattr(cfg, key)}) has one twice"
    if cfg.d_model % (2 * cfg.n_heads) and not is_whole_model(cfg):
        yield f"d_model ({cfg.d_model}) must be n_heads ({cfg.n_heads}) times an even head size"
    if cfg.n_heads % (cfg.n_kv_heads or 1):
        yield f"n_heads ({cfg.n_heads}) must be a multiple of n_kv_heads ({cfg.n_kv_heads})"
    if not 1 <= Fraction(cfg.expand) * cfg.d_model <= MAX_MLP_WIDTH:
        yield f"expand ({cfg.expand}) leaves the MLP no width, or one that is too large"
    if cfg.mlp_class == "moe" and cfg.experts_per_token > cfg.n_experts:
        yield f"experts_per_token ({cfg.experts_per_token}) is above n_experts ({cfg.n_experts})"
    if "mom" in listed(cfg.mixers) and cfg.memories_per_token > cfg.n_memories:
        yield f"memories_per_token ({cfg.memories_per_token}) is above n_memories ({cfg.n_memories})"
    if cfg.reinit and not cfg.init_from:
        yield "reinit draws weights of init_from again, so it needs init_from"
    if is_whole_model(cfg) and _given(cfg, ("mup_base_width", "mup_input_mult", "mup_output_mult")):
        yield f"muP is only for model=transformer, and model={cfg.model} has its own scales: leave out the mup settings"
    if cfg.mode == "amortize":
        if not cfg.base:
            yield "mode=amortize needs base, the model to freeze"
        # A run's config.yaml always has n_kv_heads.
        refused = [key for key in PRETRAINING_KEYS if getattr(cfg, key) != default_of(key) and key != "n_kv_heads"]
        refused += [
            f"a mapping as {key}" for key in ("trainset_path", "validset_path") if type(getattr(cfg, key)) is dict
        ]
        if cfg.micro_batch_size == "auto":
            refused.append("micro_batch_size=auto")
        if refused:
            yield f"mode=amortize can't take {', '.join(refused)}: see docs/memory.md"


def _optimizer(cfg: Settings) -> Iterator[str]:
    if cfg.lr == 0 and {cfg.embedding_lr, cfg.head_lr, cfg.vector_lr, cfg.table_lr} != {None}:
        yield "embedding_lr, head_lr and vector_lr follow the schedule of lr, so lr must be above 0"
    if ours := sorted({"lr", "weight_decay", "params"} & set(cfg.optim_args or {})):
        yield f"optim_args can't hold {ours[0]}, which kilnlm gives each group: set lr and weight_decay themselves"
    optimizers = {name: find("optimizer", name) for name in optimizer_names(cfg)}
    if sum(part.closure for part in optimizers.values()) > 1:
        yield f"optim={cfg.optim} and rest_optim={cfg.rest_optim} both take a closure, and only one may"
    if cfg.rest_optim and optimizers[cfg.rest_optim].matrices_only:
        yield f"rest_optim={cfg.rest_optim} takes only matrices, and the rest includes vectors: choose another"
    if cfg.mup_base_width and not optimizers[cfg.optim].mup:
        yield (
            f"kilnlm has no muP rule for optim={cfg.optim}: choose another optimizer or mup_base_width=null, "
            "or register it with kilnlm.optimizer(mup=...)"
        )
    for name, part in optimizers.items():
        if "." in name:
            installed_class(name)
        if cfg.parallel == "fsdp" and part.sharded is False:
            yield f"optim={name} needs whole matrices, so it can't be sharded: use parallel=ddp"
    if "sfo_adamw" in optimizers and cfg.beta1 == 0:
        yield "optim=sfo_adamw needs a beta1 above 0"
    if find("schedule", cfg.scheduler).may_read("lr_end") and (cfg.lr_end or 0) > cfg.lr:
        yield f"lr_end ({cfg.lr_end}) is above lr ({cfg.lr}), so the decay would climb: lower it or use lr_end_pct"
    if (cfg.scheduler == "wsd" or cfg.is_cooldown) and cfg.cooldown_steps is None and cfg.cooldown_ratio is None:
        yield f"scheduler={cfg.scheduler} needs cooldown_steps or cooldown_ratio"
    if cfg.scheduler == "inverse_sqrt" and not cfg.warmup_steps:
        yield "scheduler=inverse_sqrt needs warmup_steps, which sets how fast it decays"


def refuse_layers_for_hugging_face(cfg: Settings) -> None:
    """A width or a plain MLP gets only a note, because plainLM's configs name them together with such a model."""
    names = _given(cfg, ("mixers", "addons", "block", "norm"))
    if cfg.mlp_class not in ("glu", "mlp", "mlp_relu_sq"):
        names.append("mlp_class")
    if names:
        raise UserError(
            f"{names[0]}={getattr(cfg, names[0])} would do nothing: a Hugging Face model has the layers of its own "
            "config. Leave it out, or train kilnlm's own model."
        )


def unused_settings(cfg: Settings, hugging_face: bool = False) -> dict[str, str]:
    """The settings that would change a run's numbers, and that this run ignores, each with the reason.

    A single run gets only a note, because a sweep must be able to carry a setting that only some of its jobs use.
    """
    reasons = {}
    selected = [*selected_parts(cfg), ("optimizer", optimizer_names(cfg)[1]), ("schedule", cfg.scheduler)]
    readers = defaultdict(set, optim_args={"optimizer"})  # For each setting, the kinds of our parts that read it.
    for kind, name in BUILT_IN:
        for setting in (REGISTRY[kind, name].reads or "").split():
            readers[setting].add(kind)
    changed = [name for name in KEYS if getattr(cfg, name) != default_of(name)]
    for setting in (name for name in changed if name in readers):
        if not any(
            kind in (*readers[setting], "model") and find(kind, name).may_read(setting) for kind, name in selected
        ):
            choices = {key: getattr(cfg, key) for key, kind in PART_KEYS.items() if kind in readers[setting]}
            reasons[setting] = f"with {describe_values({key: choices[key] for key in choices if key != 'rest_optim'})}"

    of_transformer = (*TRANSFORMER_KEYS, "dropout", "bfloat16_residual")
    if is_whole_model(cfg):
        ignored = [setting for setting in of_transformer if not find("model", cfg.model).may_read(setting)]
    else:
        ignored = list(of_transformer) if hugging_face or cfg.model != "transformer" else []
    conditions = [
        (["lr_start"], not cfg.warmup_steps, "without warmup_steps"),
        (["lr_end_pct"], cfg.lr_end is not None, "beside lr_end"),
        (BUDGETS, cfg.is_cooldown and not 0 < (cfg.cooldown_steps or 0) < 1, "on a cooldown, which has its own length"),
        (["expand", "mlp_multiple"], cfg.mlp_class == "moe" and cfg.expert_width, "beside expert_width"),
        (["head_lr"], cfg.tie_embeddings, "with tie_embeddings=true"),
        (["sampler_seed"], cfg.sampler.endswith("sequential"), f"with sampler={cfg.sampler}"),
        (["separator_id"], not cfg.intra_doc_masking, "with intra_doc_masking=false"),
        (["bfloat16_residual"], cfg.dtype in ("float32", "float16"), f"with dtype={cfg.dtype}"),
        (MEMORY_KEYS, cfg.mode == "pretrain", "with mode=pretrain"),
        (ignored, True, f"with model={cfg.model}" if is_whole_model(cfg) else "on a Hugging Face model"),
    ]
    for names, holds, reason in conditions:
        reasons |= {name: reason for name in names if holds and name in changed}
    return reasons


def note_unused(cfg: Settings, reasons: dict[str, str]) -> None:
    reasons = {name: reasons[name] for name in _given(cfg, reasons)}  # One that is turned off needs no note.
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name in reasons if reasons[name] == reason]
        notice(f"note: {', '.join(names)} {'have' if len(names) > 1 else 'has'} no effect {reason}")


def note_unselected(jobs: Iterable[Settings]) -> None:
    """Print a note for each plugin that registers parts, of which none of these jobs selects any."""
    choices: dict[str, list[str]] = {}
    selected = set()
    for cfg in jobs:
        labels = code_labels(vars(cfg))
        for name, label in zip(listed(cfg.plugins), labels, strict=False):
            choices[name] = choices.get(name) or with_plugins(labels, _choices_of, label)
            selected |= {(name, f"{key}={part}") for key in PART_KEYS for part in listed(getattr(cfg, key))}
    for name, own in choices.items():
        if own and selected.isdisjoint((name, choice) for choice in own):
            shown = [choice for choice in own if not choice.startswith("rest_optim")]
            notice(f"note: nothing that {name} registers is selected: set {' or '.join(shown)}")


def _choices_of(label: str) -> list[str]:
    return [f"{key}={name}" for key in PART_KEYS for kind, name in LOADED[label].registered if kind == PART_KEYS[key]]
