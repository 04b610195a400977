"""usage: kilnlm memory add MODEL --bank DIR --input FILE [--input FILE ...]
       kilnlm memory ask MODEL --bank DIR --question TEXT
       kilnlm memory eval MODEL --bank DIR --input FILE [--wrong_bank DIR] [--baselines]

MODEL is a run or a checkpoint of `mode: amortize`. If its base or encoder has moved, add base=... or encoder=...
A FILE is JSONL (plain or gzip) or SQuAD's JSON; for add, a .txt or .md file is one document."""

import json
from typing import Any

from absl import flags
from tqdm import tqdm

from kilnlm import files
from kilnlm.cli import parse_flags
from kilnlm.config import read_arguments, single_values
from kilnlm.memory.records import mean_scores, read_documents, read_texts
from kilnlm.messages import UserError, notice

KEYS = ("plugins", "allow_changed_plugins", "base", "encoder", "device", "trust_remote_code", "import_packages")


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_string("bank", None, "the bank's folder", flag_values=values)
    flags.DEFINE_multi_string("input", [], "documents to add, or questions with their answers", flag_values=values)
    flags.DEFINE_string("question", None, "what to ask", flag_values=values)
    flags.DEFINE_string("wrong_bank", None, "a bank of other documents, to score as a control", flag_values=values)
    flags.DEFINE_integer("group_size", 16, "entries aggregated at once (default: 16)", 2, flag_values=values)
    flags.DEFINE_bool("baselines", False, "compare with prompts, BM25 and fine-tuning", flag_values=values)
    flags.DEFINE_float("finetune_lr", 1e-4, "fine-tuning's learning rate (default: 1e-4)", 0, 1, flag_values=values)
    flags.DEFINE_integer("finetune_passes", 4, "fine-tuning's epochs (default: 4)", 1, flag_values=values)
    action, name, *overrides = [*parse_flags(values, argv, __doc__), "", ""]
    wanted = {"add": values.input, "ask": (values.question or "").strip(), "eval": values.input}
    if not name or not values.bank or not wanted.get(action) or (values.input and values.question):
        raise UserError("memory needs add, ask or eval, MODEL, --bank, and --input or --question (see --help)")
    if values.baselines and action != "eval":
        raise UserError("--baselines goes with memory eval")
    changes = single_values(read_arguments(filter(None, overrides)), KEYS)
    {"add": _add, "ask": _ask, "eval": _eval}[action](name, changes, values)


# Each action reads its input before it imports torch and loads the model, so that a mistake is reported quickly.


def _add(name: str, changes: dict[str, Any], values: flags.FlagValues) -> None:
    texts = [text for path in values.input for text in read_texts(path)]

    from kilnlm.memory.bank import add_documents
    from kilnlm.memory.model import open_memory

    model, checkpoint_id = open_memory(name, **changes)

    def encode(new: list[str]) -> Any:
        _warn_of_truncation(model.n_truncated_documents(new), "document", model.cfg.document_tokens)
        return model.encode(tqdm(new, disable=None))

    n_added, n_total = add_documents(files.user_path(values.bank), checkpoint_id, texts, encode)
    print(f"added {n_added} new document(s); the bank holds {n_total}")


def _ask(name: str, changes: dict[str, Any], values: flags.FlagValues) -> None:
    from kilnlm.memory.bank import read_bank
    from kilnlm.memory.model import open_memory

    model, checkpoint_id = open_memory(name, **changes)
    questions = [values.question.strip()]
    _warn_of_truncation(model.n_truncated_questions(questions), "question", model.cfg.seq_len)
    bank = read_bank(files.user_path(values.bank), checkpoint_id).to(model.base.lm.device)
    print(*model.answer(questions, bank, values.group_size))


def _eval(name: str, changes: dict[str, Any], values: flags.FlagValues) -> None:
    needed = ("question", "answers", "context") if values.baselines else ("question", "answers")
    documents = [document for path in values.input for document in read_documents(path, needed)]
    questions = [question for document in documents for question, _ in document.questions]
    references = [answers for document in documents for _, answers in document.questions]

    from kilnlm.memory import baselines
    from kilnlm.memory.bank import document_keys, read_bank
    from kilnlm.memory.model import open_memory

    if values.baselines:
        baselines.import_bm25()
    model, checkpoint_id = open_memory(name, **changes)
    _warn_of_truncation(model.n_truncated_questions(questions), "question", model.cfg.seq_len)
    paths = {"": values.bank, "_wrong_bank": values.wrong_bank}  # by the suffix of their metrics
    folders = {suffix: files.user_path(path) for suffix, path in paths.items() if path}
    banks = {suffix: read_bank(folder, checkpoint_id).to(model.base.lm.device) for suffix, folder in folders.items()}
    if values.wrong_bank:
        shared = set.intersection(*(document_keys(folder, checkpoint_id) for folder in folders.values()))
        if shared:
            notice(f"warning: --wrong_bank is a poor control: {len(shared)} of its documents are in --bank too")
    else:
        notice("note: scores can rise with the bank unused, so compare them with a --wrong_bank")

    result: dict[str, Any] = {"questions": len(questions)}
    for suffix, bank in banks.items():
        scores = mean_scores(model.answer(questions, bank, values.group_size), references)
        result |= {key + suffix: value for key, value in scores.items()}
    if values.baselines:
        found = baselines.compare(model, documents, values.group_size, values.finetune_lr, values.finetune_passes)
        result["baselines"] = found
        notice(baselines.as_table(found))
        if "all_text" not in found:
            notice(f"note: all_text is left out: the documents don't fit into the base's {model.base.context} tokens")
    print(json.dumps(result))


def _warn_of_truncation(count: int, kind: str, limit: int) -> None:
    if count:
        notice(f"warning: {count} {kind}(s) truncated to {limit} tokens")
