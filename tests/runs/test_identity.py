"""Change each thing that decides a run's numbers: every command refuses, or tells the two apart."""

import json
import shutil
import sys

import pytest
import safetensors.torch
import torch
from helpers import ROOT, call, forget_plugins, mostly_slow, random_ids, snapshot, tiny, write_tokens
from rounding import close

import kilnlm as library
from kilnlm.identity import DataFacts, Record, difference, fingerprint
from kilnlm.settings import KEYS

PLUGIN = """import kilnlm
from my_helper import K

@kilnlm.schedule("mine")
def rate(cfg, step):
    from my_late import M
    return cfg.lr * K * M * 1.0
"""
OPTIMIZER = "import torch\nclass Mine(torch.optim.AdamW):\n    VERSION = 1\n"
TEXT = "".join(f"The {word} sat on mat number {n}. " for n in range(40) for word in ("Cat", "dog", "Hen"))


def write_tokenizer(folder, lower_case=False):
    """Both have one vocabulary."""
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(sorted({*TEXT, *"chT"}))}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    if lower_case:
        backend.normalizer = tokenizers.normalizers.Lowercase()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def identity(lab, name="a"):
    return lab.summary(name)["identity"]


@pytest.fixture
def work(lab, monkeypatch, warm_children):
    """A run, stopped half-way, that has every kind of input. All its paths are relative."""
    folder = lab.root / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = {"idea.py": PLUGIN, "my_helper.py": "K = 1\n", "my_late.py": "M = 1\n", "my_optim.py": OPTIMIZER}
    files |= {"train.txt": TEXT, "valid.txt": TEXT[::-1][:99], "task.jsonl": '{"context": "The", "target": "dog"}\n'}
    for name, text in files.items():
        (folder / name).write_text(text)
    write_tokenizer(folder / "pieces")
    paths = {"trainset_path": "train.txt", "validset_path": "valid.txt", "eval_tasks": "task.jsonl"}
    code = {"plugins": "idea.py", "scheduler": "mine", "optim": "my_optim.Mine"}
    lab.write_config(**paths, **code, tokenizer="pieces", steps_budget=4, eval_every_steps=2)
    lab.run(stop_at_step=2)
    return folder


def commands(lab, kilnlm, plugin="idea.py", **more):
    """Each takes the exit code that it should have."""
    run, named = lab.out / "a", [f"plugins={plugin}", *(f"{key}={value}" for key, value in more.items())]
    more |= {"plugins": plugin}

    def load(code):
        forget_plugins()
        if not code:
            return library.load(run, **more)
        with pytest.raises(library.UserError):
            library.load(run, **more)

    return {
        "eval": lambda code: kilnlm("eval", run, *named, code=code),
        "generate": lambda code: kilnlm("generate", run, "--prompt=The", "--max_new_tokens=2", *named, code=code),
        "export": lambda code: kilnlm("export", run, f"--out={lab.root / 'out'}", *named, code=code),
        "load": load,
        "init_from": lambda code: lab.run("c", code=code, init_from=run, steps_budget=1, **more),
        "branch": lambda code: lab.run("b", code=code, resume=True, resume_exp_name="a", **more),
        "resume": lambda code: lab.run(code=code, **more),
    }


ALL = "eval generate export load init_from branch resume"
CHANGES = {
    "plugin": (lambda work: replace(work / "idea.py", "1.0", "2.0"), "code", ALL),
    "helper": (lambda work: replace(work / "my_helper.py", "1", "2"), "code", ALL),
    "import in a function": (lambda work: replace(work / "my_late.py", "1", "2"), "code", ALL),
    "optimizer": (lambda work: replace(work / "my_optim.py", "1", "2"), "code", "branch resume"),
    "tokenizer": (lambda work: write_tokenizer(work / "pieces", True), "tokenizer", "init_from branch resume"),
    "training data": (lambda work: replace(work / "train.txt", "number 7", "number 8"), "train", "resume"),
    "validation data": (lambda work: replace(work / "valid.txt", "93", "94"), "valid", "eval resume"),
    "task": (lambda work: replace(work / "task.jsonl", "dog", "Hen"), "task/task", "eval resume"),
}


