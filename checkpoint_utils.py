"""Saving, loading and pruning checkpoints.

Tensors go into safetensors files, which hold no code and which torch.distributed.checkpoint's
HuggingFaceStorageReader opens. Its writer is not used: it serialises in memory and holds the GIL
meanwhile, which would triple the memory of a save and halt training for seconds.
"""

import dataclasses
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor, nn
from torch.optim import Optimizer

from engine import TorchEngine
from kilnlm import files
from kilnlm.experiment.checkpoint_folder import (
    Checkpoint,
    checkpoint_path,
    checkpoint_steps,
    is_temporary,
    seal,
    steps_branched_from,
)
from kilnlm.experiment.record import Progress, Record, UpdateStats
from kilnlm.experiment.resume import Start
from kilnlm.experiment.run_files import METRICS, run_path, runs_below
from kilnlm.experiment.run_folder import RunFolder
from kilnlm.messages import Diverged, Interrupted, RunError, UserError, first_line, notice
from kilnlm.optim.schedules import learning_rate
from kilnlm.optim.state import Unsavable, own_tensors, under, write_state
from kilnlm.probes.unsaved_state import load_unsaved_state
from kilnlm.settings.keys import Settings
from kilnlm.settings.registry import known
from torch_utils import all_sum, local

TENSORS = "state.safetensors"


class CannotSave(RunError):
    pass


def maybe_load_checkpoint(start: Start, engine: TorchEngine) -> Progress:
    """Load what plan_start chose and verified, if anything."""
    if start.checkpoint:
        state = read_tensors(start.checkpoint)
        check_shapes(state, engine.model, str(start.checkpoint.path))
        engine.load_state_dict(state)
    return start.progress


def read_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """They are mapped, so a rank reads only its part."""
    if checkpoint.reader:
        return checkpoint.reader(checkpoint)
    parts = (safetensors.torch.load_file(checkpoint.path / name) for name in checkpoint.files)
    return {key: tensor for part in parts for key, tensor in part.items()}


def load_weights(model: nn.Module, state: dict[str, Tensor], origin: str, optimizers: Sequence[Optimizer] = ()) -> None:
    """Copy a checkpoint's tensors into a model, and into its optimizers if training is to go on."""
    check_shapes(state, model, origin)
    if not optimizers:  # A schedule-free optimizer's state has the weights that it trains, which are not for use.
        state = {key: tensor for key, tensor in state.items() if not key.startswith("optim.")}
    write_state(model, list(optimizers), state)
    load_unsaved_state(model, state, optimizers)


def check_shapes(state: dict[str, Tensor], model: nn.Module, origin: str) -> None:
    saved = {name: tensor.shape for name, tensor in under(state, "model.").items()}
    built = {name: tensor.shape for name, tensor in own_tensors(model).items()}
    if differing := sorted(name for name in saved | built if saved.get(name) != built.get(name)):
        raise UserError(f"{origin} was saved from another model: {differing[0]} doesn't match")


