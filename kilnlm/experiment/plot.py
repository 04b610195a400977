"""loss.png."""

from pathlib import Path
from typing import Any


def plot_losses(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and needed only at the end.

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, style in (("train/loss", {"linewidth": 1}), ("valid/loss", {"marker": "o", "markersize": 4})):
        points = [(row["step"], row[key]) for row in rows if key in row]
        if points:
            label = f"{key.partition('/')[0]} (last {points[-1][1]:.4f})"
            axes.plot(*zip(*points, strict=True), label=label, **({"marker": "o"} if len(points) == 1 else style))
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
