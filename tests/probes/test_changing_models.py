"""Models that the probes and the count of FLOPs once misjudged."""

import json

import pytest
import torch
from helpers import ROOT, open_loaders, random_ids, tiny

import kilnlm as library

PLUGIN = """
import torch, kilnlm
kilnlm.setting("start", 0, "the step at which the later blocks start")

@kilnlm.block("late")
class Late(kilnlm.Block):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.start, self.enabled = cfg.start if layer_index else 0, True
    def forward(self, x, context):
        return super().forward(x, context) if self.enabled and context.step >= self.start else x

@kilnlm.callback("drop")
class Drop:
    def __init__(self, cfg, model):
        self.block = model.layers[1]
    def after_update(self, step, optimizers):
        self.block.enabled = step < 9

@kilnlm.block("streams")
class Streams(kilnlm.Block):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.merges = layer_index == cfg.n_layers - 1 and not cfg.start
        self.read = torch.nn.Parameter(torch.tensor([0.7, 0.3]))
    def forward(self, x, context):
        x = x if x.ndim == 4 else torch.stack([x, x], 2)
        h = (x * self.read[:, None]).sum(2)
        x = x + (super().forward(h, context) - h)[:, :, None]
        return x.mean(2) if self.merges else x

@kilnlm.addon("noise", at="embedding")
class Noise(torch.nn.Module):
    def __init__(self, cfg, layer_index):
        super().__init__()
        self.generator, self.count = torch.Generator().manual_seed(0), [0]
    def forward(self, x, context):
        self.count[0] += 1
        return x + torch.randn(x.shape, generator=self.generator) / self.count[0]
"""


@pytest.fixture
def mine(lab):
    (lab.root / "mine.py").write_text(PLUGIN)
    return {"plugins": lab.root / "mine.py", "n_layers": 2}


@pytest.mark.parametrize(
    ("changes", "with_both"), [({"start": 37, "steps_budget": 80}, range(37, 80)), ({"callbacks": "drop"}, range(10))]
)
def test_the_count_of_flops_follows_the_run_and_a_resume(lab, mine, changes, with_both):
    costs = {}
    for n_layers in (1, 2):
        lab.run(f"layers_{n_layers}", n_layers=n_layers, steps_budget=1)
        costs[n_layers] = lab.summary(f"layers_{n_layers}")["flops"]
    for stop in (7, 38, None):
        lab.run(block="late", stop_at_step=stop, **mine, **changes)
    each_step = torch.tensor([0, *lab.column("flops")], dtype=torch.float64).diff().tolist()
    assert each_step == [costs[1 + (step in with_both)] for step in range(changes.get("steps_budget", 20))]


def test_a_block_may_widen_the_residual_stream(lab, mine, kilnlm, capsys):
    kilnlm("check", *lab.arguments("a", block="streams", **mine))
    lab.run(block="streams", **mine)
    assert lab.column("train/loss")[-1] < lab.column("train/loss")[0]
    lab.run("b", code=2, block="streams", start=1, **mine)
    assert "the head needs [B, T, D]" in capsys.readouterr().err


def test_an_addon_with_its_own_generator_and_counter_trains(lab, mine):
    lab.run("straight", addons="noise", steps_budget=4, **mine)
    for stop in (2, None):
        lab.run(addons="noise", steps_budget=4, stop_at_step=stop, **mine)
    lab.assert_identical("a", "straight")


def test_a_vision_tower_is_not_counted_as_active(lab):
    pytest.importorskip("transformers")
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = shape | {"num_key_value_heads": 2, "head_dim": 8}
    vision = shape | {"num_hidden_layers": 3, "image_size": 8, "patch_size": 4}
    both = {"model_type": "gemma3", "text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    for name, config in {"both": both, "text": text | {"model_type": "gemma3_text"}}.items():
        (lab.root / f"{name}.json").write_text(json.dumps(config))
        lab.run(name, model=lab.root / f"{name}.json", tokens_per_param=0.05)
    both, text = lab.summary("both"), lab.summary("text")
    assert both["n_params"] > 2 * both["n_active_params"] == 2 * text["n_params"] and both["step"] == text["step"] > 0


def test_distillation_compares_the_real_ids_of_the_scored_tokens(lab):
    ids = random_ids(16 * 4 + 1)
    labels = ids.copy()
    labels[torch.arange(len(ids)) % 16 > 9] = -100
    rows = (
        {"input_ids": ids[at : at + 17].tolist(), "labels": labels[at : at + 17].tolist()} for at in range(0, 64, 16)
    )
    pytest.importorskip("datasets").Dataset.from_list(list(rows)).save_to_disk(lab.root / "rows")
    plugin = ROOT / "examples" / "distillation.py"
    data = {"trainset_path": lab.root / "rows", "validset_path": None, "vocab_size": 80}
    lab.run("teacher", steps_budget=5, lr=0.1, **data | {"vocab_size": 64})
    lab.run(plugins=plugin, objective="distillation", teacher=lab.out / "teacher", steps_budget=1, lr=0, **data)

    student, teacher = (library.load(lab.out / name, plugins=plugin)[0] for name in ("a", "teacher"))
    (batch,) = open_loaders(tiny(trainset_path=str(lab.root / "rows"), vocab_size=80))[0].micro_batches(0)
    ours, theirs = (
        torch.distributions.Categorical(logits=m.logits(batch.inputs)[..., :64]) for m in (student, teacher)
    )
    divergence, scored = torch.distributions.kl_divergence(theirs, ours), batch.targets != -100
    assert 0 < scored.sum() < 64 and lab.column("train/kl") == pytest.approx(
        [divergence[scored].mean().item()], rel=1e-4
    )
