"""The conditions under which a setting has no effect. keys.py gives each setting its own, and checks.py reports them.

In a single run such a setting gets only a note, because a sweep over one setting must be able to carry another that
only some of its jobs use. A swept setting that has no effect in any job is refused.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from kilnlm.settings import layer_files
from kilnlm.settings.registry import LAYER_SETTINGS, find, layer_names, listed, optimizer_names


@dataclass(frozen=True)
class Circumstances:
    """What is known only once the run has found its machine, its data and its parent."""

    cfg: Any  # the resolved settings
    cuda: bool
    processes: int
    hugging_face: bool
    has_tokenizer: bool
    token_dtypes: Collection[str]
    branch_step: int = 0
    changed: Collection[str] = ()  # the settings that differ from the parent's


# A condition takes the settings, the name of one, and the circumstances if they are known yet. If it holds, it returns
# the words that complete "<name> has no effect ...". Otherwise it returns something false.
Idle = Callable[[Any, str, Circumstances | None], object]


def when(reason: str, test: Callable[[Any], object]) -> Idle:
    """A condition that the settings alone decide."""
    return lambda cfg, key, run: test(cfg) and reason.format(cfg=cfg)


def at_start(reason: str, test: Callable[[Circumstances, str], object]) -> Idle:
    """A condition that needs the circumstances."""
    return lambda cfg, key, run: run and test(run, key) and reason.format(run=run)


def layers_that_read(setting: layer_files.Declaration) -> list[tuple[str, str]]:
    """The kinds and names of the built-in layers that share a file with this setting, or list it in `reads`."""
    layers = []
    for layer in layer_files.declarations():
        uses_it = layer.module == setting.module or setting.name in layer.kwargs.get("reads", "").split()
        if uses_it and layer.kind in LAYER_SETTINGS:
            layers.append((layer.kind, layer.name))
    return list(dict.fromkeys(layers))


def without_layers(layers: list[tuple[str, str]]) -> Idle:
    choices = " or ".join(f"{LAYER_SETTINGS[kind]}={name}" for kind, name in layers)
    return when(f"without {choices}", lambda cfg: set(layers).isdisjoint(layer_names(cfg)))


def mixers_ignore(cfg: Any, key: str, run: Circumstances | None) -> str | None:
    if any(find("mixer", name, cfg.plugins).may_read(key) for name in listed(cfg.mixers)):
        return None
    return f"with mixers={cfg.mixers}"


def objective_ignores(cfg: Any, key: str, run: Circumstances | None) -> str | None:
    return None if find("objective", cfg.objective, cfg.plugins).may_read(key) else f"with objective={cfg.objective}"


def optimizer_ignores(cfg: Any, key: str, run: Circumstances | None) -> str | None:
    if any(find("optimizer", name, cfg.plugins).may_read(key) for name in optimizer_names(cfg)):
        return None
    return f"with optim={cfg.optim}, which takes optim_args" if "." in cfg.optim else f"with optim={cfg.optim}"


def schedule_ignores(cfg: Any, key: str, run: Circumstances | None) -> str | None:
    schedule = find("schedule", cfg.scheduler, cfg.plugins)
    ignored = not schedule.may_read(key)
    if run and key == "warmup_steps" and run.cfg.warmup_steps and schedule.reads is None and not schedule.warm_up:
        # A user's schedule may have a warm-up of its own, which would change its first learning rate.
        ignored = schedule(run.cfg, 0) == schedule(run.cfg.replace(warmup_steps=0), 0)
    return f"with scheduler={cfg.scheduler or 'null'}" if ignored else None


# fmt: off
ROUNDED_AWAY = at_start(
    "in {run.cfg.steps_budget} steps, where it rounds to 0",
    lambda run, key: not getattr(run.cfg, key.replace("ratio", "steps")))
NO_WARM_UP = when("without warmup_steps", lambda cfg: not cfg.warmup_steps)
WARM_UP_IS_OVER = at_start(
    "on a branch at step {run.branch_step}, since warm-up counts from step 0",
    lambda run, key: key in run.changed and run.cfg.warmup_steps <= run.branch_step)
COOLDOWN_SETS_LENGTH = when(
    "on a cooldown, which ends after cooldown_steps",
    lambda cfg: cfg.is_cooldown and not 0 < (cfg.cooldown_steps or 0) < 1)
BESIDE_LR_END = when("beside lr_end", lambda cfg: cfg.lr_end is not None)
BESIDE_NORM = when("beside norm={cfg.norm}", lambda cfg: cfg.norm)
NO_ADDONS = when("without addons", lambda cfg: not cfg.addons)
BESIDE_EXPERT_WIDTH = when("beside expert_width", lambda cfg: cfg.mlp_class == "moe" and cfg.expert_width)
TIED = when("with tie_embeddings=true", lambda cfg: cfg.tie_embeddings)
SEQUENTIAL = when("with sampler={cfg.sampler}", lambda cfg: cfg.sampler.endswith("sequential"))
UNMASKED = when("with intra_doc_masking=false", lambda cfg: not cfg.intra_doc_masking)
PRETRAINING = when("with mode=pretrain", lambda cfg: cfg.mode == "pretrain")
RESUMING = when("on a resume", lambda cfg: cfg.resume)
NO_WANDB = when("without use_wandb", lambda cfg: not cfg.use_wandb)
NO_VALIDATION = (
    when("with eval=false", lambda cfg: cfg.eval is False),
    when("without validset_path", lambda cfg: not cfg.validset_path))
NOTHING_SCORED = (
    when("with eval=false", lambda cfg: cfg.eval is False and not cfg.eval_tasks),
    when("without validset_path", lambda cfg: not cfg.validset_path and not cfg.eval_tasks))
NO_INTERMEDIATE_SAVES = when(
    "with save_intermediate_checkpoints=false", lambda cfg: not cfg.save_intermediate_checkpoints)
NO_PERIODIC_SAVES = (
    NO_INTERMEDIATE_SAVES,
    at_start("in {run.cfg.steps_budget} steps", lambda run, _: (run.cfg.save_every_steps or 0) > run.cfg.steps_budget))
NOTHING_TO_KEEP = when(
    "on the checkpoints of save_every_minutes, of which only the newest is kept: set save_every_steps",
    lambda cfg: cfg.save_intermediate_checkpoints and not cfg.save_every_steps)
DDP = when("with parallel=ddp", lambda cfg: cfg.parallel == "ddp")
ONE_PROCESS = at_start("in one process", lambda run, _: run.processes == 1)
SHARDED = at_start("on a sharded model", lambda run, _: run.cfg.parallel == "fsdp" and run.processes > 1)
NO_CUDA = at_start("without CUDA", lambda run, _: not run.cuda)
NO_TOKENIZER = at_start("without a tokenizer", lambda run, _: not run.has_tokenizer)
DTYPE_IS_KNOWN = at_start(
    "on files that say how wide their tokens are", lambda run, _: run.cfg.token_dtype not in run.token_dtypes)
HUGGING_FACE = at_start("on a Hugging Face model, whose config decides", lambda run, _: run.hugging_face)
NO_ATTENTION = (HUGGING_FACE, mixers_ignore)
OUR_MODEL = at_start("with model=transformer", lambda run, _: not run.hugging_face)
# fmt: on
