"""What a study compares: the baseline and the ideas, the keys to tune, the sizes and the seeds."""

import contextlib
import dataclasses
import functools
import itertools
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kilnlm.config import Sweep, read_sweep
from kilnlm.corpus.datasets import Datasets
from kilnlm.files import checksum
from kilnlm.frozen_models import collecting_frozen_models
from kilnlm.identity import (
    CHECKSUM,
    DataFacts,
    Record,
    deciding_settings,
    difference,
    fingerprint,
    is_execution,
    is_score,
    source_of,
)
from kilnlm.isolation import with_plugins
from kilnlm.jobs.states import why_idle
from kilnlm.messages import UserError, collect_notices, did_you_mean, notice
from kilnlm.plugins import code_labels, find, listed
from kilnlm.pretraining import TextData, model_for_counting
from kilnlm.report.listing import BASELINE, Listing, read_listing
from kilnlm.resolve import global_batch, resolve_model
from kilnlm.run_folder import MANIFEST, job_folders, read_summary, run_path
from kilnlm.settings import ALTERNATIVES, BUDGETS, SEEDS, Settings, Values, all_keys, flat, is_whole_model
from kilnlm.settings_checks import check, note_unselected, note_unused, unused_settings
from kilnlm.study.ladder import Size, at_exactly, build_ladder, epochs_of, scaled_model, scaled_schedule
from kilnlm.study.tuner import TUNING_SEEDS, Point, grid
from torch_utils import weights_checksum

T = TypeVar("T")
FURTHER_TUNING_SEEDS = 1000  # They start this far above the first, out of the way of the confirmation seeds.
LONGER, SHORTER = 2, 0.5  # The choices for the baseline's second budget.
# Every variant has the baseline's values of these keys, with the reason.
SHARED_KEYS = {
    **dict.fromkeys(sorted(BUDGETS), "every variant trains on the same number of tokens"),
    **dict.fromkeys(
        ("validset_path", "valid_tokens", "tokenizer"), "losses can be compared only on the same validation tokens"
    ),
    **dict.fromkeys(SEEDS, "every variant runs with the same seeds"),
    **dict.fromkeys(("out_dir", "exp_name"), "the study has one folder"),
}
SIZE_KEYS = ("d_model", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "seq_len")


class Inputs(NamedTuple):
    """What a variant's runs read, as it is now."""

    checksums: Values  # See `_checksums`.
    data: DataFacts
    score_names: list[str]  # Those that its runs will log.


@dataclass(frozen=True)
class Variant:
    name: str  # BASELINE, the idea's name, or else its overrides as they were typed.
    overrides: list[str]
    written: Sweep  # Its one job, at the smallest size and before tuning.
    cfg: Settings
    inputs: Inputs
    grids: dict[str, list[Any]] = field(default_factory=dict)  # The values that tuning may try, by key.
    folder_name: str = ""  # Below the study's folder.

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function in a process that has this variant's plugins."""
        return with_plugins(code_labels(vars(self.cfg)), function, *arguments)

    def fits(self, record: Record) -> bool:
        """Whether a run had the same plugins, data, teacher and precision. It may have been scored on fewer sets."""
        theirs = _checksums(record)
        ours = {name: value for name, value in self.inputs.checksums.items() if name in theirs}
        return not difference(ours, {name: theirs[name] for name in ours})

    def scores_more_than(self, record: Record) -> bool:
        return not self.inputs.checksums.keys() <= _checksums(record).keys()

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
    budget: float = 1  # A multiple of the size's tokens.


