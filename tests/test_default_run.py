"""A default run stays small: its step calls into few source files, and it imports no optional feature."""

import json

from helpers import ROOT, call

MAX_FILES = 20
OPTIONAL = (
    *("kilnlm.memory", "kilnlm.report", "kilnlm.transfer", "kilnlm.sweep", "kilnlm.jobs", "kilnlm.inference.tasks"),
    *("kilnlm.layers.huggingface", "kilnlm.layers.hf_", "transformers"),
    *("kilnlm.plainlm", "kilnlm.parallel", "kilnlm.optim.probes", "kilnlm.optim.optimizers"),
    *("kilnlm.callbacks", "kilnlm.closure", "kilnlm.optim.ema", "kilnlm.optim.norms"),
    *("kilnlm.compare", "kilnlm.study", "kilnlm.check", "kilnlm.capacity", "kilnlm.training_probes", "scipy", "pandas"),
)
# It records the calls of all threads from the start of the third update to the start of the sixth.
PROFILED_RUN = """
import json, sys, threading
sys.path.insert(0, sys.argv[1])
import engine, train

files, updates = set(), 0

def record(frame, event, _):
    global updates
    if event == "call":
        updates += frame.f_code is engine.TorchEngine.update.__code__
        if 3 <= updates < 6:
            files.add(frame.f_code.co_filename)

threading.setprofile(record)
step = engine.TorchEngine.step
engine.TorchEngine.step = lambda *args, **kwargs: (sys.setprofile(record), step(*args, **kwargs))
train.main(sys.argv[2:])
sys.setprofile(None)
print(json.dumps({"files": sorted(files), "modules": sorted(sys.modules)}))
"""


def test_a_default_step_calls_into_few_files_and_a_run_imports_no_optional_feature(lab):
    result = call("-c", PROFILED_RUN, ROOT.resolve(), *lab.arguments("a", steps_budget=7))
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    files = [name.removeprefix(f"{ROOT.resolve()}/") for name in found["files"]]
    ours = {name for name in files if name.startswith("kilnlm/") or ("/" not in name and name.endswith(".py"))}
    assert {"data.py", "models.py", "engine.py", "checkpoint_utils.py", "kilnlm/corpus/stream.py"} <= ours
    assert len(ours) <= MAX_FILES, " ".join(sorted(ours))
    assert [name for name in found["modules"] if name.startswith(OPTIONAL)] == []
