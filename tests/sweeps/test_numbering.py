"""A job keeps its number and its work, whatever becomes of its sweep's file."""

import itertools
import json
import random
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, TINY, command as exit_code, mostly_slow, random_ids, snapshot, write_tokens

import train
from kilnlm import library
from kilnlm.cli import parse_train_command
from kilnlm.config import read_sweep
from kilnlm.jobs.manifest import read_manifest
from kilnlm.jobs.numbering import number_jobs
from kilnlm.messages import UserError
from kilnlm.report.runs import collect

QUICK = {"exp_name": "s", "steps_budget": 2, "scheduler": None, "print_progress": False, "save_last_checkpoint": False}


@pytest.fixture
def listed(lab, kilnlm):
    def listed(*overrides):
        lines = kilnlm("sweep", "--config", lab.config, "--list", *overrides).splitlines()[1:]
        return {int(line.split()[0]): " ".join(line.split()[1:2] + line.split()[3:]) for line in lines}

    return listed


@pytest.fixture
def queue(monkeypatch):
    """`sweep --local` leaves its jobs' commands here, as a scheduler would, to be run in this process."""
    commands = []

    monkeypatch.setattr("kilnlm.sweep.run_locally", lambda jobs, _: commands.extend(job.arguments for job in jobs))
    return commands


@pytest.fixture
def finish(lab, kilnlm, queue):
    """Run what the sweep command would start, and return those jobs' numbers."""

    def finish(*overrides):
        queue.clear()
        kilnlm("sweep", "--config", lab.config, "--local", *overrides)
        for command in queue:
            train.main(command)
        return [int(command[0].partition("=")[2]) for command in queue]

    return finish


def test_old_jobs_keep_their_numbers_when_values_and_axes_are_added(lab, listed):
    lab.write_config(**QUICK | {"lr": [0.02, 0.04], "save_last_checkpoint": True})
    for index in range(2):
        lab.run("s", f"--job_idx={index}")
    lab.write_config(**QUICK | {"lr": [0.01, 0.02, 0.04], "seed": [0, 1], "save_last_checkpoint": True})
    new = ["lr=0.01 seed=0", "lr=0.01 seed=1", "lr=0.02 seed=1", "lr=0.04 seed=1"]
    expected = dict(enumerate(["finished lr=0.02 seed=0", "finished lr=0.04 seed=0", *(f"pending {x}" for x in new)]))
    assert listed() == expected
    lab.run("s", "--job_idx=4")
    assert listed() == expected | {4: "finished lr=0.02 seed=1"}
    lab.run("s", "--job_idx=1", scheduler="linear_cooldown", resume=True, resume_step=2, cooldown_steps=1, lr=0.02)
    assert lab.summary("s/job_idx_4/cooldown_from_2_for_1")["status"] == "finished"
    assert list(listed("lr=[0.04,0.08]")) == [1, 5, 6, 7]


def test_a_sweep_that_shrinks_to_one_job_has_nothing_to_start(lab, finish, capsys):
    lab.write_config(**QUICK | {"steps_budget": [2, 4], "save_last_checkpoint": True})
    assert finish() == [0, 1]
    before = [snapshot(lab.out / "s" / f"job_idx_{number}") for number in range(2)]
    assert finish("steps_budget=[4]") == finish("steps_budget=4") == finish("steps_budget=[4,2]") == []
    lab.run("s", "--job_idx=0", code=2, steps_budget=4, over_write=True)
    assert "has 1 job(s), 1. A number stays with" in capsys.readouterr().err
    lab.run("s", code=2, steps_budget=6, over_write=True)
    assert "Add these settings to it with --job_idx 2" in capsys.readouterr().err
    assert library.run(lab.config, steps_budget=4).path == lab.out / "s" / "job_idx_1"
    assert [snapshot(lab.out / "s" / f"job_idx_{number}") for number in range(2)] == before


