"""Any Hugging Face causal language model, behind the interface of models.Transformer.

What an architecture can do is found by trying it once, so there is no list of them to fall out of date.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers.hf_config import build_config, load_transformers
from layers.loss import IGNORE, head_loss
from settings.resolve import Resolved
from support.messages import UserError, first_line
from torch_utils import derive_seed

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class CausalLM(nn.Module):
    def __init__(self, values: dict[str, Any], cfg: Resolved) -> None:
        super().__init__()
        self.cfg, self.compiled, config = cfg, False, build_config(values, cfg)
        torch.manual_seed(derive_seed(cfg.seed, "init"))
        try:
            self.lm: Any = load_transformers(cfg).AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=cfg.trust_remote_code
            )
        except ValueError as error:
            raise UserError(f"cannot build {config.model_type} as a causal LM: {first_line(error)}") from None
        self.lm.get_input_embeddings().padding_idx = None  # Often it is the end-of-text id, whose row must train.
        text = config.get_text_config()
        self.aux_weight = getattr(text, "router_aux_loss_coef", 0) if hasattr(text, "output_router_logits") else 0
        limit = None if getattr(text, "rope_parameters", None) else getattr(text, "max_position_embeddings", None)
        if limit and cfg.seq_len > limit:
            raise UserError(f"seq_len is {cfg.seq_len}, but this {config.model_type} has {limit} positions")

        self.eval()
        self.fused = self._head_is_last()
        if self._depends(output=slice(0, 2), on=slice(2, 4)):
            raise UserError(f"this {config.model_type} looks ahead, so it is not a causal language model")
        if cfg.intra_doc_masking and (leak := self.document_leak()):
            raise UserError(f"{leak}: set intra_doc_masking=false")
        if cfg.activation_checkpointing:
            if not self.lm.supports_gradient_checkpointing:
                raise UserError(f"{config.model_type} has no activation_checkpointing: set it to false")
            # Early releases of transformers 5 have only the second name.
            (getattr(self.lm, "activation_checkpointing_enable", None) or self.lm.gradient_checkpointing_enable)()

    def forward(self, inputs: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        """The summed cross-entropy. An auxiliary loss adds its gradient but not its value, to keep losses alike."""
        hidden: list[Tensor] = []

        def divert(_: nn.Module, arguments: tuple[Tensor]) -> Tensor | None:
            hidden.append(arguments[0])
            return arguments[0][:, -1:] if self.fused else None

        routed = {"output_router_logits": True} if self.aux_weight and self.training else {}
        with self.lm.get_output_embeddings().register_forward_pre_hook(divert):
            output = self._run(inputs, positions, **routed)
        if self.fused:
            loss = head_loss(hidden[0], self.head_weight, targets, self.compiled)
        else:
            logits = output.logits.float().flatten(0, 1)
            loss = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE, reduction="sum")
        if isinstance(aux := output.get("aux_loss"), Tensor):
            loss = loss + (self.aux_weight or 1) * (aux - aux.detach()) * (targets != IGNORE).sum()
        return loss

    def logits(self, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        return self._run(inputs, positions).logits

    def next_logits(self, ids: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        """With a cache, of all ids but the last, only that one is run."""
        with self.lm.get_output_embeddings().register_forward_pre_hook(lambda _, arguments: arguments[0][:, -1:]):
            output = self.lm(input_ids=ids[:, -1:] if cache else ids, use_cache=True, **cache or {})
        name = next((name for name in CACHE_NAMES if name in output), None)
        return output.logits[:, -1], name and {name: output[name]}

    @property
    def head_weight(self) -> Tensor:
        return self.lm.get_output_embeddings().weight

    @property
    def layers(self) -> nn.ModuleList:
        stacks = (module for module in self.lm.modules() if isinstance(module, nn.ModuleList))
        return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=nn.ModuleList())

    def compile_parts(self, device: torch.device | None = None) -> None:
        for block in self.layers:
            block.forward = torch.compile(block.forward, dynamic=False)
        self.compiled = True

    def flops_per_token(self) -> int | None:
        return None  # It isn't known for just any architecture, so MFU is left out.

    def document_leak(self) -> str | None:
        leaks = self.eval()._depends(slice(2, 4), slice(0, 2), torch.tensor([[0, 1, 0, 1]]))
        return f"{self.lm.config.model_type} can't keep packed documents apart" if leaks else None

    def _run(self, inputs: Tensor, positions: Tensor | None, **options: Any) -> Any:
        # transformers takes positions that start again for packed documents, and masks accordingly.
        packing = {} if positions is None else {"position_ids": positions}
        return self.lm(input_ids=inputs, use_cache=False, **packing, **options)

    @torch.no_grad()
    def _head_is_last(self) -> bool:
        """Whether the logits are a plain product with the head's weight, with no bias, scale or cap."""
        head, planted = self.lm.get_output_embeddings(), torch.linspace(-90, 90, len(self.head_weight))[None, None]
        with head.register_forward_hook(lambda *_: planted.clone()):
            logits = self.logits(torch.zeros(1, 1, dtype=torch.long))
        return type(head) is nn.Linear and head.bias is None and torch.equal(logits, planted)

    def _depends(self, output: slice, on: slice, positions: Tensor | None = None) -> bool:
        """Whether, in a row of four tokens, any gradient gets from some logits to some inputs."""
        nudge = torch.zeros(1, 4, self.lm.get_input_embeddings().weight.size(1), requires_grad=True)
        with torch.enable_grad(), self.lm.get_input_embeddings().register_forward_hook(lambda _, __, x: x + nudge):
            logits = self.logits(torch.arange(4)[None] % len(self.head_weight), positions)
            return bool(torch.autograd.grad(logits[:, output].square().sum(), nudge)[0][:, on].any())
