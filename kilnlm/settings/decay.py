"""When the default weight decay applies.

The default of 0.1 is meant as AdamW's decoupled decay, and would be far too strong as an L2 penalty. So an optimizer
that isn't kilnlm's is tested when a run starts, and gets a default of 0 if it doesn't decouple its decay.
"""

from kilnlm.settings.fields import Default
from kilnlm.settings.keys import Settings
from kilnlm.settings.registry import RESERVED, optimizer_names


def optimizers_to_try(cfg: Settings) -> list[str]:
    """The run's optimizers that need that test. kilnlm's own are known to apply every setting that they read."""
    names = dict.fromkeys(optimizer_names(cfg))
    return [name for name in names if ("optimizer", name) not in RESERVED]


def decay_is_undecided(cfg: Settings) -> bool:
    """Whether the test may still change this run's weight decay to 0."""
    return isinstance(cfg.weight_decay, Default) and cfg.began_in_format >= 3 and bool(optimizers_to_try(cfg))
