"""Check parsed JSON or YAML against a type annotation, usually a TypedDict.

Take TypedDict from typing_extensions, because pydantic refuses the one in Python 3.11's typing.
"""

import functools
from typing import Any


def check_schema(value: Any, schema: Any, source: str) -> None:
    """Raise a ValueError that names the first wrong field. Nothing is converted, and unknown keys are allowed."""
    try:
        _validator(schema).validate_python(value, strict=True)
    except ValueError as error:
        first = error.errors()[0]  # type: ignore[attr-defined]
        path = [source, *map(str, first["loc"])]
        if first["type"] == "missing":
            raise ValueError(f"{': '.join(path[:-1])} has no {path[-1]}") from None
        raise ValueError(f"{': '.join(path)} can't be {first['input']!r:.40}") from None


def fits_schema(value: Any, schema: Any) -> bool:
    try:
        check_schema(value, schema, "")
    except ValueError:
        return False
    return True


@functools.cache
def _validator(schema: Any) -> Any:
    import pydantic  # Commands that read no such file, such as --help, don't wait for this import.

    return pydantic.TypeAdapter(schema)
