"""Learn which settings and names some plugins declare, without running their code in this process.

A sweep may give its jobs different plugins. Reading its config needs the settings of all of them, but one job must not
be affected by what another job's plugin replaces. So a child process loads them and reports back.
"""

import json
import pickle
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from kilnlm.files import PACKAGE
from kilnlm.messages import UserError
from kilnlm.settings.plugins import LOADED, load_plugins
from kilnlm.settings.registry import OF_PLUGIN

CHILD = """import json, sys
sys.path[:] = json.loads(sys.argv[1])
from kilnlm.settings.declarations import write_declarations
write_declarations(*sys.argv[2:])"""


def declare(choices: list[str]) -> None:
    """Each choice is one job's `plugins`. Their settings can be read afterwards, but a job must still load its own."""
    search_path = json.dumps([*map(str, sys.path), str(PACKAGE.parent)])
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "declarations")
        command = [sys.executable, "-c", CHILD, search_path, str(answer), *choices]
        child = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if child.returncode or not answer.exists():
            raise UserError(child.stderr.strip() or f"a process that imported {', '.join(choices)} ended too soon")
        declared = pickle.loads(answer.read_bytes())  # Our own child wrote it, in a private folder.
    OF_PLUGIN.update({plugin: tables for plugin, tables in declared.items() if plugin not in LOADED})


def write_declarations(answer: str, *choices: str) -> None:
    """The child's side. It sends whole settings, but only the names of parts, since those are the plugin's code."""
    try:
        load_plugins(",".join(choices))
    except UserError as error:
        sys.exit(str(error))
    declared = {}
    for plugin, tables in OF_PLUGIN.items():
        declared[plugin] = defaultdict(dict, {kind: dict.fromkeys(table) for kind, table in tables.items()})
        declared[plugin]["setting"] = tables["setting"]
    Path(answer).write_bytes(pickle.dumps(declared))
