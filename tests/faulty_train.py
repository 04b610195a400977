"""train.py with one fault planted: python faulty_train.py FAULT:STEP [train.py's arguments]"""

import os
import resource
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import checkpoint_utils
import train
from engine import TorchEngine
from kilnlm.cli import run_command

fault, at = sys.argv[1].split(":")
accumulate, update, seal = TorchEngine.step, TorchEngine.update, checkpoint_utils.seal


def faulty_update(engine, step, **requests):
    """`step` updates are done, and the gradients of the next are made."""
    last_rank = engine.world.rank == engine.world.size - 1
    if fault == "die" and step == int(at) and last_rank:
        while list(Path(engine.cfg.out_dir).glob("*/.ckpt_step_*")):
            pass
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "quota" and step == int(at):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    return update(engine, step, **requests)


def faulty_step(engine, batch, last):
    if fault == "nan" and engine.model.step + 1 == int(at) and engine.world.rank == engine.world.size - 1:
        engine.params["layers.0.mlp.up_proj.weight"].register_hook(lambda grad: grad * float("nan"))
    accumulate(engine, batch, last)


def faulty_seal(partial, checkpoint):
    if fault == "die_saving" and checkpoint.progress.step == int(at):
        os.kill(os.getpid(), signal.SIGKILL)
    seal(partial, checkpoint)


TorchEngine.step, TorchEngine.update, checkpoint_utils.seal = faulty_step, faulty_update, faulty_seal
sys.exit(run_command(train.main, sys.argv[2:]))
