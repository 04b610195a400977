"""Train two models, compare them and load the better one, all from Python: `python examples/notebook.py [STEPS]`."""

import sys
from pathlib import Path

import torch

import kilnlm

plugin = Path(__file__).with_name("sparse_mlp.py")
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100

for weight in (0.0, 1.0):
    own = {"plugins": plugin, "mlp_class": "sparse", "sparsity_weight": weight}
    kilnlm.run("demo", **own, steps_budget=steps, sample_tokens=0, exp_name=f"sparsity/weight_{weight}")

runs = kilnlm.read_runs("runs/sparsity")
for run in runs:
    weight, loss, active = run.settings["sparsity_weight"], run.summary["valid/loss"], run.metrics[-1]["train/active"]
    print(f"weight {weight}: loss {loss:.3f}, {active:.1%} of units active")

best = min(runs, key=lambda run: run.summary["valid/loss"])
model, tokenizer = kilnlm.load(best.path, plugins=plugin)
logits = model.logits(torch.tensor([tokenizer.encode("of th")]))
print("after 'of th' comes", repr(tokenizer.decode([logits[0, -1].argmax()])))
