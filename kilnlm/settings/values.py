"""Turn the text of one value into its key's type.

YAML's own guesses are never used: it reads `3e-4` as a string, `010` as 8 and `no` as false
whatever the key is.
"""

import math
import re
import typing
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any, Literal

from kilnlm.settings.keys import KEYS, Key, Ratio, Steps, all_keys
from kilnlm.settings.registry import known, listed

MAX_COUNT = 1 << 16  # A limit from here on only guards against overflow, and is not worth naming.
NULLS = ("", "~", "null", "none")
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def convert(name: str, text: str, plugins: str | None = None) -> Any:
    """Raises ValueError with what the key takes."""
    key = all_keys(plugins)[name]
    kind: Any = typing.get_args(key.type)[0] if takes_null(name) else key.type
    if kind is str and not text.isprintable():
        raise ValueError("text without control characters")
    if key.names:
        names = (listed(text) or [""]) if key.names in ("mixer", "addon") else [text.strip()]
        return ",".join(_registered(key.names, one, plugins) for one in names)
    if kind is str:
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

    value = number(text)
    if not key.low <= float(value) <= key.high:
        raise ValueError(_limits(key, too_large=value > key.high))
    if kind is float:
        return float(value)
    if kind is Steps and 0 < value < 1:
        return float(value)
    if kind is Steps and text in ("1.", "1.0"):
        raise ValueError("1 for one step, or a fraction below 1 of the budget; 1.0 could mean either")
    if value.denominator != 1:
        raise ValueError("a whole number" + (", or a fraction below 1 of the budget" if kind is Steps else ""))
    return int(value)


def guess(text: str) -> Any:
    """For optim_args, which have no declared types."""
    word = text.strip().lower()
    if word in (*NULLS, *BOOLEANS) and not word.isdigit():
        return BOOLEANS.get(word)
    try:
        value = number(text)
    except ValueError:
        return text
    return int(value) if re.fullmatch(r"[-+]?[0-9_]+", word) else float(value)


def takes_null(name: str) -> bool:
    return name in KEYS and type(None) in typing.get_args(KEYS[name].type)


def _registered(kind: str, name: str, plugins: str | None) -> str:
    names = list(filter(None, known(kind, plugins)))
    if name in names or (kind == "optimizer" and "." in name):
        return name
    if len(alike := [other for other in names if other.lower() == name.lower()]) != 1:
        raise ValueError(f"one of {', '.join(names)}, or a plugin's" + ", or package.Class" * (kind == "optimizer"))
    return alike[0]


def _limits(key: Key, too_large: bool) -> str:
    if too_large and key.high > 1000:
        return f"a number of at most {key.high:,.15g} (this is too large)"
    upper = "below 1" if 0 < 1 - key.high < 1e-6 else f"at most {key.high:g}"
    limits = [f"at least {key.low:g}"] * (key.low > -math.inf) + [upper] * (key.high < MAX_COUNT)
    return f"a number of {' and '.join(limits) or upper}"


def number(text: str) -> Fraction:
    try:
        value = Decimal(text)
    except InvalidOperation:
        raise ValueError("a number, such as 0.001, 3e-4 or 1_000_000") from None
    if not value.is_finite() or abs(value.adjusted()) > 100:
        raise ValueError("a finite number between 1e-100 and 1e100 in size")
    return Fraction(value)
