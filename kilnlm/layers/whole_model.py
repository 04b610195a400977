"""A plugin's whole model, behind the same interface as kilnlm's transformer.

The plugin's module goes from token ids to logits, and is kept as `lm`. All of a micro-batch's logits are therefore in
memory at once, and decoding has no cache.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import models
from kilnlm.layers.attention_kernels import document_mask
from kilnlm.layers.context import Context, describe_value
from kilnlm.layers.init import build_layer, refuse_reused_parameters
from kilnlm.layers.language_model import LanguageModel
from kilnlm.layers.loss import build_objective, final_logits, prepare, summed_loss
from kilnlm.layers.metrics import LayerMetrics
from kilnlm.layers.roles import Role
from kilnlm.layers.snapshot import checkpointed
from kilnlm.messages import UserError
from kilnlm.resolve import Resolved


class WholeModel(LanguageModel):
    head_weight: Any = None  # The plugin's module applies its head itself.

    def __init__(self, cfg: Resolved) -> None:
        super().__init__(cfg)
        self.lm = build_layer("model", cfg.model, "lm", cfg)
        self.objective = build_objective(cfg)
        self.found_roles: dict[str, Role] = {}  # kilnlm/probes/roles.py fills it.
        refuse_reused_parameters(self)

        origin, blocks, modules = self.lm.kilnlm_origin, getattr(self.lm, "blocks", ()), set(self.lm.modules())
        if not any(param.requires_grad for param in self.parameters()):
            raise UserError(f"{origin} has no parameter to train")
        is_list = isinstance(blocks, nn.ModuleList | nn.Sequential | list | tuple)
        if not is_list or any(block not in modules for block in blocks):
            raise UserError(f"the attribute blocks of {origin} must be an nn.ModuleList, or a list of its submodules")
        if cfg.activation_checkpointing and not self.layers:
            raise UserError(f"activation_checkpointing needs to know where to cut: give {origin} a list named blocks")
        if cfg.activation_checkpointing:
            for block in self.layers:
                _add_checkpointing(block, block.forward)

    @property
    def layers(self) -> nn.ModuleList:
        return nn.ModuleList(dict.fromkeys(getattr(self.lm, "blocks", ())))

    def hidden_states(self, context: Context) -> Tensor:
        """These are the logits already."""
        logits = self.lm(context.tokens, context)
        self.check_logits(logits, context.tokens)
        return logits

    def check_logits(self, logits: Any, tokens: Tensor) -> None:
        shape = (*tokens.shape, self.cfg.vocab_size)
        if not isinstance(logits, Tensor) or logits.shape != shape:
            raise UserError(
                f"{self.lm.kilnlm_origin} returns {describe_value(logits)}, and must return logits of the shape "
                f"[B, T, cfg.vocab_size], here {list(shape)}"
            )

    def forward(
        self, inputs: Tensor, targets: Tensor, positions: Tensor | None = None, metrics: LayerMetrics | None = None
    ) -> Tensor:
        context = self.new_context(inputs, positions)
        targets = prepare(self, context, targets, metrics)
        return summed_loss(self, self.hidden_states(context), None, targets, context, metrics)

    def logits(self, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        return final_logits(self, self.hidden_states(self.new_context(inputs, positions)))

    def next_logits(self, ids: Tensor, cache: Any = None) -> tuple[Tensor, None]:
        return self.logits(ids)[:, -1], None

    def new_context(self, tokens: Tensor, positions: Tensor | None = None) -> Context:
        """It has RoPE and the document mask too, so that the model can be made of kilnlm.Block or kilnlm.Attention."""
        cfg, mask = self.cfg, None
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        elif getattr(self.lm, "reads_mask", True):
            mask = document_mask(positions, block_sparse=False)
        rope = models.rotation(positions, cfg.d_model // cfg.n_heads, cfg.rope_theta)
        return Context(tokens, positions.expand_as(tokens).contiguous(), rope, mask, self.step)

    def compile_parts(self, device: torch.device | None = None) -> None:
        """The model is compiled as one graph, unless FSDP2 or activation checkpointing must act between its blocks."""
        if self.layers and (self.cfg.activation_checkpointing or hasattr(self, "reshard")):
            limit = 8 * (2 + len(self.layers))  # Past its limit, torch would fall back to eager mode.
            torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, limit)
            for block in self.layers:
                if self.cfg.activation_checkpointing:  # It must stay outside the compiled graph.
                    _add_checkpointing(block, torch.compile(vars(block.forward)["__wrapped__"], dynamic=False))
                else:
                    block.forward = torch.compile(block.forward, dynamic=False)
        else:
            self.lm.forward = torch.compile(self.lm.forward, dynamic=False)
        self.compiled = True


def _add_checkpointing(block: nn.Module, forward: Callable[..., Any]) -> None:
    """The plugin's own code calls the block, so checkpointing has to become part of its forward method."""

    @functools.wraps(forward)
    def run(*arguments: Any, **options: Any) -> Any:
        if block.training:
            return checkpointed(block, forward, *arguments, **options)
        return forward(*arguments, **options)

    block.forward = run
