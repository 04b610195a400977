"""When a key has no effect. Each key names its conditions in keys.py, and checks.py turns them into notes.

In one run they are notes, because a sweep over the key that switches another off has to carry both. A key that is
swept and has no effect in any job is refused, and so is a layer that the model won't have.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from kilnlm.settings.registry import find, listed, optimizer_names


@dataclass(frozen=True)
class Circumstances:
    """What is known only once the run has found its machine, its data and its parent."""

    cfg: Any  # resolved
    cuda: bool
    processes: int
    hugging_face: bool
    has_tokenizer: bool
    token_dtypes: Collection[str]
    branch_step: int = 0
    changed: Collection[str] = ()  # from the parent


Idle = Callable[[Any, str, Circumstances | None], object]  # from the settings and a key to the reason, if there is one


def when(reason: str, test: Callable[[Any], object]) -> Idle:
    return lambda cfg, key, run: test(cfg) and reason.format(cfg=cfg)


def at_start(reason: str, test: Callable[[Circumstances, str], object]) -> Idle:
    return lambda cfg, key, run: run and test(run, key) and reason.format(run=run)


def optimizer_ignores(cfg: Any, key: str, run: Circumstances | None) -> object:
    readers = (find("optimizer", name, cfg.plugins).may_read(key) for name in optimizer_names(cfg))
    return not any(readers) and f"with optim={cfg.optim}" + ", which takes optim_args" * ("." in cfg.optim)


def schedule_ignores(cfg: Any, key: str, run: Circumstances | None) -> object:
    schedule = find("schedule", cfg.scheduler, cfg.plugins)
    ignored = not schedule.may_read(key)
    if run and key == "warmup_steps" and run.cfg.warmup_steps and schedule.reads is None and not schedule.warm_up:
        ignored = schedule(run.cfg, 0) == schedule(run.cfg.replace(warmup_steps=0), 0)
    return ignored and f"with scheduler={cfg.scheduler or 'null'}"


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
NO_ADDONS = when("without addons", lambda cfg: not cfg.addons)
NO_BIGRAMS = when("without addons=bigrams", lambda cfg: "bigrams" not in listed(cfg.addons))
NO_WINDOW = when("without mixers=window", lambda cfg: "window" not in listed(cfg.mixers))
NO_MOM = when("without mixers=mom", lambda cfg: "mom" not in listed(cfg.mixers))
NO_MOE = when("without mlp_class=moe", lambda cfg: cfg.mlp_class != "moe")
NO_ROUTER = when("without moe or mom", lambda cfg: cfg.mlp_class != "moe" and "mom" not in listed(cfg.mixers))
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
NO_ATTENTION = (
    HUGGING_FACE, when("with mixers={cfg.mixers}", lambda cfg: set(listed(cfg.mixers)) <= {"deltanet", "mom"}))
OUR_MODEL = at_start("with model=transformer", lambda run, _: not run.hugging_face)
# fmt: on
