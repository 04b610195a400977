"""Saving, loading and pruning checkpoints.

Tensors go into safetensors files, which hold no code and which torch.distributed.checkpoint's
HuggingFaceStorageReader opens. Its writer is not used: it serialises in memory and holds the GIL
meanwhile, which would triple the memory of a save and halt training for seconds.
"""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor, nn

from engine import TorchEngine
from experiment.checkpoint_folder import Checkpoint, checkpoint_path, checkpoint_steps, seal
from experiment.record import Progress, Record
from experiment.resume import Start
from experiment.run_folder import METRICS, run_path, runs_below
from optim.schedules import learning_rate
from optim.state import own_tensors, under
from settings.keys import Settings
from support import files
from support.messages import RunError, UserError

TENSORS = "state.safetensors"


def maybe_load_checkpoint(start: Start, engine: TorchEngine) -> Progress:
    """Load what plan_start chose and verified, if anything."""
    if start.checkpoint:
        state = read_tensors(start.checkpoint)
        check_shapes(state, engine.model, str(start.checkpoint.path))
        engine.load_state_dict(state)
    return start.progress


def read_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """They are mapped, so a rank reads only its part."""
    parts = (safetensors.torch.load_file(checkpoint.path / name) for name in checkpoint.files)
    return {key: tensor for part in parts for key, tensor in part.items()}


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
        files.sync(checkpoint.path.parent / METRICS)  # No checkpoint may outlive the metrics that lead to it.
        seal(partial, checkpoint)
    except (OSError, safetensors.SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise RunError(
            f"cannot save {checkpoint.path}: {error}\nEarlier checkpoints are whole: mend that and run this again."
        ) from None


def prune_checkpoints(cfg: Settings) -> None:
    """Keep the newest keep_checkpoints, and those that a run below out_dir branched from."""
    run = run_path(cfg)
    old = set(checkpoint_steps(run)[: -cfg.keep_checkpoints]) if cfg.keep_checkpoints else set()
    if old:
        parents = [summary["parent"] for _, summary in runs_below(Path(cfg.out_dir).expanduser()) if summary["parent"]]
        old -= {parent["step"] for parent in parents if run_path(cfg, parent["exp_name"]).resolve() == run.resolve()}
    for step in old:
        # It loses its name first, so that a crash leaves no half-deleted checkpoint.
        shutil.rmtree(checkpoint_path(run, step).rename(run / f".ckpt_step_{step}.deleting"))


class Checkpointer:
    """Saves behind the loop's back: training waits only for a copy of the state into host memory.

    Every rank calls it, and rank 0 alone writes.
    """

    def __init__(self, engine: TorchEngine, record: Record) -> None:
        self.engine, self.record, self.cfg = engine, record, record.settings
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        self._wait()

    def after_update(self, progress: Progress, stopping: bool) -> None:
        cfg, last = self.cfg, progress.step == self.cfg.steps_budget
        if self._saving and self._saving.done():
            self._wait()  # A failed save ends the run now, and not at the next one.
        periodic = (
            cfg.save_intermediate_checkpoints and cfg.save_every_steps and progress.step % cfg.save_every_steps == 0
        )
        due = periodic or (cfg.save_last_checkpoint if last else stopping)
        if due or last:
            self.engine.check_weights()
        if due and (self.engine.world.rank == 0 or self.engine.sharded):
            self._wait()
            # A stopped run is meant to go on, whatever save_optim says.
            with_optimizer = cfg.save_optim or (stopping and not last)
            state = self.engine.state_dict(with_optimizer)
            path = checkpoint_path(run_path(cfg), progress.step)
            checkpoint = Checkpoint(path, self.record, progress, learning_rate(cfg, progress.step), with_optimizer)
            self._saving = self._thread.submit(self._write, state, checkpoint) if state else None

    def _write(self, state: dict[str, Tensor], checkpoint: Checkpoint) -> None:
        save_checkpoint(state, checkpoint)
        prune_checkpoints(self.cfg)

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
