"""Stages: another length of rows, batch or mixture from a share of the budget on."""

import json

import numpy as np
import pytest
import torch
from helpers import ROOT, tiny, write_tokens
from hypothesis import given, strategies as st

import kilnlm as library
from engine import TorchEngine


@pytest.fixture
def counting(lab):
    """Two sources whose tokens are their own positions, and stages that use both."""
    a, b = (write_tokens(lab.root / name, first + np.arange(1601), 4000) for name, first in (("a", 0), ("b", 2000)))
    stages = {"0%": {"seq_len": 4, "batch_size": 8}, "25%": {"seq_len": 8}, "50%": {}}
    stages = json.dumps(stages | {"75%": {"trainset_path": {a: 1, b: 1}, "batch_size": 6}})
    return {"trainset_path": a, "stages": stages, "eval": False, "steps_budget": 16, "batch_size": 4, "dropout": 0.1}


@pytest.fixture
def seen(monkeypatch):
    """The rows of each micro-batch, without those that only pad it."""
    batches, step = [], TorchEngine.step

    def record(engine, batch, last):
        batches.append(batch.inputs[batch.targets[:, 0] >= 0])
        step(engine, batch, last)

    monkeypatch.setattr(TorchEngine, "step", record)
    return batches


def test_no_token_comes_twice_and_all_are_counted(lab, counting, seen):
    lab.run(**counting)
    assert np.diff([0, *lab.column("tokens")]).tolist() == [32] * 8 + [64] * 4 + [96] * 4
    assert list(dict.fromkeys(batch.shape[1] for batch in seen)) == [4, 8, 16]
    tokens = torch.cat([batch.flatten() for batch in seen])
    assert len(tokens) == len(tokens.unique()) == lab.summary()["tokens"]
    assert (tokens >= 2000).sum() == 4 * 96 // 2


@pytest.mark.parametrize("mixers", ["attention", "window", "deltanet"])
def test_the_flops_are_those_of_separate_runs_with_each_length(lab, mixers):
    lab.run(stages="{0%: {seq_len: 4}, 50%: {}}", steps_budget=4, mixers=mixers)
    for length in (4, 16):
        lab.run(f"rows_of_{length}", seq_len=length, steps_budget=2, mixers=mixers)
    short, long = lab.summary("rows_of_4"), lab.summary("rows_of_16")
    assert lab.summary()["flops"] == short["flops"] + long["flops"] and 4 * short["flops"] <= long["flops"]


def test_a_run_that_stops_in_and_between_stages_ends_with_the_same_bits(lab, counting):
    lab.run("straight", **counting)
    for stop in (1, 4, 7, 12, 13, None):
        lab.run(stop_at_step=stop, **counting)
    lab.assert_identical("a", "straight")


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_it_goes_on_with_any_number_of_ranks(lab, counting, parallel):
    settings = counting | {"dropout": 0, "parallel": parallel, "micro_batch_size": 2}
    lab.run("straight", **settings)
    for ranks, stop in ((2, 3), (3, 13), (1, None)):
        lab.launch(ranks=ranks, stop_at_step=stop, **settings)
    assert lab.column("train/loss") == pytest.approx(lab.column("train/loss", "straight"), rel=1e-4)
    assert lab.column("tokens") == lab.column("tokens", "straight")


def test_a_staged_run_equals_the_same_run_made_from_branches(lab, counting):
    a, b = counting["trainset_path"], lab.root / "b"
    plain = counting | {"stages": None, "scheduler": "wsd", "cooldown_steps": 4}
    second, third = {"batch_size": 6}, {"trainset_path": f"{{{a}: 1, {b}: 3}}"}
    stages = f"{{25%: {{batch_size: 6}}, 75%: {{trainset_path: {third['trainset_path']}}}}}"
    lab.run("staged", **plain | {"stages": stages})
    lab.run("first", **plain, stop_at_step=4)
    lab.run("second", **plain | second, resume=True, resume_exp_name="first", stop_at_step=12)
    lab.run("third", **plain | third, resume=True, resume_exp_name="second")
    lab.assert_identical("third", "staged", first_step=13)


def test_a_cooldown_of_a_staged_run_reads_what_its_parent_reads_next(lab, counting, seen):
    settings = counting | {"save_every_steps": 2, "scheduler": "warmup_constant", "micro_batch_size": 8}
    lab.run(**settings)
    lab.run(**settings | {"scheduler": "linear_cooldown"}, resume=True, resume_step=6, cooldown_steps=8)
    assert len(seen) == 24 and all(map(torch.equal, seen[6:14], seen[16:]))


def test_the_ramp_is_a_short_way_to_write_stages(lab):
    lab.run("ramp", batch_size=8, batch_size_start=2, batch_ramp_steps=0.5)
    lab.run(batch_size=8, stages="{0%: {batch_size: 2}, 25%: {batch_size: 4}, 50%: {}}")
    lab.assert_identical("a", "ramp")


