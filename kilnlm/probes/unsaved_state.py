"""State that state_dict() misses: attributes of layers and optimizers that training changes, and such buffers.

A checkpoint holds a buffer as `buffer.<name>`. The attributes are JSON, as bytes, in `attributes`, with their tensors
in `attributes.<n>`. Only what training has changed is there, so that all else follows the code and the settings.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kilnlm.layers.language_model import LanguageModel
from kilnlm.layers.snapshot import own_attributes
from kilnlm.messages import UserError
from kilnlm.optim.packing import Unpackable, fingerprint, pack, unpack
from kilnlm.optim.state import Unsavable, optimizer_tensors, own_tensors, under
from torch_utils import World, all_gather, is_sharded, raised_on_all_ranks

OPTIMIZERS_OWN = {"state", "param_groups", "defaults"} | {
    "_warned_capturable_if_run_uncaptured",
    "_need_device_dtype_check_for_fused",
}


class UnsavedStateCheck:
    """Finds such state by comparing with the start. Create it before any forward pass or checkpoint is loaded."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer] = ()) -> None:
        self.model, self.optimizers = model, optimizers
        self._layers = _layers_of(model)
        self._owners = self._layers | _numbered(optimizers)
        self._first = {name: _fingerprints(owner) for name, owner in self._owners.items()}
        self._buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def check(self) -> None:
        """Refuse what can't be saved."""
        own_tensors(self.model)
        names: dict[Tensor, str] = {param: name for name, param in self.model.named_parameters()}
        for optimizer in self.optimizers:
            optimizer_tensors(optimizer, names)
        self._attribute_tensors(self._owners, strict=True)

    def check_ranks_agree(self, world: World) -> None:
        """Every rank must call it. State that follows a rank's own rows makes the run depend on their number."""
        if world.size == 1:
            return
        own = {f"the buffer {name}": _checksum(self.model.get_buffer(name)) for name in self._changed_buffers()}
        for name, key, value in self._changed_attributes(self._layers):
            try:
                own[f"the attribute {name}.{key}"] = json.dumps(pack(value, key, _checksum))
            except Unpackable:
                continue  # check() names it.
        ranks = all_gather(own, world)
        for name in sorted({name for rank in ranks for name in rank}):
            if len({rank.get(name) for rank in ranks}) > 1:
                raise raised_on_all_ranks(
                    UserError(
                        f"training changes {name} differently on each rank, so the result would depend on their "
                        "number. Update it from values summed over the ranks (torch.distributed.all_reduce), "
                        "or use one process. A number that is only watched belongs in context.log."
                    )
                )

    def tensors(self, with_optimizer: bool) -> Iterator[tuple[str, Tensor]]:
        """The layers' state is part of the model, so it is saved without the optimizer's too."""
        saved = self.model.state_dict().keys()
        for name in self._changed_buffers():
            if name not in saved:
                yield f"buffer.{name}", self.model.get_buffer(name)
        owners = self._owners if with_optimizer else self._layers
        yield from self._attribute_tensors(owners, strict=with_optimizer).items()

    def _attribute_tensors(self, owners: dict[str, Any], strict: bool) -> dict[str, Tensor]:
        names: dict[Tensor, str] = {param: name for name, param in self.model.named_parameters()}
        tensors: dict[str, Tensor] = {}

        def keep(tensor: Tensor) -> dict[str, Any]:
            if tensor in names:
                return {"parameter": names[tensor]}
            if is_sharded(tensor):
                raise Unpackable("it holds a sharded tensor")
            tensors[key := f"attributes.{len(tensors)}"] = tensor.detach()
            return {"key": key, "on_host": tensor.is_cpu}

        entries, ids = [], {id(param) for param in names}
        for name, key, value in self._changed_attributes(owners):
            place = f"{type(owners[name]).__name__}.{key}"
            try:
                if isinstance(value, dict) and any(isinstance(one, int) and one in ids for one in value):
                    raise Unpackable("its keys are the id() of parameters, which the next process won't have")
                entries.append([name, key, pack(value, place, keep)])
            except Unpackable as error:
                if strict:
                    home = "a buffer" if name in self._layers else "self.state or the groups"
                    raise Unsavable(
                        f"training changes {place}, which can't be saved: {error}. Keep it in {home}."
                    ) from None
        if entries:
            tensors["attributes"] = torch.frombuffer(bytearray(json.dumps(entries).encode()), dtype=torch.uint8)
        return tensors

    def _changed_attributes(self, owners: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
        for name, owner in owners.items():
            for key, now in _fingerprints(owner).items():
                if now != self._first[name].get(key) and not _is_in_state_dict(owner, key):
                    yield name, key, vars(owner)[key]

    def _changed_buffers(self) -> Iterator[str]:
        for name, buffer in self.model.named_buffers():
            if name not in self._buffers or not torch.equal(buffer, self._buffers[name]):
                yield name


def load_unsaved_state(model: nn.Module, state: dict[str, Tensor], optimizers: Sequence[Optimizer] = ()) -> None:
    """Put back what UnsavedStateCheck.tensors gave."""
    params, device = dict(model.named_parameters()), next(model.parameters()).device
    for name, value in under(state, "buffer.").items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, value.to(device, copy=True))

    def fetch(found: dict[str, Any]) -> Tensor:
        if "parameter" in found:
            return params[found["parameter"]]
        return state[found["key"]].to("cpu" if found["on_host"] else device, copy=True)

    owners = _layers_of(model) | _numbered(optimizers)
    for name, key, packed in json.loads(state["attributes"].numpy().tobytes()) if "attributes" in state else ():
        if name in owners:  # A model that is only evaluated has no optimizers.
            restore_attribute(owners[name], key, unpack(packed, fetch))


def restore_attribute(owner: Any, key: str, value: Any) -> None:
    current = vars(owner).get(key)
    if isinstance(current, dict) and isinstance(value, dict):  # It may be a defaultdict, and must stay one.
        current.clear()
        current.update(value)
    else:
        vars(owner)[key] = value


def _layers_of(model: nn.Module) -> dict[str, Any]:
    """The modules that a user may have written, which excludes the inside of a Hugging Face model."""
    if not isinstance(model, LanguageModel):
        return {}
    parts = {name: part for name, part in model.named_children() if name != "lm" or hasattr(part, "kilnlm_label")}
    return {path: module for name, part in parts.items() for path, module in part.named_modules(prefix=name)}


def _numbered(optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    return {f"optimizer.{index}": optimizer for index, optimizer in enumerate(optimizers)}


def _fingerprints(owner: Any) -> dict[str, Any]:
    if isinstance(owner, nn.Module):
        return {key: fingerprint(value) for key, value in own_attributes(owner).items()}
    return {key: fingerprint(value) for key, value in vars(owner).items() if key not in OPTIMIZERS_OWN}


def _checksum(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()).hexdigest()


def _is_in_state_dict(owner: Any, key: str) -> bool:
    """Whether the optimizer's state_dict() looks at the attribute at all."""
    if isinstance(owner, nn.Module):
        return False
    kept = owner.state_dict()  # It keeps its tensors alive, so that their ids stay theirs.
    value, vars(owner)[key] = vars(owner)[key], None
    try:
        return fingerprint(owner.state_dict(), 8) != fingerprint(kept, 8)
    except Exception:
        return True
    finally:
        vars(owner)[key] = value