@dataclass(frozen=True)
class Study:
    exp_name: str
    variants: dict[str, Variant]  # The baseline comes first.
    unchanged: list[str]  # Ideas that have the baseline's own settings and code. They need no runs.
    sizes: list[Size]
    n_seeds: int
    max_seeds: int
    metric: str
    flags: list[str]  # Those of the command, except --config.
    _overrides: dict[Run, Values | UserError] = field(default_factory=dict, compare=False)

    @property
    def data(self) -> DataFacts:
        return self.baseline.inputs.data

    @property
    def baseline(self) -> Variant:
        return self.variants[BASELINE]

    @property
    def folder(self) -> Path:
        return run_path(self.baseline.cfg, self.exp_name)

    @property
    def tuning_seeds(self) -> list[int]:
        first = self.baseline.cfg.seed
        return [first, *range(first + FURTHER_TUNING_SEEDS, first + FURTHER_TUNING_SEEDS + TUNING_SEEDS - 1)]

    @property
    def confirmation_seeds(self) -> range:
        return range(self.baseline.cfg.seed + 1, self.baseline.cfg.seed + 1 + self.max_seeds)

    @functools.cached_property
    def first_looks(self) -> dict[tuple[str, int], list[int]]:
        """For each idea and size that an earlier command has judged, the numbers of seeds of its looks."""
        known = (read_listing(self.folder) or Listing()).first_looks
        places = itertools.product(self.variants, range(len(self.sizes)))
        return {at: known[self.key_of_looks(*at)] for at in places if self.key_of_looks(*at) in known}

    def key_of_looks(self, idea: str, size: int) -> str:
        """It changes with whatever gives that comparison other runs or another metric."""
        sides = (self.baseline, self.variants[idea])
        settings = [fingerprint(deciding_settings(vars(side.cfg))) for side in sides]
        return checksum([side.folder_name for side in sides], settings, size, self.metric)

    def second_budget(self, size: int) -> float | None:
        """It is shorter than the first if a longer one would repeat data, and there is none if even the first does."""
        return next((budget for budget in (LONGER, SHORTER) if self.sizes[size].epochs * max(budget, 1) <= 1), None)

    def overrides(self, run: Run) -> Values:
        """Return what a run changes in its variant's settings. Settings that contradict each other are a UserError."""
        variant, size = self.variants[run.variant], self.sizes[run.size]
        key = dataclasses.replace(run, seed=0)
        if key not in self._overrides:
            tuned, tokens = {"batch_size": variant.cfg.batch_size} | variant.values(run.point), size.tokens * run.budget
            values = tuned | scaled_model(variant.cfg.replace(**tuned), size.width_factor, size.depth_factor)
            values |= scaled_schedule(variant.cfg.replace(**tuned), tokens / self.sizes[0].tokens)
            cfg = variant.cfg.replace(**dict.fromkeys(BUDGETS) | values | {"tokens_budget": int(tokens)})
            try:
                self._overrides[key] = values | variant.call(_checked_budget, cfg, variant.inputs.data)
            except UserError as error:
                self._overrides[key] = error
        if isinstance(found := self._overrides[key], UserError):
            raise found
        return found | {"seed": run.seed}

    def is_possible(self, run: Run) -> bool:
        """A run isn't if its lr is below lr_end, for example."""
        with contextlib.suppress(UserError):
            return bool(self.overrides(run))
        return False

    def settings(self, run: Run) -> Settings:
        return self.variants[run.variant].cfg.replace(**dict.fromkeys(BUDGETS) | self.overrides(run))

    def sweep(self, runs: list[Run]) -> Sweep:
        """Return runs of one variant as a sweep in that variant's folder."""
        variant = self.variants[runs[0].variant]
        values = {"exp_name": f"{self.exp_name}/{variant.folder_name}", "variants": list(map(self.overrides, runs))}
        return Sweep(variant.name, variant.written.written[0] | _kept_weights(variant.cfg) | values)


def _kept_weights(cfg: Settings) -> Values:
    """A run keeps its last weights, so that it can get more scores later. Its optimizer's state is of no more use."""
    return {"save_last_checkpoint": True, "save_optim": cfg.save_optim and "save_optim" in cfg.model_fields_set}


def _checked_budget(cfg: Settings, data: DataFacts) -> Values:
    check(cfg)
    return at_exactly(cfg, data)


