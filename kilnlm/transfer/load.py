"""Open a trained model, wherever it is: a run folder, a checkpoint, or a Hugging Face name or folder.

`eval`, `generate`, `export`, `kilnlm.load` and `init_from` all go through `open_source`.
"""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from checkpoint_utils import load_weights, read_tensors, save_checkpoint
from kilnlm import files, plainlm, plugins
from kilnlm.config import single_values
from kilnlm.identity import DataFacts, Record, code_of, difference, other_layers
from kilnlm.isolation import has_edited_code, has_only, in_new_process
from kilnlm.layers.hf_config import GENERATION, ORIGIN, build_config, load_transformers, read_config, read_generation
from kilnlm.messages import UserError, collect_notices, first_line, is_rank_zero, notice
from kilnlm.plugins import known
from kilnlm.resolve import Resolved, resolve_model
from kilnlm.run_folder import (
    META,
    SUPERSEDED,
    TOKENIZER,
    Checkpoint,
    Damaged,
    Progress,
    checkpoint_path,
    checkpoint_steps,
    open_checkpoint,
    open_own_checkpoint,
    read_summary,
)
from kilnlm.saved_state import has_plugin_state, own_tensors, under
from kilnlm.settings import KEYS, LAYER_KEYS, MODEL, Settings, Values, selected_parts
from kilnlm.tokenization import keep_copy, load_tokenizer, load_vocabulary, located, located_if_possible
from kilnlm.vocabulary import Tokenizer, Vocabulary
from models import LanguageModel, construct_model
from torch_utils import seeded, weights_checksum

TRUST_KEYS = ("plugins", "allow_changed_plugins", "trust_remote_code", "import_packages")
LOADING_KEYS = (*TRUST_KEYS, "device", "tokenizer")
# The only settings that are taken from a checkpoint. Whoever opens it decides the rest, and above all TRUST_KEYS.
INHERITED = (
    *(name for name, key in KEYS.items() if key.title == MODEL),
    "validset_path",
    "valid_tokens",
    "token_dtype",
    "intra_doc_masking",
    "separator_id",
)
DEFAULT_SEQ_LEN = 1024
SAMPLE_TOKENS = 256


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
            return {f"model.lm.{name}": tensor.detach() for name, tensor in own_tensors(self._pretrained()).items()}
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
        """Build the model. Other plugins than its own may have replaced a part of it, so then it is verified."""
        model, cfg = self._build(), self.settings
        own = self.checkpoint.record.own_code(cfg).values() if self.checkpoint else ()
        labels = [label for label in code_of(cfg) if label in own or self.other_code or not self.checkpoint]
        if is_rank_zero() and plugins.IMPORTED and (not has_only(tuple(labels)) or has_edited_code()):
            values = {key: getattr(cfg, key) for key in TRUST_KEYS} | {"weights": "ema" if self.ema else "last"}
            values["plugins"] = ",".join(
                label.removeprefix("plugins=") for label in labels if label.startswith("plugins=")
            )
            if not computes_in_new_process(
                sample_logits(model), str(self.checkpoint.path) if self.checkpoint else self.name, values
            ):
                raise UserError(
                    f"{self.name} gives other logits in this process than with only its own plugins, because another "
                    "plugin has replaced a part of it: leave that out, or start a new process"
                )
        if self.checkpoint and has_plugin_state(read_tensors(self.checkpoint)):
            plugins.IMPORTED.append(self.name)  # Their modules now hold this run's state, which no other may find.
        return model

    def _build(self) -> LanguageModel:
        model = construct_model(self.settings, hf_config=self.untied_if_saved_so().hf_config)
        # Besides the weights, a checkpoint holds the attributes of layers that training has changed.
        saved = read_tensors(self.checkpoint) if self.checkpoint and not self.checkpoint.is_plainlms else {}
        load_weights(model, saved | self.weights(), self.name)
        model.step = self.checkpoint.progress.step if self.checkpoint else 0
        return model.eval()

    def save(self, model: LanguageModel, folder: str | os.PathLike[str]) -> None:
        """Write the model's weights, as they are now, as a checkpoint. Its identity says that they were changed."""
        path = files.user_path(folder)
        if os.path.lexists(path) and not (path.is_dir() and not os.listdir(path)):
            raise UserError(f"{folder} exists and is not empty: save the model to another folder")
        weights = {f"model.{name}": tensor.detach().cpu() for name, tensor in own_tensors(model).items()}
        if self.checkpoint and not self.checkpoint.is_plainlms:
            record, progress, saved = self.checkpoint.record, self.checkpoint.progress, read_tensors(self.checkpoint)
            weights = {key: saved[key] for key in saved if not key.startswith(("model.", "optim.", "ema"))} | weights
        else:
            cfg = self.settings.replace(steps_budget=1, batch_size=1)
            facts = DataFacts({}, 0, cfg.vocab_size, self.vocabulary, self.untied_if_saved_so().hf_config)
            record, progress = Record.new(cfg, resolve_model(cfg.replace(micro_batch_size=1), 0, 0), facts), Progress()
        record = record.replace(earlier_code=[*record.earlier_code, f"changed to {weights_checksum(weights)}"])
        path.parent.mkdir(parents=True, exist_ok=True)
        state = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in weights.items()}
        save_checkpoint(state, Checkpoint(path, record, progress, 0.0, has_optimizer=False, kind="permanent"))
        if self.vocabulary:
            keep_copy(self.vocabulary, path / TOKENIZER)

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


