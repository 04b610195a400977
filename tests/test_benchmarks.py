"""kilnlm's side of the benchmarks still runs. These use a tiny model, and say nothing about speed."""

import math
import os
import re

import numpy as np
import pytest
from helpers import ROOT, TINY, call, random_ids

from benchmarks import architectures, gpu, race, throughput
from engine import TorchEngine

pytestmark = pytest.mark.slow
SMALL = [f"{name}={value}" for name, value in (TINY | {"steps_budget": 40, "warmup_steps": 2}).items()]


def test_throughput_times_a_peer_and_a_change_of_settings(monkeypatch):
    monkeypatch.setattr(TorchEngine, "update", TorchEngine.update)  # The benchmark replaces it.
    monkeypatch.setattr("torch.compile", lambda model: model)
    for side in ("llama", "torch_compile=false n_layers=1"):
        found = throughput.measure("host", 2, side)
        assert found["tokens_per_s"] * found["step_ms"] == pytest.approx(8000)


def test_the_gpu_benchmark_reports_a_side_that_fails_and_goes_on(monkeypatch, capfd):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")  # The benchmark replaces it.
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    gpu.compare({"host": 2}, ["plainlm=nowhere"])
    output = capfd.readouterr()
    assert re.search(r"1.00x  kilnlm$", output.out) and "plainlm=nowhere failed" in output.err


@pytest.mark.parametrize("name", architectures.PEERS)
def test_both_sides_of_architectures_take_a_step(name):
    changes, ways = architectures.PEERS[name]
    cfg = architectures.settings(1, 16, **changes, d_model=32, torch_compile=False, dtype="float32", device="cpu")
    untrained = pytest.approx(math.log(architectures.VOCABULARY), abs=0.5)
    assert architectures.ours(cfg)().loss == untrained
    assert architectures.theirs(cfg, ways[0], compiled=False)() == untrained


def test_the_race_times_a_version_alike_whether_or_not_it_logs_compiling_apart():
    apart = [{"seconds": seconds, "compile_seconds": 20, "valid/loss": 4} for seconds in (3, 4, 5, 6)]
    together = [{"seconds": seconds, "valid/loss": 4} for seconds in (23, 24, 25, 26)]
    assert race.result_of(apart) == race.result_of(together) == {"loss": 4, "seconds": 4, "compile_seconds": 22}


def test_the_race_reads_the_result_of_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(race, "THREADS", 1)  # Two threads wait for each other while other tests are running.
    np.save(tmp_path / "train.npy", random_ids(2000).astype(np.uint16))
    np.save(tmp_path / "valid.npy", random_ids(200, seed=1).astype(np.uint16))
    data = [f"trainset_path={tmp_path}/train.npy", f"validset_path={tmp_path}/valid.npy"]
    result = race.kilnlm("race", [*data, *SMALL], seed=0)
    assert result["loss"] < math.log(4096) and result["seconds"] > 0


def test_a_failed_gpu_test_shows_its_traceback_even_if_pytest_is_then_killed(tmp_path):
    tests = tmp_path / "test_killed.py"
    tests.write_text("import os\ndef test_first(): raise ValueError(6 * 7)\ndef test_second(): os._exit(9)\n")
    script = tmp_path / "run.py"
    script.write_text(f"from benchmarks import gpu\ngpu.run_tests({str(tests)!r})\n")
    result = call(script, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert result.returncode == 9 and "ValueError: 42" in result.stdout, result.stdout + result.stderr
