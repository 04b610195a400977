"""The keys and names that plugins declare, learnt in a child process, so that this one never runs their code."""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from kilnlm.files import PACKAGE
from kilnlm.messages import UserError
from kilnlm.settings.keys import Key
from kilnlm.settings.plugins import LOADED, load_plugins
from kilnlm.settings.registry import OF_PLUGIN, Tables, known, listed

TYPES = {kind.__name__: kind for kind in (bool, int, float, str)}
CHILD = """import json, sys
sys.path[:] = json.loads(sys.argv[1])
from kilnlm.settings.declarations import write_declarations
write_declarations(*sys.argv[2:])"""


def declare(choices: list[str]) -> None:
    """Each choice is one job's `plugins`. Settings can then be read, but a job must still load its own."""
    with tempfile.TemporaryDirectory() as scratch:
        answer, folders = Path(scratch, "declared.json"), [*sys.path, str(PACKAGE.parent)]
        command = [sys.executable, "-c", CHILD, json.dumps(list(map(str, folders))), str(answer), *choices]
        child = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if child.returncode or not answer.exists():
            raise UserError(child.stderr.strip() or f"a process that imported {', '.join(choices)} ended too soon")
        declared = json.loads(answer.read_text())
    for plugin, (keys, names) in declared.items():
        tables: Tables = defaultdict(dict, {kind: dict.fromkeys(found) for kind, found in names.items()})
        tables["setting"] = {name: Key(TYPES[kind], *fields) for name, (kind, *fields) in keys.items()}
        if plugin not in LOADED:
            OF_PLUGIN[plugin] = tables


def write_declarations(answer: str, *choices: str) -> None:
    declared = {}
    for choice in choices:
        try:
            load_plugins(choice)
        except UserError as error:
            sys.exit(str(error))
        for plugin in listed(choice):
            keys = {
                name: [key.type.__name__, key.default, key.kind, key.help, key.low, key.high]
                for name, key in known("setting", plugin).items()
            }
            declared[plugin] = keys, {kind: list(table) for kind, table in OF_PLUGIN[plugin].items()}
    Path(answer).write_text(json.dumps(declared))
