"""What a study compares: the baseline and the ideas, the keys to tune, the sizes and the seeds."""

import contextlib
import dataclasses
import functools
import itertools
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kilnlm.compare.ladder import Size, build_ladder, scaled_model, scaled_schedule
from kilnlm.compare.tuner import Point, grid
from kilnlm.config import Sweep, read_sweep
from kilnlm.files import checksum
from kilnlm.frozen_models import collecting_frozen_models
from kilnlm.identity import CHECKSUM, DataFacts, Record, difference, is_execution
from kilnlm.isolation import with_plugins
from kilnlm.messages import UserError, collect_notices, did_you_mean, notice
from kilnlm.plugins import code_labels, find, listed
from kilnlm.pretraining import TextData, model_for_counting
from kilnlm.report.study import BASELINE, read_study as read_listing
from kilnlm.resolve import global_batch, resolve, resolve_model
from kilnlm.run_folder import MANIFEST, job_folders, read_summary, run_path, runs_below
from kilnlm.settings import ALTERNATIVES, BUDGETS, SEEDS, Settings, Values, all_keys, flat, is_whole_model
from kilnlm.settings_checks import check, note_unselected, note_unused, unused_settings
from kilnlm.sweeps.plan import why_idle
from torch_utils import weights_checksum

T = TypeVar("T")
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
    grids: dict[str, list[Any]]  # The values that tuning may try, by key.
    folder_name: str = ""  # Below the study's folder.

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function in a process that has this variant's plugins."""
        return with_plugins(code_labels(vars(self.cfg)), function, *arguments)

    @property
    def start(self) -> Point:
        given = flat(vars(self.cfg))
        return tuple(values.index(given[name]) for name, values in self.grids.items())

    def values(self, point: Point) -> dict[str, Any]:
        return {name: values[index] for (name, values), index in zip(self.grids.items(), point, strict=True)}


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
        values = {"exp_name": f"{self.exp_name}/{variant.folder_name}", "variants": list(map(self.overrides, runs))}
        return Sweep(variant.name, variant.written.written[0] | values)

    def check(self, run: Run) -> None:
        """Raise a UserError if a run's settings contradict each other, as they do if lr is below lr_end."""
        variant = self.variants[run.variant]
        variant.call(_check_run, variant.cfg.replace(**dict.fromkeys(BUDGETS) | self.overrides(run)), self.data)


def _check_run(cfg: Settings, data: DataFacts) -> None:
    check(cfg)
    resolve(cfg, data.vocab_size, data.n_rows, world_size=1)


def read_study(
    config: str, overrides: list[str], ideas: list[str], tune: list[str], n_sizes: int, n_seeds: int
) -> Study:
    """Read and check everything that the command line names. This writes no run."""
    with collect_notices() as notes:
        baseline = _read_variant(BASELINE, read_sweep(config, overrides))
        baseline.call(_check_can_grow, baseline.cfg, n_sizes)
        data = baseline.call(_data_of, baseline.cfg)
        sizes = baseline.call(build_ladder, baseline.cfg, data, n_sizes)
        variants = [baseline, *(_read_idea(idea, baseline, config, overrides, n_sizes) for idea in ideas)]
        for idea in variants[1:]:
            if idea.cfg.model != "transformer" and n_sizes > 1:
                idea.call(build_ladder, idea.cfg, data, 2)  # It refuses a model that doesn't grow.
    for note in dict.fromkeys(notes):
        notice(note)
    note_unselected(variant.cfg for variant in variants)

    for index, variant in enumerate(variants[1:], start=1):
        for earlier in variants[1:index]:
            if not difference(vars(earlier.cfg), vars(variant.cfg)):
                raise UserError(f"the ideas '{earlier.name}' and '{variant.name}' are the same: keep one")
    unchanged = [variant.name for variant in variants[1:] if not difference(vars(baseline.cfg), vars(variant.cfg))]
    tuned = {variant.name: variant for variant in _with_grids(variants, tune) if variant.name not in unchanged}
    exp_name = _free_name(baseline.cfg)
    tuned = {name: _with_folder(variant, run_path(baseline.cfg, exp_name)) for name, variant in tuned.items()}
    study = Study(exp_name, tuned, unchanged, sizes, n_seeds, data)
    for variant in tuned.values():
        for size in range(n_sizes):
            try:
                study.check(Run(variant.name, size, variant.start, study.tuning_seed))
            except UserError as error:
                raise UserError(f"{variant.name} at size {size + 1}: {error}") from None
    return study


def _data_of(cfg: Settings) -> DataFacts:
    return TextData(cfg).facts


def _with_folder(variant: Variant, study_folder: Path) -> Variant:
    """Choose the first of the variant's folders in which no run had other inputs, such as plugins, data or a teacher.

    So whatever such a change affects runs again, while the other variants keep their runs.
    """
    words = sorted(shlex.split(variant.name))
    stem = re.sub("[^A-Za-z0-9=.]+", "_", " ".join(words))[:48]
    names = (
        BASELINE if words == [BASELINE] and not n else f"{stem}-{checksum(words, n)[:6]}" for n in itertools.count()
    )
    listing = read_listing(study_folder)
    in_use = (
        [run.parent.name for run, place in listing.folders.items() if place["variant"] == variant.name]
        if listing
        else []
    )
    candidates, inputs = (
        itertools.chain(in_use[:1], names),
        functools.cache(lambda: variant.call(_inputs_of, variant.cfg)),
    )

    def fits(name: str) -> bool:
        recorded = (_inputs(Record.from_json(summary)) for _, summary in runs_below(study_folder / name))
        return not any(difference(inputs(), {key: theirs.get(key) for key in inputs()}) for theirs in recorded)

    return dataclasses.replace(variant, folder_name=next(filter(fits, candidates)))


