"""Score a model on its validation sets. Training and `kilnlm eval` both do it through this function."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from data import ValidLoader
from engine import mean_loss
from kilnlm.corpus.datasets import Datasets
from kilnlm.layers.metrics import LayerMetrics
from kilnlm.resolve import Resolved
from torch_utils import World, all_sum


class Accuracy:
    """Counts the scored targets, and those that were the most likely token."""

    def __init__(self) -> None:
        self.hits: Tensor | int = 0
        self.scored = 0

    def __call__(self, logits: Tensor, targets: Tensor) -> None:
        self.hits = self.hits + (logits.argmax(-1) == targets).sum()
        self.scored += len(targets)


def validation_metrics(
    model: Any,
    datasets: Datasets,
    cfg: Resolved,
    world: World,
    watching: Callable[[Iterable[Any]], Iterable[Any]] = iter,
    detailed: bool = False,
) -> dict[str, Any]:
    """The loss and bits per byte of each set, what the layers logged, and the accuracy of the sets with labels.

    With `detailed`, every set gets its accuracy and its number of scored tokens. `watching` wraps the batches, and may
    raise to interrupt. Every rank must call this, with the model in eval mode.
    """

    def score(one_set: Datasets) -> dict[str, Any]:
        assert one_set.valid
        accuracy = Accuracy() if detailed or one_set.valid.is_labelled else None
        logged = LayerMetrics(accuracy)
        loss = mean_loss(model, watching(ValidLoader(one_set, cfg, world)), world, logged)
        # The loss of an objective that is not causal is no cross-entropy, so it has no bits per byte.
        metrics: dict[str, Any] = one_set.valid_metrics(loss, cfg) if model.causal else {"valid/loss": loss}
        if accuracy:
            hits, scored = all_sum([int(accuracy.hits), accuracy.scored], world)
            metrics["valid/accuracy"] = hits / scored
            if detailed:
                metrics["tokens"] = round(scored)
        for name, mean in logged.means(1, world).items():
            metrics.setdefault(f"valid/{name}", mean)
        return metrics

    return datasets.on_each_set(score)
