"""The plain values that describe a run, as its folder and its checkpoints store them."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from kilnlm.settings.fields import MODEL
from kilnlm.settings.keys import KEYS, Settings, all_keys
from kilnlm.settings.plugins import LOADED, code_of
from kilnlm.settings.registry import find, known, listed
from kilnlm.settings.resolve import Resolved

# These settings are filled in from others, so two runs may differ in them although the user wrote the same.
OPEN_KEYS = (
    *("vocab_size", "n_kv_heads", "steps_budget", "tokens_budget", "epochs", "warmup_steps", "cooldown_steps"),
    *("cooldown_ratio", "lr_start", "lr_end", "lr_end_pct", "batch_ramp_steps", "tokens_per_param"),
)


@dataclass(frozen=True)
class Progress:
    """With the weights and the optimizer's moments, these integers are a run's whole state."""

    step: int = 0
    rows_seen: int = 0
    tokens_seen: int = 0
    seconds: float = dataclasses.field(default=0.0, compare=False)  # of training so far; it is only reported
    compile_seconds: float = dataclasses.field(default=0.0, compare=False)  # which `seconds` leaves out
    tokens_replayed: int = 0  # by an optimizer's closure, which costs FLOPs too


@dataclass(frozen=True)
class UpdateStats:
    """The same on every rank."""

    loss: float
    tokens: int
    lr: float
    grad_norm: float | None  # before clipping; None where the float16 scaler skipped the update
    stop: bool
    numbers: dict[str, float | None] = dataclasses.field(default_factory=dict)  # the layers' own
    seconds: float = 0.0  # on this rank, without compiling
    compile_seconds: float = 0.0
    save: bool = False  # whether save_every_minutes have passed on any rank
    replays: int = 0  # how often the optimizer called its closure


@dataclass(frozen=True)
class DataFacts:
    """What was found in the data files. A source is known by a checksum of a sample of it."""

    weights: dict[str, float]  # The weight of each training source in the mixture, by that checksum.
    n_rows: int
    vocab_size: int
    tokenizer: dict[str, Any] | None
    hf_config: dict[str, Any] | None = None  # A Hugging Face model's config, or the checksum of a memory's base.
    digests: dict[str, str] = dataclasses.field(default_factory=dict)  # The full checksum of each training source.
    valid_digest: str | None = None
    scored: dict[str, str] = dataclasses.field(default_factory=dict)  # The checksums of task/<name> and valid/<name>.
    objective: str | None = None  # From `validated_objective`. None means that validation measures the cross-entropy.

    @property
    def mixture_checksum(self) -> str:
        """A checksum of the mixture: which sources it has, and in what shares."""
        total = sum(Fraction(str(weight)) for weight in self.weights.values())
        shares = " ".join(f"{source} {Fraction(str(weight)) / total}" for source, weight in self.weights.items())
        return hashlib.sha256(shares.encode()).hexdigest()[:12]

    @property
    def checksum(self) -> str:
        """A checksum of the mixture and of the full contents of its sources."""
        return hashlib.sha256(repr((self.mixture_checksum, list(self.digests.values()))).encode()).hexdigest()[:12]


def score_checksums(data: DataFacts, cfg: Settings) -> dict[str, str]:
    """A checksum of each validation set and task, together with the settings that decide its score."""
    tokenizer = data.tokenizer or {}
    # Validation data is tokenized already, so only the tokenizer's pieces matter, and not its rules for splitting text.
    pieces = tokenizer.get("digest") or tokenizer.get("name")
    separator = tokenizer.get("eot_id") if cfg.separator_id is None else cfg.separator_id
    of_tokens = [cfg.seq_len, cfg.valid_tokens, [separator] if cfg.intra_doc_masking else None, pieces]
    if data.objective:
        of_tokens.append(data.objective)
    of_tasks = [cfg.seq_len, _tokenizer_checksum(tokenizer)]
    contents = {"valid": data.valid_digest} | data.scored
    return {
        name: checksum(content, of_tasks if name.startswith("task/") else of_tokens)
        for name, content in contents.items()
        if content not in (None, "lm-eval")  # An earlier release wrote that for any of lm-eval's tasks.
    }


def validated_objective(cfg: Settings) -> str | None:
    """For an objective that is not causal, a checksum of what its validation loss may depend on.

    That is its name, and the code and the settings of the plugin that defines it.
    """
    if find("objective", cfg.objective, cfg.plugins).causal:
        return None
    homes = [plugin for plugin in code_of(cfg).values() if cfg.objective in plugin.tables["objective"]]
    declared = homes[0].tables["setting"] if homes else known("setting", cfg.plugins)
    values = {name: getattr(cfg, name) for name in sorted(declared)}
    return checksum(cfg.objective, [plugin.checksum for plugin in homes], values)


def checksum(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def _tokenizer_checksum(tokenizer: dict[str, Any]) -> str | None:
    return tokenizer.get("contents") or tokenizer.get("digest") or tokenizer.get("name")


@dataclass(frozen=True)
class Parent:
    exp_name: str
    step: int


@dataclass(frozen=True)
class Job:
    """A run's place in a sweep and in a scheduler."""

    cluster: str | None = None
    swept: dict[str, Any] = dataclasses.field(default_factory=dict)  # This job's values of the swept settings.
    sweep_size: tuple[int, int] = (1, 1)  # The number of jobs, and of those that differ from this only in seeds.


