"""What `kilnlm check` does: it counts a config's size, measures its memory and time, and runs every probe."""

import collections
import contextlib
import dataclasses
import glob
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from data import Layout, TrainLoader
from kilnlm import files
from kilnlm.capacity import gibibytes, in_child, largest_micro_batch, measure, usable_memory
from kilnlm.corpus.datasets import Datasets
from kilnlm.corpus.demo import DEMO_PATHS
from kilnlm.corpus.paths import HUB_PREFIX
from kilnlm.flops import planned_flops
from kilnlm.frozen_models import collecting_frozen_models
from kilnlm.identity import Record
from kilnlm.layers.roles import idle_params
from kilnlm.messages import RunError, UserError, first_line, is_rank_zero
from kilnlm.overview import memory_advice
from kilnlm.plugins import find
from kilnlm.pretraining import TextData, with_tokens_budget
from kilnlm.probes import probe_optimizers
from kilnlm.resolve import NO_STAGES, resolve
from kilnlm.run_folder import Progress
from kilnlm.settings import Settings, mixtures_of, optimizer_names, weights_by_path
from kilnlm.settings_checks import note_unused, refuse_layers_for_hugging_face, unused_settings
from kilnlm.stages import tokens_in
from kilnlm.training_probes import BATCHES, ROWS, run_all_probes
from models import construct_model
from torch_utils import World, destroy_ddp, explain_failures, from_rank_zero, is_out_of_memory, pytorch_setup

RANDOM_ROWS, RANDOM_DOCUMENT_TOKENS = 64, 1000
FIGURES = ("n_params", "flops_per_token", "peak_memory", "seconds", "micro_batch_size")


def check_config(given: Settings, as_json: bool) -> None:
    world = pytorch_setup(given)
    given = probe_optimizers(given, world)
    missing = _missing_data(given)
    stands_in = bool(missing and given.vocab_size)
    with contextlib.ExitStack() as stack:
        stack.enter_context(explain_failures(memory_advice(given)))
        try:
            check = Check(given, stack.enter_context(_random_data(given)) if stands_in else given, world)
        except UserError as error:
            hint = ". Given vocab_size, check works without the data" if missing and not stands_in else ""
            raise UserError(f"{error}{hint}") from None
        if as_json and is_rank_zero():  # The object is printed even after a failure, with what is known by then.
            stack.callback(lambda: print(json.dumps(check.figures), flush=True))
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(collecting_frozen_models())

        check.count()
        for label, text in check.datasets.describe(check.record, Progress()):
            is_random = label == "data" and stands_in
            print_row(label, f"random tokens, since there is no {' or '.join(missing)} yet" if is_random else text)
        try:
            check.measure()
        except Exception as error:
            print_row("peak memory", f"not known, since a trial failed: {first_line(error)}")
            from_rank_zero(check.probe, world)  # If a probe finds the fault, it has the clearer message.
            raise
        from_rank_zero(check.probe, world)
    destroy_ddp()


