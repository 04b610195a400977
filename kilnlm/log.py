"""Everything that a run records while it trains, except checkpoints.

That is metrics.jsonl, summary.json, config.yaml, plugins/, tokenizer/ and loss.png in its folder, its progress on the
terminal, and a copy of the metrics in Weights & Biases.
"""

import contextlib
import datetime
import hashlib
import json
import math
import os
import platform
import re
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from tqdm import tqdm

from kilnlm import files
from kilnlm.identity import CHECKSUM, CODE, KILNLM, Record, code_of, fingerprint, is_score
from kilnlm.messages import Diverged, Interrupted, UserError, is_rank_zero, notice
from kilnlm.resume import Start
from kilnlm.run_folder import (
    CONFIG,
    METRICS,
    PLOT,
    PLUGINS,
    STOP,
    TOKENIZER,
    Job,
    Progress,
    RunFolder,
    UpdateStats,
    earlier_runs,
    mark_branch_point,
    read_metrics,
)
from kilnlm.tokenization import keep_copy

LOSSES = ("train/loss", "valid/loss")
SHOWN_SCORES = re.compile(r"valid/(.+/)?loss|task/.+/acc")
SECONDS_BETWEEN_SUMMARIES, SECONDS_BETWEEN_LINES = 30, 5
COMMIT = "COMMIT"  # A sweep's copy of the source has this file in place of .git.
SHARES_DEVICE = "KILNLM_SHARES_DEVICE"  # A sweep sets this variable for jobs that run side by side on one device.
Row = dict[str, Any]


@dataclass(frozen=True)
class RunFacts:
    """The size of the model, and the hardware that it trains on."""

    hardware: dict[str, Any]
    n_params: int
    n_trainable_params: int
    n_body_params: int  # Without the embeddings and the head.
    n_active_params: int | None  # Those that a token uses, if they can be counted.
    peak_flops: float | None  # Of all ranks together, for a second.


