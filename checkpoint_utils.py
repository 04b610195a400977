"""Saving, loading and pruning checkpoints.

A checkpoint is the folder `ckpt_step_<N>` of a run, and holds the state after N updates:

- `state.safetensors` has the weights and the optimizers' state as full tensors, so it loads on any number of ranks.
  If a plugin has state of its own, kilnlm/saved_state.py adds that.
- `checkpoint.json` has the settings, the counts of steps, rows and tokens, the checksum of the tensors' file, the last
  update's loss for the log, and the learning rate that the next update would use, where a cooldown starts from.

Nothing else is needed to continue (see train.py). The folder is written under a temporary name and renamed once it is
complete, so a kill never leaves half a checkpoint; the next start removes what a killed save left behind. Resuming
verifies the checksum, and falls back to an older checkpoint if the newest is damaged.

A run saves in these cases:

- Every `save_every_steps` (unset by default), and at its last step. With `save_optim=false` these two hold only the
  weights, so a restart skips them and a branch can't start from them. All others have the optimizers' state.
- When it is asked to stop, and when an error ends it while the weights are still good.
- Once `save_every_minutes` (20) have passed without a checkpoint. Only the newest two of this kind are kept.
- Under `wsd`, where the decay starts, so that a longer budget can go on from there.

Safetensors files hold no code, and torch.distributed.checkpoint's HuggingFaceStorageReader opens them. Its writer is
not used, because it serializes in memory and holds the GIL, which would triple the memory of a save and halt training.
"""

import dataclasses
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from engine import TorchEngine, learning_rate
from kilnlm import files, migrate
from kilnlm.identity import Record
from kilnlm.messages import Diverged, Interrupted, RunError, first_line, notice
from kilnlm.plugins import BUILT_IN, find
from kilnlm.run_folder import (
    METRICS,
    Checkpoint,
    Progress,
    RunFolder,
    UpdateStats,
    checkpoint_path,
    prune_checkpoints,
    seal,
)
from kilnlm.saved_state import RanksDiffer, TrainingState
from kilnlm.state import Unsavable
from torch_utils import on_all_ranks

TENSORS = "state.safetensors"


class CannotSave(RunError):
    """A checkpoint could not be written, for example because the disk is full."""


def load_checkpoint(checkpoint: Checkpoint, engine: TorchEngine) -> None:
    """Give the engine the state of a checkpoint that `plan_start` has chosen and verified."""
    names = {param: name for name, param in engine.params.items()}
    state = migrate.tensors(read_tensors(checkpoint), checkpoint.record, engine.optimizers, names)
    engine.load_state_dict(state, str(checkpoint.path))
    engine.model.step = checkpoint.progress.step


def load_weights(model: nn.Module, state: dict[str, Tensor], origin: str) -> None:
    """Load only the model from a checkpoint's tensors. `origin` names their source in an error message."""
    TrainingState(model).load(state, origin)


