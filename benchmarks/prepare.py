"""`kilnlm prepare` with gpt2, beside bare tiktoken and `datasets.map` on the same cores.

    python benchmarks/prepare.py FOLDER_OF_TXT_FILES... [--rounds 3]

Each side is a whole process, start-up included, that reads the same JSONL file. Bare tiktoken only
parses and encodes, on a thread for each core, and writes nothing. Memory is the peak of the
proportional set size, summed over a side's processes.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
CORES = len(os.sched_getaffinity(0))


def bare_tiktoken(source: str, out: str) -> None:
    from kilnlm.tokenization import load_tokenizer

    encode = load_tokenizer("gpt2").encode  # tiktoken's encode_to_numpy, its fastest call
    with open(source) as file, ThreadPoolExecutor(CORES) as pool:
        print(sum(map(len, pool.map(encode, (json.loads(line)["text"] for line in file)))))


def datasets_map(source: str, out: str) -> None:
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    rows = datasets.Dataset.from_json(source, cache_dir=out)
    rows.map(
        lambda batch: tokenizer(batch["text"], return_attention_mask=False, verbose=False),
        batched=True,
        remove_columns="text",
        num_proc=CORES,
    )


PEERS = {peer.__name__: peer for peer in (bare_tiktoken, datasets_map)}


def tree_mb(pid: int) -> float:
    total = 0.0
    with contextlib.suppress(OSError, IndexError):
        total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1e3
        for task in Path(f"/proc/{pid}/task").iterdir():
            total += sum(tree_mb(int(child)) for child in (task / "children").read_text().split())
    return total


def measure(side: str, source: Path) -> tuple[float, float]:
    """MB/s and peak MB."""
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
        command = (
            [ROOT, "prepare", source, "--out", out] if side == "kilnlm" else [__file__, "--side", side, source, out]
        )
        began, peak = time.perf_counter(), 0.0
        process = subprocess.Popen([sys.executable, *command], stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, tree_mb(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
        return source.stat().st_size / 1e6 / (time.perf_counter() - began), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=PEERS, help="run one peer in this process")
    args = parser.parse_args()
    if args.side:
        return PEERS[args.side](*args.paths)

    files = sorted(file for folder in args.paths for file in Path(folder).rglob("*.txt"))
    lines = "".join(json.dumps({"text": file.read_text("utf-8")}, ensure_ascii=False) + "\n" for file in files)
    with tempfile.TemporaryDirectory() as folder:
        once, tenfold = Path(folder, "once.jsonl"), Path(folder, "tenfold.jsonl")
        once.write_text(lines, "utf-8")
        tenfold.write_text(lines * 10, "utf-8")
        print(f"{len(files):,} documents, {once.stat().st_size / 1e6:.1f} MB, {CORES} cores")
        sides = ["kilnlm", *PEERS]
        rounds = [[measure(side, once) for side in sides] for _ in range(args.rounds)]
        medians = [[statistics.median(run[i][k] for run in rounds) for k in (0, 1)] for i in range(len(sides))]
        for side, (speed, peak) in zip(sides, medians, strict=True):
            print(f"{side:<16}{speed:>6.1f} MB/s{peak:>7.0f} MB   kilnlm's speed: {medians[0][0] / speed:.2f}x")
        speed, peak = measure("kilnlm", tenfold)
        print(f"{'kilnlm, 10x':<16}{speed:>6.1f} MB/s{peak:>7.0f} MB   memory: {peak / medians[0][1]:.2f}x")


if __name__ == "__main__":
    main()
