"""`kilnlm compare` with real runs."""

import json
import os
import signal
import subprocess

import pytest
from helpers import ROOT, forget_plugins, python, random_ids, snapshot, wait_for, write_tokens

import train
from kilnlm.compare import local
from kilnlm.messages import Diverged
from kilnlm.sweeps.jobs import job_arguments

SMALL = {"exp_name": "s", "steps_budget": 8, "save_last_checkpoint": False, "print_progress": False}
BUGGY = """
import torch, kilnlm

@kilnlm.mlp("mine")
class Mine(torch.nn.Linear):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg.d_model, cfg.widht)

    def forward(self, x, context):
        return super().forward(x)
"""


@pytest.fixture
def compare(lab, kilnlm, monkeypatch):
    """The command with its jobs in this process. `.started` has the jobs of the last call."""

    class InProcess:
        def __class_getitem__(cls, _):
            return cls

        def __init__(self, most_at_once):
            self.running = {}

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        has_room = property(lambda self: not self.running)

        def start(self, name, number, frozen):
            compare.started.append(name)
            self.running[name] = [f"--job_idx={number}", *job_arguments(frozen)]

        def wait(self):
            try:
                name, arguments = self.running.popitem()
                forget_plugins()
                train.main(arguments)
            except (AttributeError, Diverged):
                return name, 1
            return name, 0

    def compare(*arguments, code=0):
        compare.started = []
        return kilnlm("compare", "--config", lab.config, *arguments, code=code)

    monkeypatch.setattr(local, "JobPool", InProcess)
    monkeypatch.setattr("kilnlm.log.plot_losses", lambda *_: None)
    for module in ("kilnlm.compare.results", "kilnlm.report.page"):  # Drawing takes longer than these runs.
        monkeypatch.setattr(f"{module}.write_report", lambda *_: None)
    lab.write_config(**SMALL)
    return compare


def last_json(output):
    return json.loads(output.splitlines()[-1])


def test_a_study_grows_without_repeating_a_run_and_agrees_with_the_report(lab, compare, kilnlm):
    first = last_json(compare("--idea=optim=muon", "--sizes=1", "--seeds=2", "--json"))
    (comparison,) = first["comparisons"]
    assert comparison["variant"] == "optim=muon" and comparison["gap_low"] < comparison["gap"] < comparison["gap_high"]
    assert last_json(kilnlm("report", lab.out / "s", "--baseline=optim=adamw", "--json"))["comparisons"] == [comparison]

    def mean_loss(folder, lr):
        runs = [json.loads(path.read_text()) for path in lab.out.glob(f"s/{folder}/*/summary.json")]
        fresh = [run for run in runs if run["settings"]["seed"] and run["settings"]["lr"] == lr and run["step"] == 8]
        assert len(fresh) == 2
        return sum(run["valid/loss"] for run in fresh) / 2

    gap = mean_loss("optim*", comparison["best"]["lr"]) - mean_loss("baseline", comparison["baseline_best"]["lr"])
    assert comparison["gap"] == pytest.approx(gap)

    compare("--idea=optim=muon", "--sizes=1", "--seeds=3")
    assert [run.seed for run in compare.started] == [3, 3, 3]
    again = last_json(compare("--idea=optim=muon", "--sizes=1", "--seeds=2", "--json"))
    assert again["comparisons"] == [comparison] and not compare.started


def test_a_bug_stops_its_idea_and_the_fixed_idea_reuses_the_baseline(lab, compare, kilnlm):
    (lab.root / "mine.py").write_text(BUGGY)
    arguments = [f"--idea=plugins={lab.root / 'mine.py'} mlp_class=mine", "--idea=fused_optim=false", "--idea=seed=0"]
    arguments += ["--tune=", "--sizes=1", "--seeds=2"]
    assert "AttributeError: there is no setting widht" in compare(*arguments, code=1)
    assert "seed=0: identical to the baseline" in kilnlm.out and "fused_optim=false is " in kilnlm.out
    assert sum("mine" in run.variant for run in compare.started) == 1
    (lab.root / "mine.py").write_text(BUGGY.replace("widht", "d_model"))
    assert len(last_json(compare(*arguments, "--json"))["comparisons"]) == 2
    assert len(compare.started) == 3 and all("mine" in run.variant for run in compare.started)


