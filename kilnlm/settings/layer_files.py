"""Find the layers and settings that the files in kilnlm/layers/ declare, without importing those files.

A built-in layer is declared as a plugin's is, with `@kilnlm.mixer(...)`, `kilnlm.setting(...)` and so on. Its file
imports torch, which takes seconds, and `--help` or `sweep --list` should not wait for that. So the declarations are
read from the file's text, and the file is imported only when a model needs the layer.

Declarations must stand at the top level of the file. Their arguments may use literals, Python's builtins and the
file's function `check_settings`, which must need none of the file's imports.
"""

import __future__

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.files import PACKAGE


@dataclass(frozen=True)
class Declaration:
    """A call such as `kilnlm.setting("n_experts", 8, ...)`, or a decorator such as `@kilnlm.mlp("moe")`."""

    kind: str  # the name after `kilnlm.`
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: str
    decorated: str = ""  # the name of the class or function below a decorator

    @property
    def name(self) -> str:
        return self.args[0]


@functools.cache
def declarations() -> list[Declaration]:
    return [found for path in sorted((PACKAGE / "layers").glob("[!._]*.py")) for found in _read(path)]


def _read(path: Path) -> Iterator[Declaration]:
    source = path.read_bytes()
    if not re.search(rb"^@?kilnlm\.\w+\(", source, re.MULTILINE):  # Most files need not be parsed.
        return
    statements = ast.parse(source, path).body

    namespace: dict[str, Any] = {}
    checks = [node for node in statements if isinstance(node, ast.FunctionDef) and node.name == "check_settings"]
    exec(compile(ast.Module([*checks], []), path, "exec", __future__.annotations.compiler_flag), namespace)

    def evaluate(node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), path, "eval"), namespace)

    for statement in statements:
        calls = [statement.value] if isinstance(statement, ast.Expr) else getattr(statement, "decorator_list", [])
        for call in calls:
            match call:
                case ast.Call(ast.Attribute(ast.Name("kilnlm"), kind), args, keywords):
                    kwargs = {str(keyword.arg): evaluate(keyword.value) for keyword in keywords}
                    module, decorated = f"kilnlm.layers.{path.stem}", getattr(statement, "name", "")
                    yield Declaration(kind, tuple(map(evaluate, args)), kwargs, module, decorated)