def _inputs(record: Record) -> Values:
    """What a run's identity has besides its settings and kilnlm's own code, and the precision as it was asked for."""
    names = ("train", "valid", "tokenizer", "code", "init", "frozen")
    return {name + CHECKSUM: record.checksums.get(name) for name in names} | {"dtype": record.settings.dtype}


def _inputs_of(cfg: Settings) -> Values:
    """The `_inputs` of a run that would start now."""
    task = TextData(cfg)
    data = task.facts
    record = Record.new(cfg, resolve_model(cfg, data.vocab_size, data.n_rows), data)
    with collecting_frozen_models() as frozen, contextlib.suppress(Exception):  # Its first run will show the error.
        model_for_counting(cfg, data)
    init_digest = (
        weights_checksum(task.starting_point.source.weights()) if task.starting_point and cfg.init_from else None
    )
    inputs = _inputs(record.replace(init_digest=init_digest, frozen={one.name: one.checksum() for one in frozen}))
    return {name: value for name, value in inputs.items() if frozen or name != "frozen" + CHECKSUM}


def _read_variant(name: str, written: Sweep) -> Variant:
    written.refuse_unknown_keys()
    if len(written.written) > 1:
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
    variant = Variant(name, written, cfg.replace(batch_size=batch_size, grad_accumulation_steps=None), {})
    note_unused(cfg, variant.call(unused_settings, cfg))
    return variant


def _read_idea(text: str, baseline: Variant, config: str, overrides: list[str], n_sizes: int) -> Variant:
    try:
        changes = shlex.split(text)
        if not changes:
            raise UserError("an idea is a list of overrides, such as 'optim=muon'")
        idea = _read_variant(text.strip(), read_sweep(config, _not_replaced(overrides, changes) + changes))
        idea.call(_check_can_grow, idea.cfg, n_sizes)
    except (UserError, ValueError) as error:
        raise UserError(f"--idea '{text}': {error}") from None
    if changed := [name for name in SHARED_KEYS if getattr(idea.cfg, name) != getattr(baseline.cfg, name)]:
        raise UserError(f"--idea '{text}' can't change {' or '.join(changed)}: {SHARED_KEYS[changed[0]]}")
    its_loss, our_loss = (variant.call(_loss_of, variant.cfg) for variant in (idea, baseline))
    if its_loss != our_loss:
        raise UserError(f"--idea '{text}' validates on {its_loss}, and the baseline on {our_loss}")
    if dropped := [name for name in listed(baseline.cfg.plugins) if name not in listed(idea.cfg.plugins)]:
        notice(f"note: --idea '{text}' runs without the baseline's {', '.join(dropped)}; list it too to keep it")
    return idea


def _check_can_grow(cfg: Settings, n_sizes: int) -> None:
    if n_sizes > 1 and (cfg.init_from or not (cfg.model == "transformer" or is_whole_model(cfg))):
        raise UserError("compare can't grow a Hugging Face model, or one that init_from fills: pass --sizes 1")


def _loss_of(cfg: Settings) -> str:
    is_causal = find("objective", cfg.objective).causal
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
        having = [variant for variant in variants if name in flat(vars(variant.cfg))]
        if not having:
            raise UserError(f"--tune: there is no setting {name}; {did_you_mean(name, variants[-1].cfg.to_dict())}")
        for variant in having:
            values = variant.call(_grid_of, variant, name)
            if not why_idle(variant.cfg.replace(**{name: max(values)}), name.partition(".")[0]):
                grids[variant.name][name] = values
        if not any(name in tuned for tuned in grids.values()):
            raise UserError(f"--tune: {name} has no effect on the baseline or on any idea")
    return [dataclasses.replace(variant, grids=grids[variant.name]) for variant in variants]


def _grid_of(variant: Variant, name: str) -> list[Any]:
    start, key = flat(vars(variant.cfg))[name], all_keys().get(name)
    if name in SHARED_KEYS or name in SIZE_KEYS or name == "grad_accumulation_steps" or is_execution(name):
        raise UserError(f"--tune can't tune {name}: it is for keys such as lr, weight_decay, beta2 and batch_size")
    if isinstance(start, bool) or not isinstance(start, int | float) or start <= 0:
        raise UserError(f"--tune multiplies and divides {name}, so {variant.name} needs a number above 0 to start from")
    return grid(float(start) if isinstance(start, float) else start, key)


def _free_name(cfg: Settings) -> str:
    """The study takes exp_name, unless the same config has already been trained or swept there."""
    folder, other = run_path(cfg), f"{cfg.exp_name}_compare"
    is_taken = read_summary(folder) or (folder / MANIFEST).exists() or job_folders(folder)
    return other if is_taken or run_path(cfg, other).exists() else cfg.exp_name
