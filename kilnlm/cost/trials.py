"""A trial trains a throwaway copy of the run's model for a few updates, and measures its memory and time.

It uses the run's own engine, ranks and precision, so it needs to know nothing about the layers or the optimizer. The
size of a trial is the number of tokens in its micro-batch: some whole rows, or one shortened row.
"""

import contextlib
import dataclasses
import gc
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from data import Batch, Layout, TrainLoader
from engine import TorchEngine
from kilnlm.corpus.datasets import Datasets
from kilnlm.cost.limits import heap_in_use, peak_taken
from kilnlm.frozen_models import collecting_frozen_models
from kilnlm.identity import Record
from kilnlm.messages import collect_notices
from kilnlm.optim.state import read_state
from kilnlm.pretraining import build_engine
from kilnlm.probes.suite import shortened
from torch_utils import World, all_gather, is_out_of_memory, local, peak_memory, reset_peak_memory, seeded

# After an update that warms up, a trial times this many, or fewer if they take longer than this.
TIMED_UPDATES, TIMED_SECONDS = 5, 2.0
# With several ranks a trial must not run out of memory, so this allows for an allocator that wastes more than before.
CAUTION = 1.5
RESIDENT_NOISE = 0.05  # The share of a CPU's peak by which fragmentation alone can move it.


@dataclass(frozen=True)
class Trial:
    """The figures of one trial, each the largest of any rank. Memory is in bytes."""

    tokens: int
    peak: float  # as the run logs it, in training and validation
    taken: float  # That peak as it counts against the device's memory.
    fixed: float  # The part of `taken` that is held between micro-batches: weights, gradients and optimizer state.
    activations: float  # On a CPU, what a forward pass keeps for the backward pass. It is 0 elsewhere.
    peak_at_end: float  # when the last checkpoint is saved
    checkpoint: float  # the copy that a save makes in the host's memory
    micro_batch_seconds: float  # with its replays by an optimizer's closure
    update_seconds: float  # the rest of a step
    validation_seconds: float  # for one micro-batch
    compiled: bool


