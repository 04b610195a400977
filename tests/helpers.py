import atexit
import copy
import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import train
from data import TrainLoader, ValidLoader
from kilnlm import isolation, plugins, probes
from kilnlm.cli import run_command
from kilnlm.corpus.datasets import open_datasets
from kilnlm.corpus.shards import Counts, ShardWriter
from kilnlm.identity import Record
from kilnlm.resolve import resolve
from kilnlm.settings import Settings
from kilnlm.vocabulary import Vocabulary
from torch_utils import World

ROOT = Path(__file__).parent.parent
PYTHON = sys.executable  # A test may replace sys.executable.
TINY = {
    "seq_len": 16,
    "d_model": 16,
    "n_layers": 1,
    "n_heads": 2,
    "steps_budget": 20,
    "micro_batch_size": 4,
    "lr": 0.01,
    "device": "cpu",
    "dtype": "float32",
    "torch_compile": False,
}


def forget_plugins():
    """Make this process like a new one, so that a test's next command may have other plugins."""
    for name in [name for plugin in plugins.LOADED.values() for name in plugin.files]:
        sys.modules.pop(name, None)
    for key in plugins.REGISTRY.keys() - plugins.BUILT_IN:
        del plugins.REGISTRY[key]
    sys.path[:] = [entry for entry in sys.path if entry not in plugins.ADDED_TO_PATH]
    for state in (plugins.LOADED, plugins.IMPORTED, plugins.ADDED_TO_PATH, plugins.EARLIER_ENVIRONMENT):
        state.clear()
    isolation._child_with.cache_clear()
    isolation.STARTED = time.time()


def load_plugins(names):
    forget_plugins()
    plugins.load_plugins(plugins.code_labels({"plugins": names}))


def command(main, arguments):
    """Run a command in this process, which is seconds faster than in its own, and return its exit code."""
    forget_plugins()
    return run_command(main, list(map(str, arguments)))


def tiny(vocab_size=64, train_rows=1000, world_size=1, **changes):
    """Resolved settings for tests that need no files."""
    return resolve(Settings.from_dict(TINY | changes), vocab_size, train_rows, world_size)


def without_zeros(model):
    """A copy with random weights in place of zeros, behind which a fault could hide."""
    with probes.without_zeros(model):
        return copy.deepcopy(model)


def open_loaders(cfg, rank=0, size=1):
    datasets = open_datasets(cfg)
    world = World(torch.device("cpu"), rank=rank, size=size)
    valid = ValidLoader(datasets, cfg, world) if datasets.valid else None
    return TrainLoader(datasets, Record.new(cfg, cfg, datasets.facts), world), valid


def write_tokens(folder, ids, vocab_size=None, shard_tokens=1 << 20, name="test", eot_id=0, n_bytes=0):
    ids = np.asarray(ids)
    vocabulary = Vocabulary(name, vocab_size or int(ids.max()) + 1, eot_id)
    writer = ShardWriter(Path(folder), vocabulary, Counts(), shard_tokens)
    writer.append(ids, n_bytes)
    writer.finish({})
    return str(folder)


def random_ids(n, seed=0):
    return np.random.default_rng(seed).integers(64, size=n)


def shared_file(name):
    if "KILNLM_TEST_DATA" not in os.environ:
        pytest.skip(f"needs {name} in the folder that KILNLM_TEST_DATA names")
    return Path(os.environ["KILNLM_TEST_DATA"], name)


def python(*arguments, ranks=1, warm=False):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    program = str(warm_commands() / "python") if warm else PYTHON
    return [program, *(launcher if ranks > 1 else []), *map(str, arguments)]


