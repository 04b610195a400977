"""Several of train.py's commands, from a JSON file, in one process group. A refusal is printed and passed over."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch.distributed as dist

import train
from kilnlm.cli import parse_train_command
from kilnlm.messages import UserError, notice

init, destroy = dist.init_process_group, train.destroy_ddp
dist.init_process_group = lambda *a, **k: dist.is_initialized() or init(*a, **k)
train.destroy_ddp = dist.barrier
for arguments in json.loads(Path(sys.argv[1]).read_text()):
    try:
        train.train(*parse_train_command(arguments))
    except UserError as error:
        notice(f"error: {error}")
destroy()
