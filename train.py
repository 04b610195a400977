"""Train one model: `python train.py --config FILE [key=value ...]`, or the same under torchrun."""

import contextlib
import sys
import time

import torch

from checkpoint_utils import Checkpointer, maybe_load_checkpoint
from corpus.datasets import open_datasets
from corpus.tokenizers import load_tokenizer
from data import Batch, get_dataloaders
from engine import TorchEngine
from experiment.cli import parse_train_command, run_command
from experiment.messages import UserError, notice
from experiment.overview import print_overview
from experiment.record import DataFacts, Job, Progress, Record
from experiment.resume import name_branch, plan_start
from experiment.run_folder import PLOT, STOP, TRACE, RunFolder, run_path
from experiment.run_log import RunLog
from experiment.settings import Settings
from memory.training import Amortizing
from models import construct_model
from torch_utils import StopFlag, World, destroy_ddp, explain_failures, from_rank_zero, profiler, pytorch_setup
from transfer.decoding import Sampling, generate
from transfer.init_from import load_initial_weights, with_architecture


def train(given: Settings, job: Job | None = None) -> None:
    given = name_branch(given)
    folder = RunFolder(run_path(given))
    with StopFlag(folder.path / STOP, given.max_minutes) as stop, explain_failures(), contextlib.closing(folder):
        run(given, pytorch_setup(given), folder, stop, job or Job())
        destroy_ddp()  # Not after an error: it would wait for ranks that may be gone.


def run(given: Settings, world: World, folder: RunFolder, stop: StopFlag, job: Job) -> None:
    mode = MODES[given.mode](given)
    start = from_rank_zero(lambda: plan_start(given, mode.facts(), world.size, folder, job), world)
    cfg = start.record.settings
    if start.finished:
        notice(f"{folder.path} is already finished, at step {cfg.steps_budget}; over_write=true would start afresh")
        return
    engine = mode.build(start.record, world, fresh=not start.checkpoint)
    progress = maybe_load_checkpoint(start, engine)
    print_overview(start, engine.facts(), mode.describe(progress))
    if cfg.print_parameters:
        notice(engine.parameter_table())

    with (
        RunLog(folder, start, engine.facts(), job) as log,
        Checkpointer(engine, start.record) as checkpoints,
        profiler(cfg.profile_steps, folder.path / TRACE, world) as mark_step,
    ):
        while progress.step < cfg.last_step:
            began = time.perf_counter()
            batches = mode.micro_batches(progress.rows_seen)
            for batch in batches:
                engine.step(batch, last=batch is batches[-1])
            stats = engine.update(progress.step, stop=bool(stop.reason()))
            progress = progress.advance(cfg.batch_size, stats.tokens)
            seconds = time.perf_counter() - began
            mark_step()

            valid = mode.validate(engine) if cfg.is_due(progress.step, cfg.eval_every_steps) else {}
            log.after_update(progress, stats, seconds, valid)
            checkpoints.after_update(progress, stopping=stats.stop or progress.step == cfg.last_step)
            if stats.stop:
                log.stop_reason = stop.reason() or "asked by another rank"
                break

    if progress.step < cfg.steps_budget:
        again = "Run the same command" if log.stop_reason else "Raise stop_at_step or leave it out"
        notice(f"stopped at step {progress.step} ({log.stop_reason or 'stop_at_step'}). {again} to go on.")
    elif world.rank == 0:
        mode.show(engine)
        print(f"finished at step {progress.step}. The loss curves are in {folder.path / PLOT}")


class Pretraining:
    """A mode chooses the model and the rows. This one is next-token prediction."""

    def __init__(self, given: Settings) -> None:
        self.given, self.datasets = given, open_datasets(given)

    def facts(self) -> DataFacts:
        return with_architecture(self.given, self.datasets)

    def build(self, record: Record, world: World, fresh: bool) -> TorchEngine:
        self.record, cfg = record, record.settings
        self.train_data, self.valid_data = get_dataloaders(record, self.datasets, world)
        engine = TorchEngine(construct_model(cfg, meta=True, hf_config=record.data.hf_config), cfg, world)
        if fresh:
            load_initial_weights(engine)
        return engine

    def describe(self, progress: Progress) -> list[tuple[str, str]]:
        return self.datasets.describe(self.record, progress)

    def micro_batches(self, rows_seen: int) -> list[Batch]:
        return self.train_data.micro_batches(rows_seen)

    def validate(self, engine: TorchEngine) -> dict[str, float]:
        return self.datasets.valid_metrics(engine.evaluate(self.valid_data)) if self.valid_data else {}

    def show(self, engine: TorchEngine) -> None:
        vocabulary, cfg = self.datasets.vocabulary, engine.cfg
        if not cfg.sample_tokens or not vocabulary or engine.sharded:
            return
        try:
            tokenizer = load_tokenizer(vocabulary.name)
        except UserError as error:
            notice(f"warning: no sample: {error}")
            return
        prompt = self.datasets.train[0].read(0, 1).tolist()
        how = Sampling(cfg.sample_tokens, vocabulary.size, temperature=0.7, seed=cfg.seed)
        with torch.compiler.set_stance("force_eager"):  # Each length would be compiled anew.
            ids = [id for _, id in generate(engine.model, {0: prompt}, how)]
        print(f"\nA sample from the model:\n\n{tokenizer.to_text(prompt + ids)}\n")


MODES: dict[str, type[Pretraining | Amortizing]] = {"pretrain": Pretraining, "amortize": Amortizing}


def main(argv: list[str]) -> None:
    train(*parse_train_command(argv))


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
