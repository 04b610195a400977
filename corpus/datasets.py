"""A run's training sources and validation tokens, opened and checked against its settings."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

from corpus.demo import DEMO_PATHS, open_demo
from corpus.foreign import open_foreign
from corpus.order import rows_read
from corpus.shards import MANIFEST, open_shards
from corpus.stream import TokenStream
from corpus.tokenizers import Vocabulary, load_vocabulary
from experiment.record import DataFacts, Progress, Record
from settings.keys import Settings
from settings.resolve import Resolved
from support.messages import UserError, notice


@dataclass(frozen=True)
class Datasets:
    train: list[TokenStream]  # in the order of facts.weights
    valid: TokenStream | None
    vocabulary: Vocabulary | None
    separator_id: int | None
    facts: DataFacts

    @property
    def streams(self) -> list[TokenStream]:
        return [*self.train, self.valid] if self.valid else self.train

    def n_valid_targets(self, cfg: Settings) -> int:
        return min(self.valid.n_targets(), cfg.valid_tokens or self.valid.n_tokens) if self.valid else 0

    def valid_metrics(self, loss: float) -> dict[str, float]:
        metrics = {"valid/loss": loss}
        if self.valid and self.valid.n_bytes:
            metrics["valid/bpb"] = loss / math.log(2) * self.valid.n_targets() / self.valid.n_bytes
        return metrics

    def describe(self, record: Record, start: Progress) -> list[tuple[str, str]]:
        """Lines for the start-up summary."""
        cfg = record.settings
        lines = [
            ("batch", f"{cfg.batch_size * cfg.seq_len:,} tokens an update ({cfg.batch_size} rows of {cfg.seq_len})")
        ]
        read = rows_read(record, start.rows_seen + (cfg.steps_budget - start.step) * cfg.batch_size)
        for source, (fingerprint, weight) in zip(self.train, self.facts.weights.items(), strict=True):
            n_rows = source.n_rows(cfg.seq_len)
            share = f"{weight / sum(self.facts.weights.values()):.1%} of rows, " if len(self.train) > 1 else ""
            epochs = f"{read[fingerprint] / n_rows:.3g} epochs over {n_rows:,} rows"
            left_over = source.n_targets() - n_rows * cfg.seq_len
            lines.append(("data", f"{source.name}: {share}{epochs} ({left_over:,} tokens left over)"))
        if self.valid:
            lines.append(("validation", f"{self.valid.name}: {self.n_valid_targets(cfg):,} tokens"))
        return lines


def open_datasets(cfg: Settings) -> Datasets:
    assert cfg.trainset_path
    mixture = cfg.trainset_path if isinstance(cfg.trainset_path, dict) else {cfg.trainset_path: 1.0}
    mixture = {name: weight for name, weight in mixture.items() if weight}
    train = [_open("trainset_path", name, cfg) for name in mixture]
    valid = _open("validset_path", cfg.validset_path, cfg) if cfg.validset_path and cfg.eval is not False else None
    if valid and valid.name in DEMO_PATHS and not set(mixture) & set(DEMO_PATHS):
        raise UserError("validset_path is still the demo's text: set it too, or eval=false")
    streams = [*train, valid] if valid else train

    vocabulary = _shared_vocabulary(streams, cfg)
    vocab_size = cfg.vocab_size or (vocabulary.size if vocabulary else 0)
    if not vocab_size:
        raise UserError(f"{train[0].name} doesn't name its tokenizer: set tokenizer or vocab_size")
    separator_id = vocabulary.eot_id if vocabulary and cfg.separator_id is None else cfg.separator_id
    for stream in streams:
        _check(stream, cfg, vocab_size, separator_id, for_training=stream is not valid)

    weights: dict[str, float] = {}
    for source, weight in zip(train, mixture.values(), strict=True):
        if (fingerprint := source.fingerprint()) in weights:
            raise UserError(f"{source.name} holds the same tokens as another source: give that one both weights")
        weights[fingerprint] = weight
    if valid and valid.fingerprint() in weights:
        notice(f"warning: {valid.name} is also trained on, so the validation loss is a training loss")
    n_rows = sum(source.n_rows(cfg.seq_len) for source in train)
    facts = DataFacts(weights, n_rows, vocab_size, dataclasses.asdict(vocabulary) if vocabulary else None)
    return Datasets(train, valid, vocabulary, separator_id, facts)


def open_validation(cfg: Resolved, assumed: Vocabulary | None) -> Datasets:
    """Validation tokens alone. Files that don't name their tokenizer are taken to have the separator of `assumed`."""
    assert cfg.validset_path
    valid = _open("validset_path", cfg.validset_path, cfg)
    vocabulary = _shared_vocabulary([valid], cfg)
    known = vocabulary or assumed
    separator_id = known.eot_id if known and cfg.separator_id is None else cfg.separator_id
    if not (vocabulary and assumed) or vocabulary.identity == assumed.identity:  # Else the caller has more to say.
        _check(valid, cfg, cfg.vocab_size, separator_id, for_training=False)
    return Datasets([], valid, vocabulary, separator_id, DataFacts({}, 0, cfg.vocab_size, None))


