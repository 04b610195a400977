"""Each run's identity as short labels, which are equal where the runs used the same thing.

Runs of earlier releases recorded fewer checksums. So each part of the identity, such as the training data, is described
by a list of facts with the most exact first, and two runs are matched on the most exact fact that both have.
"""

import hashlib
from collections import defaultdict
from typing import Any

from kilnlm.experiment.record import Record

EDITED_PLUGINS = "the plugins' contents"  # in `changes`, where a run of format version 2 went on after an edit
Facts = list[Any]  # None stands for what the run didn't record
Labels = dict[str, str]


def label_identities(summaries: list[dict[str, Any]]) -> list[Labels]:
    """For each run, a label for each part of its identity. A part that the run didn't use is left out."""
    facts = [_facts(summary) for summary in summaries]
    labels: list[Labels] = [{} for _ in summaries]
    for name in dict.fromkeys(name for own in facts for name in own):
        for index, label in _labels({index: own[name] for index, own in enumerate(facts) if name in own}).items():
            labels[index][name] = label
    return labels


def short(fact: Any) -> str:
    """Eight digits: the start of a checksum, or of the checksum of any other value."""
    is_checksum = isinstance(fact, str) and fact.isalnum()
    return (fact if is_checksum else hashlib.sha256(repr(fact).encode()).hexdigest())[:8]


def is_validated(summary: dict[str, Any]) -> bool:
    """Whether the run has a validation loss, or will have one when it finishes."""
    if summary["settings"].get("eval") is False or not summary["settings"].get("validset_path"):
        return False
    return summary["status"] != "finished" or summary["valid/loss"] is not None


def _labels(runs: dict[int, Facts]) -> dict[int, str]:
    """A run that lacks an exact fact borrows the label of the runs that share its best fact, if those agree."""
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
    facts: dict[str, Facts] = {"train": [identity.get("train"), data.mixture_checksum], "init": [identity.get("init")]}
    facts["frozen"] = [identity.get("frozen")]
    vocabulary = data.tokenizer and (data.tokenizer["digest"] or data.tokenizer["name"])
    if data.tokenizer:
        facts["tokenizer"] = [data.tokenizer.get("contents"), vocabulary]
    if record.plugins or "code" in identity:
        code = identity.get("code")
        edits = [start["changes"][EDITED_PLUGINS] for start in summary["starts"] if EDITED_PLUGINS in start["changes"]]
        plugin_files = (sorted(record.plugins.values()), edits, record.earlier_code)
        facts["code"] = [(code, edits) if code and edits else code, plugin_files]

    scoring = (cfg.mode, cfg.seq_len, cfg.valid_tokens, cfg.intra_doc_masking, cfg.separator_id, data.objective)
    if is_validated(summary):
        facts["valid"] = [identity.get("valid"), (cfg.validset_path, cfg.tokenizer, scoring)]
    for name, checksum in data.scored.items():
        # A task's checksum includes the tokenizer's, of which an earlier release recorded only the vocabulary.
        is_exact = name.startswith("valid/") or record.code is not None
        facts[name] = [identity.get(name) if is_exact else None, (checksum, cfg.seq_len, vocabulary, data.objective)]
    return facts
