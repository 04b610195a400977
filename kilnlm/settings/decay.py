"""The default weight decay is AdamW's, so only an optimizer that decouples it gets it. optim/trials.py decides."""

from typing import Any

from kilnlm.settings.registry import RESERVED, optimizer_names


class Default(float):
    """A default that can be told from the same number set by the user."""


def optimizers_to_try(cfg: Any) -> list[str]:
    """kilnlm's own optimizers need no trial: they apply every setting that they read."""
    names = dict.fromkeys(optimizer_names(cfg))
    return [name for name in names if ("optimizer", name) not in RESERVED]


def decay_is_undecided(cfg: Any) -> bool:
    """Whether the run's start may yet find that its default weight decay is 0."""
    return isinstance(cfg.weight_decay, Default) and cfg.began_in_format >= 3 and bool(optimizers_to_try(cfg))
