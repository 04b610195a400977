"""Which runs the report averages and ranks together. Drawing is slow, so most tests read what the table is made of."""

import itertools
import json
import shutil
import statistics

import pytest
from helpers import ROOT, random_ids, write_tokens

from kilnlm.report.figures import figures
from kilnlm.report.findings import Question, report_on_runs
from kilnlm.report.runs import collect

FIXTURES = ROOT / "tests" / "fixtures"


def rows(folder):
    return {setting.names: setting for setting in collect(folder).settings}


def jobs(lab, *numbers, **changes):
    for number in numbers:
        lab.run("s", f"--job_idx={number}", **changes)


def test_runs_scored_on_other_tokens_are_apart_in_every_output(lab, kilnlm):
    easy = write_tokens(lab.root / "easy", random_ids(70, seed=2) % 2, 64)
    for steps in (2, 4, 8):
        lab.run(f"a{steps}", steps_budget=steps, validset_path=lab.near_copy())
    lab.run("seed", steps_budget=8, seed=1, validset_path=easy)
    lab.run("idea", steps_budget=8, optim="sgd", validset_path=lab.root / "valid")
    lab.run("blind", steps_budget=8, seed=2, eval=False)
    results = collect(lab.out)
    assert results.metric == "valid/loss"
    assert sorted(sorted(group.runs[0].name for group in part.ranked) for part in results.parts) == [
        [],
        ["a2", "a4", "a8"],
        ["idea"],
        ["seed"],
    ]
    found = json.loads(kilnlm("report", lab.out, "--baseline=optim=adamw", "--json"))
    by_name = {row["runs"]: row for row in found["rows"]}
    assert {name: row["valid/loss"] for name, row in by_name.items()} == {
        name: lab.summary(name)["valid/loss"] for name in ("a2", "a4", "a8", "seed", "idea")
    }
    assert all(row["rank"] == 1 and row["behind"] == 0 for row in by_name.values())
    assert by_name["idea"]["tokens saving"] is None and "no baseline was scored" in by_name["idea"]["saving from"]
    assert sum(note.startswith("best of those scored on") for note in found["notes"]) == 3
    drawn = [
        figure
        for name, figure, _ in figures(report_on_runs(lab.out, Question()))
        if name.endswith("train_loss_by_tokens")
    ]
    assert sorted(len(figure.axes[0].lines) for figure in drawn) == [1, 1, 1, 3]


@pytest.mark.parametrize("change", [{"valid_tokens": 32}, {"seq_len": 8}, {"intra_doc_masking": True}])
def test_what_else_decides_a_loss_keeps_runs_apart(lab, change):
    lab.run("a", steps_budget=1)
    lab.run("b", steps_budget=1, seed=1, **change)
    assert [len(part.ranked) for part in collect(lab.out).parts] == [1, 1]


def test_a_curve_starts_where_its_validation_data_last_changed(lab):
    lab.run(steps_budget=4, eval_every_steps=1, stop_at_step=2)
    lab.run(steps_budget=4, eval_every_steps=1, validset_path=lab.near_copy())
    curves = rows(lab.out)["a"].runs[0].curves()
    assert list(curves["valid/loss"][:, 0]) == [3, 4] and len(curves["train/loss"]) == 4


def test_a_task_with_other_items_or_another_seq_len_has_columns_of_its_own(lab, kilnlm):
    lab.write_config(trainset_path="demo:train", validset_path="demo:valid", valid_tokens=64, steps_budget=1)
    task = lab.root / "last.jsonl"
    for seed, context in enumerate(["The cat sat on the", "The cat sat on the", "Question: the cat sat on the"]):
        task.write_text(json.dumps({"context": context, "target": "mat"}))
        lab.run(f"s{seed}", seed=seed, eval_tasks=task)
    perplexities = [lab.summary(f"s{seed}")["scores"]["task/last/perplexity"] for seed in range(3)]

    def shown():
        (group,) = collect(lab.out).ranked
        return [statistics.mean(own.values()) for key, own in group.scores.items() if key.startswith("task/last/perp")]

    assert shown() == pytest.approx([statistics.mean(perplexities[:2]), perplexities[2]])
    task.write_text(json.dumps({"context": "The cat sat on the", "target": "mat"}))
    short = json.loads(kilnlm("eval", lab.out / "s1", "--all", "seq_len=4"))["task/last/perplexity"]
    assert sorted(shown()) == pytest.approx(sorted([statistics.mean(perplexities[:2]), short, perplexities[2]]))


