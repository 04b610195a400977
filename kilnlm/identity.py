"""A run's identity, and the one function that compares two.

The identity is a flat mapping of all that decides a run's numbers: its settings, except those that only say how it is
executed, and checksums of its data, tokenizer, plugins, frozen models and parent, and of kilnlm's own training code.
They are checksums of contents, so moving a file changes none. Resuming, branching, sweeps, `compare`, `eval`, wandb and
the report all ask `difference`. They differ only in which of its entries they accept.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import pydantic

from kilnlm import source_code
from kilnlm.files import check_schema, checksum
from kilnlm.messages import UserError
from kilnlm.plugins import LOADED, Plugin, code_labels, find, known, load_plugins
from kilnlm.resolve import Resolved
from kilnlm.settings import EXECUTION, KEYS, LAYER_KEYS, MODEL, Settings, Values, default_of, flat, spell
from kilnlm.vocabulary import Vocabulary

Changes = dict[str, list[Any]]  # From a name to its old and its new value.
Weights = dict[str, pydantic.PositiveFloat]  # The weight of each source in a mixture.

# In the identity each checksum's name ends in this, so that no plugin's setting can have the same.
CHECKSUM = " checksum"
CODE, KILNLM, TRAIN, TOKENIZER = (name + CHECKSUM for name in ("code", "kilnlm", "train", "tokenizer"))
CONFIG = "the model's "  # It is followed by a key of a Hugging Face config.
# A checksum that starts with this stands in for one that was never recorded, so it can't be compared with a real one.
UNRECORDED = "?"
SPOKEN = {CODE: "the plugins' code", KILNLM: "kilnlm's code", TRAIN: "the checksum of trainset_path"}


def difference(old: Values, new: Values) -> Changes:
    """The entries in which two identities differ. A setting that one of them lacks has its default there."""
    pairs = {name: [one.get(name, default_of(name)) for one in (old, new)] for name in old | new}
    return {
        name: [was, now]
        for name, (was, now) in pairs.items()
        if was != now and (not name.endswith(CHECKSUM) or _is_unrecorded(was) == _is_unrecorded(now))
    }


def fingerprint(identity: Values) -> str:
    """A key under which to look an identity up. It is the same if defaults are written out, or settings are added."""
    return checksum(sorted(difference({}, identity).items()))


def deciding_settings(values: Values, also: Container[str] = ()) -> Values:
    """The part of the identity that the settings give. A sweep adds the EXECUTION settings that it varies."""
    return {name: value for name, value in flat(values).items() if name in also or not is_execution(name)}


def is_execution(name: str) -> bool:
    return name in KEYS and KEYS[name].title == EXECUTION


def is_score(name: str) -> bool:
    """Whether an entry stands for a validation set or a task, which decides scores but not the training."""
    return name.startswith(("valid" + CHECKSUM, "valid/", "task/"))


def source_of(score: str) -> str:
    """The validation set or the task that a score such as valid/code/loss is measured on."""
    return score.rpartition("/")[0]


def averaged(score: str) -> str:
    """The name of the same score for the moving average of the weights."""
    source, _, name = score.rpartition("/")
    return f"{source}/ema_{name.removeprefix('ema_')}"


def other_layers(given: Settings, changed: Collection[str]) -> list[str]:
    """Of the settings in which a run differs from the one whose weights it takes, those that only swap its layers.

    The user must have written them, or a forgotten `block=` would swap the block in silence. A swapped layer's plugin
    brings or takes its own settings.
    """
    written = [name for name in changed if name in given.model_fields_set]
    layers = [name for name in written if name in LAYER_KEYS]
    return layers + [name for name in changed if name not in KEYS and name.isidentifier()] if layers else []


def describe_changes(changes: Changes, names: Iterable[str]) -> str:
    return ", ".join(
        f"{SPOKEN.get(name, name)} (was {spell(changes[name][0])}, now {spell(changes[name][1])})" for name in names
    )


def _is_unrecorded(value: Any) -> bool:
    return str(value).startswith(UNRECORDED)


def _checksum_of_all(*values: Any) -> str:
    """It counts as unrecorded if one of the values does."""
    return UNRECORDED * any(map(_is_unrecorded, values)) + checksum(*values)


def mixture_checksum(weights: Weights) -> str:
    """A checksum of which sources a mixture has, and in what shares."""
    total = sum(Fraction(str(weight)) for weight in weights.values())
    shares = " ".join(f"{source} {Fraction(str(weight)) / total}" for source, weight in weights.items())
    return hashlib.sha256(shares.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class DataFacts:
    """What was found in the data files. A training source is known by its `TokenStream.key`."""

    weights: Weights  # Those of the top-level trainset_path.
    n_rows: int
    vocab_size: int
    tokenizer: Vocabulary | None
    hf_config: dict[str, Any] | None = None  # A Hugging Face model's config, or the checksum of a memory's base.
    digests: dict[str, str] = field(default_factory=dict)  # The full checksum of each source.
    valid_digest: str | None = None
    scored: dict[str, str] = field(default_factory=dict)  # The checksums of task/<name> and valid/<name>.
    objective: str | None = None  # From `validated_objective`. None means that validation measures the cross-entropy.
    stage_weights: dict[str, Weights] = field(default_factory=dict)  # By the checksum of a stage's trainset_path.
    source_rows: dict[str, int] = field(default_factory=dict)

    @property
    def keys(self) -> list[str]:
        """Those of all sources, with the top-level ones first."""
        return list(dict.fromkeys(itertools.chain(self.weights, *self.stage_weights.values())))

    def weights_of(self, trainset_path: Any) -> Weights:
        return self.stage_weights.get(checksum(trainset_path), self.weights)

    def score_checksums(self, cfg: Settings) -> dict[str, str]:
        """A checksum of each validation set and task, together with the settings that decide its score."""
        tokenizer = self.tokenizer
        # Validation data is tokenized already, so only the tokenizer's pieces matter, and not its rules for text.
        pieces = tokenizer and (tokenizer.digest or tokenizer.name)
        separator = tokenizer.eot_id if tokenizer and cfg.separator_id is None else cfg.separator_id
        of_tokens = [cfg.seq_len, cfg.valid_tokens, [separator] if cfg.intra_doc_masking else None, pieces]
        of_tokens += [self.objective] if self.objective else []
        of_tasks = [cfg.seq_len, tokenizer and tokenizer.checksum]
        return {
            name: _checksum_of_all(content, of_tasks if name.startswith("task/") else of_tokens)
            for name, content in ({"valid": self.valid_digest} | self.scored).items()
            if content
        }


def validated_objective(cfg: Settings) -> str | None:
    """For an objective that is not causal, a checksum of its name, and of the code and the settings of its plugin."""
    if find("objective", cfg.objective).causal:
        return None
    homes = [plugin for plugin in code_of(cfg).values() if ("objective", cfg.objective) in plugin.registered]
    declared = [name for name in sorted(known("setting")) if not homes or ("setting", name) in homes[0].registered]
    return checksum(cfg.objective, [plugin.checksum for plugin in homes], {key: getattr(cfg, key) for key in declared})


def code_of(cfg: Settings) -> dict[str, Plugin]:
    """The user's code that these settings name, as this process has imported it."""
    labels = code_labels(vars(cfg))
    load_plugins([label for label in labels if label not in LOADED])
    return {label: LOADED[label] for label in labels}