def sample_logits(model: LanguageModel, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A row of random ids, and the model's logits for its last few tokens."""
    if ids is None:
        shape = (1, min(model.cfg.seq_len, SAMPLE_TOKENS))
        ids = torch.randint(model.cfg.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    with seeded(0), torch.no_grad():
        return ids, model.logits(ids)[:, -8:].clone()


def computes_in_new_process(sample: tuple[Tensor, Tensor], name: str, values: Values) -> bool:
    """Whether a model gives these logits in a process that has only the plugins which `values` name."""
    ids, logits = sample
    theirs = torch.from_numpy(in_new_process(_logits_of, name, values, ids.numpy()))
    return torch.allclose(logits, theirs, rtol=0, atol=1e-3 * theirs.std().item(), equal_nan=True)


def _logits_of(name: str, values: Values, ids: Any) -> Any:
    with collect_notices():  # The parent has shown them.
        return sample_logits(open_with_values(name, values)._build(), torch.from_numpy(ids))[1].numpy()


def open_with_values(name: str, values: Values, more_keys: tuple[str, ...] = ()) -> Source:
    """For the commands that take MODEL [key=value ...]. They accept LOADING_KEYS, `weights` and `more_keys`."""
    weights = str(values.get("weights", "last")).strip().lower()
    if weights not in ("ema", "last"):
        raise UserError("weights takes one value: ema for the moving average, or last, which is the default")
    changes = single_values({key: values[key] for key in values if key != "weights"}, (*LOADING_KEYS, *more_keys))
    source = open_source(name, Settings.from_dict(changes))
    vocabulary = source.vocabulary
    if changes.get("tokenizer"):
        vocabulary = load_vocabulary(changes["tokenizer"])
        if source.vocabulary:
            source.check_tokenizer_of(vocabulary, "the tokenizer setting")
    settings = source.settings.replace(**changes)
    return dataclasses.replace(source, settings=settings, vocabulary=vocabulary, ema=weights == "ema")


def open_source(name: str, cfg: Settings, weights_only: bool = False) -> Source:
    """Of `cfg`, only TRUST_KEYS are used. They may name more plugins than the model was trained with.

    With `weights_only`, the plugins of the layers that `cfg` swaps for others aren't needed.
    """
    trust: dict[str, Any] = {key: getattr(cfg, key) for key in TRUST_KEYS}
    checkpoint = find_checkpoint(files.user_path(name))
    if not checkpoint:
        return _open_pretrained(name, cfg, trust)

    record, run = checkpoint.record, run_of(checkpoint)
    settings = inherited_settings(checkpoint).replace(**trust)
    if settings.mode != "pretrain":
        raise UserError(f"{name} is of mode={settings.mode}, and no language model by itself: see `kilnlm memory`")
    is_swapped = weights_only and bool(other_layers(cfg, difference(vars(cfg), vars(settings))))
    settings = settings if is_swapped else _with_plugin_settings(settings, record, name)
    other_code = record.check_code(cfg, run, trains=False, may_drop=is_swapped)
    vocabulary = record.data.tokenizer and located_if_possible(
        record.data.tokenizer, checkpoint.path / TOKENIZER, run / TOKENIZER
    )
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
    settings = Resolved.from_dict(trust).replace(model=name, vocab_size=text_config.vocab_size, seq_len=seq_len)
    return Source(name, settings, hf_config, vocabulary, checkpoint=None)


def _with_plugin_settings(cfg: Resolved, record: Record, name: str) -> Resolved:
    """Add the settings that the run's plugins declared. A checkpoint imports nothing, so `cfg` must name those."""
    needs = selected_parts(cfg, ["objective"] if record.data.hf_config else [*LAYER_KEYS, "objective"])
    needs += [("setting", key) for key in vars(record.settings) if key not in KEYS and record.shapes_the_model(key)]
    if cfg.model != "transformer" and not record.data.hf_config:
        needs.insert(0, ("model", cfg.model))
    for kind, needed in needs:
        if needed not in known(kind):
            raise UserError(f"{name} has the {kind} {needed}, which nothing here declares: {record.plugins_hint}")
    return cfg.replace(**{key: value for key, value in vars(record.settings).items() if key in known("setting")})


def run_of(checkpoint: Checkpoint) -> Path:
    """The run folder that holds a checkpoint, also when the checkpoint has been superseded."""
    folder = checkpoint.path.absolute().parent if checkpoint.path.parent == Path() else checkpoint.path.parent
    return folder.parent.parent if folder.parent.name == SUPERSEDED else folder


def inherited_settings(checkpoint: Checkpoint) -> Resolved:
    return Resolved.from_dict({key: getattr(checkpoint.record.settings, key) for key in (*INHERITED, "base")})


def find_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint at `path`, or the newest one of the run there. None if it is neither kilnlm's nor plainLM's."""
    if steps := checkpoint_steps(path, ".pth"):
        path = checkpoint_path(path, steps[-1], ".pth")
        notice(f"using {path}")
    if path.suffix == ".pth" and path.is_file():
        return plainlm.open_checkpoint(path)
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
