"""Other people's architectures and tokenizers, against what stock transformers does with them."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, call, open_loaders, random_ids, tiny
from rounding import assert_close, close, in_float64, launch_in_float64

import kilnlm as library
from kilnlm.corpus.shards import open_shards
from kilnlm.inference.decoding import Sampling, generate
from kilnlm.tokenization import BUILT_IN, load_tokenizer
from kilnlm.transfer.stock import stock_tokenizer
from models import construct_model

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 2, "vocab_size": 64, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
BARE = {"optim": "sgd", "beta1": 0, "lr": 1, "weight_decay": 0, "grad_clip": None, "sampler": "sequential"}
BARE |= {"scheduler": None, "steps_budget": 1, "eval": False}
TEXT = {"trainset_path": "demo:train", "validset_path": "demo:valid", "valid_tokens": 256}
slow = pytest.mark.slow


def stock(family, **changes):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SMALL | changes))


def config(lab, family, **changes):
    (lab.root / "model.json").write_text(json.dumps({"model_type": family} | SMALL | changes))
    return lab.root / "model.json"


def overfit(model, rows):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(80):
        sum(model(torch.tensor([row]), labels=torch.tensor([row])).loss for row in rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize(("family", "weight"), [("mixtral", 0.0), ("mixtral", 0.02), ("jetmoe", 0.03)])
@in_float64()
def test_the_balance_loss_has_stocks_weight_and_ignores_filler(lab, family, weight):
    key = "aux_loss_coef" if family == "jetmoe" else "router_aux_loss_coef"
    model = stock(family, num_local_experts=4, num_experts_per_tok=2, output_router_logits=True, **{key: weight})
    model.save_pretrained(lab.root / "start")
    lab.run(init_from=lab.root / "start", batch_size=5, micro_batch_size=4, **BARE)
    ids = torch.tensor(random_ids(645)[:81]).unfold(0, 17, 16)
    for rows in (ids[:3], ids[3:]):
        loss = model(rows[:, :-1], labels=rows[:, :-1], shift_labels=rows[:, 1:].contiguous()).loss
        (loss * len(rows) / 5).backward()
    for name, param in model.named_parameters():
        assert_close(param - lab.tensors()[f"model.lm.{name}"], param.grad)


def test_experts_that_nothing_balances_are_warned_of(lab, capsys):
    ranks = dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8)
    experts = {"n_routed_experts": 8, "moe_intermediate_size": 16, "num_experts_per_tok": 2, "n_group": 1}
    lab.run(model=config(lab, "deepseek_v3", first_k_dense_replace=0, topk_group=1, **ranks, **experts), steps_budget=1)
    assert "nothing balances" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "jetmoe"])
def test_idle_experts_are_those_that_get_no_gradient_from_a_token(lab, family):
    path = config(lab, family, num_local_experts=8, num_experts_per_tok=2, head_dim=16, kv_channels=16)
    model = construct_model(tiny(model=str(path)))
    model.logits(torch.tensor([[5]])).square().sum().backward()
    stacks = [param for name, param in model.named_parameters() if len(param) == 8 and "router" not in name]
    stacks = [stack for stack in stacks if stack.shape != (8, 32) or family == "gpt_oss"]  # Mixtral's router is `gate`.
    assert {int(stack.grad.flatten(1).any(1).sum()) for stack in stacks} <= {0, 2}  # One token's queries get none.
    assert model.idle_params == sum(stack[2:].numel() for stack in stacks) > 0


def test_active_parameters_are_counted_or_null(lab):
    lab.run(model=config(lab, "mixtral", num_local_experts=8, num_experts_per_tok=2), steps_budget=1)
    assert lab.summary()["n_params"] - lab.summary()["n_active_params"] == 6 * 3 * 32 * 64
    parts = {"ffn_config": {"ffn_hidden_size": 32}, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8}, "d_model": 32}
    lab.run("flat", model=config(lab, "dbrx", **parts), steps_budget=1)  # Its experts are rows of one matrix.
    assert lab.summary("flat")["n_active_params"] is None


def test_a_parameter_is_a_matrix_by_its_use(lab):
    settings = {"model": config(lab, "mamba", state_size=16), "steps_budget": 1, "scheduler": None}
    lab.run("decayed", **settings)
    lab.run("plain", weight_decay=0, **settings)
    lab.run("muon", optim="muon", **settings)
    for name, is_matrix in (("A_log", False), ("in_proj.weight", True)):
        key = f"lm.backbone.layers.0.mixer.{name}"
        assert torch.equal(*(lab.tensors(run)[f"model.{key}"] for run in ("decayed", "plain"))) != is_matrix
        assert (f"optim.{key}.momentum_buffer" in lab.tensors("muon")) == is_matrix
    lab.run(plugins=ROOT / "tests" / "plugins" / "odd_layers.py", mixers="raw", optim="muon", steps_budget=1)
    assert {"optim.layers.0.attn.table.exp_avg", "optim.layers.0.attn.matrix.momentum_buffer"} <= set(lab.tensors())


@slow
@in_float64()
def test_parts_that_text_never_reaches_are_left_alone_on_two_ranks(lab):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    parts = {"text_config": SMALL | {"head_dim": 16}, "vision_config": vision | {"image_size": 16, "patch_size": 8}}
    (lab.root / "g.json").write_text(json.dumps({"model_type": "gemma3", "mm_tokens_per_image": 4} | parts))
    lab.run("one", model=lab.root / "g.json", steps_budget=3, batch_size=4)
    launch_in_float64(lab, ranks=2, model=lab.root / "g.json", steps_budget=3, batch_size=4)
    assert lab.column("train/loss") == close(lab.column("train/loss", "one"))
    assert not [key for key in lab.tensors() if key.startswith("optim.") and "vision" in key]


BAMBA = {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
PHI3 = {"max_position_embeddings": 64, "original_max_position_embeddings": 16, "rope_parameters": LONGROPE}


@pytest.mark.parametrize(("family", "changes"), [("bamba", BAMBA), ("phi3", PHI3)])
def test_decoding_equals_running_the_whole_text(lab, family, changes):
    path = config(lab, family, num_hidden_layers=2, initializer_range=0.3, **changes)
    model, prompts = construct_model(tiny(model=str(path), seq_len=64)), random_ids(24).reshape(3, 8).tolist()
    rows = [list(prompt) for prompt in prompts]
    for number, id in generate(model, dict(enumerate(prompts)), Sampling(24, 64)):
        assert id == model.lm(torch.tensor([rows[number]]), use_cache=False).logits[0, -1].argmax()
        rows[number].append(id)


def test_a_short_prompt_does_not_make_long_ones_go_token_by_token(monkeypatch):
    model, calls = construct_model(tiny(seq_len=512)), []
    model.embed_tokens.register_forward_hook(lambda *_: calls.append(1))
    assert len(list(generate(model, {0: [1] * 400, 1: [2], 2: [3] * 400}, Sampling(4, 64)))) == 12 and len(calls) < 30


def test_a_model_whose_kernels_cannot_run_is_one_line(lab, monkeypatch, capsys):
    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaRMSNorm, "forward", lambda *_: 1 / 0)
    lab.run(code=2, model=config(lab, "llama"))
    assert "this llama fails on four tokens on the cpu" in capsys.readouterr().err


def test_a_chat_model_keeps_its_start_token_template_and_stops(lab, kilnlm):
    backend = stock_tokenizer(BUILT_IN["bytes"]).backend_tokenizer
    backend.add_special_tokens(["<s>", "<|end|>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    special = {
        "bos_token": "<s>",
        "eos_token": "<|endoftext|>",
        "pad_token": "<|end|>",
        "chat_template": "{{ messages }}",
    }
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(
        source := lab.root / "chat"
    )
    model = stock("llama", vocab_size=259, bos_token_id=257, eos_token_id=256)
    overfit(model, [[257, *b"abc:yes", 258, *b"junk"], [*b"abc:no!", 258, *b"junk"]])
    model.generation_config = transformers.GenerationConfig(eos_token_id=[256, 258], do_sample=True, temperature=0.6)
    model.save_pretrained(source)
    (lab.root / "a.txt").write_text("abc:yes" * 20)
    kilnlm("prepare", lab.root / "a.txt", "--out", lab.root / "t", f"--tokenizer={source}", "--valid_fraction=0")
    assert open_shards(lab.root / "t" / "train").read(0, 3).tolist() == [257, *b"ab"]
    lab.run(init_from=source, trainset_path=lab.root / "t" / "train", eval=False, lr=0, steps_budget=1)
    kilnlm("export", lab.out / "a", "--out", lab.root / "hf")
    assert "warning" not in kilnlm.err
    for path in (source, lab.out / "a", lab.root / "hf"):
        assert kilnlm("generate", path, "--prompt=abc:", "--temperature=0") == "abc:yes\n"
    tokenizer = transformers.AutoTokenizer.from_pretrained(lab.root / "hf")
    assert {key: getattr(tokenizer, key) for key in special} == special and tokenizer("<|end|>").input_ids == [257, 258]
    exported = transformers.AutoModelForCausalLM.from_pretrained(lab.root / "hf")
    assert exported.generation_config.temperature == 0.6
    assert exported.generate(torch.tensor([[257, *b"abc:"]]), max_new_tokens=9)[0, 5:].tolist() == [*b"yes", 258]


@pytest.mark.parametrize("model", ["transformer", "llama"])
def test_an_export_names_its_tokenizers_start_token(lab, kilnlm, model):
    backend = stock_tokenizer(BUILT_IN["bytes"]).backend_tokenizer
    backend.add_special_tokens(["<s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|endoftext|>"
    )
    tokenizer.save_pretrained(lab.root / "t")
    (lab.root / "a.txt").write_text("The kiln was fired. " * 20)
    settings = {"trainset_path": lab.root / "a.txt", "tokenizer": lab.root / "t", "eval": False, "steps_budget": 1}
    lab.run(model=config(lab, model) if model == "llama" else model, **settings)
    kilnlm("export", lab.out / "a", "--out", lab.root / "hf")
    for name in ("config.json", "generation_config.json"):
        written = json.loads((lab.root / "hf" / name).read_text())
        assert (written["bos_token_id"], written["eos_token_id"]) == (257, 256)


def byte_fallback(folder, pieces):
    vocabulary = {piece: id for id, piece in enumerate([f"<0x{byte:02X}>" for byte in range(256)] + [*pieces, "</s>"])}
    backend, decoders = (
        tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True)),
        tokenizers.decoders,
    )
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return load_tokenizer(str(folder))


def test_a_cut_inside_a_character_costs_only_that_character(lab, kilnlm):
    row = byte_fallback(lab.root / "m", "▁abc").encode("a東京大阪 abc").tolist()
    overfit(stock("llama", vocab_size=261, eos_token_id=260), [row]).save_pretrained(lab.root / "m")
    for prompt, count, expected in (("a東京", 6, "大阪"), ("a", 7, "東京\ufffd")):
        (lab.root / "in.jsonl").write_text(json.dumps({"prompt": prompt}))
        found = kilnlm("generate", lab.root / "m", "--input", lab.root / "in.jsonl", f"--max_new_tokens={count}")
        assert json.loads(found)["completion"] == expected
    stock_tokenizer(BUILT_IN["bytes"]).save_pretrained(lab.root / "bytes")
    assert load_tokenizer(str(lab.root / "bytes")).to_bytes(list(cut := "é 東".encode()[1:-1])) == cut


@pytest.mark.parametrize(("text", "pieces"), [("東京大阪" * 250, "▁abc"), ("a " * 1500, "abc")], ids=["cut", "space"])
def test_held_out_bytes_are_counted_exactly(lab, kilnlm, text, pieces):
    byte_fallback(lab.root / "m", pieces)
    (lab.root / "a.txt").write_text(text, "utf-8")
    kilnlm(
        "prepare", lab.root / "a.txt", "--out", lab.root / "t", f"--tokenizer={lab.root / 'm'}", "--valid_fraction=0.1"
    )
    assert open_shards(lab.root / "t" / "valid").n_bytes == 299


@slow
def test_an_export_whose_tokenizer_would_give_other_ids_must_be_named(lab, kilnlm):
    (lab.root / "a.txt").write_text("In 2024 the kiln was fired. " * 20)
    settings = {"trainset_path": lab.root / "a.txt", "tokenizer": "distilbert/distilgpt2", "eval": False}
    for family in ("qwen2", "llama"):
        lab.run(family, model=config(lab, family), steps_budget=1, **settings)
    refusal = kilnlm("export", lab.out / "qwen2", "--out", lab.root / "qwen2", code=2)
    assert "not those of training" in refusal and not (lab.root / "qwen2").exists()
    kilnlm("export", lab.out / "qwen2", "--out", lab.root / "qwen2", "--architecture=qwen2")
    kilnlm("export", lab.out / "llama", "--out", lab.root / "llama")
    ids = [818, 48609]
    assert transformers.AutoTokenizer.from_pretrained(lab.root / "llama")("In 2024").input_ids == ids
    assert transformers.AutoTokenizer.from_pretrained(lab.root / "qwen2")("In 2024").input_ids != ids
    assert transformers.PreTrainedTokenizerFast.from_pretrained(lab.root / "qwen2")("In 2024").input_ids == ids


def test_an_export_describes_its_weights_and_follows_the_umask(lab, kilnlm):
    lab.run(model=config(lab, "llama", quantization_config={"quant_method": "fp8"}), steps_budget=1, **TEXT)
    before = os.umask(0o022)
    try:
        kilnlm("export", lab.out / "a", "--out", lab.root / "hf")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in (lab.root / "hf").iterdir()} == {0o644}
    transformers.AutoModelForCausalLM.from_pretrained(lab.root / "hf")


@pytest.mark.parametrize(("mlp", "qk_norm", "family"), [("mlp", False, "arcee"), ("mlp_relu_sq", True, "apertus")])
def test_an_export_that_only_transformers_computes_rightly_must_be_named(lab, kilnlm, mlp, qk_norm, family):
    lab.run(mlp_class=mlp, qk_norm=qk_norm, steps_budget=1)
    command = ["export", lab.out / "a", "--out", lab.root / "hf"]
    assert f"give --architecture {family}" in kilnlm(*command, code=2) and "llama.cpp" in kilnlm.err
    assert f"only be exported as {family}" in kilnlm(*command, "--architecture=llama", code=2)
    assert not (lab.root / "hf").exists()
    kilnlm(*command, f"--architecture={family.title()}")
    assert transformers.AutoConfig.from_pretrained(lab.root / "hf").model_type == family


@in_float64()
def test_a_saved_head_wins_over_a_config_that_calls_it_tied(lab, kilnlm):
    (model := stock("llama", tie_word_embeddings=False)).save_pretrained(lab.root / "m")
    path = lab.root / "m" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    ids = torch.tensor(random_ids(70, seed=1)[None, :17])
    expected = close(model(ids, labels=ids).loss.item())
    data = [f"validset_path={lab.root / 'valid'}", "valid_tokens=16", "seq_len=16", "dtype=float32"]
    assert json.loads(kilnlm("eval", lab.root / "m", *data))["valid/loss"] == expected and "untied" in kilnlm.err
    lab.run(init_from=lab.root / "m", lr=0, steps_budget=1, valid_tokens=16)
    assert lab.summary()["valid/loss"] == expected


def test_the_closing_sample_comes_from_the_averaged_weights(lab, kilnlm, capsys):
    pytest.importorskip("schedulefree")
    lab.run(optim="sfo_adamw", lr=0.03, scheduler=None, steps_budget=40, sample_tokens=60, **TEXT)
    sample = capsys.readouterr().out
    first = chr(open_loaders(tiny(257, **TEXT))[0].datasets.train[0].read(0, 1)[0])
    text = kilnlm("generate", lab.out / "a", f"--prompt={first}", "--temperature=0.7", "--max_new_tokens=60")
    assert len(text) > 30 and text.strip() in sample


IN_STOCK = """
import sys
from importlib.metadata import version
if version("transformers") == "5.0.0":
    sys.modules["kernels"] = None  # It is optional, and this release fails to import with a later one.
