"""export, eval and generate, against plain transformers."""

import json
import math

import pytest
import torch
from helpers import ROOT, Lab, call, random_ids, shared_file, snapshot, tiny
from rounding import assert_close, close, in_float64

from kilnlm.config import PRESETS, read_sweep
from kilnlm.corpus.shards import open_shards
from kilnlm.inference.decoding import Sampling, generate
from kilnlm.inference.scores import score
from kilnlm.tokenization import BUILT_IN, load_tokenizer
from kilnlm.transfer.families import FAMILIES
from kilnlm.transfer.load import open_with_values
from kilnlm.transfer.stock import stock_tokenizer
from models import construct_model

transformers = pytest.importorskip("transformers")
IDS = torch.tensor(random_ids(32)).view(2, 16)
TEXT = " Zwölf  € 日本語,\r\n\ttabs\0 and <|endoftext|> spelt out. "


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A byte-level run, and its export."""
    lab = Lab(tmp_path_factory.mktemp("demo"))
    paths = {"trainset_path": "demo:train", "validset_path": "demo:valid", "valid_tokens": 2000}
    lab.run(seq_len=48, d_model=32, n_kv_heads=1, qk_norm=True, steps_budget=150, vocab_size=264, **paths)
    assert call(ROOT, "export", lab.out / "a", "--out", lab.root / "hf", warm=True).returncode == 0
    return lab.out / "a", lab.root / "hf"


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"qk_norm": True, "tie_embeddings": True, "mup_base_width": 8, "mup_input_mult": 3, "mup_output_mult": 2},
        {"mlp_class": "mlp_relu_sq", "mup_base_width": 8, "mup_input_mult": 3},
        {"mlp_class": "mlp", "qk_norm": True},
        {"rms_norm": False},
    ],
)
@in_float64()
def test_trained_weights_give_the_same_logits_in_stock_transformers(lab, kilnlm, changes):
    lab.run(d_model=32, n_heads=4, n_kv_heads=2, n_layers=2, rope_theta=50, lr=0.05, **changes)
    named = ["--architecture=apertus"] if changes.get("mlp_class") == "mlp" else []
    kilnlm("export", lab.out / "a" / "ckpt_step_20", "--out", lab.root / "hf", *named)
    stock = transformers.AutoModelForCausalLM.from_pretrained(lab.root / "hf")
    ours = open_with_values(str(lab.out / "a"), {}).load()
    assert_close(stock(IDS).logits, ours.logits(IDS))
    assert (stock.lm_head.weight is stock.model.embed_tokens.weight) == ("tie_embeddings" in changes)
    lab.run("back", init_from=lab.root / "hf", lr=0, steps_budget=1)
    assert lab.summary("back")["valid/loss"] == close(lab.summary()["valid/loss"])
    assert lab.summary("back")["n_params"] == stock.num_parameters()


@pytest.mark.parametrize(("weight", "coefficient"), [(0, 0), (0.1, 0.05)])
@in_float64()
def test_an_export_balances_its_experts_as_the_run_did(lab, kilnlm, weight, coefficient):
    lab.run(mlp_class="moe", experts_per_token=2, balance_weight=weight, steps_budget=1)
    kilnlm("export", lab.out / "a", "--out", lab.root / "hf")
    stock = transformers.AutoModelForCausalLM.from_pretrained(lab.root / "hf")
    assert stock.config.router_aux_loss_coef == coefficient
    model = open_with_values(str(lab.out / "a"), {}).load().train()
    model.hidden_states(context := model.new_context(IDS[:1]))
    ours = next(metric.values for metric in context.metrics if metric.name == "expert_balance")
    assert_close(coefficient * stock(IDS[:1], output_router_logits=True).aux_loss, weight * ours[0])


def test_no_tokenizer_loads_from_an_export_that_has_none(lab, kilnlm):
    lab.run(qk_norm=True, steps_budget=1)
    kilnlm("export", lab.out / "a", "--out", lab.root / "hf")
    assert "no tokenizer was written" in kilnlm.err
    with pytest.raises(ValueError, match="tokenizer"):
        transformers.AutoTokenizer.from_pretrained(lab.root / "hf")


def test_export_refuses_by_name_and_overwrites_nothing(lab, kilnlm):
    lab.run(rms_norm=False, qk_norm=True, steps_budget=1)
    assert "rms_norm=false with qk_norm=true" in kilnlm("export", lab.out / "a", "--out", lab.root / "hf", code=2)
    assert "not empty" in kilnlm("export", lab.out / "a", "--out", lab.out, code=2)


@pytest.mark.parametrize("preset", [path.stem for path in PRESETS.glob("*.yaml")])
def test_every_preset_but_the_fastest_has_a_stock_architecture(preset):
    cfg = read_sweep(preset, []).job(0)
    assert (cfg.rms_norm, cfg.mlp_class == "glu", cfg.qk_norm) in FAMILIES
    assert not cfg.addons or preset.startswith("race") or preset.endswith("_fast")


@pytest.mark.parametrize("name", ["bytes", "gpt2"])
@pytest.mark.parametrize("family", FAMILIES.values())
def test_the_exported_tokenizer_gives_the_shards_ids(tmp_path, name, family):
    stock_tokenizer(BUILT_IN[name]).save_pretrained(tmp_path)
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert stock(TEXT).input_ids == load_tokenizer(name).encode(TEXT).tolist()
    assert (stock.decode(stock(TEXT).input_ids), stock.eos_token_id) == (TEXT, BUILT_IN[name].eot_id)
    assert load_tokenizer(str(tmp_path)).vocabulary.checksum == name


def test_eval_repeats_the_runs_loss_and_writes_nothing(demo, kilnlm):
    run, export = demo
    before, last = snapshot(run), json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    found = json.loads(kilnlm("eval", run, "dtype=float32"))
    for key in ("valid/loss", "valid/ppl", "valid/bpb"):
        assert found[key] == close(last[key])
    same = ["dtype=float32", "validset_path=demo:valid", "valid_tokens=2000"]
    scored = found.pop("scored")
    for output in (kilnlm("eval", export, *same), call(ROOT, "eval", run, *same, ranks=2).stdout):
        again = json.loads(output)
        assert again.pop("scored") == scored and again == close(found)
    assert snapshot(run) == before
    assert "lr can't be set" in kilnlm("eval", run, "lr=1", code=2)


def test_accuracy(lab, kilnlm):
    lab.run(validset_path=lab.near_copy(), steps_budget=60)
    ids = torch.tensor(open_shards(lab.root / "near_copy").read(0, 641))
    guesses = open_with_values(str(lab.out / "a"), {}).load().logits(ids[:-1].view(40, 16)).argmax(-1)
    found = json.loads(kilnlm("eval", lab.out / "a", "dtype=float32", "valid_tokens=640"))
    assert found["valid/accuracy"] == pytest.approx((guesses.flatten() == ids[1:]).float().mean().item())


@pytest.mark.slow
def test_greedy_text_is_that_of_transformers_alone_and_in_a_batch(demo, kilnlm, tmp_path):
    run, export = demo
    prompts = ["The value of", "", "A", "class definit", "x" * 100]
    lines = [json.dumps({"prompt": prompt, "reference": ["no", "the"]}) for prompt in prompts]
    (tmp_path / "in.jsonl").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    output = kilnlm("generate", run, "--input", tmp_path / "in.jsonl", "--max_new_tokens=30")
    *batch, means = map(json.loads, output.splitlines())
    assert means["n_scored"] == 5 and means["rouge_l"] == pytest.approx(sum(row["rouge_l"] for row in batch) / 5)
    stock = transformers.AutoModelForCausalLM.from_pretrained(export)
    for prompt, row in zip(prompts, batch, strict=True):
        for model in (run, export):
            alone = kilnlm("generate", model, f"--prompt={prompt}", "--max_new_tokens=30", "--temperature=0")
            assert alone == prompt + row["completion"] + "\n"
        if len(prompt) < 18:
            ids = stock.generate(torch.tensor([list(prompt.encode()) or [256]]), max_new_tokens=30, do_sample=False)
            assert bytes(ids[0, -30:].tolist()).decode() == row["completion"]


@in_float64()
def test_the_cache_changes_nothing_also_past_the_context():
    model = construct_model(tiny(n_layers=2, n_kv_heads=1))
    for param in model.parameters():
        param.data += 0.5 * torch.randn(param.shape, generator=torch.Generator().manual_seed(0))
    row = [1, 2, 3]
    for _, id in generate(model, {0: row.copy()}, Sampling(40, 64)):
        start = 8 * max(math.ceil((len(row) - 16) / 8), 0)
        assert id == model.logits(torch.tensor([row[start:]]))[0, -1].argmax()
        row.append(id)
    assert len(row) == 43
    stop = next(id for id in row[4:] if id != row[3])
    assert [id for _, id in generate(model, {0: row[:3]}, Sampling(40, 64, stop_id=stop))] == row[
        3 : row.index(stop, 3)
    ]


def test_a_seed_repeats_a_sample(demo, kilnlm):
    one, again, other = (kilnlm("generate", demo[0], "--prompt=The", f"--seed={seed}") for seed in (1, 1, 2))
    assert one == again != other


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [0.2, 0.5, 0.3]),
        ({"top_k": 2}, [0, 5 / 8, 3 / 8]),
        ({"top_p": 0.6}, [0, 5 / 8, 3 / 8]),
        ({"top_p": 0.4}, [0, 1, 0]),
    ],
)
def test_sampling_frequencies(changes, expected):
    how, generator = Sampling(1, 3, temperature=2, **changes), torch.Generator().manual_seed(0)
    draws = [how.choose(2 * torch.tensor([0.2, 0.5, 0.3, 9]).log(), generator) for _ in range(2000)]
    assert [draws.count(id) / 2000 for id in range(3)] == pytest.approx(expected, abs=0.03)


def test_scores():
    assert score("The  Eiffel tower!", ["Paris", "eiffel Tower"]) == {"exact_match": 1, "f1": 1, "rouge_l": 0.8}
    # The example in Lin's paper.
    assert score("the gunman kill police", ["police killed the gunman"])["rouge_l"] == 0.5
    assert score("red car", ["red bus stop"]) == {"exact_match": 0, "f1": 0.4, "rouge_l": 0.4}


@pytest.mark.parametrize(
    ("line", "message"),
    [(b'{"text": "a"}', "no field 'prompt'"), (b"{", "not valid JSON"), (b'"\xe9"', "not valid UTF-8")],
)
def test_a_bad_prompt_file_is_named(kilnlm, tmp_path, line, message):
    (tmp_path / "in.jsonl").write_bytes(b'{"prompt": "a"}\n' + line)
    assert f"line 2: {message}" in kilnlm("generate", "nothing", "--input", tmp_path / "in.jsonl", code=2)


@pytest.mark.slow
def test_distilgpt2_on_wikitext(kilnlm, tmp_path):
    kilnlm("prepare", shared_file("wikitext2_test.txt"), "--out", tmp_path, "--valid_fraction=0")
    data = [f"validset_path={tmp_path / 'train'}", "valid_tokens=1024", "dtype=float32"]
    found = json.loads(kilnlm("eval", "distilbert/distilgpt2", *data))["valid/loss"]
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    ids = torch.tensor(tokenizer.encode(shared_file("wikitext2_test.txt").read_text("utf-8")[:9000])[:1025])
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")(ids[None, :-1]).logits
    assert found == close(torch.nn.functional.cross_entropy(logits[0], ids[1:]).item()) and found < 4.5


@pytest.mark.slow
def test_distilgpt2_goes_on_learning_and_leaves_again(lab, kilnlm):
    kilnlm("prepare", shared_file("tinyshakespeare.txt"), "--out", lab.root / "tokens")
    data = {"validset_path": lab.root / "tokens" / "valid", "seq_len": 64, "valid_tokens": 512, "dtype": "float32"}
    before = json.loads(kilnlm("eval", "distilbert/distilgpt2", *(f"{k}={v}" for k, v in data.items())))["valid/loss"]
    lab.run(
        init_from="distilbert/distilgpt2", trainset_path=lab.root / "tokens" / "train", lr=1e-4, steps_budget=5, **data
    )
    kilnlm("export", lab.out / "a", "--out", lab.root / "hf")
    rows = torch.tensor(open_shards(data["validset_path"]).read(0, 513)).unfold(0, 65, 64)
    with torch.no_grad():
        plain = transformers.AutoModelForCausalLM.from_pretrained(lab.root / "hf")(rows, labels=rows).loss.item()
    print(f"before {before:.4f}, after {lab.summary()['valid/loss']:.4f}, in transformers {plain:.4f}")
    assert lab.summary()["valid/loss"] == close(plain) and plain < before - 0.2
