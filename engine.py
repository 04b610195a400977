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
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from data import Batch
from kilnlm.layers.loss import IGNORE
from kilnlm.layers.metrics import LayerMetrics
from kilnlm.messages import Diverged, UserError
from kilnlm.optim.building import Groups, build_optimizer, evaluation_weights, explain_optimizer_error, parameter_groups
from kilnlm.plugins import find
from kilnlm.resolve import Resolved
from kilnlm.run_folder import UpdateStats
from kilnlm.saved_state import TrainingState, under
from kilnlm.settings import Settings
from kilnlm.state import Snapshot
from models import LanguageModel, Transformer
from torch_utils import World, all_sum, autocast, can_compile, derive_seed, local, reseed

if TYPE_CHECKING:  # A run imports these only if it needs them.
    from kilnlm.callbacks import Callbacks
    from kilnlm.closure import Closure
    from kilnlm.parallel.unused import UnusedParameters

CHECK_STATE_EVERY_STEPS = 100

# The optimizer. kilnlm/plugins.py gives this one and those in kilnlm/optim/ their names for the setting `optim`.


def adamw(groups: Groups, cfg: Resolved) -> Optimizer:
    """The default. Each group brings its weight decay, which is 0 for vectors such as the norms' weights."""
    return torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2), eps=cfg.eps, fused=cfg.fused_optim or None)


def construct_optimizers(model: nn.Module, cfg: Resolved) -> list[Optimizer]:
    """There is one, unless `optim` is for matrices only, as Muon is. Then `rest_optim` gets the other parameters."""
    optimizers: list[Any] = []
    for name, groups in parameter_groups(model, cfg).items():
        own: Settings = cfg
        if "." in name and cfg.weight_decay:  # It is a class from an installed package.
            from kilnlm.optim.probes import with_decoupled_decay

            own = with_decoupled_decay(name, cfg, groups[0]["params"][0].device)
        optimizers.append(build_optimizer(name, groups, own))
    # One that takes a closure steps first, while the other's weights are still the old ones.
    return sorted(optimizers, key=lambda optimizer: not optimizer.kilnlm_closure)


# The learning rate. It is a pure function of the settings and the step `t`, counted from 0. A branch keeps counting
# from its parent's step. kilnlm/plugins.py gives these functions their names for the setting `scheduler`.


def learning_rate(cfg: Resolved, t: int) -> float:
    """A linear warm-up, and then the function that `scheduler` names."""
    schedule = find("schedule", cfg.scheduler)
    if schedule.warm_up and t < cfg.warmup_steps:
        return cfg.lr_start + (cfg.lr - cfg.lr_start) * t / cfg.warmup_steps
    lr = schedule.build(cfg, t)
    if not hasattr(lr, "__float__") or not 0 <= lr < math.inf:
        raise UserError(f"scheduler={cfg.scheduler} gives the learning rate {lr} at step {t}")
    return float(lr)


def warmup_cosine(cfg: Resolved, t: int) -> float:
    """The default."""
    return decay(cfg, t, cfg.lr, cfg.steps_budget - cfg.warmup_steps, "cosine")


def warmup_linear(cfg: Resolved, t: int) -> float:
    return decay(cfg, t, cfg.lr, cfg.steps_budget - cfg.warmup_steps, "linear")


def warmup_constant(cfg: Resolved, t: int) -> float:
    return cfg.lr


def inverse_sqrt(cfg: Resolved, t: int) -> float:
    return max(cfg.lr * math.sqrt(cfg.warmup_steps / t), cfg.lr_end)


def wsd(cfg: Resolved, t: int) -> float:
    return decay(cfg, t, cfg.lr, cfg.cooldown_steps, cfg.cooldown_shape)


def linear_cooldown(cfg: Resolved, t: int) -> float:
    """It has no warm-up. `plan_start` sets lr_start to the parent's learning rate, and the budget to the end."""
    return decay(cfg, t, cfg.lr_start, cfg.cooldown_steps, cfg.cooldown_shape)


def decay(cfg: Resolved, t: int, peak: float, length: float, shape: str) -> float:
    """Hold `peak`, then fall to lr_end over the last `length` steps of the budget."""
    done = t - (cfg.steps_budget - length)
    if done <= 0 or length == 0:
        return peak
    x = min(done / length, 1)
    remaining = {"linear": 1 - x, "cosine": (1 + math.cos(math.pi * x)) / 2, "sqrt": 1 - math.sqrt(x)}[shape]
    return cfg.lr_end + (peak - cfg.lr_end) * remaining


