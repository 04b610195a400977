"""Refuse settings that contradict each other, and point out those without effect. values.py checks single values."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import PurePath

from kilnlm.messages import UserError, notice
from kilnlm.settings.effects import HUGGING_FACE, Circumstances
from kilnlm.settings.fields import EXECUTION
from kilnlm.settings.keys import ALTERNATIVES, KEYS, TRANSFORMER_KEYS, Settings
from kilnlm.settings.plugins import check_distinct, installed_class
from kilnlm.settings.registry import OF_PLUGIN, RESERVED, find, is_whole_model, layer_names, listed, optimizer_names

# The settings that mode=amortize refuses.
PRETRAINING_KEYS = (
    *(name for name in TRANSFORMER_KEYS if name != "n_kv_heads"),  # A run's config.yaml always has that one set.
    *("model", "init_from", "dropout", "tokenizer", "token_dtype", "intra_doc_masking", "tokens_budget"),
    *("valid_tokens", "parallel", "activation_checkpointing", "sample_tokens", "head_lr"),
    *("batch_size_start", "ema_decay", "eval_tasks", "objective", "logit_softcap", "z_loss", "tokens_per_param"),
    "bfloat16_residual",
)
# The settings that select a registered part, and the kind of that part.
PART_KEYS = {"model": "model"} | {name: key.names for name, key in KEYS.items() if key.names}
MAX_WIDTH = 1 << 26
PLAIN_MLPS = ("glu", "mlp", "mlp_relu_sq")


class NoTrainingData(UserError):
    """This has a class of its own because `kilnlm check` can go on without the data."""


def check(cfg: Settings, notes: bool = True) -> None:
    """Raise a UserError for the first problem."""
    check_distinct(cfg.plugins)
    for find_problems in (_data, _parts, _model, _memory, _optimizer, _schedule, _folders):
        for problem in find_problems(cfg):
            raise UserError(problem)
    if notes:
        note_idle_keys(cfg)


def note_idle_keys(cfg: Settings, run: Circumstances | None = None) -> None:
    """Print a note for each setting that was given and has no effect. A second call, with `run`, adds the rest."""
    if run and run.hugging_face:
        refuse_layers_for_hugging_face(cfg)
    by_reason = defaultdict(list)
    for name in _given(cfg, tuple(KEYS)):
        already_noted = run and _why_idle(cfg, name)
        reason = _why_idle(cfg, name, run)
        if reason and not already_noted:
            by_reason[reason].append(name)
    for reason, names in by_reason.items():
        notice(f"note: {', '.join(names)} {'have' if len(names) > 1 else 'has'} no effect {reason}")


def note_unselected_plugins(jobs: Iterable[Settings]) -> None:
    """Print a note for each plugin that registers parts, of which none of these jobs selects any."""
    selected: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for cfg in jobs:
        for plugin in listed(cfg.plugins):
            selected[plugin] |= {(kind, name) for key, kind in PART_KEYS.items() for name in listed(getattr(cfg, key))}
    for plugin, parts in selected.items():
        tables = OF_PLUGIN.get(plugin, {})
        choices = {
            (kind, name): f"{key}={name}"
            for key, kind in PART_KEYS.items()
            if key != "rest_optim"
            for name in tables.get(kind, ())
        }
        if choices and parts.isdisjoint(choices):
            notice(f"note: nothing that {plugin} registers is selected: set {' or '.join(choices.values())}")


def refuse_layers_for_hugging_face(cfg: Settings) -> None:
    """A width or a plain MLP gets only a note, because plainLM's configs name them together with such a model."""
    names = _given(cfg, ("mixers", "addons", "block", "norm"))
    if cfg.mlp_class not in PLAIN_MLPS:
        names.append("mlp_class")
    if names and cfg.began_in_format >= 3:
        raise UserError(
            f"{names[0]}={getattr(cfg, names[0])} would do nothing: a Hugging Face model has the layers of its own "
            "config. Leave it out, or train kilnlm's own model."
        )


def refuse_idle_axes(axes: Iterable[str], jobs: Sequence[Settings]) -> None:
    """Refuse a swept setting that no job applies. Its jobs would be equal, and it would seem to make no difference."""
    for name in dict.fromkeys(axis.partition(".")[0] for axis in axes):
        if name not in KEYS or KEYS[name].kind == EXECUTION:
            continue
        reasons = (_why_idle_in_job(cfg, name) for cfg in jobs if getattr(cfg, name) != KEYS[name].default)
        first = next(reasons, None)
        if first and all(reasons):
            raise UserError(
                f"{name} is swept, but has no effect {first}, so its jobs would be the same run. "
                "Give it one value, or set what makes use of it."
            )


