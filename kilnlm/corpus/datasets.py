"""A run's training sources and validation tokens, opened and checked against its settings."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from kilnlm.corpus import checks
from kilnlm.corpus.order import rows_of_whole_run
from kilnlm.corpus.overlap import share_trained_on, without_copies
from kilnlm.corpus.sources import TokenizerOfModel, open_sources
from kilnlm.corpus.stream import TokenStream
from kilnlm.files import checksum
from kilnlm.identity import DataFacts, Record, validated_objective
from kilnlm.messages import UserError, notice
from kilnlm.resolve import Resolved
from kilnlm.run_folder import Progress
from kilnlm.settings import Settings, mixtures_of, weights_by_path
from kilnlm.tokenization import load_tokenizer, located
from kilnlm.vocabulary import Vocabulary


@dataclass(frozen=True)
class Datasets:
    train: list[TokenStream]  # in the order of facts.keys
    held_out: list[TokenStream]  # the validation sets
    names: list[str]  # those of the validation sets, if validset_path is a mapping
    vocabulary: Vocabulary | None
    separator_id: int | None
    facts: DataFacts
    shares_trained_on: dict[str, float] = dataclasses.field(default_factory=dict)  # by a validation stream's name

    @property
    def streams(self) -> list[TokenStream]:
        return [*self.train, *self.held_out]

    @property
    def valid(self) -> TokenStream | None:
        """The set that valid/loss is measured on."""
        return self.held_out[0] if self.held_out else None

    def on_each_set(self, score: Callable[["Datasets"], dict[str, float]]) -> dict[str, float]:
        """Score every validation set. The first gives valid/loss, and each named one gives valid/<name>/loss."""
        found = [score(dataclasses.replace(self, held_out=[stream])) for stream in self.held_out]
        metrics = dict(found[0]) if found else {}
        for name, own in zip(self.names, found, strict=False):
            metrics |= {f"valid/{name}/{key.removeprefix('valid/')}": value for key, value in own.items()}
        return metrics

    def with_checksums(self, facts: DataFacts) -> DataFacts:
        """Add the checksums of all streams."""
        train = {source.key: source.checksum()[:16] for source in self.train}
        held_out = [stream.with_labels(stream.sha256_of_ids())[:16] for stream in self.held_out]
        valid = held_out[0] if held_out else None
        named = {f"valid/{name}": checksum for name, checksum in zip(self.names, held_out, strict=False)}
        return dataclasses.replace(facts, digests=train, valid_digest=valid, scored=facts.scored | named)

    def n_valid_targets(self, cfg: Settings) -> int:
        return min(self.valid.n_targets(), cfg.valid_tokens or self.valid.n_tokens) if self.valid else 0

    def valid_metrics(self, loss: float, cfg: Settings) -> dict[str, float]:
        """Return the loss, and the bits per byte if the size of the text is known."""
        metrics = {"valid/loss": loss}
        if self.valid and self.valid.n_bytes:
            n_targets = self.n_valid_targets(cfg)
            n_bytes = _scored_bytes(self.valid, n_targets)
            if n_bytes:
                metrics["valid/bpb"] = loss / math.log(2) * n_targets / n_bytes
        return metrics

    def describe(self, record: Record, start: Progress) -> list[tuple[str, str]]:
        """Lines for the start-up summary."""
        cfg = record.settings
        lines = [
            ("batch", f"{cfg.batch_size * cfg.seq_len:,} tokens an update ({cfg.batch_size} rows of {cfg.seq_len})")
        ]
        for stage in (stage for stage in cfg.timeline if len(cfg.timeline) > 1 and stage.first < cfg.steps_budget):
            data = "" if stage.trainset_path == cfg.trainset_path else f" from {stage.trainset_path}"
            lines.append(("stage", f"from step {stage.first}: {stage.batch_size} rows of {stage.seq_len}{data}"))
        read = rows_of_whole_run(record, start.step, start.rows_seen)
        for key, source in zip(self.facts.keys, self.train, strict=True):
            n_rows = source.n_rows(cfg.seq_len)
            share = f"{read[key] / read.total():.1%} of rows, " if len(self.train) > 1 else ""
            epochs = f"{read[key] / n_rows:.3g} epochs over {n_rows:,} rows"
            left_over = source.n_targets() - n_rows * cfg.seq_len
            detail = "scored by their labels" if source.is_labelled else f"{left_over:,} tokens left over"
            lines.append(("data", f"{source.name}: {share}{epochs} ({detail})"))
            if source.left_out:
                more = f" and {len(source.left_out) - 3:,} more" if len(source.left_out) > 3 else ""
                lines.append(("left out", f"{', '.join(source.left_out[:3])}{more}: validation data, not trained on"))
        for stream in self.held_out:
            count = dataclasses.replace(self, held_out=[stream]).n_valid_targets(cfg)
            text = f"{stream.name}: {count:,} tokens"
            seen = self.shares_trained_on.get(stream.name, 0)
            if seen >= 0.001:
                text += f" ({seen:.1%} of the set is in documents that are also trained on)"
            lines.append(("validation", text))
        for stream in self.streams:
            if stream.unused_columns:
                lines.append(("not read", f"{stream.name}: the columns {', '.join(stream.unused_columns)}"))
        return lines


@functools.lru_cache(64)
def _scored_bytes(valid: TokenStream, n_targets: int) -> int | None:
    """Count the bytes of text in the first n_targets targets. For part of a set, this needs the tokenizer."""
    if n_targets == valid.n_targets():
        return valid.n_bytes
    assert valid.vocabulary
    try:
        tokenizer = load_tokenizer(located(valid.vocabulary).name)
    except UserError as error:
        notice(f"note: no valid/bpb for {valid.name}, since under valid_tokens that needs its tokenizer: {error}")
        return None
    return sum(map(tokenizer.count_bytes, valid.blocks(1, n_targets + 1)))


def open_datasets(cfg: Settings, tokenizer_of_start: TokenizerOfModel = lambda: None) -> Datasets:
    """Open and check a run's data. `tokenizer_of_start` names the tokenizer of the model that it starts from."""
    assert cfg.trainset_path
    paths, stages = mixtures_of(cfg), (cfg.stages or {}).values()
    mixtures = list(map(weights_by_path, paths))
    names = list(dict.fromkeys(name for mixture in mixtures for name in mixture))
    train, not_trained_on = open_sources(cfg, names, tokenizer_of_start)
    held_out = not_trained_on if cfg.eval is not False else []

    vocabulary = checks.shared_vocabulary([*train, *held_out], cfg)
    vocab_size = cfg.vocab_size or (vocabulary.size if vocabulary else 0)
    if not vocab_size:
        raise UserError(f"{train[0].name} doesn't name its tokenizer: set tokenizer or vocab_size")
    separator_id = vocabulary.eot_id if vocabulary and cfg.separator_id is None else cfg.separator_id
    n_ids = vocabulary.size if vocabulary else vocab_size
    if cfg.intra_doc_masking and separator_id is not None and separator_id >= n_ids:
        raise UserError(f"separator_id is {separator_id}, outside the vocabulary of {n_ids}, so no document would end")

    document_end = vocabulary.eot_id if vocabulary else separator_id
    for stream in (*train, *not_trained_on):
        stream.examine(document_end)
    train = [without_copies(source, not_trained_on) for source in train]
    streams = [*train, *held_out]
    for stream in streams:
        checks.check_stream(stream, cfg, vocab_size, separator_id, for_training=stream in train)

    by_name = dict(zip(names, train, strict=True))
    weights, *of_stages = (_by_key(mixture, by_name) for mixture in mixtures)
    train = list({source.key: source for source in train}.values())
    has_short_rows = any(stage.get("seq_len", cfg.seq_len) < cfg.seq_len for stage in stages)
    for source in (source for source in train if source.is_labelled and has_short_rows):
        raise UserError(f"a stage's shorter rows would part the labels of {source.name} from their prompts")

    shares = {valid.name: share_trained_on(valid, train, document_end) for valid in held_out}
    checks.check_start_tokens(streams)
    if cfg.intra_doc_masking:
        checks.check_separator_occurs(train, separator_id)
    rows = {source.key: source.n_rows(cfg.seq_len) for source in train}
    facts = DataFacts(
        weights,
        sum(rows[key] for key in weights),
        vocab_size,
        vocabulary,
        objective=validated_objective(cfg),
        stage_weights=dict(zip(map(checksum, paths[1:]), of_stages, strict=True)),
        source_rows=rows,
    )
    return Datasets(train, held_out, _names(cfg), vocabulary, separator_id, facts, shares)


