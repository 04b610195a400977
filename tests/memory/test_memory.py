import gzip
import json
import shutil

import pytest
import torch
from helpers import ROOT, Lab, shared_file, snapshot
from rounding import assert_close, close, in_float64

import train
from kilnlm.cli import run_command
from kilnlm.commands import memory as command
from kilnlm.config import read_sweep
from kilnlm.memory import baselines
from kilnlm.memory.bank import add_documents, read_bank
from kilnlm.memory.base import FrozenBase
from kilnlm.memory.model import Episode, MemoryModel
from kilnlm.memory.records import Document, read_documents
from kilnlm.memory.training import MemoryData
from kilnlm.messages import UserError

pytest.importorskip("transformers")
from memory_facts import write_parts

SHORT = {"steps_budget": 6, "warmup_steps": 0, "memory_slots": 3, "backprop_dropout": 0.5, "batch_size": 3}
SHORT |= {"sampler": "random"}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("facts")
    settings = write_parts(folder)
    lines = (folder / "train.jsonl").read_text().splitlines(keepends=True)
    for name, count in (("few", 80), ("fewer", 20)):
        (folder / f"{name}.jsonl").write_text("".join(lines[:count]))
    return folder, settings


@pytest.fixture
def lab(parts, tmp_path):
    lab, (folder, settings) = Lab(tmp_path), parts
    data = {"trainset_path": str(folder / "few.jsonl"), "validset_path": str(folder / "fewer.jsonl")}
    lab.config.write_text(json.dumps(settings | SHORT | data | {"out_dir": str(lab.out), "device": "cpu"}))
    return lab


@pytest.fixture
def model(lab):
    return MemoryModel(read_sweep(str(lab.config), []).job()).eval()


@pytest.fixture
def memory(capsys):
    def memory(*arguments, code=0):
        capsys.readouterr()
        assert run_command(command.main, list(map(str, arguments))) == code
        return capsys.readouterr()[bool(code)]

    return memory


@pytest.mark.slow
def test_it_answers_from_unseen_documents_only_with_the_right_bank(parts, memory):
    folder, settings = parts
    (folder / "memory.yaml").write_text(json.dumps(settings))
    train.main([f"--config={folder / 'memory.yaml'}"])
    last = json.loads((folder / "memory" / "metrics.jsonl").read_text().splitlines()[-1])
    print(last)
    assert last["valid/exact_match"] >= 0.8 and last["valid/exact_match_wrong_bank"] < 0.2
    seen, unseen = ({one.text for one in read_documents(str(folder / name))} for name in ("train.jsonl", "valid.jsonl"))
    assert not seen & unseen

    lines = (folder / "valid.jsonl").read_text().splitlines(keepends=True)
    for name, part in (("right", lines[:8]), ("wrong", lines[8:16])):
        (folder / f"{name}.jsonl").write_text("".join(part))
        memory("add", folder / "memory", "--bank", folder / name, "--input", folder / f"{name}.jsonl")
    banks = ["--bank", folder / "right", "--wrong_bank", folder / "wrong"]
    found = json.loads(memory("eval", folder / "memory", *banks, "--input", folder / "right.jsonl"))
    assert found["exact_match"] >= 0.75 and found["exact_match_wrong_bank"] <= 0.375


def test_the_base_never_changes_and_is_not_saved(lab, model, monkeypatch):
    engines, facts = [], train.model_facts
    monkeypatch.setattr(train, "model_facts", lambda engine: engines.append(engine) or facts(engine))
    lab.run(weight_decay=0.5)
    torch.testing.assert_close(engines[0].model.base.lm.state_dict(), model.base.lm.state_dict(), rtol=0, atol=0)
    saved = {key: tensor for key, tensor in lab.tensors().items() if key.startswith("model.")}
    assert sum(map(torch.numel, saved.values())) == lab.summary()["n_trainable_params"] < lab.summary()["n_params"]
    assert not torch.equal(saved["model.document_encoder.skip.weight"], model.document_encoder.skip.weight)


