"""Peak memory and time of `kilnlm report` on many long runs.

    python tests/report/report_memory.py [--runs 1000] [--lines 50000]

The runs are copies of one with other seeds and learning rates, and share one file of metrics through hard links.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--lines", type=int, default=50_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        first = [sys.executable, ROOT, "train", "steps_budget=5", "sample_tokens=0", f"out_dir={folder}"]
        subprocess.run(first, check=True, capture_output=True)
        summary = json.loads(Path(folder, "demo", "summary.json").read_text())
        last = json.loads(Path(folder, "demo", "metrics.jsonl").read_text().splitlines()[-1])
        with Path(folder, "metrics").open("w") as file:
            for step in range(1, args.lines + 1):
                row = {key: value for key, value in last.items() if step % 100 == 0 or not key.startswith("valid/")}
                losses = {key: 2 + 3 / step**0.3 for key in row if key.endswith("/loss")}
                print(json.dumps(row | losses | {"step": step, "tokens": 1024 * step}), file=file)
        for index in range(args.runs):
            (run := Path(folder, "many", str(index))).mkdir(parents=True)
            own = {"settings": summary["settings"] | {"seed": index % 10, "lr": 1e-4 * (1 + index // 10)}}
            (run / "summary.json").write_text(json.dumps(summary | own))
            os.link(Path(folder, "metrics"), run / "metrics.jsonl")
        began = time.perf_counter()
        report = subprocess.Popen([sys.executable, ROOT, "report", Path(folder, "many")], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(report.pid, 0)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        print(json.dumps({"runs": args.runs, "peak_mb": round(peak), "seconds": round(time.perf_counter() - began, 1)}))
        sys.exit(os.waitstatus_to_exitcode(status))
