"""Benchmark tasks and the other numbers of a validation."""

import gzip
import json
import math
import shutil
import tracemalloc
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, call, random_ids, shared_file, tiny, without_zeros, write_tokens
from hypothesis import given, strategies as st
from rounding import close, in_float64, launch_in_float64

import kilnlm as library
from kilnlm.inference.likelihood import Scorer
from kilnlm.inference.scoring import tokenized
from kilnlm.inference.tasks import check_scorable, open_tasks, read_task
from kilnlm.messages import UserError
from kilnlm.tokenization import load_tokenizer
from models import construct_model
from torch_utils import World

CPU = World(torch.device("cpu"))
DEMO = {"trainset_path": "demo:train", "validset_path": "demo:valid", "valid_tokens": 256, "steps_budget": 4}
WORDS = ["a", "the cat", "zq", "", "self", "é and more than one row of text"]
CHOICES = [{"context": f"item {i}: {WORDS[i % 6]}", "choices": WORDS[i % 3 :], "gold": i % 4} for i in range(90)]
FOUR_WAY = [item | {"choices": ["x", "yes", "no such", "the"]} for item in CHOICES]  # lm-eval takes no empty choice.
TARGETS = [{"context": "import"[:i], "target": word} for i in range(4) for word in WORDS]


def checksum_of(task):
    return task.checksums[task.name]


def write(path, items):
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return path


@pytest.fixture
def tasks(lab):
    return f"{write(lab.root / 'pick.v1.jsonl', CHOICES)},{write(lab.root / 'last.jsonl', TARGETS)}"


def scores(row):
    return {key: value for key, value in row.items() if key.startswith("task/")}


@given(
    st.lists(st.tuples(st.text("ab \n", max_size=24), st.text("ab ", min_size=1, max_size=8)), min_size=1, max_size=6)
)
@in_float64()
def test_likelihoods_are_those_of_one_text_at_a_time(requests):
    model = without_zeros(construct_model(tiny(vocab_size=257, seq_len=32, mixers="deltanet,attention", n_layers=2)))
    found = Scorer(model.eval(), load_tokenizer("bytes"), 32, CPU)(requests)
    for (context, text), (total, greedy) in zip(requests, found, strict=True):
        ids = torch.tensor([256] * (not context.strip()) + list((context + text).encode()))
        first = max(len(context.rstrip()), 1)
        logs = model.logits(ids[None, :-1])[0, first - 1 :].log_softmax(-1)
        assert total == close(logs.gather(1, ids[first:, None]).sum().item())
        assert greedy == torch.equal(logs.argmax(-1), ids[first:])


@in_float64()
def test_a_text_longer_than_a_row_has_each_token_scored_once():
    model = construct_model(tiny(vocab_size=257)).eval()
    torch.nn.init.zeros_(model.head_weight)
    ((total, _),) = Scorer(model, load_tokenizer("bytes"), 16, CPU)([("c" * 50, "x" * 77)])
    assert total == close(-77 * math.log(257))


def test_scoring_changes_no_bit_of_training_and_eval_agrees(lab, tasks, kilnlm):
    settings = DEMO | {"dropout": 0.1, "eval_every_steps": 2}
    lab.run("plain", **settings)
    lab.run(eval_tasks=tasks, log_norms=True, **settings)
    torch.testing.assert_close(lab.tensors(), lab.tensors("plain"), rtol=0, atol=0)
    found = scores(lab.metrics()[-1])
    assert set(found) == {"task/pick/acc", "task/pick/acc_norm", "task/last/acc", "task/last/perplexity"}
    assert len(lab.column("task/pick/acc")) == 2
    for rows in (1, 7):
        assert (
            scores(json.loads(kilnlm("eval", lab.out / "a", f"eval_tasks={tasks}", f"micro_batch_size={rows}")))
            == found
        )


def test_tasks_need_no_validation_set_and_resume(lab, tasks):
    settings = DEMO | {"eval_tasks": tasks, "validset_path": None, "valid_tokens": None, "eval_every_steps": 2}
    lab.run("straight", **settings)
    lab.run(stop_at_step=2, **settings)
    lab.run(**settings)
    lab.assert_identical("a", "straight")
    assert scores(lab.summary()["scores"]) == scores(lab.metrics()[-1]) != {}


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@in_float64()
def test_two_ranks_give_one_ranks_scores_and_norms(lab, tasks, kilnlm, parallel):
    settings = DEMO | {"eval_tasks": tasks, "log_norms": True, "batch_size": 4}
    launch_in_float64(lab, ranks=2, parallel=parallel, **settings)
    lab.run("one", **settings)
    assert scores(json.loads(kilnlm("eval", lab.out / "a"))) == close(scores(lab.metrics()[-1]))
    for key in (f"train/{kind}_norm/layers.0" for kind in ("weight", "grad", "update")):
        assert lab.column(key) == close(lab.column(key, "one"))


