"""usage: kilnlm export MODEL --out DIR [--architecture NAME] [key=value ...]

Write a run's or a checkpoint's model and tokenizer in the form that stock transformers loads.
weights=ema writes the moving average."""

import dataclasses
import os
import tempfile
from pathlib import Path

from absl import flags

from kilnlm import files
from kilnlm.cli import parse_model_command
from kilnlm.config import read_arguments
from kilnlm.messages import UserError, notice
from kilnlm.tokenization import located


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_string("out", None, "the folder to write, which must be new or empty", flag_values=values)
    flags.DEFINE_string("architecture", None, "write it even where other programs would differ", flag_values=values)
    name, overrides = parse_model_command(values, argv, __doc__)
    if not values.out:
        raise UserError("export needs --out DIR")
    out = Path(os.path.realpath(files.user_path(values.out)))
    if any(path.is_symlink() for path in (out, *out.parents)):
        raise UserError(f"{values.out} is a loop of links: choose another --out")
    if out.exists() and (not out.is_dir() or os.listdir(out)):
        raise UserError(f"{values.out} exists and is not empty: choose another --out")

    from kilnlm.transfer.exporting import write_export
    from kilnlm.transfer.load import open_with_values

    source = open_with_values(name, read_arguments(overrides))
    if source.vocabulary:
        source = dataclasses.replace(source, vocabulary=located(source.vocabulary))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        model, has_tokenizer = write_export(source, partial := Path(scratch, "model"), values.architecture)
        for path in partial.iterdir():
            if path.is_file():
                path.chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask.
            files.sync(path)
        files.rename(partial, out)
    if not has_tokenizer:
        notice(
            "warning: no tokenizer was written. If it has a Hugging Face form and the data named none, set tokenizer"
        )
    print(f"{values.out}: {type(model).__name__}, {model.num_parameters():,} parameters")
