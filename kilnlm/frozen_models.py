"""`kilnlm.frozen`: a second model that a run only reads, such as the teacher in distillation."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from kilnlm.config import from_python
from kilnlm.identity import Record, difference
from kilnlm.messages import UserError
from kilnlm.state import Snapshot
from kilnlm.vocabulary import Vocabulary
from torch_utils import World, all_gather, seeded, weights_checksum

# While a run builds its model, the frozen models that its code has asked for so far.
_IN_USE: ContextVar[list["Frozen"] | None] = ContextVar("frozen models", default=None)


class Frozen:
    """It is no nn.Module, so its weights are not trained, sharded, saved or counted as the model's parameters.

    It is loaded only when it is needed, so a student can be evaluated without its teacher.
    """

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self.name, self.settings = name, settings
        self.source: Any = None
        self.model: Any = None
        # As a decorator this would import torch's compiler before `run_command` has made imports cheaper.
        self.logits = torch.compiler.disable(self._logits)

    def __deepcopy__(self, memo: Any) -> "Frozen":
        return self

    def _logits(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """From ids, [B, T], to float32 logits without a gradient. With `positions`, documents are kept apart."""
        self.load()
        with torch.no_grad():
            return self.model.to(ids.device).logits(ids, positions).float()

    def load(self) -> None:
        if self.model is None:
            from kilnlm.transfer.load import open_with_values

            # The caller may be building on the meta device, or drawing its initial weights. If this model was
            # itself distilled, its own teacher is not needed. The plugins' modules keep the caller's state.
            with Snapshot(), seeded(0), torch.device("cpu"), torch.autocast("cpu", enabled=False), _collecting(None):
                self.source = open_with_values(self.name, from_python(self.settings))
                self.model = self.source.load().requires_grad_(False)
        in_use = _IN_USE.get()
        if in_use is not None and self not in in_use:
            in_use.append(self)

    def checksum(self) -> str:
        return weights_checksum(self.model.state_dict())


def frozen(model: str | os.PathLike[str], **settings: Any) -> Frozen:
    """A run, a checkpoint or a Hugging Face model whose `.logits(ids)` a plugin reads. The rest is as in `load`."""
    if not model:
        raise UserError(f"kilnlm.frozen was given {model!r}, and needs a run, a checkpoint or a Hugging Face model")
    new, in_use = Frozen(os.fspath(model), settings), _IN_USE.get()
    if in_use is None:
        return new
    # The model may be constructed more than once, and all its copies share one teacher.
    one = next((other for other in in_use if (other.name, other.settings) == (new.name, new.settings)), new)
    one.load()
    return one


def collecting_frozen_models() -> contextlib.AbstractContextManager[list[Frozen]]:
    """Gives a list that receives every frozen model that is created or called inside the block."""
    return _collecting([])


@contextlib.contextmanager
def _collecting(in_use: list[Frozen] | None) -> Iterator[Any]:
    token = _IN_USE.set(in_use)
    try:
        yield in_use
    finally:
        _IN_USE.reset(token)


def with_frozen_models(
    record: Record, models: list[Frozen], vocabulary: Vocabulary | None, world: World, fresh: bool
) -> Record:
    """Add the models' checksums to the run's record. Unless the run is `fresh`, one that has changed is refused."""
    checksums = {}
    for model in models:
        model.source.check_tokenizer_of(vocabulary, "trainset_path")
        checksum = checksums[model.name] = model.checksum()
        if len(set(all_gather(checksum, world))) > 1:
            raise UserError(f"{model.name} got a newer checkpoint while the ranks read it: name one of its checkpoints")
    recorded = {} if fresh else record.frozen
    for name in difference(checksums | recorded, recorded | checksums):
        raise UserError(
            f"the frozen model {name} has other weights than when this run trained with it: "
            "put those back, or choose another exp_name"
        )
    return record.replace(frozen=recorded | checksums)