@pytest.mark.slow
def test_two_ranks_that_gather_in_bfloat16_score_both_kinds_of_task_in_float32(lab, tasks, kilnlm):
    data = write(lab.root / "four.jsonl", FOUR_WAY)
    names = f"{tasks},{harness_file(data, 'theirs')},{rolling_file(data)}"
    settings = {"parallel": "fsdp", "dtype": "bfloat16", "batch_size": 4, "eval_every_steps": 2}
    lab.launch(ranks=2, eval_tasks=names, **settings, **DEMO)
    alone = scores(json.loads(kilnlm("eval", lab.out / "a", f"eval_tasks={names}")))
    assert {"task/theirs/acc", "task/whole/bits_per_byte", "task/last/perplexity"} <= set(alone)
    assert scores(lab.metrics()[-1]) == close(alone, torch.float32)  # Only the number of threads differs.


def test_only_the_end_of_a_long_context_is_tokenized_and_held():
    model, plain, lengths = construct_model(tiny(vocab_size=257)).eval(), load_tokenizer("bytes"), []
    tokenizer = replace(plain, encode=lambda text: lengths.append(len(text)) or plain.encode(text))
    requests = [("some words " * 2_000_000, "end"), *((f"{i} " + "x" * 10_000, "y") for i in range(300))]
    tracemalloc.start()
    pairs = list(tokenized(requests, tokenizer, 16))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert max(lengths) < 20_000 and held < 500_000 and {len(context) for context, _ in pairs} == {16}
    scorer = Scorer(model, tokenizer, 16, CPU)
    assert scorer(requests[:1]) == scorer([("some words " * 3, "end")])


@given(st.lists(st.tuples(st.sampled_from(["a", "7", " ", "\n", "=", "the ", "東", "'s"]), st.integers(1, 3000))))
def test_cutting_a_context_early_changes_none_of_its_last_ids(runs):
    tokenizer, context = load_tokenizer("gpt2"), "Q" + "".join(piece * count for piece, count in runs[:8])
    before, whole = tokenizer.encode(context.rstrip()).tolist(), tokenizer.encode(context + " end").tolist()
    assert list(tokenized([(context, " end")], tokenizer, 8)) == [(before[-8:], whole[len(before) :])]


@in_float64()
def test_a_start_token_is_read_and_not_scored():
    model, plain = construct_model(tiny(vocab_size=258)).eval(), load_tokenizer("bytes")
    tokenizer = replace(plain, vocabulary=replace(plain.vocabulary, size=258, start_id=257))
    torch.nn.init.zeros_(model.head_weight)
    assert list(tokenized([("", "ab")], tokenizer, 16)) == [([257], [97, 98])]
    found = Scorer(model, tokenizer, 16, CPU).whole_texts(["x" * 41, ""])
    assert found == close([-41 * math.log(258), 0])


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 41])
@in_float64()
def test_a_whole_text_is_cut_into_lm_evals_rows(length):
    utils = pytest.importorskip("lm_eval.utils")
    model = without_zeros(construct_model(tiny(vocab_size=257))).eval()
    scorer, ids = Scorer(model, load_tokenizer("bytes"), 16, CPU), random_ids(length).tolist()
    rows = map(utils.make_disjoint_window, utils.get_rolling_token_windows(ids, 256, 16, 1))
    assert scorer.whole_texts([bytes(ids).decode()]) == [close(sum(x for x, _ in scorer.of_ids(list(rows))))]


def test_ids_that_the_model_lacks_are_refused(tmp_path):
    plain, accented = (
        read_task(str(write(tmp_path / "a.jsonl", [{"context": "a", "target": target}]))) for target in "eé"
    )
    check_scorable([plain], load_tokenizer("bytes"), tiny(vocab_size=128))
    with pytest.raises(UserError, match="token id 195, but the model's vocab_size is 128"):
        check_scorable([plain, accented], load_tokenizer("bytes"), tiny(vocab_size=128))


@pytest.mark.parametrize("spelling", [float, str, " {}.0".format])
def test_gold_is_read_however_the_number_is_written(tmp_path, spelling):
    other = write(tmp_path / "b.jsonl", [item | {"gold": spelling(item["gold"])} for item in CHOICES])
    assert checksum_of(read_task(str(other))) == checksum_of(read_task(str(write(tmp_path / "a.jsonl", CHOICES))))


