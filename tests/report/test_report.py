import csv
import html.parser
import json
import re
import shutil
import statistics

import numpy as np
import pytest
from helpers import ROOT, call, random_ids, shared_file, wait_for, write_tokens

from kilnlm.cli import run_command
from kilnlm.commands import report
from kilnlm.report.findings import power_law_points
from kilnlm.report.laws import Points, fit_power_law
from kilnlm.report.runs import collect


@pytest.fixture
def show(capsys):
    def show(*arguments, code=0):
        capsys.readouterr()
        assert run_command(report.main, list(map(str, arguments))) == code
        return "".join(capsys.readouterr())

    return show


def table(folder):
    with (folder / "report.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.plots
def test_seeds_are_averaged_and_only_whole_groups_are_ranked(lab, show):
    lab.write_config(lr=[1e-4, 1e-3, 1e-2, 1e30], seed=[0, 1], steps_budget=10, lr_end_pct=0.1)
    shared = {"validset_path": lab.near_copy()}
    for index in range(7):
        lab.run("s", f"--job_idx={index}", code=int(index == 6), stop_at_step=8 if index == 5 else None, **shared)
    text, rows = show(lab.out), table(lab.out)
    assert [(row["rank"], row["lr"]) for row in rows] == [("1", "0.001"), ("2", "0.0001"), ("", "0.01"), ("", "1e+30")]
    assert [row["status"] for row in rows[2:]] == ["1 finished, 1 stopped", "1 diverged, 1 pending"]
    losses = [lab.summary(f"s/job_idx_{index}")["valid/loss"] for index in (2, 3, 4)]
    assert losses[2] < min(losses[:2])
    assert float(rows[0]["valid/loss"]) == pytest.approx(statistics.mean(losses[:2]))
    assert float(rows[0]["std"]) == pytest.approx(statistics.stdev(losses[:2]))
    assert "best: lr=0.001" in text and "edge" not in text and "lr_end" not in rows[0]
    lab.run("s", "--job_idx=5", **shared)
    (lab.out / "s" / "job_idx_6").rename(lab.out / "s" / "job_idx_6.previous")
    assert "the best lr is the highest tried" in show(lab.out)


@pytest.mark.plots
def test_names_stay_text(lab, show):
    name = "=1+1<img src=x onerror=alert(1)>$\\bad$"
    lab.run(name, steps_budget=3)
    show(lab.out)
    assert table(lab.out)[0]["runs"] == f"'{name}"
    parser, sources, texts = html.parser.HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: sources.extend(v for k, v in attributes if k in ("src", "href"))
    parser.handle_data = texts.append
    parser.feed((lab.out / "report.html").read_text())
    assert name in texts and sources and all(source.startswith("data:image/") for source in sources)


def test_it_works_while_a_job_runs(lab, show, start):
    wait_for(lambda: len(lab.metrics()) > 3, start(steps_budget=10**6))
    assert "best" not in show(lab.out)
    assert table(lab.out)[0]["status"] == "1 running"


def test_cooldowns_give_a_law_over_tokens(lab, show):
    shared = {"validset_path": lab.near_copy(), "scheduler": "warmup_constant", "steps_budget": 64}
    lab.run(save_every_steps=16, **shared)
    for step in (16, 32, 64):
        lab.run(**shared | {"scheduler": "linear_cooldown"}, resume=True, resume_step=step, cooldown_ratio=0.2)
    cooled = [setting for setting in collect(lab.out).ranked if setting.decayed]
    (points,) = power_law_points([(one.n_params, one.tokens, list(one.losses.values())) for one in cooled])
    assert points.sizes == [64 * 20, 64 * 40, 64 * 80]
    assert points.losses[0] == lab.summary("a/cooldown_from_16_ratio_0.2")["valid/loss"]
    assert "tokens, at 15,408 parameters" in show(lab.out)


def test_the_published_fit(tmp_path, show):
    lines = shared_file("mu_scaling_losses.csv").read_text().splitlines()
    (tmp_path / "seven.csv").write_text("\n".join(lines[:8]))
    _, sizes, losses = zip(*(line.split(",") for line in lines[8:]), strict=True)
    text = show(tmp_path / "seven.csv", "--predict", ",".join(sizes))
    assert "a = 2.469, b = -0.423, c = 2.923" in text
    assert list(map(float, re.findall(r": (\d\.\d+) \(", text))) == pytest.approx(list(map(float, losses)), abs=0.01)


def test_the_interval_covers_new_runs_about_as_often_as_it_says():
    rng, sizes, hits = np.random.default_rng(0), 1e7 * 2.0 ** np.arange(9), 0
    for _ in range(300):
        losses = 400 * sizes**-0.34 + 1.7 + rng.normal(0, 0.01, 9)
        predicted, half = fit_power_law(Points("n", list(sizes[:7]), list(losses[:7]))).predict(sizes[8:])
        hits += abs(predicted[0] - losses[8]) < half[0]
    assert 0.9 < hits / 300 < 0.99


def columns(folder):
    names = list(table(folder)[0])
    return names[1 : names.index("std") - 1]


@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        ({}, {"lr": 0.001, "trainset_path": "near_copy"}, ["lr", "data"]),
        ({"warmup_steps": 1}, {"lr": 0.02, "warmup_steps": 3}, ["lr", "warmup_steps"]),
        ({}, {"seed": 1, "dtype": "bfloat16"}, ["dtype"]),
        ({}, {"d_model": 32, "n_heads": 4}, ["d_model", "n_heads"]),
        ({"warmup_steps": 0.5}, {"warmup_steps": 0.5, "steps_budget": 8}, ["steps_budget"]),
    ],
)
def test_every_difference_that_the_user_caused_is_a_column(lab, show, monkeypatch, first, second, shown):
    monkeypatch.chdir(lab.root)
    lab.write_config(steps_budget=4)
    lab.near_copy()
    lab.run("a", **first)
    lab.run("b", **second)
    show(lab.out)
    assert sorted(columns(lab.out)) == sorted(shown) and len(table(lab.out)) == 2


