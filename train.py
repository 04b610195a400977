"""Train one model: `python train.py --config FILE [key=value ...]`, or the same under torchrun.

A step is one update of the weights. It reads one global batch as several micro-batches (data.py), accumulates their
gradients and steps the optimizer (engine.py). Then it saves (checkpoint_utils.py), validates, and appends a line to
the run's metrics.jsonl, each when it is due. By default the rows are shuffled, the optimizer is AdamW, the gradient's
norm is clipped to 1, and the learning rate follows a cosine. kilnlm/settings.py has every setting and its default.

A run's state is its weights, its optimizers' state, and the counts of steps, rows and tokens in `Progress`. The next
batch, the learning rate and every random seed are computed from the settings and those counts. So there is no
state of a data loader, a scheduler or a random generator to save, and all three ways to start use the same loop:

- **A new run** starts at step 0 in the folder `<out_dir>/<exp_name>`. On SIGTERM or Ctrl-C it finishes its step,
  saves, and exits with code 0.
- **A resumed run** is the same command again; it needs no flag (`resume=true` alone only insists that there is a
  run). It loads the folder's newest intact checkpoint that has optimizer state, drops the metrics logged after it,
  and continues exactly as if it had never stopped. The `execution` settings may change: hardware, micro-batch size,
  logging, validation and saving. With other micro-batches or ranks the numbers agree up to rounding, unless the model
  draws random numbers, as dropout does. The budget may grow if no past learning rate depended on it, as under
  `scheduler=wsd` (warm-up, stable, decay). Any other change is refused.
- **A branch** is the parent's command plus `resume=true resume_exp_name=PARENT exp_name=NEW`. It loads the parent's
  checkpoint and continues in a folder of its own, where it may change training settings. The parent's checkpoints and
  metrics stay as they are, and the parent may still be running.

A **cooldown** is a branch: the parent's command plus `resume=true scheduler=linear_cooldown resume_step=N
cooldown_steps=K`. The parent must have saved its whole state at step N, as `save_every_steps` does by default. Without
`resume_exp_name`, `exp_name` names the parent, and the cooldown's folder is `<parent>/cooldown_from_N_for_K`. It takes
over the weights, optimizer state and counts of that checkpoint, so it reads the rows that the parent would have read
next. The checkpoint also holds the parent's next learning rate, L. With no warm-up and the default `cooldown_shape`,
the cooldown's update k = 0, ..., K - 1 uses L + (lr_end - L) k / K, and is logged as step N + k + 1. `lr_end` comes
from that command as usual, and is 0 by default. The run ends at step N + K, whatever `steps_budget` says. One long run
at a constant learning rate can thus give a finished model for every budget at which it saved a checkpoint.
"""

import contextlib
import dataclasses
import sys
from typing import TYPE_CHECKING

from checkpoint_utils import Checkpointer, load_checkpoint
from engine import TorchEngine
from kilnlm.cli import parse_train_command, run_command
from kilnlm.flops import FlopMeter
from kilnlm.frozen_models import collecting_frozen_models, with_frozen_models
from kilnlm.log import RunLog
from kilnlm.messages import notice
from kilnlm.overview import memory_advice, model_facts, note_unused_settings, print_ending, print_overview
from kilnlm.pretraining import TextData, with_tokens_budget
from kilnlm.probes import probe_model, probe_optimizers
from kilnlm.resume import Command, Start, plan_start
from kilnlm.run_folder import STOP, TRACE, Job, Progress, RunFolder, UpdateStats, attempt, run_path
from kilnlm.settings import Settings
from kilnlm.state import Snapshot
from models import construct_model
from torch_utils import (
    StopFlag,
    Stopwatch,
    World,
    destroy_ddp,
    explain_failures,
    from_rank_zero,
    on_all_ranks,
    peak_memory,
    profiler,
    pytorch_setup,
)

if TYPE_CHECKING:
    from kilnlm.memory.training import MemoryData


def main(argv: list[str]) -> None:
    given, job = parse_train_command(argv)  # It also imports the plugins that the settings name.
    train(given, job)


def train(given: Settings, job: Job | None = None) -> None:
    """Train with the settings that the user gave. `job` is the run's place in a sweep, if it has one."""
    folder = RunFolder(run_path(given))  # While it is open, no other process may write there.
    with (
        attempt(folder.path),  # It tells a sweep why its job failed.
        StopFlag(folder.path / STOP, given.max_minutes) as stop,  # It catches the signals that ask for a stop.
        explain_failures(memory_advice(given)),
        contextlib.closing(folder),
        Snapshot(),  # A later run in this process must find the plugins' global variables as they were.
    ):
        world = pytorch_setup(given)  # This process's device, its rank and the number of ranks.
        run(given, world, folder, stop, job or Job())
        destroy_ddp()  # Not after an error, because it would wait for ranks that may be gone.


