"""Open a trained model, wherever it is: a run folder, a checkpoint, or a Hugging Face name or folder.

`eval`, `generate`, `export`, `kilnlm.load` and `init_from` all go through `open_source`.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from checkpoint_utils import load_weights, read_tensors
from kilnlm import files
from kilnlm.experiment import plainlm_checkpoint
from kilnlm.experiment.checkpoint_folder import (
    META,
    Checkpoint,
    Damaged,
    checkpoint_path,
    checkpoint_steps,
    open_checkpoint,
    open_own_checkpoint,
    pth_path,
    pth_steps,
)
from kilnlm.experiment.identity import check_code, located_if_possible
from kilnlm.experiment.record import Record
from kilnlm.experiment.run_files import SUPERSEDED, TOKENIZER, read_summary
from kilnlm.layers.hf_config import GENERATION, ORIGIN, build_config, load_transformers, read_config, read_generation
from kilnlm.messages import UserError, first_line, notice
from kilnlm.optim.state import own_tensors, under
from kilnlm.settings.config_file import single_values
from kilnlm.settings.fields import MODEL
from kilnlm.settings.keys import Settings, keys_of_kind
from kilnlm.settings.plugins import refuse_others_patches
from kilnlm.settings.reading import Entry, override_entry
from kilnlm.settings.registry import known, layer_names
from kilnlm.settings.resolve import Resolved
from kilnlm.tokenization import Tokenizer, Vocabulary, load_tokenizer, load_vocabulary, located
from models import LanguageModel, construct_model

TRUST_KEYS = ("plugins", "allow_changed_plugins", "trust_remote_code", "import_packages")
LOADING_KEYS = (*TRUST_KEYS, "device", "tokenizer")
# The only settings that are taken from a checkpoint. Whoever opens it decides the rest, and above all TRUST_KEYS.
INHERITED = (*keys_of_kind(MODEL), "validset_path", "valid_tokens", "token_dtype", "intra_doc_masking", "separator_id")
DEFAULT_SEQ_LEN = 1024


@dataclass(frozen=True)
class Source:
    """A model whose description has been read and checked. `load` builds it and reads its weights."""

    name: str
    settings: Resolved
    hf_config: dict[str, Any] | None
    vocabulary: Vocabulary | None
    checkpoint: Checkpoint | None  # None for a Hugging Face model.
    ema: bool = False  # Whether to take the moving average of the weights.
    other_code: bool = False  # Whether allow_changed_plugins has let through code that it was not trained with.

    @property
    def pretrained_from(self) -> str | None:
        config = self.hf_config or {}
        return config.get(ORIGIN) or (config.get("_name_or_path") if self.settings.init_from else None)

    @property
    def stop_ids(self) -> list[int]:
        """The ids besides end-of-text with which a pretrained model may end its answer."""
        ids = (self.hf_config or {}).get(GENERATION, {}).get("eos_token_id")
        if ids is None:
            return []
        return ids if isinstance(ids, list) else [ids]

    def tokenizer(self) -> Tokenizer:
        """The tokenizer that it was trained with. Another one that has since taken its path is refused."""
        if not self.vocabulary:
            raise UserError(f"{self.name} doesn't name its tokenizer: set tokenizer")
        return load_tokenizer(located(self.vocabulary).name)

    def weights(self) -> dict[str, Tensor]:
        """The weights alone, under a checkpoint's keys."""
        saved = read_tensors(self.checkpoint) if self.checkpoint else {}
        average = under(saved, "ema.") if self.ema else {}
        if self.ema and not average:
            raise UserError(f"weights=ema needs a checkpoint of a run with ema_decay, and {self.name} holds no average")
        if not self.checkpoint:
            return {f"model.lm.{name}": tensor for name, tensor in own_tensors(self._pretrained()).items()}
        return {f"model.{name}": tensor for name, tensor in (under(saved, "model.") | average).items()}

    def untied_if_saved_so(self) -> "Source":
        """A config may say that the head is tied although a separate one was saved. As in transformers, that wins."""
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
        model = construct_model(self.settings, hf_config=self.untied_if_saved_so().hf_config)
        # Besides the weights, a checkpoint holds the attributes of layers that training has changed.
        saved = read_tensors(self.checkpoint) if self.checkpoint and not self.checkpoint.reader else {}
        load_weights(model, saved | self.weights(), self.name)
        model.step = self.checkpoint.progress.step if self.checkpoint else 0
        return model.eval()

    def check_tokenizer_of(self, data: Vocabulary | None, what: str) -> None:
        """Refuse token ids that may not mean what they mean to the model. `what` names them in the message."""
        if not self.vocabulary:
            notice(f"warning: {self.name} doesn't name its tokenizer, so {what} is taken to have the same one")
        elif not data:
            raise UserError(
                f"{self.name} has the tokenizer {self.vocabulary.name}, but {what} doesn't name its own. "
                f"If it was made with the same one, set tokenizer={self.vocabulary.name}"
            )
        elif not data.matches(self.vocabulary):
            raise UserError(
                f"{self.name} has the tokenizer {self.vocabulary.name}, but {what} was made with {data.name}: "
                f"prepare it with --tokenizer {self.vocabulary.name}"
            )
        elif data.start_id != self.vocabulary.start_id:
            raise UserError(
                f"only one of {self.name} and {what} puts a start token in front of each text: "
                f"prepare it again with --tokenizer {self.vocabulary.name}"
            )


def open_with_overrides(name: str, overrides: list[str], more_keys: tuple[str, ...] = ()) -> Source:
    """For the commands that take MODEL [key=value ...]. They accept LOADING_KEYS, `weights` and `more_keys`."""
    return open_with_entries(name, list(map(override_entry, overrides)), more_keys)