class RunLog:
    """Entering it takes over the run's folder, so every check must come before. Only rank 0 writes anything."""

    def __init__(
        self,
        folder: RunFolder,
        start: Start,
        facts: RunFacts,
        job: Job,
        peak_memory: Callable[[], int],
        on_log: Callable[[Row], None] | None,
    ) -> None:
        self.folder, self.start, self.facts, self.job = folder, start, facts, job
        self.peak_memory = peak_memory
        self.cfg, self.progress = start.record.settings, start.progress
        self.stop_reason: str | None = None
        self.finished = False
        self._listeners: list[Callable[[Row], None]] = [on_log] if on_log else []
        self._pending = start.pending_log_row  # An update that has not been validated and logged yet.
        self._latest: Row = dict.fromkeys(LOSSES) | {"scores": {}}  # For the summary.
        self._logged = self.progress  # At the last row.
        self._summary_time = time.monotonic()

    def __enter__(self) -> "RunLog":
        if not is_rank_zero():
            return self
        folder, cfg, record, step = self.folder, self.cfg, self.start.record, self.progress.step
        if cfg.use_wandb and cfg.check_existing_wandb_run and step == 0:
            refuse_run_that_wandb_has(record)
        if self.start.afresh:
            folder.set_aside()
        folder.claim(step)
        mark_branch_point(record)
        rows = [row for row in read_metrics(folder.path) if row["step"] < step + (not self._pending)]
        wandb_id = self._write_first_summary(rows)
        for file in (file for plugin in code_of(cfg).values() for file in plugin.files.values()):
            (folder.path / PLUGINS).mkdir(exist_ok=True)
            # Each version gets a name of its own, which can't be imported.
            name = f"{file.path.stem}.{hashlib.sha256(file.source).hexdigest()[:8]}.py"
            files.write_bytes(folder.path / PLUGINS / name, file.source)
        if record.data.tokenizer:  # So the run still opens after the original has moved.
            keep_copy(record.data.tokenizer, folder.path / TOKENIZER, [run / TOKENIZER for run in earlier_runs(cfg)])
        files.write_text(folder.path / CONFIG, yaml.safe_dump(cfg.to_dict(), sort_keys=False, allow_unicode=True))
        files.write_text(folder.path / METRICS, "".join(json.dumps(row) + "\n" for row in rows))
        self._wandb = WandbLog(record, wandb_id, folder.path, self.job.cluster)
        self._display = ProgressDisplay(step, cfg.steps_budget, cfg.print_progress)
        self._listeners[:0] = [self._wandb.log, self._display.show]
        return self

    def remember(self, progress: Progress, stats: UpdateStats, stop_reason: str | None) -> None:
        """Call it right after an update, so that the update is logged even if saving or validation then fails."""
        self.progress, self._pending, self.stop_reason = progress, stats, stop_reason

    def write(self, scores: dict[str, float | None]) -> None:
        """Log the update that was remembered, if a row is due or there are scores."""
        stats, self._pending, step = self._pending, None, self.progress.step
        assert stats
        self._latest |= {"train/loss": stats.loss, "scores": scores}
        if "valid/loss" in scores or step == self.cfg.steps_budget:
            self._latest["valid/loss"] = scores.get("valid/loss")  # An earlier one must not pass for the final loss.
        if not is_rank_zero() or not (scores or self.cfg.is_due(step, self.cfg.log_every_steps)):
            return
        row = self._row(stats, scores)
        with files.naming(self.folder.path / METRICS) as path, path.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")
        for listener in self._listeners:
            listener(row)
        if time.monotonic() - self._summary_time > SECONDS_BETWEEN_SUMMARIES:
            self._write_summary("running")

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        """This must run after the last checkpoint is on disk, because `stopped` and `finished` promise that it is."""
        self.finished = error is None and self.progress.step == self.cfg.steps_budget
        interrupted = isinstance(error, Interrupted)  # A stop during validation is no failure, so it is swallowed.
        if interrupted:
            self.stop_reason, error = str(error), None
        if not is_rank_zero():
            return interrupted
        if self._pending:  # It is logged without its validation, which the next start makes up for.
            with contextlib.suppress(OSError):
                self.write({})
        self._display.bar.close()
        if error is None:
            status = "finished" if self.finished else "stopped"
            (self.folder.path / STOP).unlink(missing_ok=True)
            self._write_summary(status)
        else:
            status = "diverged" if isinstance(error, Diverged) else "running"
            with contextlib.suppress(OSError):  # On a full disk this fails too, and the first error matters more.
                self._write_summary(status, error=str(error) or type(error).__name__)
        try:
            if rows := read_metrics(self.folder.path):
                plot_losses(rows, self.cfg.exp_name, self.folder.path / PLOT)
        except OSError as failure:
            notice(f"warning: cannot write {PLOT}: {failure}")
        self._wandb.finish(status)
        return interrupted

    def _row(self, stats: UpdateStats, scores: dict[str, float | None]) -> Row:
        now, before, self._logged = self.progress, self._logged, self.progress
        # The speed is that since the last row. An update that an earlier start left unlogged has only its own.
        tokens = now.tokens_seen - before.tokens_seen or stats.tokens
        seconds = max(now.seconds - before.seconds or stats.seconds, 1e-9)
        row = self._counters() | {"lr": stats.lr, "train/loss": stats.loss}
        if self.cfg.objective == "cross_entropy" and not self.cfg.z_loss:  # Only a cross-entropy has a perplexity.
            row["train/ppl"] = perplexity(stats.loss)
        row |= {"grad_norm": stats.grad_norm, "tokens_per_s": tokens / seconds}
        row |= {f"train/{name}": value for name, value in stats.numbers.items()}
        if self.facts.peak_flops and now.flops_per_token:
            flops = now.flops - before.flops or tokens * now.flops_per_token
            row["mfu"] = flops / seconds / self.facts.peak_flops
        row |= scores
        if "valid/loss" in scores and not self.start.record.data.objective:
            row["valid/ppl"] = perplexity(scores["valid/loss"])
        return row

    def _counters(self) -> Row:
        progress = self.progress
        return {
            "step": progress.step,
            "tokens": progress.tokens_seen,
            "seconds": progress.seconds,
            "compile_seconds": progress.compile_seconds,
            "data_seconds": progress.data_seconds,
            "flops": float(progress.flops) if progress.flops_per_token else None,
            "peak_memory": self.peak_memory(),
        }

    def _write_first_summary(self, rows: list[Row]) -> str:
        """Write the fields that don't change while this process trains, and return the run's id in wandb."""
        previous, facts, step, changes = self.folder.summary or {}, self.facts, self.progress.step, self.start.changes
        environment: Row = {"hardware": facts.hardware, "git_commit": git_commit()}
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        start = {"time": now, "step": step, **environment, "changes": changes}
        starts = [*previous.get("starts", []), start | {"shared_device": SHARES_DEVICE in os.environ}]
        for row in rows:
            current = {key: value for key, value in row.items() if is_current(key, row["step"], starts)}
            self._latest |= {key: current[key] for key in LOSSES if key in current}
            if row["step"] == step:
                self._latest["scores"] = {key: value for key, value in current.items() if is_score(key)}
        # If a run goes back and takes another path, wandb would show both in one curve.
        forks = step < previous.get("step", 0) and changes.keys() & {"resume_step", "steps_budget", CODE, KILNLM}
        wandb_id = str((not forks and previous.get("wandb_id")) or uuid.uuid4().hex[:16])
        self._write_summary(
            "running",
            n_params=facts.n_params,
            n_active_params=facts.n_active_params,
            n_trainable_params=facts.n_trainable_params,
            **environment,
            versions={"python": platform.python_version(), "torch": metadata.version("torch")},
            job_cluster=self.job.cluster,
            swept=previous.get("swept", {}) | self.job.swept,
            sweep_size=self.job.sweep_size,
            wandb_id=wandb_id,
            starts=starts,
            **self.start.record.to_json(),
        )
        return wandb_id

    def _write_summary(self, status: str, error: str | None = None, **more: Any) -> None:
        ending = {"status": status, "stop_reason": self.stop_reason, "error": error}
        self.folder.write_summary(ending | self._counters() | self._latest | more)
        self._summary_time = time.monotonic()


