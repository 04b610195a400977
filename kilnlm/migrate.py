"""Convert what earlier releases stored to today's format, as it is read. Nothing on disk is changed.

No other file knows that there were earlier formats. A checksum that a release didn't record is filled in with one that
is marked UNRECORDED. A run that goes on from an old checkpoint does so under today's rules, and since its code has
changed, its identity says so. Shards, memory banks and the files of sweeps and studies still have their first formats.
"""

import contextlib
import hashlib
import json
import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from kilnlm import files
from kilnlm.identity import CHECKSUM, TOKENIZER, TRAIN, UNRECORDED, Record, is_execution
from kilnlm.messages import UserError
from kilnlm.resolve import OPEN_KEYS
from kilnlm.settings import KEYS
from kilnlm.source_code import SourceFile, checksum_of

Json = dict[str, Any]
RELEASE = "the release of format"  # With the number, it stands for the checksum of that release's code.
OF_IDS = UNRECORDED + "sha256 of the ids "
# What format 3 called the entries of `changes` and `ancestry` that are no settings.
RENAMED = {
    "code": "code" + CHECKSUM,
    "valid": "valid" + CHECKSUM,
    "the checksum of trainset_path": TRAIN,
    "the data's tokenizer": TOKENIZER,
}


def run_file(content: Json, run: Path, read_metrics: Callable[[Path], list[Json]]) -> Json:
    """The contents of a summary.json or a checkpoint.json of the run in the folder `run`."""
    version = content["format_version"]
    try:
        if version <= 1:
            _from_format_1(content, read_metrics(run))
        if version <= 2:
            _from_format_2(content, run)
        if version <= 3:
            _from_format_3(content)
            if content.get("tokens_replayed"):  # Without a closure, the FLOPs so far follow from the tokens.
                content["flops"] = next(
                    (round(row["flops"] or 0) for row in read_metrics(run) if row["step"] == content["step"]), 0
                )
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"it doesn't fit format {version} ({error!r})") from None
    return content


def with_checksum(meta: Json) -> Json:
    """Format 1 had no checksum of checkpoint.json itself."""
    return {"checksum": files.json_sha256(meta)} | meta if meta["format_version"] == 1 else meta


def metrics_rows(rows: Iterable[Json]) -> Iterator[Json]:
    """Format 1 didn't log `seconds`, so they are worked out from the speeds."""
    tokens, seconds = 0, 0.0
    for row in rows:
        if type(row.get("seconds")) is not float:
            speed = row.get("tokens_per_s")
            row["seconds"] = seconds + (row["tokens"] - tokens) / (
                speed if type(speed) is float and speed else math.inf
            )
        yield row
        tokens, seconds = row["tokens"], row["seconds"]


def tensors(state: Json, record: Record, optimizers: list[Any], names: dict[Any, str]) -> Json:
    """A checkpoint's tensors, for optimizers that were built by today's rules. `names` has each parameter's name."""
    if not record.kilnlm.startswith(RELEASE):
        return state
    slots = defaultdict(set)
    for key in state:
        kind, _, rest = key.partition(".")
        name, _, slot = rest.rpartition(".")
        if kind == "optim":
            slots[name].add(slot)
        elif kind == "group":  # Format 1 kept a group's counters under its first parameter.
            for group in (group for optimizer in optimizers for group in optimizer.param_groups):
                group.update({slot: state[key].item()} if names[group["params"][0]] == name else {})
    # A parameter's role may have been corrected since. If that gives it another optimizer, it starts afresh there.
    members = [[names[param] for group in one.param_groups for param in group["params"]] for one in optimizers]
    usual = [statistics.mode(frozenset(slots[name]) for name in own) for own in members]
    for own, own_slots in zip(members, usual, strict=True):
        for name in (name for name in own if slots[name] != own_slots and slots[name] in usual):
            state = {key: tensor for key, tensor in state.items() if not key.startswith(f"optim.{name}.")}
    # Before format 3 the moving average had no correction for its bias, which is what a total weight of 1 gives.
    return {"ema_total_weight": next(iter(state.values())).new_ones(())} | state