def _open(key: str, name: str, cfg: Settings) -> TokenStream:
    if name in DEMO_PATHS:
        return open_demo(name)
    path = Path(name).expanduser()
    try:
        if (path / "train" / MANIFEST).exists():
            raise UserError(f"name one part of {name}, such as {path / 'train'}")
        return open_shards(path) if (path / MANIFEST).exists() else open_foreign(path, cfg.token_dtype)
    except (UserError, OSError) as error:
        raise UserError(f"{key}: {error}") from None


def _check(stream: TokenStream, cfg: Settings, vocab_size: int, separator_id: int | None, for_training: bool) -> None:
    if stream.n_rows(cfg.seq_len) == 0 and (for_training or stream.n_targets() == 0):
        needed = cfg.seq_len + 1 if for_training else 2
        raise UserError(f"{stream.name} has {stream.n_tokens} token(s), and one row needs {needed}")
    for shard in stream.shards:
        if shard.max_id is not None and shard.max_id >= vocab_size:
            raise UserError(f"{shard.path} has ids up to {shard.max_id}, but vocab_size is {vocab_size}: raise it")
    if stream.vocabulary:
        return
    # Other tools' files don't record their ids. Every batch is checked, and a look around fails sooner.
    sample = stream.probe(vocab_size)
    if cfg.intra_doc_masking and not stream.marks_documents:
        if separator_id is None:
            raise UserError(f"intra_doc_masking needs the separator of {stream.name}: set tokenizer or separator_id")
        if separator_id not in sample:
            notice(f"warning: no id {separator_id} in {len(sample):,} tokens of {stream.name}: is separator_id right?")


def _shared_vocabulary(streams: list[TokenStream], cfg: Settings) -> Vocabulary | None:
    """datatrove records only a name, which may be a path on another machine. It is looked up when needed."""
    known = [(stream.name, stream.vocabulary) for stream in streams if stream.vocabulary]
    names = {stream.tokenizer_name: stream.name for stream in streams if stream.tokenizer_name}
    if cfg.tokenizer:
        known.append(("the tokenizer setting", load_vocabulary(cfg.tokenizer)))
    open_questions = not cfg.vocab_size or (cfg.intra_doc_masking and cfg.separator_id is None)
    if len(names) > 1 or (not cfg.tokenizer and (known or open_questions)):
        for name, where in names.items():
            try:
                known.append((where, load_vocabulary(name)))
            except UserError as error:
                raise UserError(
                    f"{where} was made with {name}, so set tokenizer to where that is now: {error}"
                ) from None
    for where, vocabulary in known[1:]:
        if vocabulary.identity != known[0][1].identity:
            raise UserError(f"tokenizers differ: {known[0][0]} has {known[0][1].name}, {where} has {vocabulary.name}")
    return known[0][1] if known else None