def test_a_longer_budget_extends_the_jobs_unless_it_is_swept(lab, finish):
    lab.write_config(**QUICK | {"lr": [0.01, 0.02], "save_last_checkpoint": True})
    lab.run("s", "--job_idx=0")
    assert finish("steps_budget=4") == [0, 1]
    assert [start["step"] for start in lab.summary("s/job_idx_0")["starts"]] == [0, 2]
    assert read_manifest(lab.out / "s").jobs[0]["steps_budget"] == 4
    assert finish("steps_budget=[6]") == [2, 3]


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"grad_accumulation_steps": 2}, {"grad_accumulation_steps": [4, 2]}),
        ({}, {"grad_accumulation_steps": [2, 1]}),
        ({}, {"batch_size": [8, 4]}),
        ({}, {"n_kv_heads": [1, 2]}),
        ({}, {"weight_decay": [0, 0.1]}),
        ({"warmup_steps": 0.5}, {"warmup_steps": [0.75, 0.5]}),
        ({"tokens_budget": 128, "steps_budget": None}, {"tokens_budget": [256, 128], "steps_budget": None}),
        ({"micro_batch_size": 2}, {"micro_batch_size": [4, 2]}),
    ],
)
@pytest.mark.parametrize("with_manifest", [True, False])
def test_a_scalar_that_becomes_a_list_keeps_its_job(lab, listed, first, then, with_manifest):
    shared = QUICK | {"scheduler": "warmup_cosine", "steps_budget": 4, "eval": False}
    lab.write_config(**shared | first)
    lab.run("s", "--job_idx=0")
    if not with_manifest:
        (lab.out / "s" / "sweep.json").unlink()
    lab.write_config(**shared | then)
    key, (new, old) = next(iter(then.items()))
    assert {number: row.removesuffix(".0") for number, row in listed().items()} == {
        0: f"finished {key}={old}",
        1: f"pending {key}={new}",
    }


def test_how_a_job_is_executed_makes_no_new_job_until_that_is_swept(lab, finish, listed):
    lab.write_config(**QUICK, seed=[0, 1])
    assert finish("stop_at_step=1") == [0, 1]
    assert finish("activation_checkpointing=true") == [0, 1]
    rows = listed("activation_checkpointing=[false,true]")
    assert [rows[0], rows[2]] == [
        "finished seed=0 activation_checkpointing=true",
        "pending seed=0 activation_checkpointing=false",
    ]


def test_a_plugins_keys_do_not_make_the_baseline_a_new_job(lab, finish):
    (lab.root / "idea.py").write_text("import kilnlm\nkilnlm.setting('strength', 0.5, 'of the idea')\n")
    lab.write_config(**QUICK)
    assert finish("stop_at_step=1") == [0]
    lab.write_config(**QUICK, plugins=[str(lab.root / "idea.py"), None], strength=0.25)
    assert finish() == [0, 1]
    assert lab.summary("s/job_idx_0")["settings"]["plugins"] is None


def test_queued_jobs_keep_their_numbers_through_an_edit(lab, kilnlm, queue):
    lab.write_config(**QUICK, lr=[0.01, 0.02, 0.03])
    kilnlm("sweep", "--config", lab.config, "--local")
    lab.write_config(**QUICK, lr=[0.02, 0.03, 0.04])
    kilnlm("sweep", "--config", lab.config, "--local")
    for command in queue:
        train.main(command)
    assert [lab.summary(f"s/job_idx_{n}")["settings"]["lr"] for n in range(4)] == [0.01, 0.02, 0.03, 0.04]
    assert read_manifest(lab.out / "s").current == [1, 2, 3]

    shutil.rmtree(lab.out / "s")
    kilnlm("sweep", "--config", lab.config, "--local")
    assert read_manifest(lab.out / "s").current == [0, 1, 2]
    with pytest.raises(UserError, match="other settings than when this file was frozen"):
        train.main(queue[0])


def test_listing_checking_and_refusing_write_nothing(lab, kilnlm, listed):
    lab.write_config(**QUICK, lr=[0.01, 0.02])
    listed()
    kilnlm("check", "--config", lab.config, "--job_idx=1")
    lab.run("s", "--job_idx=2", code=2)
    assert not lab.out.exists()
    lab.run("s", "--job_idx=1")
    before = snapshot(lab.out)
    assert list(listed("lr=[0.5,0.02]")) == [1, 2] and snapshot(lab.out) == before


