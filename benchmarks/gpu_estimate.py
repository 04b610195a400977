"""Estimates a config's speed and peak memory on one H100, on a machine that has no GPU.

    python benchmarks/gpu_estimate.py --config NAME [key=value ...]

The real engine and the code that torch.compile generates for CUDA run at full size, on the pretend GPU of the tests.
No kernel runs: gpu_costs.py charges each one a time from assumed rates. Use the figures to rank changes, and not as
measurements. The last line is JSON. It needs Linux, g++, torch's CPU wheel and triton, and no data.
"""

import importlib.util
import json
import runpy
import shutil
import statistics
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests" / "pretend_gpu")]

TRITON = "triton==3.7.1"
VOCAB_SIZE = 50304  # for a config that leaves it to the data
TRAIN_ROWS = 10**7  # Only the length of the schedule depends on it.
KERNELS_SHOWN = 20


def install_pretend_gpu() -> None:
    """This must come before anything imports torch."""
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    if sys.platform != "linux" or not shutil.which("g++") or runpy.run_path(str(torch_folder / "version.py"))["cuda"]:
        sys.exit("The estimate needs Linux, g++ and torch's CPU wheel. With a GPU, measure with benchmarks/gpu.py.")
    importlib.import_module("pretend_gpu").install_device()


def random_batch(cfg: Any, seed: int) -> Any:
    """With intra_doc_masking each seed has documents of another length, so that a recompilation would show."""
    import torch

    from data import Batch

    ids = torch.randint(cfg.vocab_size, (cfg.micro_batch_size, cfg.seq_len))
    positions = (torch.arange(cfg.seq_len) % max(cfg.seq_len // 2 - seed, 1)).repeat(len(ids), 1)
    return Batch(ids, ids.roll(-1, 1), positions if cfg.intra_doc_masking else None, seed)


def flex_keys(cfg: Any) -> float:
    """A window pays for each block of 128 keys that it touches. Beside masked full attention it pays as that does."""
    if cfg.intra_doc_masking and "attention" in cfg.mixers:
        return cfg.seq_len / 2
    reach = cfg.attention_window if "window" in cfg.mixers else cfg.seq_len
    return statistics.mean(min(end, reach + 128) for end in range(128, cfg.seq_len + 128, 128))


def print_costs(title: str, costs: Any) -> None:
    kinds = ", ".join(f"{kind} {1e3 * seconds:.1f}" for kind, seconds in costs.by_kind.most_common())
    print(f"\n{title}: {1e3 * costs.seconds:.1f} ms in {costs.launches.total()} kernels ({kinds})")
    for name, seconds in costs.by_kernel.most_common(KERNELS_SHOWN):
        print(f"{1e3 * seconds:9.2f} ms {costs.launches[name]:5} x {name[:100]}")
    for place, count in costs.waits.most_common():
        print(f"  the host waits {count} x at {place}")


def main(argv: list[str]) -> None:
    import gpu_costs
    import torch

    from data import Layout
    from engine import TorchEngine
    from kilnlm.cli import parse_train_command
    from kilnlm.flops import planned_flops
    from kilnlm.messages import UserError
    from kilnlm.resolve import resolve_model
    from models import construct_model
    from torch_utils import pytorch_setup

    given, _ = parse_train_command(argv, __doc__)
    if given.micro_batch_size == "auto":
        raise UserError("the estimate is for one micro_batch_size: give it as a number")
    cfg = resolve_model(given, given.vocab_size or VOCAB_SIZE, TRAIN_ROWS)
    if cfg.torch_compile and not importlib.util.find_spec("triton"):
        raise UserError(f"the estimate of a compiled model needs triton: pip install --no-deps {TRITON}")
    world = pytorch_setup(given)
    if not world.peak_flops:
        raise UserError("the estimate is for an H100 in a 16-bit dtype: leave device and dtype at auto")
    flops_per_token = planned_flops(construct_model(cfg, meta=True))
    if not flops_per_token:
        raise UserError("there is no estimate without the model's FLOPs")

    layout = Layout(cfg, world)  # It evens out the micro-batches, if they don't divide the batch.
    cfg, n_micro_batches = cfg.replace(micro_batch_size=layout.micro_batch_size), layout.accumulation_steps

    card = gpu_costs.Card(flex_keys(cfg), cfg.torch_compile)
    engine = TorchEngine(construct_model(cfg), cfg, world)
    if engine.compiled != cfg.torch_compile:
        raise UserError(f"torch.compile fails on the pretend GPU, which is known to work with {TRITON} and torch 2.13")
    engine.step(random_batch(cfg, 0))  # The first update compiles, and allocates the optimizer's state.
    engine.update(0)

    counters = torch._dynamo.utils.counters
    graphs, card.peak_bytes = counters["stats"]["unique_graphs"], 0
    if n_micro_batches > 1:  # All later micro-batches find gradients in memory, and add to them.
        engine.step(random_batch(cfg, 0), last=False)
    micro_batch = card.costs_of(lambda: engine.step(random_batch(cfg, 1)))
    update = card.costs_of(lambda: engine.update(1))

    tokens_per_s = cfg.batch_size * cfg.seq_len / (n_micro_batches * micro_batch.seconds + update.seconds)
    estimate = {
        "mfu": round(tokens_per_s * flops_per_token / world.peak_flops, 4),
        "peak_gib": round(card.peak_bytes / 2**30, 2),
        "tokens_per_s": round(tokens_per_s),
        "host_waits": n_micro_batches * micro_batch.waits.total() + update.waits.total(),
        "flops_per_token": flops_per_token,
        "graphs": graphs,
        "graph_breaks": counters["graph_break"].total(),
        "recompiled": counters["stats"]["unique_graphs"] - graphs,
    }
    print_costs(f"Each of {n_micro_batches} micro-batches of {cfg.micro_batch_size} x {cfg.seq_len}", micro_batch)
    print_costs("The optimizer's step", update)
    print("\nEstimated for one H100, and not measured. host_waits is for a whole update.")
    print(json.dumps(estimate))


if __name__ == "__main__":
    install_pretend_gpu()

    from kilnlm.cli import run_command

    sys.exit(run_command(main, sys.argv[1:]))