def read_study(
    config: str,
    overrides: list[str],
    ideas: Sequence[str],
    tune: Sequence[str],
    n_sizes: int,
    n_seeds: int,
    max_seeds: int | None = None,
    metric: str = "valid/loss",
) -> Study:
    """Read and check everything that the command line names. This writes no run."""
    with collect_notices() as notes:
        baseline = _read_variant(BASELINE, [BASELINE], read_sweep(config, overrides), n_sizes, metric)
        sizes = baseline.call(build_ladder, baseline.cfg, baseline.inputs.data, n_sizes)
        variants = [baseline, *(_read_idea(idea, baseline, config, overrides, n_sizes, metric) for idea in ideas)]
    for note in dict.fromkeys(notes):
        notice(note)
    note_unselected(variant.cfg for variant in variants)

    for earlier, variant in itertools.combinations(variants, 2):
        if earlier.name == variant.name:
            raise UserError(f"two variants are named '{variant.name}': keep one, or give it another name")
        if earlier is not baseline and not difference(vars(earlier.cfg), vars(variant.cfg)):
            raise UserError(f"the ideas '{earlier.name}' and '{variant.name}' are the same: keep one")
    unchanged = [variant.name for variant in variants[1:] if not difference(vars(baseline.cfg), vars(variant.cfg))]
    exp_name, max_seeds = _free_name(baseline.cfg), max_seeds or 2 * n_seeds
    tuned = {
        variant.name: _with_folder(variant, run_path(baseline.cfg, exp_name))
        for variant in _with_grids(variants, tune)
        if variant.name not in unchanged
    }
    flags = [*(f"--idea={idea}" for idea in ideas), f"--tune={','.join(tune)}", f"--sizes={n_sizes}"]
    flags += [f"--seeds={n_seeds}", f"--max_seeds={max_seeds}", f"--metric={metric}"]
    study = Study(exp_name, tuned, unchanged, sizes, n_seeds, max_seeds, metric, flags)
    for variant in tuned.values():
        _check_sizes(study, variant)
    return study


def _check_sizes(study: Study, variant: Variant) -> None:
    repeating = []
    for size in range(len(study.sizes)):
        try:
            cfg = study.settings(Run(variant.name, size, variant.start, 0))
        except UserError as error:
            raise UserError(f"{variant.name} at size {size + 1}: {error}") from None
        if variant.call(epochs_of, cfg, variant.inputs.data) > 1:
            repeating.append(str(size + 1))
    if repeating:
        notice(
            f"note: {variant.name} repeats training data at size {', '.join(repeating)}, so it gives no saving there"
        )


def _with_folder(variant: Variant, study_folder: Path) -> Variant:
    """Choose the first of the variant's folders in which most runs had its present plugins, data and teacher.

    So whatever such a change affects runs again, while the other variants keep their runs.
    """
    words = sorted(variant.overrides)
    stem = re.sub("[^A-Za-z0-9=.]+", "_", " ".join(words))[:48]
    names = (BASELINE if stem == BASELINE and not n else f"{stem}-{checksum(words, n)[:6]}" for n in itertools.count())
    listed_runs = (read_listing(study_folder) or Listing()).folders.items()
    in_use = [Path(run).parent.name for run, place in listed_runs if place["variant"] == " ".join(variant.overrides)]

    def fits(name: str) -> bool:
        summaries = filter(None, map(read_summary, job_folders(study_folder / name).values()))
        return sum(1 if variant.fits(Record.from_json(summary)) else -1 for summary in summaries) >= 0

    return dataclasses.replace(variant, folder_name=next(filter(fits, itertools.chain(in_use[:1], names))))


def _checksums(record: Record) -> Values:
    """What a run's identity has besides its settings and kilnlm's own code, and the precision as it was asked for."""
    names = ("train", "valid", "tokenizer", "code", "init", "frozen", *filter(is_score, record.checksums))
    return {name + CHECKSUM: record.checksums.get(name) for name in names} | {"dtype": record.settings.dtype}


def _inputs_of(cfg: Settings) -> Inputs:
    text = TextData(cfg)
    data, datasets = text.facts, text.datasets
    record = Record.new(cfg, resolve_model(cfg, data.vocab_size, data.n_rows), data)
    with collecting_frozen_models() as frozen, contextlib.suppress(Exception):  # Its first run will show the error.
        model_for_counting(cfg, data)
    if text.starting_point and cfg.init_from:
        record = record.replace(init_digest=weights_checksum(text.starting_point.source.weights()))
    checksums = _checksums(record.replace(frozen={one.name: one.checksum() for one in frozen}))
    if not frozen:  # A plugin may load its teacher only when it trains.
        del checksums["frozen" + CHECKSUM]

    def made_up_scores(one: Datasets) -> dict[str, float]:
        scores = one.valid_metrics(0.0, cfg) if data.objective is None else {"valid/loss": 0.0}
        return scores | ({"valid/accuracy": 0.0} if one.valid and one.valid.is_labelled else {})

    names = [*datasets.on_each_set(made_up_scores), *(name for task in text.tasks for name in task.score_names)]
    return Inputs(checksums, data, names)


