"""Turn the paths in trainset_path and validset_path into token streams.

The code for raw text and for other trainers' formats is imported only when a path names them.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kilnlm import files
from kilnlm.corpus.demo import DEMO_PATHS, open_demo
from kilnlm.corpus.paths import first_arrow_file, names_token_files, token_files
from kilnlm.corpus.shards import MANIFEST, open_shards
from kilnlm.corpus.stream import TokenStream
from kilnlm.messages import UserError
from kilnlm.settings import Settings

if TYPE_CHECKING:
    from kilnlm.corpus.prepare.inputs import Input

TRAIN, VALID = "trainset_path", "validset_path"
TokenizerOfModel = Callable[[], str | None]


@dataclass(frozen=True)
class Text:
    """A source of raw text, which is tokenized once the other sources have settled the tokenizer."""

    name: str
    inputs: list["Input"]


def open_sources(
    cfg: Settings, names: list[str], tokenizer_of_model: TokenizerOfModel
) -> tuple[list[TokenStream], list[TokenStream]]:
    """Open the training sources with these names, and the validation sets, which may not all be scored."""
    train = [_open(TRAIN, name, cfg) for name in names]
    valid_names = list(cfg.validset_path.values()) if isinstance(cfg.validset_path, dict) else [cfg.validset_path]
    is_scored = cfg.eval is not False or not names
    valid = []
    for name in filter(None, valid_names):
        if is_scored and names and cfg.validset_path in DEMO_PATHS and not set(names) & set(DEMO_PATHS):
            raise UserError("validset_path is still the demo's text: set it too, or eval=false")
        try:
            valid.append(_open(VALID, name, cfg))
        except UserError:
            # With eval=false the set needn't exist. If it does, it stays out of training, so `kilnlm eval` can use it.
            if is_scored:
                raise

    used = [*train, *valid] if is_scored else train
    tokenizer = _choose_tokenizer(used, cfg, tokenizer_of_model)
    held_out_text = [one for text in valid if isinstance(text, Text) for one in text.inputs]
    sources = [_tokenized(TRAIN, source, tokenizer, held_out_text) for source in train]
    held_out = [_tokenized(VALID, one, tokenizer, []) for one in valid if is_scored or isinstance(one, TokenStream)]
    return sources, held_out


@contextlib.contextmanager
def _errors_of(key: str) -> Iterator[None]:
    """Start the message of any error with the setting's name."""
    try:
        yield
    except (UserError, OSError) as error:
        raise UserError(f"{key}: {error}") from None


def _open(key: str, name: str, cfg: Settings) -> TokenStream | Text:
    if name in DEMO_PATHS:
        return open_demo(name)
    with _errors_of(key):
        path = files.user_path(name)
        if (path / "train" / MANIFEST).exists():
            raise UserError(f"name one part of {name}, such as {path / 'train'}")
        if (path / MANIFEST).exists():
            return open_shards(path)
        if not names_token_files(path):
            return _open_text_or_table(name, path)

        from kilnlm.corpus.foreign import open_foreign

        return open_foreign(path, cfg.token_dtype)


def _open_text_or_table(name: str, path: Path) -> TokenStream | Text:
    """A table with input_ids is read as tokens, even if it has the text too."""
    from kilnlm.corpus.prepare.inputs import Input, find_inputs
    from kilnlm.corpus.prepare.readers import column_names

    arrow_file = first_arrow_file(path)
    if arrow_file and "input_ids" in column_names([Input(str(arrow_file), "arrow")]):
        inputs = [Input(str(file), "arrow") for file in token_files(path)]
    else:
        inputs = find_inputs([name])
        if "input_ids" not in column_names(inputs):
            return Text(name, inputs)
    if text := next((source for source in inputs if source.kind == "text"), None):
        raise UserError(f"{name} has tables of tokens beside the text {text.name}: choose one kind with a glob")

    from kilnlm.corpus.tables import open_table

    return open_table(str(path), inputs)


def _choose_tokenizer(sources: list[TokenStream | Text], cfg: Settings, tokenizer_of_model: TokenizerOfModel) -> str:
    """Choose the tokenizer for raw text: the setting, then that of the other data, then the model's, then gpt2."""
    streams = [source for source in sources if isinstance(source, TokenStream)]
    if len(streams) == len(sources):
        return ""
    of_other_data = next((stream.vocabulary.name for stream in streams if stream.vocabulary), None)
    return cfg.tokenizer or of_other_data or tokenizer_of_model() or "gpt2"


def _tokenized(key: str, source: TokenStream | Text, tokenizer: str, held_out: list["Input"]) -> TokenStream:
    if isinstance(source, TokenStream):
        return source

    from kilnlm.corpus.prepare.text_cache import open_text

    with _errors_of(key):
        return open_text(source.name, source.inputs, tokenizer, held_out)
