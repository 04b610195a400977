"""Random tokens in place of data that doesn't exist yet, so that `kilnlm check` can come before `kilnlm prepare`."""

import contextlib
import glob
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kilnlm import files
from kilnlm.corpus.demo import DEMO_PATHS
from kilnlm.corpus.paths import HUB_PREFIX
from kilnlm.messages import UserError
from kilnlm.settings import Settings

ROWS = 64
DOCUMENT_TOKENS = 1000


def missing_data(cfg: Settings) -> list[str]:
    """The data paths at which there is nothing yet. Data that is there but faulty is left to give its own error."""
    train, valid = cfg.trainset_path, cfg.validset_path if cfg.eval is not False else None
    train_paths = [path for path, weight in train.items() if weight] if isinstance(train, dict) else [train]
    valid_paths = valid.values() if isinstance(valid, dict) else [valid]
    return [path for path in (*train_paths, *valid_paths) if path and not _exists(path)]


def _exists(name: str) -> bool:
    if name in DEMO_PATHS or name.startswith(HUB_PREFIX):
        return True
    path = files.user_path(name)
    return path.exists() or bool(glob.glob(str(path), recursive=True))


@contextlib.contextmanager
def random_data(cfg: Settings) -> Iterator[Settings]:
    """The same settings, except that they train on random tokens and name no data to score."""
    if not cfg.vocab_size:
        raise UserError("without the data, the size of its vocabulary isn't known: set vocab_size")
    separator = cfg.separator_id or 0
    ids = np.random.default_rng(0).integers(cfg.vocab_size, size=ROWS * cfg.seq_len + 1)
    ids[::DOCUMENT_TOKENS] = separator
    changes: dict[str, Any] = {"validset_path": None, "eval": None, "eval_tasks": None, "separator_id": separator}
    if cfg.epochs:  # The run's length is unknown, so any that has room for its schedule will do.
        changes |= {"epochs": None, "steps_budget": 1 << 30}
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "random.npy"), ids)
        yield cfg.replace(trainset_path=str(Path(folder, "random.npy")), **changes)
