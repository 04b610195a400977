"""Turn the text of one value into its key's type.

YAML's own guesses are never used: it reads `3e-4` as a string, `010` as 8 and `no` as false
whatever the key is.
"""

import dataclasses
import math
import typing
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any, Literal

from experiment.settings import Ratio, Settings, Steps

NULLS = ("", "~", "null", "none")
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def convert(name: str, text: str) -> Any:
    """Raises ValueError with what the key takes."""
    field = next(field for field in dataclasses.fields(Settings) if field.name == name)
    kind: Any = typing.get_args(field.type)[0] if takes_null(name) else field.type
    if kind is str:
        if not text.isprintable():
            raise ValueError("text without control characters")
        return text
    text = text.strip()
    if kind is bool or typing.get_origin(kind) is Literal:
        choices = BOOLEANS if kind is bool else {choice.lower(): choice for choice in typing.get_args(kind)}
        if text.lower() not in choices:
            raise ValueError("true or false" if kind is bool else f"one of {', '.join(typing.get_args(kind))}")
        return choices[text.lower()]
    if kind is Ratio:
        top, slash, bottom = text.partition("/")
        numerator, denominator = number(top), number(bottom if slash else "1")
        if numerator <= 0 or denominator <= 0:
            raise ValueError("a positive number, or a ratio such as 8/3")
        return str(numerator / denominator)

    value, low, high = number(text), field.metadata["low"], field.metadata["high"]
    if not low <= value <= high:
        limit = "" if high == math.inf else f" and {'below' if 0 < 1 - high < 1 else 'at most'} {math.ceil(high)}"
        raise ValueError(f"a number of at least {low}{limit}")
    if kind is float:
        return float(value)
    if kind is Steps and 0 < value < 1:
        return float(value)
    if kind is Steps and text in ("1.", "1.0"):
        raise ValueError("1 for one step, or a fraction below 1 of the budget; 1.0 could mean either")
    if value.denominator != 1:
        raise ValueError("a whole number" + (", or a fraction below 1 of the budget" if kind is Steps else ""))
    return int(value)


def takes_null(name: str) -> bool:
    return type(None) in typing.get_args(Settings.__annotations__[name])


def number(text: str) -> Fraction:
    try:
        value = Decimal(text)
    except InvalidOperation:
        raise ValueError("a number, such as 0.001, 3e-4 or 1_000_000") from None
    if not value.is_finite() or abs(value.adjusted()) > 100:
        raise ValueError("a finite number between 1e-100 and 1e100 in size")
    return Fraction(value)