@functools.cache
def warm_commands(*imports):
    """A folder whose `python`, `kilnlm` and `torchrun` are forked from a process that has imported torch, and these."""
    folder = Path(tempfile.mkdtemp())  # pytest's own folders can be too long for a socket's name.
    atexit.register(shutil.rmtree, folder)
    script, address = str(ROOT / "tests" / "warm_python.py"), str(folder / "socket")
    modules = {"python": [], "kilnlm": ["-m", "kilnlm"], "torchrun": ["-m", "torch.distributed.run"]}
    for name, module in modules.items():
        line = shlex.join([PYTHON, "-IS", script, "call", address, *module])
        (folder / name).write_text(f'#!/bin/sh\nWARM_PYTHON="{folder}/python" exec {line} "$@"\n')
        (folder / name).chmod(0o755)
    serve, environment = [PYTHON, script, "serve", address, *imports], os.environ | {"PYTHONPATH": ""}
    server = subprocess.Popen(serve, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    atexit.register(server.terminate)
    assert server.stdout.readline() == b"ready\n"
    return folder


def call(*arguments, ranks=1, warm=False, **options):
    """Run Python to its end. A training script or a set of ranks starts warm, unless it needs its own environment."""
    trains = ranks > 1 or str(arguments[0]).endswith("train.py")
    words = python(*arguments, ranks=ranks, warm=warm or (trains and not options.get("env")))
    return subprocess.run(words, capture_output=True, text=True, timeout=400, **options)


def wait_for(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Lab:
    """A folder with small data and a settings file, and ways to run and read experiments in it."""

    def __init__(self, root):
        self.root, self.out = root, root / "runs"
        self.config = root / "tiny.yaml"
        self.write_config()

    def write_config(self, **changes):
        # 40 rows: at 4 rows an update, step 10 is an epoch's edge.
        paths = {
            "trainset_path": write_tokens(self.root / "train", random_ids(40 * 16 + 5), 64),
            "validset_path": write_tokens(self.root / "valid", random_ids(70, seed=1), 64),
            "out_dir": str(self.out),
        }
        self.config.write_text(json.dumps(TINY | paths | changes))

    def near_copy(self):
        """A validation set on which training shows: the training ids without their separators. A copy is refused."""
        return write_tokens(self.root / "near_copy", np.maximum(random_ids(40 * 16 + 5), 1), 64)

    def arguments(self, name, *flags, **changes):
        return ["--config", str(self.config), *flags, *(f"{k}={v}" for k, v in ({"exp_name": name} | changes).items())]

    def run(self, name="a", *flags, code=0, **changes):
        assert command(train.main, self.arguments(name, *flags, **changes)) == code

    def launch(self, name="a", ranks=1, fault=None, ok=True, env=None, **changes):
        script = [ROOT / "tests" / "faulty_train.py", fault] if fault else [ROOT / "train.py"]
        result = call(*script, *self.arguments(name, **changes), ranks=ranks, env=env and os.environ | env)
        assert (result.returncode == 0) == ok, result.stderr
        return result

    def metrics(self, name="a"):
        try:
            text = (self.out / name / "metrics.jsonl").read_text()
        except FileNotFoundError:  # The run hasn't begun, or over_write is renaming its folder.
            return []
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def column(self, key, name="a"):
        return [row[key] for row in self.metrics(name) if key in row]

    def summary(self, name="a"):
        return json.loads((self.out / name / "summary.json").read_text())

    def steps(self, name="a"):
        return sorted(int(path.name.split("_")[-1]) for path in (self.out / name).glob("ckpt_step_*"))

    def tensors(self, name="a", step=None):
        folder = self.out / name / f"ckpt_step_{step or self.steps(name)[-1]}"
        return safetensors.torch.load((folder / "state.safetensors").read_bytes())

    def assert_identical(self, name, other, first_step=1):
        """The same bits in the weights, the moments and every logged value but speed and memory."""
        rows = [
            [
                row
                | {"tokens_per_s": 0, "mfu": 0, "seconds": 0, "compile_seconds": 0, "data_seconds": 0, "peak_memory": 0}
                for row in self.metrics(run)
                if row["step"] >= first_step
            ]
            for run in (name, other)
        ]
        assert rows[0] and rows[0] == rows[1]
        torch.testing.assert_close(self.tensors(name), self.tensors(other), rtol=0, atol=0)


def mostly_slow(values, quick=1):
    """Parameters of a test, of which `make test` runs only the first few."""
    return [pytest.param(value, marks=[pytest.mark.slow] * (index >= quick)) for index, value in enumerate(values)]


def snapshot(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lease"
    }
