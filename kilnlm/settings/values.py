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

from kilnlm.settings.fields import Key, Ratio, Steps
from kilnlm.settings.keys import BELOW_ONE, all_keys
from kilnlm.settings.registry import known, listed

MAX_COUNT = 1 << 16  # A higher limit only guards against overflow, so messages leave it out.
NULLS = ("", "~", "null", "none")
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def convert(name: str, text: str, plugins: str | None = None) -> Any:
    """The value of a setting. A ValueError's message completes the sentence "<name> takes ..."."""
    key = all_keys(plugins)[name]
    value_type: Any = typing.get_args(key.type)[0] if takes_null(key) else key.type
    if value_type is str and not text.isprintable():
        raise ValueError("text without control characters")
    if key.names:
        names = listed(text) if key.several else [text.strip()]
        return ",".join(_registered_name(key.names, one, plugins) for one in names or [""])
    if value_type is str:
        return text

    text = text.strip()
    if value_type is bool:
        return _choice(text, BOOLEANS, "true or false")
    if typing.get_origin(value_type) is Literal:
        choices = typing.get_args(value_type)
        return _choice(text, {choice.lower(): choice for choice in choices}, f"one of {', '.join(choices)}")
    if value_type is Ratio:
        return _ratio(text)
    if value_type == int | Literal["auto"] and not any(map(str.isdigit, text)):
        return _choice(text, {"auto": "auto"}, "a whole number, or auto")

    value = number(text)
    if not key.low <= float(value) <= key.high:
        raise ValueError(_describe_limits(key, too_large=value > key.high))
    if value_type is float:
        return float(value)
    if value_type is Steps:
        return _steps(value, text)
    if value.denominator != 1:
        raise ValueError("a whole number")
    return int(value)


def _choice(text: str, choices: dict[str, Any], expected: str) -> Any:
    if text.lower() not in choices:
        raise ValueError(expected)
    return choices[text.lower()]


def _ratio(text: str) -> str:
    top, slash, bottom = text.partition("/")
    numerator, denominator = number(top), number(bottom if slash else "1")
    if numerator <= 0 or denominator <= 0:
        raise ValueError("a positive number, or a ratio such as 8/3")
    return str(numerator / denominator)


def _steps(value: Fraction, text: str) -> float:
    if 0 < value < 1:
        return float(value)
    if text in ("1.", "1.0"):
        raise ValueError("1 for one step, or a fraction below 1 of the budget; 1.0 could mean either")
    if value.denominator != 1:
        raise ValueError("a whole number, or a fraction below 1 of the budget")
    return int(value)


def guess(text: str) -> Any:
    """The value of text that has no declared type, as in optim_args: null, a bool, a number, or else the text."""
    word = text.strip().lower()
    if word in (*NULLS, *BOOLEANS) and not word.isdigit():
        return BOOLEANS.get(word)
    try:
        value = number(text)
    except ValueError:
        return text
    return int(value) if re.fullmatch(r"[-+]?[0-9_]+", word) else float(value)


def takes_null(key: Key) -> bool:
    return type(None) in typing.get_args(key.type)


def _registered_name(kind: str, name: str, plugins: str | None) -> str:
    """The name as it was registered. Letter case may differ, as long as only one part matches."""
    names = list(filter(None, known(kind, plugins)))
    if name in names or (kind == "optimizer" and "." in name):
        return name
    alike = [other for other in names if other.lower() == name.lower()]
    if len(alike) == 1:
        return alike[0]
    if not names:
        raise ValueError(f"the name of a {kind} that a file in `plugins` registers")
    others = "a plugin's, or package.Class" if kind == "optimizer" else "a plugin's"
    raise ValueError(f"one of {', '.join(names)}, or {others}")


def _describe_limits(key: Key, too_large: bool) -> str:
    if too_large and key.high > 1000:
        return f"a number of at most {key.high:,.15g} (this is too large)"
    lower = f"at least {key.low:g}"
    upper = "below 1" if key.high == BELOW_ONE else f"at most {key.high:g}"
    if key.low == -math.inf:
        return f"a number of {upper}"
    return f"a number of {lower} and {upper}" if key.high < MAX_COUNT else f"a number of {lower}"


def number(text: str) -> Fraction:
    """The exact value of a decimal number."""
    try:
        value = Decimal(text)
    except InvalidOperation:
        raise ValueError("a number, such as 0.001, 3e-4 or 1_000_000") from None
    if not value.is_finite() or abs(value.adjusted()) > 100:
        raise ValueError("a finite number between 1e-100 and 1e100 in size")
    return Fraction(value)
