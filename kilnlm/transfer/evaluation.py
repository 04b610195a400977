"""The work of `kilnlm eval`: score a saved model on validation sets and tasks, and keep the scores with its run."""

import dataclasses
import functools
import math
from pathlib import Path

import torch

from kilnlm.corpus.datasets import Datasets, open_validation
from kilnlm.files import checksum
from kilnlm.identity import DataFacts, code_of, is_score, validated_objective
from kilnlm.inference.likelihood import Scorer
from kilnlm.inference.scoring import Scores
from kilnlm.inference.tasks import Task, check_scorable, is_file_task, open_tasks
from kilnlm.inference.validation import validation_metrics
from kilnlm.log import perplexity
from kilnlm.messages import Diverged, RunError, UserError, notice
from kilnlm.plugins import listed
from kilnlm.run_folder import read_evals, read_summary, write_evals
from kilnlm.transfer.load import Source, run_of
from torch_utils import World, best_dtype, explain_failures, pytorch_setup

BATCH_TOKENS = 2048  # Some models compute all logits of a batch at once, so batches are small.


class Evaluator:
    """Scores one model after another, and opens their tasks and starts the processes only once."""

    def __init__(self, given_keys: set[str]) -> None:
        self.given_keys = given_keys  # The settings on the command line. The others default to the run's.
        self._open_tasks = functools.cache(open_tasks)
        self._world: World | None = None

    def score(self, source: Source) -> tuple[Scores, dict[str, str]]:
        """The model's scores, and a checksum of each validation set and task that it was scored on."""
        cfg = source.settings
        if "micro_batch_size" in self.given_keys and cfg.micro_batch_size == "auto":
            raise UserError("micro_batch_size=auto is for training: give a number, or leave it out")
        tasks = self._open_tasks(cfg.eval_tasks if "eval_tasks" in self.given_keys else _tasks_of_run(source))
        if tasks:
            if not source.vocabulary:
                raise UserError(
                    f"eval_tasks needs to tokenize, and {source.name} doesn't name its tokenizer: set tokenizer"
                )
            check_scorable(tasks, source.tokenizer(), cfg)
        elif not cfg.validset_path:
            raise UserError(
                f"{source.name} names no validation data: set validset_path to a folder that `kilnlm prepare` wrote, "
                "or eval_tasks"
            )
        datasets = self._open_validation(source) if cfg.validset_path else None
        checksums = self._checksums(source, datasets, tasks)

        world = self._world = self._world or pytorch_setup(cfg)
        if "dtype" not in self.given_keys:
            world = dataclasses.replace(world, dtype=_dtype_of_run(source, world.device))
        scores: Scores = {}
        with explain_failures():
            model = source.load().to(world.device)
            if datasets:
                scores |= self._validate(model, source, datasets, world)
            for task in tasks:
                scores |= task.score(Scorer(model, source.tokenizer(), cfg.seq_len, world))
        return scores, checksums

    def _open_validation(self, source: Source) -> Datasets:
        datasets = open_validation(source.settings, source.vocabulary)
        # A run's own validation files need not name their tokenizer, since the run was given it along with them.
        if datasets.vocabulary or "validset_path" in self.given_keys:
            source.check_tokenizer_of(datasets.vocabulary, ", ".join(stream.name for stream in datasets.held_out))
        return datasets

    def _validate(self, model: torch.nn.Module, source: Source, datasets: Datasets, world: World) -> Scores:
        cfg = source.settings
        rows = cfg.micro_batch_size if "micro_batch_size" in self.given_keys else math.ceil(BATCH_TOKENS / cfg.seq_len)
        cfg = cfg.replace(micro_batch_size=rows, batch_size=rows * world.size)
        try:
            metrics = validation_metrics(model, datasets, cfg, world, detailed=True)
        except Diverged as error:
            raise RunError(f"{str(error).removeprefix('diverged: ')}: try dtype=float32") from None
        scores: Scores = {}
        for key, value in metrics.items():
            scores[key] = value
            if key.endswith("/loss") and model.causal:
                scores[key.removesuffix("loss") + "ppl"] = perplexity(value)
        return scores

    def _checksums(self, source: Source, datasets: Datasets | None, tasks: list[Task]) -> dict[str, str]:
        """The same checksums as in a run's identity. Files that the run named must still hold what they did."""
        record = source.checkpoint.record if source.checkpoint else None
        tokenizer = (record and record.data.tokenizer) or source.vocabulary
        of_tasks = {f"task/{name}": checksum for task in tasks for name, checksum in task.checksums.items()}
        facts = DataFacts({}, 0, 0, tokenizer, scored=of_tasks, objective=validated_objective(source.settings))
        if datasets:
            facts = datasets.with_checksums(facts)
        changes = record.replace(data=facts).changes_since(record) if record else {}
        for name in (name for name, checksums in changes.items() if is_score(name) and all(checksums)):
            key = "eval_tasks" if name.startswith("task/") else "validset_path"
            if self.given_keys.isdisjoint({key, "token_dtype", "seq_len"}):
                raise UserError(
                    f"what {key} names has changed since {source.name} was scored on it: "
                    f"set {key}, to the old one's place or to score the new one"
                )
        checksums = facts.score_checksums(source.settings)
        if source.other_code:  # Scores under changed code must not pass for those of the run's own code.
            code = [plugin.checksum for plugin in code_of(source.settings).values()]
            return {name: checksum(value, code) for name, value in checksums.items()}
        return checksums


