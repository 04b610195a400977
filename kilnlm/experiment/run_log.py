"""Everything that a run records while it trains, except checkpoints.

That is metrics.jsonl, summary.json, config.yaml and loss.png in its folder, and its progress on the terminal.
"""

import contextlib
import datetime
import json
import math
import os
import platform
import re
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kilnlm import files
from kilnlm.experiment.identity import keep_tokenizer
from kilnlm.experiment.overview import RunFacts
from kilnlm.experiment.record import Job, Progress, UpdateStats
from kilnlm.experiment.resume import Start
from kilnlm.experiment.run_files import CONFIG, METRICS, PLOT, STOP, read_metrics
from kilnlm.experiment.run_folder import RunFolder
from kilnlm.experiment.wandb_log import WandbLog, refuse_existing_run
from kilnlm.files import ROOT
from kilnlm.messages import Diverged, Interrupted, is_rank_zero, notice
from kilnlm.settings.config_file import to_yaml
from kilnlm.settings.plugins import code_of

LOSSES = ("train/loss", "valid/loss")
SCORE_PREFIXES = ("valid/", "task/")
SHOWN_SCORES = re.compile(r"valid/.+/loss|task/.+/acc")
SECONDS_BETWEEN_SUMMARIES = 30
SECONDS_BETWEEN_LINES = 5
NEW_TRAJECTORY = ("resume_step", "steps_budget", "code")  # Steps that are repeated after such a change may differ.


