"""A run's training sources and validation tokens, opened and checked against its settings."""

import dataclasses
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from corpus.demo import DEMO_PATHS, open_demo
from corpus.foreign import names_text, open_foreign
from corpus.order import rows_read
from corpus.shards import MANIFEST, open_shards
from corpus.stream import PROBES, TokenStream
from corpus.text_cache import open_text
from corpus.tokenizers import Vocabulary, load_vocabulary
from experiment.record import DataFacts, Progress, Record
from settings.keys import Settings
from settings.resolve import Resolved
from support import files
from support.messages import UserError, notice

VOCABULARY_PADDING = 257  # ids that a model may have beyond those in its files


@dataclass(frozen=True)
class Datasets:
    train: list[TokenStream]  # in the order of facts.weights
    valid: TokenStream | None
    vocabulary: Vocabulary | None
    separator_id: int | None
    facts: DataFacts
    named: dict[str, TokenStream] = dataclasses.field(default_factory=dict)  # the first of them is `valid`

    @property
    def streams(self) -> list[TokenStream]:
        return [*self.train, *self.held_out]

    @property
    def held_out(self) -> list[TokenStream]:
        return list(self.named.values()) or ([self.valid] if self.valid else [])

    def on_each_set(self, score: Callable[["Datasets"], dict[str, float]]) -> dict[str, float]:
        """The first set's metrics, and each named set's as valid/<name>/loss and so on."""
        found = [score(dataclasses.replace(self, valid=stream)) for stream in self.held_out]
        metrics = dict(found[0]) if found else {}
        for name, own in zip(self.named, found, strict=False):
            metrics |= {f"valid/{name}/{key.removeprefix('valid/')}": value for key, value in own.items()}
        return metrics

    def with_digests(self, facts: DataFacts) -> DataFacts:
        """This reads other tools' files through, so only one rank asks for it."""
        digests = {source.fingerprint(): source.digest()[:16] for source in self.train}
        valid = self.valid.digest(of_ids=True)[:16] if self.valid else None
        scored = {f"valid/{name}": stream.digest(of_ids=True)[:16] for name, stream in self.named.items()}
        return dataclasses.replace(facts, digests=digests, valid_digest=valid, scored=facts.scored | scored)

    def n_valid_targets(self, cfg: Settings) -> int:
        return min(self.valid.n_targets(), cfg.valid_tokens or self.valid.n_tokens) if self.valid else 0

    def valid_metrics(self, loss: float, cfg: Settings | None = None) -> dict[str, float]:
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
        if cfg.batch_size_start:
            lines.append(("ramp", f"{cfg.batch_size_start} rows at first, doubling until step {cfg.batch_ramp_steps}"))
        read = rows_read(record, start.rows_seen + cfg.rows_in(start.step, cfg.steps_budget))
        for source, (fingerprint, weight) in zip(self.train, self.facts.weights.items(), strict=True):
            n_rows = source.n_rows(cfg.seq_len)
            share = f"{weight / sum(self.facts.weights.values()):.1%} of rows, " if len(self.train) > 1 else ""
            epochs = f"{read[fingerprint] / n_rows:.3g} epochs over {n_rows:,} rows"
            left_over = source.n_targets() - n_rows * cfg.seq_len
            detail = "scored by their labels" if source.is_labelled else f"{left_over:,} tokens left over"
            lines.append(("data", f"{source.name}: {share}{epochs} ({detail})"))
        for stream in self.held_out:
            count = dataclasses.replace(self, valid=stream).n_valid_targets(cfg)
            lines.append(("validation", f"{stream.name}: {count:,} tokens"))
        return lines


def open_datasets(cfg: Settings, tokenizer_of_start: Callable[[], str | None] = lambda: None) -> Datasets:
    assert cfg.trainset_path
    mixture = cfg.trainset_path if isinstance(cfg.trainset_path, dict) else {cfg.trainset_path: 1.0}
    mixture = {name: weight for name, weight in mixture.items() if weight}
    names = [("trainset_path", name) for name in mixture]
    if cfg.validset_path and cfg.eval is not False:
        if (
            isinstance(cfg.validset_path, str)
            and cfg.validset_path in DEMO_PATHS
            and not set(mixture) & set(DEMO_PATHS)
        ):
            for key, name in names:  # A path that is wrong is the first thing to hear of.
                _open(key, name, cfg)
            raise UserError("validset_path is still the demo's text: set it too, or eval=false")
        names += _valid_names(cfg)
    streams = _open_all(names, cfg, tokenizer_of_start)
    train, held_out = streams[: len(mixture)], streams[len(mixture) :]

    vocabulary = _shared_vocabulary(streams, cfg)
    vocab_size = cfg.vocab_size or (vocabulary.size if vocabulary else 0)
    if not vocab_size:
        raise UserError(f"{train[0].name} doesn't name its tokenizer: set tokenizer or vocab_size")
    separator_id = vocabulary.eot_id if vocabulary and cfg.separator_id is None else cfg.separator_id
    n_ids = vocabulary.size if vocabulary else vocab_size
    if cfg.intra_doc_masking and separator_id is not None and separator_id >= n_ids:
        raise UserError(f"separator_id is {separator_id}, outside the vocabulary of {n_ids}, so no document would end")
    for index, stream in enumerate(streams):
        _check(stream, cfg, vocab_size, separator_id, for_training=index < len(train))

    weights: dict[str, float] = {}
    for source, weight in zip(train, mixture.values(), strict=True):
        if (fingerprint := source.fingerprint()) in weights:
            raise UserError(f"{source.name} holds the same tokens as another source: give that one both weights")
        weights[fingerprint] = weight
    for valid in held_out:
        if valid.fingerprint() in weights:
            notice(f"warning: {valid.name} is also trained on, so the validation loss is a training loss")
        elif both := _shared_file(train, valid):
            notice(
                f"warning: {both} of validset_path is also trained on, so the validation loss is partly a training loss"
            )
    n_rows = sum(source.n_rows(cfg.seq_len) for source in train)
    facts = DataFacts(weights, n_rows, vocab_size, vocabulary.to_json() if vocabulary else None)
    return Datasets(train, next(iter(held_out), None), vocabulary, separator_id, facts, _named(cfg, held_out))


