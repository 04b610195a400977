"""`optim: package.Class`, for an optimizer that was written without kilnlm in mind."""

import inspect
from typing import Any

from torch.optim import Optimizer

from settings.keys import Settings
from settings.plugins import installed_class
from support.messages import UserError, did_you_mean, notice


def build(name: str, groups: list[dict[str, Any]], cfg: Settings) -> Optimizer:
    kind = installed_class(name)
    if not callable(kind):
        raise UserError(f"optim={name} is not a class")
    arguments = {key: _tuples(value) for key, value in (cfg.optim_args or {}).items()}
    if name != cfg.optim and "." in cfg.optim:  # Beside another class, they are that one's.
        arguments = {}
    makers = [vars(base).get("__init__") for base in kind.__mro__] if isinstance(kind, type) else [kind]
    named = {key for maker in makers if inspect.isfunction(maker) for key in inspect.signature(maker).parameters}
    takes_any = any(one.kind is one.VAR_KEYWORD for one in inspect.signature(kind).parameters.values())
    for key in sorted(arguments.keys() - named):
        if not takes_any:
            raise UserError(f"{name} takes no optim_args.{key}; {did_you_mean(key, named)}")
        notice(f"warning: {name} names no argument {key}, and may ignore it; {did_you_mean(key, named)}")

    wanted = {key for key in ("lr", "weight_decay") if any(group[key] for group in groups)}
    optimizer = kind(groups, **({"lr": cfg.lr} if "lr" in named or takes_any else {}), **arguments)
    for key in sorted(wanted - named - set(getattr(optimizer, "defaults", ()))):
        notice(f"note: {key} may have no effect with {name}, which has no such argument")
    return optimizer


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
