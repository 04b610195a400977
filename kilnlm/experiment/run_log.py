"""Everything that a run writes down while it trains, but for checkpoints."""

import contextlib
import datetime
import json
import math
import platform
import subprocess
import sys
import time
import uuid
from importlib import metadata
from typing import Any

from kilnlm import files
from kilnlm.experiment.identity import keep_tokenizer
from kilnlm.experiment.overview import RunFacts
from kilnlm.experiment.plot import plot_losses
from kilnlm.experiment.progress import ProgressDisplay
from kilnlm.experiment.record import Job, Progress, UpdateStats
from kilnlm.experiment.resume import Start
from kilnlm.experiment.run_files import CONFIG, METRICS, PLOT, STOP, read_metrics
from kilnlm.experiment.run_folder import RunFolder
from kilnlm.experiment.wandb_log import WandbLog, refuse_existing_run
from kilnlm.files import ROOT
from kilnlm.messages import Diverged, Interrupted, is_rank_zero, notice
from kilnlm.settings.config_file import to_yaml
from kilnlm.settings.plugins import code_of

LOSSES, SCORES = ("train/loss", "valid/loss"), ("valid/", "task/")
SUMMARY_SECONDS = 30
NEW_TRAJECTORY = ("resume_step", "steps_budget", "code")  # Steps that are done again after such a change may differ.