def run(given: Settings, world: World, folder: RunFolder, stop: StopFlag, job: Job) -> None:
    # By default `given` stays as it is. A user's optimizer is tried first, and if it can't decay weights as AdamW does,
    # weight_decay defaults to 0. A budget in tokens per parameter becomes one in tokens.
    given = probe_optimizers(given, world)
    data = open_data(given)  # The token files. data.py's TrainLoader and ValidLoader cut them into batches.
    given = with_tokens_budget(given, data.facts)

    # Rank 0 looks at the folder and decides for all ranks whether this is a new run, a resumed run or a branch.
    # `start` has the checkpoint to load, if any, and its `progress`. `start.record` describes the run (its settings,
    # and checksums of its data and code), and is saved with it.
    command = Command(given, data.facts, world.size, world.dtype_name)
    start = from_rank_zero(lambda: plan_start(command, folder, job), world)
    if start.finished:
        last = start.record.settings.steps_budget
        notice(f"{folder.path} is already finished, at step {last}; over_write=true would start afresh")
        return
    note_unused_settings(given, start)
    if given.micro_batch_size == "auto" and isinstance(data, TextData):
        from kilnlm.capacity import with_largest_micro_batch

        start = with_largest_micro_batch(start, data.datasets, world)

    loader = data.train_loader(start.record, world)
    engine, flop_meter, start = build_engine(data, start, world)
    cfg = start.record.settings  # This is `given` with everything filled in: the budget is now in steps, for example.
    if start.checkpoint:
        load_checkpoint(start.checkpoint, engine)
    progress = start.progress
    size_and_hardware = model_facts(engine)
    print_overview(start, engine, size_and_hardware, data.describe(start.record, progress))

    def validate_if_due() -> dict[str, float | None]:
        """The validation loss is engine.py's `mean_loss` over a ValidLoader."""
        return data.validate(engine, stop) if cfg.is_due(progress.step, cfg.eval_every_steps) else {}

    on_log = engine.callbacks.on_log if engine.callbacks else None
    with (
        RunLog(folder, start, size_and_hardware, job, lambda: peak_memory(world.device), on_log) as log,
        Checkpointer(engine, start.record, folder) as checkpoints,  # It also saves if an error ends the loop.
        profiler(cfg.profile_steps, folder.path / TRACE, world) as profiler_step,
    ):
        stop.conditions["its folder was moved or deleted"] = folder.is_lost
        if start.pending_log_row:  # The last process saved this step but never logged it. `log` got it from `start`.
            log.write(validate_if_due())

        stop_reason = None
        while progress.step < cfg.last_step and not stop_reason:  # last_step is steps_budget, or stop_at_step.
            # A model's cost may change as it trains. Measuring doesn't affect training, and sets the next such step.
            if progress.step >= progress.measure_flops_at:
                progress = flop_meter.measure(progress)
            stopwatch = Stopwatch()

            # Accumulate the gradients of this rank's part of the global batch.
            stage = cfg.stage_at(progress.step)  # It has batch_size and seq_len, which only `stages` and a ramp change.
            batches = on_all_ranks(world, loader.micro_batches, progress.rows_seen, stage.batch_size)
            data_seconds = stopwatch.read()["seconds"]
            for batch in batches:
                engine.step(batch, last=batch is batches[-1])  # One forward and backward pass.

            # Update the weights. If any rank wants to stop or to save, `stats` tells all of them.
            stats = engine.update(progress.step, stop=bool(stop.reason()), save=checkpoints.timer_has_expired())
            if isinstance(data, TextData):  # Budgets and speeds count all input tokens, and not only the scored ones.
                stats = dataclasses.replace(stats, tokens=stage.batch_size * stage.seq_len)
            stats = dataclasses.replace(stats, **stopwatch.read(), data_seconds=data_seconds)
            progress = advance(progress, stage.batch_size, stats)
            stop_reason = stop.agreed_reason() if stats.stop else None
            log.remember(progress, stats, stop_reason)  # So this update is logged even if one of the next lines fails.
            profiler_step()

            # Save first, since validation may be slow or may fail. Then validate and log.
            checkpoints.save_if_due(progress, stats)
            scores = validate_if_due()
            on_all_ranks(world, log.write, scores)  # It appends the remembered update and the scores, if a row is due.

    if log.finished and world.rank == 0:
        data.show_sample(engine)
    print_ending(given, progress.step, log.finished, log.stop_reason, folder.path)


def open_data(given: Settings) -> "TextData | MemoryData":
    if given.mode == "amortize":  # This trains a memory for a frozen model. See docs/memory.md.
        from kilnlm.memory.training import MemoryData

        return MemoryData(given)
    return TextData(given)


def build_engine(data: "TextData | MemoryData", start: Start, world: World) -> tuple[TorchEngine, FlopMeter, Start]:
    """Build the model and its engine. The checksums of any other models that they read are added to `start.record`."""
    record, cfg, is_new = start.record, start.record.settings, not start.checkpoint
    if not isinstance(data, TextData):
        engine = TorchEngine(data.model, cfg, world)  # type: ignore[arg-type]
        return engine, FlopMeter(engine), start

    with collecting_frozen_models() as frozen:  # A plugin may load one, such as a teacher.
        is_sharded = cfg.parallel == "fsdp" and world.size > 1
        model = construct_model(cfg, meta=is_sharded, hf_config=record.data.hf_config)
        probe_model(model, world)  # It refuses a model that looks ahead, for example.
        init_from = data.starting_point if is_new else None
        engine = TorchEngine(model, cfg, world, init_from.load_weights if init_from else None)
        flop_meter = FlopMeter(engine)
    if is_sharded:
        from kilnlm.optim.probes import refuse_wrong_on_shards

        refuse_wrong_on_shards(model, cfg)
    if init_from:
        record = record.replace(init_digest=init_from.checksum)
    record = with_frozen_models(record, frozen, data.datasets.vocabulary, world, is_new)
    return engine, flop_meter, dataclasses.replace(start, record=record)


def advance(progress: Progress, rows: int, stats: UpdateStats) -> Progress:
    return dataclasses.replace(
        progress,
        step=progress.step + 1,
        rows_seen=progress.rows_seen + rows,
        tokens_seen=progress.tokens_seen + stats.tokens,
        seconds=progress.seconds + stats.seconds,
        compile_seconds=progress.compile_seconds + stats.compile_seconds,
        data_seconds=progress.data_seconds + stats.data_seconds,
        flops=progress.flops + (1 + stats.replays) * stats.tokens * (progress.flops_per_token or 0),
    )


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
