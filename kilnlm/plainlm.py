"""Open a run folder or a checkpoint that plainLM wrote as if it were one of kilnlm's.

Its checkpoints are pickles, so they are opened only with torch's loader for plain tensors, which runs no code.
"""

import contextlib
import functools
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kilnlm import files
from kilnlm.config import convert, read_file
from kilnlm.identity import DataFacts, Record
from kilnlm.messages import UserError, first_line, notice
from kilnlm.resolve import Resolved, resolve
from kilnlm.run_folder import Checkpoint, Progress, StoredFile
from kilnlm.settings import Settings

# The only settings that are taken from its config.yaml. None of them can cause an import.
KEYS = """seq_len vocab_size sampler sampler_seed intra_doc_masking model d_model n_layers n_heads expand mlp_class
tie_embeddings steps_budget micro_batch_size grad_accumulation_steps optim lr weight_decay beta1 beta2 eps dampening
grad_clip scheduler warmup_steps cooldown_steps lr_start lr_end lr_end_pct seed resume_step"""
NEEDED = "seq_len vocab_size d_model n_layers n_heads expand mlp_class"
RESUMABLE = ("adamw", "nadamw", "sgd")  # Both trainers use torch's own, so their state means the same.
NAMES = {"out_norm": "norm", "w_out": "o_proj", "fc1": "up_proj", "fc2": "down_proj"}


def read_settings(run: Path) -> Settings:
    """rms_norm is left out, because plainLM's models have RMSNorm whatever it says."""
    if not (run / "config.yaml").is_file():
        raise UserError(f"plainLM's checkpoints don't say their number of heads: put the run's config.yaml into {run}")
    values = {name: value for name, value in read_file(run / "config.yaml").items() if name in KEYS.split()}
    for name in (*NEEDED.split(), *values):
        if name not in values or isinstance(values[name], list):
            raise UserError(f"{run / 'config.yaml'} needs one value of {name}, as the file that plainLM saves has")
    cfg = Settings.from_dict(convert(values))
    if cfg.model != "transformer":
        raise UserError(f"{run} is plainLM's model={cfg.model}, and kilnlm reads only its model=transformer")
    return cfg