@in_float64()
@pytest.mark.slow
def test_resume_is_exact_and_the_split_of_a_batch_changes_nothing(lab):
    lab.run("straight")
    lab.run(stop_at_step=3)
    lab.config = lab.out / "a" / "config.yaml"
    lab.run(stop_at_step=None)
    lab.assert_identical("a", "straight")
    lab.run("split", stop_at_step=None, micro_batch_size=1)
    assert lab.column("train/loss", "split") == close(lab.column("train/loss"))
    assert lab.column("grad_norm", "split")[0] == close(lab.column("grad_norm")[0])


@pytest.mark.slow
def test_two_ranks_match_one(lab):
    lab.run("one", optim="sgd")
    lab.launch(ranks=2, optim="sgd", micro_batch_size=1, torch_compile=True)
    for key in ("train/loss", "valid/loss", "valid/loss_wrong_bank", "valid/f1"):
        assert lab.column(key) == close(lab.column(key, "one"))


def test_training_draws_from_all_documents_and_a_branch_grows_the_bank(lab, parts, monkeypatch):
    banks, episode = [], MemoryData._episode
    monkeypatch.setattr(MemoryData, "_episode", lambda *a: banks.append(list(map(id, a[1]))) or episode(*a))
    kept = read_documents(str(parts[0] / "few.jsonl"))
    monkeypatch.setattr("kilnlm.memory.training.read_documents", lambda _: kept)
    common = {"eval": False, "scheduler": None, "cooldown_steps": None, "batch_size": 20, "steps_budget": 2}
    for name, sampler, distinct in (("a", "random", 40), ("b", "sequential", 20)):
        banks.clear()
        lab.run(name, bank_size=4, sampler=sampler, **common)
        assert len(set(map(frozenset, banks))) == distinct and len({one for bank in banks[:20] for one in bank}) == 80
    banks.clear()
    lab.run("c", bank_size=8, resume=True, resume_exp_name="a", **common | {"steps_budget": 3})
    assert list(map(len, banks)) == [8] * 20


def test_data_of_one_article_has_no_control(lab, parts, capsys):
    lines = (parts[0] / "fewer.jsonl").read_text().splitlines()
    (path := lab.root / "one.jsonl").write_text("".join(json.dumps(json.loads(x) | {"Title": 7}) + "\n" for x in lines))
    lab.run(trainset_path=path, validset_path=path, steps_budget=1)
    assert "no wrong-bank control" in capsys.readouterr().err and not lab.column("valid/f1_wrong_bank")
    lab.run("b", validset_path=path, steps_budget=1)  # The training documents are other articles.
    assert len(lab.column("valid/f1_wrong_bank", "b")) == 1


def test_baselines_get_the_right_prompts(lab, memory, monkeypatch):
    lab.run(steps_budget=1, eval=False)
    records = [("Ada: red", "Ada"), ("Bo: tan", "Bo"), ("of", "a")]
    lines = (json.dumps({"context": text, "question": asked, "answer": text[-3:]}) for text, asked in records)
    (path := lab.root / "facts.jsonl").write_text("\n".join(lines))
    prompts, common = [], [lab.out / "a", "--bank", lab.root / "bank", "--input", path]
    monkeypatch.setattr("kilnlm.memory.baselines.MAX_ANSWER_TOKENS", 2)
    monkeypatch.setattr("kilnlm.memory.baselines.PROMPT", "{}?")
    # This base repeats the end of its prompt's first line.
    monkeypatch.setattr(
        FrozenBase, "first_line", lambda _, ids: prompts.append(bytes(ids).decode()) or prompts[-1].split("\n")[0][-3:]
    )
    memory("add", *common)
    found = json.loads(memory("eval", *common, "--baselines"))["baselines"]
    alone, own = ["Ada?", "Bo?", "a?"], [f"{text}\n{asked}?" for text, asked in records]
    assert prompts == [*alone, *own, *(f"Ada: red\nBo: tan\nof\n{asked}" for asked in alone), *own, *alone]
    assert [one["exact_match"] for one in found.values()][1:] == pytest.approx([0, 1, 1 / 3, 1, 0])
    assert [one["bytes_per_document"] for one in found.values()][:3] == pytest.approx([3 * 64 * 4, 0, 17 / 3])
    path.write_text('{"question": "Ada", "answer": "red"}')
    assert "'context' is missing" in memory("eval", *common, "--baselines", code=2)


