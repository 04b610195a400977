"""Check that a command has the code, the evaluation data and the tokenizer that a run recorded."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kilnlm.experiment.record import DataFacts, Record, score_checksums
from kilnlm.experiment.run_files import PLUGINS, TOKENIZER, earlier_runs, read_summary
from kilnlm.messages import UserError
from kilnlm.settings import user_code
from kilnlm.settings.keys import Settings
from kilnlm.settings.plugins import Plugin, code_of
from kilnlm.tokenization import Vocabulary, keep_copy, located


def match_code(record: Record, run: Path, now: dict[str, Plugin]) -> dict[str, str | None]:
    """For each piece of code that the run recorded, the name of the one in `now` that has the same contents, if any."""
    if record.code is not None:
        names = {plugin.checksum: name for name, plugin in now.items()}
        return {name: names.get(checksum) for name, checksum in record.code.items()}

    def same_file(sha256: str) -> str | None:
        """Before format 3 only a plugin's bytes were recorded. The run's copy of the file gives its syntax tree."""
        copies = [user_code.SourceFile(path, path.read_bytes()) for path in (run / PLUGINS).glob(f"*.{sha256[:8]}.py")]
        checksums = [user_code.checksum([copy]) for copy in copies if copy.sha256 == sha256]
        for name, plugin in now.items():
            if plugin.file.sha256 == sha256 or user_code.checksum([plugin.file]) in checksums:
                return name
        return None

    return {f"plugins={name}": same_file(sha256) for name, sha256 in record.plugins.items()}


def check_code(record: Record, run: Path, cfg: Settings, trains: bool = True, new_run: bool = False) -> bool:
    """Whether `cfg` has other code than the run had. That is refused, unless allow_changed_plugins says otherwise.

    Without `trains` the model is only being loaded, so the optimizer's code doesn't matter. A `new_run` that starts
    from this one may bring more code, since it has an identity of its own.
    """
    now = code_of(cfg)
    matches = match_code(record, run, now)
    if not trains:
        matches = {name: match for name, match in matches.items() if not name.startswith("optim=")}
    # Before format 3, only plugins were recorded, and not an optimizer's module.
    compared = [name for name in now if name.startswith("plugins=") or (trains and record.code is not None)]
    missing = [name for name, match in matches.items() if not match]
    added = [name for name in compared if name not in matches.values()]
    # Where plugins replace names in other modules, their order decides which replacement holds.
    patching = [name for name in now if now[name].patches]
    reordered = [name for name in matches.values() if name in patching] != [n for n in patching if n not in added]
    if not trains:  # An added plugin that only registers things does nothing, since the run's settings don't name them.
        added = [name for name in added if missing or name in patching]

    if missing and added:
        problem = f"{_names(added)} has changed since {run} was trained, or a module that it imports has"
        remedy = f"put back the code that the run had (its {PLUGINS}/ has a copy)"
    elif missing:
        problem, remedy = f"{run} was trained with {_names(missing)}", record.plugins_hint
    elif added and not new_run:
        problem, remedy = f"{run} was trained without {_names(added)}", "leave that out"
    elif reordered and len(patching) > 1:
        problem, remedy = f"{run} was trained with its plugins in another order", record.plugins_hint
    else:
        return bool(added)
    if not cfg.allow_changed_plugins:
        afresh = " Another exp_name starts a new run." if trains and not new_run else ""
        raise UserError(f"{problem}: {remedy}, or set allow_changed_plugins=true to use it as it is now.{afresh}")
    return True


def _names(code: Iterable[str]) -> str:
    pairs = (name.partition("=") for name in code)
    return ", ".join(f"the {'plugin' if key == 'plugins' else 'module'} {name}" for key, _, name in pairs)


def changed_scores(old: Record, data: DataFacts, cfg: Settings) -> dict[str, list[Any]]:
    """The validation sets and tasks that are scored on something else now, with both checksums."""
    was = score_checksums(old.data, old.settings)
    # The tokenizer and the objective's code and settings are compared separately.
    now = score_checksums(dataclasses.replace(data, tokenizer=old.data.tokenizer, objective=old.data.objective), cfg)
    return {name: [was[name], now[name]] for name in now if was.get(name, now[name]) != now[name]}


def tokenizer_copies(cfg: Settings) -> list[Path]:
    return [run / TOKENIZER for run in earlier_runs(cfg)]


def recorded_tokenizer(cfg: Settings) -> str | None:
    """Where to load the tokenizer of the run that this one continues or branches from, if there is such a run."""
    for copy in tokenizer_copies(cfg):
        summary = read_summary(copy.parent)
        if summary and summary["step"] and summary["data"]["tokenizer"]:
            return located(Vocabulary(**summary["data"]["tokenizer"]), copy).name
    return None


def keep_tokenizer(record: Record, run: Path) -> None:
    """Copy the tokenizer into the run folder, so that the run still opens after the original has moved."""
    if record.data.tokenizer:
        vocabulary = Vocabulary(**record.data.tokenizer)
        keep_copy(located_if_possible(vocabulary, *tokenizer_copies(record.settings)), run / TOKENIZER)


def located_if_possible(vocabulary: Vocabulary, *copies: Path) -> Vocabulary:
    """Training on token files needs no tokenizer, so a missing one is an error only for code that uses it."""
    try:
        return located(vocabulary, *copies)
    except UserError:
        return vocabulary
