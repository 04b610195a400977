"""`kilnlm compare` with real runs."""

import json
import os
import re
import signal
import subprocess

import pytest
import safetensors.torch
import torch
from helpers import (
    ROOT,
    call,
    forget_plugins,
    mostly_slow,
    python,
    random_ids,
    snapshot,
    wait_for,
    warm_commands,
    write_tokens,
)

import train
from kilnlm.messages import Diverged
from kilnlm.report.statistics import LATER_LOOK
from kilnlm.study import running

SMALL = {"exp_name": "s", "steps_budget": 4, "print_progress": False}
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
        def __init__(self, most_at_once, jobs_per_gpu):
            self.running = {}

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        has_room = property(lambda self: not self.running)

        def start(self, job):
            compare.started.append(job)
            self.running[job.path] = job
            return True

        def wait(self):
            _, job = self.running.popitem()
            compare.before_each_job()
            try:
                forget_plugins()
                train.main(job.arguments)
            except (AttributeError, Diverged):
                return job, 1
            return job, 0

    def compare(*arguments, code=0):
        compare.started = []
        return kilnlm("compare", "--config", lab.config, *arguments, code=code)

    compare.before_each_job = lambda: None
    monkeypatch.setattr(running, "JobPool", InProcess)
    lab.write_config(**SMALL)
    return compare


def variants(jobs):
    return [job.path.parent.name.partition("-")[0] for job in jobs]


def last_json(output):
    return json.loads(output.splitlines()[-1])


@pytest.mark.slow
def test_a_study_grows_without_repeating_a_run_and_agrees_with_the_report(lab, compare, kilnlm):
    first = last_json(compare("--idea=optim=muon", "--sizes=1", "--seeds=2", "--max_seeds=2", "--json"))
    (comparison,) = first["comparisons"]
    assert comparison["variant"] == "optim=muon" and comparison["gap_low"] < comparison["gap"] < comparison["gap_high"]
    assert last_json(kilnlm("report", lab.out / "s", "--baseline=optim=adamw", "--json"))["comparisons"] == [comparison]

    def mean_loss(folder, lr):
        runs = [json.loads(path.read_text()) for path in lab.out.glob(f"s/{folder}/*/summary.json")]
        fresh = [run for run in runs if run["settings"]["seed"] in (1, 2) and run["settings"]["lr"] == lr]
        fresh = [run for run in fresh if run["step"] == 4]
        assert len(fresh) == 2
        return sum(run["valid/loss"] for run in fresh) / 2

    gap = mean_loss("optim*", comparison["best"]["lr"]) - mean_loss("baseline", comparison["baseline_best"]["lr"])
    assert comparison["gap"] == pytest.approx(gap)

    compare("--idea=optim=muon", "--sizes=1", "--seeds=3", "--max_seeds=3")
    assert [job.cfg.seed for job in compare.started] == [3, 3, 3]
    listing = json.loads((lab.out / "s" / "study.json").read_text())
    assert {place["false_alarms"] for place in listing["folders"].values() if place["variant"] != "baseline"} == {
        LATER_LOOK
    }
    again = last_json(compare("--idea=optim=muon", "--sizes=1", "--seeds=2", "--max_seeds=2", "--json"))
    assert again["comparisons"] == [comparison] and not compare.started


@pytest.mark.slow
def test_a_bug_stops_its_idea_and_the_fixed_idea_reuses_the_baseline(lab, compare, kilnlm):
    (lab.root / "mine.py").write_text(BUGGY)
    arguments = [f"--idea=plugins={lab.root / 'mine.py'} mlp_class=mine", "--idea=fused_optim=false", "--idea=seed=0"]
    arguments += ["--tune=", "--sizes=1", "--seeds=2", "--max_seeds=2"]
    assert "AttributeError: there is no setting widht" in compare(*arguments, code=1)
    assert (
        "seed=0 was stopped, because it is identical to the baseline" in kilnlm.out
        and "fused_optim=false is " in kilnlm.out
    )
    assert sum("mine" in name for name in variants(compare.started)) == 1
    for name in ("report.html", "report.md", "report.tex"):
        assert "a run failed at size 1: AttributeError: there is no setting widht" in (lab.out / "s" / name).read_text()
    (lab.root / "mine.py").write_text(BUGGY.replace("widht", "d_model"))
    assert len(last_json(compare(*arguments, "--json"))["comparisons"]) == 2
    assert len(compare.started) == 3 and all("mine" in name for name in variants(compare.started))


