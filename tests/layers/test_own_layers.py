"""A user's own mixers and MLPs: their initial values, their state and their losses."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, call, load_plugins, open_loaders, random_ids, shared_file, tiny
from rounding import assert_close, close, in_float64, launch_in_float64
from torch.nn.attention.flex_attention import BlockMask

import kilnlm as library
from kilnlm.inference.decoding import Sampling, generate
from models import construct_model

ODD = {"plugins": ROOT / "tests" / "plugins" / "odd_layers.py"}
TEXT = {"trainset_path": "demo:train", "validset_path": "demo:valid", "valid_tokens": 200}
slow = pytest.mark.slow


def build(**changes):
    load_plugins(str(ODD["plugins"]))
    return construct_model(tiny(plugins=str(ODD["plugins"])).replace(**changes))


@pytest.mark.parametrize("how", [{}, pytest.param({"ranks": 2, "parallel": "fsdp"}, marks=slow)])
def test_a_layer_keeps_its_own_initial_values(lab, how):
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


@pytest.mark.parametrize("mixer", ["dropping", "own_init", "running_mean", "counting", "remembering", "own_generator"])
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
    lab.run(code=2, mixers="own_lock", **ODD)
    assert "training changes model.layers.0.attn.lock, which a checkpoint can't hold" in capsys.readouterr().err
    assert not lab.metrics()


@slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_state_is_refused_unless_the_ranks_agree_on_it(lab, parallel):
    settings = ODD | {"parallel": parallel, "batch_size": 4, "steps_budget": 4}
    runs = [("mean", "running_mean", None), ("straight", "counting", None), ("a", "counting", 2), ("a", "counting", 4)]
    commands = [lab.arguments(name, mixers=mixer, stop_at_step=stop, **settings) for name, mixer, stop in runs]
    (lab.root / "runs.json").write_text(json.dumps(commands))
    result = call(ROOT / "tests" / "many_runs.py", lab.root / "runs.json", ranks=2)
    assert "training changes model.layers.0.attn.mean differently on each rank" in result.stderr
    assert not lab.metrics("mean") and "warning" not in result.stderr
    lab.assert_identical("a", "straight")
    assert library.load(lab.out / "a", **ODD)[0].layers[0].attn.calls == 4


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
    assert moved["layers.0.mlp.inner.1.weight"] == pytest.approx(0.005, rel=1e-3)  # Adam's first step is its lr.


def test_an_addon_is_refused_on_a_hugging_face_model(lab, capsys):
    pytest.importorskip("transformers")
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8, "num_attention_heads": 2}
    (lab.root / "llama.json").write_text(json.dumps(shape | {"model_type": "llama"}))
    lab.run(code=2, model=lab.root / "llama.json", addons="bigrams")
    assert "addons=bigrams would do nothing" in capsys.readouterr().err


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


@in_float64()
def test_an_auxiliary_loss_trains_and_is_logged_apart(lab):
    settings = ODD | {"mlp_class": "sized", "n_layers": 2, "optim": "sgd", "beta1": 0, "lr": 1, "grad_clip": None}
    settings |= {"weight_decay": 0, "steps_budget": 1, "scheduler": None, "batch_size": 5, "size_weight": 0.7}
    lab.run(**settings)  # 3 rows, then 2 and filler.
    cfg = tiny(trainset_path=str(lab.root / "train"), **settings | {"plugins": str(ODD["plugins"])})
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


def test_flex_attention_is_chosen_by_the_runs_device(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    positions, masks = torch.arange(16)[None] % 7, {}
    for device in ("cuda", "cpu"):
        model = construct_model(tiny(d_model=32), meta=True)
        model.compile_parts(torch.device(device))
        masks[device] = model.new_context(positions, positions).mask
    assert isinstance(masks["cuda"], BlockMask)
    index = torch.arange(16)
    expected = (index[:, None] >= index) & (index[:, None] // 7 == index // 7)
    assert torch.equal(masks["cpu"][0, 0], expected)
    assert torch.equal(masks["cuda"].mask_mod(torch.tensor(0), None, index[:, None], index), expected)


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
