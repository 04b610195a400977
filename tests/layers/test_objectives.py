"""Objectives, frozen models, and what the context offers them. tests/examples has the plain loops of the examples."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, call, load_plugins, open_loaders, tiny, write_tokens
from rounding import assert_close, close
from torch._dynamo.testing import CompileCounter

import kilnlm as library
from kilnlm.identity import Record
from kilnlm.layers import loss
from kilnlm.layers.metrics import LayerMetrics
from kilnlm.layers.objective import COPIES_OF_LOGITS, _FusibleCrossEntropy
from kilnlm.plugins import find
from models import construct_model

ODD = str(ROOT / "tests" / "plugins" / "odd_objectives.py")
DISTILLATION = {"plugins": ROOT / "examples" / "distillation.py", "objective": "distillation"}
DIFFUSION = {"plugins": ROOT / "examples" / "masked_diffusion.py", "objective": "diffusion"}
DIFFUSION |= {"mixers": "bidirectional", "vocab_size": 65, "mask_id": 64, "steps_budget": 2}


def build(**changes):
    load_plugins(ODD)
    return construct_model(tiny(plugins=ODD, **changes))


def random_rows(n_rows):
    ids = torch.randint(64, (n_rows, 17), generator=torch.Generator().manual_seed(0))
    return ids[:, :-1].clone(), ids[:, 1:].clone()


def gradients(model, value):
    return dict(zip(dict(model.named_parameters()), torch.autograd.grad(value, list(model.parameters())), strict=True))


@pytest.mark.parametrize("tied", [False, True])
def test_an_objective_sees_a_few_rows_at_a_time_and_gets_the_gradient_of_all(monkeypatch, tied):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", COPIES_OF_LOGITS * 2 * 16 * 64)
    model = build(objective="everything", addons="share_embedding", tie_embeddings=tied)
    inputs, targets = random_rows(6)
    targets[1], targets[2, :5] = -100, -100
    rows_seen = []
    monkeypatch.setitem(find("objective", "everything").build.forward.__globals__, "ROWS_SEEN", rows_seen)
    found = model(inputs, targets) / 7
    assert rows_seen == [2, 2, 1]

    real = [0, 2, 3, 4, 5]
    inputs, targets, head = inputs[real], targets[real], model.head_weight
    hidden, embedding, scored = model.hidden_states(model.new_context(inputs)), model.embed_tokens(inputs), targets >= 0
    first = F.cross_entropy((3 * hidden @ head.T).transpose(1, 2), targets, reduction="none")
    second = ((model.objective.proj(hidden) + embedding) @ head.T).logsumexp(-1)
    expected = (first * 16 / scored.sum(1, keepdim=True) + second + inputs)[scored].sum() / 7
    assert found.item() == close(expected.item())
    auxiliary = 50 * 16 * embedding.square().mean((1, 2)).sum() / 7
    assert_close(gradients(model, found), gradients(model, expected + auxiliary))


def test_the_soft_cap_applies_everywhere_and_the_z_loss_only_in_training():
    model, bare = build(logit_softcap=0.1, z_loss=0.5), build()
    inputs, targets = random_rows(3)
    capped = 0.1 * torch.tanh(bare.logits(inputs) / 0.1)
    cross_entropy = F.cross_entropy(capped.transpose(1, 2), targets, reduction="sum")
    expected = cross_entropy + 0.5 * capped.logsumexp(-1).square().sum()
    found = model(inputs, targets)
    assert found.item() == close(expected.item())
    assert_close(gradients(model, found), gradients(bare, expected))
    with torch.no_grad():
        assert model.eval()(inputs, targets).item() == close(cross_entropy.item())
        assert_close(model.logits(inputs), capped)
        assert_close(model.next_logits(inputs)[0], capped[:, -1])
        observed = []
        model(inputs, targets, metrics=LayerMetrics(lambda logits, _: observed.append(logits)))
        assert_close(torch.cat(observed), capped.flatten(0, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_gradients_survive_half_precision(dtype):
    model = build(z_loss=1e-9)
    inputs, targets = random_rows(2)
    expected = gradients(model, model(inputs, targets))["lm_head.weight"]
    with torch.autocast("cpu", dtype):
        found = gradients(model, model(inputs, targets))["lm_head.weight"]
    assert_close(found, expected, torch.bfloat16)


def test_the_mean_is_over_the_targets_that_prepare_leaves_and_validation_scores_all(lab):
    settings = {
        "plugins": ODD,
        "addons": "share_embedding",
        "steps_budget": 3,
        "batch_size": 4,
        "sampler": "sequential",
    }
    lab.run("whole", **settings, objective="even_targets")
    lab.run("split", **settings, objective="even_targets", micro_batch_size=3)
    assert_close(lab.tensors("split"), lab.tensors("whole"))

    cfg = Record.from_json(lab.summary("whole")).settings
    (batch,), valid = open_loaders(cfg)[0].micro_batches(0), list(open_loaders(cfg)[1])
    even = batch.targets % 2 == 0
    expected = F.cross_entropy(construct_model(cfg).logits(batch.inputs)[even], batch.targets[even])
    assert lab.column("train/loss", "whole")[0] == close(expected.item())
    model, _ = library.load(lab.out / "whole", plugins=ODD)
    inputs, targets = torch.cat([one.inputs for one in valid]), torch.cat([one.targets for one in valid])
    expected = F.cross_entropy(model.logits(inputs).transpose(1, 2), targets)
    assert lab.summary("whole")["valid/loss"] == close(expected.item())


def test_layers_know_the_step_and_log_during_validation(lab, kilnlm):
    settings = {"plugins": ODD, "addons": "share_embedding", "steps_budget": 4, "eval_every_steps": 2}
    for stop in (3, None):
        lab.run(**settings, stop_at_step=stop)
    assert lab.column("train/step") == [0, 1, 2, 3] and lab.column("valid/step") == [2, 4]
    assert json.loads(kilnlm("eval", lab.out / "a", f"plugins={ODD}"))["valid/step"] == 4
    valid = open_loaders(Record.from_json(lab.summary()).settings)[1]
    first_tokens = torch.cat([batch.inputs[:, 0] for batch in valid])[:5]  # The other rows only fill up a batch.
    assert lab.column("valid/first_token") == close([first_tokens.float().mean().item()] * 2)
    assert not lab.column("valid/size")


@pytest.mark.parametrize(
    ("mlp", "of_blocks"), [("named", 2), pytest.param("named_in_forward", 6, marks=pytest.mark.slow)]
)
def test_the_step_adds_no_graph_and_a_name_adds_one_only_if_forward_formats_it(monkeypatch, mlp, of_blocks):
    counter, compile = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=counter, **options))
    torch.compiler.reset()
    model = build(mlp_class=mlp, n_layers=6)
    model.compile_parts()
    for model.step in range(2):
        context = model.new_context(random_rows(2)[0])
        model.hidden_states(context)
    torch.compiler.reset()
    assert [metric.name for metric in context.metrics] == [f"layer_{index}/mean" for index in range(6)]
    assert 2 <= counter.frame_count <= of_blocks + 1  # A group of four blocks, one of two, and the final norm.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": "no_forward"}, "forward(self, logits, targets, context)"),
        ({"fault": "mean"}, "one loss for each token: expected the shape"),
        ({"fault": "detached"}, "no gradient"),
        ({"fault": "loose"}, "neither its own parameter nor in the context"),
        ({"fault": "single"}, "must return (inputs, targets)"),
        ({"fault": "short"}, "shape of the inputs"),
        ({"fault": "float"}, "torch.int64"),
        ({"fault": "mask"}, "may not replace context.mask"),
    ],
)
def test_a_broken_contract_is_refused_with_the_name_of_its_file(lab, capsys, changes, message):
    lab.run(code=2, plugins=ODD, **{"objective": "broken"} | changes)
    error = capsys.readouterr().err
    assert message in error and "odd_objectives.py" in error and not lab.metrics()


def test_a_soft_cap_that_the_objective_would_ignore_is_refused():
    with pytest.raises(library.UserError, match="logit_softcap is part of objective=cross_entropy"):
        build(objective="even_targets", logit_softcap=30)


def test_a_teacher_is_in_the_identity_but_not_in_the_model(lab, kilnlm, capsys):
    lab.run("teacher", steps_budget=1)
    student = DISTILLATION | {"teacher": lab.out / "teacher", "steps_budget": 4, "scheduler": "warmup_constant"}
    lab.run(**student, stop_at_step=2)
    assert lab.summary()["n_params"] == lab.summary("teacher")["n_params"]
    assert lab.tensors().keys() == lab.tensors("teacher").keys()

    lab.run("teacher", steps_budget=1, seed=1, over_write=True)
    lab.run(code=2, **student)
    assert "has other weights than when this run trained with it" in capsys.readouterr().err
    lab.run(code=2, **student | {"scheduler": "linear_cooldown"}, resume=True, resume_step=2, cooldown_steps=1)
    assert "has other weights" in capsys.readouterr().err
    lab.run("b", **student, stop_at_step=2)
    assert lab.summary("b")["identity"]["frozen"] != lab.summary()["identity"]["frozen"]

    (lab.out / "teacher").rename(lab.root / "gone")
    assert "valid/loss" in json.loads(kilnlm("eval", lab.out / "a", f"plugins={student['plugins']}"))
    lab.run("grandchild", **student | {"teacher": lab.out / "a", "steps_budget": 1})
    other = write_tokens(lab.root / "other", range(200), 200, name="other")
    lab.run("c", code=2, **student | {"teacher": lab.root / "gone"}, trainset_path=other, validset_path=None)
    assert "was made with other" in capsys.readouterr().err


def test_a_loss_that_is_not_causal_is_reproducible_and_has_an_identity_of_its_own(lab, kilnlm):
    lab.run("diffusion", **DIFFUSION)
    last = lab.metrics("diffusion")[-1]
    assert not {"train/ppl", "valid/ppl", "valid/bpb"} & last.keys()
    arguments = (lab.out / "diffusion", f"plugins={DIFFUSION['plugins']}")
    scores = json.loads(kilnlm("eval", *arguments, "micro_batch_size=1"))
    assert scores["valid/loss"] == close(last["valid/loss"]) and "valid/ppl" not in scores
    assert lab.summary("diffusion")["identity"]["valid"] in scores["scored"]

    lab.run("faster", **DIFFUSION, lr=0.02)
    lab.run("causal", steps_budget=2, vocab_size=65)
    scored = {name: lab.summary(name)["identity"]["valid"] for name in ("diffusion", "faster", "causal")}
    assert scored["diffusion"] == scored["faster"] != scored["causal"]


@pytest.mark.slow
def test_the_report_never_ranks_such_a_loss_against_a_cross_entropy(lab, kilnlm):
    lab.run("diffusion", **DIFFUSION)
    lab.run("causal", steps_budget=2, vocab_size=65)
    for flags in ([], ["--baseline", "objective=cross_entropy"]):
        found = json.loads(kilnlm("report", lab.out, "--json", *flags))
        assert [row["rank"] for row in found["rows"]] == [1, 1] and not found.get("comparisons")


def test_tasks_are_refused_for_an_objective_that_is_not_causal(lab, capsys):
    task = lab.root / "task.jsonl"
    task.write_text(json.dumps({"context": "a", "choices": ["b", "c"], "gold": 0}))
    text = {"trainset_path": "demo:train", "validset_path": None, "vocab_size": 320, "mask_id": 319}
    lab.run(code=2, **DIFFUSION | text, eval_tasks=task)
    assert "objective=diffusion is not causal" in capsys.readouterr().err


@pytest.mark.slow
def test_compiled_objectives_train_as_eager_ones_do(lab, monkeypatch):
    compile = torch.compile  # This backend traces both passes as the default one does, but generates no C++.
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend="aot_eager", **options))
    lab.run("teacher", steps_budget=1)
    cases = {
        "everything": {"plugins": ODD, "objective": "everything", "addons": "share_embedding"},
        "student": DISTILLATION | {"teacher": lab.out / "teacher"},
        "diffusion": DIFFUSION | {"intra_doc_masking": True},
    }
    for name, settings in cases.items():
        settings = settings | {"steps_budget": 3, "optim": "sgd", "validset_path": None}
        lab.run(name, **settings)
        lab.run(f"{name}_compiled", **settings, torch_compile=True, activation_checkpointing=True)
        assert lab.summary(f"{name}_compiled")["hardware"]["compiled"]
        assert_close(lab.tensors(f"{name}_compiled"), lab.tensors(name))
    torch.compiler.reset()


@pytest.mark.slow
def test_a_rank_with_nothing_to_score_keeps_step_with_the_others(lab):
    settings = {"plugins": ODD, "objective": "everything", "addons": "share_embedding", "optim": "sgd"}
    settings |= {"batch_size": 3, "micro_batch_size": 1, "steps_budget": 3}
    lab.run("alone", **settings)
    commands = lab.root / "commands.json"
    commands.write_text(json.dumps([lab.arguments(name, **settings, parallel=name) for name in ("ddp", "fsdp")]))
    result = call(ROOT / "tests" / "many_runs.py", commands, ranks=2)
    assert result.returncode == 0 and "error: " not in result.stderr, result.stderr
    for name in ("ddp", "fsdp"):
        assert_close(lab.tensors(name), lab.tensors("alone"))
        assert lab.column("valid/first_token", name) == close(lab.column("valid/first_token", "alone"))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"ignore_index": 3}, {"weight": torch.rand(7)}])
@pytest.mark.parametrize("shape", [(10,), (2, 5)])
def test_the_compiled_form_of_the_cross_entropy_is_torchs(options, shape):
    logits, targets = torch.randn(*shape, 7, requires_grad=True), torch.arange(10).view(shape) % 7
    targets.view(-1)[1] = options.get("ignore_index", -100)
    expected = F.cross_entropy(logits.movedim(-1, 1), targets, reduction="none", **options)
    with _FusibleCrossEntropy():
        found = F.cross_entropy(logits.movedim(-1, 1), targets, reduction="none", **options)
    assert (found.grad_fn.name() == "WhereBackward0") == ("weight" not in options)
    torch.testing.assert_close(*([one, *torch.autograd.grad(one.square().sum(), logits)] for one in (found, expected)))