class RunLog:
    """Entering it takes over the run's folder, so every check must come before. Only rank 0 writes anything."""

    def __init__(
        self, folder: RunFolder, start: Start, facts: RunFacts, job: Job, peak_memory: Callable[[], int], callbacks: Any
    ) -> None:
        self.folder, self.start, self.facts, self.job = folder, start, facts, job
        self.peak_memory = peak_memory
        self.callbacks = callbacks  # Those of the engine, which get each row.
        self.cfg, self.progress = start.record.settings, start.progress
        self.stop_reason: str | None = None
        self.finished = False
        self._writes = is_rank_zero()
        self._pending = start.pending_log_row  # An update that has not been validated and logged yet.
        self._losses: dict[str, float | None] = dict.fromkeys(LOSSES)  # The latest of each.
        self._scores: dict[str, float | None] = {}  # Those of the latest step, if it was validated.
        self._wandb: WandbLog | None = None
        self._display: ProgressDisplay | None = None
        self._tokens_since_row, self._replayed_since_row, self._seconds_since_row = 0, 0, 0.0
        self._summary_time = time.monotonic()

    def __enter__(self) -> "RunLog":
        if not self._writes:
            return self
        folder, cfg, step = self.folder, self.cfg, self.progress.step
        if cfg.use_wandb and cfg.check_existing_wandb_run and step == 0:
            refuse_existing_run(self.start.record)
        if self.start.afresh:
            folder.set_aside()
        rows = [row for row in folder.claim(step) if row["step"] < step or not self._pending]
        previous_summary = folder.summary or {}
        wandb_id = self._wandb_id(previous_summary)
        self._restore_latest(rows, previous_summary.get("starts", []))
        self._write_first_summary(previous_summary, wandb_id)
        folder.keep_code(code_of(cfg).values())
        keep_tokenizer(self.start.record, folder.path)
        files.write_text(folder.path / CONFIG, to_yaml(cfg))
        files.write_text(folder.path / METRICS, "".join(json.dumps(row) + "\n" for row in rows))
        if cfg.use_wandb:
            self._wandb = WandbLog(self.start.record, wandb_id, folder.path, self.job.cluster)
        if cfg.print_progress:
            self._display = ProgressDisplay(step, cfg.steps_budget)
        self._metrics_descriptor = os.open(folder.path / METRICS, os.O_RDONLY)  # See _folder_path.
        return self

    def remember(self, progress: Progress, stats: UpdateStats, stop_reason: str | None) -> None:
        """Call it right after an update, so that the update is logged even if saving or validation then fails."""
        self.progress, self._pending, self.stop_reason = progress, stats, stop_reason
        self._losses["train/loss"] = stats.loss

    def write(self, progress: Progress, stats: UpdateStats, scores: dict[str, float | None]) -> None:
        """Call it after every update. It adds a row to the metrics if one is due, or if there are scores."""
        self.progress, self._pending, self._scores = progress, None, scores
        self._losses["train/loss"] = stats.loss
        if "valid/loss" in scores or progress.step == self.cfg.steps_budget:
            self._losses["valid/loss"] = scores.get("valid/loss")  # An earlier one must not pass for the final loss.
        self._tokens_since_row += stats.tokens
        self._replayed_since_row += stats.replays * stats.tokens
        self._seconds_since_row += stats.seconds
        if not self._writes or not (scores or self.cfg.is_due(progress.step, self.cfg.log_every_steps)):
            return

        row = self._row(stats, scores)
        self._tokens_since_row, self._replayed_since_row, self._seconds_since_row = 0, 0, 0.0
        path = self._folder_path() / METRICS
        try:
            with path.open("a") as file:
                file.write(json.dumps(row, allow_nan=False) + "\n")
        except OSError as error:  # A failed write doesn't name its file.
            raise OSError(error.errno, error.strerror, str(path)) from None
        if self._wandb:
            self._wandb.log(row)
        if self._display:
            self._display.show(row)
        if self.callbacks:
            self.callbacks.on_log(row)
        if time.monotonic() - self._summary_time > SECONDS_BETWEEN_SUMMARIES:
            self._write_summary("running")

    def folder_has_moved(self) -> bool:
        return self._writes and self._folder_path() != self.folder.first_path

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        """This must run after the last checkpoint is on disk, because `stopped` and `finished` promise that it is."""
        self.finished = error is None and self.progress.step == self.cfg.steps_budget
        interrupted = isinstance(error, Interrupted)  # A stop during validation is no failure, so it is swallowed.
        if interrupted:
            self.stop_reason, error = str(error), None
        if self._writes:
            self._close(error)
        return interrupted

    def _close(self, error: BaseException | None) -> None:
        if self._pending:  # It is logged without its validation, which the next start makes up for.
            with contextlib.suppress(OSError):
                self.write(self.progress, self._pending, {})
        with contextlib.suppress(OSError):  # On NFS the file may be stale by now.
            os.close(self._metrics_descriptor)
        if self._display:
            self._display.close()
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
        if self._wandb:
            self._wandb.finish(status)

    def _folder_path(self) -> Path:
        """Where the run's folder is now, since a user may move or delete it while the run trains.

        It is searched for only if the metrics file is no longer in its first place. That file is held open, so that
        no other file can get its inode and pass for it.
        """
        first = self.folder.first_path
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(first / METRICS), os.fstat(self._metrics_descriptor)):
                return first
        return self.folder.path

    def _wandb_id(self, previous_summary: dict[str, Any]) -> str:
        """A run keeps its id, unless it goes back and takes another path. wandb would show both in one curve."""
        went_back = self.progress.step < previous_summary.get("step", 0)
        if went_back and any(key in self.start.changes for key in NEW_TRAJECTORY):
            return uuid.uuid4().hex[:16]
        return previous_summary.get("wandb_id") or uuid.uuid4().hex[:16]

    def _restore_latest(self, rows: list[dict[str, Any]], earlier_starts: list[dict[str, Any]]) -> None:
        """Take the latest losses and scores from the metrics, except those on data that has since been replaced."""
        starts = [*earlier_starts, {"step": self.progress.step, "changes": self.start.changes}]
        replaced_at = {name: start["step"] for start in starts for name in start["changes"]}
        for row in rows:
            current = {key: row[key] for key in row if row["step"] > replaced_at.get(key.rpartition("/")[0], -1)}
            self._losses |= {key: current[key] for key in LOSSES if key in current}
            if row["step"] == self.progress.step:
                self._scores = {key: value for key, value in current.items() if key.startswith(SCORE_PREFIXES)}

    def _row(self, stats: UpdateStats, scores: dict[str, float | None]) -> dict[str, Any]:
        seconds = max(self._seconds_since_row, 1e-9)
        row = self._counters() | {
            "lr": stats.lr,
            "train/loss": stats.loss,
            "train/ppl": perplexity(stats.loss),
            "grad_norm": stats.grad_norm,
            "tokens_per_s": self._tokens_since_row / seconds,
        }
        if self.cfg.objective != "cross_entropy" or self.cfg.z_loss:  # Only a cross-entropy has a perplexity.
            del row["train/ppl"]
        row |= {f"train/{name}": value for name, value in stats.numbers.items()}
        if self.facts.peak_tokens_per_s:
            row["mfu"] = (self._tokens_since_row + self._replayed_since_row) / seconds / self.facts.peak_tokens_per_s
        row |= scores
        if "valid/loss" in scores and not self.start.record.data.objective:
            row["valid/ppl"] = perplexity(scores["valid/loss"])
        return row

    def _counters(self) -> dict[str, Any]:
        progress, flops_per_token = self.progress, self.facts.flops_per_token
        tokens_computed = progress.tokens_seen + progress.tokens_replayed
        return {
            "step": progress.step,
            "tokens": progress.tokens_seen,
            "seconds": progress.seconds,
            "compile_seconds": progress.compile_seconds,
            "flops": float(flops_per_token * tokens_computed) if flops_per_token else None,
            "peak_memory": self.peak_memory(),
        }

    def _write_first_summary(self, previous: dict[str, Any], wandb_id: str) -> None:
        """Write the fields that don't change while this process trains."""
        facts = self.facts
        environment: dict[str, Any] = {"hardware": facts.hardware, "git_commit": git_commit()}
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        this_start = {"time": now, "step": self.progress.step, **environment, "changes": self.start.changes}
        self._write_summary(
            "running",
            n_params=facts.n_params,
            n_active_params=None if facts.n_idle_params is None else facts.n_params - facts.n_idle_params,
            n_trainable_params=facts.n_trainable_params,
            **environment,
            versions={"python": platform.python_version(), "torch": metadata.version("torch")},
            job_cluster=self.job.cluster,
            swept=previous.get("swept", {}) | self.job.swept,
            sweep_size=list(self.job.sweep_size),
            wandb_id=wandb_id,
            starts=[*previous.get("starts", []), this_start],
            **self.start.record.to_json(),
        )

    def _write_summary(self, status: str, error: str | None = None, **more: Any) -> None:
        fields = self._counters() | {"scores": self._scores} | self._losses | more
        self.folder.write_summary(status=status, stop_reason=self.stop_reason, error=error, **fields)
        self._summary_time = time.monotonic()