class RunLog:
    """Entering takes the folder over, so all checks come before. On ranks above 0 it does nothing."""

    def __init__(self, folder: RunFolder, start: Start, facts: RunFacts, job: Job) -> None:
        self.folder, self.start, self.facts, self.job = folder, start, facts, job
        self.stop_reason: str | None = None
        self.finished = False
        self._pending = start.pending_log_row  # an update that has not been validated and logged yet
        self.cfg, self.progress = start.record.settings, start.progress
        self._active = is_rank_zero()
        self._losses: dict[str, float | None] = dict.fromkeys(LOSSES)
        self._scores: dict[str, float | None] = {}  # of the last step, if that was validated
        self._wandb: WandbLog | None = None
        self._display: ProgressDisplay | None = None
        self._tokens, self._seconds = 0, 0.0  # since the last logged step
        self._summary_time = time.monotonic()

    def __enter__(self) -> "RunLog":
        if not self._active:
            return self
        folder, cfg, step = self.folder, self.cfg, self.progress.step
        if cfg.use_wandb and cfg.check_existing_wandb_run and step == 0:
            refuse_existing_run(self.start.record)
        if self.start.afresh:
            folder.set_aside()
        rows = [row for row in folder.claim(step) if row["step"] < step or not self._pending]
        before = folder.summary or {}
        self._recall(rows, [*before.get("starts", []), {"step": step, "changes": self.start.changes}])
        wandb_id = before.get("wandb_id")
        went_back = step < before.get("step", 0) and not self.start.changes.keys().isdisjoint(NEW_TRAJECTORY)
        if went_back or not wandb_id:  # wandb can't forget steps, so one curve would hold both trajectories.
            wandb_id = uuid.uuid4().hex[:16]
        idle = self.facts.n_idle_params
        setting: dict[str, Any] = {"hardware": self.facts.hardware, "git_commit": git_commit()}
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self._write_summary(
            "running",
            n_params=self.facts.n_params,
            n_active_params=None if idle is None else self.facts.n_params - idle,
            n_trainable_params=self.facts.n_trainable_params,
            **setting,
            versions={"python": platform.python_version(), "torch": metadata.version("torch")},
            job_cluster=self.job.cluster,
            swept=before.get("swept", {}) | self.job.swept,
            sweep_size=list(self.job.sweep_size),
            wandb_id=wandb_id,
            starts=[*before.get("starts", []), {"time": now, "step": step, **setting, "changes": self.start.changes}],
            **self.start.record.to_json(),
        )
        folder.keep_code(code_of(cfg).values())
        keep_tokenizer(self.start.record, folder.path)
        files.write_text(folder.path / CONFIG, to_yaml(cfg))
        files.write_text(folder.path / METRICS, "".join(json.dumps(row) + "\n" for row in rows))
        if cfg.use_wandb:
            self._wandb = WandbLog(self.start.record, wandb_id, folder.path, self.job.cluster)
        if cfg.print_progress:
            self._display = ProgressDisplay(step, cfg.steps_budget)
        return self

    def _recall(self, rows: list[dict[str, Any]], starts: list[dict[str, Any]]) -> None:
        """The last losses and scores, but for those of data that a later start has replaced."""
        replaced_at = {name: start["step"] for start in starts for name in start["changes"]}
        for row in rows:
            valid = {key: row[key] for key in row if row["step"] > replaced_at.get(key.rpartition("/")[0], -1)}
            self._losses |= {key: valid[key] for key in LOSSES if key in valid}
            if row["step"] == self.progress.step:
                self._scores = {key: value for key, value in valid.items() if key.startswith(SCORES)}

    def reached(self, progress: Progress, stats: UpdateStats, stop_reason: str | bool) -> None:
        self.progress, self._pending, self._losses["train/loss"] = progress, stats, stats.loss
        self.stop_reason = str(stop_reason) if stop_reason else None

    def after_update(
        self, progress: Progress, stats: UpdateStats, seconds: float, valid: dict[str, float | None]
    ) -> None:
        self.progress, self._pending, self._losses["train/loss"] = progress, None, stats.loss
        self._scores = valid
        if progress.step == self.cfg.steps_budget and "valid/loss" not in valid:
            self._losses["valid/loss"] = None  # One from an earlier step would pass for the final loss.
        self._tokens, self._seconds = self._tokens + stats.tokens, self._seconds + seconds
        if not self._active or not (valid or self.cfg.is_due(progress.step, self.cfg.log_every_steps)):
            return
        row = self._row(stats, valid)
        self._tokens, self._seconds = 0, 0.0
        with files.naming(self.folder.path / METRICS) as path, path.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")
        if self._wandb:
            self._wandb.log(row)
        if self._display:
            self._display.show(row)
        if time.monotonic() - self._summary_time > SUMMARY_SECONDS:
            self._write_summary("running")

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        """Leave only once the last checkpoint is on disk: `stopped` and `finished` promise that it is."""
        self.finished = error is None and self.progress.step == self.cfg.steps_budget
        if interrupted := isinstance(error, Interrupted):
            self.stop_reason, error = str(error), None
        if self._active:
            self._close(error)
        return interrupted

    def _close(self, error: BaseException | None) -> None:
        if self._pending:  # Its validation is missing, and the next start makes up for that.
            with contextlib.suppress(OSError):
                self.after_update(self.progress, self._pending, self._pending.seconds, {})
        if self._display:
            self._display.close()
        if error is None:
            status = "finished" if self.finished else "stopped"
            (self.folder.path / STOP).unlink(missing_ok=True)
        else:
            status = "diverged" if isinstance(error, Diverged) else "running"
        # On a full disk this fails as well, and the first error is the one to report.
        with contextlib.suppress(OSError) if error else contextlib.nullcontext():
            self._write_summary(status, error=None if error is None else str(error) or type(error).__name__)
        try:
            if rows := read_metrics(self.folder.path):
                plot_losses(rows, self.cfg.exp_name, self.folder.path / PLOT)
        except OSError as failure:
            notice(f"warning: cannot write {PLOT}: {failure}")
        if self._wandb:
            self._wandb.finish(status)

    def _row(self, stats: UpdateStats, valid: dict[str, float | None]) -> dict[str, Any]:
        row = {
            "step": self.progress.step,
            "tokens": self.progress.tokens_seen,
            **self._costs(),
            "lr": stats.lr,
            "train/loss": stats.loss,
            "train/ppl": perplexity(stats.loss),
            "grad_norm": stats.grad_norm,
            "tokens_per_s": (rate := self._tokens / max(self._seconds, 1e-9)),
        }
        row |= {f"train/{name}": value for name, value in stats.numbers.items()}
        if self.facts.peak_tokens_per_s:
            row["mfu"] = rate / self.facts.peak_tokens_per_s
        row |= valid
        if "valid/loss" in valid:
            self._losses["valid/loss"], row["valid/ppl"] = valid["valid/loss"], perplexity(valid["valid/loss"])
        return row

    def _costs(self) -> dict[str, float | None]:
        flops = self.facts.flops_per_token and float(self.facts.flops_per_token * self.progress.tokens_seen)
        return {"seconds": self.progress.seconds, "compile_seconds": self.progress.compile_seconds, "flops": flops}

    def _write_summary(self, status: str, error: str | None = None, **more: Any) -> None:
        counters: dict[str, Any] = {
            "step": self.progress.step,
            "tokens": self.progress.tokens_seen,
            "scores": self._scores,
        }
        counters |= self._costs()
        self.folder.write_summary(
            status=status, stop_reason=self.stop_reason, error=error, **counters, **self._losses, **more
        )
        self._summary_time = time.monotonic()


def perplexity(loss: float | None) -> float | None:
    """None where it overflows, since JSON has no infinity."""
    return math.exp(loss) if loss is not None and loss < math.log(sys.float_info.max) else None


def git_commit() -> str | None:
    """Of the kilnlm checkout, with `-dirty` after it if that has been edited. None for an installed copy."""
    root = ROOT
    if not (root / ".git").exists():
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None
