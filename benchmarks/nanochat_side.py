"""One side of benchmarks/race.py: nanochat's own model and optimizer, imported from a checkout, on the race's data.

    python benchmarks/nanochat_side.py CHECKOUT TRAIN VALID [--width 128] [--steps 600] ...

It has nanochat's schedules (at 92d63d4), and no weight decay on the matrices, which suits runs this short. It is
compiled, and has kilnlm's dtype and allocator setting. The time by which the first step exceeds the second counts as
compiling. The last line of the output is JSON.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config

LENGTH, VOCABULARY = 256, 4096

# The defaults of the learning rates are nanochat's own. It multiplies those of AdamW by sqrt(768 / width).
SETTINGS = {
    "width": 128,
    "layers": 1,
    "heads": 2,
    "batch_size": 8,
    "steps": 600,
    "warmup_steps": 10,
    "cooldown": 0.65,
    "matrix_lr": 0.02,
    "embedding_lr": 0.3,
    "head_lr": 0.008,
    "scalar_lr_factor": 1.0,  # on the learning rates of its gates and residual weights
    "beta1": 0.8,
    "seed": 0,
}


def rows_of(path: str) -> torch.Tensor:
    return torch.from_numpy(np.load(path).astype(np.int64)).unfold(0, LENGTH + 1, LENGTH)


def build(args: argparse.Namespace) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    sys.path[:0] = [str(Path(__file__).resolve().parent.parent), args.checkout]
    from torch_utils import best_dtype, keep_freed_memory

    keep_freed_memory()
    torch._inductor.config.cpp.use_decompose_tanh = True  # torch's usual tanh is slow, and every logit goes through it.
    os.environ["NANOCHAT_DTYPE"] = str(best_dtype(torch.device("cpu"))).removeprefix("torch.")
    from nanochat.gpt import GPT, GPTConfig

    torch.manual_seed(args.seed)
    model = GPT(GPTConfig(LENGTH, VOCABULARY, args.layers, args.heads, args.heads, args.width, window_pattern="L"))
    model.init_weights()
    optimizer = model.setup_optimizer(args.head_lr, args.embedding_lr, args.matrix_lr)
    for group in (group for group in optimizer.param_groups if group["kind"] == "adamw"):
        if args.layers <= 2:
            # Here this weight only scales the input of the last norm, so its gradient is rounding error. Adam would
            # follow that until the input changed its sign.
            group["params"] = [param for param in group["params"] if param is not model.backout_lambda]
        if any(param.ndim == 1 for param in group["params"]):
            group["initial_lr"] *= args.scalar_lr_factor
        else:
            group["betas"] = (args.beta1, group["betas"][1])
    return model, optimizer


def main(args: argparse.Namespace) -> None:
    model, optimizer = build(args)
    compiled, rows = torch.compile(model, dynamic=False), rows_of(args.train)
    n_rows = args.steps * args.batch_size
    order = torch.cat([torch.randperm(len(rows)) for _ in range(n_rows // len(rows) + 1)])
    seconds = []
    for step, picked in enumerate(order[:n_rows].split(args.batch_size)):
        began, left = time.perf_counter(), min((args.steps - step) / (args.cooldown * args.steps), 1)
        compiled(rows[picked, :-1].contiguous(), rows[picked, 1:].contiguous()).backward()
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min((step + 1) / args.warmup_steps, 0.05 + 0.95 * left)
            if group["kind"] == "muon":
                group["momentum"] = min(0.85 + 0.12 * step / 400, 0.90 + 0.07 * left)
        optimizer.step()
        model.zero_grad()
        seconds.append(time.perf_counter() - began)
    with torch.no_grad():
        parts = rows_of(args.valid).split(args.batch_size)
        total = sum(len(part) * model(part[:, :-1].contiguous(), part[:, 1:].contiguous()).item() for part in parts)
    loss, compiling = total / sum(map(len, parts)), seconds[0] - seconds[1]
    print(json.dumps({"loss": loss, "seconds": sum(seconds) - compiling, "compile_seconds": compiling}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("checkout", "train", "valid"):
        parser.add_argument(name)
    for name, default in SETTINGS.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    main(parser.parse_args())
