"""Tokens per second of kilnlm's architectures, at width 256 and 4 layers.

    python benchmarks/architectures.py [peers] [lengths] [profile] [--rounds 7] [--only hybrid|experts]

peers: a DeltaNet hybrid beside transformers' qwen3_5_text, and experts beside its qwen3_moe, on 4 rows of 512.
Each peer is our export of the model, has our allocator setting, and is tried in several ways; its fastest counts.
lengths: deltanet and window on rows of 512 and of 8,192, at 8,192 tokens a step.
profile: where the time goes in our side of `peers`.

--only limits `peers` and `profile` to one model. A first run spends minutes in compiling, which torch then caches.

All sides are in one process and take turns. A step is forward, backward, clipping and fused AdamW, in the dtype of
`dtype: auto`, with a vocabulary of 4,096.
"""

import argparse
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from data import Batch
from engine import TorchEngine
from kilnlm.resolve import Resolved, resolve
from kilnlm.settings import Settings
from kilnlm.transfer.stock import stock_model
from models import Transformer
from torch_utils import pytorch_setup

VOCABULARY = 4096
SHAPE = {"d_model": 256, "n_layers": 4, "n_heads": 4, "qk_norm": True, "steps_budget": 1000, "lr": 1e-4}
PEERS = {
    "hybrid": ({"mixers": "deltanet,deltanet,deltanet,attention"}, [None]),
    "experts": ({"mlp_class": "moe", "n_experts": 8, "expert_width": 384}, ["eager", "grouped_mm"]),
}


def settings(rows: int, length: int, **changes: object) -> Resolved:
    return resolve(Settings(**SHAPE | changes, seq_len=length, micro_batch_size=rows), VOCABULARY, 1 << 30, 1)


def random_rows(cfg: Resolved) -> torch.Tensor:
    return torch.randint(VOCABULARY, (cfg.batch_size, cfg.seq_len))


def ours(cfg: Resolved) -> Callable[[], object]:
    engine = TorchEngine(Transformer(cfg), cfg, pytorch_setup(cfg))

    def step() -> object:
        engine.step(Batch(random_rows(cfg), random_rows(cfg)))
        return engine.update(0)

    return step


def theirs(cfg: Resolved, experts: str | None, compiled: bool) -> Callable[[], object]:
    world = pytorch_setup(cfg)
    model = stock_model(Transformer(cfg), None).to(world.device).train()
    if experts:
        model.set_experts_implementation(experts)
    forward = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr, fused=True)
    balanced = {"output_router_logits": True} if experts else {}

    def step() -> float:
        ids = random_rows(cfg).to(world.device)
        with torch.autocast(world.device.type, world.dtype, enabled=world.dtype != torch.float32):
            loss = forward(input_ids=ids, labels=ids, use_cache=False, **balanced).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def speeds(sides: dict[str, Callable[[], Callable[[], object]]], tokens: int, rounds: int) -> dict[str, float]:
    steps, seconds = {}, {}
    for name, build in sides.items():
        try:
            step = build()
            step()
        except Exception as error:
            print(f"  {name:<36}fails: {str(error).strip().splitlines()[0][:100]}", flush=True)
        else:
            steps[name], seconds[name] = step, []
    for _, (name, step) in itertools.product(range(1 + rounds), steps.items()):
        began = time.perf_counter()
        step()
        seconds[name].append(time.perf_counter() - began)
    found = {name: tokens / statistics.median(times[1:]) for name, times in seconds.items()}
    print("\n".join(f"  {name:<36}{speed:>8,.0f} tokens/s" for name, speed in found.items()), flush=True)
    return found


def peers(rounds: int, models: dict) -> None:
    for name, (changes, ways) in models.items():
        cfg = settings(4, 512, **changes)
        sides = {"kilnlm": functools.partial(ours, cfg)}
        for way, compiled in itertools.product(ways, (False, True)):
            label = ", ".join(filter(None, ["transformers", way, "compiled" if compiled else None]))
            sides[label] = functools.partial(theirs, cfg, way, compiled)
        found = speeds(sides, 4 * 512, rounds)
        print(f"{name}: {found.pop('kilnlm') / max(found.values()):.2f}x the fastest peer", flush=True)


def lengths(rounds: int) -> None:
    for mixer in ("deltanet", "window"):
        sides = {f"rows of {n}": functools.partial(ours, settings(8192 // n, n, mixers=mixer)) for n in (512, 8192)}
        short, long = speeds(sides, 8192, rounds).values()
        print(f"{mixer}: {long / short:.2f} of its tokens per second is left at 8,192", flush=True)


def profile(rounds: int, models: dict) -> None:
    for name, (changes, _) in models.items():
        step = ours(settings(4, 512, **changes))
        step()
        with torch.profiler.profile() as found:
            for _ in range(rounds):
                step()
        times = {event.key: event.self_cpu_time_total for event in found.key_averages()}
        largest = sorted(times, key=times.get, reverse=True)[:6]
        print(
            f"{name}:", ", ".join(f"{key[:40]} {times[key] / sum(times.values()):.0%}" for key in largest), flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="peers|lengths|profile")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=PEERS)
    args = parser.parse_args()
    models = {args.only: PEERS[args.only]} if args.only else PEERS
    parts = {
        "peers": lambda: peers(args.rounds, models),
        "lengths": lambda: lengths(args.rounds),
        "profile": lambda: profile(args.rounds, models),
    }
    for part in args.parts or parts:
        parts[part]()
        torch.compiler.reset()
