"""usage: kilnlm memory add MODEL --bank DIR --input FILE [--input FILE ...]
       kilnlm memory ask MODEL --bank DIR --question TEXT
       kilnlm memory eval MODEL --bank DIR --input FILE [--wrong_bank DIR]

MODEL is a run or a checkpoint of `mode: amortize`. If its base or encoder has moved, add base=... or encoder=...
A FILE is JSONL (plain or gzip) or SQuAD's JSON; for add, a .txt or .md file is one document."""

import dataclasses
import json
import statistics

from absl import flags
from tqdm import tqdm

from experiment.cli import parse_flags
from inference.scores import score
from memory.records import read_documents, read_texts
from settings.config_file import read_overrides
from support import files
from support.messages import UserError, notice

KEYS = ("plugins", "base", "encoder", "device", "trust_remote_code", "import_packages")


def main(argv: list[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_string("bank", None, "the bank's folder", flag_values=values)
    flags.DEFINE_multi_string("input", [], "documents to add, or questions with their answers", flag_values=values)
    flags.DEFINE_string("question", None, "what to ask", flag_values=values)
    flags.DEFINE_string("wrong_bank", None, "a bank of other documents, to score as a control", flag_values=values)
    flags.DEFINE_integer("group_size", 16, "entries aggregated at once (default: 16)", 2, flag_values=values)
    action, name, *overrides = [*parse_flags(values, argv, __doc__), "", ""]
    wanted = {"add": values.input, "ask": (values.question or "").strip(), "eval": values.input}
    if not name or not values.bank or not wanted.get(action) or (values.input and values.question):
        raise UserError("memory needs add, ask or eval, MODEL, --bank, and --input or --question (see --help)")
    changes, folder = read_overrides(list(filter(None, overrides)), KEYS), files.user_path(values.bank)
    texts = [text for path in values.input for text in read_texts(path)] if action == "add" else []
    documents = (
        [d for path in values.input for d in read_documents(path, ("question", "answers"))] if action == "eval" else []
    )
    pairs = [pair for document in documents for pair in document.questions]

    import torch

    from checkpoint_utils import check_shapes, read_tensors
    from memory.bank import add_documents, read_bank
    from memory.model import MemoryModel
    from optim.state import write_state
    from torch_utils import pytorch_setup
    from transfer.source import find_checkpoint, inherited_settings

    checkpoint = find_checkpoint(files.user_path(name))
    if not checkpoint or checkpoint.record.settings.mode != "amortize":
        raise UserError(f"{name} is no run or checkpoint of mode=amortize")
    cfg = dataclasses.replace(inherited_settings(checkpoint), **changes)
    model, weights = MemoryModel(cfg), read_tensors(checkpoint)
    if {"base": model.base.digest} != checkpoint.record.data.hf_config:
        raise UserError(f"{cfg.base} has other weights than the base that {name} was trained with: set base=")
    check_shapes(weights, model, name)
    write_state(model, [], weights)
    device = pytorch_setup(cfg).device
    model.to(device).eval()
    maker = "".join(file["sha256"] for file in checkpoint.files.values())

    @torch.no_grad()
    def encode(new: list[str]) -> torch.Tensor:
        """One at a time, so that a document's slots don't depend on its neighbours."""
        if n_cut := sum(len(model.encoder_ids(text, cut=False)) > cfg.document_tokens for text in new):
            notice(f"warning: {n_cut} document(s) truncated to {cfg.document_tokens} tokens")
        return torch.cat([model.document_encoder([model.encoder_ids(text)]) for text in tqdm(new, disable=None)])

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
    result: dict[str, float] = {"questions": len(pairs)}
    for suffix, bank in banks.items():
        scores = list(map(score, model.answer(questions, bank, values.group_size), (texts for _, texts in pairs)))
        result |= {key + suffix: statistics.fmean(one[key] for one in scores) for key in ("exact_match", "f1")}
    if not values.wrong_bank:
        notice("note: scores can rise with the bank unused, so compare them with a --wrong_bank")
    print(json.dumps(result))
