"""What `model`, `init_from` and `reinit` mean for a run: its architecture, and its first weights."""

import dataclasses
import fnmatch
import hashlib
from typing import Any

import torch

from checkpoint_utils import check_shapes
from engine import TorchEngine
from kilnlm.corpus.datasets import Datasets
from kilnlm.corpus.tokenizers import Vocabulary, located
from kilnlm.experiment.identity import tokenizer_copies
from kilnlm.experiment.record import DataFacts, Record
from kilnlm.experiment.run_files import read_summary, run_path
from kilnlm.layers.hf_config import GENERATION, ORIGIN, read_config
from kilnlm.messages import UserError, did_you_mean, notice
from kilnlm.optim.state import write_state
from kilnlm.settings.keys import MODEL, TRANSFORMER_KEYS, Settings, all_keys, spell
from kilnlm.settings.resolve import resolve
from kilnlm.transfer.source import open_source
from torch_utils import all_gather, derive_seed, full_tensor


def with_architecture(given: Settings, datasets: Datasets) -> DataFacts:
    """The data's facts, with the Hugging Face config and the vocabulary size that the model brings."""
    if given.model == "transformer" and not given.init_from:
        return datasets.facts
    summaries = (read_summary(run_path(given, name)) for name in (given.exp_name, given.resume_exp_name))
    earlier = next((Record.from_json(summary) for summary in summaries if summary and summary["step"]), None)
    try:
        vocab_size, hf_config = _architecture(given, datasets)
    except UserError as error:
        # A run that has a checkpoint no longer needs what it started from.
        origin = earlier and (earlier.settings.model, earlier.settings.init_from)
        if not earlier or given.over_write or origin != (given.model, given.init_from):
            raise
        notice(f"note: going on with the architecture that the run recorded ({error})")
        vocab_size, hf_config = earlier.data.vocab_size, earlier.data.hf_config
    if hf_config and given.mup_base_width:
        raise UserError("muP is only for model=transformer: set mup_base_width=null")
    return dataclasses.replace(datasets.facts, vocab_size=vocab_size, hf_config=hf_config)


def tokenizer_of_start(given: Settings) -> str | None:
    """For raw text: that of the run that this one goes on from, or else that of init_from."""
    for copy in tokenizer_copies(given):
        summary = read_summary(copy.parent)
        if summary and summary["step"] and summary["data"]["tokenizer"]:
            return located(Vocabulary(**summary["data"]["tokenizer"]), copy).name
    vocabulary = open_source(given.init_from, given, new_run=True).vocabulary if given.init_from else None
    return located(vocabulary).name if vocabulary else None


def _architecture(given: Settings, datasets: Datasets) -> tuple[int, dict[str, Any] | None]:
    vocab_size = datasets.facts.vocab_size
    hf_config = None if given.model == "transformer" else read_config(given.model, given)
    if not given.init_from:
        assert hf_config
        eot = datasets.separator_id
        hf_config.get("text_config", hf_config).update(
            vocab_size=vocab_size, bos_token_id=eot, eos_token_id=eot, pad_token_id=None
        )
        return vocab_size, hf_config

    source = open_source(given.init_from, given, new_run=True).as_saved()
    source.check_fits(datasets.vocabulary, "trainset_path")
    theirs = source.settings
    if vocab_size > theirs.vocab_size or given.vocab_size not in (None, theirs.vocab_size):
        raise UserError(f"init_from has a vocab_size of {theirs.vocab_size}, but this run asks for {vocab_size}")
    if not source.hf_config:
        ours = resolve(given, theirs.vocab_size, datasets.facts.n_rows, 1)
        own = [name for name in theirs.own if all_keys(given.plugins)[name].kind == MODEL]
        if differing := [
            key for key in ("model", *TRANSFORMER_KEYS, *own) if getattr(ours, key) != getattr(theirs, key)
        ]:
            needed = " ".join(f"{key}={spell(getattr(theirs, key))}" for key in differing)
            raise UserError(f"init_from is another model than these settings build: set {needed}")
    elif hf_config:
        hf_config.get("text_config", hf_config)["vocab_size"] = theirs.vocab_size
        hf_config |= {key: value for key, value in source.hf_config.items() if key in (GENERATION, ORIGIN)}
    return theirs.vocab_size, hf_config or source.hf_config


def load_initial_weights(engine: TorchEngine) -> str | None:
    """Returns their digest."""
    cfg = engine.cfg
    if not cfg.init_from:
        return None
    weights = open_source(cfg.init_from, cfg, new_run=True).weights()
    check_shapes(weights, engine.model, cfg.init_from)
    digest = hashlib.sha256()
    for key in sorted(weights):
        digest.update(weights[key].contiguous().flatten().view(torch.uint8).numpy().data)
    if len(set(all_gather(digest.hexdigest(), engine.world))) > 1:
        raise UserError(f"{cfg.init_from} got a newer checkpoint while the ranks read it: name one of its checkpoints")
    names = {name.removeprefix("lm."): name for name in engine.params}
    for pattern in filter(None, map(str.strip, (cfg.reinit or "").split(","))):
        if not (matched := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
            hint = did_you_mean(pattern, names)
            raise UserError(f"reinit: {pattern} matches no parameter's whole name (* is a wildcard); {hint}")
        notice(f"reinit {pattern}: {', '.join(matched)}")
        for name in (names[short] for short in matched):
            fresh = full_tensor(engine.params[name].detach())  # A vector has no fans, so it starts as in a new model.
            if fresh.ndim > 1:
                generator = torch.Generator().manual_seed(derive_seed(cfg.seed, "reinit", name))
                fresh = torch.nn.init.xavier_normal_(torch.empty(fresh.shape), generator=generator)
            weights[f"model.{name}"] = fresh
    write_state(engine.model, [], weights)
    return digest.hexdigest()[:16]