@pytest.mark.parametrize("what", ["teacher", "validation data", "training data", "dtype"])
def test_a_finished_study_runs_again_what_a_changed_input_affects(lab, compare, what):
    lab.run("t", seed=1, steps_budget=1, save_last_checkpoint=True)
    idea = f"plugins={ROOT / 'examples' / 'distillation.py'} objective=distillation teacher={lab.out / 't'}"
    arguments = [f"--idea={idea}", "--tune=", "--sizes=1", "--seeds=1", "steps_budget=2", "--json"]
    first = last_json(compare(*arguments))["comparisons"]
    assert last_json(compare(*arguments))["comparisons"] == first and not compare.started
    if what == "teacher":
        lab.run("t", seed=2, steps_budget=8, save_last_checkpoint=True, over_write=True)
    elif what == "dtype":
        arguments.append("dtype=bfloat16")
    else:
        write_tokens(lab.root / what[:5], random_ids(700, seed=5), 64)
    assert last_json(compare(*arguments))["comparisons"][0]["gap"] != first[0]["gap"]
    assert {run.variant for run in compare.started} == ({idea} if what == "teacher" else {"baseline", idea})


def test_an_idea_that_diverges_is_worse_and_no_failure(compare):
    found = last_json(compare("--idea=lr=1e30", "--tune=", "--sizes=2", "--seeds=1", "--json"))
    assert [one["verdict"] for one in found["comparisons"]] == ["worse"] and not found["failures"]
    assert found["stopped"] == {"lr=1e30": "it diverged at size 1"}


def test_the_list_writes_nothing_and_a_trained_config_gets_another_folder(lab, compare):
    assert "at most" in compare("--idea=optim=muon", "--list") and not lab.out.exists()
    lab.run("s", steps_budget=1)
    assert last_json(compare("--idea=optim=muon", "--list", "--json"))["folder"] == str(lab.out / "s_compare")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "at least one --idea"),
        (["--idea=optim=moun"], "muon"),
        (["--idea="], "a list of overrides"),
        (["--idea=optim='muon"], "quotation"),
        (["--idea=optim=[muon,sgd]"], "optim has several values"),
        (["--idea=steps_budget=99"], "same number of tokens"),
        (["--idea=valid_tokens=64"], "same validation tokens"),
        (["--idea=optim=muon", "--idea=optim=muon seed=0"], "are the same"),
        (["--idea=optim=muon", "validset_path=null"], "set validset_path"),
        (["--idea=optim=muon", "--tune=learning_rate"], "no setting learning_rate"),
        (["--idea=optim=muon", "--tune=weight_decay", "weight_decay=0"], "a number above 0"),
        (["--idea=optim=sgd", "--tune=muon_momentum"], "no effect"),
        (["--idea=optim=muon", "--tune=d_model"], "can't tune d_model"),
        (["--idea=optim=muon", "--sizes=0"], "--sizes"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(lab, compare, arguments, message):
    assert message in compare(*arguments, code=2) and not lab.out.exists()


@pytest.mark.slow
def test_a_killed_study_repeats_no_run_and_reaches_the_same_result(lab):
    lab.write_config(**SMALL)

    def start(name, warm=True):
        arguments = [
            "--config",
            lab.config,
            "--idea=optim=muon",
            "--sizes=1",
            "--seeds=2",
            "--json",
            f"exp_name={name}",
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(python(ROOT, "compare", *arguments, warm=warm), start_new_session=True, **pipes)

    def finished():
        summaries = lab.out.glob("killed/*/*/summary.json")
        return [path.parent for path in summaries if json.loads(path.read_text())["status"] == "finished"]

    process = start("killed", warm=False)
    try:
        wait_for(lambda: len(finished()) >= 4, process, seconds=300)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    before = {path: snapshot(path) for path in finished()}
    again, straight = (json.loads(start(name).communicate(timeout=600)[0]) for name in ("killed", "straight"))
    assert before == {path: snapshot(path) for path in before}
    keys = ("gap", "gap_low", "gap_high", "verdict", "saving", "best", "baseline_best")
    assert [again["comparisons"][0][key] for key in keys] == [straight["comparisons"][0][key] for key in keys]