def is_current(key: str, step: int, starts: list[Row]) -> bool:
    """Whether a metric at a step is of the data that the run is scored on now, and not of one that a start replaced."""
    name = key.rpartition("/")[0] + CHECKSUM
    return not is_score(key) or all(step > start["step"] for start in starts if name in start["changes"])


class ProgressDisplay:
    """Progress on stderr: a bar on a terminal, and plain lines in a log file."""

    def __init__(self, first: int, last: int, shown: bool) -> None:
        self.last, self.shown = last, shown
        self._first_row: tuple[int, float] | None = None
        self._printed = -math.inf
        layout, hidden = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {desc}", not (shown and sys.stderr.isatty())
        self.bar = tqdm(initial=first, total=last, bar_format=layout, dynamic_ncols=True, disable=hidden)

    def show(self, row: Row) -> None:
        step, now = row["step"], time.monotonic()
        parts = [f"loss {row['train/loss']:.4f}", f"{row['tokens_per_s']:,.0f} tokens/s"]
        if "mfu" in row:
            parts.append(f"MFU {row['mfu']:.1%}")
        if self._first_row is None:  # The first steps include compiling, so the estimate leaves them out.
            self._first_row = step, now
        else:
            seconds_per_step = (now - self._first_row[1]) / (step - self._first_row[0])
            parts.append(f"{tqdm.format_interval(seconds_per_step * (self.last - step))} left")
        if not self.bar.disable:
            self.bar.set_description_str("  ".join(parts), refresh=False)
            self.bar.update(step - self.bar.n)
            parts = []
        shown = [key for key in row if SHOWN_SCORES.fullmatch(key) and row[key] is not None]
        scores = [f"{key.replace('valid/loss', 'valid loss')} {row[key]:.4f}" for key in shown]
        is_due = parts and (step == self.last or now - self._printed >= SECONDS_BETWEEN_LINES)
        if self.shown and (scores or is_due):
            self._printed = now
            notice("  ".join([f"step {step}/{self.last}", *parts, *scores]))


