"""A plugin's whole model, behind the same interface as kilnlm's transformer.

The plugin's module goes from token ids to logits, and is kept as `lm`. All of a micro-batch's logits are therefore in
memory at once, and decoding has no cache.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.layers.context import Context, describe_value
from kilnlm.layers.init import build_layer, refuse_reused_parameters
from kilnlm.layers.language_model import LanguageModel
from kilnlm.layers.roles import Role
from kilnlm.messages import UserError
from kilnlm.plugins import find
from kilnlm.resolve import Resolved
from kilnlm.state import checkpointed


class WholeModel(LanguageModel):
    head_weight, applies_head = None, True

    def __init__(self, cfg: Resolved) -> None:
        super().__init__(cfg)
        self.lm = build_layer(find("model", cfg.model).build, f"model {cfg.model}", "lm", cfg)
        self.reads_mask = getattr(self.lm, "reads_mask", True)
        self.objective = self.build_objective()
        self.found_roles: dict[str, Role] = {}  # kilnlm/probes.py fills it.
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

    def compile_parts(self, device: torch.device | None = None) -> None:
        """The model is compiled as one graph, unless FSDP2 or activation checkpointing must act between its blocks."""
        if self.layers and (self.cfg.activation_checkpointing or hasattr(self, "reshard")):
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