class Trials:
    """The trials of one run's settings. Every rank must make the same calls."""

    def __init__(self, record: Record, datasets: Datasets, world: World, probe: bool = False) -> None:
        self.record, self.cfg, self.datasets, self.world = record, record.settings, datasets, world
        self.done: list[Trial] = []  # those that didn't run out of memory, by size
        self._probe = probe  # Whether the next trial first probes the model, as a run does.
        self._has_tried_compiling = False

    def largest(self, sizes: Sequence[int], limit: float, max_seconds: float = math.inf) -> int | None:
        """Work up through `sizes`, which ascend, and return the largest that a trial has shown to fit into `limit`.

        No size is tried whose micro-batch would take more than `max_seconds`.
        """
        best = None
        while size := self._next_size(sizes, limit, max_seconds):
            was_tried = any(trial.tokens == size for trial in self.done)
            if (was_tried or self.run(size)) and self.need(size) <= limit:
                best, sizes = size, [other for other in sizes if other > size]
            else:
                sizes = [other for other in sizes if other < size]
        return best

    def _next_size(self, sizes: Sequence[int], limit: float, max_seconds: float) -> int | None:
        if not self.done:
            return min(sizes, default=None)
        last = self.done[-1]
        quick = [size for size in sizes if last.micro_batch_seconds * size / last.tokens <= max_seconds]
        safe = [size for size in quick if self.need_at_most(size) <= limit]
        if safe or self.world.size > 1:  # If one rank ran out of memory, the others would wait for it forever.
            return max(safe, default=None)
        likely = [size for size in quick if self.need(size) <= limit]
        return max(likely, default=min(quick, default=None) if len(self._comparable()) == 1 else None)

    def need(self, tokens: int) -> float:
        """The memory that must be free for a run with this micro-batch, if it saves while it trains."""
        return self.predict("taken", tokens) + self.copy_on_device

    def need_at_most(self, tokens: int) -> float:
        """An upper bound for `need`, which supposes that everything but the fixed part grows with the tokens."""
        caution = CAUTION if self.world.size > 1 else 1
        bounds = (one.taken + caution * (one.taken - one.fixed) * max(tokens / one.tokens - 1, 0) for one in self.done)
        return min(bounds) + self.copy_on_device

    @property
    def copy_on_device(self) -> float:
        return self.done[-1].checkpoint if self.world.device.type == "cpu" else 0

    def predict(self, figure: str, tokens: int) -> float:
        """A figure of the trial of that size if there was one, and otherwise from the line through the largest two."""
        trials = self._comparable()
        for trial in trials:
            if trial.tokens == tokens:
                return getattr(trial, figure)

        last = trials[-1]
        if figure.endswith("seconds"):  # Timings are too noisy to subtract, so they are scaled.
            return getattr(last, figure) * tokens / last.tokens
        return getattr(last, figure) + self._bytes_per_token(figure) * (tokens - last.tokens)

    def _bytes_per_token(self, figure: str) -> float:
        *earlier, last = self._comparable()
        at_most = max(getattr(last, figure) - last.fixed, 0) / last.tokens
        if not earlier:
            return at_most
        before = earlier[-1]
        activations = max(last.activations - before.activations, 0)
        growth = (getattr(last, figure) - last.fixed) - (getattr(before, figure) - before.fixed)
        if 0 < activations < RESIDENT_NOISE * last.peak and not self.cfg.activation_checkpointing:
            growth = activations
        return max(min(growth / (last.tokens - before.tokens), at_most), activations / (last.tokens - before.tokens))

    def prepare_to_predict(self, tokens: int) -> None:
        """`predict` needs a trial of that size or two smaller ones, compiled if the run is. Run any that is missing."""
        size = self.done[-1].tokens
        if self.cfg.torch_compile and not self._has_tried_compiling:
            self.run(size)
        if size != tokens and size > 1 and len(self._comparable()) == 1:
            rows = size // self.cfg.seq_len
            self.run(rows // 2 * self.cfg.seq_len if rows > 1 else size // 2)

    def _comparable(self) -> list[Trial]:
        return [trial for trial in self.done if trial.compiled] or self.done

    def run(self, tokens: int) -> bool:
        """Run a trial, and return False if it ran out of memory."""
        # Each size is compiled anew. The first trial only finds the size of the next, so it is worth no compiling.
        compiles = self.cfg.torch_compile and bool(self.done)
        trial = self._attempt(tokens, compiles)
        if not trial and self.cfg.torch_compile and not compiles:  # Compiled code needs less memory.
            trial = self._attempt(tokens, compiles=True)
        if trial:
            others = [other for other in self.done if other.tokens != tokens]
            self.done = sorted([*others, trial], key=lambda trial: trial.tokens)
        return trial is not None

    def _attempt(self, tokens: int, compiles: bool) -> Trial | None:
        self._has_tried_compiling |= compiles
        try:
            with _cleaning_up(self.world.device), seeded(0), collect_notices(), collecting_frozen_models():
                figures = dataclasses.astuple(self._measure(tokens, compiles))
        except Exception as error:
            if not is_out_of_memory(error) or self.world.size > 1:
                raise
        else:
            return Trial(*map(max, zip(*all_gather(figures, self.world), strict=True)))
        gc.collect()  # Until now, the error's traceback has held the trial's tensors.
        return None

    def _measure(self, tokens: int, compiles: bool) -> Trial:
        world, device = self.world, self.world.device
        rows = max(tokens // self.cfg.seq_len, 1)
        # From an update's second micro-batch on, the gradients are held together with the activations.
        count = 2 if self.cfg.batch_size > rows * world.size else 1
        cfg = self.cfg.replace(
            micro_batch_size=rows, batch_size=rows * count * world.size, torch_compile=compiles, num_workers=0
        )
        loader = TrainLoader(self.datasets, dataclasses.replace(self.record, settings=cfg), world)
        engine = build_engine(cfg, self.record.data.hf_config, world, self._probe)
        self._probe = False
        engine.learning_rate = lambda _: 1e-6 * min(cfg.lr, 1)  # Whether the run diverges is for the run to find.

        timings: list[tuple[float, float]] = []
        heap: list[int] = []
        is_first_of_several = not self.done and tokens < Layout(self.cfg, world).micro_batch_size * self.cfg.seq_len
        for step in range(2 if is_first_of_several else 1 + TIMED_UPDATES):
            batches = [shortened(batch, tokens) for batch in loader.micro_batches(step * cfg.batch_size)]
            with _watching_the_heap(engine, heap) if step == 1 else contextlib.nullcontext():
                timings.append(_time_update(engine, batches, step))
            seconds = sum(count * micro_batch + update for micro_batch, update in timings[1:])
            if max(all_gather(seconds, world)) > TIMED_SECONDS:
                break
        validation = _time_validation(engine, batches[0]) if cfg.eval else 0.0
        peak, taken = peak_memory(device), peak_taken(device)

        state = engine.state_dict() if device.type == "cpu" else {}
        saved = state.items() if device.type == "cpu" else read_state(engine.model, engine.optimizers, True)
        checkpoint = sum(tensor.nbytes for _, tensor in saved)
        peak_at_end = peak_memory(device)
        del state, saved

        reset_peak_memory(device)
        gradients = sum(local(param).nbytes for param in engine.params.values() if param.requires_grad)
        fixed = min(peak_taken(device) + (gradients if count > 1 else 0), taken)
        micro_batch, update = map(statistics.median, zip(*timings[1:], strict=True))
        activations = heap[1] - heap[0] if device.type == "cpu" else 0
        memory = peak, taken, fixed, activations, peak_at_end, checkpoint
        return Trial(tokens, *memory, micro_batch, update, validation, engine.compiled)


@contextlib.contextmanager
def _cleaning_up(device: torch.device) -> Iterator[None]:
    reset_peak_memory(device)
    gc.freeze()  # The collection below then searches only the trial's objects, and not the million of torch's.
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()


@contextlib.contextmanager
def _watching_the_heap(engine: TorchEngine, readings: list[int]) -> Iterator[None]:
    """Note how much of the host's heap is in use before and after each forward pass."""

    def read(*_: object) -> None:
        readings.append(heap_in_use())

    with engine.model.register_forward_pre_hook(read), engine.model.register_forward_hook(read):
        yield


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()
    return time.perf_counter()


def _time_update(engine: TorchEngine, batches: list[Batch], step: int) -> tuple[float, float]:
    """Make one update. Returns the seconds that each micro-batch adds to it, and the seconds of the rest."""
    device, passes = engine.world.device, []
    began = _clock(device)
    for batch in batches:
        before = _clock(device)
        engine.step(batch, last=batch is batches[-1])
        passes.append(_clock(device) - before)
    replays = engine.update(step).replays
    # With several ranks, only the last micro-batch exchanges the gradients.
    each = (passes[0] if engine.world.size > 1 else passes[-1]) * (1 + replays)
    return each, _clock(device) - began - len(batches) * each


def _time_validation(engine: TorchEngine, batch: Batch) -> float:
    if engine.compiled and engine.world.device.type != "cpu":  # A CPU validates eagerly.
        engine.evaluate([batch])
    began = _clock(engine.world.device)
    engine.evaluate([batch])
    return _clock(engine.world.device) - began
