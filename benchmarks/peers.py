"""Other trainers' own models and optimizers, for throughput.py. Each function returns what runs one update on a batch.

plainLM and nanochat are imported from checkouts of theirs, and were tried at the commits a625d7d and 92d63d4.
"""

import os
import sys
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from kilnlm.settings import Settings
from models import mlp_width
from torch_utils import World, autocast

Update = Callable[[Tensor], object]  # It gets the rows in host memory, [B, T + 1].


def llama(cfg: Settings, world: World, checkout: str | None = None) -> Update:
    """transformers' Llama, compiled, with SDPA, fused AdamW and clipping."""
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
    model = LlamaForCausalLM(config).to(world.device)
    compiled = torch.compile(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    def update(rows: Tensor) -> None:
        inputs = rows[:, :-1].contiguous().to(world.device, non_blocking=True)
        with autocast(world):
            loss = compiled(input_ids=inputs, labels=inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return update


def plainlm(cfg: Settings, world: World, checkout: str) -> Update:
    """Its engine, without its data loader and its logging. On a CPU it always computes in float32."""
    for name in ("engine", "models", "data"):  # Its packages have the names of our files.
        sys.modules.pop(name, None)
    sys.modules["data.datasets.data_prep_utils"] = SimpleNamespace(intra_doc_causal_mask=None)
    sys.path.insert(0, checkout)
    from engine.engine import TorchEngine

    from models import construct_model

    # kilnlm's settings have plainLM's names.
    changes = {"dtype": world.dtype_name, "grad_accumulation_steps": 1, "scheduler": None, "lr": 1e-3}
    settings = SimpleNamespace(**cfg.to_dict() | changes | {"weight_decay": 0.1, "fused_optim": True})
    engine = TorchEngine(construct_model(settings)[0], settings, world.device.type, None, None)
    return lambda rows: engine.step({"input_ids": rows})


def nanochat(cfg: Settings, world: World, checkout: str) -> Update:
    """Its model at the same width and depth, with its own heads of 128 channels, and Muon."""
    os.environ["NANOCHAT_DTYPE"] = world.dtype_name
    sys.path.insert(0, checkout)
    from nanochat.gpt import GPT, GPTConfig

    torch.set_float32_matmul_precision("high")
    n_heads = max(cfg.d_model // 128, 1)
    with world.device:
        model = GPT(GPTConfig(cfg.seq_len, cfg.vocab_size, cfg.n_layers, n_heads, n_heads, cfg.d_model, "L"))
    model.init_weights()
    compiled, optimizer = torch.compile(model, dynamic=False), model.setup_optimizer()

    def update(rows: Tensor) -> None:
        rows = rows.to(world.device, non_blocking=True)
        compiled(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()).backward()
        optimizer.step()
        model.zero_grad()

    return update
