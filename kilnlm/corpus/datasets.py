"""A run's training sources and validation tokens, opened and checked against its settings."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kilnlm.corpus.order import rows_read
from kilnlm.corpus.overlap import shares_trained_on, token_copies
from kilnlm.corpus.sources import TokenizerOfModel, open_sources
from kilnlm.corpus.stream import DIGEST_BLOCK, PROBES, TokenStream
from kilnlm.corpus.tokenizers import Vocabulary, load_tokenizer, load_vocabulary, located
from kilnlm.experiment.record import DataFacts, Progress, Record
from kilnlm.experiment.run_files import read_summary, run_path
from kilnlm.messages import UserError, notice
from kilnlm.settings.keys import Settings
from kilnlm.settings.resolve import Resolved

SEPARATOR_SEARCH_TOKENS = 1 << 28
# Boilerplate and short lines recur in any corpus. Beyond this share, a validation set was not held out.
MAX_SHARE_TRAINED_ON = 0.25
VOCABULARY_PADDING = 257  # ids that a model may have beyond those in its files


@dataclass(frozen=True)
class Datasets:
    train: list[TokenStream]  # in the order of facts.weights
    valid: TokenStream | None
    vocabulary: Vocabulary | None
    separator_id: int | None
    facts: DataFacts
    named: dict[str, TokenStream] = dataclasses.field(default_factory=dict)  # the first of them is `valid`
    shares_trained_on: dict[str, float] = dataclasses.field(default_factory=dict)  # by a validation stream's name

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

    def valid_metrics(self, loss: float, cfg: Settings) -> dict[str, float]:
        metrics = {"valid/loss": loss}
        if self.valid and self.valid.n_bytes:
            n_targets = self.n_valid_targets(cfg)
            if n_bytes := _scored_bytes(self.valid, n_targets):
                metrics["valid/bpb"] = loss / math.log(2) * n_targets / n_bytes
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
            if source.left_out:
                more = f" and {len(source.left_out) - 3:,} more" if len(source.left_out) > 3 else ""
                lines.append(("left out", f"{', '.join(source.left_out[:3])}{more}: validation data, not trained on"))
        for stream in self.held_out:
            count = dataclasses.replace(self, valid=stream).n_valid_targets(cfg)
            text = f"{stream.name}: {count:,} tokens"
            if (seen := self.shares_trained_on.get(stream.name, 0)) >= 0.001:
                text += f" ({seen:.1%} of the set is in documents that are also trained on)"
            lines.append(("validation", text))
        for stream in self.streams:
            if stream.unused_columns:
                lines.append(("not read", f"{stream.name}: the columns {', '.join(stream.unused_columns)}"))
        return lines


@functools.lru_cache(64)
def _scored_bytes(valid: TokenStream, n_targets: int) -> int | None:
    """The bytes of text that the first targets stand for. Of a part of the set, only its tokenizer can tell."""
    if n_targets == valid.n_targets():
        return valid.n_bytes
    assert valid.vocabulary
    try:
        tokenizer = load_tokenizer(located(valid.vocabulary).name)
    except UserError as error:
        notice(f"note: no valid/bpb for {valid.name}, since under valid_tokens that needs its tokenizer: {error}")
        return None
    starts = range(1, n_targets + 1, DIGEST_BLOCK)
    return sum(tokenizer.count_bytes(valid.read(start, min(start + DIGEST_BLOCK, n_targets + 1))) for start in starts)


def open_datasets(cfg: Settings, tokenizer_of_start: TokenizerOfModel = lambda: None) -> Datasets:
    assert cfg.trainset_path
    mixture = cfg.trainset_path if isinstance(cfg.trainset_path, dict) else {cfg.trainset_path: 1.0}
    mixture = {name: weight for name, weight in mixture.items() if weight}
    as_begun = _as_an_older_run_began(cfg, list(mixture), tokenizer_of_start)
    train, held_out = as_begun or open_sources(cfg, list(mixture), tokenizer_of_start)
    streams = [*train, *held_out]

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

    document_end = vocabulary.eot_id if vocabulary else separator_id
    shares = _shares_trained_on(train, held_out, document_end)
    try:
        _refuse_overlap(train, held_out, shares, document_end)
        _refuse_unlike_documents(streams, train, cfg, separator_id)
    except UserError as error:
        if not as_begun:
            raise
        notice(f"warning: this run goes on as it began, but a new one would be refused: {error}")
    n_rows = sum(source.n_rows(cfg.seq_len) for source in train)
    facts = DataFacts(weights, n_rows, vocab_size, vocabulary.to_json() if vocabulary else None)
    return Datasets(train, next(iter(held_out), None), vocabulary, separator_id, facts, _named(cfg, held_out), shares)


def open_validation(cfg: Resolved, assumed: Vocabulary | None) -> Datasets:
    """Validation tokens alone. Files that don't name their tokenizer are taken to have the separator of `assumed`."""
    _, held_out = open_sources(cfg, [], lambda: located(assumed).name if assumed else None)
    vocabulary = _shared_vocabulary(held_out, cfg)
    known = vocabulary or assumed
    separator_id = known.eot_id if known and cfg.separator_id is None else cfg.separator_id
    if not (vocabulary and assumed) or vocabulary.matches(assumed):  # Else the caller has more to say.
        for valid in held_out:
            _check(valid, cfg, cfg.vocab_size, separator_id, for_training=False)
    facts = DataFacts({}, 0, cfg.vocab_size, None)
    return Datasets([], held_out[0], vocabulary, separator_id, facts, _named(cfg, held_out))


