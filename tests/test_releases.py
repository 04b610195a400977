"""The two promises, against what each release wrote. Never regenerate the fixtures."""

import json
import shutil
from unittest import mock

import pytest
import torch
from helpers import ROOT
from rounding import close, tolerance

import train
from kilnlm import read_runs
from kilnlm.cli import run_command

FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = ("0e5d0f6", "6e0b9da", "510b42d")
EXPECTED = {name: json.loads((FIXTURES / name / "expected.json").read_text()) for name in RELEASES}
RUNS = [(release, name) for release, expected in EXPECTED.items() for name in expected["runs"]]
# From step 0 these differ on purpose, since a later release corrected a default. CHANGELOG.md has the newer ones.
CORRECTED = {
    "0e5d0f6": ("mamba", "memory"),
    "6e0b9da": ("plugin", "ema", "installed", "text", "ramp_branch"),
    "510b42d": (),
}


@pytest.fixture
def disk(lab, monkeypatch, release):
    monkeypatch.chdir(shutil.copytree(FIXTURES / release, lab.root / "disk"))
    lab.out = lab.root / "disk" / "runs"
    return lab


def assert_reaches_the_releases_losses(lab, release, name, first_step):
    expected = EXPECTED[release]["runs"][name]
    with mock.patch.object(torch.cpu, "get_capabilities", dict):  # Muon then works in float32 on any CPU.
        assert run_command(train.main, expected["arguments"]) == 0
    assert lab.summary(name)["starts"][-1]["step"] == first_step
    dtype = torch.float16 if name == "float16" else torch.float32
    for key in expected.keys() - {"arguments"}:
        if name == "muon" and release != "0e5d0f6":  # Its updates were rounded to bfloat16, and made the loss fall.
            fall = expected["train/loss"][0] - expected["train/loss"][-1]
            assert lab.column(key, name) == pytest.approx(expected[key], abs=tolerance(torch.bfloat16) * fall)
        else:
            assert lab.column(key, name) == close(expected[key], dtype)


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stopped_run_goes_on_to_the_same_losses(disk, release, name):
    assert_reaches_the_releases_losses(disk, release, name, first_step=4)


@pytest.mark.parametrize(("release", "name"), [run for run in RUNS if run[1] not in CORRECTED[run[0]]])
def test_a_config_gives_the_same_losses_from_its_start(disk, release, name):
    shutil.rmtree(disk.out / name)
    assert_reaches_the_releases_losses(disk, release, name, first_step={"branch": 2, "ramp_branch": 3}.get(name, 0))


@pytest.mark.parametrize(
    ("release", "statuses"),
    [
        ("0e5d0f6", ["finished", "stopped", "pending"]),
        ("6e0b9da", ["finished", "finished", "stopped", "pending"]),
        ("510b42d", ["finished", "finished", "stopped", "pending"]),
    ],
)
def test_a_sweep_and_a_bank_open(disk, kilnlm, release, statuses):
    expected = EXPECTED[release]
    assert [line.split()[1] for line in kilnlm("sweep", "--config=sweep.yaml", "--list").splitlines()[1:]] == statuses
    table = kilnlm("report", "runs")
    assert all(name in table for name in expected["runs"])
    assert kilnlm("memory", "ask", "runs/memory", "--bank=bank", "--question=Ada") == expected["answer"]
    scores = json.loads(kilnlm("memory", "eval", "runs/memory", "--bank=bank", "--input=facts.jsonl"))
    assert scores == expected["scores"]


@pytest.mark.parametrize(
    ("release", "run", "arguments"),
    [
        ("0e5d0f6", "runs/sweep/job_idx_0", []),
        ("6e0b9da", "runs/sweep/job_idx_0", []),
        ("6e0b9da", "finished/plugin", ["plugins=plugin.py"]),
        ("6e0b9da", "finished/own_tokenizer", []),
        ("6e0b9da", "finished/hybrid", []),
        ("510b42d", "finished/stateful", ["plugins=stateful.py"]),
        ("510b42d", "runs/parent/cooldown_from_2_for_3", []),
    ],
)
def test_a_finished_run_evaluates_to_the_loss_that_it_logged(disk, kilnlm, release, run, arguments):
    logged = json.loads((FIXTURES / release / run / "summary.json").read_text())["valid/loss"]
    assert json.loads(kilnlm("eval", run, "dtype=float32", *arguments))["valid/loss"] == close(logged)


@pytest.mark.parametrize("release", RELEASES)
def test_every_run_scores_its_recorded_loss(disk, kilnlm, release):
    for run, loss in json.loads((FIXTURES / release / "scored.json").read_text()).items():
        plugins = json.loads((FIXTURES / release / run / "summary.json").read_text())["settings"].get("plugins")
        assert json.loads(kilnlm("eval", run, "dtype=float32", f"plugins={plugins}"))["valid/loss"] == close(loss), run


def test_a_plugins_setting_is_kept_apart_from_a_later_setting_of_the_same_name(tmp_path):
    run = shutil.copytree(FIXTURES / "6e0b9da" / "runs" / "plugin", tmp_path / "plugin")
    (run / "summary.json").write_text((run / "summary.json").read_text().replace("mean_gain", "z_loss"))
    settings = read_runs(tmp_path)[0].settings
    assert settings["plugin_z_loss"] == 2 and not settings.get("z_loss")
