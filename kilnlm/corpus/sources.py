"""From the paths in trainset_path and validset_path to streams of tokens, of which none is on both sides."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kilnlm import files
from kilnlm.corpus.demo import DEMO_PATHS, open_demo
from kilnlm.corpus.foreign import names_text, open_foreign
from kilnlm.corpus.overlap import token_copies
from kilnlm.corpus.prepare.inputs import Input, find_inputs
from kilnlm.corpus.prepare.text_cache import open_text
from kilnlm.corpus.shards import MANIFEST, open_shards
from kilnlm.corpus.stream import TokenStream
from kilnlm.messages import UserError
from kilnlm.settings.keys import Settings

TRAIN, VALID = "trainset_path", "validset_path"
TokenizerOfModel = Callable[[], str | None]


@dataclass(frozen=True)
class Text:
    """What waits for a tokenizer."""

    name: str
    inputs: list[Input]


def open_sources(
    cfg: Settings, names: list[str], tokenizer_of_model: TokenizerOfModel, as_in_format_2: bool = False
) -> tuple[list[TokenStream], list[TokenStream]]:
    """The training sources with these names, and the validation sets that the settings ask to score.

    Up to format version 2, validation files stayed in, mask columns were ignored, and more names stood for a split.
    Version 1 ignored labels too.
    """
    train = [_open(TRAIN, name, cfg, as_in_format_2) for name in names]
    valid_names = list(cfg.validset_path.values()) if isinstance(cfg.validset_path, dict) else [cfg.validset_path]
    is_scored = cfg.eval is not False or not names
    valid = []
    for name in filter(None, valid_names):
        if is_scored and names and cfg.validset_path in DEMO_PATHS and not set(names) & set(DEMO_PATHS):
            raise UserError("validset_path is still the demo's text: set it too, or eval=false")
        try:
            valid.append(_open(VALID, name, cfg, as_in_format_2))
        except UserError:
            # With eval=false the set needn't exist. One that does stays out of training, for `kilnlm eval`.
            if is_scored:
                raise

    used = [*train, *valid] if is_scored else train
    tokenizer = _tokenizer(used, cfg, tokenizer_of_model)
    held_out_text = [] if as_in_format_2 else [one for text in valid if isinstance(text, Text) for one in text.inputs]
    sources = [_tokens(TRAIN, source, tokenizer, held_out_text) for source in train]
    held_out = [_tokens(VALID, one, tokenizer, []) for one in valid if is_scored or isinstance(one, TokenStream)]
    if not as_in_format_2:
        sources = [_without_copies(source, held_out) for source in sources]
    return sources, held_out if is_scored else []


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        raise UserError(f"{key}: {error}") from None


def _open(key: str, name: str, cfg: Settings, as_in_format_2: bool) -> TokenStream | Text:
    if name in DEMO_PATHS:
        return open_demo(name)
    with _naming(key):
        path = files.user_path(name)
        if (path / "train" / MANIFEST).exists():
            raise UserError(f"name one part of {name}, such as {path / 'train'}")
        if (path / MANIFEST).exists():
            return open_shards(path)
        if names_text(path):
            return Text(name, find_inputs([name], as_in_format_2))
        as_in_format_1 = as_in_format_2 and cfg.began_in_format == 1
        return open_foreign(path, cfg.token_dtype, read_labels=not as_in_format_1, read_masks=not as_in_format_2)


def _tokenizer(sources: list[TokenStream | Text], cfg: Settings, tokenizer_of_model: TokenizerOfModel) -> str:
    """Text takes the tokenizer that is set, or that of the other data, or the model's, or gpt2 as in prepare."""
    streams = [source for source in sources if isinstance(source, TokenStream)]
    if len(streams) == len(sources):
        return ""
    of_other_data = next((stream.vocabulary.name for stream in streams if stream.vocabulary), None)
    return cfg.tokenizer or of_other_data or tokenizer_of_model() or "gpt2"


def _tokens(key: str, source: TokenStream | Text, tokenizer: str, held_out: list[Input]) -> TokenStream:
    if isinstance(source, TokenStream):
        return source
    with _naming(key):
        return open_text(source.name, source.inputs, tokenizer, held_out)


def _without_copies(source: TokenStream, held_out: list[TokenStream]) -> TokenStream:
    copies = token_copies(source, held_out)
    if not copies:
        return source
    if len(copies) == len(source.by_file()):
        raise UserError(
            f"{TRAIN}: all of {source.name} is validation data too: name other data, or set validset_path=null"
        )
    rest = source.without(copies)
    rest.left_out = [*source.left_out, *map(str, copies)]
    return rest
