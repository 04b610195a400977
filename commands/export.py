"""usage: kilnlm export MODEL --out DIR [key=value ...]

Write a run's or a checkpoint's model and tokenizer in the form that stock transformers loads."""

import os
import tempfile
from pathlib import Path

from absl import flags

from experiment.cli import parse_model_command
from support import files
from support.messages import UserError, notice


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_string("out", None, "the folder to write, which must be new or empty", flag_values=values)
    name, overrides = parse_model_command(values, argv, __doc__)
    if not values.out:
        raise UserError("export needs --out DIR")
    out = Path(values.out).expanduser().resolve()
    if out.exists() and (not out.is_dir() or os.listdir(out)):
        raise UserError(f"{values.out} exists and is not empty: choose another --out")

    from transfer.source import open_with_overrides
    from transfer.stock import stock_model, stock_tokenizer

    source = open_with_overrides(name, overrides)
    model = stock_model(source.load(), source.vocabulary.eot_id if source.vocabulary else None)
    tokenizer = stock_tokenizer(source.vocabulary) if source.vocabulary else None
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        model.save_pretrained(partial := Path(scratch, "model"))
        if tokenizer is not None:
            tokenizer.save_pretrained(partial)
        for path in partial.iterdir():
            files.sync(path)
        files.rename(partial, out)
    if tokenizer is None:
        notice(
            "warning: no tokenizer was written. If it has a Hugging Face form and the data named none, set tokenizer"
        )
    print(f"{values.out}: {type(model).__name__}, {model.num_parameters():,} parameters")
