import itertools

import pytest
import torch
import yaml
from helpers import shared_file, tiny
from hypothesis import given, strategies as st

from kilnlm.config import PRESETS, read_sweep
from kilnlm.messages import UserError
from kilnlm.resolve import resolve, with_budget_for
from models import Transformer

BASE = "trainset_path: tokens\nsteps_budget: 100\n"


@pytest.fixture
def read(tmp_path):
    def read(text="", *overrides, base=BASE):
        (tmp_path / "c.yaml").write_bytes((base + text).encode())
        sweep = read_sweep(str(tmp_path / "c.yaml"), list(overrides))
        sweep.refuse_unknown_keys()
        return sweep

    return read


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("lr", "3e-4", 3e-4),
        ("lr", "1", 1.0),
        ("lr", "1.e-3", 1e-3),
        ("valid_tokens", "1e9", 10**9),
        ("valid_tokens", "1.0e9", 10**9),
        ("valid_tokens", "1_000_000", 10**6),
        ("seed", "010", 10),
        ("seed", "9007199254740993", 2**53 + 1),
        ("warmup_steps", "1e1", 10),
        ("warmup_steps", "1e-1", 0.1),
        ("expand", "'8/3'", "8/3"),
        ("expand", "4", "4"),
        ("wandb_run_name", "1e-3", "1e-3"),
        ("wandb_run_name", "no", "no"),
        ("wandb_run_name", "'null'", "null"),
        ("scheduler", "None", None),
        ("scheduler", "Warmup_Linear", "warmup_linear"),
        ("rms_norm", "FALSE", False),
    ],
)
def test_values_take_their_keys_type_wherever_they_are_written(read, key, text, value):
    jobs = [
        read(f"{key}: {text}").job(),
        read("", f"{key}={text}").job(),
        read(f"{key}: [{text}, {text}]").job(1),
        read("", f"{key}=[{text},{text}]").job(1),
    ]
    assert [(getattr(job, key), type(getattr(job, key))) for job in jobs] == [(value, type(value))] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grad_clp: 1", "unknown key grad_clp; did you mean grad_clip"),
        ("lr: 1\nlr: 2", "lr is given twice"),
        ("lr: 1\nLR: 2", "lr is given twice"),
        ("lr: -1", "lr can't be '-1': it should be greater than or equal to 0"),
        ("lr: .nan", "lr can't be .*a finite number"),
        ("lr: 1e999999999", "lr can't be .*a finite number"),
        ("lr: 0,001", "lr can't be .*a finite number"),
        ("lr: []", "lr is an empty list"),
        ("lr: [[1]]", "lr can't be \\["),
        ("lr: [1", "not valid YAML"),
        ("lr: " + "[" * 5000, "nested too deeply"),
        ("lr: !!python/object/apply:os.getpid []", "lr is an empty list"),
        ("n_layers: 2.5", "n_layers can't be '2.5': .*integer"),
        ("n_layers: true", "n_layers can't be 'true'"),
        ("beta2: 1", "less than 1"),
        ("warmup_steps: 1.0", "could mean either"),
        ("warmup_steps: 2.5", "or a fraction below 1"),
        ("optim: adam", "there are adamw"),
        ("expand: 8/0", "a positive number"),
        ("n_heads: 5", r"d_model \(768\) must be n_heads \(5\)"),
        ("n_kv_heads: 5", "multiple of n_kv_heads"),
        ("epochs: 1", "steps_budget and epochs"),
        ("batch_size: 8\ngrad_accumulation_steps: 1", "keep one"),
        ("scheduler: wsd", "needs cooldown_steps"),
        ("warmup_steps: 101", "longer than the budget"),
        ("scheduler: wsd\nwarmup_steps: 0.6\ncooldown_steps: 0.6", "longer than the budget"),
        ("scheduler: linear_cooldown\ncooldown_steps: 5", "resume=true and resume_step"),
        ("resume_step: 5", "need resume=true"),
        ("eval: true", "validset_path is not set"),
        ("lr_end: 1", "above lr"),
        ("exp_name: ..", "below out_dir"),
        ("exp_name: .", "below out_dir"),
        ("exp_name: /tmp", "below out_dir"),
        ("optim_args: &a [*a]", "nested too deeply"),
        (
            "a: &a [x, x]\n" + "".join(f"{'a' * n}a: &{'a' * n}a [*{'a' * n}, *{'a' * n}]\n" for n in range(1, 40)),
            "too many",
        ),
        (
            "seed: [0, 1]\n" + "".join(f"{key}: {list(range(1, 21))}\n" for key in ("lr", "eps", "z_loss")),
            "10,000 jobs",
        ),
        ("#" * 2_000_000, "too large"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_are_named_without_any_data(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text).job()


def test_an_override_given_twice_or_without_a_value_is_refused(read):
    with pytest.raises(UserError, match="lr is given twice"):
        read("", "lr=1", "lr=2")
    with pytest.raises(UserError, match="expected key=value"):
        read("", "lr")


def test_a_file_as_people_save_it(read):
    messy = "\ufeff# résumé\r\n\r\nTrainset_Path: tokens  \r\nsteps_budget : 100\r\n\r\n"
    assert read(messy, base="").job() == read().job()


def test_an_override_replaces_its_alternatives(read):
    cfg = read("lr_end: 1e-5\ngrad_accumulation_steps: 2", "epochs=2", "lr_end_pct=0.5", "batch_size=8").job()
    assert (cfg.steps_budget, cfg.epochs, cfg.lr_end, cfg.grad_accumulation_steps) == (None, 2, None, None)


def test_keys_without_effect_are_pointed_out(lab, kilnlm):
    kilnlm("sweep", *lab.arguments("s", "--list", cooldown_steps=5, resume_micro_step=7, beta1=""))
    assert "cooldown_steps has no effect with scheduler=warmup_cosine" in kilnlm.err
    assert "resume_micro_step is ignored" in kilnlm.err and "beta1 is empty" in kilnlm.err


def test_jobs_are_the_product_in_file_order(read):
    sweep = read("seed: [1, 2]\nlr: [0.1, 0.2, 0.3]\nn_layers: [3]\nqk_norm: [true, false]", "seed=[5,6]")
    jobs = [sweep.job(index) for index in range(len(sweep.places))]
    assert [(job.seed, job.lr, job.qk_norm) for job in jobs] == list(
        itertools.product([5, 6], [0.1, 0.2, 0.3], [True, False])
    )
    assert jobs[7].exp_name == "c/job_idx_7"
    for index, message in ((None, "sweep of 12 jobs"), (12, "has 12 job"), (-1, "has 12 job")):
        with pytest.raises(UserError, match=message):
            sweep.job(index)


def count_parameters(cfg):
    with torch.device("meta"):
        return sum(param.numel() for param in Transformer(resolve(cfg, 257, 10**7, 1)).parameters())


def test_a_plainlm_file_loads_as_it_is():
    sweep = read_sweep(str(shared_file("../configs/plainlm_style.yaml")), [])
    assert len(sweep.places) == 4
    assert (sweep.job(2).lr, sweep.job(2).weight_decay) == (3e-3, 0.0)
    assert count_parameters(sweep.job(0)) == 162_183_936


def test_the_default_model_has_plainlms_size(read):
    assert count_parameters(read("vocab_size: 50280").job()) == 162_183_936


@pytest.mark.parametrize(("preset", "millions"), [("transformer_160m", 160), ("transformer_420m", 420)])
def test_presets_have_the_size_that_they_are_named_for(preset, millions):
    assert count_parameters(read_sweep(preset, []).job()) / 1e6 == pytest.approx(millions, rel=0.03)


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_resolved_settings_read_back_as_themselves(read, preset):
    cfg = resolve(with_budget_for(read_sweep(preset, ["wandb_run_name=a: b # c"]).job(0), 10**5), 257, 10**7, 2)
    assert resolve(read(yaml.safe_dump(cfg.to_dict()), base="").job(), 257, 10**7, 5) == cfg


def test_budgets():
    assert tiny(steps_budget=None, tokens_budget=64 * 7 + 63).steps_budget == 7
    assert tiny(steps_budget=None, epochs=2.5, train_rows=41).steps_budget == 25
    assert tiny(grad_accumulation_steps=3, world_size=2).batch_size == 24
    assert tiny(steps_budget=10, eval_every_steps=0.01).eval_every_steps == 1
    with pytest.raises(UserError, match="less than one update"):
        tiny(steps_budget=None, tokens_budget=63)


@given(st.integers(1, 99), st.integers(1, 10**6))
def test_fractions_of_the_budget_round_down_exactly(percent, budget):
    cfg = tiny(steps_budget=budget * 100, warmup_steps=percent / 100)
    assert cfg.warmup_steps == percent * budget
    assert resolve(cfg, 64, 1, 3) == cfg
