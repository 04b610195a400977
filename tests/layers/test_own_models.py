"""A plugin's whole model, block or norm, and the roles of parameters."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, call, load_plugins, tiny

import kilnlm as library
import models
from kilnlm.inference.decoding import cache_problem
from kilnlm.layers.roles import parameter_roles
from kilnlm.optim.building import parameter_groups
from kilnlm.probes import find_roles
from torch_utils import World

FILE = str(ROOT / "tests" / "plugins" / "odd_models.py")
ODD = {"plugins": FILE}


def build(**changes):
    load_plugins(FILE)
    return models.construct_model(tiny(**ODD | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "bert"}, "the model bert looks ahead"),
        ({"model": "opens_late"}, "the model opens_late looks ahead"),
        ({"model": "gpt", "intra_doc_masking": True}, "the model gpt ignores document starts"),
        ({"model": "last_only"}, f"of {FILE} returns the shape [1, 64], and must return logits of the shape"),
        ({"model": "no_context"}, f"of {FILE} must have forward(self, tokens, context)"),
        ({"model": "routed", "activation_checkpointing": True}, "a list named blocks"),
        ({"model": "reaches_inside", "activation_checkpointing": True}, "must call each of its blocks"),
        ({"model": "gpt", "mixers": "window"}, "no place for the mixer window"),
        ({"model": "gpt", "mup_base_width": 8}, "muP is only for model=transformer"),
        ({"block": "peeks"}, "the block peeks in layer 0 looks ahead"),
        ({"block": "plain_module"}, f"of {FILE} must be a subclass of kilnlm.Block"),
        ({"block": "no_attention", "mixers": "window"}, "no place for the mixer window"),
        ({"block": "no_attention", "addons": "value_embeddings"}, "acts at values"),
        ({"norm": "over_time"}, "the norm over_time looks ahead"),
        ({"norm": "reduces"}, f"the norm reduces of {FILE} returns the shape [1, 16]"),
        ({"norm": "no_forward"}, f"of {FILE} must have forward(self, x)"),
    ],
)
def test_a_mistake_is_refused_before_step_1(lab, capsys, changes, message):
    lab.run(code=2, **ODD | changes)
    assert message in capsys.readouterr().err and not lab.metrics()


def test_a_whole_model_sweeps_is_scored_and_generates_without_the_transformers_settings(tmp_path, kilnlm):
    (task := tmp_path / "quiz.jsonl").write_text(json.dumps({"context": "A", "choices": [" b", " c"], "gold": 0}))
    config = ODD | {"model": "gpt", "trainset_path": "demo:train", "validset_path": "demo:valid", "valid_tokens": 64}
    config |= {"seq_len": 16, "steps_budget": 2, "micro_batch_size": 2, "lr": [0.01, 0.1], "sample_tokens": 4}
    config |= {"eval_tasks": str(task), "out_dir": str(tmp_path), "exp_name": "a", "torch_compile": False}
    (tmp_path / "a.yaml").write_text(json.dumps(config | {"dtype": "float32"}))
    for job in (0, 1):
        kilnlm("train", "--config", tmp_path / "a.yaml", "--job_idx", job)
    run, other = library.read_runs(tmp_path / "a")
    assert run.summary["valid/loss"] != other.summary["valid/loss"]

    scores = json.loads(kilnlm("eval", run.path, f"plugins={FILE}", f"eval_tasks={task}"))
    assert scores["task/quiz/acc"] == run.metrics[-1]["task/quiz/acc"]
    assert scores["valid/loss"] == pytest.approx(run.summary["valid/loss"], abs=1e-4)

    model, tokenizer = library.load(run.path, **ODD)
    ids = tokenizer.encode("The")
    for _ in range(3):
        ids.append(int(model.lm(torch.tensor([ids]), model.new_context(torch.tensor([ids])))[0, -1].argmax()))
    arguments = ["--prompt=The", "--temperature=0", "--max_new_tokens=3"]
    assert tokenizer.decode(ids[-3:]) in kilnlm("generate", run.path, f"plugins={FILE}", *arguments)
    assert model.step == 2
    assert "has the model gpt, which nothing here declares" in kilnlm("generate", run.path, *arguments, code=2)


@pytest.mark.parametrize(
    "changes", [{"model": "our_blocks"}, {"block": "one_mlp", "n_layers": 2}, {"block": "no_attention"}]
)
def test_check_passes_and_checkpointing_and_init_from_change_nothing(lab, kilnlm, changes):
    changes = ODD | changes | {"steps_budget": 3, "intra_doc_masking": True}
    assert "note" not in kilnlm("check", *lab.arguments("a", **changes))
    lab.run("a", **changes)
    lab.run("b", **changes, activation_checkpointing=True)
    assert lab.column("train/loss", "b") == pytest.approx(lab.column("train/loss", "a"), abs=1e-5)
    lab.run("c", **changes, init_from=lab.out / "a", lr=0)
    assert lab.summary("c")["valid/loss"] == lab.summary("a")["valid/loss"]


@pytest.mark.parametrize("changes", [{"model": "gpt"}, {"block": "twice"}, {"logit_softcap": 5.0}])
def test_the_export_names_what_no_stock_architecture_computes(lab, kilnlm, changes):
    lab.run(steps_budget=1, **ODD | changes)
    ((key, value),) = changes.items()
    assert f"{key}={value}" in kilnlm("export", lab.out / "a", "--out", lab.root / "hf", f"plugins={FILE}", code=2)
    assert not (lab.root / "hf").exists()


def test_the_roles_in_a_whole_model_follow_from_use_unless_a_module_says_otherwise():
    model = build(model="gpt")
    find_roles(model, model, World(torch.device("cpu")))

    def roles():
        return {name.removeprefix("lm."): role.value for name, role in parameter_roles(model).items()}

    expected = {"table": "embedding", "places.weight": "embedding", "shift": "vector", "out.weight": "head"}
    expected |= {"out.bias": "vector", "wide.weight": "hidden", "blocks.1.qkv.weight": "hidden"}
    assert expected.items() <= roles().items()
    model.lm.blocks[1].role = "embedding"
    assert (roles()["blocks.1.qkv.weight"], roles()["blocks.0.qkv.weight"]) == ("embedding", "hidden")
    model.lm.role = "haed"
    with pytest.raises(library.UserError, match="the roles are embedding, hidden, head, vector"):
        roles()


def test_muon_leaves_a_second_head_to_the_other_optimizer():
    model = build(addons="second_head", optim="muon", head_lr=0.5)
    head = model.at_head.second_head.head.weight
    (group,) = [one for one in parameter_groups(model, model.cfg)["adamw"] if any(p is head for p in one["params"])]
    assert (group["role"], group["lr"]) == ("head", pytest.approx(0.5))


def test_a_head_addon_gets_the_models_own_logits_under_mup():
    model, ids = build(addons="second_head", mup_base_width=8, d_model=32), torch.arange(16)[None]
    context = model.new_context(ids)
    model.hidden_states(context)
    torch.testing.assert_close(context.shared["logits"], model.logits(ids))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attend_adds_a_mask_of_floats_to_the_scores(dtype):
    model = build(mixers="alibi")
    q, k, v = torch.randn(3, 1, 2, 16, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        found = model.layers[0].attn.attend(q, k, v, model.new_context(torch.arange(16)[None]))
    back = torch.arange(16)[:, None] - torch.arange(16)
    scores = q.float() @ k.float().mT / 8**0.5 - torch.stack([back, back / 2])
    expected = F.softmax(scores.masked_fill(back < 0, -torch.inf), -1) @ v.float()
    torch.testing.assert_close(found.float(), expected, rtol=0, atol=16 * torch.finfo(dtype).eps)


def test_check_points_a_counter_of_forward_passes_to_context_step(lab, kilnlm):
    kilnlm("check", *lab.arguments("a", mixers="counts", **ODD), code=2)
    assert "changes model.layers.0.attn.passes" in kilnlm.out and "read context.step" in kilnlm.out
    kilnlm("check", *lab.arguments("a", mixers="follows_step", **ODD))


@pytest.mark.parametrize("block", ["twice", "one_mlp"])
def test_repeated_layers_decode_from_a_cache(block):
    assert cache_problem(build(block=block, n_layers=2).eval(), 16) is None


def test_a_module_that_a_plugin_keeps_for_the_next_model_is_refused():
    build(block="keeps", n_layers=2)
    with pytest.raises(library.UserError, match=r"layers.0.mlp.* override kilnlm.Block.share"):
        models.construct_model(tiny(block="keeps", **ODD))


def test_a_plugin_that_assigns_to_a_function_of_models_takes_effect(lab, monkeypatch):
    monkeypatch.setattr(models, "rotate", models.rotate)  # This undoes the plugin's patch after the test.
    (plugin := lab.root / "no_rope.py").write_text("import models\nmodels.rotate = lambda x, rope: x\n")
    lab.run("a", steps_budget=3)
    lab.run("b", steps_budget=3, plugins=plugin)
    assert lab.column("train/loss", "a") != lab.column("train/loss", "b")


@pytest.mark.slow
def test_shared_repeated_and_idle_modules_train_alike_under_fsdp(lab):
    cases = {
        "shared": {"block": "one_mlp", "n_layers": 3, "activation_checkpointing": True},
        "idle": {"model": "routed"},
        "repeated": {"model": "our_blocks", "activation_checkpointing": True},
    }
    common = ODD | {"steps_budget": 5, "batch_size": 4, "micro_batch_size": 1}
    commands = [lab.arguments(f"{name}_2", parallel="fsdp", **common | changes) for name, changes in cases.items()]
    (lab.root / "commands.json").write_text(json.dumps(commands))
    result = call(ROOT / "tests" / "many_runs.py", lab.root / "commands.json", ranks=2)
    assert result.returncode == 0 and "error: " not in result.stderr, result.stderr
    for name, changes in cases.items():
        lab.run(name, **common | changes)
        assert lab.column("train/loss", f"{name}_2") == pytest.approx(lab.column("train/loss", name), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_compiled_whole_model_trains_alike(lab, checkpointing):
    changes = ODD | {"model": "gpt", "steps_budget": 3, "eval": False}
    lab.run("a", **changes)
    lab.run("b", **changes, torch_compile=True, activation_checkpointing=checkpointing)
    assert lab.column("train/loss", "b") == pytest.approx(lab.column("train/loss", "a"), abs=1e-4)


def test_init_from_and_the_export_leave_out_the_parameters_of_another_objective(lab, kilnlm):
    own = {"plugins": ROOT / "examples" / "multi_token.py", "objective": "multi_token"}
    lab.run("plain", steps_budget=1)
    lab.run("own", **own, init_from=lab.out / "plain", steps_budget=1, lr=0)
    lab.run("back", plugins=own["plugins"], init_from=lab.out / "own", steps_budget=1, lr=0)
    assert any(key.startswith("model.objective.") for key in lab.tensors("own"))
    assert lab.summary("plain")["valid/loss"] == lab.summary("own")["valid/loss"] == lab.summary("back")["valid/loss"]
    kilnlm("export", lab.out / "own", "--out", lab.root / "hf", f"plugins={own['plugins']}")