def open_validation(cfg: Resolved, assumed: Vocabulary | None) -> Datasets:
    """Validation tokens alone. Files that don't name their tokenizer are taken to have the separator of `assumed`."""
    held_out = _open_all(_valid_names(cfg), cfg, lambda: getattr(assumed, "name", None))
    vocabulary = _shared_vocabulary(held_out, cfg)
    known = vocabulary or assumed
    separator_id = known.eot_id if known and cfg.separator_id is None else cfg.separator_id
    if not (vocabulary and assumed) or vocabulary.identity == assumed.identity:  # Else the caller has more to say.
        for valid in held_out:
            _check(valid, cfg, cfg.vocab_size, separator_id, for_training=False)
    facts = DataFacts({}, 0, cfg.vocab_size, None)
    return Datasets([], held_out[0], vocabulary, separator_id, facts, _named(cfg, held_out))


def _valid_names(cfg: Settings) -> list[tuple[str, str]]:
    paths = cfg.validset_path.values() if isinstance(cfg.validset_path, dict) else [str(cfg.validset_path)]
    return [("validset_path", path) for path in paths]


def _named(cfg: Settings, held_out: list[TokenStream]) -> dict[str, TokenStream]:
    return dict(zip(cfg.validset_path, held_out, strict=False)) if isinstance(cfg.validset_path, dict) else {}


def _open_all(names: list[tuple[str, str]], cfg: Settings, models_own: Callable[[], str | None]) -> list[TokenStream]:
    """Text takes the tokenizer that is set, or that of the other data, or the model's, or gpt2 as in prepare."""
    streams = [_open(key, name, cfg) for key, name in names]
    if None in streams:
        others = next((stream.vocabulary.name for stream in streams if stream and stream.vocabulary), None)
        tokenizer = cfg.tokenizer or others or models_own() or "gpt2"
        streams = [stream or _open(*pair, cfg, tokenizer) for stream, pair in zip(streams, names, strict=True)]
    return list(filter(None, streams))


def _open(key: str, name: str, cfg: Settings, tokenizer: str | None = None) -> TokenStream | None:
    """None for text, until there is a tokenizer."""
    if name in DEMO_PATHS:
        return open_demo(name)
    try:
        if ((path := files.user_path(name)) / "train" / MANIFEST).exists():
            raise UserError(f"name one part of {name}, such as {path / 'train'}")
        if (path / MANIFEST).exists():
            return open_shards(path)
        if names_text(path):
            return open_text(name, tokenizer) if tokenizer else None
        return open_foreign(path, cfg.token_dtype)
    except (UserError, OSError) as error:
        raise UserError(f"{key}: {error}") from None


def _shared_file(train: list[TokenStream], valid: TokenStream) -> Path | None:
    """The same file under any name, or a copy of it."""

    def marks(stream: TokenStream) -> dict[object, Path]:
        found: dict[object, Path] = {os.path.realpath(path): path for path in stream.made_from}
        for shard, start in zip(stream.shards, stream.starts, strict=False):
            if shard.n_tokens in sizes:
                found[shard.n_tokens, stream.read(start, start + min(shard.n_tokens, 4096)).tobytes()] = shard.path
        return found

    sizes = {shard.n_tokens for shard in valid.shards}
    held_out = marks(valid)
    return next((held_out[mark] for source in train for mark in marks(source) if mark in held_out), None)


def _check(stream: TokenStream, cfg: Settings, vocab_size: int, separator_id: int | None, for_training: bool) -> None:
    if stream.n_rows(cfg.seq_len) == 0 and (for_training or stream.n_targets() == 0):
        needed = cfg.seq_len + 1 if for_training else 2
        raise UserError(f"{stream.name} has {stream.n_tokens} token(s), and one row needs {needed}")
    if stream.is_labelled and not for_training and (cfg.valid_tokens or cfg.seq_len) < cfg.seq_len:
        raise UserError(f"valid_tokens is less than one row, so the labels of {stream.name} may leave none to score")
    for shard in stream.shards:
        if shard.raw and vocab_size > np.iinfo(shard.dtype).max + VOCABULARY_PADDING:
            raise UserError(
                f"token_dtype={shard.dtype} can't hold a vocabulary of {vocab_size}: {shard.path} must be wider"
            )
        if shard.max_id is not None and shard.max_id >= vocab_size:
            raise UserError(f"{shard.path} has ids up to {shard.max_id}, but vocab_size is {vocab_size}: raise it")
    if stream.is_labelled:
        n_rows = stream.n_rows(cfg.seq_len)
        for row in range(0, n_rows, math.ceil(n_rows / PROBES)):
            stream.labels(row, stream.row(row, cfg.seq_len, vocab_size), vocab_size)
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
