"""kilnlm's real training loop beside transformers' Llama of the same shape.

    python benchmarks/throughput.py [--shape S] [--rounds 3] [--steps 8]

Each side runs in a process of its own, in turns, with the machine's speed at matrix products measured
between them. Both use the dtype that `dtype: auto` picks, since a CPU without native bfloat16 is
many times slower in it. The peer is compiled, with SDPA, fused AdamW and clipping, and runs twice:
as it comes, and with the allocator setting that kilnlm makes for itself.
"""

import argparse
import itertools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import torch

from engine import TorchEngine
from kilnlm.flops import planned_flops
from kilnlm.resolve import resolve
from kilnlm.settings import Settings
from models import construct_model, mlp_width
from torch_utils import best_dtype, keep_freed_memory
from train import train

SHAPES = {
    "S": {"d_model": 256, "n_layers": 4, "n_heads": 4, "vocab_size": 50304, "seq_len": 256, "micro_batch_size": 8},
    "body": {"d_model": 512, "n_layers": 8, "n_heads": 8, "vocab_size": 257, "seq_len": 512, "micro_batch_size": 4},
    "gpu": {
        "d_model": 768,
        "n_layers": 12,
        "n_heads": 12,
        "vocab_size": 50304,
        "seq_len": 1024,
        "micro_batch_size": 32,
    },
}
WARM_UP = 3
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def random_tokens(cfg: Settings) -> np.ndarray:
    rows = cfg.steps_budget * cfg.micro_batch_size
    return np.random.default_rng(0).integers(cfg.vocab_size, size=rows * (cfg.seq_len + 1))


def kilnlm(cfg: Settings) -> list[float]:
    """A whole run, from tokens on disk to metrics.jsonl. The only addition is a clock that is read once a step."""
    ticks, update = [], TorchEngine.update

    def timed_update(*arguments, **options):
        stats = update(*arguments, **options)
        ticks.append(now())
        return stats

    TorchEngine.update = timed_update
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/tokens.npy", random_tokens(cfg).astype(np.uint16))
        train(cfg.replace(trainset_path=f"{folder}/tokens.npy", out_dir=folder))
        hardware = json.loads(Path(folder, "run", "summary.json").read_text())["hardware"]
        if cfg.torch_compile and not hardware["compiled"]:
            sys.exit("kilnlm could not compile")
    return ticks


def llama(cfg: Settings) -> list[float]:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=cfg.vocab_size,
        hidden_size=cfg.d_model,
        intermediate_size=mlp_width(cfg),
        num_hidden_layers=cfg.n_layers,
        num_attention_heads=cfg.n_heads,
        use_cache=False,
        attn_implementation="sdpa",
    )
    model = LlamaForCausalLM(config).to(DEVICE)
    compiled = torch.compile(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    batches = torch.from_numpy(random_tokens(cfg)).view(cfg.steps_budget, cfg.micro_batch_size, -1)
    dtype, ticks = best_dtype(DEVICE), []
    for batch in batches[:, :, :-1].contiguous().to(DEVICE):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = compiled(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ticks.append(now())
    return ticks


def llama_malloc(cfg: Settings) -> list[float]:
    keep_freed_memory()
    return llama(cfg)


def ceiling() -> float:
    """FLOP/s of a large square product into a result that is already there: the median of many."""
    n = 8192 if DEVICE.type == "cuda" else 2048
    a, b, out = torch.randn(3, n, n, device=DEVICE).to(best_dtype(DEVICE))
    ticks = [(torch.mm(a, b, out=out), now())[1] for _ in range(20)]
    return 2 * n**3 / statistics.median(np.diff(ticks))


SIDES = {side.__name__: side for side in (kilnlm, llama, llama_malloc)}


def measure(side: str, cfg: Settings) -> dict[str, float]:
    seconds = statistics.median(end - start for start, end in itertools.pairwise(SIDES[side](cfg)[WARM_UP - 1 :]))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident
    return {"tokens_per_s": cfg.micro_batch_size * cfg.seq_len / seconds, "peak_mb": peak / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="S")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="timed steps in each process")
    parser.add_argument("--side", choices=SIDES, help="run one side in this process")
    args = parser.parse_args()
    cfg = Settings(**SHAPES[args.shape], steps_budget=WARM_UP + args.steps, save_last_checkpoint=False)
    if args.side:
        print(json.dumps(measure(args.side, cfg)))
        return

    results, ceilings = {side: [] for side in SIDES}, []
    for _, side in itertools.product(range(args.rounds), SIDES):
        command = [sys.executable, __file__, "--shape", args.shape, "--steps", str(args.steps), "--side", side]
        child = subprocess.run(command, capture_output=True, text=True)
        if child.returncode:
            sys.exit(child.stderr)
        results[side].append(json.loads(child.stdout.splitlines()[-1]))
        ceilings.append(ceiling())
        print(side, child.stdout.splitlines()[-1], file=sys.stderr)

    flops = planned_flops(construct_model(resolve(cfg, cfg.vocab_size, 1, 1), meta=True))
    top = statistics.median(ceilings)
    print(f"shape {args.shape} on {DEVICE}, {best_dtype(DEVICE)}; matrix products reach {top / 1e9:,.0f} GFLOP/s")
    print(f"{'':<14}{'tokens/s':>10}{'of ceiling':>12}{'peak MB':>10}{'kilnlm: speed':>16}{'memory':>8}")
    medians = {side: [statistics.median(run[key] for run in runs) for key in runs[0]] for side, runs in results.items()}
    our_speed, our_peak = medians["kilnlm"]
    for side, (speed, peak) in medians.items():
        ratios = f"{our_speed / speed:>15.2f}x{our_peak / peak:>7.2f}x" if side != "kilnlm" else ""
        print(f"{side:<14}{speed:>10,.0f}{speed * flops / top:>12.0%}{peak:>10,.0f}{ratios}")


if __name__ == "__main__":
    main()
