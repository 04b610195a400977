"""Each run's identity as short labels, which are equal where the runs used the same thing.

A run of an earlier release recorded less. So each thing has a list of facts, the most exact first.
"""

import hashlib
from collections import defaultdict
from typing import Any

from kilnlm.experiment.record import Record

EDITED_PLUGINS = "the plugins' contents"  # in `changes`, where a run of format version 2 went on after an edit
Facts = list[Any]  # None stands for what the run didn't record
Labels = dict[str, str]


def label_identities(summaries: list[dict[str, Any]]) -> list[Labels]:
    """For each run, by the keys of Record.identity. What a run didn't use has no key."""
    facts = [_facts(summary) for summary in summaries]
    labels: list[Labels] = [{} for _ in summaries]
    for name in dict.fromkeys(name for own in facts for name in own):
        for index, label in _labels({index: own[name] for index, own in enumerate(facts) if name in own}).items():
            labels[index][name] = label
    return labels


def short(fact: Any) -> str:
    """A checksum's first digits, and a checksum of anything else."""
    is_checksum = isinstance(fact, str) and fact.isalnum()
    return (fact if is_checksum else hashlib.sha256(repr(fact).encode()).hexdigest())[:8]


def is_validated(summary: dict[str, Any]) -> bool:
    """In format version 1, a run that was extended without validation kept its earlier loss."""
    if summary["settings"].get("eval") is False or not summary["settings"].get("validset_path"):
        return False
    return summary["status"] != "finished" or summary["valid/loss"] is not None


def _labels(runs: dict[int, Facts]) -> dict[int, str]:
    """A run that lacks a fact takes the label of the runs that agree with all that it has, if they have just one."""
    labels: dict[int, str] = {}
    for level in range(len(next(iter(runs.values())))):
        more_exact = defaultdict(set)
        for index, label in labels.items():
            more_exact[repr(runs[index][level])].add(label)
        for index, facts in runs.items():
            if index not in labels and facts[level] is not None:
                alike = more_exact[repr(facts[level])]
                labels[index] = next(iter(alike)) if len(alike) == 1 else short(facts[level])
    return labels


def _facts(summary: dict[str, Any]) -> dict[str, Facts]:
    record = Record.from_json(summary)
    cfg, data, identity = record.settings, record.data, record.identity
    facts: dict[str, Facts] = {"train": [identity.get("train"), data.fingerprint], "init": [identity.get("init")]}
    pieces = data.tokenizer and (data.tokenizer["digest"] or data.tokenizer["name"])
    if data.tokenizer:
        facts["tokenizer"] = [data.tokenizer.get("contents"), pieces]
    if record.plugins or "code" in identity:
        code = identity.get("code")
        edits = [start["changes"][EDITED_PLUGINS] for start in summary["starts"] if EDITED_PLUGINS in start["changes"]]
        plugin_files = (sorted(record.plugins.values()), edits, record.earlier_code)
        facts["code"] = [(code, edits) if code and edits else code, plugin_files]

    scoring = (cfg.mode, cfg.seq_len, cfg.valid_tokens, cfg.intra_doc_masking, cfg.separator_id)
    if is_validated(summary):
        facts["valid"] = [identity.get("valid"), (cfg.validset_path, cfg.tokenizer, scoring)]
    for name, digest in data.scored.items():
        # A task's checksum includes the tokenizer's, of which an earlier release recorded only the pieces.
        is_exact = name.startswith("valid/") or record.code is not None
        facts[name] = [identity.get(name) if is_exact else None, (digest, cfg.seq_len, pieces)]
    return facts