@given(st.lists(st.sampled_from([2, 4, 8, 16]), min_size=3, max_size=3), st.integers(1, 9), st.integers(4000, 9000))
def test_a_stage_starts_with_the_first_step_at_which_its_share_of_the_tokens_is_spent(lengths, rows, tokens):
    shares = (0, 30, 80)
    stages = {f"{share}%": {"seq_len": n, "batch_size": rows} for share, n in zip(shares, lengths, strict=True)}
    cfg = tiny(steps_budget=None, tokens_budget=tokens, stages=stages)
    spent = 0
    for step in range(cfg.steps_budget):
        length = lengths[sum(100 * spent >= share * tokens for share in shares) - 1]
        assert cfg.stage_at(step).seq_len == length
        spent += rows * length
    assert spent == cfg.tokens_in(0, cfg.steps_budget) and tokens - rows * lengths[-1] < spent <= tokens


@pytest.mark.slow
def test_each_shape_is_compiled_once(lab):
    torch.compiler.reset()
    stages = "{0%: {seq_len: 8}, 25%: {}, 50%: {seq_len: 8}, 75%: {}}"
    lab.run(stages=stages, steps_budget=12, torch_compile=True, eval=False)
    compiling = np.diff([0, *lab.column("compile_seconds")])
    assert np.flatnonzero(compiling).tolist() == [0, 3]
    lab.run("eager", stages=stages, steps_budget=12, eval=False)
    assert lab.column("train/loss") == pytest.approx(lab.column("train/loss", "eager"), rel=1e-4)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("{50%: {lr: 0.1}}", "not lr"),
        ("{50%: {seq_len: 32}}", "set that to 32"),
        ("{120%: {seq_len: 8}}", "below 100%"),
        ("{50%: {seq_len: 8}, 0.5: {seq_len: 4}}", "twice"),
        ("{50%: {seq_len: 8}, step 3: {}}", "every one as a step"),
        ("{51%: {seq_len: 8}, 52%: {}}", "none of the 20 steps"),
        ("{50%: {trainset_path: nowhere}}", "nowhere"),
    ],
)
def test_mistakes_are_refused_before_any_work(lab, capsys, stages, message):
    lab.run(stages=stages, code=2)
    assert message in capsys.readouterr().err and not lab.out.exists()


def test_a_resume_refuses_other_tokens_in_a_later_stage(lab, counting, capsys):
    lab.run(stop_at_step=2, **counting)
    write_tokens(lab.root / "b", 2001 + np.arange(1601), 4000)
    lab.run(code=2, **counting)
    assert "other settings" in capsys.readouterr().err


ROUNDING = """
import torch, kilnlm

kilnlm.setting("levels", 4, "steps of the rounding", model=True)

@kilnlm.norm("rounding")
class Rounding(torch.nn.RMSNorm):
    def __init__(self, cfg):
        super().__init__(cfg.d_model, eps=1e-6)
        self.levels = cfg.levels

    def forward(self, x):
        y = super().forward(x)
        return y + ((y * self.levels).round() / self.levels - y).detach()
"""


def test_a_branch_or_init_from_takes_other_layers_whose_parameters_fit(lab, capsys):
    (lab.root / "rounding.py").write_text(ROUNDING)
    other = {"plugins": lab.root / "rounding.py", "norm": "rounding"}
    lab.run(scheduler="warmup_constant", steps_budget=4)
    cooldown = {"scheduler": "linear_cooldown", "resume": True, "resume_step": 4, "cooldown_steps": 2}
    for name, changes in (("plain", {}), ("rounded", other)):
        lab.run(name, resume_exp_name="a", **cooldown, **changes)
    assert lab.summary("rounded")["ancestry"][0]["norm"] is None
    plain, rounded = (lab.column("train/loss", name)[0] for name in ("plain", "rounded"))
    assert plain != rounded and rounded == pytest.approx(plain, abs=0.05)
    lab.run("started", init_from=lab.out / "a", steps_budget=1, **other)
    lab.run("back", init_from=lab.out / "rounded", steps_budget=1, norm=None)

    lab.run("forgotten", init_from=lab.out / "rounded", code=2)
    lab.run("misfit", resume_exp_name="a", **cooldown, mlp_class="mlp", code=2)
    assert "mlp" in capsys.readouterr().err and not (lab.out / "misfit").exists()


def test_a_model_with_changed_weights_is_saved_as_a_checkpoint(lab, kilnlm):
    lab.run(save_every_steps=10)
    model, other = (library.load(lab.out / "a" / f"ckpt_step_{step}")[0] for step in (10, 20))
    with torch.no_grad():
        for mine, theirs in zip(model.parameters(), other.parameters(), strict=True):
            mine.copy_(theirs)
    model.save(lab.root / "merged")
    saved, last = (json.loads(kilnlm("eval", path))["valid/loss"] for path in (lab.root / "merged", lab.out / "a"))
    assert saved == last != json.loads(kilnlm("eval", lab.out / "a" / "ckpt_step_10"))["valid/loss"]
    lab.run("from_merged", init_from=lab.root / "merged", steps_budget=1)
    with pytest.raises(library.UserError, match="not empty"):
        model.save(lab.out / "a")


@pytest.mark.parametrize("name", ["growing_context", "cooldown_mixture"])
def test_the_examples_train(lab, monkeypatch, name):
    monkeypatch.chdir(ROOT)
    run = library.run(ROOT / "examples" / f"{name}.yaml", out_dir=lab.out, tokens_budget=8192, print_progress=False)
    assert run.summary["status"] == "finished" and len(run.settings["stages"]) > 0
