"""Runs an objective other than the plain cross-entropy, without ever holding all the logits.

The objective is called on a few rows at a time. Each such chunk is differentiated at once, as far back as the hidden
states, the head and the objective's own parameters, and its logits are then freed. Nothing is computed twice.
The shape letters are explained in models.py.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from torch.overrides import TorchFunctionMode

from kilnlm.layers import loss as fused
from kilnlm.layers.attention_kernels import document_mask
from kilnlm.layers.context import Context, describe_value
from kilnlm.layers.init import build_layer
from kilnlm.layers.loss import IGNORE
from kilnlm.layers.metrics import LayerMetrics, add_auxiliary_losses
from kilnlm.messages import UserError, first_line
from kilnlm.plugins import accepts, find
from kilnlm.settings import Settings
from torch_utils import reseed, seeded

COPIES_OF_LOGITS = 4  # Autograd keeps several, so a chunk has this many times fewer logits than one of the fused loss.


def build(cfg: Settings) -> nn.Module:
    """Construct the user's objective as a layer is constructed, and check its methods."""
    part = find("objective", cfg.objective)
    for key in ("logit_softcap", "z_loss"):
        if getattr(cfg, key) and not (part.reads and part.may_read(key)):
            raise UserError(
                f"{key} is part of objective=cross_entropy, and objective={cfg.objective} would ignore it. "
                f'If that objective applies it itself, register it with reads="{key}".'
            )
    objective = build_layer(part.build, f"objective {cfg.objective}", "objective", cfg)

    methods = {"prepare": "inputs, targets, context", "logits": "z"}
    for name, arguments in methods.items():
        if hasattr(objective, name) and not accepts(getattr(objective, name), len(arguments.split(", "))):
            raise _broken(objective, f"must have {name}(self, {arguments})")
    return objective


def changed_logits(objective: Any, logits: Tensor) -> Tensor:
    changed = objective.logits(logits.float())
    _require_shape(objective, "must keep the shape of z in logits(z)", changed, logits.shape)
    return changed


def prepare_rows(objective: Any, context: Context, targets: Tensor, metrics: LayerMetrics | None) -> Tensor:
    """Call the objective's `prepare`, put its inputs and shared tensors into `context`, and return its targets.

    It gets one row at a time, under that row's own seed, so its noise doesn't depend on the micro-batch or the rank.
    """
    batch = metrics.batch if metrics else None
    seeds = batch.row_seeds if batch else ()
    is_real = (targets != IGNORE).any(dim=1)
    rows = _split_context(context, lambda x: x.split(1))
    prepared: list[tuple[Context, Tensor]] = []
    with seeded(0) if seeds else contextlib.nullcontext():  # This keeps the generators' state for dropout.
        for index, real in enumerate((_on_host(targets, metrics) != IGNORE).any(dim=1).tolist()):
            if not real and prepared:  # A row that only fills up the micro-batch may hold anything.
                prepared.append(prepared[0])
                continue
            if index < len(seeds):
                reseed(seeds[index])
            row = rows[index]
            prepared.append((row, _prepare_row(objective, row, targets[index : index + 1])))

    context.tokens = torch.cat([row.tokens for row, _ in prepared])
    for name in rows[0].shared:
        context.shared[name] = torch.cat([row.shared[name] for row, _ in prepared])
    for of_rows in zip(*(row.metrics for row, _ in prepared), strict=True):
        context.metrics.append(of_rows[0]._replace(values=torch.cat([metric.values for metric in of_rows])))

    # Validation also pads its last row, and that padding must stay unscored whatever `prepare` returns.
    may_be_scored = is_real[:, None] if objective.training else targets != IGNORE
    targets = torch.where(may_be_scored, torch.cat([new for _, new in prepared]), IGNORE)
    if metrics and batch:
        metrics.batch = dataclasses.replace(batch, targets=targets)
    return targets


def _prepare_row(objective: Any, row: Context, targets: Tensor) -> Tensor:
    fixed = {name: getattr(row, name) for name in ("positions", "rope", "mask")}
    row.tokens = row.tokens.clone()  # `prepare` may work in place, and an optimizer's closure replays the batch.
    result = objective.prepare(row.tokens, targets.clone(), row)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise _broken(objective, f"must return (inputs, targets) from prepare, not {describe_value(result)}")
    for name, ids in zip(("inputs", "targets"), result, strict=True):
        _require_shape(objective, f"must keep the shape of the {name} in prepare", ids, targets.shape)
        if ids.dtype != torch.int64:
            raise _broken(objective, f"must return {name} of torch.int64 from prepare, not of {ids.dtype}")
    for name, value in row.shared.items():
        if not isinstance(value, Tensor) or value.shape[:1] != (1,):
            expected = f"must leave a tensor with one entry for each row in context.shared[{name!r}]"
            raise _broken(objective, f"{expected}, not {describe_value(value)}")
    for name, value in fixed.items():
        if getattr(row, name) is not value:
            raise _broken(objective, f"may not replace context.{name} in prepare: do that in a mixer")
    row.tokens = result[0]
    return result[1]


