"""usage: kilnlm eval MODEL [--all] [key=value ...]

Print the validation loss, perplexity, bits per byte, next-token accuracy and the scores of eval_tasks as one JSON
line. MODEL is a run folder, a checkpoint, or a Hugging Face name or folder. torchrun's processes share the work.

Keys: validset_path, valid_tokens, eval_tasks, seq_len, intra_doc_masking, separator_id, token_dtype and dtype, which
default to the run's; weights=ema, plugins, allow_changed_plugins, micro_batch_size, device, tokenizer,
trust_remote_code and import_packages."""

import dataclasses
import functools
import json
import math
from pathlib import Path
from typing import Any

from absl import flags

from kilnlm.cli import parse_model_command, take_plugins
from kilnlm.corpus.datasets import Datasets, open_validation
from kilnlm.experiment.checkpoint_folder import checkpoint_path, checkpoint_steps
from kilnlm.experiment.identity import changed_scores, match_code
from kilnlm.experiment.record import DataFacts, Record, checksum, score_checksums
from kilnlm.experiment.run_files import read_evals, read_summary, write_evals
from kilnlm.experiment.run_log import perplexity
from kilnlm.experiment.runs import read_runs
from kilnlm.inference.scoring import Scores
from kilnlm.inference.tasks import check_scorable, is_file_task, open_tasks
from kilnlm.messages import RunError, UserError, is_rank_zero, notice
from kilnlm.settings.plugins import LOADED, code_of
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
BATCH_TOKENS = 2048  # Accuracy needs the logits whole, so batches are small.


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_bool("all", False, "score every checkpoint below MODEL, for `kilnlm report`", flag_values=values)
    name, overrides = parse_model_command(values, argv, __doc__)

    from kilnlm.transfer.source import open_with_overrides
    from torch_utils import destroy_ddp, explain_failures, pytorch_setup

    world, tasks_of = None, functools.cache(open_tasks)
    given = {text.partition("=")[0].strip().lower() for text in overrides}
    for run, path, own_plugins in _checkpoints(name, overrides) if values.all else [(None, name, overrides)]:
        source = open_with_overrides(path, own_plugins, KEYS)
        cfg = source.settings
        tasks = tasks_of(cfg.eval_tasks if "eval_tasks" in given else _own_tasks(source))
        if "micro_batch_size" not in given:
            cfg = cfg.replace(micro_batch_size=math.ceil(BATCH_TOKENS / cfg.seq_len))
        datasets = _inputs(source, tasks)
        scored = _checksums(source, datasets, tasks, given)
        world = world or pytorch_setup(cfg)
        if "dtype" not in given:
            world = dataclasses.replace(world, dtype=_own_dtype(source, world.device))
        with explain_failures():
            scores = _score(source, cfg, datasets, tasks, world)
        if world.rank == 0:
            facts = {"seq_len": cfg.seq_len, "scored": " ".join(f"{key}={value}" for key, value in scored.items())}
            print(json.dumps(({"model": path} if run else {}) | scores | facts), flush=True)
            if run:
                _keep(run, source, scores, scored)
    destroy_ddp()


def _checkpoints(name: str, overrides: list[str]) -> list[tuple[Path | None, str, list[str]]]:
    """Each with its run, and with the overrides that are for that run."""
    runs = read_runs(name)
    steps = {run.path: checkpoint_steps(run.path) for run in runs}
    if not any(steps.values()):
        raise UserError(f"--all takes a folder of runs with checkpoints, and {name} has none")
    if (bare := [str(path) for path in steps if not steps[path]]) and is_rank_zero():
        notice(f"note: left out, as they have no checkpoint: {', '.join(bare)}")
    plugins, others = take_plugins(overrides)
    named = {f"plugins={one}": LOADED[one] for one in listed(plugins)}
    found: list[tuple[Path | None, str, list[str]]] = []
    for run in runs:
        matches = match_code(Record.from_json(run.summary), run.path, named)
        own = [match for recorded, match in matches.items() if recorded.startswith("plugins=")]
        theirs = [one.removeprefix("plugins=") for one in (filter(None, own) if all(own) else named)]
        arguments = [*others, f"plugins={','.join(theirs)}"]
        found += [(run.path, str(checkpoint_path(run.path, step)), arguments) for step in steps[run.path]]
    return found


