"""How a setting is described: its type, kind, limits and help text. The settings themselves are in keys.py."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NewType, TypeVar

from kilnlm.messages import UserError
from kilnlm.settings import effects as idle, layer_files

T = TypeVar("T")

Steps = NewType("Steps", float)  # a whole number of steps, or a fraction below 1 of the budget
Ratio = NewType("Ratio", str)  # '8/3' or a number, kept as text so that it stays exact

# The kind of a setting says when it may change. A resumed run may change only EXECUTION settings, and a branch may
# change TRAINING settings too. MODEL settings shape the weights or the optimizer's state, so they never change.
MODEL, TRAINING, EXECUTION = "model", "training", "execution"


class Default(float):
    """A default that can be told apart from the same number set by the user. See decay.py."""


@dataclass(frozen=True)
class Key:
    """The description of one setting."""

    type: Any
    default: Any
    kind: str
    help: str
    low: float = 0
    high: float = math.inf
    idle_if: tuple[idle.Idle, ...] = ()  # the conditions under which it has no effect
    names: str | None = None  # If its value names a registered part, the kind of that part, such as "mixer".
    several: bool = False  # whether it may name several parts, separated by commas


def key(default: T, kind: str, help: str, idle_if: idle.Idle | tuple[idle.Idle, ...] = (), **more: Any) -> T:
    """A field of Settings. The arguments are those of Key."""
    conditions = idle_if if isinstance(idle_if, tuple) else (idle_if,)
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, "idle_if": conditions} | more)


def declared_key(
    name: str,
    default: Any,
    help: str,
    model: bool = False,
    low: float | None = None,
    high: float | None = None,
    type: type | None = None,
) -> Key:
    """The Key for a call of `setting`."""
    value_type: Any = type if default is None else default.__class__
    if value_type not in (bool, int, float, str) or type not in (None, value_type):
        raise UserError(
            f"the setting {name} takes its type from its default, which must be a bool, number or text. "
            "A default of None needs type=int, float, str or bool."
        )
    low = -math.inf if low is None else low
    high = math.inf if high is None else high
    if isinstance(default, int | float) and not low <= default <= high:
        raise UserError(f"the default of the setting {name} lies outside its own limits")
    if default is None:
        value_type |= None
    return Key(value_type, default, MODEL if model else TRAINING, help, low, high)


def layer_keys() -> dict[str, Key]:
    """The settings that the files in kilnlm/layers/ declare, read without importing those files."""
    keys = {}
    for declaration in layer_files.declarations():
        if declaration.kind == "setting":
            declared = declared_key(*declaration.args, **declaration.kwargs)
            layers = idle.layers_that_read(declaration)
            help = f"{', '.join(name for _, name in layers)}: {declared.help}"
            keys[declaration.name] = dataclasses.replace(declared, help=help, idle_if=(idle.without_layers(layers),))
    return keys
