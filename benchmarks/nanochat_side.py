"""One side of benchmarks/race.py: nanochat's own model and optimizer, imported from a checkout, on the race's data.

    python benchmarks/nanochat_side.py CHECKOUT TRAIN VALID WIDTH LAYERS STEPS SEED

It has nanochat's learning rates and schedules (at 92d63d4), with a warm-up of 10 steps and no weight decay, which suit
runs this short. It is compiled, and has kilnlm's dtype and allocator setting. The time by which the first step exceeds
the second counts as compiling. The last line of the output is JSON.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch

ROWS, LENGTH, VOCABULARY = 8, 256, 4096


def rows_of(path: str) -> torch.Tensor:
    return torch.from_numpy(np.load(path).astype(np.int64)).unfold(0, LENGTH + 1, LENGTH)


def main(checkout: str, train: str, valid: str, width: int, layers: int, steps: int, seed: int) -> None:
    sys.path[:0] = [str(Path(__file__).resolve().parent.parent), checkout]
    from torch_utils import best_dtype, keep_freed_memory

    keep_freed_memory()
    os.environ["NANOCHAT_DTYPE"] = str(best_dtype(torch.device("cpu"))).removeprefix("torch.")
    from nanochat.gpt import GPT, GPTConfig

    torch.manual_seed(seed)
    heads = width // 64
    model = GPT(GPTConfig(LENGTH, VOCABULARY, layers, heads, heads, width, window_pattern="L"))
    model.init_weights()
    optimizer = model.setup_optimizer(unembedding_lr=0.008, embedding_lr=0.3, matrix_lr=0.02, scalar_lr=0.5)
    compiled, rows, cooldown = torch.compile(model, dynamic=False), rows_of(train), round(0.65 * steps)
    order = torch.cat([torch.randperm(len(rows)) for _ in range(steps * ROWS // len(rows) + 1)])
    seconds = []
    for step, picked in enumerate(order[: steps * ROWS].view(steps, ROWS)):
        began, left = time.perf_counter(), min((steps - step) / cooldown, 1)
        compiled(rows[picked, :-1].contiguous(), rows[picked, 1:].contiguous()).backward()
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min((step + 1) / 10, 0.05 + 0.95 * left)
            if group["kind"] == "muon":
                group["momentum"] = 0.85 + 0.12 * step / 400 if step < 400 else 0.90 + 0.07 * left
        optimizer.step()
        model.zero_grad()
        seconds.append(time.perf_counter() - began)
    with torch.no_grad():
        parts = rows_of(valid).split(ROWS)
        total = sum(len(part) * model(part[:, :-1].contiguous(), part[:, 1:].contiguous()).item() for part in parts)
    loss, compiling = total / sum(map(len, parts)), seconds[0] - seconds[1]
    print(json.dumps({"loss": loss, "seconds": sum(seconds) - compiling, "compile_seconds": compiling}))


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:]))
