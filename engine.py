"""TorchEngine holds the model and its optimizers, and turns micro-batches into updates of the weights.

The method `step` runs one micro-batch forward and backward, and its gradients accumulate. (Everywhere else, a step is a
whole update.) `update` then makes them the gradient of the mean loss over all scored tokens of the global batch, sets
the learning rate from the schedule, clips the gradient once, and steps the optimizers. The result doesn't depend on how
the batch was split among micro-batches and ranks, except for dropout's random draws, which follow the micro-batch.

Weights are float32, and the forward pass runs under autocast. Several ranks use DDP. The options that a first reading
can skip are FSDP2 (`sharded`), the loss scaler of float16, `callbacks`, and an optimizer's `closure`.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from data import Batch
from kilnlm.layers.loss import IGNORE
from kilnlm.layers.metrics import LayerMetrics
from kilnlm.layers.snapshot import Snapshot
from kilnlm.messages import Diverged, UserError
from kilnlm.optim.optimizers import construct_optimizers, evaluation_weights, explain_optimizer_error
from kilnlm.optim.state import read_state, under, write_state
from kilnlm.parallel.unused import UnusedParameters
from kilnlm.plugins import find
from kilnlm.probes.flops import flops_per_token
from kilnlm.probes.unsaved_state import UnsavedStateCheck, load_unsaved_state
from kilnlm.resolve import Resolved
from kilnlm.run_folder import UpdateStats
from models import LanguageModel, Transformer
from torch_utils import World, all_sum, can_compile, derive_seed, local, reseed

COMPARE_RANKS_EVERY_STEPS = 100


def learning_rate_schedule(cfg: Resolved) -> Callable[[int], float]:
    """The learning rate as a pure function of the step, counted from 0: a linear warm-up, then `cfg.scheduler`.

    The built-in schedules are in kilnlm/optim/schedules.py. A branch keeps counting from its parent's step.
    """
    schedule = find("schedule", cfg.scheduler)
    after_warm_up = getattr(schedule.build, "target", schedule.build)  # A built-in one is imported here, once.

    def learning_rate(step: int) -> float:
        if schedule.warm_up and step < cfg.warmup_steps:
            return cfg.lr_start + (cfg.lr - cfg.lr_start) * step / cfg.warmup_steps
        lr = after_warm_up(cfg, step)
        if not hasattr(lr, "__float__") or not 0 <= lr < math.inf:
            raise UserError(f"scheduler={cfg.scheduler} gives the learning rate {lr} at step {step}")
        return float(lr)

    return learning_rate


class Totals(NamedTuple):
    """What the ranks add up in an update, all in one all-reduce."""

    loss: Any  # summed over tokens
    squared_grad_norm: Any
    tokens: float  # that were scored
    rows: float  # that had a scored token
    stop_requests: float
    save_requests: float
    layer_metrics: float  # how many the layers logged
    unused_parameters: float


class TorchEngine:
    def __init__(self, model: LanguageModel, cfg: Resolved, world: World, count_flops: bool = False) -> None:
        self.cfg, self.world, self.model = cfg, world, model
        self.sharded = cfg.parallel == "fsdp" and world.size > 1
        shard_group_size = self._place_model()  # This replaces the parameters, so it comes before all that holds them.
        self._holds_first_copy = world.rank < shard_group_size
        self.params = dict(model.named_parameters())
        self.flops_per_token = flops_per_token(model, world.dtype) if count_flops else None

        # By default this is one torch.optim.AdamW, with weight decay on everything except vectors such as the norms.
        self.optimizers = construct_optimizers(model, cfg)
        self.learning_rate = learning_rate_schedule(cfg)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
        self.closure = None
        if getattr(self.optimizers[0], "kilnlm_closure", False):
            from kilnlm.closure import Closure

            self.closure = Closure(self)

        self.compiled = cfg.torch_compile and can_compile(world.device)
        if self.compiled:
            model.compile_parts(world.device)
        self.replica: Any = model  # What training calls: the model itself, or its DDP wrapper.
        if world.size > 1 and not self.sharded:
            self.replica = DistributedDataParallel(model, gradient_as_bucket_view=True)

        self._unused = UnusedParameters(model, model.layers if self.sharded else None) if world.size > 1 else None
        # This finds and saves state that state_dict() misses, such as a layer's counter.
        self._unsaved_state = UnsavedStateCheck(model, self.optimizers)
        self._ddp_needs_warm_up = world.size >= 3 and not self.sharded
        self._has_updated = False
        self.in_optimizer_step = False  # While this is true, the weights are half updated and must not be saved.

        # What `step` accumulates besides the gradients.
        self._losses: list[Tensor] = []
        self._tokens, self._rows = 0, 0
        self._layer_metrics = LayerMetrics()

    # Training

    def step(self, batch: Batch, last: bool = True) -> None:
        """Accumulate one micro-batch's gradients. With the update's `last` one they are averaged over the ranks."""
        self.replica.train()
        if self._ddp_needs_warm_up:
            self._warm_up_ddp(batch)
        if self.closure:
            self.closure.record(batch)
        with self._gradient_sync(last):
            loss = self._forward(batch, self._layer_metrics)  # This is a sum over the scored tokens.
            # Divide by the tokens of a full batch for now, and undo DDP's averaging. `update` corrects the count.
            self.scaler.scale(loss * (self.world.size / self._full_batch_tokens)).backward()
        scored = self._layer_metrics.batch.targets != IGNORE  # The objective may have changed the targets.
        self._losses.append(loss.detach())
        self._tokens += int(scored.sum())
        self._rows += int(scored.any(-1).sum())

    def update(self, step: int, stop: bool = False, save: bool = False) -> UpdateStats:
        """Apply the accumulated gradients as update number `step`, counted from 0.

        `stop` and `save` are this rank's requests. If any rank makes one, it is set in the result on every rank.
        """
        stats = self.average_gradients(step, stop, save)
        if not self._has_updated or self.cfg.is_due(step + 1, COMPARE_RANKS_EVERY_STEPS):
            self._unsaved_state.check_ranks_agree(self.world)
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            group["lr"] = stats.lr * group["lr_scale"]  # The scale is 1 unless a setting such as head_lr changes it.

        if stats.grad_norm is not None:  # float16 skips an update whose gradients overflowed.
            self.clip(self.callbacks.before_update(step, stats) if self.callbacks else stats.grad_norm)
            self.in_optimizer_step = True
            self._step_optimizers(step)
            if self.callbacks:
                self.callbacks.after_update(step, stats)
            if not self._has_updated:  # State that can't be saved is refused now, and not hours later.
                self._unsaved_state.check()
            self.in_optimizer_step, self._has_updated = False, True
        self.scaler.update()
        self.model.zero_grad()
        self.model.step = step + 1  # Layers read it as context.step.
        return dataclasses.replace(stats, replays=self.closure.calls) if self.closure else stats

    def average_gradients(self, step: int, stop: bool = False, save: bool = False) -> UpdateStats:
        """Turn the accumulated gradients into that of the mean loss over the scored tokens of all ranks."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        totals, metrics = self._sum_over_ranks(stop, save)

        tokens = max(totals.tokens, 1)  # Only now is it known how many were scored.
        correction = self._full_batch_tokens / tokens
        if correction != 1:
            self._scale_gradients(correction)
        loss, grad_norm = totals.loss / tokens, math.sqrt(totals.squared_grad_norm) * correction
        self._raise_if_diverged(loss, grad_norm, step)
        return UpdateStats(
            loss=loss,
            tokens=round(totals.tokens),
            lr=self.learning_rate(step),
            grad_norm=grad_norm if math.isfinite(grad_norm) else None,
            stop=totals.stop_requests > 0,
            save=totals.save_requests > 0,
            numbers=metrics,
        )

    def clip(self, grad_norm: float) -> None:
        if self.cfg.grad_clip and grad_norm > self.cfg.grad_clip:
            self._scale_gradients(self.cfg.grad_clip / grad_norm)

    def squared_grad_norm(self) -> Tensor:
        """This rank's part of it. The parts add up to the whole."""
        grads = [local(param.grad) for param in self.params.values() if param.grad is not None]
        square = total_norm(grads).square().to(self.world.device)
        # Every copy of the model has the same gradients, so only the first counts. A NaN survives the product with 0.
        return square if self._holds_first_copy else 0 * square

    def _forward(self, batch: Batch, layer_metrics: LayerMetrics) -> Tensor:
        layer_metrics.batch = batch
        reseed(batch.seed)  # Dropout and other random draws depend only on the batch's place in the run.
        with self.autocast():
            loss = self.replica(*batch.arguments(self.world.device), metrics=layer_metrics)
        return self._unused.touch_all(loss) if self._unused else loss

    def _sum_over_ranks(self, stop: bool, save: bool) -> tuple[Totals, dict[str, float | None]]:
        """Sum what `step` accumulated, and reset it. Also returns the means of the layers' metrics."""
        own = Totals(
            loss=torch.stack(self._losses).sum(),
            squared_grad_norm=self.squared_grad_norm(),
            tokens=self._tokens,
            rows=self._rows,
            stop_requests=stop,
            save_requests=save,
            layer_metrics=len(self._layer_metrics.sums),
            unused_parameters=self._unused.count() if self._unused else 0,
        )
        totals = Totals(*all_sum(own, self.world))
        self._losses, self._tokens, self._rows = [], 0, 0

        metrics = {}
        if totals.layer_metrics:
            metrics = self._layer_metrics.means(max(totals.rows, 1), self.world)
            self._layer_metrics = LayerMetrics()
        if self._unused:
            self._unused.drop_zero_grads(totals.unused_parameters > 0, self.world.device)
        return totals, metrics

    def _scale_gradients(self, factor: float) -> None:
        torch._foreach_mul_([local(param.grad) for param in self.params.values() if param.grad is not None], factor)

    def _step_optimizers(self, step: int) -> None:
        reseed(derive_seed(self.cfg.seed, "update", step))  # An optimizer's random draws must agree on all ranks.
        for optimizer in self.optimizers:
            try:
                if self.closure and optimizer is self.closure.optimizer:
                    self.closure.step_optimizer(step)
                else:
                    optimizer.step()
            except Exception as error:
                explain_optimizer_error(error, getattr(optimizer, "kilnlm_name", ""), f"update {step + 1}")
                raise

    @functools.cached_property
    def callbacks(self) -> Any:
        """None by default. They are built on first use, so that they find the initial weights even with init_from."""
        if not (self.cfg.callbacks or self.cfg.ema_decay or self.cfg.log_norms):
            return None
        from kilnlm.callbacks import Callbacks

        return Callbacks(self)

    @property
    def _full_batch_tokens(self) -> int:
        return self.cfg.batch_size * self.cfg.seq_len

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return autocast(self.world)

    # Divergence

    def _raise_if_diverged(self, loss: float, grad_norm: float, step: int) -> None:
        # The float16 scaler finds its scale by overflowing. At a scale of 1 it can no longer be the cause.
        if math.isfinite(loss) and (math.isfinite(grad_norm) or self.scaler.get_scale() > 1):
            return
        message = f"diverged in step {step + 1}, before its update: loss {loss:.4g}, gradient norm {grad_norm:.4g}"
        name = self._first_non_finite({name: param.grad for name, param in self.params.items()})
        raise Diverged(f"{message}; the first non-finite gradient is that of {name}" if name else message)

    def check_weights(self) -> None:
        """Called before a save, because finite gradients can still make an update overflow."""
        name = self._first_non_finite(dict(self.params))
        if name:
            raise Diverged(f"diverged: the last update left {name} non-finite")

    def _first_non_finite(self, tensors: dict[str, Tensor | None]) -> str | None:
        flags = all_sum([0 if t is None else ~local(t).isfinite().all() for t in tensors.values()], self.world)
        return next((name for name, flag in zip(tensors, flags, strict=True) if flag), None)

    # Evaluation

    @contextlib.contextmanager
    def evaluating(self, weights: contextlib.AbstractContextManager[Any] | None = None) -> Iterator[None]:
        """Put the model in eval mode, and afterwards undo whatever changed. `weights` may swap in other weights."""
        self.model.eval()
        before = Snapshot(self.model.modules())
        # On a CPU, compiling the forward pass a second time would take longer than it saves.
        eagerly = self.compiled and self.world.device.type == "cpu"
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager") if eagerly else contextlib.nullcontext(),
            weights or evaluation_weights(self.optimizers),
        ):
            try:
                yield
            finally:
                if self.sharded:
                    from kilnlm.parallel.sharding import reshard

                    reshard(self.model)  # FSDP2 would keep the gathered weights for a backward pass that won't come.
                before.restore()  # How often a run is validated must not change its training.

    def evaluate(self, batches: Iterable[Batch]) -> float:
        with self.evaluating():
            return mean_loss(self.model, batches, self.world)

    # Saving and loading

    def state_dict(self, with_optimizer: bool = True) -> dict[str, Tensor]:
        """A copy in host memory on rank 0, and empty on the other ranks. Under FSDP2 every rank must call it."""
        tensors = chain(
            read_state(self.model, self.optimizers, with_optimizer),
            self._unsaved_state.tensors(with_optimizer),
            self.callbacks.tensors(with_optimizer) if self.callbacks else (),
        )
        state = {}
        for key, tensor in tensors:
            if self.world.rank == 0:
                state[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if state and with_optimizer and self.scaler.is_enabled():
            scaler = self.scaler.state_dict()
            state |= {f"scaler.{slot}": torch.tensor(scaler[slot]) for slot in ("scale", "_growth_tracker")}
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        callbacks = self.callbacks  # As in a new run, they are built on the initial weights.
        write_state(self.model, self.optimizers, state)
        load_unsaved_state(self.model, state, self.optimizers)
        if callbacks:
            callbacks.load(state)
        scaler = {slot: value.item() for slot, value in under(state, "scaler.").items()}
        self.scaler.load_state_dict(self.scaler.state_dict() | scaler)

    # Several ranks

    def _place_model(self) -> int:
        """Move the model to the device, or shard it. Returns how many consecutive ranks share one copy of it."""
        cfg, model = self.cfg, self.model
        blocks: Any = getattr(model, "layers", ())
        if isinstance(model, Transformer) and model.head_weight.is_meta:
            blocks = model.build()  # This makes one block at a time, so that no rank ever holds them all.
        shard_group_size = 1
        if self.sharded:
            from kilnlm.parallel.sharding import shard

            shard_group_size = shard(model, blocks, self.world, cfg.shard_within_node, cfg.fsdp_keep_gathered)
        else:
            for block in blocks:
                block.to(self.world.device)
        model.to(self.world.device)
        return shard_group_size

    def _gradient_sync(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        """Gradients are exchanged between the copies of the model only in the last micro-batch of an update."""
        if self.sharded:  # Within one copy they are scattered every time, or each rank would hold all of them.
            self.replica.set_requires_all_reduce(last)
            self.replica.set_reshard_after_backward(last or not self.cfg.fsdp_keep_gathered)
        elif self.world.size > 1 and not last:
            return self.replica.no_sync()
        return contextlib.nullcontext()

    def _warm_up_ddp(self, batch: Batch) -> None:
        """Run one backward pass and discard it.

        DDP regroups its buckets after its first backward pass, which changes the order in which the gradients of
        three or more ranks are summed. Without this, the first step after a resume would round differently.
        """
        before = Snapshot(self.model.modules())
        self._forward(batch, LayerMetrics()).backward()
        self.model.zero_grad()
        before.restore()
        self._ddp_needs_warm_up = False


def mean_loss(model: nn.Module, batches: Iterable[Batch], world: World, metrics: LayerMetrics | None = None) -> float:
    """The mean loss per scored token over the batches of all ranks. The model should be in eval mode.

    Under FSDP2 every rank must have the same number of batches, or it hangs.
    """
    metrics = metrics or LayerMetrics()
    losses, tokens = [], 0
    for batch in batches:
        metrics.batch = batch
        reseed(batch.seed)
        with torch.no_grad(), autocast(world):
            losses.append(model(*batch.arguments(world.device), metrics=metrics))
        tokens += int((metrics.batch.targets != IGNORE).sum())
    loss, count = all_sum([math.fsum(torch.stack(losses).tolist()) if losses else 0, tokens], world)
    if not math.isfinite(loss):
        raise Diverged(f"diverged: the validation loss is {loss}")
    return loss / count


def autocast(world: World) -> contextlib.AbstractContextManager[Any]:
    if world.dtype == torch.float32:
        return contextlib.nullcontext()
    return torch.autocast(world.device.type, world.dtype)


def total_norm(grads: list[Tensor]) -> Tensor:
    # On a CPU, take the rows' norms first. Its kernel sums in float32, which is off by 0.05% over an embedding matrix.
    return nn.utils.get_total_norm([torch.linalg.vector_norm(grad, dim=-1) if grad.is_cpu else grad for grad in grads])