def _as_an_older_run_began(
    cfg: Settings, names: list[str], tokenizer_of_start: TokenizerOfModel
) -> tuple[list[TokenStream], list[TokenStream]] | None:
    """The data as its release read it, if that is what the run or its parent recorded. Other data is new to it."""
    if cfg.began_in_format >= 3:
        return None
    summaries = (read_summary(run_path(cfg, name)) for name in (cfg.exp_name, cfg.resume_exp_name) if name)
    recorded = {fingerprint for summary in summaries if summary for fingerprint in summary["data"]["weights"]}
    with contextlib.suppress(UserError):  # A fault that is still one today is found again.
        train, held_out = open_sources(cfg, names, tokenizer_of_start, as_in_format_2=True)
        if all(source.fingerprint() in recorded for source in train):
            return train, held_out
    return None


def _named(cfg: Settings, held_out: list[TokenStream]) -> dict[str, TokenStream]:
    return dict(zip(cfg.validset_path, held_out, strict=False)) if isinstance(cfg.validset_path, dict) else {}


def _shares_trained_on(
    train: list[TokenStream], held_out: list[TokenStream], separator_id: int | None
) -> dict[str, float]:
    """Rows with labels are not compared: their prompts may recur, and it is their answers that are scored."""
    plain = [valid for valid in held_out if not valid.is_labelled]
    if separator_id is None:
        return {}
    return dict(zip((valid.name for valid in plain), shares_trained_on(train, plain, separator_id), strict=True))


def _refuse_overlap(
    train: list[TokenStream], held_out: list[TokenStream], shares: dict[str, float], separator_id: int | None
) -> None:
    """Whole files have been left out by now. Documents inside a file can't be."""
    for valid in held_out:
        # What prepare held out is a fair sample of its corpus, even of one that repeats itself.
        others = [source for source in train if not valid.made_from or source.made_from != valid.made_from]
        share = shares.get(valid.name, 0)
        if share and len(others) < len(train):
            share = _shares_trained_on(others, [valid], separator_id)[valid.name]
        if share > MAX_SHARE_TRAINED_ON or any(token_copies(source, [valid]) for source in train):
            part = f"{share:.0%} of {valid.name}" if share > MAX_SHARE_TRAINED_ON else f"a file of {valid.name}"
            raise UserError(
                f"{part} is also in trainset_path, so its loss would be a training loss: take those documents out of "
                "the training data, or let `kilnlm prepare` hold some out"
            )


def _refuse_unlike_documents(
    streams: list[TokenStream], train: list[TokenStream], cfg: Settings, separator_id: int | None
) -> None:
    """Documents must start alike everywhere, and end where masking expects them to."""
    starts = {stream.vocabulary.start_id: stream.name for stream in streams if stream.vocabulary}
    if len(starts) > 1:
        raise UserError(f"only one of {' and '.join(starts.values())} has a start token: prepare both again")
    for source in train if cfg.intra_doc_masking else []:
        # prepare writes its tokenizer's separator after every document, so without one there is but one document.
        if source.marks_documents or (source.vocabulary and source.vocabulary.eot_id == separator_id):
            continue
        n_tokens = min(source.n_tokens, SEPARATOR_SEARCH_TOKENS)
        blocks = (source.read(start, start + DIGEST_BLOCK) for start in range(0, n_tokens, DIGEST_BLOCK))
        if not any(separator_id in block for block in itertools.chain([source.probe()], blocks)):
            raise UserError(
                f"the separator {separator_id} never occurs in {n_tokens:,} tokens of {source.name}, so no document "
                "would end: set separator_id to the id that ends one, or intra_doc_masking=false"
            )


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
    stream.remember_contents()
    if stream.vocabulary:
        return
    # Other tools' files don't record their ids. Every batch is checked, and a look around fails sooner.
    stream.probe(vocab_size)
    if cfg.intra_doc_masking and not stream.marks_documents and separator_id is None:
        raise UserError(f"intra_doc_masking needs the separator of {stream.name}: set tokenizer or separator_id")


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
    for (first, one), (second, other) in itertools.combinations(known, 2):
        if not one.matches(other):
            raise UserError(f"tokenizers differ: {first} has {one.name}, {second} has {other.name}")
    return known[0][1] if known else None