def test_a_file_as_people_save_it(tmp_path):
    clean = read_task(str(write(tmp_path / "a.jsonl", CHOICES)))
    lines = (json.dumps({key.title(): value for key, value in item.items()}) for item in CHOICES)
    (tmp_path / "a.JSONL.gz").write_bytes(gzip.compress(("\ufeff" + "\r\n\r\n".join(lines)).encode()))
    assert read_task(str(tmp_path / "a.JSONL.gz")) == clean
    with pytest.raises(UserError, match="two tasks called a"):
        open_tasks(f"{tmp_path}/a.jsonl,{tmp_path}/a.JSONL.gz")


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "holds no records"),
        ([CHOICES[0] | {"gold": 6}], "line 1: gold must be"),
        ([CHOICES[0] | {"gold": True}], "gold must be"),
        ([CHOICES[0] | {"gold": 0.5}], "gold must be"),
        ([CHOICES[0] | {"gold": "nan"}], "gold must be"),
        ([CHOICES[0] | {"choices": ["1", "2"], "gold": "1"}], "could be an index or a choice's text"),
        ([CHOICES[0] | {"choices": "ab"}], "a list of two"),
        ([CHOICES[0], TARGETS[0]], "line 2: one file can't have both"),
        ([{"text": "a"}], "this has ['text']"),
    ],
)
def test_a_bad_file_is_refused_before_training(lab, capsys, items, message):
    lab.run(code=2, eval_tasks=write(lab.root / "a.jsonl", items), **DEMO)
    assert message in capsys.readouterr().err and not lab.out.exists()


def harness_file(data, name, kind="multiple_choice", **more):
    config = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    config |= {"test_split": "test", "output_type": kind, "doc_to_text": "context"}
    if kind == "multiple_choice":
        config |= {"doc_to_choice": "choices", "doc_to_target": "gold"}
    (path := data.parent / f"{name}.yaml").write_text(json.dumps(config | more))
    return path


def rolling_file(data):
    return harness_file(data, "whole", "loglikelihood_rolling", doc_to_target="context", doc_to_text="")


@pytest.mark.slow
def test_an_lm_eval_tasks_checksum_follows_its_prompts_shots_items_and_metrics(tmp_path):
    def checksum(data, **changes):
        return checksum_of(open_tasks(str(harness_file(data, "t", **changes)))[0])

    data = write(tmp_path / "a.jsonl", FOUR_WAY[:8])
    found = [
        checksum(data),
        checksum(data, doc_to_text="Q: {{context}}"),
        checksum(data, num_fewshot=1, fewshot_split="test"),
        checksum(data, target_delimiter=""),
        checksum(data, metric_list=[{"metric": "acc"}]),
        checksum(data, metric_list=[{"metric": "acc", "aggregation": "median"}]),
        checksum(write(tmp_path / "fewer.jsonl", FOUR_WAY[:7])),
        checksum(write(tmp_path / "gold.jsonl", [FOUR_WAY[0] | {"gold": 1}, *FOUR_WAY[1:8]])),
    ]
    assert len(set(found)) == len(found)
    (tmp_path / "moved").mkdir()
    moved = harness_file(shutil.copy(data, tmp_path / "moved" / "b.jsonl"), "t", num_fewshot=1, fewshot_split="test")
    assert checksum_of(open_tasks(str(moved.rename(moved.with_suffix(".YML"))))[0]) == found[2]


