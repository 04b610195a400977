"""`kilnlm.run` and `kilnlm.load`: train a model, or open a trained one, from Python."""

import functools
import os
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm import plugins
from kilnlm.cli import choose_job
from kilnlm.config import Sweep, from_python, read_sweep
from kilnlm.isolation import has_edited_code, has_only, in_new_process
from kilnlm.messages import UserError, notice
from kilnlm.run_folder import Run, read_summary, run_path
from kilnlm.transfer.load import open_with_values
from kilnlm.vocabulary import Tokenizer
from torch_utils import pytorch_setup, seeded
from train import train


@dataclass(frozen=True)
class PromptTokenizer:
    """The tokenizer that `load` returns. `encode` puts the start token in front, if the model expects one."""

    inner: Tokenizer

    @property
    def eot_id(self) -> int:
        return self.inner.vocabulary.eot_id

    def encode(self, text: str) -> list[int]:
        return [*self.inner.vocabulary.start_ids, *self.inner.encode(text).tolist()]

    def decode(self, ids: Iterable[int]) -> str:
        return self.inner.to_text(list(map(int, ids)))


def run(config: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Train as `kilnlm train --config CONFIG key=value ...` does. `job_idx` picks a sweep's job.

    Without a config the keys have their defaults, or the demo's if no trainset_path is given. If this process has other
    plugins than the run, or code that has been edited since it was imported, the run trains in a child process.
    """
    index = settings.pop("job_idx", None)
    name = os.fspath(config) if config is not None else None if "trainset_path" in settings else "demo"
    sweep = read_sweep(name, from_python(settings))
    labels = sweep.only_code()
    is_clean = labels is not None and has_only(labels if plugins.IMPORTED else ()) and not has_edited_code()
    path = _train(sweep, index) if is_clean else in_new_process(_train, sweep, index)
    result = Run(path, read_summary(path) or {})
    # A signal stopped the run cleanly. Pass it on, or a loop around this call would start its next run.
    reason = result.summary.get("stop_reason") or ""
    if reason.startswith("SIG") and result.summary["status"] == "stopped":
        raise KeyboardInterrupt if reason == "SIGINT" else SystemExit(128 + signal.Signals[reason])
    return result


def _train(sweep: Sweep, index: int | None) -> Path:
    cfg, job = choose_job(sweep, index)
    with seeded(0):  # This restores the caller's random state, from which a search may be drawing its settings.
        train(cfg, job)
    return run_path(cfg)


def load(model: str | os.PathLike[str], **settings: Any) -> tuple[Any, PromptTokenizer | None]:
    """A run, a checkpoint or a Hugging Face model in evaluation mode, on the CPU unless `device` is given.

    `model.save(folder)` writes its weights as a checkpoint, with any changes that have been made to them.
    """
    with seeded(0):
        source = open_with_values(os.fspath(model), from_python(settings))
        loaded: Any = source.load()
        loaded.save = functools.partial(source.save, loaded)
        if "device" in settings:
            loaded.to(pytorch_setup(source.settings).device)
    try:
        return loaded, PromptTokenizer(source.tokenizer()) if source.vocabulary else None
    except UserError as error:
        notice(f"warning: no tokenizer: {error}")
        return loaded, None
