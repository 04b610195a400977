"""The two promises, against what release 0e5d0f6 wrote. Never regenerate its fixtures."""

import dataclasses
import functools
import importlib
import inspect
import json
import shutil

import pytest
import torch
from helpers import ROOT, tiny

import train
from experiment.cli import run_command

RELEASE = ROOT / "tests" / "fixtures" / "0e5d0f6"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
# From step 0 these differ on purpose: A_log is no matrix, and a memory draws fresh banks.
CORRECTED = ("mamba", "memory")
NAMES = json.loads((RELEASE / "names.json").read_text())


@pytest.fixture
def disk(lab, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, lab.root / "disk"))
    lab.out = lab.root / "disk" / "runs"
    return lab


def assert_reaches_the_releases_losses(lab, name, first_step):
    expected = EXPECTED["runs"][name]
    assert run_command(train.main, expected["arguments"]) == 0
    assert lab.summary(name)["starts"][-1]["step"] == first_step
    # float16 depends on the processor, and Muon uses bfloat16 where that has it.
    tolerance = 0.02 if name in ("muon", "mamba", "float16") else 1e-4
    for key in ("train/loss", "valid/loss"):
        assert lab.column(key, name) == pytest.approx(expected[key], abs=tolerance)


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_stopped_run_goes_on_to_the_same_losses(disk, name):
    assert_reaches_the_releases_losses(disk, name, first_step=4)


@pytest.mark.parametrize("name", [name for name in EXPECTED["runs"] if name not in CORRECTED])
def test_a_config_gives_the_same_losses_from_its_start(disk, name):
    shutil.rmtree(disk.out / name)
    assert_reaches_the_releases_losses(disk, name, first_step=2 if name == "branch" else 0)


def test_a_sweep_a_bank_and_every_checkpoint_open(disk, kilnlm):
    statuses = [line.split()[1] for line in kilnlm("sweep", "--config=sweep.yaml", "--list").splitlines()[1:]]
    assert statuses == ["finished", "stopped", "pending"]
    table = kilnlm("report", "runs")
    assert all(name in table for name in EXPECTED["runs"])
    assert kilnlm("memory", "ask", "runs/memory", "--bank=bank", "--question=Ada") == EXPECTED["answer"]
    assert (
        json.loads(kilnlm("memory", "eval", "runs/memory", "--bank=bank", "--input=facts.jsonl")) == EXPECTED["scores"]
    )
    found = json.loads(kilnlm("eval", "runs/sweep/job_idx_0", "dtype=float32"))
    assert found["valid/loss"] == pytest.approx(disk.summary("sweep/job_idx_0")["valid/loss"], abs=1e-5)


@pytest.mark.parametrize("module", NAMES)
def test_every_released_name_imports_and_takes_its_arguments(module):
    for prefix in ("", "kilnlm."):
        imported = importlib.import_module(prefix + module)
        for name, arguments in NAMES[module].items():
            found = functools.reduce(getattr, name.split("."), imported)
            if arguments is not None and callable(found):
                now = [argument for argument in inspect.signature(found).parameters if argument not in ("self", "cls")]
                assert now[: len(arguments)] == arguments, name


def test_a_moved_module_is_the_same_module():
    import experiment.messages

    import kilnlm.experiment.settings
    import settings.keys
    import support.messages

    assert experiment.messages is support.messages
    assert kilnlm.experiment.settings.Settings is settings.keys.Settings


def test_layers_and_tables_work_as_they_were_used(lab, monkeypatch):
    from layers.attention import KVCache, rotation
    from models import Block, Transformer, construct_model, init_weights
    from optim.schedules import SCHEDULES, learning_rate

    cfg, x = tiny(), torch.randn(2, 5, 16)
    block, cache, rope = Block(cfg), KVCache(8), rotation(torch.arange(5)[None], 8, 100.0)
    block(x[:, :4], tuple(part[:, :4] for part in rope), None, cache)
    last = block(x[:, 4:], rope=tuple(part[:, 4:] for part in rope), mask=None, cache=cache)
    torch.testing.assert_close(last, block(x, rope, None)[:, 4:])
    with torch.device("meta"):
        model = Transformer(cfg)
    init_weights(model.to_empty(device="cpu"), cfg)
    torch.testing.assert_close(model.state_dict(), construct_model(cfg).state_dict(), rtol=0, atol=0)
    monkeypatch.setitem(SCHEDULES, "mine", lambda cfg, t: 7.0)
    assert [learning_rate(tiny(scheduler="mine", warmup_steps=2), t) for t in (1, 2)] == [0.005, 7]
    assert type(cfg)(**dataclasses.asdict(cfg)) == cfg


def test_wandb_knows_a_run_by_the_same_hash(disk):
    from experiment.record import Record
    from experiment.wandb_log import settings_hash

    assert settings_hash(Record.from_json(disk.summary("muon"))) == "1721c819671f9dbb"