def _stored_settings(values: Any) -> Resolved:
    """Those of plugins are taken as they are, since reading a run imports no plugin."""
    ours = {name: value for name, value in dict(values).items() if name in KEYS}
    cfg = Resolved.from_dict(values | Settings(**ours).to_dict())
    if not cfg.steps_budget or not cfg.batch_size:
        raise ValueError("they are not resolved")
    return cfg


@dataclass(frozen=True)
class Parent:
    exp_name: str
    step: int


@dataclass(frozen=True)
class Record:
    """Everything that describes a run. Its summary.json and each of its checkpoints store a copy."""

    settings: Annotated[Resolved, pydantic.BeforeValidator(lambda values: _stored_settings(values or {}))]
    data: DataFacts
    given: Values  # The settings that the user wrote for the latest start.
    dtype: str  # The precision that trained it, such as "float32" or "float32 until step 5, then bfloat16".
    kilnlm: str  # The checksum of kilnlm's training code.
    code: dict[str, str]  # The checksum of each plugin or optimizer's module, with all that it imports, by its label.
    own_kinds: dict[str, str]  # The kind of each setting that the plugins declare.
    # If the weights were partly trained by other code: each earlier `version`, and where a resume changed it.
    earlier_code: list[str] = field(default_factory=list)
    init_digest: str | None = None  # The checksum of the weights that init_from gave.
    frozen: dict[str, str] = field(default_factory=dict)  # The checksum of each `kilnlm.frozen` model.

    # A branch's origin.
    parent: Parent | None = None
    parent_digest: str | None = None  # The checksum of the checkpoint that it started from.
    inherited: list[int] | None = None  # The parent's step, all its rows, its rows of this run's data, and its tokens.
    ancestry: list[Values] = field(default_factory=list)  # Each ancestor's step, and how it differed from its child.
    # Each mixture that ancestors read before a branch named other data, with the number of rows read.
    earlier_data: list[tuple[dict[str, float], int]] = field(default_factory=list)
    plainlm_shuffle: list[Any] | None = None  # A plainLM parent's seed, its number of shuffling ranks, and its source.

    @classmethod
    def new(cls, given: Settings, settings: Resolved, data: DataFacts, dtype: str = UNRECORDED) -> "Record":
        """The record of a run that this process would start."""
        written = {name: value for name, value in vars(given).items() if name in given.model_fields_set}
        code = {label: plugin.checksum for label, plugin in code_of(given).items()}
        kinds = {name: key.title for name, key in known("setting").items()}
        return cls(settings, data, written, dtype, source_code.kilnlm_checksum(), code, kinds)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Record":
        """From a summary.json or a checkpoint.json. Raises ValueError if it is malformed."""
        return check_schema(content, cls, "its record", strict=False)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"settings": self.settings.to_dict(), "identity": self.checksums}

    def replace(self, **changes: Any) -> "Record":
        return dataclasses.replace(self, **changes)

    @property
    def auto_micro_batch(self) -> bool:
        """Whether micro_batch_size=auto chose the size that `settings` has."""
        return self.given.get("micro_batch_size") == "auto"

    @property
    def last_dtype(self) -> str:
        return self.dtype.split()[-1]

    @property
    def version(self) -> str:
        """Stands for all of the code that trains the run."""
        return f"{self.kilnlm} {checksum(*self.code.values())}"

    @property
    def checksums(self) -> dict[str, str]:
        """What the run doesn't use is left out."""
        data = self.data
        checksums = {
            "kilnlm": self.kilnlm,
            "code": self.code and _checksum_of_all(*self.code.values()),
            "earlier code": self.earlier_code and checksum(*self.earlier_code),
            "tokenizer": data.tokenizer and data.tokenizer.checksum,
            "train": _checksum_of_all(mixture_checksum(data.weights), *data.digests.values()),
            "init": self.init_digest or (data.hf_config or {}).get("base"),
            "frozen": self.frozen and checksum(*sorted(self.frozen.values())),
            "parent": self.parent_digest and _checksum_of_all(self.parent_digest),
        }
        return {name: value for name, value in checksums.items() if value} | data.score_checksums(self.settings)

    @property
    def identity(self) -> Values:
        config = {CONFIG + key: value for key, value in (self.data.hf_config or {}).items() if not key.startswith("_")}
        checksums = {name + CHECKSUM: value for name, value in self.checksums.items()}
        stages = {start: dict(overrides) for start, overrides in (self.settings.stages or {}).items()}
        for overrides in (one for one in stages.values() if "trainset_path" in one):
            overrides["trainset_path"] = mixture_checksum(self.data.weights_of(overrides["trainset_path"]))
        by_contents = {"dtype": self.dtype, "stages": stages or None}
        return deciding_settings(self.settings.to_dict()) | by_contents | config | checksums

    def changes_since(self, old: "Record") -> Changes:
        """The `difference` of the two identities, and of the settings that only say how a run is executed.

        What only one of them knows is not compared, such as the keys that another version of transformers adds to a
        config, or the tokenizer of files that don't name theirs.
        """
        theirs, ours = old.data, self.data
        same_tokenizer = not (theirs.tokenizer and ours.tokenizer) or theirs.tokenizer.matches(ours.tokenizer)
        config = {key: (ours.hf_config or {}).get(key, value) for key, value in (theirs.hf_config or {}).items()}
        comparable = dataclasses.replace(
            ours,
            tokenizer=theirs.tokenizer if same_tokenizer else ours.tokenizer,
            digests=ours.digests if theirs.digests else {},
            hf_config=config,
            objective=theirs.objective,  # It follows from the code and the settings.
        )
        same_dtype = UNRECORDED in (old.dtype, self.dtype) or self.dtype == old.last_dtype
        new = self.replace(data=comparable, dtype=old.dtype if same_dtype else self.dtype)
        return difference(*(flat(one.settings.to_dict()) | one.identity for one in (old, new)))

    def shapes_the_model(self, name: str) -> bool:
        """Whether an entry of the identity must be the same for any run that takes over the weights."""
        kind = KEYS[name].title if name in KEYS else self.own_kinds.get(name, MODEL if name.isidentifier() else None)
        return kind == MODEL or name == TOKENIZER or name.startswith(CONFIG)

    @property
    def plugins_hint(self) -> str:
        named = [
            f"{key}={getattr(self.settings, key)}"
            for key in ("plugins", "import_packages")
            if getattr(self.settings, key)
        ]
        return f"if you trust it, set {' '.join(named)}" if named else "set plugins to the file that does"

    def own_code(self, cfg: Settings) -> dict[str, str]:
        """Of the code that `cfg` names, the labels of what this run was trained with, by the recorded checksums."""
        found: dict[str, str] = {}
        for label, plugin in code_of(cfg).items():
            alone = source_code.checksum_of(list(plugin.files.values())[:1])
            found |= {one: label for one in (plugin.checksum, UNRECORDED + alone) if one in self.code.values()}
        return found

    def check_code(
        self, cfg: Settings, run: Path, trains: bool = True, may_add: bool = True, may_drop: bool = False
    ) -> bool:
        """Whether `cfg` has other code than this run had. That is refused, unless allow_changed_plugins is set.

        Without `trains` the model is only being loaded, so the optimizer's code doesn't matter. With `may_drop`,
        a plugin may be left out, though not edited.
        """
        needed = [label for label in self.code if trains or not label.startswith("optim=")]
        was = [self.code[label] for label in needed if not may_drop or label in code_of(cfg)]
        now = [one for one in self.own_code(cfg) if one in was]
        added = [] if may_add else [label for label in code_of(cfg) if label not in self.own_code(cfg).values()]
        if not difference({CODE: was}, {CODE: now + added}):
            return False
        if cfg.allow_changed_plugins:
            return True
        recorded = ", ".join(label.partition("=")[2] for label in self.code) or "no plugins"
        if was and not code_of(cfg):
            raise UserError(f"{run} was trained with {recorded}: {self.plugins_hint}")
        raise UserError(
            f"{run} was trained with {recorded}, and that code has changed, or is not what this command names in that "
            "order. Put back what the run had (its plugins/ has a copy), or set allow_changed_plugins=true to use the "
            "code as it is now."
        )
