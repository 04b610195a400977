"""How a command differs from a recorded run: for each key, the old value and the new."""

from typing import Any

from kilnlm.corpus.tokenizers import Vocabulary
from kilnlm.experiment.record import DataFacts, Record
from kilnlm.settings.keys import all_keys, spell
from kilnlm.settings.resolve import Resolved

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
        theirs, ours = Vocabulary(**old.data.tokenizer), Vocabulary(**data.tokenizer)
        if not theirs.matches(ours):
            pairs[TOKENIZER] = [theirs.checksum, ours.checksum]
    before, after = old.data.hf_config or {}, data.hf_config or {}
    pairs |= {CONFIG + key: [before[key], after[key]] for key in before if key in after and not key.startswith("_")}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def describe(changes: dict[str, list[Any]], names: list[str]) -> str:
    return ", ".join(f"{name} (was {spell(changes[name][0])}, now {spell(changes[name][1])})" for name in names)
