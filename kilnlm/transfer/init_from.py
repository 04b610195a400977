"""What `model`, `init_from` and `reinit` mean for a run: its architecture and its first weights.

A run that trains kilnlm's own transformer from scratch never imports this file.
"""

import dataclasses
import fnmatch
import functools
from typing import Any

import torch
from torch import Tensor

from checkpoint_utils import load_weights
from kilnlm.corpus.datasets import Datasets
from kilnlm.identity import DataFacts, Record, difference, other_layers
from kilnlm.layers.hf_config import GENERATION, ORIGIN, read_config
from kilnlm.messages import UserError, did_you_mean, notice
from kilnlm.plugins import known
from kilnlm.resolve import resolve_model
from kilnlm.run_folder import read_summary, run_path
from kilnlm.saved_state import own_tensors
from kilnlm.settings import MODEL, TRANSFORMER_KEYS, Settings, describe_values, is_whole_model
from kilnlm.tokenization import located
from kilnlm.transfer.load import Source, open_source
from models import LanguageModel
from torch_utils import World, all_gather, derive_seed, full_tensor, weights_checksum


class StartingPoint:
    """The other model that a run takes its architecture or its first weights from."""

    checksum: str | None = None  # of the weights that were loaded

    def __init__(self, given: Settings) -> None:
        self.given = given

    @functools.cached_property
    def source(self) -> Source:
        """The model that init_from names. Opening it verifies its checksums, so that is done only once."""
        assert self.given.init_from
        return open_source(self.given.init_from, self.given, weights_only=True)

    def tokenizer_name(self) -> str | None:
        """The tokenizer that raw text is to be encoded with."""
        if not self.given.init_from or not self.source.vocabulary:
            return None
        return located(self.source.vocabulary).name

    def data_facts(self, datasets: Datasets) -> DataFacts:
        """The data's facts, with the vocabulary size and the Hugging Face config that the model brings."""
        try:
            if self.given.init_from:
                vocab_size, hf_config = self._architecture_of_source(datasets)
            else:
                vocab_size, hf_config = datasets.facts.vocab_size, self._config_for_training_from_scratch(datasets)
        except UserError as error:
            earlier = self._run_to_continue()
            if not earlier:
                raise
            notice(f"note: going on with the architecture that the run recorded ({error})")
            vocab_size, hf_config = earlier.data.vocab_size, earlier.data.hf_config
        if hf_config and self.given.mup_base_width:
            raise UserError("muP is only for model=transformer: set mup_base_width=null")
        return dataclasses.replace(datasets.facts, vocab_size=vocab_size, hf_config=hf_config)

    def load_weights(self, model: LanguageModel, world: World) -> None:
        """Give the model the weights of init_from, except those that reinit names, and keep their checksum."""
        if not self.given.init_from:
            return
        weights = self.source.weights()
        self.checksum = weights_checksum(weights)
        if len(set(all_gather(self.checksum, world))) > 1:
            raise UserError(
                f"{self.source.name} got a newer checkpoint while the ranks read it: name one of its checkpoints"
            )
        load_weights(model, _with_own_objective(weights, model) | _reinitialized(model), self.source.name)

    def _run_to_continue(self) -> Record | None:
        """A run that has already trained, or a branch of one, no longer needs the model that it started from."""
        given = self.given
        for name in (given.exp_name, given.resume_exp_name):
            summary = read_summary(run_path(given, name))
            if summary and summary["step"]:
                record = Record.from_json(summary)
                same_origin = (record.settings.model, record.settings.init_from) == (given.model, given.init_from)
                return record if same_origin and not given.over_write else None
        return None

    def _config_for_training_from_scratch(self, datasets: Datasets) -> dict[str, Any]:
        config, eot = read_config(self.given.model, self.given), datasets.separator_id
        config.get("text_config", config).update(
            vocab_size=datasets.facts.vocab_size, bos_token_id=eot, eos_token_id=eot, pad_token_id=None
        )
        return config

    def _architecture_of_source(self, datasets: Datasets) -> tuple[int, dict[str, Any] | None]:
        given = self.given
        own_config = None if given.model == "transformer" or is_whole_model(given) else read_config(given.model, given)
        source = self.source.untied_if_saved_so()
        source.check_tokenizer_of(datasets.vocabulary, "trainset_path")
        vocab_size, asked = source.settings.vocab_size, datasets.facts.vocab_size
        if asked > vocab_size or given.vocab_size not in (None, vocab_size):
            raise UserError(f"init_from has a vocab_size of {vocab_size}, but this run asks for {asked}")
        if not source.hf_config or is_whole_model(given):
            ours, theirs = vars(resolve_model(given, vocab_size, datasets.facts.n_rows)), vars(source.settings)
            of_plugins = [name for name, key in known("setting").items() if key.title == MODEL and name in theirs]
            shape = ("model", *TRANSFORMER_KEYS, *of_plugins)
            changed = [name for name in difference(ours, theirs) if name in shape]
            if needed := {name: theirs[name] for name in changed if name not in other_layers(given, changed)}:
                raise UserError(f"init_from is another model than these settings build: set {describe_values(needed)}")
        elif own_config:
            own_config.get("text_config", own_config)["vocab_size"] = vocab_size
            own_config |= {key: value for key, value in source.hf_config.items() if key in (GENERATION, ORIGIN)}
        return vocab_size, own_config or source.hf_config


def _with_own_objective(weights: dict[str, Tensor], model: LanguageModel) -> dict[str, Tensor]:
    """The run may have another objective than init_from had. Its parameters are taken over only if all of them fit."""
    theirs = {key: tensor for key, tensor in weights.items() if key.startswith("model.objective.")}
    ours = {f"model.{name}": tensor for name, tensor in own_tensors(model).items() if name.startswith("objective.")}
    if {key: tensor.shape for key, tensor in theirs.items()} == {key: tensor.shape for key, tensor in ours.items()}:
        return weights
    kept = {key: tensor for key, tensor in weights.items() if key not in theirs}
    return kept | {key: full_tensor(tensor) for key, tensor in ours.items()}


def _reinitialized(model: LanguageModel) -> dict[str, Tensor]:
    """New values for the parameters that the patterns in `reinit` match, under a checkpoint's keys."""
    cfg, weights = model.cfg, {}
    full_names = {name.removeprefix("lm."): name for name, _ in model.named_parameters()}
    for pattern in filter(None, map(str.strip, (cfg.reinit or "").split(","))):
        matched = [name for name in full_names if fnmatch.fnmatchcase(name, pattern)]
        if not matched:
            hint = did_you_mean(pattern, full_names)
            raise UserError(f"reinit: {pattern} matches no parameter's whole name (* is a wildcard); {hint}")
        notice(f"reinit {pattern}: {', '.join(matched)}")
        for name in (full_names[short] for short in matched):
            # Xavier initialization is only defined for matrices, so a vector keeps the value of the new model.
            value = full_tensor(model.get_parameter(name).detach())
            if value.ndim > 1:
                generator = torch.Generator().manual_seed(derive_seed(cfg.seed, "reinit", name))
                value = torch.nn.init.xavier_normal_(torch.empty(value.shape), generator=generator)
            weights[f"model.{name}"] = value
    return weights