def load_state(tensors: Json, state: Any) -> None:
    """Give a TrainingState what formats 2 and 3 kept under `buffer.`, `attributes`, `callback.` and `rest.`."""
    import torch

    from torch_utils import shard_like

    device, by_shape = state.world.device, {param.shape: param for param in state.params.values()}

    def read(key: str) -> Any:
        def fetch(found: Json) -> Any:
            if "parameter" in found:
                return state.params[found["parameter"]]
            tensor = tensors[found.get("key") or f"{key}.{found['number']}"]
            if found.get("layout"):
                tensor = torch.empty_permuted(tensor.shape, found["layout"], dtype=tensor.dtype).copy_(tensor)
            tensor = tensor.to("cpu" if found.get("on_host") else device, copy=True)
            return (
                shard_like(tensor, by_shape.get(tensor.shape)) if found.get("may_shard", "number" in found) else tensor
            )

        def unpack(packed: Json) -> Any:
            kind, content = next(iter(packed.items()))
            makers: dict[str, Callable[[Any], Any]] = {
                "tensor": fetch,
                "array": lambda found: fetch(found).cpu().numpy()[() if packed["scalar"] else ...],
                "dtype": lambda name: {str(one): one for one in vars(torch).values() if type(one) is torch.dtype}[name],
                "device": torch.device,
                "deque": lambda items: deque(items, packed["maxlen"]),
                "Size": torch.Size,
            } | {one.__name__: one for one in (dict, list, tuple, set)}
            return makers[kind](content) if kind in makers else packed

        return json.loads(tensors[key].numpy().tobytes(), object_hook=unpack)

    def put(owner: Any, name: str, value: Any) -> None:
        if isinstance(current := vars(owner).get(name), dict) and isinstance(value, dict):  # It may be a defaultdict.
            current.clear()
            current.update(value)
        else:
            setattr(owner, name, value)

    owners = dict(state.model.named_modules()) | {f"optimizer.{n}": one for n, one in enumerate(state.optimizers)}
    for key in (key for key in tensors if key.startswith("buffer.")):
        path, _, name = key.removeprefix("buffer.").rpartition(".")
        put(owners[path], name, tensors[key].to(device, copy=True))
    names = {param: name for name, param in state.params.items()}
    for optimizer in state.optimizers:
        order = [param for group in optimizer.param_groups for param in group["params"]]
        if f"rest.{names[order[0]]}" in tensors:
            content = read(f"rest.{names[order[0]]}")["content"]
            if content.keys() != {"state", "param_groups"}:  # It has a state_dict() of its own.
                own = optimizer.state_dict()
                for index, slots in own.get("state", {}).items():
                    content["state"][index] = slots | content["state"].get(index, {})
                for index, group in enumerate(own.get("param_groups", ())):
                    content["param_groups"][index] = group | content["param_groups"][index]
                optimizer.load_state_dict(content)
                continue
            for index, slots in content["state"].items():
                if type(index) is int and isinstance(slots, dict):
                    optimizer.state[order[index]].update(slots)
                else:
                    optimizer.state[index] = slots
            for group, changed in zip(optimizer.param_groups, content["param_groups"], strict=True):
                group.update(changed)
    for path, name, value in read("attributes") if "attributes" in tensors else ():
        if path in owners:
            put(owners[path], name, value)
    for path, callback in state.callbacks.items():
        if (key := path.replace("callbacks.", "callback.", 1)) in tensors:
            if hasattr(callback, "load_state_dict"):
                callback.load_state_dict(read(key))
            else:
                for name, value in read(key).items():
                    put(callback, name, value)


def refuse_changed_tokens(summary: Json | None, sources: list[Any]) -> None:
    """Up to format 3, a source's checksum covered its ids, or evenly spaced blocks of them if it had over 2 GB."""
    for source in sources:
        recorded = (summary or {}).get("data", {}).get("digests", {}).get(source.key, "")
        if recorded.startswith(OF_IDS):
            hasher, block = hashlib.sha256(), 1 << 20
            n_bytes = sum(shard.n_tokens * shard.dtype.itemsize for shard in source.shards)
            for start in range(0, source.n_tokens, block * math.ceil(n_bytes / 2**31)):
                hasher.update(source.read(start, start + block).astype("<u4").data)
            if OF_IDS + source.with_labels(hasher.hexdigest())[:16] != recorded:
                raise UserError(
                    f"the checksum of trainset_path has changed: {source.name} is not what the run has read"
                )


def has_earlier_writer(run: Path) -> bool:
    """Whether a process of the last release is training here. It touches a file of its own every few seconds."""
    with contextlib.suppress(OSError):
        return any(time.time() - claim.stat().st_mtime < files.STALE_SECONDS for claim in run.glob(".lock.*"))
    return False