def save_checkpoint(state: dict[str, Tensor], checkpoint: Checkpoint) -> None:
    partial = checkpoint.path.with_name(f".{checkpoint.path.name}.partial")
    try:
        partial.mkdir()
        safetensors.torch.save_file(state, partial / TENSORS)
        (partial / TENSORS).chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask.
        if (checkpoint.path.parent / METRICS).exists():  # No checkpoint may outlive the metrics that lead to it.
            files.sync(checkpoint.path.parent / METRICS)
        seal(partial, checkpoint)
    except (OSError, safetensors.SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise CannotSave(
            f"cannot save {checkpoint.path}: {error}\n"
            "Earlier checkpoints are whole: mend that and run this again, without over_write."
        ) from None


def prune_checkpoints(cfg: Settings) -> None:
    """Keep the newest of save_every_minutes, the newest keep_checkpoints of the others, and any with a branch."""
    run = run_path(cfg)
    steps = checkpoint_steps(run)
    temporary = [step for step in steps if is_temporary(run, step)]
    old = set(temporary[:-1])
    if cfg.keep_checkpoints:
        old.update([step for step in steps if step not in temporary][: -cfg.keep_checkpoints])
    if old:
        out_dir = files.user_path(cfg.out_dir)
        old -= steps_branched_from(run, runs_below(out_dir), out_dir)
    for step in old:
        try:  # It loses its name first, so that a crash leaves no half-deleted checkpoint.
            files.remove(checkpoint_path(run, step).rename(run / f".ckpt_step_{step}.deleting"))
        except OSError as error:
            notice(f"warning: cannot prune {checkpoint_path(run, step)} ({error.strerror})")


class Checkpointer:
    """Saves behind the loop's back: training waits only for a copy of the state into host memory.

    Every rank calls it, and rank 0 alone writes. If an error ends the loop, it saves before that goes on.
    """

    def __init__(self, engine: TorchEngine, record: Record, folder: RunFolder | None = None) -> None:
        self.engine, self.record, self.cfg = engine, record, record.settings
        self.folder = folder or RunFolder(run_path(self.cfg))
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._unsaved: tuple[Progress, UpdateStats | None] | None = None
        self._resumable_since = time.monotonic()  # when a kill would last have lost nothing

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, _: object = None, error: BaseException | None = None, __: object = None) -> None:
        try:
            if error and self._unsaved and self._can_save_after(error):
                self._rescue(error, *self._unsaved)
        finally:
            self._thread.shutdown()
        self._wait()

    def after_update(self, progress: Progress, stopping: bool, stats: UpdateStats | None = None) -> None:
        cfg, last = self.cfg, progress.step == self.cfg.steps_budget
        self._unsaved = progress, stats
        if self._saving and self._saving.done():
            self._wait()  # A failed save ends the run now, and not at the next one.
        periodic = (
            cfg.save_intermediate_checkpoints and cfg.save_every_steps and progress.step % cfg.save_every_steps == 0
        )
        asked_for = periodic or (cfg.save_last_checkpoint if last else stopping)
        overdue = not last and self._is_overdue()
        if asked_for or overdue or last:
            self.engine.check_weights()
        if asked_for or overdue:
            # These two are meant for going on, whatever save_optim says.
            with_optimizer = cfg.save_optim or overdue or (stopping and not last)
            self._save(progress, stats, with_optimizer, temporary=not asked_for)

    def _is_overdue(self) -> bool:
        """If one rank's clock says so, it is for all."""
        minutes = self.cfg.save_every_minutes
        if not minutes or not self.cfg.save_intermediate_checkpoints:
            return False
        return all_sum([time.monotonic() - self._resumable_since >= 60 * minutes], self.engine.world)[0] > 0

    def _can_save_after(self, error: BaseException) -> bool:
        """A second Ctrl-C doesn't wait, and shards can be gathered only if every rank has come here."""
        together = not self.engine.sharded or getattr(error, "on_all_ranks", False)
        return together and self.engine.sound and not isinstance(error, Diverged | CannotSave | KeyboardInterrupt)

    def _rescue(self, error: BaseException, progress: Progress, stats: UpdateStats | None) -> None:
        try:
            self.engine.model.zero_grad()  # Memory may be what ran out.
            if self.engine.sharded:
                self.engine.check_weights()
            elif not all(local(param).isfinite().all() for param in self.engine.params.values()):
                return
            self._save(progress, stats, with_optimizer=not isinstance(error, Unsavable))
            self._wait()
        except Exception as failure:
            if isinstance(error, Interrupted):
                raise
            notice(f"warning: step {progress.step} could not be saved: {first_line(failure)}")
        else:
            if not isinstance(error, Interrupted):
                notice(f"step {progress.step} is saved in {self.folder.path}; resume=true goes on from there")

    def _save(
        self, progress: Progress, stats: UpdateStats | None, with_optimizer: bool, temporary: bool = False
    ) -> None:
        if self.engine.world.rank == 0 or self.engine.sharded:
            self._wait()
            state = self.engine.state_dict(with_optimizer)
            # A plugin's schedule is never asked for a step past its budget.
            past = progress.step >= self.cfg.steps_budget and self.cfg.scheduler not in known("schedule", None)
            try:
                rate = learning_rate(self.cfg, progress.step - past)
            except Exception:  # The loop will meet this itself, and it must not cost the checkpoint.
                rate = 0.0
            checkpoint = Checkpoint(
                Path(), self.record, progress, rate, with_optimizer, stats=stats, temporary=temporary
            )
            self._saving = self._thread.submit(self._write, state, checkpoint) if state else None
        self._unsaved = None
        if with_optimizer:
            self._resumable_since = time.monotonic()

    def _write(self, state: dict[str, Tensor], checkpoint: Checkpoint) -> None:
        run = self.folder.path
        try:
            save_checkpoint(state, dataclasses.replace(checkpoint, path=checkpoint_path(run, checkpoint.progress.step)))
        except CannotSave:
            if self.folder.path == run:
                raise
            files.remove(self.folder.path / f".ckpt_step_{checkpoint.progress.step}.partial")
            self._write(state, checkpoint)  # The folder was moved meanwhile.
        if self.folder.path == self.folder.first_path:
            prune_checkpoints(self.cfg)

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
