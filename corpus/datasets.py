"""A run's training and validation tokens, opened and checked against its settings."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from corpus.demo import DEMO_PATHS, open_demo
from corpus.order import shuffled
from corpus.shards import MANIFEST, open_shards
from corpus.stream import TokenStream
from corpus.tokenizers import Vocabulary, load_vocabulary
from experiment.messages import UserError
from experiment.record import DataFacts, Progress
from experiment.resolve import Resolved
from experiment.settings import Settings


@dataclass(frozen=True)
class Datasets:
    train: TokenStream
    valid: TokenStream | None
    vocabulary: Vocabulary | None
    facts: DataFacts

    def locate(self, position: int, seq_len: int, seed: int | None) -> tuple[TokenStream, int]:
        """The source and the row at a position of the training stream. With a seed, each epoch is shuffled anew."""
        n_rows = self.train.n_rows(seq_len)
        epoch, row = divmod(position, n_rows)
        return self.train, row if seed is None else shuffled(row, n_rows, f"{seed} 0 {epoch}")

    def describe(self, cfg: Resolved, start: Progress) -> list[tuple[str, str]]:
        """Lines for the start-up summary."""
        rows = start.rows_seen + (cfg.steps_budget - start.step) * cfg.batch_size
        n_rows = self.train.n_rows(cfg.seq_len)
        text = f"{self.train.name}: {rows / n_rows:.3g} epochs over {n_rows:,} rows"
        lines = [("data", f"{text} ({self.train.n_targets() - n_rows * cfg.seq_len:,} tokens left over)")]
        if self.valid:
            n_targets = min(self.valid.n_targets(), cfg.valid_tokens or self.valid.n_targets())
            lines.append(("validation", f"{self.valid.name}: {n_targets:,} tokens"))
        return lines


def open_datasets(cfg: Settings) -> Datasets:
    assert cfg.trainset_path
    train = _open("trainset_path", cfg.trainset_path)
    valid = _open("validset_path", cfg.validset_path) if cfg.validset_path and cfg.eval is not False else None
    if valid and valid.name in DEMO_PATHS and train.name not in DEMO_PATHS:
        raise UserError("validset_path is still the demo's text: set it too, or eval=false")
    streams = [train, valid] if valid else [train]

    vocabulary = _shared_vocabulary(streams, cfg)
    vocab_size = cfg.vocab_size or (vocabulary.size if vocabulary else 0)
    for stream in streams:
        if stream.max_id is not None and stream.max_id >= vocab_size:
            raise UserError(
                f"{stream.name} has ids up to {stream.max_id}, but vocab_size is {vocab_size}: raise it, or set null"
            )
    if train.n_rows(cfg.seq_len) == 0:
        raise UserError(
            f"{train.name} has {train.n_tokens} tokens, too few for one row of seq_len + 1 = {cfg.seq_len + 1}"
        )
    if valid and valid.n_targets() == 0:
        raise UserError(f"{valid.name} has no token to score: prepare more, or set eval=false")

    tokenizer = dataclasses.asdict(vocabulary) if vocabulary else None
    facts = DataFacts(train.fingerprint(), train.n_rows(cfg.seq_len), vocab_size, tokenizer)
    return Datasets(train, valid, vocabulary, facts)


def _open(key: str, name: str) -> TokenStream:
    if name in DEMO_PATHS:
        return open_demo(name)
    path = Path(name).expanduser()
    if (path / MANIFEST).exists():
        return open_shards(path)
    if (path / "train" / MANIFEST).exists():
        raise UserError(f"{key} must name one part of {name}, such as {path / 'train'}")
    problem = "holds no prepared tokens" if path.exists() else "does not exist"
    raise UserError(f"{key} {name} {problem}: `kilnlm prepare` makes such a folder from text")


def _shared_vocabulary(streams: list[TokenStream], cfg: Settings) -> Vocabulary | None:
    named = [(stream.name, stream.vocabulary) for stream in streams if stream.vocabulary]
    if cfg.tokenizer:
        named.append(("the tokenizer setting", load_vocabulary(cfg.tokenizer)))
    for name, vocabulary in named[1:]:
        if vocabulary != named[0][1]:
            raise UserError(f"tokenizers differ: {named[0][0]} has {named[0][1].name}, {name} has {vocabulary.name}")
    return named[0][1] if named else None