def open_with_entries(name: str, entries: list[Entry], more_keys: tuple[str, ...] = ()) -> Source:
    choices = [str(node.value).strip().lower() for key, node, _ in entries if key.strip().lower() == "weights"]
    if choices not in ([], ["ema"], ["last"]):
        raise UserError("weights takes one value: ema for the moving average, or last, which is the default")
    others = [entry for entry in entries if entry[0].strip().lower() != "weights"]
    changes = single_values(others, (*LOADING_KEYS, *more_keys))
    source = open_source(name, Settings(**changes))
    vocabulary = source.vocabulary
    if changes.get("tokenizer"):
        vocabulary = load_vocabulary(changes["tokenizer"])
        if source.vocabulary:
            source.check_tokenizer_of(vocabulary, "the tokenizer setting")
    settings = dataclasses.replace(source.settings, **changes)
    return dataclasses.replace(source, settings=settings, vocabulary=vocabulary, ema=choices == ["ema"])


def open_source(name: str, cfg: Settings, new_run: bool = False) -> Source:
    """Of `cfg`, only TRUST_KEYS are used. For a `new_run` that starts from the model, they may add plugins."""
    refuse_others_patches(cfg)
    trust: dict[str, Any] = {key: getattr(cfg, key) for key in TRUST_KEYS}
    checkpoint = find_checkpoint(files.user_path(name))
    if not checkpoint:
        return _open_pretrained(name, cfg, trust)

    record, run = checkpoint.record, run_of(checkpoint)
    settings = dataclasses.replace(inherited_settings(checkpoint), **trust)
    if settings.mode != "pretrain":
        raise UserError(f"{name} is of mode={settings.mode}, and no language model by itself: see `kilnlm memory`")
    settings = _with_plugin_settings(settings, record, name)
    other_code = check_code(record, run, cfg, trains=False, new_run=new_run)
    vocabulary = None
    if record.data.tokenizer:
        vocabulary = located_if_possible(Vocabulary(**record.data.tokenizer), run / TOKENIZER)
    return Source(name, settings, record.data.hf_config, vocabulary, checkpoint, other_code=other_code)


def _open_pretrained(name: str, cfg: Settings, trust: dict[str, Any]) -> Source:
    hf_config = read_config(name, cfg)
    origin = hf_config["_name_or_path"] or name
    hf_config |= {ORIGIN: origin, GENERATION: read_generation(origin, cfg)}
    text_config = build_config(hf_config, cfg).get_text_config()
    seq_len = getattr(text_config, "max_position_embeddings", None) or DEFAULT_SEQ_LEN
    try:
        vocabulary = load_vocabulary(origin)
    except UserError:
        vocabulary = None
    settings = Resolved(**trust, model=name, vocab_size=text_config.vocab_size, seq_len=seq_len)
    return Source(name, settings, hf_config, vocabulary, checkpoint=None)


def _with_plugin_settings(cfg: Resolved, record: Record, name: str) -> Resolved:
    """Add the settings that the run's plugins declared. A checkpoint imports nothing, so `cfg` must name those."""
    declared, stored = known("setting", cfg.plugins), record.settings.own
    needs = [("objective", cfg.objective), *(("setting", key) for key in stored if record.kind_of(key) == MODEL)]
    if not record.data.hf_config:
        needs = layer_names(cfg) + needs
        if cfg.model != "transformer":
            needs.insert(0, ("model", cfg.model))
    for kind, needed in needs:
        if needed not in known(kind, cfg.plugins):
            raise UserError(f"{name} has the {kind} {needed}, which nothing here declares: {record.plugins_hint}")
    return dataclasses.replace(cfg, own={key: value for key, value in stored.items() if key in declared})


def run_of(checkpoint: Checkpoint) -> Path:
    """The run folder that holds a checkpoint, also when the checkpoint has been superseded."""
    folder = checkpoint.path.absolute().parent if checkpoint.path.parent == Path() else checkpoint.path.parent
    return folder.parent.parent if folder.parent.name == SUPERSEDED else folder


def inherited_settings(checkpoint: Checkpoint) -> Resolved:
    return Resolved(**{key: getattr(checkpoint.record.settings, key) for key in (*INHERITED, "base")})


def find_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint at `path`, or the newest one of the run there. None if it is neither kilnlm's nor plainLM's."""
    if steps := pth_steps(path):
        path = pth_path(path, steps[-1])
        notice(f"using {path}")
    if path.suffix == ".pth" and path.is_file():
        return plainlm_checkpoint.open_checkpoint(path)
    try:
        if read_summary(path) or checkpoint_steps(path):
            return _newest_checkpoint(path)
        if jobs := sorted(path.glob("job_idx_*")):
            raise UserError(f"{path} is a sweep: name one job, such as {jobs[0]}")
        if (path / META).exists() or path.name.startswith("ckpt_step_"):
            return open_checkpoint(path)
    except Damaged as error:
        raise UserError(f"{error}. Name another checkpoint.") from None
    return None


def _newest_checkpoint(run: Path) -> Checkpoint:
    summary, steps = read_summary(run), checkpoint_steps(run)
    if not steps:
        raise UserError(f"the run {run} has no checkpoint")
    newest = checkpoint_path(run, steps[-1])
    if summary and summary["step"] > steps[-1]:
        if summary["status"] == "finished":
            raise UserError(
                f"{run} finished at step {summary['step']}, and has no checkpoint of those weights: "
                f"name an earlier one, such as {newest}"
            )
        notice(f"note: the run is not finished, and got to step {summary['step']} after its newest checkpoint")
    notice(f"using {newest}")
    return open_own_checkpoint(run, steps[-1])