@pytest.mark.slow
def test_a_groups_scores_are_lm_evals_own_and_each_name_has_a_checksum(tmp_path, monkeypatch):
    from lm_eval import simple_evaluate
    from lm_eval.api.model import LM
    from lm_eval.tasks import TaskManager

    data = write(tmp_path / "a.jsonl", FOUR_WAY[:20])
    for shots in (0, 2):
        harness_file(data, f"m{shots}", num_fewshot=shots, fewshot_split="test")
    group = {"group": "both", "task": ["m0", "m2"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "both.yaml").write_text(json.dumps(group))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    monkeypatch.setattr("lm_eval.tasks.TaskManager", lambda **_: manager)  # Its own groups would be downloaded.
    model = without_zeros(construct_model(tiny(vocab_size=257, seq_len=64))).eval()
    scorer, asked = Scorer(model, load_tokenizer("bytes"), 64, CPU), []

    class Model(LM):
        loglikelihood_rolling = generate_until = None

        def loglikelihood(self, requests):
            asked.extend(request.args for request in requests)
            return scorer(asked)

    theirs = simple_evaluate(Model(), tasks=["both"], task_manager=manager)["results"]
    (task,) = open_tasks("both")
    ours = task.score(scorer)
    assert task.requests == asked and set(task.checksums) == set(theirs) and len(set(task.checksums.values())) == 3
    assert {name: ours[f"task/{name}/acc"] for name in theirs} == {name: theirs[name]["acc,none"] for name in theirs}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [({"unsafe_code": True}, "t is marked unsafe_code"), ({"num_fewshot": 99, "fewshot_split": "test"}, "score t")],
)
def test_an_lm_eval_task_that_cannot_be_scored_is_refused_before_training(lab, capsys, changes, message):
    lab.run(code=2, eval_tasks=harness_file(write(lab.root / "a.jsonl", FOUR_WAY[:8]), "t", **changes), **DEMO)
    assert message in capsys.readouterr().err and not lab.out.exists()


@pytest.mark.slow
def test_a_metric_that_overflows_is_null_in_every_output(lab, kilnlm):
    data = write(lab.root / "long.jsonl", [{"context": "東京大阪" * 100, "target": "東京大阪" * 100}])
    names, nulls = f"{data},{rolling_file(data)}", {"task/long/perplexity", "task/whole/word_perplexity"}
    lab.run(eval_tasks=names, stop_at_step=2, eval_every_steps=2, **DEMO)
    lab.run(eval_tasks=names, eval_every_steps=2, **DEMO)
    printed = json.loads(kilnlm("eval", lab.out, "--all", f"eval_tasks={names}").splitlines()[-1])
    kept = json.loads((lab.out / "a" / "evals.json").read_text())["rows"][-1]["scores"]
    for row in (lab.metrics()[-1], lab.summary()["scores"], printed, kept):
        assert {key for key, value in scores(row).items() if value is None} == nulls
    (row,) = json.loads(kilnlm("report", lab.out, "--json"))["rows"]
    assert row["task/whole/bits_per_byte"] == kept["task/whole/bits_per_byte"] > 0
    assert not any(row.get(key) for key in nulls) and "damaged" not in kilnlm.err
    assert "bits_per_byte" in kilnlm("report", lab.out)


def test_a_task_with_ids_that_the_model_lacks_is_refused_before_step_1(lab, kilnlm, capsys):
    data = {"trainset_path": lab.root / "train.bin", "token_dtype": "uint16", "validset_path": None}
    random_ids(700).astype("uint16").tofile(data["trainset_path"])
    settings = data | {"tokenizer": "bytes", "vocab_size": 64, "steps_budget": 1}
    path = write(lab.root / "a.jsonl", TARGETS)
    lab.run(code=2, eval_tasks=path, **settings)
    assert "vocab_size is 64" in capsys.readouterr().err and not lab.metrics()
    lab.run(**settings)
    assert "vocab_size is 64" in kilnlm("eval", lab.out / "a", f"eval_tasks={path}", code=2)


@pytest.mark.slow
def test_lm_evals_tasks_go_through_it(lab, capsys):
    data = write(lab.root / "ours.jsonl", FOUR_WAY)
    rolling = rolling_file(data)
    lab.run("plain", **DEMO)
    lab.run(eval_tasks=f"{data},{harness_file(data, 'theirs')},{rolling}", eval_every_steps=2, **DEMO)
    torch.testing.assert_close(lab.tensors(), lab.tensors("plain"), rtol=0, atol=0)
    for key in ("acc", "acc_norm"):
        assert lab.column(f"task/theirs/{key}") == pytest.approx(lab.column(f"task/ours/{key}"))
    assert 5 < lab.column("task/whole/bits_per_byte")[-1] < 9
    lab.run("b", code=2, eval_tasks=harness_file(data, "talk", "generate_until", doc_to_target="context"), **DEMO)
    assert "talk generates text" in capsys.readouterr().err
    lab.run("b", code=2, eval_tasks="piqqa", **DEMO)
    assert "did you mean piqa?" in capsys.readouterr().err


@pytest.mark.slow
def test_item_by_item_against_lm_evals_own_back_end(lab):
    lab.run(**DEMO | {"seq_len": 512, "steps_budget": 30})
    files = [shared_file(name) for name in ("arc_easy_test.jsonl.gz", "lambada_openai_test.jsonl.gz")]
    result = call(ROOT / "benchmarks" / "tasks.py", lab.out / "a", *files, "--items=60", "--rounds=1", "--batches=8")
    assert result.returncode == 0, result.stderr
    for found in map(json.loads, result.stdout.splitlines()[-2:]):
        assert found["items"] == 60 and found["items that differ"] == 0 and found["largest difference"] < 1e-3