@pytest.mark.slow
def test_each_version_of_a_plugin_is_a_variant_and_so_is_a_run_that_had_two(lab):
    plugin = lab.root / "idea.py"
    lab.write_config(plugins=str(plugin), steps_budget=2)
    plugin.write_text("K = 1\n")
    lab.launch("old", seed=0)
    lab.launch("both", seed=1, stop_at_step=1)
    plugin.write_text("K = 2\n")
    lab.launch("both", seed=1, allow_changed_plugins=True)
    lab.launch("new", seed=2)
    plugin.write_text("K = 2  # a comment\n")
    lab.launch("same", seed=3)
    assert set(rows(lab.out)) == {"old", "both", "new same"} and collect(lab.out).axes == [
        "plugin code",
        "earlier code",
    ]


@pytest.mark.parametrize(("dropout", "seeds"), [(0, 1), (0.5, 2)])
def test_seeds_that_change_nothing_count_as_one(lab, dropout, seeds):
    lab.run("first", steps_budget=1)
    for seed in (1, 2):
        lab.run(
            f"tuned/{seed}", init_from=lab.out / "first", sampler_seed=7, seed=seed, dropout=dropout, steps_budget=2
        )
    (group,) = collect(lab.out / "tuned").ranked
    assert len(group.losses) == seeds


@pytest.mark.parametrize("kept", [[0, 1], [1, 2]])
def test_a_dropped_seed_is_not_waited_for_and_gives_no_setting_more_seeds(lab, kept):
    lab.write_config(lr=[0.01, 0.001], seed=[0, 1, 2], steps_budget=1)
    jobs(lab, 0, 1)
    lab.write_config(lr=[0.01, 0.001], seed=kept, steps_budget=1)
    jobs(lab, *kept, *(3 + seed for seed in kept))
    ranked = collect(lab.out).ranked
    assert [[run.summary["settings"]["seed"] for run in group.runs] for group in ranked] == [kept, kept]


def test_an_added_seed_leaves_a_setting_unranked_until_it_has_finished(lab):
    lab.write_config(lr=[0.01, 0.001], seed=[0, 1], steps_budget=1)
    jobs(lab, 0, 1, 2, 3)
    lab.write_config(lr=[0.01, 0.001], seed=[0, 1, 2], steps_budget=1)
    jobs(lab, 4)
    assert [(len(group.runs), group.complete) for group in collect(lab.out).settings] == [(3, True), (2, False)]
    jobs(lab, 5)
    lab.write_config(lr=[0.01, 0.001], seed=[1, 2], steps_budget=1)
    jobs(lab, 5)
    assert [len(group.losses) for group in collect(lab.out).ranked] == [3, 3]


@pytest.mark.parametrize(
    ("key", "first", "values"),
    [("warmup_steps", 0.5, [0.5, 0.25]), ("tokens_budget", 256, [256, 128]), ("grad_accumulation_steps", 2, [2, 1])],
)
def test_a_value_that_becomes_a_list_is_one_row(lab, key, first, values):
    shared = {"steps_budget": None if key == "tokens_budget" else 4}
    lab.write_config(**{key: first}, seed=[0, 1], **shared)
    jobs(lab, 0, 1)
    lab.write_config(**{key: values}, seed=[0, 1, 2], **shared)
    jobs(lab, 2, 3, 4, 5)
    assert {group.values[key]: len(group.losses) for group in collect(lab.out).ranked} == dict.fromkeys(values, 3)


def test_each_failed_job_has_its_cause(lab):
    lab.write_config(lr=[0.01, 1e30], trainset_path=[str(lab.root / "train"), "nowhere"], steps_budget=4)
    for number, code in enumerate((0, 2, 1)):
        lab.run("s", f"--job_idx={number}", code=code)
    notes = "\n".join(collect(lab.out).warnings)
    assert f"s/job_idx_2 failed: {lab.summary('s/job_idx_2')['error'].splitlines()[0]}" in notes
    assert "nowhere" in notes.partition("s/job_idx_1 failed: ")[2]


