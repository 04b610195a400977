"""A user's own mixers and MLPs: their values, their losses, and the probes that guard them."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, call, open_loaders, random_ids, shared_file, tiny
from rounding import assert_close, close, in_float64, launch_in_float64

import kilnlm as library
from kilnlm.inference.decoding import Sampling, generate
from kilnlm.settings.config_file import checked
from kilnlm.settings.plugins import load_plugins
from models import construct_model

ODD = {"plugins": ROOT / "tests" / "plugins" / "odd_layers.py"}
TEXT = {"trainset_path": "demo:train", "validset_path": "demo:valid", "valid_tokens": 200}
slow = pytest.mark.slow


def build(**changes):
    load_plugins(str(ODD["plugins"]))
    return construct_model(tiny(plugins=str(ODD["plugins"])).replace(**changes))


@pytest.fixture
def check(lab, kilnlm):
    def check(code=0, **changes):
        kilnlm("check", *lab.arguments("a", **changes), code=code)
        assert not lab.out.exists()
        return {line[:17].strip(): line[17:] for line in kilnlm.out.splitlines()}

    return check


@pytest.mark.parametrize("how", [{}, pytest.param({"ranks": 2, "parallel": "fsdp"}, marks=slow)])
def test_a_layer_keeps_its_own_first_values(lab, how):
    settings = ODD | {"mixers": "own_init", "n_layers": 2, "lr": 0, "steps_budget": 1, "batch_size": 4}
    lab.launch(**settings, **how) if how else lab.run(**settings)
    saved = {key.removeprefix("model.layers."): value for key, value in lab.tensors().items()}
    for name, value in {
        "scale": 0.01,
        "zeroed.bias": 3,
        "zeroed.weight": 0,
        "ours_zeroed.weight": 0,
        "kept": 0.9,
    }.items():
        assert (saved[f"0.attn.{name}"] == value).all()
    assert saved["0.attn.out.weight"].std().item() == pytest.approx(0.01, rel=0.15)
    assert saved["0.attn.drawn.weight"].std().item() == pytest.approx((3 * 16) ** -0.5, rel=0.15)
    assert not torch.equal(saved["0.attn.drawn.weight"], saved["1.attn.drawn.weight"])
    torch.manual_seed(123)
    deeper = build(mixers="own_init", n_layers=3)
    assert torch.equal(deeper.layers[1].attn.drawn.weight, saved["1.attn.drawn.weight"])
    assert not torch.equal(build(mixers="own_init", seed=1).layers[0].attn.drawn.weight, saved["0.attn.drawn.weight"])
    loaded = library.load(lab.out / "a", **ODD)[0]
    assert (loaded.layers[0].attn.kept.item(), loaded.layers[0].attn.unkept.item()) == pytest.approx((0.9, 0.5))


@pytest.mark.parametrize("mixer", ["dropping", "own_init", "running_mean", "counting", "remembering"])
def test_random_draws_buffers_and_attributes_resume_exactly(lab, capsys, mixer):
    settings = ODD | {"mixers": mixer, "steps_budget": 8, "eval_every_steps": 3}
    lab.run("straight", **settings)
    lab.run(stop_at_step=3, **settings)  # Its checkpoint is saved before that step's validation.
    lab.run(**settings)
    lab.assert_identical("a", "straight")
    assert "warning" not in capsys.readouterr().err


def test_eval_has_the_state_that_training_left(lab, kilnlm):
    lab.run(mixers="counting", steps_budget=3, batch_size=2, micro_batch_size=2, **ODD)
    assert library.load(lab.out / "a", **ODD)[0].layers[0].attn.calls == 3
    found = json.loads(kilnlm("eval", lab.out / "a", f"plugins={ODD['plugins']}", "micro_batch_size=2"))
    assert found["valid/loss"] == close(lab.summary()["valid/loss"])


def test_an_attribute_that_cannot_be_saved_is_refused_in_the_first_update(lab, capsys):
    lab.run(code=2, mixers="own_generator", **ODD)
    assert "training changes OwnGenerator.generator, which can't be saved" in capsys.readouterr().err
    assert not lab.metrics()


@slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_state_is_refused_unless_the_ranks_agree_on_it(lab, parallel):
    settings = ODD | {"parallel": parallel, "batch_size": 4, "steps_budget": 4}
    runs = [("mean", "running_mean", None), ("straight", "counting", None), ("a", "counting", 2), ("a", "counting", 4)]
    commands = [lab.arguments(name, mixers=mixer, stop_at_step=stop, **settings) for name, mixer, stop in runs]
    (lab.root / "runs.json").write_text(json.dumps(commands))
    result = call(ROOT / "tests" / "many_runs.py", lab.root / "runs.json", ranks=2)
    assert "training changes the buffer layers.0.attn.mean differently on each rank" in result.stderr
    assert not lab.metrics("mean") and "warning" not in result.stderr
    lab.assert_identical("a", "straight")
    saved = json.loads(lab.tensors()["attributes"].numpy().tobytes())
    assert saved == [["layers.0.attn", "calls", 4]]


@pytest.mark.parametrize("layer", [{"addons": "carry"}, {"mixers": "running_mean"}, {"mixers": "remembering"}], ids=str)
def test_activation_checkpointing_gives_the_gradients_and_the_state_without_it(layer):
    rows, found = torch.tensor(random_ids(2 * 4 * 17)).view(2, 4, 17), []
    for recompute in (False, True):
        model = build(n_layers=3, activation_checkpointing=recompute, **layer)
        for batch in rows:
            model(batch[:, :-1], batch[:, 1:]).backward()
        found.append({name: param.grad for name, param in model.named_parameters()} | dict(model.named_buffers()))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_activation_checkpointing_refuses_a_shared_tensor_that_is_changed_in_place(lab, capsys):
    lab.run(code=2, addons="in_place", n_layers=2, activation_checkpointing=True, **ODD)
    assert "changes a tensor of context.shared in place" in capsys.readouterr().err


def test_peak_lr_holds_for_submodules_unless_they_have_their_own(lab):
    lab.run(mlp_class="frozen", steps_budget=1, weight_decay=0, **ODD)
    first = build(mlp_class="frozen").state_dict()
    moved = {name: (lab.tensors()[f"model.{name}"] - weight).abs().max().item() for name, weight in first.items()}
    assert moved["layers.0.mlp.inner.0.weight"] == 0
    assert moved["layers.0.mlp.inner.1.weight"] == pytest.approx(0.005, rel=1e-3)  # Adam's first step is the rate.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mixers": "deltanet", "addons": "value_embeddings"}, "the addon value_embeddings acts at values"),
        ({"mixers": "attention,deltanet"}, "no layer gets the mixer deltanet"),
    ],
)
def test_a_layer_that_would_never_run_is_refused(lab, check, capsys, changes, message):
    assert message in check(code=2, **changes)["layers used"]
    lab.run(code=2, **changes)
    assert message in capsys.readouterr().err and not lab.metrics()
    lab.run(steps_budget=1, **changes | {"mixers": "attention,deltanet", "n_layers": 2})


def test_an_addon_is_refused_on_a_hugging_face_model(lab, capsys):
    pytest.importorskip("transformers")
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8, "num_attention_heads": 2}
    (lab.root / "llama.json").write_text(json.dumps(shape | {"model_type": "llama"}))
    lab.run(code=2, model=lab.root / "llama.json", addons="bigrams")
    assert "addons=bigrams would do nothing" in capsys.readouterr().err


@pytest.mark.parametrize("mixer", ["centred", "wraps", "chunk_mean", "next_id", "in_validation", "faint"])
def test_a_mixer_that_looks_ahead_is_refused_before_step_1(lab, capsys, mixer):
    lab.run(code=2, mixers=f"attention,{mixer}", n_layers=2, **ODD)
    assert f"the mixer {mixer} in layer 1 looks ahead" in capsys.readouterr().err and not lab.out.exists()


def test_rounding_is_not_taken_for_a_leak(lab):
    lab.run(mixers="fourier", mlp_class="experts", n_layers=4, seq_len=64, steps_budget=1, **ODD)


def test_a_mixer_that_ignores_the_mask_is_refused_while_masking_is_on(lab, check, capsys):
    assert check(mixers="cumulative", **ODD)["document starts"].startswith("note: the mixer cumulative")
    assert check(code=2, mixers="cumulative", intra_doc_masking=True, **ODD)["document starts"].startswith("FAILED")
    lab.run(code=2, mixers="cumulative", intra_doc_masking=True, **ODD)
    assert "the mixer cumulative in layer 0 ignores document starts" in capsys.readouterr().err
    lab.run(mixers="cumulative", steps_budget=1, **ODD)


@pytest.mark.parametrize("mixers", ["cumulative", "attention,cumulative", "cumulative,attention"])
def test_generate_goes_without_a_wrong_cache(capsys, mixers):
    model = build(mixers=mixers, n_layers=2)
    for param in model.parameters():
        param.data += 0.3 * torch.randn(param.shape, generator=torch.Generator().manual_seed(0))
    found = [id for _, id in generate(model, {0: [1, 2, 3]}, Sampling(12, 64))]
    assert model.logits(torch.tensor([[1, 2, 3, *found]]))[0, 2:-1].argmax(-1).tolist() == found
    assert "runs the whole text again" in capsys.readouterr().err


def test_export_names_the_layer_that_it_cannot_write(lab, kilnlm):
    pytest.importorskip("transformers")
    lab.run(mixers="cumulative", steps_budget=1, **ODD)
    error = kilnlm("export", lab.out / "a", "--out", lab.root / "hf", f"plugins={ODD['plugins']}", code=2)
    assert error.splitlines()[-1].startswith("error: no stock architecture has the layer cumulative")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@slow
@in_float64()
def test_idle_experts_on_two_ranks_give_one_processs_run(lab, parallel):
    settings = ODD | {"mlp_class": "experts", "batch_size": 4, "micro_batch_size": 1, "steps_budget": 6}
    lab.run("one", **settings)
    launch_in_float64(lab, ranks=2, parallel=parallel, **settings)
    assert len({value.item() for key, value in lab.tensors("one").items() if key.endswith(".step")}) > 1
    assert_close(lab.tensors(), lab.tensors("one"))
    assert lab.column("train/loss") == close(lab.column("train/loss", "one"))


@pytest.mark.parametrize(("mlp", "message"), [("pair", "goes to context.add_loss"), ("scalar_loss", "for each row")])
def test_a_loss_handed_back_wrongly_is_pointed_to_the_way(lab, capsys, mlp, message):
    lab.run(code=2, mlp_class=mlp, **ODD)
    assert message in capsys.readouterr().err


@in_float64()
def test_an_auxiliary_loss_trains_and_is_logged_apart(lab):
    settings = ODD | {"mlp_class": "sized", "n_layers": 2, "optim": "sgd", "beta1": 0, "lr": 1, "grad_clip": None}
    settings |= {"weight_decay": 0, "steps_budget": 1, "scheduler": None, "batch_size": 5, "size_weight": 0.7}
    lab.run(**settings)  # 3 rows, then 2 and filler.
    cfg = checked(tiny(trainset_path=str(lab.root / "train")).replace(**settings))
    batch = open_loaders(cfg.replace(micro_batch_size=5))[0].micro_batches(0)[0]
    model, outputs = construct_model(cfg), []
    for block in model.layers:
        block.mlp.register_forward_hook(lambda _, __, y: outputs.append(y))
    loss = F.cross_entropy(model.logits(batch.inputs).flatten(0, 1), batch.targets.flatten())
    size = sum((y - 1).square().mean() for y in outputs)
    (loss + 0.7 * size).backward()
    for name, param in model.named_parameters():
        assert_close(lab.tensors()[f"model.{name}"], param - param.grad)
    (row,) = lab.metrics()
    expected = {"loss": loss, "size": size, "half": 1, "index": 0.5, "first_id": batch.inputs[:, 0].float().mean()}
    assert {name: row[f"train/{name}"] for name in expected} == close({k: float(v) for k, v in expected.items()})
    ids = torch.tensor(random_ids(70, seed=1))
    trained = library.load(lab.out / "a", **ODD)[0]
    logits = torch.cat([trained.logits(part[None])[0] for part in ids[:-1].split(16)])
    assert row["valid/loss"] == close(F.cross_entropy(logits, ids[1:]).item())


@slow
@pytest.mark.parametrize(
    "how",
    [
        {"ranks": 2, "parallel": "fsdp", "activation_checkpointing": True},
        {"ranks": 2, "parallel": "fsdp", "torch_compile": True},
        {"ranks": 3, "activation_checkpointing": True, "torch_compile": True},
    ],
    ids=str,
)
def test_the_examples_give_one_processs_run_on_any_layout(lab, how):
    plugins = ",".join(str(ROOT / "examples" / name) for name in ("gated_conv.py", "sparse_mlp.py", "lion.py"))
    settings = {"plugins": plugins, "mixers": "gated_conv,attention", "n_layers": 2, "mlp_class": "sparse"}
    settings |= {"optim": "lion", "mup_base_width": 8, "sparsity_weight": 1, "intra_doc_masking": True}
    settings |= {"batch_size": 7, "micro_batch_size": 2, "steps_budget": 6, "lr": 1e-3}
    lab.run("one", **settings)
    lab.launch(stop_at_step=3, **settings, **how)
    lab.launch(**settings, **how)
    for key in ("train/loss", "valid/loss", "train/l1", "train/active", "grad_norm"):
        assert lab.column(key) == close(lab.column(key, "one"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_check_passes_the_examples_and_our_own(check, dtype):
    plugins = ",".join(str(ROOT / "examples" / name) for name in ("gated_conv.py", "sparse_mlp.py", "lion.py"))
    own = {"plugins": plugins, "mixers": "gated_conv,attention", "n_layers": 2, "mlp_class": "sparse", "optim": "lion"}
    for found in (check(intra_doc_masking=True, dtype=dtype, **own), check(optim="muon", dropout=0.1, dtype=dtype)):
        probes = ["causal", "document starts", "cache", "gradients", "batch split", "resume"]
        assert list(found)[-6:] == probes and {found[name] for name in probes} == {"ok"}
    assert (found["parameters"], found["FLOPs"]) == ("15,408", "89,088 a token, 1.14e+08 in all")


@pytest.mark.parametrize(
    ("mixer", "probe", "start", "code"),
    [
        ("centred", "causal", "FAILED", 2),
        ("cumulative", "cache", "note", 0),
        ("dead", "gradients", "FAILED: none reaches layers.0.attn.forgotten", 2),
        ("over_rows", "batch split", "FAILED", 2),
        ("dropping", "batch split", "note: not tested", 0),
    ],
)
def test_each_probe_can_fail(check, mixer, probe, start, code):
    assert check(code=code, mixers=mixer, **ODD)[probe].startswith(start)


def test_flex_attention_is_chosen_by_the_runs_device(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    for device, block_sparse in (("cuda", True), ("cpu", False)):
        model = construct_model(tiny(d_model=32), meta=True)
        model.compile_parts(torch.device(device))
        assert model.document_mask.keywords == {"block_sparse": block_sparse}


@slow
def test_a_plugin_with_a_layer_an_optimizer_and_settings(lab, kilnlm):
    pool = shared_file("../plugins/pool.py")
    settings = TEXT | {"plugins": pool, "mixers": "pool,attention", "optim": "noisy_sign", "n_layers": 2}
    settings |= {"batch_size": 4, "steps_budget": 12, "lr": 1e-3}
    lab.run("straight", **settings)
    lab.run(stop_at_step=5, **settings)
    lab.run(**settings)
    lab.assert_identical("a", "straight")
    lab.launch("two", ranks=2, **settings)
    for key in ("train/loss", "valid/loss", "train/pool_size"):
        assert lab.column(key, "two") == close(lab.column(key))
    assert len(kilnlm("generate", lab.out / "a", f"plugins={pool}", "--prompt=The", "--temperature=0")) > 20
    found = json.loads(kilnlm("eval", lab.out / "a", f"plugins={pool}", "dtype=float32"))
    assert found["valid/loss"] == close(lab.summary()["valid/loss"])
    kilnlm("sweep", *lab.arguments("s", "--local", pool_window="[1,4]", **settings))
    assert lab.column("valid/loss", "s/job_idx_1") == close(lab.column("valid/loss"))
    assert kilnlm("report", lab.out / "s").split()[:3] == ["rank", "pool_window", "valid/loss"]