class Check:
    """Each method prints its lines, and puts what --json shows into `figures`."""

    def __init__(self, given: Settings, with_data: Settings, world: World) -> None:
        """`with_data` is `given`, or the same settings on random tokens."""
        self.world, self.usable = world, usable_memory(given, world)
        self.alone = World(world.device, world.dtype)  # Under torchrun, only the trials use the other ranks.
        self.figures: dict[str, Any] = dict.fromkeys(FIGURES) | {"usable_memory": self.usable, "probes": {}}
        self.has_data = with_data is given
        self.knows_length = self.has_data or not given.epochs
        data = TextData(with_data)
        if data.facts.hf_config:
            refuse_layers_for_hugging_face(given)
        note_unused(given, unused_settings(given, hugging_face=bool(data.facts.hf_config)))
        with_data = with_tokens_budget(with_data, data.facts)
        cfg = resolve(with_data, data.facts.vocab_size, data.facts.n_rows, world.size)
        self.cfg = cfg.replace(eval=given.eval is not False and bool(given.validset_path), eval_tasks=given.eval_tasks)
        self.record = Record.new(with_data, self.cfg, data.facts)
        self.datasets: Datasets = data.datasets

    def count(self) -> None:
        cfg = self.cfg
        model = construct_model(cfg.replace(**NO_STAGES), meta=True, hf_config=self.record.data.hf_config)
        total, idle = sum(param.numel() for param in model.parameters()), idle_params(model)
        self.figures["n_params"] = total
        print_row("parameters", f"{total:,}, {total - idle:,} active for a token" if idle else f"{total:,}")

        flops = total_flops = None
        try:
            by_length = {cfg.seq_len: planned_flops(model, self.alone)}
            for stage in (stage for stage in cfg.timeline if stage.seq_len not in by_length):
                shorter = construct_model(cfg.during(stage), meta=True, hf_config=self.record.data.hf_config)
                by_length[stage.seq_len] = planned_flops(shorter, self.alone)
            flops = self.figures["flops_per_token"] = by_length[cfg.seq_len]
            total_flops = sum(
                (by_length[stage.seq_len] or 0) * tokens_in([stage], 0, cfg.steps_budget) for stage in cfg.timeline
            )
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        in_all = f", {total_flops:.3g} in all" if flops and self.knows_length else ""
        print_row("FLOPs", f"{flops:,} a token{in_all}" if flops else "not known")
        if any(find("optimizer", name).closure for name in optimizer_names(cfg)):
            print_row("", "each call of the optimizer's closure costs as much again")

    def measure(self) -> None:
        cfg, world = self.cfg, self.world
        if self.record.auto_micro_batch:
            cfg = cfg.replace(micro_batch_size=largest_micro_batch(self.record, self.datasets, world) or 1)
        rows = self.figures["micro_batch_size"] = Layout(cfg, world).micro_batch_size
        size = f"with micro-batches of {rows} row{'s' * (rows > 1)}"
        # Each shape of the global batch gets a trial, with the top-level one first.
        n_steps = collections.Counter({(cfg.seq_len, cfg.batch_size): 0})
        for stage in cfg.timeline:
            n_steps[stage.seq_len, stage.batch_size] += stage.n_steps(cfg.resume_step or 0, cfg.last_step)
        trials = []
        for seq_len, batch_size in n_steps:
            shaped = self.record.replace(settings=cfg.replace(batch_size=batch_size))
            if not (found := measure(shaped, self.datasets, world, self.usable, seq_len=seq_len)):
                print_row("peak memory", f"more than the {gibibytes(self.usable)} here, {size}")
                print_row("", f"that does not fit: {memory_advice(cfg.replace(micro_batch_size=rows))}")
                return
            trials.append(found)
        full, seconds = trials[0], sum(one.step_seconds * n for one, n in zip(trials, n_steps.values(), strict=True))

        peak = max(one.peak for one in trials)
        by_steps = (cfg.save_every_steps or math.inf) < cfg.last_step
        by_timer = 60 * (cfg.save_every_minutes or math.inf) < seconds
        if cfg.save_intermediate_checkpoints and (by_steps or by_timer):  # Training goes on while the copy is written.
            peak += full.checkpoint if world.device.type == "cpu" else 0
        elif cfg.save_last_checkpoint or cfg.last_step < cfg.steps_budget:
            peak = max(one.peak_at_end for one in trials)
        self.figures |= {"peak_memory": peak, "seconds": seconds if self.knows_length else None}

        mode = f"{world.dtype_name}, {'compiled' if full.compiled else 'eager'}"
        print_row("device", f"{world.size} x {world.device_name}, {mode}")
        reserved = f" ({gibibytes(peak + full.reserved)} reserved)" if world.device.type == "cuda" else ""
        print_row("peak memory", f"{gibibytes(peak)}{reserved} of {gibibytes(self.usable)}, {size}")
        if peak + full.reserved > self.usable:
            print_row("", f"that does not fit: {memory_advice(cfg.replace(micro_batch_size=rows))}")
        if world.device.type != "cpu":
            print_row("", f"saving a checkpoint also takes {gibibytes(full.checkpoint)} of the host's memory")
        in_all = f"{_duration(seconds)} of training" if self.knows_length else "the number of steps depends on the data"
        print_row("time", f"{_duration(full.step_seconds)} a step, and {in_all}")
        self._describe_validation(full.validation_seconds / (rows * cfg.seq_len * world.size))

    def _describe_validation(self, seconds_per_token: float) -> None:
        cfg, left_out = self.cfg, "starting up, compiling, reading the data, saving"
        tokens = cfg.valid_tokens if cfg.eval else None
        if self.has_data:
            sets = (dataclasses.replace(self.datasets, held_out=[stream]) for stream in self.datasets.held_out)
            tokens = sum(one.n_valid_targets(cfg) for one in sets) * (2 if cfg.ema_decay else 1)
        if tokens:
            count = math.ceil(cfg.steps_budget / (cfg.eval_every_steps or cfg.steps_budget))
            times = f", {count:,} time{'s' * (count > 1)}" if self.knows_length else ""
            print_row("", f"a validation adds {_duration(seconds_per_token * tokens)}{times}")
        elif cfg.eval:
            left_out += ", validation"
        print_row("", f"not counted: {left_out}{', eval_tasks' if cfg.eval_tasks else ''}")

    def probe(self) -> None:
        """Raises an error unless every probe has run and none has failed."""
        small = self.cfg.replace(batch_size=ROWS, micro_batch_size=ROWS, num_workers=0, **NO_STAGES)
        loader = TrainLoader(self.datasets, self.record.replace(settings=small), self.alone)
        batches = [loader.micro_batches(index * ROWS)[0] for index in range(BATCHES)]
        verdicts = in_child(run_all_probes, self.cfg, self.alone, self.usable, self.record.data.hf_config, batches)
        if verdicts is None:
            raise RunError(
                f"out of memory: the probes need more than the {gibibytes(self.usable)} here. "
                "To probe the same layers, lower n_layers, d_model or seq_len."
            )
        for name, (outcome, detail) in verdicts.items():
            self.figures["probes"][name] = {"outcome": outcome, "detail": detail}
            print_row(name, f"{outcome}: {detail}" if detail else outcome)
        if failed := [name for name, (outcome, _) in verdicts.items() if outcome == "FAILED"]:
            raise UserError(f"this config failed the probes for: {', '.join(failed)}")


