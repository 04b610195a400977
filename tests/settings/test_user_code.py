"""Checksums of the user's code, and which files count."""

import ast
from pathlib import Path

import pytest

from kilnlm import source_code
from kilnlm.source_code import SourceFile, checksum_of, imported_files

CODE = 'K = 1\ndef f(x, *, y=None):\n    return {**x, "a": f"{y!r:>{K}} é"}[K:]\nclass A:\n    pass\n'


def of(text, encoding="utf-8"):
    return checksum_of([SourceFile(Path("any.py"), text.encode(encoding))])


def test_how_code_is_written_is_no_change():
    documented = '"""What it is."""\n' + CODE.replace("pass", '"""A class."""').replace(
        "K = 1", "K = (\n 0x1  # one\n)"
    )
    assert of(CODE) == of(documented) == of(ast.unparse(ast.parse(CODE))) == of(CODE.replace("\n", "\r\n"), "utf-8-sig")


@pytest.mark.parametrize(
    ("old", "new"),
    [("= 1", "= 1.0"), ("= 1", "= True"), ("= 1", "= 0"), ("None", "0"), ("K:]", ":K]"), ("!r", "!s"), ("*, ", "")],
)
def test_what_it_says_is(old, new):
    assert of(CODE) != of(CODE.replace(old, new))


def test_no_version_of_python_changes_a_checksum():
    """Records outlive environments. Python 3.12 gave definitions type_params, and f-strings empty pieces."""
    assert of(CODE) == "ea41ce4192cca968"
    tree = ast.parse(CODE)
    before = list(source_code._words(tree))
    for node in ast.walk(tree):
        node._fields, node.later_list, node.later_node = (*node._fields, "later_list", "later_node"), [], None
        if isinstance(node, ast.JoinedStr):
            node.values.append(ast.Constant(""))
    try:
        assert list(source_code._words(tree)) == before
    finally:
        for node in ast.walk(tree):  # Nodes such as Load are shared between trees.
            vars(node).pop("_fields", None)


def test_every_way_to_import_a_users_module_is_followed_and_nothing_is_run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    sources = {
        "top.py": "import json, numpy, models, pack.a, absent\ndef f():\n    from bare.deep import late\n1 / 0",
        "pack/__init__.py": "from . import b",
        "pack/a.py": "from .c import K\nimport top",
        "pack/b.py": "import importlib\nimportlib.import_module('named')",
        "pack/c.py": "K = 1",
        "pack/unused.py": "",
        "bare/deep/late.py": "",
        "named.py": "",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = {str(file.path.relative_to(tmp_path)) for file in imported_files(["top"]).values()}
    assert found == set(sources) - {"pack/unused.py"}
