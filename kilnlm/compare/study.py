"""What a study compares: the baseline and the ideas, the keys to tune, the sizes and the seeds."""

import dataclasses
import hashlib
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.compare.ladder import Size, build_ladder, scaled_model, scaled_schedule
from kilnlm.compare.tuner import Point, grid
from kilnlm.experiment.jobs import MANIFEST, job_folders
from kilnlm.experiment.record import DataFacts
from kilnlm.experiment.run_files import read_summary, run_path
from kilnlm.messages import UserError, collect_notices, did_you_mean, notice
from kilnlm.pretraining import Pretraining
from kilnlm.report.study import BASELINE
from kilnlm.settings.checks import check, note_unselected_plugins, refuse_idle_axes
from kilnlm.settings.config_file import SEEDS, Sweep, read_sweep
from kilnlm.settings.fields import EXECUTION
from kilnlm.settings.keys import ALTERNATIVES, Settings, all_keys
from kilnlm.settings.plugins import code_of
from kilnlm.settings.registry import find, is_whole_model, listed
from kilnlm.settings.resolve import global_batch, resolve
from kilnlm.sweeps.pairing import BUDGETS

SCORING_KEYS = ("validset_path", "valid_tokens")
# Every variant has the baseline's values of these keys, with the reason.
SHARED_KEYS = {
    **dict.fromkeys(sorted(BUDGETS), "every variant trains on the same number of tokens"),
    **dict.fromkeys((*SCORING_KEYS, "tokenizer"), "losses can be compared only on the same validation tokens"),
    **dict.fromkeys(SEEDS, "every variant runs with the same seeds"),
    **dict.fromkeys(("out_dir", "exp_name"), "the study has one folder"),
}
SIZE_KEYS = ("d_model", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "seq_len")


@dataclass(frozen=True)
class Variant:
    name: str  # BASELINE, or the idea as it was typed.
    written: Sweep  # Its one job, at the smallest size and before tuning.
    cfg: Settings
    code: tuple[str, ...]  # The checksums of its plugins.
    grids: dict[str, list[Any]]  # The values that tuning may try, by key.

    @property
    def start(self) -> Point:
        given = self.cfg.to_dict(dotted=True)
        return tuple(values.index(given[name]) for name, values in self.grids.items())

    def values(self, point: Point) -> dict[str, Any]:
        return {name: values[index] for (name, values), index in zip(self.grids.items(), point, strict=True)}

    @property
    def folder_name(self) -> str:
        """The name depends on the code, so an edited plugin gets new runs while the other variants keep theirs."""
        if self.name == BASELINE and not self.code:
            return BASELINE
        overrides = sorted(shlex.split(self.name))
        checksum = hashlib.sha256(repr((overrides, self.code)).encode()).hexdigest()[:6]
        return f"{re.sub('[^A-Za-z0-9=.]+', '_', ' '.join(overrides))[:48]}-{checksum}"


@dataclass(frozen=True)
class Run:
    """One training run that a study may ask for."""

    variant: str
    size: int  # An index into the ladder.
    point: Point
    seed: int
    budget: int = 1  # A multiple of the size's tokens.