@in_float64()
def test_named_validation_sets(lab, kilnlm):
    code = write_tokens(lab.root / "code", random_ids(50, seed=5) // 2, 64)
    sets = json.dumps({"wiki": str(lab.root / "valid"), "code": code})
    lab.run(validset_path=sets, steps_budget=2)
    lab.run("wiki", steps_budget=2)
    lab.run("code", validset_path=code, steps_budget=2)
    row, expected = lab.metrics()[-1], [lab.summary(name)["valid/loss"] for name in ("wiki", "wiki", "code")]
    keys = ("valid/loss", "valid/wiki/loss", "valid/code/loss")
    assert [row[key] for key in keys] == expected
    again = json.loads(kilnlm("eval", lab.out / "a", "dtype=float32"))
    assert [again[key] for key in keys] == close(expected)
    lab.run("b", code=2, validset_path=json.dumps({"a/b": code}))
    lab.run("b", code=2, validset_path=json.dumps({"wiki": code, "code": "nowhere"}))
    assert not (lab.out / "b").exists()


def test_seconds_add_up_over_starts_and_branches_and_flops_follow_the_tokens(lab):
    lab.run(stop_at_step=7, scheduler=None)
    lab.run(scheduler=None)
    steps = [64 / rate for rate in lab.column("tokens_per_s")]
    assert lab.column("seconds") == pytest.approx([sum(steps[: n + 1]) for n in range(20)])
    lab.run(scheduler="linear_cooldown", resume=True, resume_step=7, cooldown_steps=1)
    (row,) = lab.metrics("a/cooldown_from_7_for_1")
    assert row["seconds"] == pytest.approx(sum(steps[:7]) + 64 / row["tokens_per_s"])
    assert row["flops"] == 8 * 64 * (6 * (4 * 16 * 16 + 3 * 16 * 256 + 16 * 64) + 12 * 16 * 16)


@in_float64()
def test_norms_are_those_of_the_checkpoints(lab):
    lab.run(log_norms=True, steps_budget=2, save_every_steps=1, scheduler=None, grad_clip=0.01)
    before, after, row = lab.tensors(step=1), lab.tensors(step=2), lab.metrics()[-1]
    names = [name for name in before if name.startswith("model.layers.0.")]
    weights, later = (torch.cat([state[name].flatten() for name in names]) for state in (before, after))
    assert row["train/weight_norm/layers.0"] == close(weights.norm().item())
    assert row["train/update_norm/layers.0"] == close((later - weights).norm().item())
    grads = [value for key, value in row.items() if key.startswith("train/grad_norm/")]
    assert len(grads) == 4 and math.hypot(*grads) == close(row["grad_norm"])


@pytest.mark.slow
@pytest.mark.plots
def test_every_checkpoint_is_scored_and_the_report_finds_it(lab, tasks, kilnlm):
    lab.write_config(**DEMO, lr=[0.01, 0.02], save_every_steps=2, log_norms=True)
    for index in range(2):
        lab.run("s", f"--job_idx={index}")
    lines = list(map(json.loads, kilnlm("eval", lab.out, "--all", f"eval_tasks={tasks}").splitlines()))
    assert [line["model"][-13:] for line in lines] == [f"{job}/ckpt_step_{step}" for job in (0, 1) for step in (2, 4)]
    rows = {row["lr"]: row for row in json.loads(kilnlm("report", lab.out, "--json"))["rows"]}
    assert scores(rows[0.02]) == scores(lines[3]) and rows[0.01]["eval/loss"] == lines[1]["valid/loss"]
    drawn = {path.stem for path in (lab.out / "report_figures").iterdir()}
    assert {"task_pick_acc_by_tokens", "update_norms_lr_0_02", "train_loss_by_seconds"} <= drawn

    write(lab.root / "last.jsonl", TARGETS[1:])
    kilnlm("eval", lab.out / "s" / "job_idx_0", "--all", f"eval_tasks={tasks}")
    assert "what task/last was scored on" in kilnlm("report", lab.out, "--json")
    lab.run("s", "--job_idx=0", resume=True, resume_step=2)
    (run,) = library.read_runs(lab.out / "s" / "job_idx_0")
    assert [row["step"] for row in json.loads((run.path / "evals.json").read_text())["rows"]] == [2]