@pytest.mark.parametrize("what", mostly_slow(["teacher", "validation data", "training data", "dtype"]))
def test_a_finished_study_runs_again_what_a_changed_input_affects(lab, compare, what):
    lab.run("t", seed=1, steps_budget=1, save_last_checkpoint=True)
    idea = f"plugins={ROOT / 'examples' / 'distillation.py'} objective=distillation teacher={lab.out / 't'}"
    arguments = [f"--idea={idea}", "--tune=", "--sizes=1", "--seeds=1", "--max_seeds=1", "steps_budget=2", "--json"]
    first = last_json(compare(*arguments))["comparisons"]
    assert last_json(compare(*arguments))["comparisons"] == first and not compare.started
    if what == "teacher":
        lab.run("t", seed=2, steps_budget=8, save_last_checkpoint=True, over_write=True)
    elif what == "dtype":
        arguments.append("dtype=bfloat16")
    else:
        write_tokens(lab.root / what[:5], random_ids(700, seed=5), 64)
    assert last_json(compare(*arguments))["comparisons"][0]["gap"] != first[0]["gap"]
    assert {name[:4] for name in variants(compare.started)} == ({"obje"} if what == "teacher" else {"base", "obje"})


def test_an_idea_that_diverges_is_worse_and_no_failure(compare):
    found = last_json(compare("--idea=lr=1e30", "--tune=", "--sizes=2", "--seeds=1", "--json"))
    assert [one["verdict"] for one in found["comparisons"]] == ["worse"] and not found["failures"]
    assert found["stopped"] == {"lr=1e30": "it diverged at size 1"}


QUICK = ["--tune=", "--sizes=1", "--seeds=2", "--max_seeds=2", "--json"]


def summaries(lab, folder, seeds=(1, 2), tokens=256):
    found = (json.loads(path.read_text()) for path in sorted(lab.out.glob(f"s/{folder}*/job_idx_?/summary.json")))
    return [run for run in found if run["settings"]["seed"] in seeds and run["tokens"] == tokens]


def test_every_idea_that_is_accepted_gets_a_verdict_at_the_same_tokens(lab, compare):
    other = write_tokens(lab.root / "other", random_ids(700, seed=3), 64)
    ideas = {
        "seq_len": "longer rows: seq_len=32",
        "intra": "intra_doc_masking=true",
        "batch_size=3": "batch_size=3",
        "batch_ramp": "batch_size_start=1 batch_ramp_steps=0.5",
        "ema": "ema_decay=0.9",
        "trainset": f"trainset_path={{{lab.root / 'train'}: 0.5, {other}: 0.5}}",
        "stages": "stages={0%: {seq_len: 8}, 50%: {}}",
    }
    found = last_json(compare(*(f"--idea={idea}" for idea in ideas.values()), *QUICK))
    comparisons = {one["variant"]: one for one in found["comparisons"]}
    for folder, idea in ideas.items():
        one, key = comparisons[idea.removesuffix(": seq_len=32")], "valid/ema_loss" if folder == "ema" else "valid/loss"
        ours, theirs = [run["scores"][key] for run in summaries(lab, folder)], summaries(lab, "baseline")
        assert len(ours) == 2 and one["gap_low"] < one["gap"] != 0
        assert one["gap"] == pytest.approx((sum(ours) - sum(run["valid/loss"] for run in theirs)) / 2)
    assert sum("scored on the same text" in sentence for sentence in found["sentences"]) == 2


def test_the_list_names_an_idea_that_repeats_its_data(lab, compare, kilnlm):
    little = write_tokens(lab.root / "little", random_ids(100, seed=3), 64)
    compare(f"--idea=little: trainset_path={little}", "--sizes=1", "--list")
    assert re.findall(r"note: (\w+) repeats training data at size 1", kilnlm.err) == ["little"]


def test_a_finished_study_is_scored_on_what_is_added_and_keeps_one_set_of_weights(lab, compare):
    lab.write_config(
        **SMALL,
        trainset_path="demo:train",
        validset_path="demo:valid",
        valid_tokens=64,
        scheduler="wsd",
        cooldown_steps=2,
    )
    first = last_json(compare("--idea=optim=muon", *QUICK))["comparisons"][0]
    weights = {path: path.read_bytes() for path in lab.out.glob("s/*/*/ckpt_step_*/*.safetensors")}
    assert len(weights) == len(compare.started) == 8
    assert not any(key.startswith("optim") for data in weights.values() for key in safetensors.torch.load(data))

    (lab.root / "pick.jsonl").write_text(json.dumps({"context": "The", "target": "class"}))
    more = [f"eval_tasks={lab.root / 'pick.jsonl'}", f"validset_path={{a: demo:valid, b: {ROOT / 'LICENSE'}}}"]
    again = last_json(compare("--idea=optim=muon", *QUICK, *more))["comparisons"][0]
    assert again["gap"] == first["gap"] and {"task/pick/perplexity", "valid/b/loss"} <= set(again["scores"])
    assert {path: path.read_bytes() for path in lab.out.glob("s/*/*/ckpt_step_*/*.safetensors")} == weights
    assert all([start["step"] for start in run["starts"]] == [0, 4] for run in summaries(lab, ""))

    on_b = last_json(compare("--idea=optim=muon", *QUICK, *more, "--metric=valid/b/loss"))["comparisons"][0]
    assert not compare.started and on_b["gap"] == pytest.approx(again["scores"]["valid/b/loss"]["gap"])
    assert "task/pick/acc" in compare("--idea=optim=muon", *QUICK, *more, "--metric=task/pick/f1", code=2)


