"""Counts a model's FLOPs by running one row of tokens forward and backward, and watching the matrix products.

The convention is that of the PaLM paper. A product costs 2 FLOPs for each multiplication, so a weight that trains costs
6 each time a token uses it. Attention gets no discount for being causal. Elementwise work costs nothing, and neither
does what activation checkpointing computes for a second time.

A layer with the attribute `extra_flops` or `idle_params` states its own cost, and nothing inside it is measured.
A model's cost may change as it trains, so `FlopMeter` measures it again during the run.
"""

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

import models
from engine import TorchEngine
from kilnlm.layers import attention_kernels, loss
from kilnlm.layers.context import Context
from kilnlm.layers.language_model import LanguageModel
from kilnlm.layers.roles import idle_params
from kilnlm.messages import UserError, first_line, notice
from kilnlm.plugins import BUILT_IN, REGISTRY
from kilnlm.run_folder import Progress
from kilnlm.state import trial
from torch_utils import World

MEASUREMENTS = 20  # in a run with a plugin, at equal distances
AFFORDABLE_FLOPS, AFFORDABLE_PARAMS = 1e11, 1e8  # for a real pass in `planned_flops`
# torch's matrix products, each with the position of its left factor among the arguments.
LEFT_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1, "_scaled_mm": 0, "_int_mm": 0}


