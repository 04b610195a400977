"""kilnlm's scorer of JSONL tasks beside lm-eval's Hugging Face back end on the model's export, item by item.

    python benchmarks/tasks.py RUN TASK.jsonl... [--items N] [--rounds 3] [--batches 8 32 64]

Both run in float32 in one process, in turns, with kilnlm's allocator setting. lm-eval's fastest batch size counts.
Only answering the requests is timed, with their tokenizing: not loading, nor lm-eval's building of prompts.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from kilnlm.commands import export
from kilnlm.inference.likelihood import Scorer
from kilnlm.inference.tasks import read_task
from kilnlm.tokenization import load_tokenizer
from kilnlm.transfer.load import open_with_values
from torch_utils import pytorch_setup


def ask(lm: HFLM, requests: list[tuple[str, str]]) -> list[tuple[float, bool]]:
    return lm.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in requests], disable_tqdm=True)


def compare(task, sides: dict, rounds: int) -> dict:
    requests = [(item.context, f" {text}") for item in task.items for text in item.choices]
    answers, seconds = {}, {name: [] for name in sides}
    for name in list(sides) * rounds:
        began = time.perf_counter()
        answers[name] = sides[name](requests)
        seconds[name].append(time.perf_counter() - began)
    medians = {name: round(statistics.median(times), 2) for name, times in seconds.items()}
    peer = min((name for name in sides if name != "kilnlm"), key=medians.get)
    ours, theirs = (task.score_items(lambda _, name=name: answers[name]) for name in ("kilnlm", peer))
    return {
        "task": task.name,
        "items": len(ours),
        "items that differ": sum(any(a[k] != b[k] for k in a if "acc" in k) for a, b in zip(ours, theirs, strict=True)),
        "largest difference": max(abs(a[0] - b[0]) for a, b in zip(answers["kilnlm"], answers[peer], strict=True)),
        "seconds": medians,
        "speed": round(statistics.median(seconds[peer]) / statistics.median(seconds["kilnlm"]), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--items", type=int, help="score only the first so many")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 32, 64])
    args = parser.parse_args()
    source = open_with_values(args.run, {})
    world, length = pytorch_setup(source.settings), source.settings.seq_len
    sides = {"kilnlm": Scorer(source.load().to(world.device), load_tokenizer(source.vocabulary.name), length, world)}
    with tempfile.TemporaryDirectory() as folder:
        export.main([args.run, f"--out={folder}/model"])
        model = AutoModelForCausalLM.from_pretrained(f"{folder}/model", dtype="float32").to(world.device)
        tokenizer = AutoTokenizer.from_pretrained(f"{folder}/model")
        for rows in args.batches:
            lm = HFLM(model, tokenizer=tokenizer, batch_size=rows, max_length=length)
            sides[f"lm-eval, {rows} rows"] = functools.partial(ask, lm)
        for task in map(read_task, args.tasks):
            print(json.dumps(compare(dataclasses.replace(task, items=task.items[: args.items]), sides, args.rounds)))


if __name__ == "__main__":
    main()
