"""What all ranks must do together: wait for the last save, compile or not, and time out."""

import json

import pytest
from helpers import ROOT, call

pytestmark = pytest.mark.slow
SLOW_SAVE = """
import time, checkpoint_utils, train
save = checkpoint_utils.save_checkpoint
checkpoint_utils.save_checkpoint = lambda *arguments: (time.sleep(2), save(*arguments))
print_ending = train.print_ending
def ending(given, step, finished, reason, folder):
    assert (folder / "ckpt_step_2").exists(), "this rank went on before the save"
    print_ending(given, step, finished, reason, folder)
train.print_ending = ending
"""
NO_COMPILER = """
import os, torch
def compile(function, **options):
    if os.environ["RANK"] == "1":
        raise RuntimeError("rank 1 has no compiler")
    return function
torch.compile = compile
"""
TIMEOUTS = """
import kilnlm, torch
@kilnlm.callback("timeouts")
class Timeouts:
    def __init__(self, cfg, model):
        self.groups = model.head_weight.device_mesh.get_all_groups()
    def after_update(self, step, optimizers):
        options = [group._get_backend(torch.device("cpu")).options for group in self.groups]
        return {"groups": len(options), "timeout": min(one._timeout.total_seconds() for one in options)}
"""
WITHIN_NODE = {"parallel": "fsdp", "shard_within_node": True, "callbacks": "timeouts"}


def launch(lab, plugin, **changes):
    (lab.root / "mine.py").write_text(plugin)
    return lab.launch(ranks=2, plugins=lab.root / "mine.py", steps_budget=2, batch_size=4, **changes)


def test_every_rank_waits_for_the_last_save(lab):
    (lab.root / "mine.py").write_text(SLOW_SAVE)
    (lab.root / "commands.json").write_text(
        json.dumps([lab.arguments("a", plugins=lab.root / "mine.py", steps_budget=2)])
    )
    result = call(ROOT / "tests" / "many_runs.py", lab.root / "commands.json", ranks=2)
    assert result.returncode == 0 and lab.steps() == [2], result.stderr


def test_if_one_rank_cannot_compile_none_does_and_the_reason_is_shown(lab):
    result = launch(lab, NO_COMPILER, torch_compile=True)
    assert "rank 1 has no compiler" in result.stderr and not lab.summary()["hardware"]["compiled"]


def test_the_groups_within_and_between_nodes_have_our_timeout(lab):
    launch(lab, 'import os\nos.environ["LOCAL_WORLD_SIZE"] = "1"' + TIMEOUTS, **WITHIN_NODE)
    assert (lab.column("train/groups"), lab.column("train/timeout")) == ([2, 2], [3600, 3600])
