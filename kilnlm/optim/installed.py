"""`optim: package.Class`, for an optimizer that was written without kilnlm in mind."""

import inspect
from typing import Any

from torch.optim import Optimizer

from kilnlm.messages import UserError, did_you_mean
from kilnlm.plugins import installed_class
from kilnlm.settings import Settings


def build(name: str, groups: list[dict[str, Any]], cfg: Settings) -> Optimizer:
    named, arguments = named_arguments(name), {key: _tuples(value) for key, value in arguments_of(name, cfg).items()}
    kind = installed_class(name)
    takes_any = any(one.kind is one.VAR_KEYWORD for one in inspect.signature(kind).parameters.values())
    if not takes_any and (unknown := sorted(arguments.keys() - named)):
        raise UserError(f"{name} takes no optim_args.{unknown[0]}; {did_you_mean(unknown[0], named)}")
    if "lr" in named or takes_any:
        arguments["lr"] = cfg.lr
    return kind(groups, **arguments)


def arguments_of(name: str, cfg: Settings) -> dict[str, Any]:
    """Where optim and rest_optim both name classes, optim_args are optim's."""
    return {} if name != cfg.optim and "." in cfg.optim else cfg.optim_args or {}


def named_arguments(name: str) -> dict[str, Any]:
    """The constructor's and its base classes', with their defaults."""
    kind = installed_class(name)
    if not callable(kind):
        raise UserError(f"optim={name} is not a class")
    makers = [vars(base).get("__init__") for base in reversed(kind.__mro__)] if isinstance(kind, type) else [kind]
    signatures = [inspect.signature(maker) for maker in makers if inspect.isfunction(maker)]
    return {key: parameter.default for signature in signatures for key, parameter in signature.parameters.items()}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
