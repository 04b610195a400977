"""The two promises, against what each release wrote. Never regenerate the fixtures."""

import hashlib
import json
import shutil
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, command, random_ids, snapshot, write_tokens
from rounding import close, tolerance

import train
from kilnlm import migrate, read_runs
from kilnlm.files import json_sha256

FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = ("0e5d0f6", "6e0b9da", "510b42d")
EXPECTED = {name: json.loads((FIXTURES / name / "expected.json").read_text()) for name in RELEASES}
RUNS = [(release, name) for release, expected in EXPECTED.items() for name in expected["runs"]]
# These train differently on purpose, since a later release corrected a default.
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
        assert command(train.main, expected["arguments"]) == 0
    assert lab.summary(name)["starts"][-1]["step"] == first_step
    dtype = torch.float16 if name == "float16" else torch.float32
    for key in expected.keys() - {"arguments"}:
        if name == "muon" and release != "0e5d0f6":  # Its updates were rounded to bfloat16, and made the loss fall.
            fall = expected["train/loss"][0] - expected["train/loss"][-1]
            assert lab.column(key, name) == pytest.approx(expected[key], abs=tolerance(torch.bfloat16) * fall)
        else:
            assert lab.column(key, name) == close(expected[key], dtype)


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stopped_run_trains_to_its_end_with_its_optimizers_state(disk, release, name):
    before = safetensors.torch.load_file(disk.out / name / "ckpt_step_4" / "state.safetensors")
    if name in CORRECTED[release]:
        assert command(train.main, EXPECTED[release]["runs"][name]["arguments"]) == 0
        assert disk.column("train/loss", name)[:4] == EXPECTED[release]["runs"][name]["train/loss"][:4]
        assert disk.column("train/loss", name) == pytest.approx(EXPECTED[release]["runs"][name]["train/loss"], abs=0.3)
    else:
        assert_reaches_the_releases_losses(disk, release, name, first_step=4)
    summary, after = disk.summary(name), disk.tensors(name)
    assert (summary["status"], summary["starts"][-1]["step"], summary["format_version"]) == ("finished", 4, 4)
    assert summary["starts"][-1]["changes"]["kilnlm checksum"][1] == summary["identity"]["kilnlm"]
    assert "earlier code" in summary["identity"]
    for key in (key for key in before if key.endswith(".step") and name != "float16"):  # That one skips some steps.
        assert after[key] == before[key] + summary["step"] - 4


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


@pytest.mark.slow
@pytest.mark.parametrize("release", ["510b42d"])
def test_an_unfinished_study_opens_and_goes_on_only_if_its_code_may_change(disk, kilnlm, release):
    expected, study = EXPECTED[release]["study"], disk.out.parent / "studies" / "study"
    assert "optim=sgd" in kilnlm("report", study)
    before = {path.parent: snapshot(path.parent) for path in study.glob("*/*/summary.json")}
    assert "kilnlm's own code has changed" in kilnlm("compare", *expected["arguments"], "--seeds=2", code=2)
    found = json.loads(
        kilnlm("compare", *expected["arguments"], "--seeds=2", "--max_seeds=2", "allow_changed_plugins=true")
    )
    assert {one["variant"] for one in found["comparisons"]} == set(expected["gaps"])
    losses = {}  # That release's gaps are the means over the seeds 0 to 2.
    for run in (run for run in read_runs(study) if run.summary["step"] == 8):
        losses.setdefault(run.path.parent.name[:5], []).append(run.summary["valid/loss"])
    gaps = [np.mean(losses[name]) - np.mean(losses["basel"]) for name in ("mixer", "optim")]
    assert gaps == pytest.approx(list(expected["gaps"].values()), abs=5 * tolerance(torch.float32))
    assert before == {path: snapshot(path) for path in before}
    assert len(list(study.glob("*/*/summary.json"))) == len(before) + 3