import json, torch, transformers
found = {}
for folder in sys.argv[2:]:
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder)(sys.argv[1]).input_ids])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    found[folder] = ids[0].tolist(), model(ids, labels=ids).loss.item()
print(json.dumps([transformers.__version__, found]))
"""
FAMILIES = {
    "llama": {},
    "qwen3": {"qk_norm": True},
    "arcee": {"mlp_class": "mlp_relu_sq"},
    "apertus": {"mlp_class": "mlp", "qk_norm": True},
    "stablelm": {"rms_norm": False},
    "ministral": {"mixers": "window", "attention_window": 8},
    "mixtral": {"mlp_class": "moe", "n_experts": 4, "expert_width": 32},
    "qwen3_moe": {"mlp_class": "moe", "n_experts": 4, "expert_width": 32, "qk_norm": True},
    "gpt_neox": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}},
}


@slow
def test_each_family_gives_our_loss_and_ids_in_transformers_4_and_5(lab, kilnlm):
    releases = {"4.57.1": "huggingface_hub<1", "5.0.0": "huggingface_hub<2"}
    for version, hub in releases.items():
        packages = [f"transformers=={version}", hub, "tokenizers==0.22.*", "requests", "httpx"]
        options = ["-q", "--no-deps", "--no-compile", "--target", lab.root / version]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], check=True)
    text, expected = "The class of an object: é 東, 12.", {}
    for name, changes in FAMILIES.items():
        changes = {"model": config(lab, name, **changes)} if name == "gpt_neox" else changes
        lab.run(name, d_model=32, seq_len=48, steps_budget=40, **TEXT, **changes)
        kilnlm("export", lab.out / name, "--out", lab.root / name, f"--architecture={name}")
        model, tokenizer = library.load(lab.out / name)
        ids = torch.tensor(tokenizer.encode(text))
        loss = F.cross_entropy(model.logits(ids[None, :-1])[0], ids[1:]).item()
        expected[str(lab.root / name)] = [ids.tolist(), close(loss)]
    for version in (*releases, transformers.__version__):  # The installed one has no folder.
        result = call("-c", IN_STOCK, text, *expected, env=os.environ | {"PYTHONPATH": str(lab.root / version)})
        assert result.returncode == 0, result.stderr
        found = json.loads(result.stdout)
        assert found[0] == version and found[1] == expected