def test_finetuning_teaches_a_copy_of_the_base(model, monkeypatch):
    monkeypatch.setattr("kilnlm.memory.baselines.PROMPT", "{}")
    before = {name: value.clone() for name, value in model.base.lm.state_dict().items()}
    answer, _ = baselines.finetuned(model, ["Zed owns kiwis\nno", "Max eats figs\nno"], 3e-3, 80)
    assert [answer(question, "") for question in ("Zed owns", "Max eats")] == ["kiwis", "figs"]
    assert baselines.ask(model, model.base, "Zed owns") != "kiwis"
    torch.testing.assert_close(model.base.lm.state_dict(), before, rtol=0, atol=0)


def test_another_base_is_noticed_and_a_moved_one_is_fine(lab, parts, capsys):
    lab.run(stop_at_step=2)
    other = Lab(lab.root / "other")
    other.run(trainset_path="demo:train", eval=False, seq_len=32, steps_budget=1)
    lab.run(code=2, base=other.out / "a")
    assert "the model's base (was" in capsys.readouterr().err
    lab.run(base=shutil.copytree(parts[0] / "base", lab.root / "moved"))


@torch.no_grad()
@in_float64()
def test_order_does_not_matter_and_every_document_does(model):
    model.double()
    torch.manual_seed(0)
    slots, bank = torch.randn(2, 3, 64), torch.randn(1, 11, 3, 64)
    assert_close(model.aggregate(slots, bank[:, torch.randperm(11)]), model.aggregate(slots, bank))
    assert_close(model.aggregate(slots[:1], bank, 3), model.aggregate(slots, bank, 3)[:1])
    with torch.enable_grad():
        (grad,) = torch.autograd.grad(model.aggregate(slots, bank.requires_grad_(), 3).square().sum(), bank)
    assert grad.flatten(2).any(-1).all()


@in_float64()
def test_backprop_dropout_changes_the_gradient_alone(model):
    model.double()
    texts = [model.encoder_ids(text) for text in ("Ada likes red on Monday", "Bo likes tan")]
    losses = [model([Episode(texts, n, [texts[0][:2]], [list(b"Ada likes")], [[*b" red", 256]])]) for n in (2, 1)]
    assert_close(*losses)
    grads = [torch.autograd.grad(loss, model.document_encoder.t5.shared.weight)[0] for loss in losses]
    assert [bool(grad[texts[1][0]].any()) for grad in grads] == [True, False]


@torch.no_grad()
@in_float64()
def test_a_prefix_acts_as_the_keys_and_values_of_real_tokens(model):
    model.double()
    ids = torch.tensor([list(b"red: Ada likes")])
    layers = model.base.lm(ids[:, :2], use_cache=True)[model.base._cache_name].layers
    prefix = torch.cat([part.transpose(1, 2).flatten(2) for one in layers for part in (one.keys, one.values)], dim=1)
    steered = model.base.logits(ids[:, 2:], model.base.cache(prefix), 0)
    assert_close(steered, model.base.lm(ids).logits[0, 2:])


