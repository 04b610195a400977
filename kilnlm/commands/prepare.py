"""usage: kilnlm prepare INPUT... --out DIR [--tokenizer gpt2] [--text_field text] [--valid_fraction F]

Turn text into token shards in DIR/train and DIR/valid. An INPUT is a file, folder or glob of text,
JSONL, Parquet or Arrow, a `datasets` folder, or a data set on the hub (owner/name[:config]).
The tokenizer may be any of tiktoken's or Hugging Face's. If prepare is interrupted, the same command continues it."""

import dataclasses

from absl import flags

from kilnlm import files
from kilnlm.cli import parse_flags, take_plugins
from kilnlm.corpus.prepare.bpe import LARGEST, SMALLEST, train_tokenizer
from kilnlm.corpus.prepare.inputs import find_inputs
from kilnlm.corpus.prepare.preparation import Recipe, prepare
from kilnlm.corpus.prepare.readers import MASKS, column_names
from kilnlm.corpus.shards import MANIFEST, read_manifest
from kilnlm.isolation import usable_cores
from kilnlm.messages import UserError
from kilnlm.settings import number


def main(argv: list[str]) -> None:
    cores = usable_cores()
    values = flags.FlagValues()
    flags.DEFINE_string("out", None, "the folder to write", flag_values=values)
    flags.DEFINE_string("tokenizer", "gpt2", "bytes, gpt2 (default), or another's name or folder", flag_values=values)
    flags.DEFINE_integer("train_tokenizer", None, "train a BPE of this many ids", SMALLEST, LARGEST, flag_values=values)
    flags.DEFINE_string("text_field", "text", "the field of a record to read (default: text)", flag_values=values)
    flags.DEFINE_float("valid_fraction", 0.01, "the share to hold out; 0 for none (default: 0.01)", flag_values=values)
    flags.DEFINE_string("max_tokens", None, "stop after so many tokens, such as 1e9", flag_values=values)
    flags.DEFINE_bool("skip_bad_records", False, "leave out and count what can't be read", flag_values=values)
    flags.DEFINE_integer("workers", cores, "processes (default: all cores)", lower_bound=1, flag_values=values)
    arguments = take_plugins(parse_flags(values, argv, __doc__))
    if not arguments or not values.out:
        raise UserError("prepare needs at least one input, and --out DIR (see --help)")
    if not 0 <= values.valid_fraction < 1:
        raise UserError(f"--valid_fraction takes a share of at least 0 and below 1, not {values.valid_fraction}")

    out = files.user_path(values.out)
    inputs = find_inputs(arguments)
    columns = column_names(inputs)
    scoring = sorted(columns & {"labels", *MASKS} - {"attention_mask"})
    if "input_ids" in columns and scoring and not values["text_field"].present:
        raise UserError(
            f"these inputs have input_ids and {scoring[0]}, which prepare would drop: name them in trainset_path to "
            "train on those, or give --text_field to tokenize their text"
        )
    recipe = Recipe(values.tokenizer, values.text_field, values.valid_fraction, _parse_max_tokens(values.max_tokens))
    if values.train_tokenizer:
        if values["tokenizer"].present:
            raise UserError("--tokenizer names a tokenizer and --train_tokenizer makes one: keep one of them")
        trained = train_tokenizer(inputs, values.train_tokenizer, recipe, values.skip_bad_records, out)
        recipe = dataclasses.replace(recipe, tokenizer=str(trained))
    prepare(inputs, recipe, out, values.workers, values.skip_bad_records)

    made_from = read_manifest(out / "train")["made_from"]
    skipped = f", {made_from['n_skipped']:,} bad record(s) skipped" if made_from["n_skipped"] else ""
    print(f"{made_from['n_documents']:,} document(s){skipped}; held out: {made_from['held_out']}")
    for part in (out / "train", out / "valid"):
        if (part / MANIFEST).exists():
            manifest = read_manifest(part)
            print(f"{part}: {manifest['n_tokens']:,} tokens from {manifest['n_bytes']:,} bytes")


def _parse_max_tokens(text: str | None) -> int | None:
    if text is None:
        return None
    try:
        value = number(text)
        if value >= 1 and value == int(value):
            return int(value)
    except ValueError:
        pass
    raise UserError(f"--max_tokens takes a whole number of at least 1, such as 1e9, not {text!r}")