class FlopMeter:
    """Gives the FLOPs for a token at each step of a run. Under FSDP2 all ranks must make the same calls."""

    def __init__(self, engine: TorchEngine) -> None:
        self.model, self.dtype, self.callbacks = engine.model, engine.world.dtype, engine.state.callbacks
        self._reads_step = False  # Whether a measurement has seen the model read context.step.
        self.first = self._at(0) if isinstance(self.model, LanguageModel) else None
        # What depends on context.step is found by looking ahead. Only a plugin can change the cost in another way.
        self.n_measurements = MEASUREMENTS if engine.cfg.plugins or REGISTRY.keys() != BUILT_IN else 1

    def measure(self, progress: Progress) -> Progress:
        """Set `flops_per_token` for the next update, and the step at which to measure again."""
        step, budget = progress.step, self.model.cfg.steps_budget
        if not self.first:
            return dataclasses.replace(progress, flops_per_token=None, measure_flops_at=budget)
        count = self._at(step) if step else self.first
        end = math.ceil(budget * (step * self.n_measurements // budget + 1) / self.n_measurements)
        end = min(end, self.model.cfg.stage_at(step).end if self.model.cfg.stages else end)
        soonest = min(step + max(budget // 100, 1), end)
        if self._reads_step and soonest < end and self._at(end - 1) != count:
            steps = range(soonest, end)
            is_soon = self._at(soonest) != count
            end = soonest if is_soon else steps[bisect.bisect_left(steps, True, key=lambda at: self._at(at) != count)]
        # A checkpoint of plainLM or an older kilnlm doesn't hold the FLOPs so far.
        flops = progress.flops or progress.tokens_seen * (count or 0)
        return dataclasses.replace(progress, flops=flops, flops_per_token=count, measure_flops_at=end)

    def _at(self, step: int) -> int | None:
        def read(context: Context) -> Tensor:
            self._reads_step = True
            return vars(context)["step"]

        watched = property(read, lambda context, value: vars(context).update(step=value))
        with mock.patch.object(Context, "step", watched, create=True):
            return flops_per_token(self.model, self.dtype, self.callbacks, step)


def flops_per_token(
    model: LanguageModel, dtype: torch.dtype = torch.float32, callbacks: Any = None, step: int = 0
) -> int | None:
    """The FLOPs of training on one token, or None if they can't be measured. Hooks leave no trace in `callbacks`."""
    try:
        with _leaving_no_trace(model, callbacks):
            model.step = step
            return _measure(model, dtype, model.cfg.stage_at(step).seq_len)
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # If the fault is the model's own, the first step raises it again.
        notice(f"note: the model's FLOPs can't be measured, so none are logged: {first_line(error)}")
        return None


def planned_flops(model: LanguageModel, world: World | None = None) -> int | None:
    """The count at step 0 for a model that isn't about to train. It may be on the meta device."""
    world = world or World(torch.device("cpu"))
    is_meta = any(param.is_meta for param in model.parameters())
    n_params = sum(param.numel() for param in model.parameters())
    if n_params > AFFORDABLE_PARAMS or 6 * n_params * model.cfg.seq_len > AFFORDABLE_FLOPS:
        # Fake tensors have shapes and no values, so they cost nothing. A layer that needs the values raises an error.
        blank = models.construct_model(model.cfg, meta=True) if is_meta else model
        with contextlib.suppress(Exception), _leaving_no_trace(blank), FakeTensorMode(allow_non_fake_inputs=True):
            fake = blank.to_empty(device="cpu") if is_meta else blank
            return _measure(fake, torch.float32, model.cfg.stage_at(0).seq_len)
    return flops_per_token((models.construct_model(model.cfg) if is_meta else model).to(world.device), world.dtype)


def _measure(model: LanguageModel, dtype: torch.dtype, seq_len: int) -> int:
    """The row is a whole one, since no shorter row shows how the cost of a layer grows with the length."""
    cfg, device = model.cfg, next(model.parameters()).device
    twins = {}
    if seq_len != cfg.seq_len and any(hasattr(module, "extra_flops") for module in model.modules()):
        # A layer states its cost for the seq_len that it was built with, so ask one that is built for this stage.
        twin = models.construct_model(cfg.replace(seq_len=seq_len), True, getattr(model, "hf_config", None))
        twins = dict(zip(model.modules(), twin.modules(), strict=False))
    with _without_shortcuts(), FlopCounter(twins) as counter:
        ids = torch.randint(cfg.vocab_size, (1, seq_len + 1)).to(device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            summed_loss = model.train()(ids[:, :-1], ids[:, 1:])
        counter.in_backward = True
        summed_loss.backward()
    return round(counter.flops / seq_len)


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module, callbacks: Any = None) -> Iterator[None]:
    with trial(model, callbacks), torch.enable_grad():
        try:
            yield
        finally:
            model.zero_grad()


@contextlib.contextmanager
def _without_shortcuts() -> Iterator[None]:
    """Turn off what would make the count depend on the device: banded attention and a padded head."""
    with (
        mock.patch.object(attention_kernels, "MAX_BANDED_LENGTH", 0),
        mock.patch.dict(loss.VOCABULARY_MULTIPLE, clear=True),
    ):
        yield


class FlopCounter(TorchDispatchMode):
    """Sees every operation that torch runs, and every call of a module."""

    def __init__(self, twins: dict[nn.Module, nn.Module] | None = None) -> None:
        super().__init__()
        self._twins = twins or {}
        self.flops = 0.0
        self.in_backward = False
        self._stating: nn.Module | None = None  # the running layer that states its own cost
        self._first_node = 0  # Autograd numbers its nodes in the order in which the forward pass makes them.
        self._stated_nodes: set[int] = set()

    def __enter__(self) -> "FlopCounter":
        self._hooks = [
            register_module_forward_pre_hook(self._enter_module),
            register_module_forward_hook(self._leave_module, with_kwargs=True),
        ]
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        super().__exit__(*error)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        node = torch._C._current_autograd_node()
        is_stated = self._stating is not None or (node is not None and node._sequence_nr() in self._stated_nodes)
        if not is_stated and not self._is_recomputing():
            self.flops += operation_flops(operation, args, kwargs or {}, result)
        return result

    def _is_recomputing(self) -> bool:
        """In a backward pass, only checkpointing turns gradients on or watches the tensors that are saved."""
        return self.in_backward and (
            torch.is_grad_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        )

    def _enter_module(self, module: nn.Module, _: Any) -> None:
        states_cost = hasattr(module, "extra_flops") or bool(getattr(module, "idle_params", 0))
        if states_cost and not isinstance(module, LanguageModel) and self._stating is None and not self.in_backward:
            self._stating, self._first_node = module, torch._C._autograd._get_sequence_nr()

    def _leave_module(self, module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        if module is not self._stating:
            return
        self._stating = None
        self._stated_nodes.update(range(self._first_node, torch._C._autograd._get_sequence_nr()))
        x = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        tokens = x.shape[:-1].numel() if x.is_floating_point() else x.numel()
        share = 1 if torch.is_grad_enabled() else 1 / 3  # A frozen model has no backward pass.
        self.flops += share * tokens * stated_flops(self._twins.get(module, module))


def stated_flops(layer: nn.Module) -> int:
    """For one token: 6 for each of the layer's matrix weights that isn't idle, and its `extra_flops`."""
    tables = {module.weight for module in layer.modules() if isinstance(module, nn.Embedding)}
    weights = sum(param.numel() for param in layer.parameters() if param.ndim > 1 and param not in tables)
    extra = sum(getattr(module, "extra_flops", 0) for module in layer.modules())
    return 6 * (weights - (idle_params(layer) or 0)) + extra


def operation_flops(operation: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """The cost of one of torch's low-level operations. Functions such as `einsum` and `linear` arrive as these."""
    name = operation.overloadpacket.__name__.removesuffix("_")
    if name in LEFT_FACTOR:
        return 2 * result.numel() * args[LEFT_FACTOR[name]].size(-1)
    if name == "_grouped_mm":  # Each row on the left meets one expert's matrix.
        return 2 * args[0].numel() * args[1].size(-1)
    if not any(kind in name for kind in ("convolution", "_scaled_dot_product", "_rnn")):
        return 0

    named = dict(zip((argument.name for argument in operation._schema.arguments), args, strict=False)) | kwargs
    is_backward = "backward" in name  # It computes two gradients, each for the cost of the forward pass.
    if name in ("convolution", "convolution_backward"):
        output = named["grad_output"] if is_backward else result
        forward = 2 * (named["input"] if named["transposed"] else output).numel() * named["weight"][0].numel()
        return forward * (sum(named["output_mask"][:2]) if is_backward else 1)
    if name.startswith("_scaled_dot_product"):
        query, key, value = named["query"], named["key"], named["value"]
        keys = _most_keys_seen(named.get("attn_mask", named.get("attn_bias")), key.size(-2))
        forward = 2 * query.shape[:-1].numel() * keys * (query.size(-1) + value.size(-1))
    elif name.startswith("mkldnn_rnn_layer"):
        forward = 2 * args[0].shape[:-1].numel() * (args[1].numel() + args[2].numel())
    elif name in ("_cudnn_rnn", "_cudnn_rnn_backward"):
        forward = 2 * args[0].shape[:-1].numel() * sum(weight.numel() for weight in args[1] if weight.ndim > 1)
    else:
        return 0
    return 2 * forward if is_backward else forward


def _most_keys_seen(mask: Tensor | None, n_keys: int) -> int:
    """Every query counts as much as the one that sees most: a whole row if causal, and its width for a window."""
    if mask is None:
        return n_keys
    allowed = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    return int(allowed.expand(*allowed.shape[:-1], n_keys).sum(-1).max())