def test_a_bank_of_two_adds_equals_one_built_at_once(lab, parts, memory, monkeypatch):
    lab.run(save_every_steps=3)
    run, few, fewer = lab.out / "a", parts[0] / "few.jsonl", parts[0] / "fewer.jsonl"
    count = len({one.text for one in read_documents(str(few))})
    memory("add", run, "--bank", lab.root / "once", "--input", few)
    memory("add", run, "--bank", lab.root / "twice", "--input", fewer)
    assert f"holds {count}\n" in memory("add", run, "--bank", lab.root / "twice", "--input", few)
    assert "added 0 new" in memory("add", run, "--bank", lab.root / "twice", "--input", fewer)
    maker = json.loads((lab.root / "once" / "bank.json").read_text())["checkpoint"]
    assert torch.equal(read_bank(lab.root / "once", maker), read_bank(lab.root / "twice", maker))
    seen, answer = [], MemoryModel.answer
    monkeypatch.setattr(MemoryModel, "answer", lambda *a: seen.append((*a, answer(*a))) or seen[-1][-1])
    printed = memory("ask", run, "--bank", lab.root / "twice", "--question= Ada likes ")
    ((trained, questions, bank, _, answers),) = seen
    assert (questions, printed) == (["Ada likes"], f"{answers[0]}\n") and answers[0]
    assert torch.equal(bank, read_bank(lab.root / "once", maker))
    saved = {key.removeprefix("model."): value for key, value in lab.tensors().items() if key.startswith("model.")}
    torch.testing.assert_close({key: trained.state_dict()[key] for key in saved}, saved, rtol=0, atol=0)
    assert "another checkpoint" in memory(
        "ask", run / "ckpt_step_3", "--bank", lab.root / "once", "--question=x", code=2
    )


def test_a_failed_add_leaves_the_bank_as_it_was(tmp_path, monkeypatch):
    def encode(texts):
        return torch.tensor([[[len(text)]] for text in texts])

    add_documents(tmp_path, "maker", ["a"], encode)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("kilnlm.files.write_json", lambda *_: 1 / 0)
        add_documents(tmp_path, "maker", ["bb"], encode)
    assert read_bank(tmp_path, "maker").flatten().tolist() == [1]
    add_documents(tmp_path, "maker", ["ccc", "a"], encode)
    assert read_bank(tmp_path, "maker").flatten().tolist() == [1, 3]
    (tmp_path / "part_000001.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match="damaged"):
        read_bank(tmp_path, "maker")


def test_a_bank_of_format_version_1_still_opens():
    """Never regenerate this fixture."""
    assert read_bank(ROOT / "tests" / "fixtures" / "v1" / "bank", "maker").tolist() == [[[1.0, 2.0]], [[3.0, 4.0]]]


def test_truncation_is_reported_and_pretraining_keys_are_refused(lab, capsys):
    lab.run(document_tokens=4, steps_budget=1, eval=False)
    assert "truncated: 80 documents" in capsys.readouterr().err
    before = snapshot(lab.out)
    lab.run("b", code=2, parallel="fsdp")
    assert "can't take parallel" in capsys.readouterr().err and snapshot(lab.out) == before


def test_every_layout_gives_the_same_documents(tmp_path):
    pairs = [{"question": "Who?", "answers": ["Zoë", "she"]}, {"question": "When?", "answers": ["1999"]}]
    lines = "\r\n\r\n".join(json.dumps({"Context": "Zoë, 1999"} | pair, ensure_ascii=False) for pair in pairs)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode("utf-8-sig")))
    qas = [pair | {"answers": [{"text": text} for text in pair["answers"]]} for pair in pairs]
    (tmp_path / "b.json").write_text(
        json.dumps({"data": [{"paragraphs": [{"context": "Zoë, 1999", "qas": qas}]}]}, indent=1)
    )
    expected = [Document("Zoë, 1999", [("Who?", ["Zoë", "she"]), ("When?", ["1999"])])]
    assert [read_documents(str(path)) for path in tmp_path.iterdir()] == [expected, expected]


def test_squads_own_layout():
    assert sum(len(one.questions) for one in read_documents(str(shared_file("xquad.en.json")))) == 1190


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"context": "c", "question": "q", "answers": []}', "'answers' is missing"),
        (b"{", "not valid JSON"),
        (b"\xe9", "UTF-8"),
    ],
)
def test_a_malformed_record_is_named(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"context": "c", "question": "q", "answers": "a"}\n' + line)
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        read_documents(str(tmp_path / "a.jsonl"))
