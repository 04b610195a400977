"""How a command differs from a recorded run: for each key, the old value and the new."""

from typing import Any

from experiment.record import DataFacts, Record
from experiment.run_files import PLUGINS
from settings.keys import all_keys, spell
from settings.resolve import Resolved
from support.messages import notice

CONFIG, DATA, TOKENIZER = "the model's ", "the fingerprint of trainset_path", "the data's tokenizer"


def differences(old: Record, cfg: Resolved, data: DataFacts) -> dict[str, list[Any]]:
    # A key that a plugin has gained since had its default then.
    defaults = {name: key.default for name, key in all_keys(cfg.plugins).items() if name in cfg.own}
    was, now = defaults | old.settings.to_dict(dotted=True), cfg.to_dict(dotted=True)
    pairs = {name: [was.get(name), now.get(name)] for name in was | now}
    pairs[DATA] = [old.data.fingerprint, data.fingerprint]
    if old.data.fingerprint == data.fingerprint and old.data.digests and data.digests:
        pairs[DATA] = [old.data.digest, data.digest]
    if old.data.tokenizer and data.tokenizer:
        pairs[TOKENIZER] = [one["digest"] or one["name"] for one in (old.data.tokenizer, data.tokenizer)]
    before, after = old.data.hf_config or {}, data.hf_config or {}
    pairs |= {CONFIG + key: [before[key], after[key]] for key in before if key in after and not key.startswith("_")}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def edited_plugins(old: Record, new: Record) -> dict[str, list[Any]]:
    """Files are known by their contents, so one that was only moved is no news."""
    gone = [digest[:8] for digest in old.plugins.values() if digest not in new.plugins.values()]
    edited = {name: digest[:8] for name, digest in new.plugins.items() if digest not in old.plugins.values()}
    if not gone or not edited:
        return {}
    notice(f"warning: the plugin {', '.join(edited)} has changed since the last start, whose copy is in {PLUGINS}/")
    return {"the plugins' contents": [",".join(gone), ",".join(edited.values())]}


def describe(changes: dict[str, list[Any]], names: list[str]) -> str:
    return ", ".join(f"{name} (was {spell(changes[name][0])}, now {spell(changes[name][1])})" for name in names)
