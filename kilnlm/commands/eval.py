"""usage: kilnlm eval MODEL [--all] [key=value ...]

Print the validation loss, perplexity, bits per byte, next-token accuracy and the scores of eval_tasks as one JSON
line. MODEL is a run folder, a checkpoint, or a Hugging Face name or folder. torchrun's processes share the work.

Keys: validset_path, valid_tokens, eval_tasks, seq_len, intra_doc_masking, separator_id, token_dtype and dtype, which
default to the run's; weights=ema, plugins, allow_changed_plugins, micro_batch_size, device, tokenizer,
trust_remote_code and import_packages."""

import json
from pathlib import Path

from absl import flags

from kilnlm.cli import parse_model_command
from kilnlm.config import read_arguments
from kilnlm.messages import UserError, is_rank_zero, notice
from kilnlm.run_folder import checkpoint_path, checkpoint_steps, read_runs

KEYS = (
    "validset_path",
    "valid_tokens",
    "seq_len",
    "intra_doc_masking",
    "separator_id",
    "token_dtype",
    "dtype",
    "micro_batch_size",
    "eval_tasks",
)


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_bool("all", False, "score every checkpoint below MODEL, for `kilnlm report`", flag_values=values)
    name, overrides = parse_model_command(values, argv, __doc__)

    from kilnlm.transfer.evaluation import Evaluator, keep_scores
    from kilnlm.transfer.load import open_with_values
    from torch_utils import destroy_ddp

    settings = read_arguments(overrides)
    evaluator = Evaluator(given_keys=set(settings))
    for run, path in _all_checkpoints(name) if values.all else [(None, name)]:
        source = open_with_values(path, settings, KEYS)
        scores, checksums = evaluator.score(source)
        if is_rank_zero():
            scored = " ".join(f"{key}={value}" for key, value in checksums.items())
            line = scores | {"seq_len": source.settings.seq_len, "scored": scored}
            print(json.dumps({"model": path} | line if run else line), flush=True)
            if run:
                keep_scores(run, source, scores, checksums)
    destroy_ddp()


def _all_checkpoints(folder: str) -> list[tuple[Path | None, str]]:
    """Each checkpoint below the folder, with its run."""
    runs = read_runs(folder)
    without = [str(run.path) for run in runs if not checkpoint_steps(run.path)]
    if len(without) == len(runs):
        raise UserError(f"--all takes a folder of runs with checkpoints, and {folder} has none")
    if without:
        notice(f"note: left out, as they have no checkpoint: {', '.join(without)}")
    return [(run.path, str(checkpoint_path(run.path, step))) for run in runs for step in checkpoint_steps(run.path)]
