"""A trained model, wherever it is: a run folder, a checkpoint, or a Hugging Face name or folder."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from checkpoint_utils import check_shapes, read_tensors
from corpus.tokenizers import Vocabulary, load_vocabulary
from experiment.checkpoint_folder import (
    META,
    Checkpoint,
    Damaged,
    checkpoint_path,
    checkpoint_steps,
    open_checkpoint,
    open_own_checkpoint,
)
from experiment.plainlm_folder import pth_path, pth_steps
from experiment.record import Record
from experiment.run_files import read_summary
from layers.hf_config import GENERATION, ORIGIN, build_config, load_transformers, read_config, read_generation
from models import LanguageModel, construct_model
from optim.state import own_tensors, write_state
from settings.config_file import read_overrides
from settings.keys import MODEL, Settings, keys_of_kind
from settings.plugins import LOADED
from settings.registry import known, layer_names, listed
from settings.resolve import Resolved
from support import files
from support.messages import UserError, first_line, notice
from transfer import plainlm

LOADING_KEYS = ("plugins", "device", "tokenizer", "trust_remote_code", "import_packages")
# All that a checkpoint may decide. The rest, trust_remote_code above all, is for whoever opens it.
INHERITED = (*keys_of_kind(MODEL), "validset_path", "valid_tokens", "token_dtype", "intra_doc_masking", "separator_id")
DEFAULT_SEQ_LEN = 1024


@dataclass(frozen=True)
class Source:
    name: str
    settings: Resolved
    hf_config: dict[str, Any] | None
    vocabulary: Vocabulary | None
    checkpoint: Checkpoint | None

    @property
    def pretrained_from(self) -> str | None:
        config = self.hf_config or {}
        return config.get(ORIGIN) or (config.get("_name_or_path") if self.settings.init_from else None)

    @property
    def stop_ids(self) -> list[int]:
        """Beside end-of-text, a pretrained model may end a turn with other ids."""
        ids = (self.hf_config or {}).get(GENERATION, {}).get("eos_token_id")
        return ids if isinstance(ids, list) else [] if ids is None else [ids]

    def weights(self) -> dict[str, Tensor]:
        """Under a checkpoint's keys."""
        if self.checkpoint:
            return {key: value for key, value in read_tensors(self.checkpoint).items() if key.startswith("model.")}
        return {f"model.lm.{name}": tensor for name, tensor in own_tensors(self._pretrained()).items()}

    def as_saved(self) -> "Source":
        """Its config may call the head tied although another was saved. Like transformers, believe the weights."""
        config = self.hf_config or {}
        if self.checkpoint or not config.get("text_config", config).get("tie_word_embeddings"):
            return self
        model = self._pretrained()
        if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
            return self
        notice(f"note: {self.name} has a head of its own, so it is untied although its config says otherwise")
        untied = {"tie_word_embeddings": False}
        inner = {"text_config": config["text_config"] | untied} if "text_config" in config else {}
        return dataclasses.replace(self, hf_config=config | untied | inner)

    def _pretrained(self) -> Any:
        assert self.hf_config
        try:
            model, report = load_transformers(self.settings).AutoModelForCausalLM.from_pretrained(
                self.hf_config["_name_or_path"] or self.name,
                config=build_config(self.hf_config, self.settings),
                dtype=torch.float32,
                trust_remote_code=self.settings.trust_remote_code,
                output_loading_info=True,
            )
        except Exception as error:
            raise UserError(f"cannot load the weights of {self.name}: {first_line(error)}") from None
        if report["missing_keys"]:
            raise UserError(f"{self.name} has no weights for {min(report['missing_keys'])}")
        return model

    def load(self) -> LanguageModel:
        model, weights = construct_model(self.settings, hf_config=self.as_saved().hf_config), self.weights()
        check_shapes(weights, model, self.name)
        write_state(model, [], weights)
        return model.eval()

    def check_fits(self, data: Vocabulary | None, what: str) -> None:
        if not data or not self.vocabulary:
            notice(f"warning: cannot check that {what} has the tokenizer of {self.name}, as one doesn't name it")
        elif data.identity != self.vocabulary.identity:
            raise UserError(
                f"{self.name} has the tokenizer {self.vocabulary.name}, but {what} was made with {data.name}: "
                f"prepare it with --tokenizer {self.vocabulary.name}"
            )
        elif data.start_id != self.vocabulary.start_id:
            notice(f"warning: only one of {self.name} and {what} has a start token: prepare the data again")


