"""Kill runs with SIGKILL at random moments, again and again, and compare their ends with undisturbed runs' bits.

    python benchmarks/kills.py [--kills 1000] [--seed 0]

The kills are shared among one rank, DDP and FSDP2, and among AdamW, Muon and a plugin. Ranks are forked from this
process, which has imported torch and computed nothing, so that a start takes a fraction of a second.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
os.environ["OMP_NUM_THREADS"] = "1"

import torch._dynamo  # noqa: E402
import torch.distributed.fsdp  # noqa: E402, F401

import train  # noqa: E402
from kilnlm import log  # noqa: E402
from kilnlm.cli import run_command  # noqa: E402

log.plot_losses = lambda *_: None
TINY = "d_model=16 n_heads=2 seq_len=16 batch_size=4 micro_batch_size=1 dropout=0.2 valid_tokens=64 sample_tokens=0"
TINY += " dtype=float32 device=cpu lr=0.003 warmup_steps=2"
LAYOUTS = {"one rank": (1, "ddp"), "DDP": (2, "ddp"), "FSDP2": (2, "fsdp")}
PLUGINS = ",".join(str(ROOT / "examples" / name) for name in ("lion.py", "gated_conv.py", "sparse_mlp.py"))
OPTIMIZERS = {
    "AdamW": ["optim=adamw"],
    "Muon": ["optim=muon"],
    "a plugin": [f"plugins={PLUGINS}", "optim=lion", "mixers=gated_conv,attention", "mlp_class=sparse"],
}


class Ranks:
    def __init__(self, arguments: list[str], count: int, log: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(count)}
        self.log, self.codes = log, {}
        self.pids = [self._fork(arguments, meeting | {"RANK": str(rank)}) for rank in range(count)]

    def _fork(self, arguments: list[str], env: dict[str, str]) -> int:
        sys.stdout.flush()
        if pid := os.fork():
            return pid
        code = 1
        try:
            os.environ.update(env)
            for stream in (1, 2):
                os.dup2(os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
            code = run_command(train.main, arguments)
        except BaseException:
            traceback.print_exc()
        os._exit(code)

    def alive(self) -> list[int]:
        for pid in (pid for pid in self.pids if pid not in self.codes):
            if (found := os.waitpid(pid, os.WNOHANG))[0]:
                self.codes[pid] = os.waitstatus_to_exitcode(found[1])
        return [pid for pid in self.pids if pid not in self.codes]

    def until(self, condition: Callable[[], object] = lambda: False) -> None:
        """Or until a rank has ended."""
        deadline = time.monotonic() + 600
        while len(self.alive()) == len(self.pids) and not condition():
            assert time.monotonic() < deadline, self.log.read_text()[-2000:]
            time.sleep(0.001)

    def send(self, number: int, pids: list[int] | None = None) -> None:
        for pid in set(self.alive()) & set(pids or self.pids):
            os.kill(pid, number)

    def wait(self) -> list[int]:
        while self.alive():
            time.sleep(0.002)
        return [self.codes[pid] for pid in self.pids]


def bits(run: Path) -> tuple[list[dict], bytes]:
    """Every logged value but those of time, and the last checkpoint's tensors."""
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    tensors = (run / f"ckpt_step_{rows[-1]['step']}" / "state.safetensors").read_bytes()
    varying = dict.fromkeys(["tokens_per_s", "seconds", "compile_seconds", "data_seconds", "peak_memory"])
    return [row | varying for row in rows], tensors


def last_step(run: Path) -> int:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return json.loads((run / "metrics.jsonl").read_bytes().splitlines()[-1])["step"]
    return 0


def kill_once(arguments: list[str], count: int, run: Path, rng: random.Random) -> bool:
    """Returns whether it left a save or a pruning half done."""
    summary = run / "summary.json"
    before = summary.exists() and summary.read_bytes()
    ranks = Ranks(arguments, count, run.with_suffix(".log"))
    ranks.until(lambda: (summary.exists() and summary.read_bytes()) != before)
    moment, goal = rng.choices(["start", "step", "save"], [1, 4, 5])[0], last_step(run) + rng.randint(1, 4)
    if moment != "start":
        ranks.until(lambda: last_step(run) >= goal)
    if moment == "save":
        ranks.until(lambda: any(run.glob(".ckpt_step_*")))
    time.sleep(rng.uniform(0, 0.005))
    ranks.send(signal.SIGKILL, [rng.choice(ranks.pids)])
    time.sleep(rng.choice([0, 0.03]))  # Another rank may be saving what it has.
    ranks.send(signal.SIGKILL)
    assert -signal.SIGKILL in ranks.wait(), ranks.log.read_text()[-2000:]
    return any(run.glob(".ckpt_step_*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    cases = list(itertools.product(LAYOUTS, OPTIMIZERS))
    for index, (layout, optimizer) in enumerate(cases):
        kills, rng = len(range(index, args.kills, len(cases))), random.Random(f"{args.seed} {index}")
        count, parallel = LAYOUTS[layout]
        with tempfile.TemporaryDirectory() as out:
            shared = [*TINY.split(), *OPTIMIZERS[optimizer], f"parallel={parallel}", f"out_dir={out}"]
            shared += ["steps_budget=100000", "eval_every_steps=7", "save_every_steps=3", "keep_checkpoints=2"]
            killed = Path(out, "killed")
            in_saves = sum(kill_once([*shared, "exp_name=killed"], count, killed, rng) for _ in range(kills))
            end = f"stop_at_step={last_step(killed) + 10}"
            for name in ("killed", "straight"):
                ranks = Ranks([*shared, f"exp_name={name}", end], count, Path(out, "end.log"))
                assert not any(ranks.wait()), ranks.log.read_text()[-2000:]
            if bits(killed) != bits(Path(out, "straight")):
                sys.exit(f"{layout}, {optimizer}: the killed run differs")
            restarts = len({start["step"] for start in json.loads((killed / "summary.json").read_text())["starts"]})
        print(
            f"{layout}, {optimizer}: {kills} kills, {in_saves} inside a save, {restarts} different restarts: identical"
        )


if __name__ == "__main__":
    main()