@dataclass(frozen=True)
class Record:
    """Everything that describes a run. Its summary.json and each of its checkpoints store a copy."""

    settings: Resolved
    data: DataFacts
    # grad_accumulation_steps and warmup_steps as the user first wrote them. See `resolve_like`.
    given_accumulation: int | None
    given_warmup: float | None
    given: dict[str, Any] = dataclasses.field(default_factory=dict)  # OPEN_KEYS as the user wrote them.
    auto_micro_batch: bool = False  # Whether micro_batch_size=auto chose the size that `settings` has.
    init_digest: str | None = None  # The checksum of the weights that init_from gave.
    frozen: dict[str, str] = dataclasses.field(default_factory=dict)  # The checksum of each `kilnlm.frozen` model.

    # A branch's origin.
    parent: Parent | None = None
    parent_digest: str | None = None  # The checksum of the checkpoint that it started from.
    inherited: list[int] | None = None  # The parent's step, all rows that it read, and its rows of this run's data.
    # Each ancestor's step, and the settings in which it differed from its child.
    ancestry: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    # Each mixture that ancestors read before a branch named other data, with the number of rows read.
    earlier_data: list[tuple[dict[str, float], int]] = dataclasses.field(default_factory=list)
    plainlm_shuffle: list[Any] | None = None  # A plainLM parent's seed, its number of shuffling ranks, and its source.

    # The user's code.
    plugins: dict[str, str] = dataclasses.field(default_factory=dict)  # Each plugin file's SHA-256, by its name.
    own_kinds: dict[str, str] = dataclasses.field(default_factory=dict)  # The kind of each setting that they declare.
    # The checksum of each plugin or optimizer module with all that it imports, under `key=name`. None before format 3.
    code: dict[str, str] | None = None
    earlier_code: list[str] = dataclasses.field(default_factory=list)  # Each `code_checksum` that it trained under.

    @classmethod
    def new(cls, given: Settings, settings: Resolved, data: DataFacts, parent: Parent | None = None) -> "Record":
        record = cls(settings, data, given.grad_accumulation_steps, given.warmup_steps, parent=parent)
        return record.started_with(given)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Record":
        """From a summary or a checkpoint.json that has been through `upgrade`. Raises ValueError if it is malformed."""
        values = {field.name: content[field.name] for field in dataclasses.fields(cls) if field.name in content}
        if not all(weight > 0 for weight in content["data"]["weights"].values()):
            raise ValueError("a source of its data has no weight")
        try:
            values["settings"] = Resolved.from_dict(content["settings"], content["began_in_format"])
            values["data"] = DataFacts(**content["data"])
            values["parent"] = content["parent"] and Parent(**content["parent"])
            values["earlier_data"] = [(weights, rows) for weights, rows in content["earlier_data"]]
            return cls(**values)
        except TypeError as error:
            raise ValueError(str(error)) from None

    def to_json(self) -> dict[str, Any]:
        settings = {"settings": self.settings.to_dict(), "began_in_format": self.settings.began_in_format}
        return dataclasses.asdict(self) | settings | {"identity": self.identity}

    @property
    def code_checksum(self) -> str:
        return checksum(*sorted((self.plugins if self.code is None else self.code).values()))

    @property
    def identity(self) -> dict[str, str]:
        """Checksums of everything except the settings that decides the run's numbers.

        Whatever the run doesn't use, or didn't record, is left out.
        """
        parts = {
            "code": checksum(*self.earlier_code, self.code_checksum) if self.code or self.earlier_code else None,
            "tokenizer": _tokenizer_checksum(self.data.tokenizer or {}),
            "train": self.data.checksum if self.data.digests else None,
            "init": self.init_digest or (self.data.hf_config or {}).get("base"),
            "frozen": checksum(*sorted(self.frozen.values())) if self.frozen else None,
            "parent": self.parent_digest and checksum(self.parent_digest),
        }
        return {name: value for name, value in parts.items() if value} | score_checksums(self.data, self.settings)

    def started_with(self, given: Settings) -> "Record":
        """Record the plugins that are loaded now, and the settings as they were written for this start."""
        cfg, keys = self.settings, all_keys(self.settings.plugins)
        plugins = {name: LOADED[name].file.sha256 for name in listed(cfg.plugins) if name in LOADED}
        kinds = {name: keys[name].kind for name in cfg.own if name in keys}
        code = {name: plugin.checksum for name, plugin in code_of(cfg).items()}
        written = {key: getattr(given, key) for key in OPEN_KEYS}
        auto = given.micro_batch_size == "auto"
        return dataclasses.replace(
            self, plugins=plugins, code=code, own_kinds=kinds, given=written, auto_micro_batch=auto
        )

    def after_code_of(self, old: "Record") -> "Record":
        """For a run that goes on with changed code. Its weights then belong to neither version alone."""
        return dataclasses.replace(self, earlier_code=[*old.earlier_code, old.code_checksum])

    @property
    def plugins_hint(self) -> str:
        keys = {"plugins": self.settings.plugins, "import_packages": self.settings.import_packages}
        named = " ".join(f"{key}={value}" for key, value in keys.items() if value)
        return f"if you trust it, set {named}" if named else "set plugins to the file that does"

    def kind_of(self, name: str) -> str:
        """MODEL, TRAINING or EXECUTION. An unknown name counts as MODEL, which may never change."""
        key = KEYS.get(name.partition(".")[0])
        return key.kind if key else self.own_kinds.get(name, MODEL)
