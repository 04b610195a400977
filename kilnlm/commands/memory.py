"""usage: kilnlm memory add MODEL --bank DIR --input FILE [--input FILE ...]
       kilnlm memory ask MODEL --bank DIR --question TEXT
       kilnlm memory eval MODEL --bank DIR --input FILE [--wrong_bank DIR] [--baselines]

MODEL is a run or a checkpoint of `mode: amortize`. If its base or encoder has moved, add base=... or encoder=...
A FILE is JSONL (plain or gzip) or SQuAD's JSON; for add, a .txt or .md file is one document."""

import json
import statistics
from typing import Any

from absl import flags
from tqdm import tqdm

from kilnlm import files
from kilnlm.cli import parse_flags
from kilnlm.inference.scores import score
from kilnlm.memory.records import read_documents, read_texts
from kilnlm.messages import UserError, notice
from kilnlm.settings.config_file import read_overrides

KEYS = ("plugins", "allow_changed_plugins", "base", "encoder", "device", "trust_remote_code", "import_packages")


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_string("bank", None, "the bank's folder", flag_values=values)
    flags.DEFINE_multi_string("input", [], "documents to add, or questions with their answers", flag_values=values)
    flags.DEFINE_string("question", None, "what to ask", flag_values=values)
    flags.DEFINE_string("wrong_bank", None, "a bank of other documents, to score as a control", flag_values=values)
    flags.DEFINE_integer("group_size", 16, "entries aggregated at once (default: 16)", 2, flag_values=values)
    flags.DEFINE_bool("baselines", False, "compare with prompts, BM25 and fine-tuning", flag_values=values)
    flags.DEFINE_float("finetune_lr", 1e-4, "Adam's rate in that (default: 1e-4)", 0, 1, flag_values=values)
    flags.DEFINE_integer("finetune_passes", 4, "and its passes over the documents (default: 4)", 1, flag_values=values)
    action, name, *overrides = [*parse_flags(values, argv, __doc__), "", ""]
    wanted = {"add": values.input, "ask": (values.question or "").strip(), "eval": values.input}
    if not name or not values.bank or not wanted.get(action) or (values.input and values.question):
        raise UserError("memory needs add, ask or eval, MODEL, --bank, and --input or --question (see --help)")
    if values.baselines and action != "eval":
        raise UserError("--baselines goes with memory eval")
    changes, folder = read_overrides(list(filter(None, overrides)), KEYS), files.user_path(values.bank)
    texts = [text for path in values.input for text in read_texts(path)] if action == "add" else []
    needed = ("question", "answers", *["context"] * values.baselines)
    documents = [one for path in values.input for one in read_documents(path, needed)] if action == "eval" else []
    pairs = [pair for document in documents for pair in document.questions]

    import torch

    from kilnlm.memory import baselines
    from kilnlm.memory.bank import add_documents, document_keys, read_bank
    from kilnlm.memory.trained import open_memory

    if values.baselines:
        baselines.import_bm25()
    model, maker = open_memory(name, **changes)
    cfg, device = model.cfg, model.base.lm.device

    def encode(new: list[str]) -> torch.Tensor:
        if n_cut := sum(len(model.encoder_ids(text, cut=False)) > cfg.document_tokens for text in new):
            notice(f"warning: {n_cut} document(s) truncated to {cfg.document_tokens} tokens")
        return model.encode(tqdm(new, disable=None))

    if action == "add":
        print("added {} new document(s); the bank holds {}".format(*add_documents(folder, maker, texts, encode)))
        return
    questions = [question for question, _ in pairs] or [values.question.strip()]
    if n_cut := sum(len(model.prompt_ids(text, cut=False)) > cfg.seq_len for text in questions):
        notice(f"warning: {n_cut} question(s) truncated to {cfg.seq_len} tokens")
    paths = {"": values.bank, "_wrong_bank": values.wrong_bank}
    banks = {suffix: read_bank(files.user_path(path), maker).to(device) for suffix, path in paths.items() if path}
    if action == "ask":
        print(*model.answer(questions, banks[""], values.group_size))
        return
    if not values.wrong_bank:
        notice("note: scores can rise with the bank unused, so compare them with a --wrong_bank")
    elif shared := document_keys(folder, maker) & document_keys(files.user_path(values.wrong_bank), maker):
        notice(f"warning: --wrong_bank is a poor control: {len(shared)} of its documents are in --bank too")
    result: dict[str, Any] = {"questions": len(pairs)}
    for suffix, bank in banks.items():
        scores = list(map(score, model.answer(questions, bank, values.group_size), (texts for _, texts in pairs)))
        result |= {key + suffix: statistics.fmean(one[key] for one in scores) for key in ("exact_match", "f1")}
    if values.baselines:
        found = baselines.compare(model, documents, values.group_size, values.finetune_lr, values.finetune_passes)
        notice(baselines.as_table(result.setdefault("baselines", found)))
        if "all_text" not in found:
            notice(f"note: all_text is left out: the documents don't fit into the base's {model.base.context} tokens")
    print(json.dumps(result))