def _read_variant(name: str, overrides: list[str], written: Sweep, n_sizes: int, metric: str) -> Variant:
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
    cfg = cfg.replace(batch_size=global_batch(cfg, world_size=1), grad_accumulation_steps=None, **_kept_weights(cfg))
    call = functools.partial(with_plugins, code_labels(vars(cfg)))
    note_unused(cfg, call(unused_settings, cfg))
    call(_check_can_grow, cfg, n_sizes)
    inputs = call(_inputs_of, cfg)
    if metric not in inputs.score_names:
        raise UserError(
            f"--metric {metric} is not among the scores that these runs log: {', '.join(inputs.score_names)}"
        )
    return Variant(name, overrides, written, cfg, inputs)


def _read_idea(text: str, baseline: Variant, config: str, overrides: list[str], n_sizes: int, metric: str) -> Variant:
    try:
        named = re.fullmatch(r"([^=:]+):(.*)", text.strip(), re.DOTALL)
        name, changes = (
            (named[1].strip(), split_overrides(named[2])) if named else (text.strip(), split_overrides(text))
        )
        if not changes:
            raise UserError("an idea is a list of overrides, such as 'optim=muon' or 'Muon: optim=muon'")
        written = read_sweep(config, _not_replaced(overrides, changes) + changes)
        written.refuse_unknown_keys()
        cfg = written.job() if len(written.written) == 1 else baseline.cfg  # A list is refused below.
        if changed := [key for key in SHARED_KEYS if getattr(cfg, key) != getattr(baseline.cfg, key)]:
            raise UserError(f"it can't change {' or '.join(changed)}: {SHARED_KEYS[changed[0]]}")
        idea = _read_variant(name, changes, written, n_sizes, metric)
        its_loss, our_loss = (variant.call(_loss_of, variant.cfg) for variant in (idea, baseline))
        if its_loss != our_loss:
            raise UserError(f"it validates on {its_loss}, and the baseline on {our_loss}")
        if _scored_on(idea, metric) != _scored_on(baseline, metric):
            raise UserError(f"its {metric} is measured on other tokens or another loss than the baseline's")
        if idea.cfg.model != "transformer" and n_sizes > 1:
            idea.call(build_ladder, idea.cfg, idea.inputs.data, 2)  # It refuses a model that doesn't grow.
    except (UserError, ValueError) as error:
        raise UserError(f"--idea '{text}': {error}") from None
    if dropped := [name for name in listed(baseline.cfg.plugins) if name not in listed(idea.cfg.plugins)]:
        notice(f"note: --idea '{text}' runs without the baseline's {', '.join(dropped)}; list it too to keep it")
    return idea


def split_overrides(text: str) -> list[str]:
    """Split as a shell does, except that a mapping or a list may have spaces, and keeps its quotes."""
    words, is_open = list[str](), False
    for word in re.findall(r"""(?:'[^']*'|"[^"]*"|\\.|\S)+""", text):
        if is_open or re.match(r"[\w.]+=[\[{]", word):
            words.append(f"{words.pop()} {word}" if is_open else word)
            is_open = sum(map(words[-1].count, "[{")) > sum(map(words[-1].count, "]}"))
        else:
            words += shlex.split(word)
    return words


def _scored_on(variant: Variant, metric: str) -> str:
    """Each side may have its own length of rows and its own masking."""
    cfg = variant.cfg.replace(seq_len=None, intra_doc_masking=False)
    return variant.inputs.data.score_checksums(cfg)[source_of(metric)]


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


def _with_grids(variants: list[Variant], tune: Sequence[str]) -> list[Variant]:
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