def open_with_overrides(name: str, overrides: list[str], more_keys: tuple[str, ...] = ()) -> Source:
    """For the commands that take MODEL [key=value ...]."""
    return open_with_changes(name, read_overrides(overrides, (*LOADING_KEYS, *more_keys)))


def open_with_changes(name: str, changes: dict[str, Any]) -> Source:
    source = open_source(name, Settings(**changes))
    vocabulary = source.vocabulary
    if changes.get("tokenizer"):
        vocabulary = load_vocabulary(changes["tokenizer"])
        if source.vocabulary:
            source.check_fits(vocabulary, "the tokenizer setting")
    return dataclasses.replace(source, settings=dataclasses.replace(source.settings, **changes), vocabulary=vocabulary)


def open_source(name: str, cfg: Settings) -> Source:
    allowed: dict[str, Any] = {key: getattr(cfg, key) for key in ("trust_remote_code", "import_packages", "plugins")}
    if checkpoint := find_checkpoint(files.user_path(name)):
        record, settings = checkpoint.record, dataclasses.replace(inherited_settings(checkpoint), **allowed)
        if settings.mode != "pretrain":
            raise UserError(f"{name} is of mode={settings.mode}, and no language model by itself: see `kilnlm memory`")
        settings = with_plugins_keys(settings, record, name)
        vocabulary = Vocabulary(**record.data.tokenizer) if record.data.tokenizer else None
        return Source(name, settings, record.data.hf_config, vocabulary, checkpoint)

    hf_config = read_config(name, cfg)
    origin = hf_config["_name_or_path"] or name
    hf_config |= {ORIGIN: origin, GENERATION: read_generation(origin, cfg)}
    text = build_config(hf_config, cfg).get_text_config()
    seq_len = getattr(text, "max_position_embeddings", None) or DEFAULT_SEQ_LEN
    try:
        vocabulary = load_vocabulary(origin)
    except UserError:
        vocabulary = None
    settings = Resolved(**allowed, model=name, vocab_size=text.vocab_size, seq_len=seq_len)
    return Source(name, settings, hf_config, vocabulary, None)


def with_plugins_keys(cfg: Resolved, record: Record, name: str) -> Resolved:
    """A checkpoint says which plugins it needs, and only `cfg` can have them imported."""
    declared, stored = known("setting", cfg.plugins), record.settings.own
    needs = [("setting", key) for key in stored if record.kind_of(key) == MODEL]
    if not record.data.hf_config:
        needs = layer_names(cfg) + needs
    for kind, needed in needs:
        if needed not in known(kind, cfg.plugins):
            raise UserError(f"{name} has the {kind} {needed}, which nothing here declares: {record.plugins_hint}")
    if record.plugins and (
        edited := [p for p in listed(cfg.plugins) if LOADED[p].sha256 not in record.plugins.values()]
    ):
        notice(f"warning: the plugin {', '.join(edited)} has changed since {name} was trained")
    return dataclasses.replace(cfg, own={key: value for key, value in stored.items() if key in declared})


def inherited_settings(checkpoint: Checkpoint) -> Resolved:
    return Resolved(**{key: getattr(checkpoint.record.settings, key) for key in (*INHERITED, "base")})


def find_checkpoint(path: Path) -> Checkpoint | None:
    if steps := pth_steps(path):
        notice(f"using {(path := pth_path(path, steps[-1]))}")
    if path.suffix == ".pth" and path.is_file():
        return plainlm.open_checkpoint(path)
    summary = read_summary(path)
    try:
        if steps := checkpoint_steps(path):
            notice(f"using {checkpoint_path(path, steps[-1])}")
            if summary and summary["step"] > steps[-1]:
                notice(f"warning: these are not the run's last weights: it got to step {summary['step']}")
            return open_own_checkpoint(path, steps[-1])
        if summary:
            raise UserError(f"the run {path} has no checkpoint")
        if jobs := sorted(path.glob("job_idx_*")):
            raise UserError(f"{path} is a sweep: name one job, such as {jobs[0]}")
        return open_checkpoint(path) if (path / META).exists() or path.name.startswith("ckpt_step_") else None
    except Damaged as error:
        raise UserError(f"{error}. Name another checkpoint.") from None