@dataclass(frozen=True)
class Study:
    exp_name: str
    variants: dict[str, Variant]  # The baseline comes first.
    unchanged: list[str]  # Ideas that have the baseline's own settings and code. They need no runs.
    sizes: list[Size]
    n_seeds: int
    data: DataFacts

    @property
    def baseline(self) -> Variant:
        return self.variants[BASELINE]

    @property
    def folder(self) -> Path:
        return run_path(self.baseline.cfg, self.exp_name)

    @property
    def tuning_seed(self) -> int:
        return self.baseline.cfg.seed

    @property
    def confirmation_seeds(self) -> range:
        return range(self.tuning_seed + 1, self.tuning_seed + 1 + self.n_seeds)

    def overrides(self, run: Run) -> dict[str, Any]:
        """Return what a run changes in its variant's settings."""
        variant, size = self.variants[run.variant], self.sizes[run.size]
        cfg, tokens = variant.cfg, size.tokens * run.budget
        tuned = variant.values(run.point)
        values = scaled_model(cfg.replace(**tuned), size.width_factor, size.depth_factor)
        values = tuned | values | scaled_schedule(cfg.replace(**tuned), tokens / self.sizes[0].tokens)
        # As swept keys, these make a new job when the user changes them, so that no old score is reused.
        values |= {name: getattr(cfg, name) for name in SCORING_KEYS}
        return {"batch_size": cfg.batch_size} | values | {"tokens_budget": tokens, "seed": run.seed}

    def sweep(self, runs: list[Run]) -> Sweep:
        """Return runs of one variant as a sweep in that variant's folder."""
        variant = self.variants[runs[0].variant]
        values: dict[str, list[Any]] = {
            "exp_name": [f"{self.exp_name}/{variant.folder_name}"],
            "variants": list(map(self.overrides, runs)),
        }
        return Sweep(variant.name, {name: [value] for name, value in variant.written.chosen(None).items()} | values)

    def check(self, run: Run) -> None:
        """Raise a UserError if a run's settings contradict each other, as they do if lr is below lr_end."""
        cfg = self.variants[run.variant].cfg.replace(**dict.fromkeys(BUDGETS) | self.overrides(run))
        check(cfg, notes=False)
        resolve(cfg, self.data.vocab_size, self.data.n_rows, world_size=1)


def read_study(
    config: str, overrides: list[str], ideas: list[str], tune: list[str], n_sizes: int, n_seeds: int
) -> Study:
    """Read and check everything that the command line names. This writes no run."""
    with collect_notices() as notes:
        baseline = _read_variant(BASELINE, read_sweep(config, overrides))
        _check_can_grow(baseline.cfg, n_sizes)
        # The baseline is measured first, since an idea's plugin may patch code in this process as it is loaded.
        data = Pretraining(baseline.cfg).facts()
        sizes = build_ladder(baseline.cfg, data, n_sizes)
        variants = [baseline, *(_read_idea(idea, baseline, config, overrides, n_sizes) for idea in ideas)]
        for idea in variants[1:]:
            if idea.cfg.model != "transformer" and n_sizes > 1:
                build_ladder(idea.cfg, data, 2)  # It refuses a model that doesn't grow.
    for note in dict.fromkeys(notes):
        notice(note)
    note_unselected_plugins(variant.cfg for variant in variants)

    for index, variant in enumerate(variants[1:], start=1):
        for earlier in variants[1:index]:
            if earlier.cfg == variant.cfg:
                raise UserError(f"the ideas '{earlier.name}' and '{variant.name}' are the same: keep one")
    unchanged = [variant.name for variant in variants[1:] if variant.cfg == baseline.cfg]
    tuned = {variant.name: variant for variant in _with_grids(variants, tune) if variant.name not in unchanged}
    study = Study(_free_name(baseline.cfg), tuned, unchanged, sizes, n_seeds, data)
    for variant in tuned.values():
        for size in range(n_sizes):
            try:
                study.check(Run(variant.name, size, variant.start, study.tuning_seed))
            except UserError as error:
                raise UserError(f"{variant.name} at size {size + 1}: {error}") from None
    return study


def code_checksums(cfg: Settings) -> tuple[str, ...]:
    return tuple(plugin.checksum for plugin in code_of(cfg).values())


def _read_variant(name: str, written: Sweep) -> Variant:
    if written.n_jobs > 1:
        raise UserError(
            f"{written.axes[0]} has several values, and compare takes one: "
            "it has --idea for other settings, --tune for the keys to search and --seeds for seeds"
        )
    cfg = written.job()
    if cfg.mode != "pretrain" or cfg.resume or cfg.stop_at_step:
        raise UserError(
            "compare trains language models from step 0 to the end: leave out mode, resume and stop_at_step"
        )
    if not cfg.validset_path or cfg.eval is False:
        raise UserError("compare judges by the validation loss: set validset_path, and leave eval on")
    # The global batch is fixed here, so that it doesn't depend on how many GPUs a job gets.
    batch_size = global_batch(cfg, world_size=1)
    return Variant(
        name, written, cfg.replace(batch_size=batch_size, grad_accumulation_steps=None), code_checksums(cfg), {}
    )


