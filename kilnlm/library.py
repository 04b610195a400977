"""`kilnlm.run` and `kilnlm.load`: train a model, or open a trained one, from Python."""

import os
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kilnlm import tokenization
from kilnlm.experiment.jobs import choose_job
from kilnlm.experiment.run_files import read_summary, run_path
from kilnlm.experiment.runs import Run
from kilnlm.messages import UserError, notice
from kilnlm.settings.config_file import sweep_of
from kilnlm.settings.reading import Entry, python_entries
from kilnlm.transfer.source import open_with_entries
from torch_utils import pytorch_setup, seeded
from train import train


@dataclass(frozen=True)
class PromptTokenizer:
    """The tokenizer that `load` returns. `encode` puts the start token in front, if the model expects one."""

    inner: tokenization.Tokenizer

    @property
    def eot_id(self) -> int:
        return self.inner.vocabulary.eot_id

    def encode(self, text: str) -> list[int]:
        return [*self.inner.vocabulary.start_ids, *self.inner.encode(text).tolist()]

    def decode(self, ids: Iterable[int]) -> str:
        return self.inner.to_text(list(map(int, ids)))


def run(config: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Train as `kilnlm train --config CONFIG key=value ...` does. `job_idx` picks a sweep's job.

    Without a config the keys have their defaults, or the demo's if no trainset_path is given.
    """
    index = settings.pop("job_idx", None)
    name = os.fspath(config) if config is not None else None if "trainset_path" in settings else "demo"
    cfg, job = choose_job(sweep_of(name, _entries(settings)), index)
    with seeded(0):  # This restores the caller's random state, from which a search may be drawing its settings.
        train(cfg, job)
    result = Run(run_path(cfg), read_summary(run_path(cfg)) or {})
    # A signal stopped the run cleanly. Pass it on, or a loop around this call would start its next run.
    reason = result.summary.get("stop_reason") or ""
    if reason.startswith("SIG") and result.summary["status"] == "stopped":
        raise KeyboardInterrupt if reason == "SIGINT" else SystemExit(128 + signal.Signals[reason])
    return result


def load(model: str | os.PathLike[str], **settings: Any) -> tuple[Any, PromptTokenizer | None]:
    """A run, a checkpoint or a Hugging Face model in evaluation mode, on the CPU unless `device` is given."""
    with seeded(0):
        source = open_with_entries(os.fspath(model), _entries(settings))
        loaded = source.load()
        if "device" in settings:
            loaded.to(pytorch_setup(source.settings).device)
    try:
        return loaded, PromptTokenizer(source.tokenizer()) if source.vocabulary else None
    except UserError as error:
        notice(f"warning: no tokenizer: {error}")
        return loaded, None


def _entries(settings: dict[str, Any]) -> list[Entry]:
    """One call is one job, so a list of plugins or mixers can only mean them all."""
    joined = {
        name: ",".join(map(str, value))
        for name, value in settings.items()
        if name in ("plugins", "mixers", "addons") and isinstance(value, list | tuple)
    }
    return python_entries(settings | joined)