@pytest.mark.slow
@pytest.mark.parametrize("is_undone_in_time", [True, False])
def test_a_run_that_got_an_edit_of_its_plugin_is_repeated_once_that_is_undone(lab, compare, is_undone_in_time):
    plugin, source = lab.root / "mine.py", BUGGY.replace("widht", "d_model")
    arguments = [f"--idea=mine: plugins={plugin} mlp_class=mine", *QUICK]
    plugin.write_text(source)
    expected = last_json(compare(*arguments, "exp_name=straight"))["comparisons"][0]["gap"]

    def edit():
        starts = [job.path for job in compare.started if job.cfg.plugins]
        is_edited = len(starts) == 3 or (len(starts) > 3 and not is_undone_in_time)
        plugin.write_text(source.replace("forward(x)", "forward(2 * x)") if is_edited else source)

    compare.before_each_job = edit
    if not is_undone_in_time:
        assert "give the command again" in compare(*arguments, code=1)
        compare.before_each_job = lambda: None
        plugin.write_text(source)
    assert last_json(compare(*arguments))["comparisons"][0]["gap"] == expected
    assert list(lab.out.glob("s/*/job_idx_2.previous")) and len(list(lab.out.glob("s/mlp_class*"))) == 1


@pytest.mark.slow
@pytest.mark.plots
def test_the_folder_has_what_someone_else_needs_and_jobs_side_by_side_save_no_seconds(lab, monkeypatch):
    lab.write_config(**SMALL | {"validset_path": lab.near_copy(), "steps_budget": 5})
    arguments = ["--config", lab.config, "--idea=it's $(mine): optim=muon", *QUICK]
    two_cores = "import os; os.sched_getaffinity = lambda _: {0, 1}; from kilnlm.__main__ import main; main()"
    (first,) = json.loads(call("-c", two_cores, "compare", *arguments, cwd=ROOT).stdout)["comparisons"]
    assert first["variant"] == "it's $(mine)" and first["saving"] and not first["seconds_saving"]
    assert f"torch: {torch.__version__.partition('+')[0]}" in (lab.out / "s" / "report.html").read_text()
    assert (lab.out / "s" / "report_figures" / "valid_loss_by_tokens.pdf").exists()
    lab.config.unlink()
    monkeypatch.setenv("PATH", f"{warm_commands()}:{os.environ['PATH']}")
    again = subprocess.run(
        ["sh", lab.out / "s" / "command.sh", "exp_name=again", "--json"], capture_output=True, check=True
    )
    assert json.loads(again.stdout)["comparisons"][0]["gap"] == pytest.approx(first["gap"], abs=1e-5)


def test_the_list_writes_nothing_and_its_disk_space_is_enough(lab, compare):
    arguments = ["--idea=optim=muon", "--tune=", "--sizes=1", "--seeds=2", "--max_seeds=2"]
    assert (
        re.search(r"hours +disk\nusually +8 +\S+ +0\.0\d+ +1 MB", compare(*arguments, "--list"))
        and not lab.out.exists()
    )
    (listed,) = last_json(compare(*arguments, "--list", "--json"))["sizes"]
    compare(*arguments)
    assert listed["max_runs"] == len(compare.started)
    assert listed["max_bytes"] / 3 < sum(map(len, snapshot(lab.out / "s").values())) < listed["max_bytes"]


def test_a_config_that_has_been_trained_gets_another_folder(lab, compare):
    lab.run("s", steps_budget=1)
    compare("--idea=optim=muon", *QUICK)
    assert (lab.out / "s_compare" / "study.json").exists()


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
        (["--idea=a: optim=muon", "--idea=a: optim=sgd"], "two variants are named"),
        (["--idea=baseline: optim=sgd"], "two variants are named"),
        (["--idea=optim=muon", "--metric=valid/bpb"], "not among the scores"),
        (["--idea=batch_size=17"], "less than one update"),
        (["--idea=trainset_path=nowhere"], "nowhere"),
        (["--idea=optim=muon", "--max_seeds=2"], "below --seeds"),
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