def _read_idea(text: str, baseline: Variant, config: str, overrides: list[str], n_sizes: int) -> Variant:
    try:
        changes = shlex.split(text)
        if not changes:
            raise UserError("an idea is a list of overrides, such as 'optim=muon'")
        idea = _read_variant(text.strip(), read_sweep(config, _not_replaced(overrides, changes) + changes))
        _check_can_grow(idea.cfg, n_sizes)
    except (UserError, ValueError) as error:
        raise UserError(f"--idea '{text}': {error}") from None
    if changed := [name for name in SHARED_KEYS if getattr(idea.cfg, name) != getattr(baseline.cfg, name)]:
        raise UserError(f"--idea '{text}' can't change {' or '.join(changed)}: {SHARED_KEYS[changed[0]]}")
    if _loss_of(idea.cfg) != _loss_of(baseline.cfg):
        raise UserError(
            f"--idea '{text}' validates on {_loss_of(idea.cfg)}, and the baseline on {_loss_of(baseline.cfg)}"
        )
    if dropped := [name for name in listed(baseline.cfg.plugins) if name not in listed(idea.cfg.plugins)]:
        notice(f"note: --idea '{text}' runs without the baseline's {', '.join(dropped)}; list it too to keep it")
    return idea


def _check_can_grow(cfg: Settings, n_sizes: int) -> None:
    if n_sizes > 1 and (cfg.init_from or not (cfg.model == "transformer" or is_whole_model(cfg))):
        raise UserError("compare can't grow a Hugging Face model, or one that init_from fills: pass --sizes 1")


def _loss_of(cfg: Settings) -> str:
    is_causal = find("objective", cfg.objective, cfg.plugins).causal
    return "the cross-entropy" if is_causal else f"the loss of objective={cfg.objective}"


def _not_replaced(overrides: list[str], changes: list[str]) -> list[str]:
    """An idea replaces what the command line gives the baseline, just as it replaces what the file does."""

    def key_of(override: str) -> str:
        return override.partition("=")[0].strip().lower()

    changed = set(map(key_of, changes))
    replaced = changed.union(*(group for group in ALTERNATIVES if changed.intersection(group)))
    return [override for override in overrides if key_of(override) not in replaced]


def _with_grids(variants: list[Variant], tune: list[str]) -> list[Variant]:
    """Each variant tunes those of the keys that it uses. The learning rate comes first, as the tuner expects."""
    grids: dict[str, dict[str, list[Any]]] = {variant.name: {} for variant in variants}
    for name in sorted(dict.fromkeys(tune), key=lambda name: name != "lr"):
        having = [variant for variant in variants if name in variant.cfg.to_dict(dotted=True)]
        if not having:
            raise UserError(f"--tune: there is no setting {name}; {did_you_mean(name, variants[-1].cfg.to_dict())}")
        for variant in having:
            values = _grid_of(variant, name)
            if _has_effect(variant.cfg, name, values):
                grids[variant.name][name] = values
        if not any(name in tuned for tuned in grids.values()):
            raise UserError(f"--tune: {name} has no effect on the baseline or on any idea")
    return [dataclasses.replace(variant, grids=grids[variant.name]) for variant in variants]


def _grid_of(variant: Variant, name: str) -> list[Any]:
    start, key = variant.cfg.to_dict(dotted=True)[name], all_keys(variant.cfg.plugins).get(name)
    if name in SHARED_KEYS or name in SIZE_KEYS or name == "grad_accumulation_steps" or (key and key.kind == EXECUTION):
        raise UserError(f"--tune can't tune {name}: it is for keys such as lr, weight_decay, beta2 and batch_size")
    if isinstance(start, bool) or not isinstance(start, int | float) or start <= 0:
        raise UserError(f"--tune multiplies and divides {name}, so {variant.name} needs a number above 0 to start from")
    return grid(float(start) if isinstance(start, float) else start, key)


def _has_effect(cfg: Settings, name: str, values: list[Any]) -> bool:
    try:
        refuse_idle_axes([name], [cfg.replace(**{name: value}) for value in values])
    except UserError:
        return False
    return True


def _free_name(cfg: Settings) -> str:
    """The study takes exp_name, unless the same config has already been trained or swept there."""
    folder, other = run_path(cfg), f"{cfg.exp_name}_compare"
    is_taken = read_summary(folder) or (folder / MANIFEST).exists() or job_folders(folder)
    return other if is_taken or run_path(cfg, other).exists() else cfg.exp_name