def _count_processes(run: Path, cfg: Settings) -> int | None:
    """How many processes the run used. Its config doesn't say, but the tokens in its metrics.json do."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, ZeroDivisionError):
        metrics = json.loads((run / "metrics.json").read_bytes())
        return int(metrics["tokens"][-1] // (metrics["micro_step"][-1] * cfg.micro_batch_size * cfg.seq_len)) or None
    return None


def open_checkpoint(path: Path, data: DataFacts | None = None) -> Checkpoint:
    """`data` is given when this is the parent of a branch, and is taken to be the data that the parent read."""
    given, saved = read_settings(path.parent), _load(path)
    processes = _count_processes(path.parent, given)
    if data and len(data.weights) > 1:
        raise UserError(
            "a branch of a plainLM run goes on in that run's one data set: name it, and mix in a later branch"
        )
    cfg = resolve(given, given.vocab_size or 0, 0, processes or 1)
    rows = saved["step"] * cfg.batch_size
    if data:
        guess = "" if processes else ", if it ran in one process (it has no metrics.json to tell)"
        notice(f"note: plainLM had read {rows:,} rows{guess}; trainset_path is taken to be the same data")
    record = Record.new(given, cfg, data or DataFacts({}, 0, cfg.vocab_size, None))
    if cfg.sampler == "random" and data:
        if given.sampler == "random" and (processes or 1) == 1 and not given.sampler_seed:
            raise UserError(
                f"{path.parent} shuffled without a sampler_seed, so its place in the data is lost: use init_from"
            )
        ranks = processes if given.sampler == "stateful_random" and processes else 1
        record = record.replace(plainlm_shuffle=[given.sampler_seed or 0, ranks, *data.weights])
    optimizer = saved.get("optimizer") if cfg.optim in RESUMABLE else None
    if data and not optimizer:
        reason = "was saved without the optimizer" if cfg.optim in RESUMABLE else f"has plainLM's own {cfg.optim}"
        raise UserError(f"{path} {reason}, so training can't go on from it: use init_from")
    lr = optimizer["param_groups"][0]["lr"] if optimizer else 0.0
    contents = {path.name: StoredFile(bytes=path.stat().st_size, sha256=files.sha256(path))}
    progress = Progress(saved["step"], rows, rows * cfg.seq_len)
    return Checkpoint(path, record, progress, lr, bool(optimizer), contents)


def read_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    cfg, saved = checkpoint.record.settings, _load(checkpoint.path)
    weights = {re.sub(r"^((module|_orig_mod)\.)+", "", name): tensor for name, tensor in saved["state_dict"].items()}
    if cfg.tie_embeddings:
        weights.pop("lm_head.weight", None)
    try:
        state: dict[str, Tensor] = {}
        for name, tensor in weights.items():
            state |= {f"model.{ours}": part for ours, part in _convert(name, tensor, cfg).items()}
        if checkpoint.has_optimizer:
            state |= _optimizer_state(saved["optimizer"], weights, cfg)
    except (RuntimeError, ValueError, LookupError, AttributeError) as error:
        raise UserError(f"{checkpoint.path} doesn't fit the config.yaml beside it ({first_line(error)})") from None
    scaler = saved.get("scaler") or {}
    return state | {f"scaler.{key}": torch.tensor(scaler[key]) for key in ("scale", "_growth_tracker") if key in scaler}


@functools.lru_cache(1)
def plainlm_order(n_rows: int, seed: int, ranks: int) -> Any:
    """The order in which plainLM's random samplers read the rows, so that a branch repeats none of them.

    With several ranks, each has a contiguous range of the rows, and all shuffle theirs in the same way.
    """
    each = n_rows // ranks
    order = torch.randperm(each, generator=torch.Generator().manual_seed(seed))
    dealt = (order[:, None] + each * torch.arange(ranks)).flatten()
    return torch.cat([dealt, torch.arange(each * ranks, n_rows)])


def _optimizer_state(optimizer: dict[str, Any], weights: dict[str, Tensor], cfg: Resolved) -> dict[str, Tensor]:
    # Its optimizer numbers the parameters: first those with weight decay, then the norms.
    order = sorted(weights, key=lambda name: "norm" in name)
    state: dict[str, Tensor] = {}
    for index, slots in optimizer["state"].items():
        name = order[index]
        for slot, value in slots.items():
            if value is None:
                continue
            if value.ndim:
                parts = _convert(name, value, cfg)
            else:  # A counter holds for every part of a fused weight.
                parts = dict.fromkeys(_convert(name, weights[name], cfg), value)
            state |= {f"optim.{ours}.{slot}": part for ours, part in parts.items()}
    return state


def _convert(name: str, tensor: Tensor, cfg: Resolved) -> dict[str, Tensor]:
    """One of plainLM's weights, or an optimizer's moment for it, under kilnlm's names. Fused weights are split."""
    if ".w_qkv." in name:
        q, k, v = tensor.chunk(3)
        # It rotates neighbouring channels together, where we pair the two halves of a head.
        q, k = (part.unflatten(0, (cfg.n_heads, -1, 2)).transpose(1, 2).flatten(0, 2) for part in (q, k))
        return {name.replace("w_qkv", ours): part for ours, part in (("q_proj", q), ("k_proj", k), ("v_proj", v))}
    if ".fc1." in name and cfg.mlp_class == "glu":
        gate, up = tensor.chunk(2)
        return {name.replace("fc1", "gate_proj"): gate, name.replace("fc1", "up_proj"): up}
    return {".".join(NAMES.get(part, part) for part in name.split(".")): tensor}


def _load(path: Path) -> dict[str, Any]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        files.check_schema(saved["step"], int, "its step")
        if saved.get("optimizer"):
            files.check_schema(saved["optimizer"]["param_groups"][0]["lr"], float, "its learning rate")
        if not all(isinstance(tensor, Tensor) for tensor in saved["state_dict"].values()):
            raise ValueError("its state_dict holds more than tensors")
    except Exception as error:
        reason = first_line(error)
        if "Weights only" in str(error):
            reason = "it holds objects, and loading those could run code"
        raise UserError(f"{path} is not a checkpoint of plainLM that loads: {reason}") from None
    return saved
