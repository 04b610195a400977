"""Compare a command with a recorded run: resolve its settings as the run did, and list what differs."""

import dataclasses
from typing import Any

from kilnlm.experiment.record import DataFacts, Record
from kilnlm.messages import notice
from kilnlm.settings.decay import decay_is_undecided
from kilnlm.settings.keys import Settings, all_keys, spell
from kilnlm.settings.resolve import Resolved, global_batch, resolve
from kilnlm.tokenization import Vocabulary

Changes = dict[str, list[Any]]  # From a setting's name to its old and its new value.

# The names of the changes that are not settings. Summaries store them. CONFIG is followed by a Hugging Face key.
CODE, CONFIG = "code", "the model's "
DATA, TOKENIZER = "the checksum of trainset_path", "the data's tokenizer"


def resolve_like(
    old: Record, given: Settings, data: DataFacts, world_size: int, inherited: list[int] | None
) -> Resolved:
    """Resolve `given`, except that a setting which is written as it was for `old` keeps the value that it had there.

    Otherwise another number of processes would change the global batch, and a longer budget the warm-up.
    """
    before = old.settings
    kept: dict[str, Any] = {}
    if before.weight_decay == 0 and decay_is_undecided(given):  # Its optimizer turned out not to decouple the decay.
        kept["weight_decay"] = 0.0
    accumulation = given.grad_accumulation_steps or 1
    if given.batch_size is None and accumulation == (old.given_accumulation or 1):
        kept["batch_size"] = before.batch_size
        if global_batch(given, world_size) != before.batch_size:
            notice(f"note: keeping the run's global batch of {before.batch_size} rows")
    if given.micro_batch_size == "auto" and old.auto_micro_batch:
        kept["micro_batch_size"] = before.micro_batch_size
    if given.warmup_steps == old.given_warmup and not before.is_cooldown:
        kept["warmup_steps"] = before.warmup_steps
    if given.batch_ramp_steps == old.given.get("batch_ramp_steps"):
        kept["batch_ramp_steps"] = before.batch_ramp_steps
    return resolve(dataclasses.replace(given, **kept), data.vocab_size, data.n_rows, world_size, inherited)


def differences(old: Record, cfg: Resolved, data: DataFacts) -> Changes:
    """Every difference in the settings, the training data, the tokenizer and a Hugging Face model's config."""
    # A setting that a plugin has gained since the run began had its default value then.
    defaults = {name: key.default for name, key in all_keys(cfg.plugins).items() if name in cfg.own}
    was, now = defaults | old.settings.to_dict(dotted=True), cfg.to_dict(dotted=True)
    pairs = {name: [was.get(name), now.get(name)] for name in was | now}

    pairs[DATA] = [old.data.mixture_checksum, data.mixture_checksum]
    if old.data.mixture_checksum == data.mixture_checksum and old.data.digests and data.digests:
        pairs[DATA] = [old.data.checksum, data.checksum]
    if old.data.tokenizer and data.tokenizer:
        theirs, ours = Vocabulary(**old.data.tokenizer), Vocabulary(**data.tokenizer)
        if not theirs.matches(ours):
            pairs[TOKENIZER] = [theirs.checksum, ours.checksum]
    before, after = old.data.hf_config or {}, data.hf_config or {}
    pairs |= {CONFIG + key: [before[key], after[key]] for key in before if key in after and not key.startswith("_")}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def describe(changes: Changes, names: list[str]) -> str:
    return ", ".join(f"{name} (was {spell(changes[name][0])}, now {spell(changes[name][1])})" for name in names)
