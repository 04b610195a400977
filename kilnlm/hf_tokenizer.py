"""Hugging Face tokenizers: loading them, a checksum of their behaviour, and decoding to exact bytes."""

import functools
import hashlib
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken

from kilnlm import files
from kilnlm.messages import UserError, did_you_mean, first_line, import_extra
from kilnlm.vocabulary import Tokenizer, Vocabulary, byte_letters

# Hugging Face's gpt2 and an exported `bytes` give the ids of the built-in ones, so they may be mixed.
BUILT_IN_PIECES = {"9f8411c44d54eb39": "gpt2", "a1d7c30a2508f9f8": "bytes"}
BUILT_IN_CONTENTS = {"510a3bda0c555a01": "gpt2", "e9bd20ff7c162d7c": "bytes"}
CONFIG = "tokenizer_config.json"
USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]")
PRIVATE_USE = 0x10FE00  # the first of 256 private-use characters that stand for single bytes


def load_hf_tokenizer(name: str) -> Tokenizer:
    transformers = import_extra("transformers", f"the tokenizer {name}, which is none of tiktoken's,")
    path = files.user_path(name)
    if path.name == "tokenizer.json" and path.with_name(CONFIG).is_file():
        path = path.parent
    source = str(path.resolve()) if path.exists() else name
    try:
        if path.is_file():
            tokenizer = _from_one_file(transformers, source)
        else:
            tokenizer = _loader(transformers, path).from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        guess = did_you_mean(name, ["bytes", *tiktoken.list_encoding_names()]) if "/" not in name else ""
        raise UserError(f"cannot load the tokenizer {name}: {first_line(error)} {guess}".strip()) from None
    ids = tokenizer.get_vocab()
    eot = next(filter(None, (tokenizer.eos_token, tokenizer.sep_token, tokenizer.bos_token)), None)
    if eot is None or set(ids) <= set(tokenizer.all_special_tokens):
        raise UserError(f"the tokenizer {name} has no {'vocabulary' if eot else 'end-of-text token'}")

    def encode(text: str) -> np.ndarray:
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        encoded = np.array(tokenizer.encode(text, **options), np.uint32)
        # In T5 and others the end-of-text token is also an ordinary piece. Split it, so that it ends no document.
        if eot in text and len(eot) > 1 and ids[eot] in encoded:
            parts = re.split(f"(?<={re.escape(eot[0])})(?={re.escape(eot[1:])})", text)
            return np.concatenate([encode(part) for part in parts])
        return encoded

    # An encoder's tokenizer puts CLS before a text, which is not a language model's start token.
    has_start = tokenizer.cls_token is None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    start_id = tokenizer.bos_token_id if has_start else None
    of_pieces = _checksum([sorted(ids.items()), eot])
    of_whole = _checksum([of_pieces, start_id, _rules(tokenizer, sorted(ids.values()))])
    vocabulary = Vocabulary(
        name=source,
        size=max(ids.values()) + 1,
        eot_id=ids[eot],
        digest=BUILT_IN_PIECES.get(of_pieces, of_pieces),
        start_id=start_id,
        contents=BUILT_IN_CONTENTS.get(of_whole, of_whole),
    )
    return Tokenizer(vocabulary, encode, functools.partial(_exact_bytes, tokenizer), tokenizer.save_pretrained)


def _from_one_file(transformers: Any, path: str) -> Any:
    """A tokenizer.json alone doesn't say which of its tokens ends a text, so one must have a usual name for that."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=path)
    ends = [token for token in USUAL_ENDS if token in tokenizer.get_added_vocab()]
    if len(ends) != 1:
        raise ValueError(f"it doesn't say which token ends a text: put a {CONFIG} with its eos_token beside it.")
    first = tokenizer.convert_ids_to_tokens(tokenizer.encode("a"))[:1]
    has_start = first != tokenizer.tokenize("a")[:1] and first != ["[CLS]"]
    tokenizer.eos_token, tokenizer.bos_token = ends[0], first[0] if has_start else None
    return tokenizer


def _loader(transformers: Any, folder: Path) -> Any:
    """Beside some models, such as an exported Qwen3.5, AutoTokenizer would replace a generic tokenizer's rules."""
    config = folder / CONFIG
    if config.is_file() and json.loads(config.read_bytes()).get("tokenizer_class") == "PreTrainedTokenizerFast":
        return transformers.PreTrainedTokenizerFast
    return transformers.AutoTokenizer


def _checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _rules(tokenizer: Any, ids: list[int]) -> object:
    """Everything that decides how text is encoded and decoded, in a form that survives saving and loading."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        # A tokenizer written in Python has its rules in its files. Encoding all its pieces reveals its options.
        with tempfile.TemporaryDirectory() as folder:
            saved = [files.sha256(Path(name)) for name in tokenizer.save_vocabulary(folder)]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        return saved, tokenizer.encode(text + text.upper(), add_special_tokens=False, verbose=False)
    backend = tokenizer.backend_tokenizer
    # Saving can change the last bit of a piece's score, so scores are rounded to float32.
    parts = json.loads(backend.to_str(), parse_float=lambda text: float(np.float32(text)))
    # Special tokens are never looked for in a text, and the post-processor only adds them.
    added = [token for token in parts["added_tokens"] if not token["special"]]
    steps = [_options_in_use(parts[name]) for name in ("normalizer", "pre_tokenizer", "model")]
    return steps, added, backend.decode(ids, skip_special_tokens=False)


def _options_in_use(step: Any) -> Any:
    """Drop unused options, which versions of `tokenizers` write differently, and options that affect only offsets."""
    if not isinstance(step, dict):
        return step
    options = {key: value for key, value in step.items() if value and key != "trim_offsets"}
    for key in options.keys() & {"normalizers", "pretokenizers"}:
        options[key] = [_options_in_use(inner) for inner in options[key]]
    return options


def _exact_bytes(tokenizer: Any, ids: Sequence[int]) -> bytes:
    """Decode to bytes. The tokenizer's own decoder would turn a character that is cut in two into U+FFFD."""
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if "\ufffd" not in text and "\u2581" not in text:
        return text.encode()
    pieces, letters = tokenizer.convert_ids_to_tokens(list(ids)), byte_letters()
    is_byte_level = tokenizer.convert_tokens_to_string(["a", "\u0120"]) == "a "
    if is_byte_level:
        added = tokenizer.get_added_vocab()
        return b"".join(
            piece.encode() if piece in added else bytes(map(letters.__getitem__, piece)) for piece in pieces
        )
    # A piece that stands for one byte goes through the decoder as a private-use character.
    marked = [chr(PRIVATE_USE + int(p[3:5], 16)) if re.fullmatch("<0x[0-9A-F]{2}>", p) else p for p in pieces]
    chars = tokenizer.convert_tokens_to_string(marked)
    raw = b"".join(bytes([ord(c) - PRIVATE_USE]) if 0 <= ord(c) - PRIVATE_USE < 256 else c.encode() for c in chars)
    return raw.replace("\u2581".encode(), b" ")