def _why_idle_in_job(cfg: Settings, name: str) -> str | None:
    if cfg.resume:  # A branch's axes also choose its parent.
        return None
    if cfg.model != "transformer" and not is_whole_model(cfg) and HUGGING_FACE in KEYS[name].idle_if:
        return f"with model={cfg.model}"
    if cfg.plugins or not RESERVED.issuperset(layer_names(cfg)):  # A user's code may read any key.
        return None
    try:
        return _why_idle(cfg, name)
    except UserError:  # Its optimizer's package may be installed only where the job runs.
        return None


def _why_idle(cfg: Settings, name: str, run: Circumstances | None = None) -> str | None:
    of_transformer = HUGGING_FACE in KEYS[name].idle_if
    if of_transformer and is_whole_model(cfg):
        model = find("model", cfg.model, cfg.plugins)  # It is None if the plugin was only declared, for a sweep.
        if model and not model.may_read(name):
            return f"with model={cfg.model}"
    reasons = (idle(cfg, name, run) for idle in KEYS[name].idle_if)
    return next((str(reason) for reason in reasons if reason), None)


def _given(cfg: Settings, names: tuple[str, ...]) -> list[str]:
    """Those of `names` that are turned on and differ from their defaults."""
    return [name for name in names if getattr(cfg, name) not in (None, 0, KEYS[name].default)]


def _data(cfg: Settings) -> Iterator[str]:
    for group in ALTERNATIVES:
        given = [name for name in group if getattr(cfg, name) is not None]
        if len(given) > 1 and "lr_end" not in group:  # lr_end overrides lr_end_pct, with a note.
            yield f"{' and '.join(given)} say the same thing: keep one"
    if not cfg.trainset_path:
        raise NoTrainingData("trainset_path is not set: name some text, or a folder that `kilnlm prepare` wrote")
    if cfg.eval and not cfg.validset_path:
        yield "eval is on but validset_path is not set: set it, or eval=false"
    if isinstance(cfg.trainset_path, dict) and len(cfg.trainset_path) > 1 and cfg.epochs is not None:
        yield "a mixture's sources each have their own epochs: set steps_budget or tokens_budget"
    if {cfg.steps_budget, cfg.tokens_budget, cfg.tokens_per_param, cfg.epochs} == {None} and not cfg.is_cooldown:
        yield "the run has no length: set steps_budget, tokens_budget, tokens_per_param or epochs"
    if cfg.tokens_per_param == 0:
        yield "tokens_per_param must be above 0"
    if cfg.micro_batch_size == "auto" and not cfg.batch_size:
        yield "micro_batch_size=auto needs batch_size, or else the global batch would depend on the device's memory"
    if (cfg.batch_size_start is None) != (not cfg.batch_ramp_steps):
        yield "a batch that grows needs both batch_size_start and batch_ramp_steps"


def _parts(cfg: Settings) -> Iterator[str]:
    """Every layer, optimizer and schedule that the settings name must exist, and pass its own check."""
    named = [(key.names, name) for field, key in KEYS.items() if key.names for name in listed(getattr(cfg, field))]
    if is_whole_model(cfg):
        named.append(("model", cfg.model))
    for kind, name in dict.fromkeys(named):
        part = find(kind, name, cfg.plugins)
        if problem := part.check and part.check(cfg):
            yield str(problem)


def _model(cfg: Settings) -> Iterator[str]:
    for key in ("addons", "callbacks"):
        names = listed(getattr(cfg, key))
        if len(set(names)) < len(names):
            yield f"{key} ({getattr(cfg, key)}) has one twice"
    if cfg.d_model % (2 * cfg.n_heads) and not is_whole_model(cfg):
        yield f"d_model ({cfg.d_model}) must be n_heads ({cfg.n_heads}) times an even head size"
    if cfg.n_heads % (cfg.n_kv_heads or 1):
        yield f"n_heads ({cfg.n_heads}) must be a multiple of n_kv_heads ({cfg.n_kv_heads})"
    mlp_width = Fraction(cfg.expand) * cfg.d_model
    if mlp_width < 1:
        yield f"expand ({cfg.expand}) leaves the MLP no width"
    if mlp_width > MAX_WIDTH:
        yield f"expand ({cfg.expand}) is too large"
    if cfg.reinit and not cfg.init_from:
        yield "reinit draws weights of init_from again, so it needs init_from"
    if is_whole_model(cfg) and (cfg.mup_base_width or cfg.mup_input_mult != 1 or cfg.mup_output_mult != 1):
        yield f"muP is only for model=transformer, and model={cfg.model} has its own scales: leave out the mup settings"
    if not cfg.mup_input_mult * cfg.mup_output_mult:
        yield "mup_input_mult and mup_output_mult must be above 0"
    mup = _given(cfg, ("mup_base_width", "mup_input_mult", "mup_output_mult"))
    if mup and is_whole_model(cfg):
        yield f"{mup[0]} applies only to kilnlm's transformer, and model={cfg.model} has its own initial values"
    if cfg.set_memory_fraction == 0:
        yield "set_memory_fraction must be above 0"


