"""The fields of a run's JSON files that kilnlm relies on. A file that doesn't fit them counts as damaged.

Fields that an earlier release didn't write are not required. record.py explains what the fields mean.
"""

from typing import Any, NotRequired

from typing_extensions import TypedDict

from kilnlm.settings.resolve import StoredSettings


class StoredVocabulary(TypedDict):
    name: str
    size: int
    eot_id: int
    digest: str
    start_id: NotRequired[int | None]
    contents: NotRequired[str | None]


class StoredData(TypedDict):
    weights: dict[str, float]
    n_rows: int
    vocab_size: int
    tokenizer: StoredVocabulary | None
    hf_config: NotRequired[dict | None]
    digests: NotRequired[dict[str, str]]
    valid_digest: NotRequired[str | None]
    scored: NotRequired[dict[str, str]]
    objective: NotRequired[str | None]


class StoredParent(TypedDict):
    exp_name: str
    step: int


class StoredRecord(TypedDict):
    settings: StoredSettings
    data: StoredData
    given_accumulation: int | None
    given_warmup: float | None
    parent: StoredParent | None
    earlier_data: list[list[dict[str, float] | int]]
    plugins: NotRequired[dict[str, str]]
    code: NotRequired[dict[str, str] | None]
    earlier_code: NotRequired[list[str]]
    own_kinds: NotRequired[dict[str, str]]
    given: NotRequired[dict]
    auto_micro_batch: NotRequired[bool]
    init_digest: NotRequired[str | None]
    frozen: NotRequired[dict[str, str]]
    parent_digest: NotRequired[str | None]
    inherited: NotRequired[list[int] | None]
    ancestry: NotRequired[list[dict]]
    began_in_format: NotRequired[int]
    plainlm_shuffle: NotRequired[list[int | str] | None]


class StoredFile(TypedDict):
    bytes: int
    sha256: str


class StoredCheckpoint(StoredRecord):
    """checkpoint.json"""

    step: int
    rows_seen: int
    tokens_seen: int
    next_lr: float
    has_optimizer: bool
    files: dict[str, StoredFile]
    seconds: NotRequired[float]
    compile_seconds: NotRequired[float]
    tokens_replayed: NotRequired[int]
    temporary: NotRequired[bool]


class StoredHardware(TypedDict):
    processes: int
    dtype: str


class StoredStart(TypedDict):
    step: int
    changes: dict[str, list[Any]]


StoredLosses = TypedDict("StoredLosses", {"train/loss": float | None, "valid/loss": float | None})


class StoredSummary(StoredRecord, StoredLosses):
    """summary.json"""

    status: str
    step: int
    tokens: int
    n_params: int
    hardware: StoredHardware
    starts: list[StoredStart]
    swept: NotRequired[dict]
    sweep_size: NotRequired[list[int]]
    wandb_id: NotRequired[str]
    n_active_params: NotRequired[int | None]
    seconds: NotRequired[float]
    flops: NotRequired[float | None]
    scores: NotRequired[dict[str, float | None]]


class StoredScores(TypedDict):
    step: int
    tokens: int
    scores: dict[str, float | None]
    scored: dict[str, str]


class StoredEvals(TypedDict):
    """evals.json"""

    rows: list[StoredScores]