def _from_format_1(content: Json, rows: list[Json]) -> None:
    settings, parent, starts = content["settings"], content["parent"], content.get("starts")
    swept = content.setdefault("swept", {})
    written = settings | {"warmup_steps": content["given_warmup"]} | swept
    content.setdefault("given", {key: written.get(key) for key in OPEN_KEYS})
    content.setdefault("seconds", max((row["seconds"] for row in rows if row["step"] <= content["step"]), default=0.0))
    if settings["eval"] and settings["validset_path"]:
        content["data"].setdefault(
            "valid_digest", UNRECORDED + repr([settings["validset_path"], settings["tokenizer"]])
        )
    else:
        content["valid/loss"] = None  # A run that was extended without validation kept its earlier loss.
    if parent:
        content.setdefault("parent_digest", UNRECORDED)
    if parent and starts:  # It recorded its parent's settings only as the changes that its first start made.
        changed = {name: was for name, (was, _) in starts[0]["changes"].items() if not is_execution(name)}
        content.setdefault("ancestry", [{"step": parent["step"]} | changed])


def _from_format_2(content: Json, run: Path) -> None:
    settings, data = content["settings"], content["data"]
    # Only the bytes of a plugin's own file were recorded. The run's copy of it gives its syntax tree.
    content["code"] = {}
    for name, sha256 in content.get("plugins", {}).items():
        copies = (path for path in (*run.glob(f"plugins/*.{sha256[:8]}.py"), Path(name)) if path.is_file())
        same = [SourceFile.read(path) for path in copies if files.sha256(path) == sha256]
        content["code"][f"plugins={name}"] = UNRECORDED + (checksum_of(same[:1]) if same else sha256)
    for start in content.get("starts", []):
        if edit := start["changes"].get("the plugins' contents"):
            content.setdefault("earlier_code", []).append(repr(edit))
        if start["changes"].keys() & {"validset_path", "valid_tokens"}:
            start["changes"]["valid"] = [None, None]

    data["scored"] = {name: UNRECORDED if one == "lm-eval" else one for name, one in data.get("scored", {}).items()}
    # Today's rules may read other files from a folder or a glob, and other targets from an Arrow file.
    names = settings["trainset_path"] if isinstance(settings["trainset_path"], dict) else [settings["trainset_path"]]
    for path in map(files.user_path, names):
        if (path.is_dir() and not (path / "manifest.json").exists()) or "*" in str(path) or path.suffix == ".arrow":
            data["digests"] = {"": UNRECORDED + repr(data.get("digests"))}


def _from_format_3(content: Json) -> None:
    settings = content["settings"]
    # If a plugin declared a setting whose name kilnlm has taken since, its value is kept as `plugin_<name>`.
    for name in KEYS.keys() & content.setdefault("own_kinds", {}):
        for values in (settings, content["own_kinds"], content.get("swept", {}), *content.get("ancestry", [])):
            if name in values:
                values[f"plugin_{name}"] = values.pop(name)

    if content.get("inherited"):  # All rows had the same length.
        content["inherited"].append(content["inherited"][1] * settings["seq_len"])
    began = content.pop("began_in_format", 2 if content.pop("roles_by_use", None) else 1)
    content["kilnlm"] = f"{RELEASE} {content['format_version']}"
    content["earlier_code"] = [f"{content['kilnlm']} {one}" for one in content.get("earlier_code", [])]
    if began < content["format_version"]:  # It was trained under the defaults of an even earlier release.
        content["earlier_code"].append(f"began in format {began}")
    # Files without a manifest had another kind of checksum, which only `refuse_changed_tokens` can compare.
    digests = content["data"].get("digests", {})
    digests |= {key: OF_IDS + one for key, one in digests.items() if key and one != key[:16]}
    content["dtype"] = content.get("hardware", {}).get("dtype", UNRECORDED)
    # Branches left no mark on the checkpoints that they started from, so any of these may be one.
    content["kind"] = "permanent"

    # Only some settings were kept as they were written. Of the others, leave out what was filled in at the start.
    filled_in = {"sampler_seed": settings["seed"], "batch_size": settings["batch_size"]}
    if not content["given_accumulation"] and "hardware" in content:
        filled_in["batch_size"] = settings["micro_batch_size"] * content["hardware"]["processes"]
    given = settings | {name: None for name, value in filled_in.items() if settings[name] == value} | content["given"]
    given |= {"grad_accumulation_steps": content["given_accumulation"], "warmup_steps": content["given_warmup"]}
    content["given"] = given | ({"micro_batch_size": "auto"} if content.get("auto_micro_batch") else {})

    for values in (*(start["changes"] for start in content.get("starts", [])), *content.get("ancestry", [])):
        for name in [name for name in values if name in RENAMED or name.startswith(("valid/", "task/"))]:
            values[RENAMED.get(name, name + CHECKSUM)] = values.pop(name)