class ProgressDisplay:
    """Progress on stderr: a bar on a terminal, and plain lines in a log file."""

    def __init__(self, first: int, last: int) -> None:
        self.last = last
        self._first_row: tuple[int, float] | None = None
        self._printed = -float("inf")
        layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {desc}"
        self._bar = (
            tqdm(initial=first, total=last, bar_format=layout, dynamic_ncols=True) if sys.stderr.isatty() else None
        )

    def show(self, row: dict[str, Any]) -> None:
        step, now = row["step"], time.monotonic()
        parts = [f"loss {row['train/loss']:.4f}", f"{row['tokens_per_s']:,.0f} tokens/s"]
        if "mfu" in row:
            parts.append(f"MFU {row['mfu']:.1%}")
        if self._first_row is None:  # The first steps include compiling, so the estimate leaves them out.
            self._first_row = step, now
        else:
            seconds_per_step = (now - self._first_row[1]) / (step - self._first_row[0])
            parts.append(f"{tqdm.format_interval(seconds_per_step * (self.last - step))} left")

        if self._bar is not None:
            self._bar.set_description_str("  ".join(parts), refresh=False)
            self._bar.update(step - self._bar.n)
            parts = []
        if "valid/loss" in row:
            parts.append(f"valid loss {row['valid/loss']:.4f}")
        if "valid/loss" in row or any(key.startswith("task/") for key in row):
            shown = [key for key in row if SHOWN_SCORES.fullmatch(key) and row[key] is not None]
            parts += [f"{key} {row[key]:.4f}" for key in shown]
            self._printed = -float("inf")  # A validation is always printed.
        if parts and (step == self.last or now - self._printed >= SECONDS_BETWEEN_LINES):
            self._printed = now
            notice("  ".join([f"step {step}/{self.last}", *parts]))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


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
    figure.savefig(path, dpi=120)


def perplexity(loss: float | None) -> float | None:
    """None where it overflows, since JSON has no infinity."""
    return math.exp(loss) if loss is not None and loss < math.log(sys.float_info.max) else None


def git_commit() -> str | None:
    """The commit of the kilnlm checkout, followed by `-dirty` if it has been edited. None for an installed copy."""
    if not (ROOT / ".git").exists():
        return None
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None
