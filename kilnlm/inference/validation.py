"""Score a model on its validation sets. Training and `kilnlm eval` both do it through this function."""

from collections.abc import Callable, Iterable
from typing import Any

from data import ValidLoader
from engine import mean_loss
from kilnlm.corpus.datasets import Datasets
from kilnlm.layers.labelled import LabelledHead
from kilnlm.layers.loss import head_loss
from kilnlm.settings.resolve import Resolved
from torch_utils import World, all_sum


def validation_metrics(
    model: Any,
    datasets: Datasets,
    cfg: Resolved,
    world: World,
    watching: Callable[[Iterable[Any]], Iterable[Any]] = iter,
    detailed: bool = False,
) -> dict[str, float]:
    """The loss and bits per byte of each set, and the accuracy of those with labels.

    With `detailed`, every set gets its accuracy and its number of scored tokens. `watching` wraps the batches, and may
    raise to interrupt. Every rank must call this, with the model in eval mode.
    """

    def score(one_set: Datasets) -> dict[str, float]:
        assert one_set.valid
        head = LabelledHead() if detailed or one_set.valid.is_labelled else None
        # The loss function depends on the set, and training must get its own back unchanged.
        of_training, model.loss_fn = model.loss_fn, head or head_loss
        try:
            loss = mean_loss(model, watching(ValidLoader(one_set, cfg, world)), world)
        finally:
            model.loss_fn = of_training
        metrics = one_set.valid_metrics(loss, cfg)
        if head:
            metrics["valid/accuracy"] = head.accuracy(world)
            if detailed:
                metrics["tokens"] = round(all_sum([int(head.scored)], world)[0])
        return metrics

    return datasets.on_each_set(score)
