"""report --by and --baseline, on runs whose losses are set by hand, and sweeps that grow."""

import itertools
import json
import shutil

import pytest
from helpers import ROOT, snapshot
from hypothesis import HealthCheck, given, settings, strategies as st

from commands.sweep import freeze
from experiment.growth import numbered
from report.formats import as_latex, as_markdown
from settings.config_file import read_sweep
from settings.keys import Settings


@pytest.fixture
def plant(lab):
    """Write a finished run. `curve` is its validation losses, at even distances."""
    lab.run("real", steps_budget=2, out_dir=lab.root)
    real = json.loads((lab.root / "real" / "summary.json").read_text())

    def plant(curve, steps=100, cost=1.0, **changes):
        (path := lab.out / f"run{len(list(lab.out.glob('run*')))}").mkdir(parents=True)
        rows = [{"step": steps * (i + 1) // len(curve), "valid/loss": x, "train/loss": x} for i, x in enumerate(curve)]
        rows = [
            row | {"tokens": 64 * row["step"], "seconds": cost * row["step"], "flops": 1e6 * row["step"]}
            for row in rows
        ]
        own = {"settings": real["settings"] | changes | {"steps_budget": steps}, "given": {"steps_budget": steps}}
        (path / "summary.json").write_text(json.dumps(real | rows[-1] | own))
        (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    return plant


def test_each_optimizer_at_its_own_best_rate(lab, plant, kilnlm):
    losses = {"adamw": {1e-3: 3.2, 2e-3: 3.02, 4e-3: 3.1}, "muon": {0.01: 3.1, 0.02: 3.0}, "sgd": {0.1: 3.5, 0.3: 3.6}}
    for optim, grid in losses.items():
        for lr, seed in itertools.product(grid, (0, 1)):
            plant([grid[lr] + 0.04 * seed], optim=optim, lr=lr, seed=seed)
    found = json.loads(kilnlm("report", lab.out, "--by=optim", "--json"))
    assert [(row["optim"], row["lr"], row["difference"]) for row in found["rows"]] == [
        ("muon", 0.02, "within the spread"),
        ("adamw", 2e-3, "within the spread"),
        ("sgd", 0.1, "beyond the spread"),
    ]
    assert [row["behind"] for row in found["rows"]] == pytest.approx([0, 0.02, 0.5])
    assert [line.partition(" (")[2] for line in found["warnings"]] == [
        "optim=muon lr=0.02): add 0.04 and 0.08",
        "optim=sgd lr=0.1): add 0.0333 and 0.0111",
    ]
    assert (lab.out / "report_figures" / "final_loss_by_lr.pdf").read_bytes().startswith(b"%PDF")
    assert "| 1 | muon | 0.02 | 3.0200 | 0.0283 |" in (lab.out / "report.md").read_text()
    assert "did you mean optim?" in kilnlm("report", lab.out, "--by=optimizer", code=2)
    assert "those that have: muon, adamw, sgd" in kilnlm("report", lab.out, "--baseline=optim=lion", code=2)


def test_savings_come_from_finished_runs_where_there_are_some(lab, plant, kilnlm):
    plant([4.0, 3.0], 400, optim="adamw")
    for steps, loss in ((100, 3.2), (400, 2.8)):
        plant([2.0, loss], steps, cost=1.25, optim="muon")
    plant([3.5, 3.0, 2.9, 2.8], 400, optim="nadamw")
    plant([3.5, 3.1], 400, optim="sgd")
    rows = json.loads(kilnlm("report", lab.out, "--baseline=optim=AdamW", "--json"))["rows"]
    found = {row["optim"]: [row[f"{cost} saving"] for cost in ("tokens", "flops", "seconds")] for row in rows[1:]}
    assert found["muon"] == pytest.approx([2, 2, 1.6]) and found["nadamw"] == pytest.approx([2, 2, 2])
    assert found["adamw"] == [1, 1, 1] and found["sgd"] == [None] * 3
    assert [(row["optim"], row["saving from"]) for row in rows] == [
        ("muon", "no baseline at this budget"),
        ("muon", "finished runs"),
        ("nadamw", "estimate: mid-schedule"),
        ("adamw", "the baseline"),
        ("sgd", "never reached"),
    ]


def test_text_stays_text_in_markdown_and_latex():
    rows = [["a"], ["[x](y) <b>|\n\\input{z} 5% $_"]]
    assert as_markdown(rows).splitlines()[2] == r"| \[x\](y) \<b\>\| \\input{z} 5% \$\_ |"
    assert as_latex(rows).splitlines()[4] == (
        r"{[}x{]}(y) \textless{}b\textgreater{}\textbar{} \textbackslash{}input\{z\} 5\% \$\_ \\"
    )


def listed(kilnlm, config, *overrides):
    lines = kilnlm("sweep", "--config", config, "--list", *overrides).splitlines()[1:]
    return {int(line.split()[0]): " ".join(line.split()[1:2] + line.split()[3:]) for line in lines}


def test_old_jobs_keep_their_numbers_when_values_and_axes_are_added(lab, kilnlm):
    wsd = {"exp_name": "s", "steps_budget": 2, "scheduler": None}
    lab.write_config(lr=[0.02, 0.04], **wsd)
    for index in range(2):
        lab.run("s", f"--job_idx={index}")
    lab.write_config(lr=[0.01, 0.02, 0.04], seed=[0, 1], **wsd)
    new = ["lr=0.01 seed=0", "lr=0.01 seed=1", "lr=0.02 seed=1", "lr=0.04 seed=1"]
    expected = dict(enumerate(["finished lr=0.02 seed=0", "finished lr=0.04 seed=0", *(f"pending {x}" for x in new)]))
    assert listed(kilnlm, lab.config) == expected
    lab.run("s", "--job_idx=4")
    assert listed(kilnlm, lab.config) == expected | {4: "finished lr=0.02 seed=1"}
    lab.run("s", "--job_idx=1", scheduler="linear_cooldown", resume=True, resume_step=2, cooldown_steps=1, lr=0.02)
    assert lab.summary("s/job_idx_4/cooldown_from_2_for_1")["status"] == "finished"
    assert list(listed(kilnlm, lab.config, "lr=[0.04,0.08]")) == [1, 2, 3, 5]
    lab.run("s", "--job_idx=0", code=2, lr="[0.04,0.08]")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.lists(st.tuples(st.sampled_from(["lr", "seed", "beta1"]), st.integers(0, 3)), min_size=1, max_size=5))
def test_no_growth_changes_what_a_queued_number_means(lab, additions):
    shutil.rmtree(lab.out, ignore_errors=True)
    values, meanings = {"lr": [0.5, 0.6], "seed": [0], "beta1": [0.9]}, {}
    for turn, (key, place) in enumerate([(None, 0), *additions]):
        if key:
            values[key].insert(place, turn if key == "seed" else turn / 100)
        lab.write_config(**values)
        sweep = numbered(read_sweep(str(lab.config), []))
        queued = read_sweep(str(freeze(sweep, Settings.from_dict(sweep.chosen(0))) / "sweep.yaml"), [])
        now = {number: queued.job(number) for number in queued.indices}
        assert now.items() >= meanings.items() and list(now) == list(range(sweep.n_jobs))
        meanings = now


@pytest.mark.slow
@pytest.mark.parametrize("whose", ["ours", "the release's"])
def test_a_finished_sweep_runs_just_its_new_rates(lab, kilnlm, monkeypatch, whose):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "fixtures" / "0e5d0f6", root := lab.root / "release"))
    shared = ["--config=sweep.yaml", "out_dir=finished", "save_last_checkpoint=false"]
    if whose == "ours":
        shutil.rmtree(root / "finished")
        kilnlm("sweep", *shared, "--local", "lr=[0.03,0.01]")
    before, grown = snapshot(root / "finished" / "sweep"), [*shared, "lr=[0.05,0.03,0.02,0.01]"]
    kilnlm("sweep", *grown, "--local")
    assert kilnlm.err.count("finished\n") == 2 and snapshot(root / "finished" / "sweep").items() >= before.items()
    assert list(listed(kilnlm, "sweep.yaml", *grown[1:]).values()) == [
        f"finished lr={lr}" for lr in (0.03, 0.01, 0.05, 0.02)
    ]
    rows = json.loads(kilnlm("report", root / "finished", "--baseline=lr=0.01", "--json"))["rows"]
    assert len(rows) == 4 and next(row for row in rows if row["lr"] == 0.01)["seconds saving"] == 1
