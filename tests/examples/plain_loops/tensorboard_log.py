import plain
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SETTINGS = plain.TRANSFORMER | {"callbacks": "tensorboard"}


def losses(weights, batches, folder):
    """The callback leaves training as it is, and TensorBoard's own reader finds these losses in its files."""
    found = plain.train(weights, batches, lambda x, y, step: plain.cross_entropy(plain.logits(weights, x), y))
    events = EventAccumulator(str(folder / "runs" / "a" / "tensorboard")).Reload().Scalars("train/loss")
    assert {event.step: event.value for event in events} == pytest.approx(dict(enumerate(found, 1)), abs=1e-4)
    return found
