"""Draw the sweep of examples/mqar.yaml: python examples/mqar_plot.py runs/mqar mqar.svg"""

import itertools
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

import kilnlm

accuracies = defaultdict(lambda: defaultdict(dict))  # by mixer, pairs and learning rate
for run in kilnlm.read_runs(sys.argv[1]):
    if run.summary["status"] == "finished":
        pairs = int(Path(run.settings["validset_path"]).parent.name)
        accuracies[run.settings["mixers"]][pairs][run.settings["lr"]] = 100 * run.metrics[-1]["valid/accuracy"]

figure = Figure(figsize=(5, 3), layout="constrained")
axes = figure.add_subplot(
    xlabel="pairs in a row", ylabel="% recalled, at the best learning rate", ylim=(0, 104), xscale="log"
)
for (mixer, by_pairs), marker in zip(sorted(accuracies.items()), itertools.cycle("os^v")):
    best = {pairs: max(by_lr.items(), key=lambda pair: pair[1]) for pairs, by_lr in sorted(by_pairs.items())}
    print(mixer, *(f"{pairs} pairs: {percent:.1f}% at {lr}" for pairs, (lr, percent) in best.items()), sep="; ")
    axes.plot(list(best), [percent for _, percent in best.values()], marker=marker, fillstyle="none", label=mixer)
    axes.set_xticks(list(best), map(str, best))
axes.minorticks_off()
axes.grid(alpha=0.3)
axes.legend()
figure.savefig(sys.argv[2], metadata={"Date": None} if sys.argv[2].endswith(".svg") else None)
