"""Every probe for one config, with what a failure of each means for it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from data import Batch
from engine import TorchEngine
from kilnlm.inference.decoding import cache_problem
from kilnlm.messages import Diverged, UserError
from kilnlm.probes import leaks, updates
from kilnlm.settings.resolve import Resolved
from models import LanguageModel, Transformer
from torch_utils import World

ROWS, BATCHES, CPU_FLOPS = 4, 16, 1e10


@dataclass(frozen=True)
class Verdict:
    probe: str
    outcome: str  # ok, note or FAILED
    detail: str = ""


def run_probes(
    build: Callable[[Resolved], LanguageModel], cfg: Resolved, world: World, batches: list[Batch]
) -> Iterator[Verdict]:
    """`batches` have ROWS rows each. Dropout is off where it would hide what is asked."""
    model: Any = build(cfg.replace(dropout=0.0)).to(world.device)
    ours = isinstance(model, Transformer)
    model = leaks.without_zeros(model) if ours else model
    short, exact = leaks.affordable_length(model, world, CPU_FLOPS), World(world.device)

    def on_rows(probe: Callable[[list[Batch]], str | None]) -> str | None:
        def attempt(length: int, dtype: torch.dtype) -> str | None:
            with torch.autocast(world.device.type, dtype, enabled=dtype != torch.float32):
                return probe([_shortened(batch, length) for batch in batches])

        return leaks.retry_at_full_size(attempt, short, cfg.seq_len, world)

    def leak(probe: Callable[..., str | None], by_gradient: Callable[[], str | None]) -> str | None:
        longest = min(cfg.seq_len, leaks.LONGEST)
        return (
            leaks.retry_at_full_size(functools.partial(probe, model), longest, cfg.seq_len, world)
            if ours
            else by_gradient()
        )

    def new_engine() -> TorchEngine:
        plain = cfg.replace(torch_compile=False)
        return TorchEngine(build(plain), plain, exact if world.dtype == torch.float16 else world)

    def resume(length: int, _: torch.dtype) -> str | None:
        """Outside any autocast: even one that is off keeps the engine's cast weights from one update to the next."""
        return updates.resumes_differently(new_engine, [_shortened(batch, length) for batch in batches])

    # Each with what makes a failure harmless, if anything does.
    theirs = "" if ours else "the architecture is made so"
    for name, probe, excuse in (
        ("layers used", lambda: leak(leaks.unused_layers, lambda: None), ""),
        ("causal", lambda: leak(leaks.looks_ahead, lambda: None), ""),  # CausalLM refuses to be built otherwise.
        (
            "document starts",
            lambda: leak(leaks.crosses_documents, lambda: model.document_leak()),
            "" if cfg.intra_doc_masking else "intra_doc_masking is off",
        ),
        ("cache", lambda: cache_problem(model.eval(), min(cfg.seq_len, 4 * short)), "generate goes without it"),
        ("gradients", lambda: on_rows(functools.partial(updates.without_gradient, model)), theirs),
        ("batch split", lambda: on_rows(lambda rows: updates.depends_on_split(model, rows[0])), theirs),
        ("resume", lambda: leaks.retry_at_full_size(resume, short, cfg.seq_len, world), ""),
    ):
        try:
            problem = probe()
        except updates.Untestable as reason:
            yield Verdict(name, "note", f"not tested: {reason}")
        except (UserError, Diverged) as error:
            yield Verdict(name, "FAILED", str(error))
            if name in ("layers used", "causal"):  # It can't even make a forward pass.
                return
        else:
            outcome = "ok" if not problem else "note" if excuse else "FAILED"
            yield Verdict(name, outcome, f"{problem} ({excuse})" if outcome == "note" else problem or "")


def _shortened(batch: Batch, length: int) -> Batch:
    positions = None if batch.positions is None else batch.positions[:, :length].contiguous()
    return Batch(batch.inputs[:, :length].contiguous(), batch.targets[:, :length].contiguous(), positions)