@dataclasses.dataclass
class Accumulated:
    """What this rank's micro-batches have given since the last update, besides their gradients."""

    losses: list[Tensor] = dataclasses.field(default_factory=list)
    tokens: int = 0
    rows: int = 0
    layer_metrics: LayerMetrics = dataclasses.field(default_factory=LayerMetrics)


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
    # How far the current update has got. This decides whether the last one can still be saved after an error.
    phase: Literal["between updates", "accumulating", "callbacks", "stepping"] = "between updates"
    callbacks: "Callbacks | None" = None
    closure: "Closure | None" = None
    _unused: "UnusedParameters | None" = None
    _has_updated = False

    def __init__(
        self,
        model: LanguageModel,
        cfg: Resolved,
        world: World,
        load_weights: Callable[[LanguageModel, World], None] | None = None,
    ) -> None:
        """`load_weights` gives the model other weights to start from, as `init_from` does."""
        self.model, self.cfg, self.world = model.train(), cfg, world
        self.sharded = cfg.parallel == "fsdp" and world.size > 1
        self._place_model()  # This replaces the parameters, so it comes before all that holds them.
        if load_weights:
            load_weights(model, world)
        self.params = dict(model.named_parameters())
        self.optimizers = construct_optimizers(model, cfg)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=world.dtype == torch.float16)
        self.compiled = cfg.torch_compile and can_compile(world)
        if self.compiled:
            model.compile_parts(world.device)  # It calls torch.compile on each block.

        # From here on, whatever changes in the model, the optimizers or a plugin goes into the checkpoints.
        self.state = TrainingState(model, self.optimizers, world, from_other_weights=bool(cfg.init_from))
        if cfg.callbacks or cfg.ema_decay or cfg.log_norms:
            from kilnlm.callbacks import Callbacks

            self.callbacks = Callbacks(cfg, model, self.state)
        if getattr(self.optimizers[0], "kilnlm_closure", False):
            from kilnlm.closure import Closure

            self.closure = Closure(model, cfg, world)

        self.replica: Any = model  # What training calls: the model itself, or its DDP wrapper.
        self._replicated: list[bool] = []  # Which parameters were being trained when that was made.
        self._accumulated = Accumulated()

    # Training

    def step(self, batch: Batch, last: bool = True) -> None:
        """Accumulate one micro-batch's gradients. With the update's `last` one they are averaged over the ranks."""
        if self.callbacks or not self.model.training:  # Visiting every module is slow for a small model.
            self.replica.train()
        if self.world.size > 1 and not self._accumulated.losses:
            self._prepare_ranks(batch)
        self.phase = "accumulating"
        if self.closure:
            self.closure.record(batch)
        self._accumulate(batch, last)

    def update(self, step: int, stop: bool = False, save: bool = False) -> UpdateStats:
        """Apply the accumulated gradients as update number `step`, counted from 0.

        `stop` and `save` are this rank's requests. If any rank makes one, it is set in the result on every rank.
        """
        stats = self._average_gradients(step, stop, save)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = stats.lr * group["lr_scale"]  # The scale is 1 unless a setting such as head_lr is given.
        if self.closure:
            self.closure.after_first_pass()

        if stats.grad_norm is not None:  # float16 skips an update whose gradients overflowed.
            grad_norm = stats.grad_norm
            if self.callbacks:
                stats, grad_norm = self._before_update(self.callbacks, step, stats)
            self._clip(grad_norm)
            self.phase = "stepping"
            self._step_optimizers(step)
            if self.callbacks:
                self.callbacks.call("after_update", step, stats.numbers)
        self.scaler.update()
        for param in self.params.values():
            param.grad = None
        self.model.step = step + 1  # Layers read it as context.step.

        # State that can't be saved, or that differs between the ranks, is refused now and not hours later.
        if not self._has_updated or (step + 1) % CHECK_STATE_EVERY_STEPS == 0:
            self.state.check()
        self.phase, self._has_updated = "between updates", self._has_updated or stats.grad_norm is not None
        return dataclasses.replace(stats, replays=self.closure.calls) if self.closure else stats

    def _accumulate(self, batch: Batch, last: bool) -> None:
        so_far = self._accumulated
        with self._gradient_sync(last):
            loss = self._forward(batch, so_far.layer_metrics)  # This is a sum over the scored tokens.
            # Divide by the tokens of a full batch for now, and undo DDP's averaging. The count is corrected later.
            self.scaler.scale(loss * (self.world.size / self._full_batch_tokens())).backward()
        scored = so_far.layer_metrics.batch.targets != IGNORE  # The objective may have changed the targets.
        so_far.losses.append(loss.detach())
        so_far.tokens += int(scored.sum())
        so_far.rows += int(scored.any(-1).sum())

    def _full_batch_tokens(self) -> int:
        stage = self.cfg.stage_at(getattr(self.model, "step", 0))
        return stage.batch_size * stage.seq_len

    def _forward(self, batch: Batch, layer_metrics: LayerMetrics) -> Tensor:
        layer_metrics.batch = batch
        reseed(batch.seed)  # Dropout and other random draws depend only on the batch's place in the run.
        with autocast(self.world):
            loss = self.replica(*batch.arguments(self.world.device), metrics=layer_metrics)
        return self._unused.touch_all(loss) if self._unused else loss

    def _average_gradients(self, step: int, stop: bool = False, save: bool = False) -> UpdateStats:
        """Turn the accumulated gradients into that of the mean loss over the scored tokens of all ranks."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        own, self._accumulated = self._accumulated, Accumulated()
        parts = Totals(
            loss=torch.stack(own.losses).sum(),
            squared_grad_norm=self._squared_grad_norm(),
            tokens=own.tokens,
            rows=own.rows,
            stop_requests=stop,
            save_requests=save,
            layer_metrics=len(own.layer_metrics.sums),
            unused_parameters=self._unused.count() if self._unused else 0,
        )
        totals = Totals(*all_sum(parts, self.world))
        numbers = own.layer_metrics.means(max(totals.rows, 1), self.world) if totals.layer_metrics else {}
        if self._unused:
            self._unused.drop_zero_grads(totals.unused_parameters > 0, self.world.device)

        tokens = max(totals.tokens, 1)  # Only now is it known how many were scored.
        correction = self._full_batch_tokens() / tokens
        if correction != 1:
            self._scale_gradients(correction)
        loss, grad_norm = totals.loss / tokens, math.sqrt(totals.squared_grad_norm) * correction
        self._raise_if_diverged(loss, grad_norm, step)
        return UpdateStats(
            loss=loss,
            tokens=round(totals.tokens),
            lr=learning_rate(self.cfg, step),
            grad_norm=grad_norm if math.isfinite(grad_norm) else None,
            stop=totals.stop_requests > 0,
            save=totals.save_requests > 0,
            numbers=numbers,
        )

    def _clip(self, grad_norm: float) -> None:
        if self.cfg.grad_clip and grad_norm > self.cfg.grad_clip:
            self._scale_gradients(self.cfg.grad_clip / grad_norm)

    def _scale_gradients(self, factor: float) -> None:
        torch._foreach_mul_(self._gradients(), torch.tensor(factor))  # A number is slower on a CPU.

    def _gradients(self) -> list[Tensor]:
        grads = [grad for param in self.params.values() if (grad := param.grad) is not None]
        return list(map(local, grads)) if self.sharded else grads

    def _squared_grad_norm(self) -> Tensor:
        """This rank's part of it. The parts add up to the whole."""
        square = total_norm(self._gradients()).square().to(self.world.device)
        # Every copy of the model has the same gradients, so only the first counts. A NaN survives the product with 0.
        return square if self.world.rank < self._ranks_per_copy else 0 * square

    def _step_optimizers(self, step: int) -> None:
        reseed(derive_seed(self.cfg.seed, "update", step))  # An optimizer's random draws must agree on all ranks.
        for optimizer in self.optimizers:
            try:
                if self.closure and optimizer is self.optimizers[0]:
                    self.closure.step_optimizer(optimizer, step, self._replay)
                else:
                    optimizer.step()
            except Exception as error:
                explain_optimizer_error(error, getattr(optimizer, "kilnlm_name", ""), f"update {step + 1}")
                raise

    # Callbacks and closures

    def _before_update(self, callbacks: "Callbacks", step: int, stats: UpdateStats) -> tuple[UpdateStats, float]:
        """They may change the learning rate and the gradients, so this returns the new stats and gradient norm."""
        self.phase, grad_norm = "callbacks", stats.grad_norm or 0.0
        callbacks.call("before_update", step, stats.numbers)
        if callbacks.may_change_gradients:
            earlier, grad_norm = grad_norm, math.sqrt(all_sum([self._squared_grad_norm()], self.world)[0])
            if self.closure and not math.isclose(grad_norm, earlier, rel_tol=1e-4):
                raise UserError(
                    f"callbacks={self.cfg.callbacks} changes the gradients, and the closure of optim={self.cfg.optim} "
                    "would compute them again without that change: make it in the optimizer"
                )
        return dataclasses.replace(stats, lr=callbacks.applied_lr(stats.lr)), grad_norm

    def _replay(self, batches: list[Batch], step: int) -> float:
        for batch in batches:
            self._accumulate(batch, last=batch is batches[-1])
        stats = self._average_gradients(step)
        self._clip(stats.grad_norm or 0.0)
        return stats.loss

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
        # On a CPU, compiling the forward pass a second time would take longer than it saves.
        eagerly = self.compiled and self.world.device.type == "cpu"
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager") if eagerly else contextlib.nullcontext(),
            weights or evaluation_weights(self.optimizers),
            Snapshot(self.model),  # How often a run is validated must not change its training.
        ):
            try:
                self.model.eval()
                yield
            finally:
                if self.sharded:
                    from kilnlm.parallel.sharding import reshard

                    reshard(self.model)  # FSDP2 would keep the gathered weights for a backward pass that won't come.

    def evaluate(self, batches: Iterable[Batch]) -> float:
        with self.evaluating():
            return mean_loss(self.model, batches, self.world)

    # Saving and loading

    def state_dict(self, with_optimizer: bool = True) -> dict[str, Tensor]:
        """A copy in host memory on rank 0, and empty on the other ranks. Under FSDP2 every rank must call it."""
        ema = self.callbacks and self.callbacks.ema
        state = {}
        for key, tensor in chain(self.state.tensors(with_optimizer), ema.tensors() if ema else ()):
            if self.world.rank == 0:
                state[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if state and with_optimizer and self.scaler.is_enabled():
            scaler = self.scaler.state_dict()
            state |= {f"scaler.{slot}": torch.tensor(scaler[slot]) for slot in ("scale", "_growth_tracker")}
        return state

    def load_state_dict(self, state: dict[str, Tensor], origin: str = "the checkpoint") -> None:
        self.state.load(state, origin)
        if self.callbacks and self.callbacks.ema:
            self.callbacks.ema.load(state)
        scaler = {slot: value.item() for slot, value in under(state, "scaler.").items()}
        self.scaler.load_state_dict(self.scaler.state_dict() | scaler)

    # Several ranks

    def _place_model(self) -> None:
        """Move the model to the device, or shard it among the ranks."""
        cfg, model = self.cfg, self.model
        blocks: Any = getattr(model, "layers", ())
        if isinstance(model, Transformer) and model.head_weight.is_meta:
            blocks = model.build()  # This makes one block at a time, so that no rank ever holds them all.
        self._ranks_per_copy = 1
        if self.sharded:
            from kilnlm.parallel.sharding import shard

            self._ranks_per_copy = shard(model, blocks, self.world, cfg.shard_within_node, cfg.fsdp_keep_gathered)
        else:
            for block in blocks:
                block.to(self.world.device)
        model.to(self.world.device)

    def _prepare_ranks(self, batch: Batch) -> None:
        """Wrap the model in DDP before the first update, and again if a callback has frozen or released a parameter."""
        trained = [param.requires_grad for param in self.params.values()]
        if self._unused is None:
            from kilnlm.parallel.unused import UnusedParameters

            self._unused = UnusedParameters(self.model, self.model.layers if self.sharded else None)
        if trained != self._replicated and not self.sharded:
            if self._replicated:
                self.replica._remove_autograd_hooks()
            self.replica = DistributedDataParallel(self.model, gradient_as_bucket_view=True)
            self._replicated = trained
            # DDP regroups its buckets after its first backward pass, which changes the order in which the gradients of
            # three or more ranks are summed. Without this, the first step after a resume would round differently.
            if self.world.size >= 3:
                with Snapshot(self.model):
                    self._forward(batch, LayerMetrics()).backward()
                self.model.zero_grad()
        self._unused.reset()

    def _gradient_sync(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        """Gradients are exchanged between the copies of the model only in the last micro-batch of an update."""
        if self.sharded:  # Within one copy they are scattered every time, or each rank would hold all of them.
            self.replica.set_requires_all_reduce(last)
            self.replica.set_reshard_after_backward(last or not self.cfg.fsdp_keep_gathered)
        elif self.world.size > 1 and not last:
            return self.replica.no_sync()
        return contextlib.nullcontext()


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


def total_norm(grads: list[Tensor]) -> Tensor:
    # A CPU's kernel sums in float32, which is off by 0.05% over an embedding matrix. So take a large one's rows first.
    grads = [torch.linalg.vector_norm(g, dim=-1) if g.is_cpu and g.numel() > 1 << 16 else g for g in grads]
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads))) if grads else torch.zeros(())
