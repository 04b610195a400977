"""usage: kilnlm eval MODEL [--all] [key=value ...]

Print the validation loss, perplexity, bits per byte, next-token accuracy and the scores of eval_tasks as one JSON
line. MODEL is a run folder, a checkpoint, or a Hugging Face name or folder. torchrun's processes share the work.

Keys: validset_path, valid_tokens, eval_tasks, seq_len, intra_doc_masking, separator_id and token_dtype, which default
to the run's; plugins, micro_batch_size, dtype, device, tokenizer, trust_remote_code and import_packages."""

import dataclasses
import functools
import json
import math
from pathlib import Path
from typing import Any

from absl import flags

from corpus.datasets import Datasets, open_validation
from corpus.tokenizers import load_tokenizer
from experiment.checkpoint_folder import checkpoint_path, checkpoint_steps
from experiment.cli import parse_model_command
from experiment.run_files import read_evals, write_evals
from experiment.run_log import perplexity
from experiment.runs import read_runs
from inference.tasks import is_file_task, open_tasks
from settings.registry import listed
from support.messages import RunError, UserError, is_rank_zero, notice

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
BATCH_TOKENS = 2048  # Accuracy needs the logits whole, so batches are small.


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_bool("all", False, "score every checkpoint below MODEL, for `kilnlm report`", flag_values=values)
    name, overrides = parse_model_command(values, argv, __doc__)

    from torch_utils import destroy_ddp, explain_failures, pytorch_setup
    from transfer.source import open_with_overrides

    world, tasks_of = None, functools.cache(open_tasks)
    given = {text.partition("=")[0].strip().lower() for text in overrides}
    for run, path in _checkpoints(name) if values.all else [(None, name)]:
        source = open_with_overrides(path, overrides, KEYS)
        cfg, tasks = (
            source.settings,
            tasks_of(source.settings.eval_tasks if "eval_tasks" in given else _own_tasks(source)),
        )
        if "micro_batch_size" not in given:
            cfg = cfg.replace(micro_batch_size=math.ceil(BATCH_TOKENS / cfg.seq_len))
        datasets = _inputs(source, tasks)
        world = world or pytorch_setup(cfg)
        with explain_failures():
            scores = _score(source, cfg, datasets, tasks, world)
        if world.rank == 0:
            print(json.dumps(({"model": path} if run else {}) | scores | {"seq_len": cfg.seq_len}), flush=True)
            if run:
                _keep(run, source, scores, datasets, tasks)
    destroy_ddp()


def _checkpoints(name: str) -> list[tuple[Path | None, str]]:
    runs = {run.path: checkpoint_steps(run.path) for run in read_runs(name)}
    if not any(runs.values()):
        raise UserError(f"--all takes a folder of runs with checkpoints, and {name} has none")
    if (bare := [str(run) for run, steps in runs.items() if not steps]) and is_rank_zero():
        notice(f"warning: left out, as they have no checkpoint: {', '.join(bare)}")
    return [(run, str(checkpoint_path(run, step))) for run, steps in runs.items() for step in steps]


def _own_tasks(source: Any) -> str:
    """The run's files. lm-eval runs a task's code, so its tasks must be named again."""
    names = listed(source.checkpoint.record.settings.eval_tasks) if source.checkpoint else []
    if theirs := [name for name in names if not is_file_task(name)]:
        notice(f"note: to score {', '.join(theirs)} as the run did, set eval_tasks")
    return ",".join(filter(is_file_task, names))


def _inputs(source: Any, tasks: list[Any]) -> Datasets | None:
    if tasks and not source.vocabulary:
        raise UserError(f"eval_tasks needs to tokenize, and {source.name} doesn't name its tokenizer: set tokenizer")
    if source.settings.validset_path:
        datasets = open_validation(source.settings, source.vocabulary)
        source.check_fits(datasets.vocabulary, ", ".join(stream.name for stream in datasets.held_out))
        return datasets
    if not tasks:
        raise UserError(
            f"{source.name} names no validation data: set validset_path to a folder that `kilnlm prepare` wrote, "
            "or eval_tasks"
        )
    return None


def _score(source: Any, cfg: Any, datasets: Datasets | None, tasks: list[Any], world: Any) -> dict[str, float]:
    import torch
    import torch.nn.functional as F

    from data import ValidLoader
    from inference.likelihood import Scorer
    from layers.loss import IGNORE
    from torch_utils import all_sum

    model = source.load().to(world.device)

    @torch.no_grad()
    def on_one_set(one: Datasets) -> dict[str, float]:
        sums = [0.0, 0.0, 0.0]
        for batch in ValidLoader(one, dataclasses.replace(cfg, batch_size=cfg.micro_batch_size * world.size), world):
            with torch.autocast(world.device.type, world.dtype, enabled=world.dtype != torch.float32):
                logits = model.logits(*(x.to(world.device) for x in (batch.inputs, batch.positions) if x is not None))
            logits, targets = logits.float().flatten(0, 1), batch.targets.flatten().to(world.device)
            loss = F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")
            parts = (loss, (logits.argmax(-1) == targets).sum(), (targets != IGNORE).sum())
            sums = [total + part.item() for total, part in zip(sums, parts, strict=True)]
        total, hits, tokens = all_sum(list(sums), world)
        if not math.isfinite(total):
            raise RunError(f"the loss is {total}: try dtype=float32")
        more = {"valid/ppl": perplexity(total / tokens), "valid/accuracy": hits / tokens, "tokens": round(tokens)}
        return one.valid_metrics(total / tokens) | more

    scores = datasets.on_each_set(on_one_set) if datasets else {}
    for task in tasks:
        scores |= task.score(Scorer(model, load_tokenizer(source.vocabulary.name), cfg.seq_len, world))
    return scores


def _keep(run: Path, source: Any, scores: dict[str, float], datasets: Datasets | None, tasks: list[Any]) -> None:
    """Its valid/ becomes eval/, since it may have read other tokens than the run's own validation."""
    cfg, progress = source.settings, source.checkpoint.progress
    scored = {f"task/{task.name}": task.digest for task in tasks}
    if datasets and datasets.valid:
        streams = {"eval": datasets.valid} | {f"eval/{name}": stream for name, stream in datasets.named.items()}
        scored |= {k: f"{one.digest(of_ids=True)[:16]} {cfg.seq_len} {cfg.valid_tokens}" for k, one in streams.items()}
    new = {"eval" + key[5:] if key.startswith("valid/") else key: value for key, value in scores.items() if "/" in key}
    rows = {row["step"]: row for row in read_evals(run)}
    old = rows.get(progress.step, {"scores": {}, "scored": {}})
    kept = {key: value for key, value in old["scores"].items() if key.rpartition("/")[0] not in scored}
    rows[progress.step] = {"step": progress.step, "tokens": progress.tokens_seen}
    rows[progress.step] |= {"scores": kept | new, "scored": old["scored"] | scored}
    write_evals(run, [rows[step] for step in sorted(rows)])
