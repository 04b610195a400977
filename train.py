"""Train one model: `python train.py --config FILE [key=value ...]`, or the same under torchrun.

A step is one update of the weights. It reads one global batch as several micro-batches (data.py), accumulates their
gradients and steps the optimizer (engine.py). Then it saves (checkpoint_utils.py), validates and logs, when due.

A run's whole state is its weights, its optimizers' state, and the counts of steps, rows and tokens in `Progress`. The
next batch, the learning rate and every random seed are computed from the settings and those counts. So there is no
state of a data loader, a scheduler or a random generator to save, and all three ways to start use the same loop:

- **A new run** starts at step 0 in the folder `<out_dir>/<exp_name>`.
- **A resumed run** is the same command again; it needs no flag. It loads the folder's newest intact checkpoint that
  has optimizer state, drops the metrics logged after it, and continues exactly as if it had never stopped. Settings
  that say how to execute the run, such as the micro-batch size or the number of ranks, may change, and then the numbers
  agree up to rounding. The budget may grow if the schedule allows it, as `wsd` does. Any other change is refused.
- **A branch** (`resume=true resume_exp_name=PARENT`) loads another run's checkpoint and continues in a folder of its
  own, where it may change training settings. The parent's checkpoints and metrics stay as they are.

A **cooldown** is a branch with `resume=true scheduler=linear_cooldown resume_step=N cooldown_steps=K`. By default its
folder is inside the parent's. It takes over the weights, optimizer state and counts of the parent's checkpoint at step
N, so it reads the rows that the parent would have read next. It has no warm-up: the learning rate falls from the
parent's value at step N to `lr_end`, and the run ends at step N + K. One long run at a constant learning rate can thus
give a finished model for every budget at which it saved a checkpoint.
"""

import contextlib
import dataclasses
import sys
from typing import Any

from checkpoint_utils import Checkpointer, maybe_load_checkpoint
from kilnlm.cli import parse_train_command, run_command
from kilnlm.experiment.overview import note_unused_settings, print_ending, print_overview
from kilnlm.experiment.record import Job, Progress, UpdateStats
from kilnlm.experiment.resume import name_cooldown_branch, plan_start, with_defaults_of_its_release
from kilnlm.experiment.run_files import STOP, TRACE, run_path
from kilnlm.experiment.run_folder import RunFolder
from kilnlm.experiment.run_log import RunLog
from kilnlm.experiment.status import attempt
from kilnlm.messages import notice
from kilnlm.optim.optimizers import with_tried_optimizers
from kilnlm.pretraining import Pretraining, with_tokens_budget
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


def train(given: Settings, job: Job | None = None) -> None:
    """Train with the settings as the user gave them. `job` is the run's place in a sweep, if it has one."""
    given = name_cooldown_branch(checked(given, notes=job is None))  # A job's notes have been printed already.
    folder = RunFolder(run_path(given))
    with (
        attempt(folder.path),  # Tells a sweep why its job failed.
        StopFlag(folder.path / STOP, given.max_minutes) as stop,
        explain_failures(),
        contextlib.closing(folder),
    ):
        run(given, pytorch_setup(given), folder, stop, job or Job())
        destroy_ddp()  # Not after an error, because it would wait for ranks that may be gone.


def run(given: Settings, world: World, folder: RunFolder, stop: StopFlag, job: Job) -> None:
    given = with_tried_optimizers(with_defaults_of_its_release(given), world.device)
    task = open_task(given)
    if given.tokens_per_param:
        given = with_tokens_budget(given, task.facts())

    # Rank 0 looks at the folder and decides for all ranks whether this is a new run, a resumed run or a branch.
    start = from_rank_zero(lambda: plan_start(given, task.facts(), world.size, folder, job), world)
    cfg = start.record.settings  # The settings with everything resolved: for example, the budget is now in steps.
    if start.finished:
        notice(f"{folder.path} is already finished, at step {cfg.steps_budget}; over_write=true would start afresh")
        return
    note_unused_settings(given, start, world.device.type, world.size, task.token_dtypes)

    engine = task.build(start.record, world, fresh=not start.checkpoint)
    start = dataclasses.replace(start, record=task.record)  # The record now has the checksum of init_from's weights.
    progress = maybe_load_checkpoint(start, engine)
    print_overview(start, engine.facts(), task.describe(progress))
    if cfg.print_parameters:
        notice(engine.parameter_table())

    with (
        RunLog(folder, start, engine.facts(), job) as log,
        Checkpointer(engine, start.record, folder) as checkpoints,  # It also saves if an error ends the loop.
        profiler(cfg.profile_steps, folder.path / TRACE, world) as profiler_step,
    ):
        stop.conditions["its folder was moved or deleted"] = log.folder_has_moved
        if start.pending_log_row:  # The last process saved this step, but ended before it had logged it.
            scores = task.validate(engine, stop) if cfg.is_due(progress.step, cfg.eval_every_steps) else {}
            log.write(progress, start.pending_log_row, scores)

        while progress.step < cfg.last_step and not log.stop_reason:
            # Accumulate the gradients of this rank's part of the global batch.
            stopwatch = Stopwatch()
            rows = cfg.rows_at(progress.step)  # This is batch_size, unless the batch size is still ramping up.
            batches = on_all_ranks(world, task.train_data.micro_batches, progress.rows_seen, rows)
            for batch in batches:
                engine.step(batch, last=batch is batches[-1])

            # Update the weights. If any rank wants to stop or to save, `stats` tells all of them.
            stats = engine.update(progress.step, stop=bool(stop.reason()), save=checkpoints.timer_has_expired())
            if cfg.mode == "pretrain":  # Count input tokens, including those whose targets are masked.
                stats = dataclasses.replace(stats, tokens=rows * cfg.seq_len)
            stats = dataclasses.replace(stats, **stopwatch.read())
            progress = advance(progress, rows, stats)
            log.remember(progress, stats, stop.agreed_reason() if stats.stop else None)
            profiler_step()

            # Save first, since validation may be slow or may fail. Then validate and log.
            checkpoints.save_if_due(progress, stats)
            scores = task.validate(engine, stop) if cfg.is_due(progress.step, cfg.eval_every_steps) else {}
            on_all_ranks(world, log.write, progress, stats, scores)

    if log.finished and world.rank == 0:
        task.show(engine)
    print_ending(given, log.progress.step, log.finished, log.stop_reason, folder.path)


def advance(progress: Progress, rows: int, stats: UpdateStats) -> Progress:
    return Progress(
        step=progress.step + 1,
        rows_seen=progress.rows_seen + rows,
        tokens_seen=progress.tokens_seen + stats.tokens,
        seconds=progress.seconds + stats.seconds,
        compile_seconds=progress.compile_seconds + stats.compile_seconds,
    )


def open_task(given: Settings) -> Any:
    """A task opens the data, builds the model and validates it. The usual one is next-token prediction."""
    if given.mode == "amortize":
        from kilnlm.memory.training import Amortizing

        return Amortizing(given)
    return Pretraining(given)


def main(argv: list[str]) -> None:
    train(*parse_train_command(argv))


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
