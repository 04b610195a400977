"""Progress on stderr: a bar on a terminal, plain lines in a log file."""

import re
import sys
import time
from typing import Any

from tqdm import tqdm

from kilnlm.messages import notice

LINE_SECONDS = 5
SHOWN = re.compile(r"valid/.+/loss|task/.+/acc")


class ProgressDisplay:
    def __init__(self, first: int, last: int) -> None:
        self.last = last
        self._first_row: tuple[int, float] | None = None
        self._printed = -float("inf")
        layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {desc}"
        self._bar = (
            tqdm(initial=first, total=last, bar_format=layout, dynamic_ncols=True) if sys.stderr.isatty() else None
        )

    def show(self, row: dict[str, Any]) -> None:
        step, now = row["step"], time.monotonic()
        parts = [f"loss {row['train/loss']:.4f}", f"{row['tokens_per_s']:,.0f} tokens/s"]
        if "mfu" in row:
            parts.append(f"MFU {row['mfu']:.1%}")
        if self._first_row is None:  # The first steps include compiling, and say nothing of the rest.
            self._first_row = step, now
        else:
            seconds_a_step = (now - self._first_row[1]) / (step - self._first_row[0])
            parts.append(f"{tqdm.format_interval(seconds_a_step * (self.last - step))} left")

        if self._bar is not None:
            self._bar.set_description_str("  ".join(parts), refresh=False)
            self._bar.update(step - self._bar.n)
            parts = []
        if "valid/loss" in row:
            parts.append(f"valid loss {row['valid/loss']:.4f}")
        if "valid/loss" in row or any(key.startswith("task/") for key in row):
            parts += [f"{key} {value:.4f}" for key, value in row.items() if SHOWN.fullmatch(key) and value is not None]
            self._printed = -float("inf")
        if parts and (step == self.last or now - self._printed >= LINE_SECONDS):
            self._printed = now
            notice("  ".join([f"step {step}/{self.last}", *parts]))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