def objective_loss(
    model: Any, hidden: Tensor, head: Tensor | None, targets: Tensor, context: Context, metrics: LayerMetrics | None
) -> Tensor:
    """The objective's losses, summed over the scored targets. Without a head, `hidden` is the logits."""
    objective, device = model.objective, hidden.device.type
    if head is not None:
        context.hidden, context.head = hidden, head
    logits_per_row = targets.size(1) * (hidden.size(-1) if head is None else len(head))
    limit = fused.CHUNK_LOGITS.get(device, fused.CHUNK_LOGITS["cpu"]) // COPIES_OF_LOGITS
    real_rows = (_on_host(targets, metrics) != IGNORE).any(dim=1).nonzero()[:, 0]
    if not len(real_rows):  # The backward pass must still run on this rank, or the others would wait for it.
        return hidden[:0].float().sum() if head is None else fused.head_loss(hidden, head, targets)

    def split(x: Tensor) -> tuple[Tensor, ...]:
        """The objective never sees a row without a scored target, whose count it might divide by."""
        return (x if len(real_rows) == len(x) else x[real_rows]).split(max(limit // logits_per_row, 1))

    token_losses = _compiled_token_losses() if model.compiled else _token_losses
    # float16 gradients underflow without the loss scale, which is only known in the backward pass.
    is_half = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
    early = _EarlyBackward(objective, torch.float32 if is_half else None)
    all_logits = split(hidden) if head is None else ()  # Those of a model that has computed them all by itself.
    totals = []
    with torch.autocast(device, enabled=False) if is_half else contextlib.nullcontext():
        for index, (rows, wanted) in enumerate(zip(_split_context(context, split), split(targets), strict=True)):
            rows.hidden, rows.head = early.cut(rows.hidden), early.cut(rows.head)
            rows.shared = {name: early.cut(value) for name, value in rows.shared.items()}
            total = token_losses(objective, early.cut(all_logits[index]) if all_logits else None, wanted, rows).sum()
            total = add_auxiliary_losses(total, rows.metrics, wanted != IGNORE, objective, metrics)
            early.backward(total)
            totals.append(total.detach())
    return early.attach(torch.stack(totals).sum())


def _on_host(targets: Tensor, metrics: LayerMetrics | None) -> Tensor:
    """The loader's copy of the targets, if there is one. Reading it doesn't make the host wait for a GPU."""
    return metrics.batch.targets[: len(targets)] if metrics and metrics.batch else targets


class _FusibleCrossEntropy(TorchFunctionMode):
    """Writes an objective's usual call of `F.cross_entropy` in a form that compiles to fewer passes over the logits.

    torch's own would copy transposed logits, keep their log-softmax, and scatter the gradient into a tensor of zeros.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not F.cross_entropy or len(args) != 2 or args[1].dim() != args[0].dim() - 1 or not args[1].dim():
            return function(*args, **kwargs)
        if kwargs.get("reduction") != "none" or kwargs.get("weight") is not None or kwargs.get("reduce") is not None:
            return function(*args, **kwargs)
        logits, targets, smoothing = args[0].movedim(1, -1).float(), args[1], kwargs.get("label_smoothing", 0)
        is_target = torch.arange(logits.size(-1), device=logits.device) == targets[..., None]
        losses = logits.logsumexp(-1) - (1 - smoothing) * torch.where(is_target, logits, 0).sum(-1)
        if smoothing:
            losses = losses - smoothing * logits.mean(-1)
        # A target outside the vocabulary must not pass in silence.
        losses = torch.where((targets >= 0) & (targets < logits.size(-1)), losses, torch.nan)
        return torch.where(targets == kwargs.get("ignore_index", IGNORE), 0, losses)


def _token_losses(objective: nn.Module, logits: Tensor | None, targets: Tensor, context: Context) -> Tensor:
    if logits is None:
        logits = F.linear(context.hidden, context.head)
    logits = changed_logits(objective, logits) if hasattr(objective, "logits") else logits.float()
    try:
        with _FusibleCrossEntropy() if torch.compiler.is_compiling() else contextlib.nullcontext():
            losses = objective(logits, targets.clone(), context)
    except (TypeError, AttributeError) as error:
        if "NoneType" in str(error) and (context.hidden is None or context.head is None):
            hint = "A whole model must set context.hidden and context.head in its forward if the objective reads them"
            raise _broken(objective, f"fails with this model: {first_line(error)}. {hint}") from error
        raise
    _require_shape(objective, "must return one loss for each token", losses, targets.shape)
    return torch.where(targets != IGNORE, losses.float(), 0)


@functools.cache
def _compiled_token_losses() -> Callable[..., Tensor]:
    # On a CPU, torch's usual tanh takes as long as the rest of a step if every logit goes through it.
    return torch.compile(_token_losses, dynamic=False, options={"cpp.use_decompose_tanh": True})


def _split_context(context: Context, split: Callable[[Tensor], tuple[Tensor, ...]]) -> list[Context]:
    """One context for each group of rows that `split` makes. What has no entry for each row is passed on whole."""
    n_rows, n_parts = len(context.tokens), len(split(context.tokens))

    def parts(value: Any) -> Any:
        return split(value) if isinstance(value, Tensor) and value.shape[:1] == (n_rows,) else [value] * n_parts

    by_name = {name: parts(getattr(context, name)) for name in ("tokens", "positions", "mask", "hidden")}
    if context.rope is not None:
        by_name["rope"] = list(zip(*map(parts, context.rope), strict=True))
    shared = {name: parts(value) for name, value in context.shared.items()}
    contexts = []
    for index in range(n_parts):
        part = copy.copy(context)
        vars(part).update({name: values[index] for name, values in by_name.items()})
        part.shared = {name: values[index] for name, values in shared.items()}
        part.metrics = []
        if isinstance(part.mask, BlockMask):  # It can't be cut into rows.
            part.mask = document_mask(part.positions, block_sparse=False)
        contexts.append(part)
    return contexts


class _EarlyBackward:
    """Computes the chunks' gradients during the forward pass, and hands them to autograd in the backward pass."""

    def __init__(self, objective: nn.Module, dtype: torch.dtype | None) -> None:
        self.objective, self.dtype = objective, dtype
        self.leaves: dict[Tensor, Tensor] = {param: param for param in objective.parameters()}  # by their originals
        self.gradients: dict[Tensor, Tensor] = {}  # likewise

    def cut(self, value: Any) -> Any:
        """A stand-in for a tensor of the model, at which a chunk's backward pass ends."""
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        if value not in self.leaves:
            self.leaves[value] = value.detach().to(self.dtype or value.dtype).requires_grad_(value.requires_grad)
        return self.leaves[value]

    def backward(self, total: Tensor) -> None:
        if not total.requires_grad:
            if torch.is_grad_enabled() and self.objective.training:
                raise _broken(self.objective, "returns losses that have no gradient")
            return
        reached = set(_leaves_of(total))
        originals = [original for original, leaf in self.leaves.items() if leaf in reached]
        if len(originals) < len(reached):
            raise _broken(
                self.objective,
                "needs the gradient of a tensor that is neither its own parameter nor in the context. "
                "Pass that in context.shared, or detach it",
            )
        with torch.autocast(total.device.type, enabled=False):
            gradients = torch.autograd.grad(total, [self.leaves[original] for original in originals], allow_unused=True)
        for original, gradient in zip(originals, gradients, strict=True):
            if gradient is None:
                continue
            if original in self.gradients:
                self.gradients[original] += gradient
            else:
                self.gradients[original] = gradient.clone()  # Autograd may give several tensors the same memory.

    def attach(self, loss: Tensor) -> Tensor:
        return _KnownGradients.apply(loss, list(self.gradients.values()), *self.gradients)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients
        return None, None, *(gradient * grad_loss for gradient in gradients)


def _leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """The tensors in which a backward pass from `loss` would end."""
    waiting: list[Any] = [loss.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _require_shape(objective: nn.Module, rule: str, value: Any, shape: torch.Size) -> None:
    if not isinstance(value, Tensor) or value.shape != shape:
        raise _broken(objective, f"{rule}: expected the shape {list(shape)}, and got {describe_value(value)}")


def _broken(objective: nn.Module, problem: str) -> UserError:
    return UserError(f"{objective.kilnlm_origin} {problem}")
