"""Train one model: `python train.py --config FILE [key=value ...]`, or the same under torchrun."""

import contextlib
import dataclasses
import sys

from checkpoint_utils import Checkpointer, maybe_load_checkpoint
from kilnlm.cli import parse_train_command, run_command
from kilnlm.experiment.overview import note_circumstances, print_ending, print_overview
from kilnlm.experiment.record import Job
from kilnlm.experiment.resume import name_cooldown_branch, plan_start, with_defaults_of_its_release
from kilnlm.experiment.run_files import STOP, TRACE, run_path
from kilnlm.experiment.run_folder import RunFolder
from kilnlm.experiment.run_log import RunLog
from kilnlm.experiment.status import attempt
from kilnlm.memory.training import Amortizing
from kilnlm.messages import notice
from kilnlm.optim.optimizers import with_tried_optimizers
from kilnlm.pretraining import Pretraining
from kilnlm.settings.config_file import checked
from kilnlm.settings.keys import Settings
from torch_utils import (
    StopFlag,
    Stopwatch,
    World,
    destroy_ddp,
    explain_failures,
    from_rank_zero,
    on_all_ranks,
    profiler,
    pytorch_setup,
)

MODES: dict[str, type[Pretraining | Amortizing]] = {"pretrain": Pretraining, "amortize": Amortizing}


def train(given: Settings, job: Job | None = None) -> None:
    given = name_cooldown_branch(checked(given, notes=job is None))  # A job's notes came when it was read.
    folder = RunFolder(run_path(given))
    with (
        attempt(folder.path),
        StopFlag(folder.path / STOP, given.max_minutes, folder) as stop,
        explain_failures(),
        contextlib.closing(folder),
    ):
        run(given, pytorch_setup(given), folder, stop, job or Job())
        destroy_ddp()  # Not after an error: it would wait for ranks that may be gone.


def run(given: Settings, world: World, folder: RunFolder, stop: StopFlag, job: Job) -> None:
    given = with_tried_optimizers(with_defaults_of_its_release(given), world.device)
    mode = MODES[given.mode](given)
    start = from_rank_zero(lambda: plan_start(given, mode.facts(), world.size, folder, job), world)
    cfg = start.record.settings
    if start.finished:
        notice(f"{folder.path} is already finished, at step {cfg.steps_budget}; over_write=true would start afresh")
        return
    note_circumstances(given, start, world.device.type, world.size, mode.token_dtypes)
    engine = mode.build(start.record, world, fresh=not start.checkpoint)
    start = dataclasses.replace(start, record=mode.record)  # It now knows the first weights too.
    progress = maybe_load_checkpoint(start, engine)
    print_overview(start, engine.facts(), mode.describe(progress))
    if cfg.print_parameters:
        notice(engine.parameter_table())

    def validate() -> dict[str, float | None]:
        return mode.validate(engine, stop) if cfg.is_due(progress.step, cfg.eval_every_steps) else {}

    with (
        RunLog(folder, start, engine.facts(), job) as log,
        Checkpointer(engine, start.record, folder) as checkpoints,  # Whatever ends the loop, sound weights are saved.
        profiler(cfg.profile_steps, folder.path / TRACE, world) as mark_step,
    ):
        if start.pending_log_row:
            log.after_update(progress, start.pending_log_row, start.pending_log_row.seconds, validate())
        while progress.step < cfg.last_step and not log.stop_reason:
            stopwatch, rows = Stopwatch(), cfg.rows_at(progress.step)
            batches = on_all_ranks(world, mode.micro_batches, progress.rows_seen, rows)
            for batch in batches:
                engine.step(batch, last=batch is batches[-1])
            stats = engine.update(progress.step, stop=bool(stop.reason()))
            tokens = rows * cfg.seq_len if cfg.mode == "pretrain" else stats.tokens  # Unscored ones are read too.
            seconds, compile_seconds = stopwatch.read()
            stats = dataclasses.replace(stats, tokens=tokens, seconds=seconds, compile_seconds=compile_seconds)
            progress = progress.advance(rows, stats)
            mark_step()

            log.reached(progress, stats, stats.stop and (stop.reason() or "asked by another rank"))
            checkpoints.after_update(progress, stats.stop or progress.step == cfg.last_step, stats)
            on_all_ranks(world, log.after_update, progress, stats, stats.seconds, validate())

    if log.finished and world.rank == 0:
        mode.show(engine)
    print_ending(given, log, folder.path)


def main(argv: list[str]) -> None:
    train(*parse_train_command(argv))


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