def _memory(cfg: Settings) -> Iterator[str]:
    if cfg.mode != "amortize":
        return
    if not cfg.base:
        yield "mode=amortize needs base, the model to freeze"
    refused = [name for name in PRETRAINING_KEYS if getattr(cfg, name) != KEYS[name].default]
    if isinstance(cfg.validset_path, dict):
        refused.append("named validation sets")
    if isinstance(cfg.trainset_path, dict):
        refused.append("a mixture")
    if cfg.micro_batch_size == "auto":
        refused.append("micro_batch_size=auto")
    if refused:
        yield f"mode=amortize can't take {', '.join(refused)}: see docs/memory.md"


def _optimizer(cfg: Settings) -> Iterator[str]:
    if cfg.lr == 0 and {cfg.embedding_lr, cfg.head_lr, cfg.vector_lr, cfg.table_lr} != {None}:
        yield "embedding_lr, head_lr and vector_lr follow the schedule of lr, so lr must be above 0"
    if ours := sorted({"lr", "weight_decay", "params"} & set(cfg.optim_args or {})):
        yield f"optim_args can't hold {ours[0]}, which kilnlm gives each group: set lr and weight_decay themselves"
    if sum(find("optimizer", name, cfg.plugins).closure for name in set(optimizer_names(cfg))) > 1:
        yield f"optim={cfg.optim} and rest_optim={cfg.rest_optim} both take a closure, and only one may"
    for name in dict.fromkeys(optimizer_names(cfg)):
        optimizer = find("optimizer", name, cfg.plugins)
        if "." in name:
            installed_class(name)
        if optimizer.matrices_only and name == cfg.rest_optim:
            yield f"rest_optim={name} takes only matrices, and the rest includes vectors: choose another"
        if cfg.mup_base_width and not optimizer.mup and name == cfg.optim:
            yield (
                f"kilnlm has no muP rule for optim={name}: choose another optimizer or mup_base_width=null, "
                "or register it with kilnlm.optimizer(mup=...)"
            )
        if cfg.parallel == "fsdp" and optimizer.sharded is False:
            yield f"optim={name} needs whole matrices, so it can't be sharded: use parallel=ddp"


def _schedule(cfg: Settings) -> Iterator[str]:
    schedule = find("schedule", cfg.scheduler, cfg.plugins)
    if schedule.may_read("lr_end") and (cfg.lr_end or 0) > cfg.lr:
        yield f"lr_end ({cfg.lr_end}) is above lr ({cfg.lr}), so the decay would climb: lower it or use lr_end_pct"
    if cfg.is_cooldown and not (cfg.resume and cfg.resume_step):
        yield "scheduler=linear_cooldown branches from a checkpoint: set resume=true and resume_step"


def _folders(cfg: Settings) -> Iterator[str]:
    if not cfg.resume and (cfg.resume_step or cfg.resume_exp_name):
        yield "resume_step and resume_exp_name need resume=true; set them to null to start a new run"
    if not _is_below(cfg.exp_name):
        yield f"exp_name ({cfg.exp_name}) must name a folder below out_dir"
    if cfg.resume_exp_name is not None and not _is_below(cfg.resume_exp_name):
        yield f"resume_exp_name ({cfg.resume_exp_name}) must name a run folder below out_dir"
    if not cfg.out_dir:
        yield "out_dir is empty: name a folder, or . for this one"


def _is_below(name: str) -> bool:
    """Whether a relative path stays inside the folder that it is joined to."""
    parts = PurePath(name).parts
    return bool(parts) and not os.path.isabs(name) and ".." not in parts
