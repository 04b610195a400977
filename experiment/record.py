"""The plain values that describe a run, as its folder and its checkpoints store them."""

import dataclasses
import hashlib
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from settings.keys import KEYS, MODEL, Settings, all_keys
from settings.plugins import LOADED
from settings.registry import listed
from settings.resolve import Resolved


@dataclass(frozen=True)
class Progress:
    """With the weights and the optimizer's moments, these integers are a run's whole state."""

    step: int = 0
    rows_seen: int = 0
    tokens_seen: int = 0

    def advance(self, rows: int, tokens: int) -> "Progress":
        return Progress(self.step + 1, self.rows_seen + rows, self.tokens_seen + tokens)


@dataclass(frozen=True)
class UpdateStats:
    """The same on every rank."""

    loss: float
    tokens: int
    lr: float
    grad_norm: float | None  # before clipping; None where the float16 scaler skipped the update
    stop: bool
    numbers: dict[str, float] = dataclasses.field(default_factory=dict)  # the layers' own


@dataclass(frozen=True)
class DataFacts:
    """What was found in the files that the settings name."""

    weights: dict[str, float]  # of the training sources, by fingerprint
    n_rows: int
    vocab_size: int
    tokenizer: dict[str, Any] | None
    hf_config: dict[str, Any] | None = None  # None for kilnlm's own transformer; a memory has its base's digest here

    @property
    def fingerprint(self) -> str:
        """Equal where the stream of rows is."""
        total = sum(Fraction(str(weight)) for weight in self.weights.values())
        shares = " ".join(f"{source} {Fraction(str(weight)) / total}" for source, weight in self.weights.items())
        return hashlib.sha256(shares.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Parent:
    exp_name: str
    step: int


@dataclass(frozen=True)
class Job:
    """A run's place in a sweep and in a scheduler."""

    cluster: str | None = None
    swept: dict[str, Any] = dataclasses.field(default_factory=dict)  # this job's values of the keys that vary


@dataclass(frozen=True)
class Record:
    settings: Resolved
    data: DataFacts
    # As first written. Given again unchanged, these keep their first meaning under another
    # process count, micro-batch or budget.
    given_accumulation: int | None
    given_warmup: float | None
    parent: Parent | None = None
    # The weights and row counts of data that ancestors read before a branch named other data.
    earlier_data: list[tuple[dict[str, float], int]] = dataclasses.field(default_factory=list)
    plugins: dict[str, str] = dataclasses.field(default_factory=dict)  # each one's SHA-256, by its name in `plugins`
    own_kinds: dict[str, str] = dataclasses.field(default_factory=dict)  # MODEL or TRAINING, of the plugins' keys

    @classmethod
    def new(cls, given: Settings, settings: Resolved, data: DataFacts, parent: Parent | None = None) -> "Record":
        return cls(settings, data, given.grad_accumulation_steps, given.warmup_steps, parent).with_plugins()

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Record":
        """Keys that were added since it was written take their defaults."""
        return cls(
            Resolved.from_dict(content["settings"]),
            DataFacts(**content["data"]),
            content["given_accumulation"],
            content["given_warmup"],
            Parent(**content["parent"]) if content["parent"] else None,
            [(weights, rows) for weights, rows in content["earlier_data"]],
            dict(content.get("plugins", {})),
            dict(content.get("own_kinds", {})),
        )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"settings": self.settings.to_dict()}

    def with_plugins(self) -> "Record":
        """As they were loaded for this start."""
        cfg, keys = self.settings, all_keys(self.settings.plugins)
        plugins = {name: LOADED[name].sha256 for name in listed(cfg.plugins) if name in LOADED}
        kinds = {name: keys[name].kind for name in cfg.own if name in keys}
        return dataclasses.replace(self, plugins=plugins, own_kinds=kinds)

    @property
    def plugins_hint(self) -> str:
        named = self.settings.plugins
        return f"if you trust it, set plugins={named}" if named else "set plugins to the file that does"

    def kind_of(self, name: str) -> str:
        """Of a key that nothing declares, the worst is assumed."""
        key = KEYS.get(name.partition(".")[0])
        return key.kind if key else self.own_kinds.get(name, MODEL)
