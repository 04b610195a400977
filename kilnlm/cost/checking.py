"""What `kilnlm check` does: it counts a config's size, estimates its memory and time, and runs every probe."""

import contextlib
import dataclasses
import json
import sys
from typing import Any

from data import TrainLoader
from kilnlm.corpus.datasets import Datasets
from kilnlm.cost.estimate import describe, estimate, estimate_from_fewer_layers
from kilnlm.cost.limits import gibibytes, refusing_more_than, usable_host_memory, usable_memory
from kilnlm.cost.stand_in import missing_data, random_data
from kilnlm.frozen_models import collecting_frozen_models
from kilnlm.identity import Record
from kilnlm.layers.roles import idle_params
from kilnlm.messages import RunError, UserError, first_line, is_rank_zero
from kilnlm.optim.optimizers import check_optimizer_settings
from kilnlm.overview import memory_advice
from kilnlm.plugins import find
from kilnlm.pretraining import Pretraining, with_tokens_budget
from kilnlm.probes.flops import planned_flops
from kilnlm.probes.runner import Verdict, run_probe
from kilnlm.probes.suite import BATCHES, ROWS, all_probes
from kilnlm.resolve import resolve
from kilnlm.run_folder import Progress
from kilnlm.settings import Settings, optimizer_names
from kilnlm.settings_checks import note_unused, refuse_layers_for_hugging_face, unused_settings
from models import Transformer, construct_model
from torch_utils import World, destroy_ddp, explain_failures, is_out_of_memory, pytorch_setup

# A model is built only if there are this many bytes for each parameter: its weight, its gradient and AdamW's moments.
BYTES_TO_TRAIN = 16


def check_config(given: Settings, as_json: bool) -> None:
    world = pytorch_setup(given)
    given = check_optimizer_settings(given, world.device)
    usable, missing = usable_memory(given, world), missing_data(given)
    figures: dict[str, Any] = dict.fromkeys(("n_params", "flops_per_token", "peak_memory", "seconds"))
    figures |= {"micro_batch_size": None, "usable_memory": usable, "probes": {}}
    with contextlib.ExitStack() as stack:
        stack.enter_context(explain_failures(memory_advice(given)))
        stands_in = bool(missing and given.vocab_size)
        try:
            check = Check(given, stack.enter_context(random_data(given)) if stands_in else given, world, figures)
        except UserError as error:
            hint = ". Given vocab_size, check works without the data" if missing and not stands_in else ""
            raise UserError(f"{error}{hint}") from None
        if as_json and is_rank_zero():  # The object is printed even after a failure, with what is known by then.
            stack.callback(lambda: print(json.dumps(figures), flush=True))
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(refusing_more_than(usable, world.device))
        stack.enter_context(collecting_frozen_models())

        check.count()
        check.describe_data(missing if stands_in else [])
        try:
            check.estimate()
        except Exception as error:
            if world.size > 1:
                raise
            print_row("peak memory", f"not known, since a trial failed: {first_line(error)}")
            check.probe()  # If a probe finds the fault, it has the clearer message.
            raise
        check.probe()
    destroy_ddp()


