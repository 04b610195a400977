"""What docs/hacking.md tells the author of a plugin, and what kilnlm says after a slip."""

import re

import pytest
import torch
from helpers import ROOT, load_plugins, tiny
from rounding import assert_close

from kilnlm.messages import collect_notices
from kilnlm.study.variants import read_study
from models import construct_model

LOOPED = ROOT / "examples" / "looped.py"
NOTE = f"note: nothing that {LOOPED} registers is selected: set block=looped"


def write(lab, text):
    path = lab.root / "idea.py"
    path.write_text("import kilnlm, torch\nimport torch.nn.functional as F\nfrom torch import nn\n" + text)
    return str(path)


def snippet(name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "hacking.md").read_text(), re.DOTALL)
    (block,) = (block for block in blocks if f'("{name}"' in block)
    return block


@pytest.mark.parametrize(
    ("closure", "method", "message"),
    [
        (False, "update(self): pass", "has no step method: it needs step(self)"),
        (True, "update(self): pass", "has no step method: it needs step(self, closure)"),
        (False, "step(self): 1 / 0", "failed in a trial"),
    ],
)
def test_an_optimizer_that_cannot_step_is_refused_with_its_file(lab, capsys, closure, method, message):
    text = f"@kilnlm.optimizer('mine', closure={closure})\nclass Mine(torch.optim.Optimizer):\n"
    plugin = write(
        lab, text + f"    def __init__(self, groups, cfg): super().__init__(groups, {{}})\n    def {method}\n"
    )
    lab.run(code=2, plugins=plugin, optim="mine")
    assert f"the optimizer mine in {plugin} {message}" in capsys.readouterr().err


def test_a_run_names_its_parts_and_a_plugin_of_which_it_selects_none(lab, capsys):
    only_settings = write(lab, "kilnlm.setting('shift', 2, 'a count')")
    settings = {"plugins": f"{LOOPED},{only_settings}", "steps_budget": 1}
    lab.run(**settings)
    printed = capsys.readouterr().err
    assert NOTE in printed and printed.count("is selected") == 1 and "\nparts" not in printed
    lab.run("b", **settings, block="looped", optim="sgd")
    printed = capsys.readouterr().err
    assert "\nparts       block=looped optim=sgd\n" in printed and "is selected" not in printed


@pytest.mark.parametrize("block", ["looped", None])
def test_a_sweep_or_a_study_gets_that_note_only_if_no_job_selects_a_part(lab, kilnlm, block):
    overrides = [f"plugins={LOOPED}", "steps_budget=1"]
    with collect_notices() as of_study:
        read_study(str(lab.config), overrides, ["block=looped" if block else "optim=sgd"], [], 1, 1)
    lab.write_config(plugins=str(LOOPED), steps_budget=1, variants=[{"lr": 0.1}, {"block": block}])
    with collect_notices() as of_sweep:
        kilnlm("sweep", *lab.arguments("s", "--list"))
    with collect_notices() as of_job:
        lab.run("s", "--job_idx=0")
    assert [notes.count(NOTE) for notes in (of_study, of_sweep, of_job)] == [0 if block else 1] * 3


@pytest.mark.parametrize("causal", [True, False])
def test_an_objective_logs_during_validation_only_if_it_is_not_causal(lab, causal):
    text = f"""
@kilnlm.objective("logging", causal={causal})
class Logging(nn.Module):
    def __init__(self, cfg):
        super().__init__()

    def forward(self, logits, targets, context):
        context.log("seven", torch.full([len(logits)], 7.0))
        return F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
"""
    lab.run(plugins=write(lab, text), objective="logging", steps_budget=1)
    assert lab.column("train/seven") == [7] and lab.column("valid/seven") == ([] if causal else [7])


@torch.no_grad()
def test_repeated_blocks_decode_from_caches_of_their_own(lab):
    plugin = write(lab, snippet("two_blocks"))
    load_plugins(plugin)
    model = construct_model(tiny(plugins=plugin, block="two_blocks", n_layers=5)).eval()
    assert [list(model.layers).index(block) for block in model.layers] == [0, 1, 0, 1, 0]
    ids = torch.arange(6)[None]
    _, cache = model.next_logits(ids[:, :-1])
    assert_close(model.next_logits(ids, cache)[0], model.logits(ids)[:, -1])


def test_a_closure_can_give_the_gradient_of_sampled_labels(lab, capsys):
    optimizer = """
@kilnlm.optimizer("sophia", closure=True, check=lambda cfg: cfg.grad_clip and "sophia needs grad_clip=null")
class OnSampledLabels(torch.optim.AdamW):
    def __init__(self, groups, cfg):
        super().__init__(groups)

    def step(self, closure):
        SampledLabels.on = True
        closure()
        SampledLabels.on = False
        super().step()
"""
    settings = {"plugins": write(lab, snippet("sampled_labels") + optimizer), "optim": "sophia", "steps_budget": 3}
    lab.run(code=2, **settings)
    assert "sophia needs grad_clip=null" in capsys.readouterr().err
    lab.run("true_labels", **settings, grad_clip=None)
    settings |= {"objective": "sampled_labels", "grad_clip": None}
    lab.run("straight", **settings)
    for stop in (2, None):
        lab.run(**settings, stop_at_step=stop)
    lab.assert_identical("a", "straight")
    sampled, true = lab.column("grad_norm"), lab.column("grad_norm", "true_labels")
    assert sampled[0] == pytest.approx(true[0], rel=1e-4) and sampled[1:] != pytest.approx(true[1:], rel=1e-4)