def _by_key(mixture: dict[str, float], sources: dict[str, TokenStream]) -> dict[str, float]:
    weights: dict[str, float] = {}
    for name in mixture:
        if sources[name].key in weights:
            raise UserError(f"{name} holds the same tokens as another source: give that one both weights")
        weights[sources[name].key] = mixture[name]
    return weights


def open_validation(cfg: Resolved, assumed: Vocabulary | None) -> Datasets:
    """Open only the validation sets. Files that don't name their tokenizer get the separator of `assumed`."""
    _, held_out = open_sources(cfg, [], lambda: located(assumed).name if assumed else None)
    vocabulary = checks.shared_vocabulary(held_out, cfg)
    known = vocabulary or assumed
    separator_id = known.eot_id if known and cfg.separator_id is None else cfg.separator_id
    # If the tokenizers differ, the caller reports that, which is more useful than an id out of range.
    if not (vocabulary and assumed) or vocabulary.matches(assumed):
        for valid in held_out:
            valid.examine(known.eot_id if known else separator_id)
            checks.check_stream(valid, cfg, cfg.vocab_size, separator_id, for_training=False)
    facts = DataFacts({}, 0, cfg.vocab_size, None)
    return Datasets([], held_out, _names(cfg), vocabulary, separator_id, facts)


def _names(cfg: Settings) -> list[str]:
    return list(cfg.validset_path) if isinstance(cfg.validset_path, dict) else []