class Check:
    """Each method prints its lines, and puts what --json shows into `figures`."""

    def __init__(self, given: Settings, with_data: Settings, world: World, figures: dict[str, Any]) -> None:
        """`with_data` is `given`, or the same settings on random tokens."""
        self.given, self.world, self.figures = given, world, figures
        self.alone = World(world.device, world.dtype)  # Under torchrun, only the trials use the other ranks.
        self.usable: int = figures["usable_memory"]
        self.has_data = with_data is given
        self.knows_length = self.has_data or not given.epochs
        task = Pretraining(with_data)
        facts = task.facts()
        if facts.hf_config:
            refuse_layers_for_hugging_face(given)
        note_unused(given, unused_settings(given, hugging_face=bool(facts.hf_config)))
        with_data = with_tokens_budget(with_data, facts)
        cfg = resolve(with_data, facts.vocab_size, facts.n_rows, world.size)
        self.cfg = cfg.replace(eval=given.eval is not False and bool(given.validset_path), eval_tasks=given.eval_tasks)
        self.record = Record.new(with_data, self.cfg, facts)
        self.datasets: Datasets = task.datasets

    def count(self) -> None:
        cfg = self.cfg
        model = construct_model(cfg, meta=True, hf_config=self.record.data.hf_config)
        self.is_transformer = isinstance(model, Transformer)
        total, idle = sum(param.numel() for param in model.parameters()), idle_params(model)
        self.figures["n_params"] = total
        print_row("parameters", f"{total:,}, {total - idle:,} active for a token" if idle else f"{total:,}")

        try:
            flops = planned_flops(model, self.alone)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            flops = None
        self.figures["flops_per_token"] = flops
        tokens = cfg.rows_in(0, cfg.steps_budget) * cfg.seq_len
        in_all = f", {flops * tokens:.3g} in all" if flops and self.knows_length else ""
        print_row("FLOPs", f"{flops:,} a token{in_all}" if flops else "not known")
        if any(find("optimizer", name).closure for name in optimizer_names(cfg)):
            print_row("", "each call of the optimizer's closure costs as much again")

    def describe_data(self, missing: list[str]) -> None:
        for label, text in self.datasets.describe(self.record, Progress()):
            is_random = label == "data" and missing
            print_row(label, f"random tokens, since there is no {' or '.join(missing)} yet" if is_random else text)

    def _has_room_for_model(self, shards: int = 1) -> bool:
        n_params = self.figures["n_params"] / shards
        fits_host = self.world.device.type == "cpu" or 4 * n_params <= usable_host_memory()  # It is built there.
        return not self.is_transformer or (BYTES_TO_TRAIN * n_params <= self.usable and fits_host)

    def estimate(self) -> None:
        cfg, world = self.cfg, self.world
        arguments = self.record, self.datasets, world, self.usable, self.figures["flops_per_token"]
        found = None
        if self._has_room_for_model(world.size if cfg.parallel == "fsdp" else 1):
            found = estimate(*arguments)
        if not found and self.is_transformer:
            found = estimate_from_fewer_layers(*arguments)
        if not found:
            advice = memory_advice(cfg.replace(micro_batch_size=1))
            print_row("peak memory", f"more than the {gibibytes(self.usable)} here, even for one row")
            print_row("", f"that does not fit: {advice}")
            return

        self.figures |= {"peak_memory": round(found.peak_memory), "micro_batch_size": found.rows}
        self.figures["seconds"] = found.seconds if self.knows_length else None
        valid_tokens = cfg.valid_tokens if cfg.eval else None
        if self.has_data:
            sets = (dataclasses.replace(self.datasets, held_out=[stream]) for stream in self.datasets.held_out)
            valid_tokens = sum(one.n_valid_targets(cfg) for one in sets) * (2 if cfg.ema_decay else 1)
        for label, text in describe(found, cfg, world, self.usable, valid_tokens, self.knows_length):
            print_row(label, text)

    def probe(self) -> None:
        """Raises an error unless every probe has run and none has failed."""
        cfg, hf_config = self.cfg, self.record.data.hf_config
        no_room = f"out of memory: the probes need more than the {gibibytes(self.usable)} here"
        no_room += ". To probe the same layers, lower n_layers, d_model or seq_len."
        if not self._has_room_for_model():
            raise RunError(no_room)
        small = cfg.replace(batch_size=ROWS, micro_batch_size=ROWS, num_workers=0)
        loader = TrainLoader(self.datasets, dataclasses.replace(self.record, settings=small), self.alone)
        batches = [loader.micro_batches(index * ROWS)[0] for index in range(BATCHES)]
        verdicts: dict[str, Verdict] = {}
        try:
            for probe in all_probes(lambda cfg: construct_model(cfg, hf_config=hf_config), cfg, self.alone, batches):
                verdict = verdicts[probe.name] = run_probe(probe)
                self.figures["probes"][probe.name] = dataclasses.asdict(verdict)
                print_row(probe.name, str(verdict))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            ran_out = True
        else:
            ran_out = False
        if failed := [name for name, verdict in verdicts.items() if verdict.outcome == "FAILED"]:
            raise UserError(f"this config's results would be wrong: see {', '.join(failed)}")
        if ran_out:
            raise RunError(no_room)


def print_row(label: str, text: str) -> None:
    if is_rank_zero():
        print(f"{label:<17}{text}", flush=True)