def _own_dtype(source: Any, device: Any) -> Any:
    """The precision that the run was validated in, or float32 on another kind of device that lacks it."""
    import torch

    from kilnlm.transfer.source import run_of
    from torch_utils import best_dtype

    best = best_dtype(device)
    if not source.checkpoint or source.checkpoint.reader:
        return best
    hardware = (read_summary(run_of(source.checkpoint)) or {}).get("hardware", {})
    name = source.checkpoint.record.settings.dtype
    dtype = getattr(torch, hardware.get("dtype", "") if name == "auto" else name, best)
    same_kind = str(hardware.get("device")).lower().startswith(device.type)
    return dtype if dtype == best or same_kind or device.type == "cuda" else torch.float32


def _checksums(source: Any, datasets: Datasets | None, tasks: list[Any], given: set[str]) -> dict[str, str]:
    """As a run's identity has them. Files that the run named must still hold what they did."""
    record = source.checkpoint and source.checkpoint.record
    tokenizer = (record and record.data.tokenizer) or (source.vocabulary and source.vocabulary.to_json())
    digests = {f"task/{name}": digest for task in tasks for name, digest in task.digests.items()}
    facts = DataFacts({}, 0, 0, tokenizer, scored=digests)
    facts = datasets.with_digests(facts) if datasets else facts
    for name in changed_scores(record, facts, record.settings) if record else ():
        key = "eval_tasks" if name.startswith("task/") else "validset_path"
        if not given & {key, "token_dtype", "seq_len"}:
            raise UserError(
                f"what {key} names has changed since {source.name} was scored on it: "
                f"set {key}, to the old one's place or to score the new one"
            )
    checksums = score_checksums(facts, source.settings)
    if source.other_code:
        code = [plugin.checksum for plugin in code_of(source.settings).values()]
        return {name: checksum(value, code) for name, value in checksums.items()}
    return checksums


def _own_tasks(source: Any) -> str:
    """The run's files. lm-eval runs a task's code, so its tasks must be named again."""
    names = listed(source.checkpoint.record.settings.eval_tasks) if source.checkpoint else []
    if theirs := [name for name in names if not is_file_task(name)]:
        notice(f"note: to score {', '.join(theirs)} as the run did, set eval_tasks")
    return ",".join(filter(is_file_task, names))


def _inputs(source: Any, tasks: list[Any]) -> Datasets | None:
    if tasks and not source.vocabulary:
        raise UserError(f"eval_tasks needs to tokenize, and {source.name} doesn't name its tokenizer: set tokenizer")
    if tasks:
        check_scorable(tasks, source.tokenizer(), source.settings)
    if source.settings.validset_path:
        datasets = open_validation(source.settings, source.vocabulary)
        source.check_tokenizer_of(datasets.vocabulary, ", ".join(stream.name for stream in datasets.held_out))
        return datasets
    if not tasks:
        raise UserError(
            f"{source.name} names no validation data: set validset_path to a folder that `kilnlm prepare` wrote, "
            "or eval_tasks"
        )
    return None


def _score(source: Any, cfg: Any, datasets: Datasets | None, tasks: list[Any], world: Any) -> Scores:
    import torch
    import torch.nn.functional as F

    from data import ValidLoader
    from kilnlm.inference.likelihood import Scorer
    from kilnlm.layers.loss import IGNORE
    from torch_utils import all_sum

    model = source.load().to(world.device)

    @torch.no_grad()
    def on_one_set(one: Datasets) -> dict[str, Any]:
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
        return one.valid_metrics(total / tokens, cfg) | more

    scores: Scores = dict(datasets.on_each_set(on_one_set)) if datasets else {}
    for task in tasks:
        scores |= task.score(Scorer(model, source.tokenizer(), cfg.seq_len, world))
    return scores


def _keep(run: Path, source: Any, scores: Scores, checksums: dict[str, str]) -> None:
    """Its valid/ becomes eval/, since it may have read other tokens than the run's own validation."""

    def renamed(name: str) -> str:
        return "eval" + name.removeprefix("valid") if name.startswith("valid") else name

    progress, prefix = source.checkpoint.progress, "ema_" if source.ema else ""
    scored = {renamed(name): value for name, value in checksums.items()}
    new = {}
    for key, value in scores.items():
        name, _, metric = key.rpartition("/")
        if name:
            new[f"{renamed(name)}/{prefix}{metric}"] = value
    rows = {row["step"]: row for row in read_evals(run)}
    old = rows.get(progress.step, {"scores": {}, "scored": {}})
    outdated = {name for name in scored if scored[name] != old["scored"].get(name)}
    kept = {key: value for key, value in old["scores"].items() if key.rpartition("/")[0] not in outdated}
    rows[progress.step] = {"step": progress.step, "tokens": progress.tokens_seen}
    rows[progress.step] |= {"scores": kept | new, "scored": old["scored"] | scored}
    write_evals(run, [rows[step] for step in sorted(rows)])