def print_row(label: str, text: str) -> None:
    if is_rank_zero():
        print(f"{label:<17}{text}", flush=True)


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"


# Random tokens stand in for data that doesn't exist yet, so that `check` can come before `prepare`.


def _missing_data(cfg: Settings) -> list[str]:
    """The data paths at which there is nothing yet. Data that is there but faulty is left to give its own error."""
    valid = cfg.validset_path if cfg.eval is not False else None
    train_paths = dict.fromkeys(path for mixture in mixtures_of(cfg) for path in weights_by_path(mixture))
    valid_paths = valid.values() if isinstance(valid, dict) else [valid]
    return [path for path in (*train_paths, *valid_paths) if path and not _exists(path)]


def _exists(name: str) -> bool:
    if name in DEMO_PATHS or name.startswith(HUB_PREFIX):
        return True
    path = files.user_path(name)
    return path.exists() or bool(glob.glob(str(path), recursive=True))


@contextlib.contextmanager
def _random_data(cfg: Settings) -> Iterator[Settings]:
    """The same settings, except that they train on random tokens and name no data to score."""
    separator = cfg.separator_id or 0
    ids = np.random.default_rng(0).integers(cfg.vocab_size or 1, size=RANDOM_ROWS * cfg.seq_len + 1)
    ids[::RANDOM_DOCUMENT_TOKENS] = separator
    changes: dict[str, Any] = {"validset_path": None, "eval": None, "eval_tasks": None, "separator_id": separator}
    stages = (cfg.stages or {}).items()
    changes["stages"] = {key: {k: v for k, v in own.items() if k != "trainset_path"} for key, own in stages} or None
    if cfg.epochs:  # The run's length is unknown, so any that has room for its schedule will do.
        changes |= {"epochs": None, "steps_budget": 1 << 20}
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "random.npy"), ids)
        yield cfg.replace(trainset_path=str(Path(folder, "random.npy")), **changes)