@pytest.mark.parametrize("what", mostly_slow(CHANGES, quick=2))
def test_each_input_that_changes_is_refused_or_told_apart(lab, kilnlm, work, what):
    change, key, refusing = CHANGES[what]
    lab.run("before", seed=1)
    lab.run("s", "--job_idx=0", stop_at_step=2)
    change(work)
    if key in ("code", "train"):  # For the others, the sweep starts the job, which refuses as a resumed run does.
        kilnlm("sweep", *lab.arguments("s", "--list"), code=2)
    lab.run("s", "--job_idx=0", code=2)
    files = snapshot(lab.out / "a")
    for name in refusing.split():
        commands(lab, kilnlm)[name](2)
    assert snapshot(lab.out / "a") == files and not (lab.root / "out").exists()

    lab.run("before", code=2, seed=1)  # It is finished, and not with these inputs.
    lab.run("after", seed=2)
    assert identity(lab, "before")[key] != identity(lab, "after")[key]
    assert hash_for_wandb(lab, "before") != hash_for_wandb(lab, "after")
    rows = report_rows(kilnlm, lab.out / "before", lab.out / "after")
    if what == "task":  # Their losses can be averaged, and each version of the task has columns of its own.
        assert len([column for column in rows[0] if column.startswith("task/task/acc")]) == 2
    else:
        assert len(rows) == 2
    if what in ("plugin", "helper", "import in a function"):
        assert lab.column("lr", "after") == [2 * rate for rate in lab.column("lr", "before")]


def hash_for_wandb(lab, name):
    record = Record.from_json(lab.summary(name))
    return fingerprint(record.replace(settings=record.settings.replace(seed=0, sampler_seed=0)).identity)


def report_rows(kilnlm, *runs):
    together = runs[0].parent.with_name("together")
    for run in runs:
        shutil.copytree(run, together / run.name)
    return json.loads(kilnlm("report", together, "--json"))["rows"]


def test_moving_the_files_and_editing_comments_changes_nothing(lab, kilnlm, work, monkeypatch):
    lab.run("straight")
    lab.run("other_seed", seed=1)
    monkeypatch.chdir(moved := work.rename(lab.root / "elsewhere"))
    (moved / "idea.py").rename(moved / "renamed.py")
    for name in ("renamed.py", "my_helper.py", "my_late.py", "my_optim.py"):
        (moved / name).write_text(f'"""A docstring."""\n\n# A comment.\n{(moved / name).read_text()}\n\n')
    for command in commands(lab, kilnlm, "renamed.py").values():
        command(0)
    lab.assert_identical("a", "straight")
    assert identity(lab) == identity(lab, "straight")
    assert hash_for_wandb(lab, "a") == hash_for_wandb(lab, "other_seed")
    assert len(report_rows(kilnlm, lab.out / "a", lab.out / "other_seed")) == 1


def test_a_run_that_goes_on_under_changed_code_is_a_variant_of_its_own(lab, kilnlm, work):
    lab.run("old", seed=1)
    replace(work / "my_helper.py", "1", "2")
    lab.run("new", seed=2)
    for command in commands(lab, kilnlm, allow_changed_plugins=True).values():
        command(0)
    assert lab.column("lr") == [0.01, 0.01, 0.02, 0.02]
    lab.run()
    assert len({str(identity(lab, name)) for name in ("a", "old", "new")}) == 3
    assert len(report_rows(kilnlm, *(lab.out / name for name in ("a", "old", "new")))) == 3


