"""Hugging Face architectures through the same train.py, and weights to start from."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, call, random_ids, tiny, write_tokens
from rounding import assert_apart, assert_close, close, in_float64, launch_in_float64

from kilnlm.inference.decoding import Sampling, generate
from kilnlm.layers.hf_config import build_config, read_config
from kilnlm.layers.loss import IGNORE
from models import construct_model

transformers = pytest.importorskip("transformers")
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
KV = SMALL | {"num_key_value_heads": 1, "head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.5}
LINEAR = {f"linear_{key}": 8 for key in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
CONFIGS = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "llama": KV,
    "gpt_neox": SMALL,
    "gemma2": KV | {"final_logit_softcapping": 0.5},
    "mamba2": {"hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 16, "n_groups": 1}
    | {"state_size": 8, "chunk_size": 8},
    "qwen3_next": KV
    | EXPERTS
    | LINEAR
    | {"shared_expert_intermediate_size": 16, "layer_types": ["linear_attention", "full_attention"]},
    "bert": SMALL,
}
CAUSAL = [name for name in CONFIGS if name != "bert"]
IDS = torch.tensor(random_ids(34)).view(2, 17)
slow = pytest.mark.slow


def config(folder, family, **changes):
    (path := folder / f"{family}.json").write_text(json.dumps({"model_type": family} | CONFIGS[family] | changes))
    return str(path)


def build(folder, family, **changes):
    return construct_model(tiny(model=config(folder, family, pad_token_id=0), **changes))


@pytest.mark.parametrize("family", CAUSAL)
@in_float64()
def test_the_loss_and_its_gradients_are_transformers_own(tmp_path, family):
    model = build(tmp_path, family).train()
    assert model.applies_head == (family == "gemma2")
    inputs, targets = IDS[:, :-1], IDS[:, 1:].contiguous()
    torch.manual_seed(0)
    ours = model(inputs, targets) / targets.numel()
    torch.manual_seed(0)
    routed = {"output_router_logits": True} if family == "qwen3_next" else {}
    output = model.lm(inputs, use_cache=False, **routed)
    plain = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), targets.flatten())
    assert_close(ours, plain)
    losses = ours, plain + 0.5 * output.get("aux_loss", 0)
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))


@pytest.mark.parametrize("family", ["gpt2", "mamba2", "qwen3_next"])
def test_accumulation_muon_resume_and_cooldown(lab, family):
    settings = {"model": config(lab.root, family), "optim": "muon", "grad_accumulation_steps": 2}
    settings |= {"scheduler": "wsd", "cooldown_steps": 2, "steps_budget": 6}
    lab.run("straight", **settings)
    lab.run(stop_at_step=2, **settings)
    lab.run(stop_at_step=4, activation_checkpointing=True, **settings)
    lab.run(**settings | {"scheduler": "linear_cooldown"}, resume=True, resume_step=4)
    lab.assert_identical("a/cooldown_from_4_for_2", "straight", first_step=5)


@pytest.mark.parametrize(
    ("family", "how"),
    [
        pytest.param("mamba2", {"parallel": "fsdp"}, marks=slow),
        pytest.param("qwen3_next", {"parallel": "ddp"}, marks=slow),
    ],
)
@in_float64()
def test_two_ranks_match_one(lab, family, how):
    settings = {"model": config(lab.root, family, tie_word_embeddings=True), "batch_size": 8, "steps_budget": 5}
    lab.run("one", **settings)
    lab.run(stop_at_step=2, **settings)
    launch_in_float64(lab, ranks=2, **settings, **how)
    assert lab.column("train/loss") == close(lab.column("train/loss", "one"))
    assert_close(lab.tensors(), lab.tensors("one"))


@slow
def test_two_compiled_ranks_match_one(lab):
    settings = {"model": config(lab.root, "llama", tie_word_embeddings=True), "batch_size": 8, "steps_budget": 5}
    lab.run("one", **settings)
    lab.run(stop_at_step=2, **settings)
    lab.launch(ranks=2, parallel="fsdp", torch_compile=True, **settings)
    assert lab.column("train/loss") == close(lab.column("train/loss", "one"))
    assert lab.tensors().keys() == lab.tensors("one").keys()
    lab.run("half", **settings | {"batch_size": 4})
    assert lab.column("train/loss") != close(lab.column("train/loss", "half"))


@pytest.mark.parametrize("tied", [False, True])
def test_a_tied_weight_is_one_tensor_with_one_set_of_moments(lab, tied):
    settings = {"model": config(lab.root, "llama", tie_word_embeddings=tied), "steps_budget": 4}
    lab.run(stop_at_step=2, **settings)
    lab.run(**settings)
    assert sum(tensor.shape == (64, 32) for tensor in lab.tensors().values()) == (3 if tied else 6)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
@in_float64()
def test_masking_keeps_documents_apart(tmp_path, family):
    model = build(tmp_path, family, intra_doc_masking=True)
    packed = model.logits(IDS[:1], torch.tensor([[*range(7), *range(10)]]))
    assert_close(packed[:, 7:], model.logits(IDS[:1, 7:]))
    assert_apart(packed[:, 7:], model.logits(IDS[:1])[:, 7:])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mamba2", {"intra_doc_masking": True}, "can't keep packed documents apart"),
        ("qwen3_next", {"intra_doc_masking": True}, "can't keep packed documents apart"),
        ("bert", {}, "looks ahead"),
        ("gpt2", {"seq_len": 33}, "has 32 positions"),
        ("llama", {"mup_base_width": 8}, "muP is only"),
    ],
)
def test_what_an_architecture_cannot_do_is_refused(lab, capsys, family, changes, message):
    lab.run(code=2, model=config(lab.root, family), **changes)
    assert message in capsys.readouterr().err and not lab.out.exists()


@in_float64()
def test_a_pad_id_that_is_the_end_of_text_is_scored_and_trained(tmp_path):
    model, row = build(tmp_path, "llama"), torch.tensor([[5, 0, 7, 0, 0]])
    loss = model(row, torch.tensor([[0, 7, 0, IGNORE, IGNORE]]))
    assert_close(loss, 3 * model.lm(row[:, :4], labels=row[:, :4]).loss)
    loss.backward()
    assert model.lm.get_input_embeddings().weight.grad[0].any()


@pytest.mark.parametrize("family", CAUSAL)
@in_float64()
def test_generation_with_each_familys_cache(tmp_path, family):
    model, row = build(tmp_path, family), IDS[0, :5].tolist()
    torch.manual_seed(0)
    for param in model.parameters():
        param.data += 0.2 * torch.randn_like(param)
    found = [id for _, id in generate(model, {0: row}, Sampling(8, 64))]
    assert model.logits(torch.tensor([row + found]))[0, 4:-1].argmax(-1).tolist() == found


def test_an_edited_config_is_noticed_and_a_lost_one_is_not_needed(lab, capsys):
    lab.run(model=config(lab.root, "llama"), stop_at_step=2)
    lab.run(model=config(lab.root, "llama", rms_norm_eps=0.1), code=2)
    assert "the model's rms_norm_eps (was" in capsys.readouterr().err
    (lab.root / "llama.json").unlink()
    lab.run(model=lab.root / "llama.json", stop_at_step=4)


def test_pythia_has_its_published_size():
    values = read_config("pythia-160m", tiny()) | {"vocab_size": 50304}
    with torch.device("meta"):
        assert (
            transformers.AutoModelForCausalLM.from_config(build_config(values, tiny())).num_parameters() == 162_322_944
        )


CUSTOM = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()
class Config(transformers.LlamaConfig):
    model_type = "custom"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""
REGISTER = """transformers.AutoConfig.register("custom", Config)
transformers.AutoModelForCausalLM.register(Config, Model)
"""


@slow
@pytest.mark.parametrize("setting", ["trust_remote_code=true", "import_packages=custom"])
def test_outside_code_runs_only_when_the_user_says_so(lab, monkeypatch, setting):
    folder, marker = lab.root / "custom", lab.root / "ran"
    folder.mkdir()
    (folder / "custom.py").write_text(CUSTOM.format(marker=str(marker)) + REGISTER * setting.startswith("import"))
    classes = {"auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}}
    (folder / "config.json").write_text(json.dumps(KV | {"model_type": "custom"} | classes))
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("HF_MODULES_CACHE", str(lab.root / "modules"))
    assert "trust_remote_code=true" in lab.launch(ok=False, model=folder).stderr and not marker.exists()
    lab.launch(model=folder, steps_budget=2, **dict([setting.split("=")]))
    marker.unlink()
    assert call(ROOT, "eval", lab.out / "a").returncode == 2 and not marker.exists()
    assert call(ROOT, "eval", lab.out / "a", setting).returncode == 0 and marker.exists()


def test_init_from_takes_the_weights_alone(lab, capsys):
    lab.run("first", steps_budget=5)
    settings = {"init_from": lab.out / "first", "lr": 0, "steps_budget": 4}
    lab.run(code=2, n_heads=4, **settings)
    assert "set n_heads=2" in capsys.readouterr().err
    lab.run(
        code=2, eval=False, trainset_path=write_tokens(lab.root / "x", random_ids(99), 64, name="other"), **settings
    )
    assert "has the tokenizer test" in capsys.readouterr().err
    lab.run(stop_at_step=2, **settings)
    expected = lab.summary("first")["valid/loss"]
    shutil.rmtree(lab.out / "first")
    lab.run(**settings)
    assert (lab.summary()["valid/loss"], lab.tensors()["optim.norm.weight.step"]) == (expected, 4)


def test_reinit_takes_whole_names_and_says_which(lab, capsys):
    pretrained = build(lab.root, "llama").lm
    pretrained.save_pretrained(lab.root / "pretrained")
    settings = {"init_from": lab.root / "pretrained", "lr": 0, "steps_budget": 1}
    lab.run(code=2, reinit="gate", **settings)
    assert "gate matches no parameter" in capsys.readouterr().err
    lab.run(reinit="['*.1.mlp.gate_proj.weight', '*.0.self_attn.q_proj.*']", **settings)
    saved = lab.tensors()
    changed = [name for name, old in pretrained.named_parameters() if not torch.equal(old, saved[f"model.lm.{name}"])]
    assert changed == ["model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.gate_proj.weight"]
    err = capsys.readouterr().err
    assert all(name in err for name in changed) and f"{pretrained.num_parameters():,} trainable" in err
    assert saved[f"model.lm.{changed[1]}"].std().item() == pytest.approx((2 / 80) ** 0.5, rel=0.1)