def test_sweeps_that_start_at_once_never_share_a_number(lab):
    lab.write_config(**QUICK)
    planned = [number_jobs(read_sweep(str(lab.config), [f"seed=[{seed},0]"])) for seed in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        recorded = list(pool.map(lambda numbering: numbering.record(), planned))
    jobs = read_manifest(lab.out / "s").jobs
    assert sorted(job["seed"] for job in jobs.values()) == list(range(9))
    assert all(jobs[number] == one.chosen(number) for one in recorded for number in one.numbers)


def test_a_sweep_over_folders_grows_along_any_axis(lab, finish):
    lab.write_config(**QUICK | {"exp_name": ["a", "b"]})
    assert finish() == [0, 1]
    assert finish("exp_name=[b,a]", "seed=[1,0]") == [2, 3]
    assert {name: list(read_manifest(lab.out / name).jobs) for name in "ab"} == {"a": [0, 3], "b": [1, 2]}


def test_a_damaged_or_newer_manifest_is_refused(lab, kilnlm):
    lab.write_config(**QUICK, lr=[0.01, 0.02])
    parse_train_command(lab.arguments("s", "--job_idx=0"))
    path = lab.out / "s" / "sweep.json"
    text = path.read_text()
    path.write_text(json.dumps(json.loads(text) | {"format_version": 99}))
    assert "Upgrade kilnlm" in kilnlm("sweep", "--config", lab.config, "--list", code=2)
    path.write_text(text[:50])
    assert "sweep.json is damaged" in kilnlm("sweep", "--config", lab.config, "--list", code=2)


@pytest.mark.parametrize(
    ("release", "out_dir", "stood", "started"),
    [
        ("0e5d0f6", "finished", ["finished lr=0.03", "finished lr=0.01", "pending lr=0.05", "pending lr=0.02"], [2, 3]),
        ("0e5d0f6", "runs", ["finished lr=0.03", "stopped lr=0.01", "pending lr=0.05", "pending lr=0.02"], [1, 2, 3]),
        ("510b42d", "runs", ["finished lr=0.03", "finished lr=0.01", "stopped lr=0.05", "pending lr=0.02"], [2, 3]),
        ("6e0b9da", "runs", ["finished lr=0.03", "finished lr=0.01", "stopped lr=0.05", "pending lr=0.02"], [2, 3]),
    ],
)
def test_a_sweep_of_an_earlier_release_gets_a_manifest(
    lab, listed, finish, monkeypatch, release, out_dir, stood, started
):
    monkeypatch.chdir(root := shutil.copytree(ROOT / "tests" / "fixtures" / release, lab.root / "release"))
    lab.config, folder = root / "sweep.yaml", root / out_dir / "sweep"
    before, edited = snapshot(folder / "job_idx_0"), [f"out_dir={out_dir}", "lr=[0.05,0.01,0.02,0.03]"]
    assert list(listed(*edited).values()) == stood
    assert finish(*edited) == started and finish(*edited) == []
    assert snapshot(folder / "job_idx_0") == before
    assert [f"lr={job['lr']}" for job in read_manifest(folder).jobs.values()] == [row.split()[1] for row in stood]


CHOICES = {
    "lr": [0.01, 0.02, 0.04],
    "steps_budget": [2, 3],
    "grad_accumulation_steps": [1, 2],
    "seed": [0, 1, 2],
}


def edit(values, rng):
    """Add, remove or reorder a key's values. One that is left alone may be written as a scalar."""
    key = rng.choice([*CHOICES, "seed"])
    items = list(values[key]) if isinstance(values[key], list) else [values[key]]
    unused = [value for value in CHOICES[key] if value not in items]
    action = rng.choice(["add", "add", "remove", "reorder", "replace"])
    if action in ("add", "replace") and unused:
        items.insert(rng.randint(0, len(items)), rng.choice(unused))
    if action in ("remove", "replace") and len(items) > 1:
        items.pop(rng.randrange(len(items)))
    if action == "reorder":
        rng.shuffle(items)
    values[key] = items[0] if len(items) == 1 and key != "steps_budget" and rng.random() < 0.5 else items


def true_settings(summary):
    used = summary["settings"]
    return used["lr"], summary["step"], used["batch_size"] // used["micro_batch_size"], used["seed"]


@pytest.mark.parametrize("seed", mostly_slow(range(1, 5)))
def test_random_edits_between_partial_runs(lab, kilnlm, queue, seed):
    rng = random.Random(seed)
    values = {"lr": [0.01, 0.02], "steps_budget": [2], "grad_accumulation_steps": 1, "seed": 0}
    meanings, finished = {}, {}  # by number: its settings; its folder's contents
    for _ in range(8):
        order = rng.sample(list(values), len(values))
        lab.write_config(**{k: v for k, v in QUICK.items() if k not in values}, **{key: values[key] for key in order})
        axes = [value if isinstance(value, list) else [value] for value in values.values()]
        wanted = set(itertools.product(*axes))

        # Every way of starting a job must agree on its number.
        written = number_jobs(read_sweep(str(lab.config), [])).sweep
        now = {number: tuple(written.chosen(number)[key] for key in values) for number in written.numbers}
        assert set(now.values()) == wanted
        assert all(meanings.setdefault(number, job) == job for number, job in now.items())
        assert len(set(meanings.values())) == len(meanings)
        way, todo = rng.choice(["sweep", "train.py", "library"]), [number for number in now if number not in finished]
        if way == "sweep":
            waiting = len(queue)
            kilnlm("sweep", "--config", lab.config, "--local")
            assert [command[0] for command in queue[waiting:]] == [f"--job_idx={number}" for number in sorted(todo)]
        for number in [*rng.sample(todo, min(len(todo), 3)), rng.choice(list(now))] if way != "sweep" else []:
            if way == "library":
                library.run(lab.config, job_idx=number)
            else:
                lab.run("s", f"--job_idx={number}")
        for _ in range(min(len(queue), 3)):  # Some of these were queued before the last edits.
            train.main(queue.pop(rng.randrange(len(queue))))

        losses = {}
        for folder in (lab.out / "s").glob("job_idx_*"):
            number, summary = int(folder.name.removeprefix("job_idx_")), lab.summary(f"s/{folder.name}")
            assert true_settings(summary) == meanings[number] and len(summary["starts"]) == 1
            assert finished.setdefault(number, snapshot(folder)) == snapshot(folder)
            losses[meanings[number]] = summary["valid/loss"]
        if losses:
            check_report(lab.out / "s", losses, wanted)
        for _ in range(rng.randint(1, 2)):
            edit(values, rng)


@pytest.mark.parametrize("seed", mostly_slow(range(1, 8)))
def test_random_changes_of_what_the_jobs_read_are_refused_or_told_apart(lab, monkeypatch, seed):
    """Between partial runs the data, the teacher, dtype, the plugin or kilnlm itself changes, and may change back."""
    rng, now, trained_with = random.Random(seed), dict.fromkeys(("data", "teacher", "dtype", "plugin", "kilnlm"), 0), {}
    for version in (0, 1):
        lab.run(f"t{version}", seed=version, steps_budget=1, out_dir=lab.root)
    source = (ROOT / "examples" / "distillation.py").read_text()
    settings = {"plugins": str(lab.root / "idea.py"), "objective": "distillation", "teacher": str(lab.root / "teacher")}
    monkeypatch.setattr("kilnlm.source_code.kilnlm_checksum", lambda: f"version{now['kilnlm']}")
    for _ in range(10):
        lab.write_config(**QUICK, **settings, seed=list(range(6)), dtype=["float32", "bfloat16"][now["dtype"]])
        write_tokens(lab.root / "train", random_ids(700, seed=10 + now["data"]), 64)
        shutil.rmtree(lab.root / "teacher", ignore_errors=True)
        shutil.copytree(lab.root / f"t{now['teacher']}", lab.root / "teacher")
        (lab.root / "idea.py").write_text(f"{source}\nVERSION = {now['plugin']}\n")
        for number in rng.sample(range(6), 2):
            name, stop = f"s/job_idx_{number}", rng.choice([1, None])
            before = len(lab.metrics(name))
            code = exit_code(train.main, lab.arguments("s", f"--job_idx={number}", stop_at_step=stop))
            assert code == 0 or (code == 2 and before == len(lab.metrics(name)) > 0)
            trained_with.setdefault(f"job_idx_{number}", []).extend(
                [tuple(now.values())] * (len(lab.metrics(name)) - before)
            )
        for setting in collect(lab.out / "s").settings:
            assert len({trained_with[run.name][0] for run in setting.runs}) == 1
            assert len({tuple(trained_with[run.name]) for run in setting.runs if run.status == "finished"}) <= 1
        now[rng.choice(list(now))] ^= 1
    assert len({history[0] for history in trained_with.values()}) > 1


def check_report(folder, losses, wanted):
    """`losses` has the finished jobs and `wanted` those of the file, both by their true settings, the seed last."""
    results, seeds, shown = collect(folder), {job[-1] for job in wanted}, {}
    for group in results.settings:
        jobs = [true_settings(run.summary) for run in group.runs]
        (setting,) = {job[:-1] for job in jobs}
        labels = dict(zip(CHOICES, setting, strict=False)) | {"batch_size": setting[2] * TINY["micro_batch_size"]}
        assert all(group.values[key] == labels[key] for key in group.values if key in labels)
        assert shown.setdefault(setting, group) is group
        if group.complete:
            assert {job[-1] for job in jobs} >= seeds
            assert group.loss == pytest.approx(statistics.fmean(losses[job] for job in jobs))
    assert len({repr(group.values) for group in results.settings}) == len(results.settings)
    for setting in {job[:-1] for job in losses}:
        if all((*setting, seed) in losses for seed in seeds):
            assert shown[setting].complete
