"""TorchEngine: the model, its optimizers and schedule, precision, DDP or FSDP2, and compilation."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data import Batch
from kilnlm.experiment.overview import RunFacts
from kilnlm.experiment.record import UpdateStats
from kilnlm.layers.loss import IGNORE
from kilnlm.layers.metrics import LayerMetrics
from kilnlm.layers.snapshot import Snapshot
from kilnlm.messages import Diverged
from kilnlm.optim import tables
from kilnlm.optim.ema import EMA
from kilnlm.optim.norms import Norms
from kilnlm.optim.optimizers import all_evaluation_weights, construct_optimizers, wrap_optimizer_errors
from kilnlm.optim.schedules import learning_rate
from kilnlm.optim.state import read_state, under, write_state
from kilnlm.parallel.sharding import reshard, shard
from kilnlm.parallel.unused import UnusedParameters
from kilnlm.probes.unsaved_state import UnsavedStateCheck, load_unsaved_state
from kilnlm.settings.resolve import Resolved
from models import LanguageModel, Transformer
from torch_utils import World, all_sum, can_compile, derive_seed, local, reseed

RANKS_COMPARED_EVERY = 100  # updates


class TorchEngine:
    def __init__(self, model: LanguageModel, cfg: Resolved, world: World) -> None:
        self.cfg, self.world, self.model = cfg, world, model
        self.sharded = cfg.parallel == "fsdp" and world.size > 1
        # Weights come first. A model on the meta device makes its blocks now, so that no rank ever holds them all.
        blocks: Any = getattr(model, "layers", ())
        if isinstance(model, Transformer) and model.head_weight.is_meta:
            blocks = model.build()
        self._shard_group_size = 1
        if self.sharded:
            self._shard_group_size = shard(model, blocks, world, cfg.shard_within_node, cfg.fsdp_keep_gathered)
        else:
            for block in blocks:
                block.to(world.device)
        self.params = dict(model.to(world.device).named_parameters())

        # All the rest refers to the parameters as they now are.
        self.optimizers = construct_optimizers(model, cfg)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
        self.ema = EMA(self.params, cfg.ema_decay) if cfg.ema_decay else None
        self.compiled = cfg.torch_compile and can_compile(world.device)
        if self.compiled:
            model.compile_parts(world.device)
        self.replica: Any = model
        if world.size > 1 and not self.sharded:
            self.replica = DistributedDataParallel(model, gradient_as_bucket_view=True)
        self._unused = UnusedParameters(model, model.layers if self.sharded else None) if world.size > 1 else None
        self._watch = UnsavedStateCheck(model, self.optimizers, strict=cfg.began_in_format >= 3)
        self._settled, self._has_updated = world.size < 3 or self.sharded, False
        self.sound = True  # not in the middle of an update
        self._clear()

    def step(self, batch: Batch, last: bool = True) -> None:
        """Add one micro-batch's gradients. They cross between copies of the model only with the update's last."""
        self.replica.train()
        self._metrics.targets_per_row = batch.targets_per_row
        if not self._settled:
            self._settle_buckets(batch)
        if self.sharded:  # Within a copy they are scattered each time, or every rank would hold them whole.
            self.replica.set_requires_all_reduce(last)
            self.replica.set_reshard_after_backward(last or not self.cfg.fsdp_keep_gathered)
        with contextlib.nullcontext() if last or self.replica is self.model else self.replica.no_sync():
            loss = self._forward(self.replica, batch, self._metrics)
            # Gradients are averaged over ranks. update() corrects for tokens that turn out not to be scored.
            self.scaler.scale(loss * (self.world.size / self._full_update)).backward()
        self._losses.append(loss.detach())
        self._tokens += int((batch.targets != IGNORE).sum())
        self._rows += int((batch.targets != IGNORE).any(-1).sum())

    def update(self, step: int, stop: bool = False) -> UpdateStats:
        """Apply update number `step`, from 0. If any rank passes `stop`, all get it back."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        grads = [local(param.grad) for param in self.params.values() if param.grad is not None]
        # All ranks take the first copy's norm, so they clip alike. A NaN elsewhere survives being multiplied by 0.
        own = total_norm(grads).square() * (self.world.rank < self._shard_group_size)
        idle: float = self._unused.count() if self._unused else 0
        parts: Any = [
            torch.stack(self._losses).sum(),
            own,
            self._tokens,
            self._rows,
            stop,
            len(self._metrics.sums),
            idle,
        ]
        loss, squares, tokens, rows, stops, notes, idle = all_sum(parts, self.world)
        numbers = self._metrics.means(max(rows, 1), self.world) if notes else {}
        if self._unused:
            self._unused.forget(idle > 0, self.world.device)
        self._clear()
        correction = self._full_update / max(tokens, 1)
        loss, norm = loss / max(tokens, 1), math.sqrt(squares) * correction

        # Overflow is how the float16 scaler finds its scale. At a scale of 1 it is no longer to blame.
        overflow = not math.isfinite(norm)
        if not math.isfinite(loss) or (overflow and self.scaler.get_scale() <= 1):
            name = self._first_non_finite({name: param.grad for name, param in self.params.items()})
            raise Diverged(
                f"diverged in step {step + 1}, before its update: loss {loss:.4g}, gradient norm {norm:.4g}"
                + (f"; the first non-finite gradient is that of {name}" if name else "")
            )

        if not self._has_updated or self.cfg.is_due(step + 1, RANKS_COMPARED_EVERY):
            self._watch.check_ranks_agree(self.world)

        lr = learning_rate(self.cfg, step)
        if not overflow:
            measured = self.cfg.log_norms and self.cfg.is_due(step + 1, self.cfg.log_every_steps)
            norms = Norms(self.params, correction, self.world.rank < self._shard_group_size) if measured else None
            if self.cfg.grad_clip and norm > self.cfg.grad_clip:
                correction *= self.cfg.grad_clip / norm
            if correction != 1:
                torch._foreach_mul_(grads, correction)
            self._apply(step, lr)
            numbers |= norms.read(self.world) if norms else {}
        self.scaler.update()
        self.model.zero_grad()
        return UpdateStats(loss, round(tokens), lr, None if overflow else norm, stops > 0, numbers)

    @contextlib.contextmanager
    def evaluating(self, average: EMA | None = None) -> Iterator[None]:
        self.model.eval()
        before = Snapshot(self.model.modules() if self.cfg.began_in_format >= 3 else ())
        with torch.no_grad(), average.in_place() if average else all_evaluation_weights(self.optimizers):
            try:
                yield
            finally:
                if self.sharded:
                    reshard(self.model)  # What was gathered would wait for a backward that won't come.
                before.restore()  # How often a run is validated must not change its training.

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        device, dtype = self.world.device, self.world.dtype
        return torch.autocast(device.type, dtype) if dtype != torch.float32 else contextlib.nullcontext()

    def evaluate(self, batches: Iterable[Batch], average: EMA | None = None) -> float:
        """The mean loss of a token over all ranks' batches. Under FSDP2 each rank must have as many, or it hangs."""
        losses, tokens = [], 0
        with self.evaluating(average):
            for batch in batches:
                losses.append(self._forward(self.model, batch))
                tokens += int((batch.targets != IGNORE).sum())
        loss, count = all_sum([math.fsum(torch.stack(losses).tolist()) if losses else 0, tokens], self.world)
        if not math.isfinite(loss):
            raise Diverged(f"diverged: the validation loss is {loss}")
        return loss / count

    def facts(self) -> RunFacts:
        return tables.run_facts(self)

    def parameter_table(self) -> str:
        return tables.parameter_table(self)

    def check_weights(self) -> None:
        """Finite gradients can still make an update overflow, and the next step would be too late to tell."""
        if name := self._first_non_finite(dict(self.params)):
            raise Diverged(f"diverged: the last update left {name} non-finite")

    def state_dict(self, with_optimizer: bool = True) -> dict[str, Tensor]:
        """A copy in host memory, on rank 0; empty on the others. Under FSDP2 every rank must call it."""
        tensors = chain(read_state(self.model, self.optimizers, with_optimizer), self._watch.tensors(with_optimizer))
        if self.ema:
            tensors = chain(tensors, self.ema.tensors())
        state = {
            key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, tensor in tensors
            if self.world.rank == 0
        }
        if state and with_optimizer and (scaler := self.scaler.state_dict()):
            state |= {f"scaler.{slot}": torch.tensor(scaler[slot]) for slot in ("scale", "_growth_tracker")}
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        write_state(self.model, self.optimizers, state)
        load_unsaved_state(self.model, state, self.optimizers)
        if self.ema:
            self.ema.load(state)
        scaler = {slot: value.item() for slot, value in under(state, "scaler.").items()}
        self.scaler.load_state_dict(self.scaler.state_dict() | scaler)

    @property
    def _full_update(self) -> int:
        return self.cfg.batch_size * self.cfg.seq_len

    def _clear(self) -> None:
        self._losses: list[Tensor] = []
        self._tokens, self._rows, self._metrics = 0, 0, LayerMetrics()

    def _forward(self, model: nn.Module, batch: Batch, metrics: LayerMetrics | None = None) -> Tensor:
        reseed(batch.seed)  # Whatever a layer draws depends on the batch's place in the run alone.
        with self.autocast():
            loss = model(*batch.arguments(self.world.device), metrics=metrics)
        return self._unused.tie(loss) if self._unused and model.training else loss

    def _apply(self, step: int, lr: float) -> None:
        reseed(derive_seed(self.cfg.seed, "update", step))  # All ranks alike, or their weights would part.
        self.sound = False
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]
            with wrap_optimizer_errors(getattr(optimizer, "kilnlm_name", ""), f"update {step + 1}"):
                optimizer.step()
        if self.ema:
            self.ema.update()
        if not self._has_updated:  # Now there is state, and what can't be saved shouldn't wait for the first save.
            self._watch.check()
            self._has_updated = True
        self.sound = True

    def _first_non_finite(self, tensors: dict[str, Tensor | None]) -> str | None:
        flags = all_sum([0 if t is None else ~local(t).isfinite().all() for t in tensors.values()], self.world)
        return next((name for name, flag in zip(tensors, flags, strict=True) if flag), None)

    def _settle_buckets(self, batch: Batch) -> None:
        """DDP regroups its buckets after its first backward, and that changes the order in which three
        or more ranks' gradients are summed. Get it done now, or the step after a resume would differ."""
        before = Snapshot(self.model.modules())
        self._forward(self.replica, batch).backward()
        self.model.zero_grad()
        before.restore()
        self._settled = True


def total_norm(grads: list[Tensor]) -> Tensor:
    if grads[0].device.type == "cpu":
        # By rows first: the CPU kernel sums in float32, which is off by 0.05% over an embedding matrix.
        grads = [torch.linalg.vector_norm(grad, dim=-1) for grad in grads]
    return nn.utils.get_total_norm(grads)
