"""A probe tries a model on a few tokens to find one kind of fault. This file runs probes and holds their common tools.

`train` runs a few probes before step 1 and refuses a model that fails one. `check` runs all and prints each verdict.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from kilnlm.layers.language_model import LanguageModel
from kilnlm.layers.loss import prepare
from kilnlm.messages import Diverged, UserError, first_line, notice
from torch_utils import World, seeded, without_tf32

M = TypeVar("M", bound=nn.Module)
MIN_LENGTH = 16
MAX_LENGTH = 2048


@dataclass(frozen=True)
class Probe:
    name: str
    find_problem: Callable[[], str | None]  # returns a description of the fault, or None
    advice: str = ""  # appended to the description if the probe fails
    harmless_because: str = ""  # if given, a fault is only worth a note


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["ok", "note", "FAILED"]
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.outcome}: {self.detail}" if self.detail else self.outcome


class Untestable(Exception):
    """The probe can't tell whether this model has the fault."""


def run_probe(probe: Probe) -> Verdict:
    """A refusal or a divergence fails the probe. Any other exception is a bug, and reaches the user as it is."""
    try:
        with without_tf32():
            problem = probe.find_problem()
    except Untestable as reason:
        return Verdict("note", f"not tested: {reason}")
    except (UserError, Diverged) as error:
        return Verdict("FAILED", str(error))
    if not problem:
        return Verdict("ok")
    if probe.harmless_because:
        return Verdict("note", f"{problem} ({probe.harmless_because})")
    return Verdict("FAILED", problem + probe.advice)


def require(probes: Iterable[Probe]) -> None:
    """Refuse the model at the first probe that fails. Probes whose faults are harmless aren't run."""
    for probe in probes:
        if probe.harmless_because:
            continue
        verdict = run_probe(probe)
        if verdict.outcome == "FAILED":
            raise UserError(verdict.detail)


class ProbeSize(NamedTuple):
    """The length of the rows and the precision that a probe uses."""

    length: int
    dtype: torch.dtype

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)


def supported_size(forward: Callable[[ProbeSize], object], length: int, seq_len: int, world: World) -> ProbeSize:
    """Choose the size for a probe, by trying a forward pass.

    A row of `length` tokens in float32 is cheap and precise, but a layer may need whole rows or the run's dtype. Each
    failure is reported. The last choice, the run's own size, isn't tried here, so an error there reaches the user.
    """
    sizes = [ProbeSize(length, torch.float32), ProbeSize(seq_len, torch.float32), ProbeSize(seq_len, world.dtype)]
    *preferred, of_run = dict.fromkeys(sizes)
    for size in preferred:
        try:
            forward(size)
        except UserError:
            raise
        except Exception as error:
            notice(f"note: can't probe the model on {size.length} tokens in float32: {first_line(error)}")
        else:
            return size
    return of_run


def affordable_length(model: LanguageModel, world: World, cpu_flops: float) -> int:
    """The length of a probe's row. On a CPU, its forward pass should cost about `cpu_flops`."""
    length = MAX_LENGTH
    if world.device.type == "cpu":
        flops_per_token = 2 * sum(param.numel() for param in (model.layers or model).parameters())
        length = max(int(cpu_flops / max(flops_per_token, 1)), MIN_LENGTH)
    return min(length, MAX_LENGTH, model.cfg.seq_len)


def run_layers(model: Any, ids: Tensor, positions: Tensor | None, size: ProbeSize) -> Tensor:
    """Run kilnlm's transformer up to its head, or a whole model, on one row."""
    ids = ids[None].to(model.device)
    with seeded(0), size.autocast(model.device):
        context = model.new_context(ids, None if positions is None else positions[None].to(model.device))
        prepare(model, context, ids, None)  # The layers may need what the objective leaves in the context.
        context.tokens = ids
        return model.hidden_states(context)


def scratch_copy(module: M, copies: dict[nn.Module, Any] | None = None) -> M:
    """A copy that shares the parameters but has its own buffers, attributes and hooks, so a probe leaves no trace.

    A module that the model holds in several places is copied once. The copy is neither compiled nor checkpointed.
    """
    copies = {} if copies is None else copies
    if module in copies:
        return copies[module]
    other = copies[module] = object.__new__(type(module))

    def own(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return scratch_copy(value, copies)
        if type(value) is list:
            return [own(item) for item in value]
        if isinstance(value, dict | list | set | deque):
            return copy.copy(value)
        return value.clone() if type(value) is Tensor else value

    vars(other).update({key: own(value) for key, value in vars(module).items()})
    if hasattr(vars(other).get("forward"), "__wrapped__"):  # Such a wrapper would run the original module.
        del other.forward
    other._buffers.update({name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)})
    other._modules.update({name: own(child) for name, child in module._modules.items()})
    return other


@torch.no_grad()
def without_zeros(model: M) -> M:
    """A copy of the model that has random weights in place of zeros, and no extreme ones.

    An output that starts at zero, or a gate that starts shut, would hide every fault behind it.
    """
    model = scratch_copy(model)
    generator = torch.Generator().manual_seed(0)
    filled: dict[Tensor, Tensor] = {}  # This keeps tied weights tied.
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            if param not in filled:
                filled[param] = param
                is_matrix = isinstance(module, nn.Linear | nn.Embedding) and param.ndim == 2
                if param.is_floating_point() and not (is_matrix and param[0].abs().median() > 1e-4):
                    filled[param] = nn.Parameter(_fill_zeros(param, generator), param.requires_grad)
            setattr(module, name, filled[param])
    return model


def _fill_zeros(param: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(param.shape, generator=generator).to(param)
    # A vector's values stay positive, since it may hold a decay rate or a variance.
    noise = noise * (1 / math.sqrt(param[0].numel())) if param.ndim > 1 else 0.5 * noise.abs()
    return torch.where(param.abs() < 1e-3, noise, param.clamp(-3, 3))