def keep_scores(run: Path, source: Source, scores: Scores, checksums: dict[str, str]) -> None:
    """Add a checkpoint's scores to its run's evals.json. Earlier scores on other contents of a set are dropped.

    valid/ is stored as eval/, since these may be other tokens than the run's own validation read.
    """

    def stored_name(name: str) -> str:
        return "eval" + name.removeprefix("valid") if name.startswith("valid") else name

    assert source.checkpoint
    progress, prefix = source.checkpoint.progress, "ema_" if source.ema else ""
    scored = {stored_name(name): value for name, value in checksums.items()}
    rows = {row["step"]: row for row in read_evals(run)}
    old = rows.get(progress.step, {"scores": {}, "scored": {}})
    outdated = {name for name in scored if scored[name] != old["scored"].get(name)}
    kept = {key: value for key, value in old["scores"].items() if key.rpartition("/")[0] not in outdated}
    for key, value in scores.items():
        name, _, metric = key.rpartition("/")
        if name:
            kept[f"{stored_name(name)}/{prefix}{metric}"] = value
    scored = old["scored"] | scored
    rows[progress.step] = {"step": progress.step, "tokens": progress.tokens_seen, "scores": kept, "scored": scored}
    write_evals(run, [rows[step] for step in sorted(rows)])


def _tasks_of_run(source: Source) -> str:
    """The run's tasks that are JSONL files. lm-eval runs a task's code, so its tasks must be named again."""
    names = listed(source.checkpoint.record.settings.eval_tasks) if source.checkpoint else []
    of_lm_eval = [name for name in names if not is_file_task(name)]
    if of_lm_eval:
        notice(f"note: to score {', '.join(of_lm_eval)} as the run did, set eval_tasks")
    return ",".join(filter(is_file_task, names))


def _dtype_of_run(source: Source, device: torch.device) -> torch.dtype:
    """The precision that the run was validated in, or float32 on another kind of device that lacks it."""
    best = best_dtype(device)
    if not source.checkpoint or source.checkpoint.is_plainlms:
        return best
    hardware = (read_summary(run_of(source.checkpoint)) or {}).get("hardware", {})
    name = source.checkpoint.record.settings.dtype
    dtype = getattr(torch, hardware.get("dtype", "") if name == "auto" else name, best)
    same_kind = str(hardware.get("device")).lower().startswith(device.type)
    return dtype if dtype == best or same_kind or device.type == "cuda" else torch.float32