def test_a_run_that_changed_its_precision_is_not_averaged_with_those_that_did_not(lab, show):
    lab.write_config(steps_budget=4, dtype="bfloat16")
    lab.run("a", seed=0)
    lab.run("b", seed=1, dtype="float32", stop_at_step=1)
    lab.run("b", seed=1, stop_at_step=2)
    lab.run("b", seed=1)
    assert ["dtype" in start["changes"] for start in lab.summary("b")["starts"]] == [False, True, False]
    show(lab.out)
    assert {row["dtype"] for row in table(lab.out)} == {"bfloat16", "float32 until step 1, then bfloat16"}


def test_seeds_that_have_not_started_are_pending(lab, show):
    lab.write_config(lr=[0.003, 0.001], seed=[0, 1, 2], steps_budget=2)
    for index in range(4):
        lab.run("s", f"--job_idx={index}")
    assert "2 of the 6 jobs" in show(lab.out)
    assert [(row["rank"], row["status"]) for row in table(lab.out)] == [
        ("1", "3 finished"),
        ("", "1 finished, 2 pending"),
    ]


def test_a_sweeps_cooldown_waits_for_its_other_seeds_and_one_job_alone_does_not(lab, show):
    lab.write_config(seed=[0, 1], steps_budget=2, scheduler=None)
    for index in range(2):
        lab.run("s", f"--job_idx={index}")
    lab.run("s", "--job_idx=0", scheduler="linear_cooldown", resume=True, resume_step=2, cooldown_steps=2)
    assert "1 finished, 1 pending" in show(lab.out)
    assert "pending" not in show(lab.out / "s" / "job_idx_0")


def test_an_earlier_loss_is_never_shown_as_the_final_one(lab, show):
    lab.run(steps_budget=3, scheduler=None)
    lab.run(steps_budget=9, scheduler=None, eval=False)
    show(lab.out)
    assert lab.summary()["valid/loss"] is None
    assert float(table(lab.out)[0]["train/loss"]) == lab.column("train/loss")[-1]


def test_validation_data_is_compared_by_its_contents(lab, show):
    lab.run("a", steps_budget=2)
    lab.run("b", steps_budget=2, lr=0.02, validset_path=shutil.copytree(lab.root / "valid", lab.root / "copy"))
    assert "scored on" not in show(lab.out)
    write_tokens(lab.root / "valid", random_ids(70, seed=9), 64)
    lab.run("c", steps_budget=2, lr=0.03)
    assert "scored on different tokens" in show(lab.out)
    assert {row["runs"] for row in table(lab.out) if row["rank"] == "1"} > {"c"}


def test_links_are_followed_and_each_run_left_out_is_named(lab, show):
    for seed in range(4):
        lab.run(f"s{seed}", seed=seed, steps_budget=2)
    (lab.out / "s0" / "summary.json").write_text("")
    (lab.out / "s3" / "summary.json").write_text('{"format_version": 99}')
    (lab.out / "s1").symlink_to((lab.out / "s1").rename(lab.root / "elsewhere"))
    (lab.out / "again").symlink_to(lab.out)
    text = show(lab.out)
    assert "2 finished" in text and f"left out {lab.out / 's0'}" in text and "Upgrade kilnlm" in text
    assert "not whole JSON" in show(lab.out / "s0", code=2)


def test_branches_are_seeds_of_each_other_only_if_their_parents_are(lab, show):
    for seed, lr in ((1, 1e-4), (2, 0.01), (3, 0.01)):
        lab.run(f"p{seed}", seed=seed, lr=lr, steps_budget=2)
        lab.run(f"tuned/{seed}", seed=seed, lr=5e-4, steps_budget=4, resume=True, resume_exp_name=f"p{seed}")
    show(lab.out / "tuned")
    assert {row["parent's lr"]: row["runs"] for row in table(lab.out / "tuned")} == {"0.0001": "1", "0.01": "2 3"}


def test_other_first_weights_under_one_name_are_told_apart(lab, show):
    for seed, step in ((1, 2), (2, 9), (3, 9)):
        lab.run("p", stop_at_step=step)
        lab.run(f"tuned/{seed}", seed=seed, init_from=lab.out / "p", steps_budget=2)
    show(lab.out / "tuned")
    assert columns(lab.out / "tuned") == ["first weights"]
    assert sorted(row["runs"] for row in table(lab.out / "tuned")) == ["1", "2 3"]


@pytest.mark.slow
def test_memory_stays_flat_as_runs_are_added():
    few, many = (json.loads(call(ROOT / "tests/report/report_memory.py", f"--runs={n}").stdout) for n in (8, 64))
    assert many["peak_mb"] < few["peak_mb"] + 30
