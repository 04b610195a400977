"""kilnlm's side of the benchmarks still runs. These use a tiny model, and say nothing about speed."""

import math

import numpy as np
import pytest
from helpers import ROOT, TINY, random_ids

from benchmarks import architectures, gpu, race, throughput
from engine import TorchEngine
from kilnlm.settings.keys import Settings

pytestmark = pytest.mark.slow
SMALL = [f"{name}={value}" for name, value in (TINY | {"steps_budget": 40, "warmup_steps": 2}).items()]


def test_both_sides_of_throughput_see_each_step(monkeypatch):
    monkeypatch.setattr(TorchEngine, "update", TorchEngine.update)  # The benchmark replaces it.
    monkeypatch.setattr("torch.compile", lambda model: model)
    cfg = Settings(**TINY | {"steps_budget": 3, "vocab_size": 64})
    assert len(throughput.kilnlm(cfg)) == len(throughput.llama(cfg)) == 3


@pytest.mark.parametrize("name", architectures.PEERS)
def test_both_sides_of_architectures_take_a_step(name):
    changes, ways = architectures.PEERS[name]
    cfg = architectures.settings(1, 16, **changes, d_model=32, torch_compile=False, dtype="float32", device="cpu")
    untrained = pytest.approx(math.log(architectures.VOCABULARY), abs=0.5)
    assert architectures.ours(cfg)().loss == untrained
    assert architectures.theirs(cfg, ways[0], compiled=False)() == untrained


def test_the_scripts_that_start_runs_read_their_results(tmp_path, monkeypatch):
    monkeypatch.setattr(race, "THREADS", 1)  # Two threads wait for each other while other tests are running.
    np.save(tmp_path / "train.npy", random_ids(2000).astype(np.uint16))
    np.save(tmp_path / "valid.npy", random_ids(200, seed=1).astype(np.uint16))
    data = [f"trainset_path={tmp_path}/train.npy", f"validset_path={tmp_path}/valid.npy"]
    result = race.kilnlm("race", [*data, *SMALL], seed=0)
    assert result["loss"] < math.log(4096) and result["seconds"] > 0 and result["compile_seconds"] == 0

    assert "tokens/s" in gpu.speed(ROOT / "config/transformer_160m.yaml", [*SMALL, "batch_size=4"], seconds=400)
