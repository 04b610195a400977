"""The process that fills one entry of the token cache. Its job comes as one line of JSON on stdin."""

import json
import os
import sys
import threading
from pathlib import Path

from kilnlm.cli import run_command
from kilnlm.corpus.prepare.inputs import Input
from kilnlm.corpus.prepare.preparation import Recipe, prepare
from kilnlm.isolation import usable_cores


def main(_: list[str]) -> None:
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    inputs = [Input(**source) for source in job["inputs"]]
    prepare(inputs, Recipe(job["tokenizer"], valid_fraction=0), Path(job["out"]), usable_cores())


def _end_with_parent() -> None:
    """Exit when stdin closes, which happens however the parent dies. The next job continues the saved work."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(run_command(main, []))
