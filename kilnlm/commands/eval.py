"""usage: kilnlm eval MODEL [--all] [key=value ...]

Print the validation loss, perplexity, bits per byte, next-token accuracy and the scores of eval_tasks as one JSON
line. MODEL is a run folder, a checkpoint, or a Hugging Face name or folder. torchrun's processes share the work.

Keys: validset_path, valid_tokens, eval_tasks, seq_len, intra_doc_masking, separator_id, token_dtype and dtype, which
default to the run's; weights=ema, plugins, allow_changed_plugins, micro_batch_size, device, tokenizer,
trust_remote_code and import_packages."""

import json
from pathlib import Path

from absl import flags

from kilnlm.cli import parse_model_command, take_plugins
from kilnlm.experiment.checkpoint_folder import checkpoint_path, checkpoint_steps
from kilnlm.experiment.identity import match_code
from kilnlm.experiment.record import Record
from kilnlm.experiment.runs import Run, read_runs
from kilnlm.messages import UserError, is_rank_zero, notice
from kilnlm.settings.plugins import LOADED
from kilnlm.settings.registry import listed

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
    from kilnlm.transfer.source import open_with_overrides
    from torch_utils import destroy_ddp

    evaluator = Evaluator(given_keys={text.partition("=")[0].strip().lower() for text in overrides})
    models = _all_checkpoints(name, overrides) if values.all else [(None, name, overrides)]
    for run, path, own_overrides in models:
        source = open_with_overrides(path, own_overrides, KEYS)
        scores, checksums = evaluator.score(source)
        if is_rank_zero():
            scored = " ".join(f"{key}={value}" for key, value in checksums.items())
            line = scores | {"seq_len": source.settings.seq_len, "scored": scored}
            print(json.dumps({"model": path} | line if run else line), flush=True)
            if run:
                keep_scores(run, source, scores, checksums)
    destroy_ddp()


def _all_checkpoints(folder: str, overrides: list[str]) -> list[tuple[Path | None, str, list[str]]]:
    """Each checkpoint below the folder, as its run, its path and the overrides to open it with."""
    runs = read_runs(folder)
    without = [str(run.path) for run in runs if not checkpoint_steps(run.path)]
    if len(without) == len(runs):
        raise UserError(f"--all takes a folder of runs with checkpoints, and {folder} has none")
    if without:
        notice(f"note: left out, as they have no checkpoint: {', '.join(without)}")
    plugins, others = take_plugins(overrides)
    found: list[tuple[Path | None, str, list[str]]] = []
    for run in runs:
        own_overrides = [*others, f"plugins={','.join(_plugins_of(run, listed(plugins)))}"]
        for step in checkpoint_steps(run.path):
            found.append((run.path, str(checkpoint_path(run.path, step)), own_overrides))
    return found


def _plugins_of(run: Run, named: list[str]) -> list[str]:
    """Those of the named plugins that the run was trained with. If one of its own is missing or changed, all."""
    loaded = {f"plugins={name}": LOADED[name] for name in named}
    matches = match_code(Record.from_json(run.summary), run.path, loaded)
    own = [match for recorded, match in matches.items() if recorded.startswith("plugins=")]
    return [match.removeprefix("plugins=") for match in own if match] if all(own) else named