@pytest.mark.parametrize("release", ["0e5d0f6", "6e0b9da", "510b42d"])
def test_a_new_seed_is_not_averaged_with_the_runs_of_an_earlier_release(lab, monkeypatch, release):
    monkeypatch.chdir(shutil.copytree(FIXTURES / release, lab.root / "disk"))
    names = {str(path.parent.relative_to("runs")) for path in type(lab.root)("runs").rglob("summary.json")}
    assert {run.name for group in collect(lab.root / "disk" / "runs").settings for run in group.runs} == names
    old = shutil.copytree("runs/sweep/job_idx_0", lab.out / "old")
    lab.config = old / "config.yaml"
    lab.run("new", seed=11, sampler_seed=11, out_dir=lab.out, stop_at_step="null")
    results = collect(lab.out)
    assert [len(group.losses) for group in results.settings] == [1, 1] and "kilnlm code" in results.axes
    assert len(results.parts) == (2 if release == "0e5d0f6" else 1)  # That one knows its validation data only by name.


def test_the_first_releases_runs_have_seconds_to_compare():
    found = report_on_runs(FIXTURES / "0e5d0f6" / "finished", Question(["lr"], {"lr": "0.01"}))
    (comparison,) = found.comparisons
    assert all(seconds > 0 for seconds in comparison.idea.trial.costs["seconds"].values())


def test_figures_whose_names_begin_alike_are_two_files(lab):
    for letter in "ab":
        path = write_tokens(lab.root / ("x" * 120 + letter), random_ids(700), 64)
        lab.write_config(trainset_path=[path, str(lab.root / "train")], log_norms=True, steps_budget=2)
        lab.run(letter, "--job_idx=0")
    names = [name for name, _, _ in figures(report_on_runs(lab.out, Question())) if name.startswith("grad_norms")]
    assert len(set(names)) == 2 and names[1].startswith(names[0])


@pytest.mark.parametrize("change", [{"seq_len": 8, "batch_size": 8}, {"intra_doc_masking": True}])
def test_a_difference_in_scoring_that_the_user_names_is_judged(lab, kilnlm, change):
    for seed in (0, 1):
        lab.run(f"a{seed}", steps_budget=2, seed=seed)
        lab.run(f"b{seed}", steps_budget=2, seed=seed, **change)
    key = next(iter(change))
    found = json.loads(kilnlm("report", lab.out, f"--baseline={key}={lab.summary('a0')['settings'][key]}", "--json"))
    gaps = [lab.summary(f"b{seed}")["valid/loss"] - lab.summary(f"a{seed}")["valid/loss"] for seed in (0, 1)]
    assert found["comparisons"][0]["gap"] == pytest.approx(statistics.mean(gaps))
    assert f"same text, each with its own {key}" in found["sentences"][0]


@pytest.mark.slow
def test_bits_per_byte_judge_tokenizers_on_the_same_text_and_no_other(lab, kilnlm, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "510b42d" / "bpe" / "tokenizer", lab.root / "work" / "bpe").parent)
    text = (ROOT / "LICENSE").read_text()
    for name, content in {"train": text[::-1], "valid": text, "other": text.replace("the", "eht")}.items():
        (lab.root / f"{name}.txt").write_text(content)
    lab.write_config(trainset_path=f"{lab.root}/train.txt", validset_path=f"{lab.root}/valid.txt", steps_budget=2)
    for name, seed in itertools.product(("bytes", "bpe"), (0, 1)):
        lab.run(f"{name}{seed}", tokenizer=name, seed=seed)
    found = json.loads(kilnlm("report", lab.out, "--json"))
    assert [row["rank"] for row in found["rows"]] == [1, 1] and all(row["valid/bpb"] for row in found["rows"])
    assert any("--metric valid/bpb" in warning for warning in found["warnings"])

    found = json.loads(kilnlm("report", lab.out, "--metric=valid/bpb", "--baseline=tokenizer=bytes", "--json"))
    bits = {name: [lab.summary(f"{name}{seed}")["scores"]["valid/bpb"] for seed in (0, 1)] for name in ("bytes", "bpe")}
    assert found["comparisons"][0]["gap"] == pytest.approx(
        statistics.mean(bits["bpe"]) - statistics.mean(bits["bytes"])
    )
    lab.run("other", tokenizer="bpe", seed=2, validset_path=lab.root / "other.txt")
    assert sorted(len(part.ranked) for part in collect(lab.out, metric="valid/bpb").parts) == [1, 2]
    assert "they have train/loss, valid/loss" in kilnlm("report", lab.out, "--metric=valid/bbp", code=2)
