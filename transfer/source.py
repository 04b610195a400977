"""A trained model, wherever it is: a run folder, a checkpoint, or a Hugging Face name or folder."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from checkpoint_utils import check_shapes, read_tensors
from corpus.tokenizers import Vocabulary, load_vocabulary
from experiment.checkpoint_folder import META, Checkpoint, Damaged, checkpoint_path, checkpoint_steps, open_checkpoint
from experiment.record import Record
from experiment.run_folder import read_summary
from layers.hf_config import build_config, load_transformers, read_config
from models import LanguageModel, construct_model
from optim.state import own_tensors, write_state
from settings.config_file import read_overrides
from settings.keys import MODEL, Settings, keys_of_kind
from settings.plugins import LOADED
from settings.registry import known, listed
from settings.resolve import Resolved
from support.messages import UserError, first_line, notice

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

    def weights(self) -> dict[str, Tensor]:
        """Under a checkpoint's keys."""
        if self.checkpoint:
            return {key: value for key, value in read_tensors(self.checkpoint).items() if key.startswith("model.")}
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
        return {f"model.lm.{name}": tensor for name, tensor in own_tensors(model).items()}

    def load(self) -> LanguageModel:
        model, weights = construct_model(self.settings, hf_config=self.hf_config), self.weights()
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
    if checkpoint := find_checkpoint(Path(name).expanduser()):
        record, settings = checkpoint.record, dataclasses.replace(inherited_settings(checkpoint), **allowed)
        if settings.mode != "pretrain":
            raise UserError(f"{name} is of mode={settings.mode}, and no language model by itself: see `kilnlm memory`")
        settings = with_plugins_keys(settings, record, name)
        vocabulary = Vocabulary(**record.data.tokenizer) if record.data.tokenizer else None
        return Source(name, settings, record.data.hf_config, vocabulary, checkpoint)

    hf_config = read_config(name, cfg)
    text = build_config(hf_config, cfg).get_text_config()
    seq_len = getattr(text, "max_position_embeddings", None) or DEFAULT_SEQ_LEN
    try:
        vocabulary = load_vocabulary(hf_config["_name_or_path"] or name)
    except UserError:
        vocabulary = None
    settings = Resolved(**allowed, model=name, vocab_size=text.vocab_size, seq_len=seq_len)
    return Source(name, settings, hf_config, vocabulary, None)


def with_plugins_keys(cfg: Resolved, record: Record, name: str) -> Resolved:
    """A checkpoint says which plugins it needs, and only `cfg` can have them imported."""
    declared, stored = known("setting", cfg.plugins), record.settings.own
    needs = [("setting", key) for key in stored if record.kind_of(key) == MODEL]
    if not record.data.hf_config:
        needs = [*(("mixer", one) for one in listed(cfg.mixers)), ("mlp", cfg.mlp_class), *needs]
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
    if steps := checkpoint_steps(path):
        path = checkpoint_path(path, steps[-1])
        notice(f"using {path}")
    elif read_summary(path):
        raise UserError(f"the run {path} has no checkpoint")
    elif jobs := sorted(path.glob("job_idx_*")):
        raise UserError(f"{path} is a sweep: name one job, such as {jobs[0]}")
    elif not (path / META).exists() and not path.name.startswith("ckpt_step_"):
        return None
    try:
        return open_checkpoint(path)
    except Damaged as error:
        raise UserError(f"{error}. Name another checkpoint.") from None