def read_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors are memory-mapped, so a rank reads only the part that it needs."""
    if checkpoint.is_plainlms:
        from kilnlm import plainlm

        return plainlm.read_tensors(checkpoint)
    parts = (safetensors.torch.load_file(checkpoint.path / name) for name in checkpoint.files)
    return {key: tensor for part in parts for key, tensor in part.items()}


def save_checkpoint(state: dict[str, Tensor], checkpoint: Checkpoint) -> None:
    partial = checkpoint.path.with_name(f".{checkpoint.path.name}.partial")
    try:
        partial.mkdir()
        safetensors.torch.save_file(state, partial / TENSORS)
        (partial / TENSORS).chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask.
        if (checkpoint.path.parent / METRICS).exists():  # The metrics up to this step must reach the disk first.
            files.sync(checkpoint.path.parent / METRICS)
        seal(partial, checkpoint)  # `seal` adds checkpoint.json, and gives the folder its final name.
    except (OSError, safetensors.SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise CannotSave(
            f"cannot save {checkpoint.path}: {error}\n"
            "Earlier checkpoints are intact. Fix that and run this again, without over_write."
        ) from None


class Checkpointer:
    """Decides when to save, and writes in a background thread. Training waits only for a copy into host memory.

    Every rank uses it, and only rank 0 writes. If an error ends its `with` block, it first saves the last update.
    """

    def __init__(self, engine: TorchEngine, record: Record, folder: RunFolder) -> None:
        self.engine, self.record, self.folder = engine, record, folder
        self.cfg = record.settings
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._unsaved: tuple[Progress, UpdateStats] | None = None  # The last update, if no checkpoint has it.
        self._timer_start = time.monotonic()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error and self._unsaved and self._can_save_after(error):
                self._save_after_error(error, *self._unsaved)
        finally:
            self._thread.shutdown()
        if error is None or isinstance(error, Interrupted) or getattr(error, "on_all_ranks", False):
            on_all_ranks(self.engine.world, self._wait)  # If the others left now, their launcher might kill the save.
        self._wait()

    def timer_has_expired(self) -> bool:
        """Whether save_every_minutes have passed, by this rank's clock, since the last resumable checkpoint."""
        minutes = self.cfg.save_every_minutes
        if not minutes or not self.cfg.save_intermediate_checkpoints:
            return False
        return time.monotonic() - self._timer_start >= 60 * minutes

    def save_if_due(self, progress: Progress, stats: UpdateStats) -> None:
        """Call it after every update."""
        cfg, step = self.cfg, progress.step
        self._unsaved = progress, stats
        if self._writing and self._writing.done():
            self._wait()  # If the last write failed, that ends the run now and not at the next save.

        periodic = cfg.save_intermediate_checkpoints and cfg.save_every_steps and step % cfg.save_every_steps == 0
        if step == cfg.steps_budget:
            self._check()
            if periodic or cfg.save_last_checkpoint:
                self._save(progress, stats, with_optimizer=cfg.save_optim)
            return

        stopping = stats.stop or step == cfg.stop_at_step
        # If the budget grows later, the run goes on from here. One that keeps no final weights won't be extended.
        before_decay = step == cfg.decay_start and find("schedule", cfg.scheduler).extends
        before_decay = before_decay and cfg.save_intermediate_checkpoints and cfg.save_last_checkpoint
        if periodic or stopping or before_decay or stats.save:
            self._check()
            # All but the periodic ones are saved in order to resume, which needs the optimizer's state.
            with_optimizer = cfg.save_optim or stopping or before_decay or stats.save
            kind = "permanent" if before_decay else "regular" if periodic or stopping else "timed"
            self._save(progress, stats, with_optimizer, kind)

    def _check(self) -> None:
        self.engine.check_weights()
        self.engine.state.check()

    def _save(self, progress: Progress, stats: UpdateStats, with_optimizer: bool, kind: Any = "regular") -> None:
        if self.engine.world.rank == 0 or self.engine.sharded:  # Shards are gathered by all ranks together.
            self._wait()
            state = self.engine.state_dict(with_optimizer)
            if self.engine.world.rank == 0:
                next_lr = self._next_lr(progress.step)
                checkpoint = Checkpoint(Path(), self.record, progress, next_lr, with_optimizer, stats=stats, kind=kind)
                self._writing = self._thread.submit(self._write, state, checkpoint)
        self._unsaved = None
        if with_optimizer:
            self._timer_start = time.monotonic()

    def _next_lr(self, step: int) -> float:
        if step >= self.cfg.steps_budget and ("schedule", self.cfg.scheduler) not in BUILT_IN:
            step -= 1  # A plugin's schedule is never asked for a step past its budget.
        try:
            return learning_rate(self.cfg, step)
        except Exception:  # The next update will report a broken schedule, which must not cost this checkpoint.
            return 0.0

    def _write(self, state: dict[str, Tensor], checkpoint: Checkpoint) -> None:
        """Runs in the background thread."""
        run, step = self.folder.path, checkpoint.progress.step
        try:
            save_checkpoint(state, dataclasses.replace(checkpoint, path=checkpoint_path(run, step)))
        except CannotSave:
            if self.folder.path == run:
                raise
            self._write(state, checkpoint)  # The run lost its folder during the write, and has another now.
        prune_checkpoints(self.folder.path, self.cfg)

    def _wait(self) -> None:
        """Wait for the background write, and raise its error if it failed."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _can_save_after(self, error: BaseException) -> bool:
        if isinstance(error, Diverged | RanksDiffer | CannotSave | KeyboardInterrupt):  # The last is a second Ctrl-C.
            return False
        if self.engine.sharded and not getattr(error, "on_all_ranks", False):
            return False  # Gathering the shards would wait forever for ranks that didn't get this error.
        phase = self.engine.phase
        if phase in ("between updates", "stepping"):
            return phase == "between updates"
        self.engine.model.zero_grad()
        # The weights are still those of the last update, but a plugin's state may have moved on.
        return not self.engine.state.can_change_in(callbacks=phase == "callbacks")

    def _save_after_error(self, error: BaseException, progress: Progress, stats: UpdateStats) -> None:
        is_stop = isinstance(error, Interrupted)  # A request to stop that came during validation.
        try:
            self.engine.model.zero_grad()  # Memory may be what ran out.
            if self.engine.sharded:
                self.engine.check_weights()
            elif not all(param.isfinite().all() for param in self.engine.params.values()):
                return  # check_weights would wait for the other ranks, which may be gone.
            self._save(progress, stats, with_optimizer=not isinstance(error, Unsavable))
            self._wait()
        except Exception as failure:
            if is_stop:
                raise
            notice(f"warning: step {progress.step} could not be saved: {first_line(failure)}")
            return
        if isinstance(error, Unsavable):
            notice(f"only the weights of step {progress.step} are saved in {self.folder.path}, so it can't be resumed")
        elif not is_stop:
            notice(f"step {progress.step} is saved in {self.folder.path}; to resume, run it again without over_write")