def test_a_run_uses_its_own_copy_of_the_tokenizer(lab, kilnlm, work):
    import transformers

    ids, scores = library.load(lab.out / "a", plugins="idea.py")[1].encode("The Cat"), commands(lab, kilnlm)["eval"](0)
    write_tokenizer(work / "pieces", lower_case=True)
    now = commands(lab, kilnlm)
    assert now["load"](0)[1].encode("The Cat") == ids and now["eval"](0) == scores
    now["export"](0)
    assert transformers.AutoTokenizer.from_pretrained(lab.root / "out")("The Cat").input_ids == ids
    lab.run("b", tokenizer=None, resume=True, resume_exp_name="a")
    lab.run(tokenizer=None)
    lab.assert_identical("b", "a", first_step=3)

    shutil.rmtree(lab.root / "out")
    alone = shutil.copytree(lab.out / "a" / "ckpt_step_2", lab.root / "alone" / "ckpt_step_2")
    for arguments in (["generate", "--prompt=The"], ["export", f"--out={lab.root / 'out'}"], ["eval"]):
        assert "tokenizer" in kilnlm(*arguments, alone, "plugins=idea.py", code=2)


def test_other_validation_that_the_user_names_is_told_apart(lab, kilnlm):
    other = write_tokens(lab.root / "other", random_ids(70, seed=2), 64)
    lab.run(stop_at_step=2, eval_every_steps=2)
    first = identity(lab)["valid"]
    outputs = [kilnlm("eval", lab.out / "a", *one) for one in ([], [f"validset_path={other}"], ["seq_len=2"])]
    assert json.loads(outputs[0])["scored"] == f"valid={first}"
    assert len({json.loads(one)["scored"] for one in outputs}) == 3
    for step in (3, 4):
        lab.run(stop_at_step=step, validset_path=other)
        assert lab.summary()["valid/loss"] is None
    assert lab.summary()["starts"][1]["changes"]["valid checksum"] == [first, identity(lab)["valid"]]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_eval_is_in_the_runs_own_precision(lab, kilnlm, monkeypatch, dtype):
    lab.run(steps_budget=2, dtype=dtype)
    scores = {name: kilnlm("eval", lab.out / "a", f"dtype={name}") for name in ("float32", "bfloat16")}
    for best in (torch.float32, torch.bfloat16):
        monkeypatch.setattr("torch_utils.best_dtype", lambda _, best=best: best)
        assert kilnlm("eval", lab.out / "a") == scores[dtype] and len(set(scores.values())) == 2


def test_weights_ema_selects_the_average(lab, kilnlm):
    (lab.root / "text.txt").write_text(TEXT)
    (lab.root / "held.txt").write_text(TEXT[::-1][:99])
    paths = {"trainset_path": lab.root / "text.txt", "validset_path": lab.root / "held.txt", "tokenizer": "bytes"}
    lab.run(**paths, ema_decay=0.95, save_optim=False)
    run, name = lab.out / "a", "lm_head.weight"
    found = json.loads(kilnlm("eval", run, "weights=ema"))["valid/loss"]
    assert found == close(lab.column("valid/ema_loss")[-1]) and found != close(lab.column("valid/loss")[-1])
    assert torch.equal(library.load(run, weights="ema")[0].state_dict()[name], lab.tensors()[f"ema.{name}"])
    kilnlm("export", run, "weights=ema", f"--out={lab.root / 'out'}")
    exported = safetensors.torch.load_file(lab.root / "out" / "model.safetensors")
    assert torch.equal(exported[name], lab.tensors()[f"ema.{name}"])
    assert kilnlm("generate", run, "--prompt=T", "weights=ema") != kilnlm("generate", run, "--prompt=T")
    for weights in ("last", "ema"):
        kilnlm("eval", run, "--all", f"weights={weights}")
    assert {"eval/loss", "eval/ema_loss"} <= set(json.loads((run / "evals.json").read_text())["rows"][0]["scores"])
    lab.run("b", steps_budget=1)
    assert "holds no average" in kilnlm("eval", lab.out / "b", "weights=ema", code=2)
    assert "weights takes" in kilnlm("eval", run, "weights=best", code=2)


def test_a_start_token_on_one_side_only_is_refused():
    from kilnlm.transfer.load import Source
    from kilnlm.vocabulary import Vocabulary

    source = Source("the model", None, None, Vocabulary("t", 9, 8, "digest", start_id=7), None)
    with pytest.raises(library.UserError, match="start token"):
        source.check_tokenizer_of(Vocabulary("t", 9, 8, "digest"), "the data")


