"""Check train.py's arguments, and print the run folder that they name."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from kilnlm.cli import parse_train_command, run_command
    from kilnlm.run_folder import run_path

    out, sys.stdout = sys.stdout, sys.stderr  # A plugin may print as it is imported.
    sys.exit(run_command(lambda argv: print(run_path(parse_train_command(argv)[0]), file=out), sys.argv[1:]))