def refuse_run_that_wandb_has(record: Record) -> None:
    try:
        import wandb

        filters = {"config.settings_hash": fingerprint(record.identity), "summary_metrics.status": "finished"}
        twin = next(iter(wandb.Api().runs(record.settings.wandb_project, filters=filters)), None)
    except Exception as error:
        notice(f"warning: could not ask wandb for an existing run ({error})")
        return
    if twin is not None:
        raise UserError(f"wandb has these settings as the finished run {twin.name}: set check_existing_wandb_run=false")


class WandbLog:
    """It does nothing without use_wandb, and nothing that goes wrong in wandb ends training."""

    def __init__(self, record: Record, run_id: str, folder: Path, job_cluster: str | None) -> None:
        cfg = record.settings
        self._run: Any = None
        if not cfg.use_wandb:
            return
        with self._surviving():
            # By default finish() waits for uploads for ever, and SLURM's requeue waits for that.
            os.environ.setdefault("WANDB_FINISH_TIMEOUT", "60")
            import wandb

            self._run = wandb.init(
                project=cfg.wandb_project,
                name=cfg.wandb_run_name or cfg.exp_name,
                group=cfg.exp_name.partition("/job_idx_")[0] if "/job_idx_" in cfg.exp_name else None,
                notes=f"from {record.parent.exp_name} at step {record.parent.step}" if record.parent else None,
                dir=files.user_path(cfg.wandb_dir or folder),
                id=run_id,
                resume="allow",
                config=cfg.to_dict() | {"settings_hash": fingerprint(record.identity), "job_cluster": job_cluster},
                allow_val_change=True,
                settings=wandb.Settings(console="off"),
            )
            # wandb drops a `step=` below its last one, and with it the steps that a resume repeats.
            self._run.define_metric("*", step_metric="step")

    def log(self, row: Row) -> None:
        if self._run:
            with self._surviving():
                self._run.log(row)

    def finish(self, status: str) -> None:
        if self._run:
            with self._surviving():
                self._run.summary["status"] = status
                self._run.finish(exit_code=0 if status in ("finished", "stopped") else 1)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            notice(f"warning: wandb failed, so metrics go on in metrics.jsonl alone ({type(error).__name__}: {error})")


def plot_losses(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and needed only at the end.

    figure = Figure(figsize=(7, 4))
    axes = figure.add_axes((0.14, 0.12, 0.83, 0.8))  # With an automatic layout, drawing would take twice as long.
    for key, style in (("train/loss", {"linewidth": 1}), ("valid/loss", {"marker": "o", "markersize": 4})):
        points = [(row["step"], row[key]) for row in rows if key in row]
        if points:
            label = f"{key.partition('/')[0]} (last {points[-1][1]:.4f})"
            axes.plot(*zip(*points, strict=True), label=label, **({"marker": "o"} if len(points) == 1 else style))
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120, format="png")


def perplexity(loss: float | None) -> float | None:
    """None where it overflows, since JSON has no infinity."""
    return math.exp(loss) if loss is not None and loss < math.log(sys.float_info.max) else None


def git_commit() -> str | None:
    """The commit of the kilnlm checkout, followed by `-dirty` if it has been edited. None for an installed copy."""
    if (files.ROOT / COMMIT).exists():
        return (files.ROOT / COMMIT).read_text() or None
    if not (files.ROOT / ".git").exists():
        return None
    command = ["git", "-C", str(files.ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None
