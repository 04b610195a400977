"""The CUDA branch of the estimates and of micro_batch_size=auto. test_on_pretend_gpu.py runs this too."""

import json
import re

import pytest
import torch
from helpers import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]
HUNGRY = {"plugins": ROOT / "tests" / "plugins" / "hungry.py", "mlp_class": "hungry", "device": "cuda"}
HUNGRY |= {"steps_budget": 2, "batch_size": 32}


def test_check_predicts_the_allocated_peak_and_auto_minds_the_reserved_one(lab, kilnlm):
    predicted = json.loads(kilnlm("check", *lab.arguments("a", "--json", **HUNGRY, micro_batch_size=32)))
    assert re.search(r"GiB reserved.*\n.*host's memory", kilnlm.err), kilnlm.err
    lab.launch("whole", **HUNGRY, micro_batch_size=32, env={"NEW_PROCESS": "1"})  # As the trial had one of its own.
    peak = lab.summary("whole")["peak_memory"]
    assert predicted["peak_memory"] == pytest.approx(peak, rel=0.2)

    fraction = peak / torch.cuda.mem_get_info()[1]  # 32 rows would leave no margin.
    lab.launch(**HUNGRY, micro_batch_size="auto", set_memory_fraction=fraction, env={"NEW_PROCESS": "1"})
    assert lab.summary()["settings"]["micro_batch_size"] < 32