@pytest.mark.parametrize("name", [name for name, key in KEYS.items() if key.title != "execution"])
def test_every_setting_that_decides_a_number_is_part_of_the_identity(name):
    record = Record.new(tiny(), tiny(), DataFacts({"a": 1}, 1, 64, None))
    mappings = {"optim_args": {"x": 1}, "stages": {"step 1": {"seq_len": 8}}}
    other = record.replace(settings=record.settings.replace(**{name: mappings.get(name, "other")}))
    assert list(difference(record.identity, other.identity)) == [name + ".x" * (name == "optim_args")]
    assert fingerprint(record.identity) != fingerprint(other.identity)


def test_the_weights_that_a_run_starts_from_or_learns_from_are_told_apart(lab, kilnlm):
    distilled = {
        "plugins": ROOT / "examples" / "distillation.py",
        "objective": "distillation",
        "teacher": lab.out / "t",
    }
    for seed in (1, 2):
        lab.run("t", seed=seed, steps_budget=2, over_write=True)
        if seed == 2:
            lab.run("student", code=2, steps_budget=4, **distilled)
            lab.run("branch", code=2, steps_budget=4, resume=True, resume_exp_name="student", **distilled)
        lab.run("student", seed=0, steps_budget=4, stop_at_step=2, over_write=True, **distilled)
        lab.run(f"frozen/{seed}", seed=seed, steps_budget=2, **distilled)
        lab.run(f"init/{seed}", seed=seed, steps_budget=2, init_from=lab.out / "t")
    for key in ("frozen", "init"):
        assert identity(lab, f"{key}/1")[key] != identity(lab, f"{key}/2")[key]
        assert len(json.loads(kilnlm("report", lab.out / key, "--json"))["rows"]) == 2


@pytest.fixture
def checkout(lab):
    """A copy of the source to edit, and a function that runs one of its commands."""
    folder = shutil.copytree(ROOT / "kilnlm", lab.root / "checkout" / "kilnlm").parent
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)

    def run(*arguments, code=0):
        result = call(folder / "__main__.py", *arguments, warm=True)
        assert result.returncode == code, result.stderr
        return result.stdout + result.stderr

    run.folder = folder
    return run


def edit_the_model(checkout):
    replace(checkout.folder / "models.py", "F.silu(", "F.gelu(")


def test_kilnlms_own_code_is_part_of_the_identity(lab, kilnlm, checkout):
    lab.write_config(steps_budget=4)
    for name, stop in (("old", None), ("both", 2), ("both too", 2)):
        checkout("train", *lab.arguments(name, stop_at_step=stop, seed=len(name)))
    replace(checkout.folder / "models.py", "the default MLP", "a gated MLP")
    replace(checkout.folder / "kilnlm" / "report" / "curves.py", "MAX_POINTS = 300", "MAX_POINTS = 200")
    checkout("train", *lab.arguments("same", seed=9))
    edit_the_model(checkout)
    checkout("train", *lab.arguments("new", seed=10))
    for name in ("both", "both too"):
        assert "kilnlm's code has changed" in checkout("train", *lab.arguments(name, seed=len(name)))
    output = kilnlm("report", lab.out, "--json")
    assert sorted(row["runs"] for row in json.loads(output)["rows"]) == ["both", "both too", "new", "old same"]
    assert "different versions of kilnlm's code" in kilnlm.err


@pytest.mark.slow
def test_a_study_refuses_to_judge_a_new_idea_against_a_baseline_of_other_code(lab, checkout):
    lab.write_config(steps_budget=4, exp_name="s")
    study = ["compare", "--config", lab.config, "--sizes=1", "--seeds=2", "--tune="]
    checkout(*study, "--idea=optim=sgd")
    edit_the_model(checkout)
    before = snapshot(lab.out)
    assert "kilnlm's own code has changed" in checkout(*study, "--idea=eps=1.0001e-8", code=2)
    assert snapshot(lab.out) == before
    assert "several versions of the code" in checkout(*study, "--idea=eps=1.0001e-8", "allow_changed_plugins=true")