@pytest.mark.parametrize("release", ["510b42d"])
def test_a_run_that_the_last_release_is_still_training_is_left_to_it(disk, capsys, release):
    (disk.out / "sgd" / ".lock.123.abcd.node7").touch()
    assert command(train.main, EXPECTED[release]["runs"]["sgd"]["arguments"]) == 2
    assert "in use" in capsys.readouterr().err and read_runs(disk.out / "sgd")[0].summary["status"] == "running"


@pytest.mark.parametrize("release", RELEASES)
def test_an_old_checkpoint_that_a_branch_started_from_is_not_pruned(disk, release):
    assert (
        command(train.main, ["--config=common.yaml", "exp_name=parent", "save_every_steps=1", "keep_checkpoints=1"])
        == 0
    )
    assert disk.steps("parent") == [2, 5, 8]


@pytest.mark.parametrize(("release", "name"), [("6e0b9da", "ema"), ("6e0b9da", "installed"), ("6e0b9da", "text")])
def test_an_old_run_with_no_checkpoint_starts_again_as_a_new_one(disk, release, name):
    arguments = EXPECTED[release]["runs"][name]["arguments"]
    shutil.rmtree(disk.out / name / "ckpt_step_4")
    assert command(train.main, arguments) == 0
    (disk.out / name).rename(disk.out / "restarted")
    assert command(train.main, arguments) == 0
    disk.assert_identical("restarted", name)
    assert disk.summary("restarted")["identity"] == disk.summary(name)["identity"]


@pytest.mark.parametrize("release", ["6e0b9da", "510b42d"])
def test_an_old_run_is_held_to_its_plugin(disk, kilnlm, release):
    plugin, arguments = disk.out.parent / "plugin.py", ["eval", "finished/plugin", "plugins=plugin.py"]
    scores = kilnlm(*arguments)
    plugin.write_text("# A comment.\n" + plugin.read_text())
    assert kilnlm(*arguments) == scores
    plugin.write_text(plugin.read_text() + "K = 1\n")
    assert "plugin.py, and that code has changed" in kilnlm(*arguments, code=2)


@pytest.mark.parametrize("release", RELEASES)
def test_an_old_run_is_held_to_its_data(disk, release):
    write_tokens(disk.root / "other", random_ids(2000), 257, name="bytes", eot_id=256)
    arguments = EXPECTED[release]["runs"]["sgd"]["arguments"]
    assert command(train.main, [*arguments, f"trainset_path={disk.root / 'other'}"]) == 2


def test_an_old_run_is_held_to_token_files_that_have_no_manifest(lab, capsys):
    """Format 3 recorded the SHA-256 of their ids, as 32-bit integers."""
    ids = random_ids(200_000)
    np.save(path := lab.root / "tokens.npy", ids)
    lab.run(trainset_path=path, stop_at_step=1)
    for file in (lab.out / "a" / "summary.json", lab.out / "a" / "ckpt_step_1" / "checkpoint.json"):
        content = json.loads(file.read_text())
        (key,) = content["data"]["digests"]
        content["data"]["digests"][key] = migrate.OF_IDS + hashlib.sha256(ids.astype("<u4").data).hexdigest()[:16]
        content.pop("checksum", None)
        file.write_text(json.dumps(content | {"checksum": json_sha256(content)}))
    np.save(path, np.where(np.arange(len(ids)) == 1500, (ids + 1) % 64, ids))  # Its key doesn't show this change.
    lab.run(code=2, trainset_path=path)
    assert "is not what the run has read" in capsys.readouterr().err
    np.save(path, ids)
    lab.run(trainset_path=path)


def test_the_first_formats_rows_get_their_seconds_from_their_speeds():
    (run,) = read_runs(FIXTURES / "0e5d0f6" / "runs" / "sgd")
    assert (
        run.summary["seconds"]
        == run.metrics[-1]["seconds"]
        == pytest.approx(sum(96 / row["tokens_per_s"] for row in run.metrics))
    )
