"""State that a checkpoint would miss: attributes that training changes, and buffers outside state_dict()."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optim.packing import imprint
from optim.state import optimizer_tensors, own_tensors
from support.messages import UserError, notice

TORCHS_OWN = {
    *vars(nn.Module()),
    "state",
    "param_groups",
    "defaults",
    "forward",
    "_warned_capturable_if_run_uncaptured",
}


class Watch:
    def __init__(
        self, model: nn.Module, layers: Iterable[nn.Module], optimizers: list[Optimizer], sharded: bool
    ) -> None:
        self.model, self.optimizers, self.sharded = model, optimizers, sharded
        self._owners: list[Any] = [*optimizers, *(module for layer in layers for module in layer.modules())]
        self._first = [_attributes(owner) for owner in self._owners]
        self._buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        self._told: set[str] = set()

    def check(self) -> None:
        """Refuse what can't be saved, and warn of what won't be."""
        own_tensors(self.model)
        names: dict[Tensor, str] = {param: name for name, param in self.model.named_parameters()}
        for optimizer in self.optimizers:
            optimizer_tensors(optimizer, names)
        if self.sharded and (name := next(self._changed_buffers(), None)):
            raise UserError(f"training changes the buffer {name}, which FSDP2 doesn't keep alike: use parallel=ddp")
        for owner, first in zip(self._owners, self._first, strict=True):
            for key in (key for key, now in _attributes(owner).items() if now != first.get(key)):
                if (name := f"{type(owner).__name__}.{key}") not in self._told and not _is_saved(owner, key):
                    self._told.add(name)
                    place = "a buffer" if isinstance(owner, nn.Module) else "self.state or the groups"
                    notice(
                        f"warning: training changes {name}, which state_dict() misses, so a resumed run may differ. "
                        f"If it matters, keep it in {place}."
                    )

    def unsaved_buffers(self) -> dict[str, Tensor]:
        saved = self.model.state_dict().keys()
        return {name: self.model.get_buffer(name) for name in self._changed_buffers() if name not in saved}

    def load_buffers(self, values: dict[str, Tensor]) -> None:
        device = next(self.model.parameters()).device
        for name, value in values.items():
            owner, _, leaf = name.rpartition(".")
            setattr(self.model.get_submodule(owner), leaf, value.to(device, copy=True))

    def _changed_buffers(self) -> Iterator[str]:
        for name, buffer in self.model.named_buffers():
            if name not in self._buffers or not torch.equal(buffer, self._buffers[name]):
                yield name


def _attributes(owner: Any) -> dict[str, Any]:
    return {key: imprint(value) for key, value in vars(owner).items() if key not in TORCHS_OWN}


def _is_saved(owner: Any, key: str) -> bool:
    """Whether the optimizer's state_dict() looks at the attribute at all."""
    if isinstance(owner, nn.Module):
        return False
    kept = owner.state_dict()  # It keeps its tensors alive, so that their ids stay theirs.
    value, vars(owner)[key] = vars(owner)[key], None
    try:
        return imprint(owner.state_dict(), 8) != imprint(kept, 8)
    except Exception:
        return True
    finally:
        vars(owner)[key] = value
