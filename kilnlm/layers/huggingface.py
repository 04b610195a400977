"""Any Hugging Face causal language model, behind the interface of models.Transformer.

What an architecture can do is found by trying it once, so there is no list of them to fall out of date.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.layers.hf_config import build_config, load_transformers
from kilnlm.layers.hf_experts import has_experts, idle_expert_params
from kilnlm.layers.loss import IGNORE, head_loss
from kilnlm.layers.uses import elementwise_slots
from kilnlm.messages import UserError, first_line
from kilnlm.settings.resolve import Resolved
from torch_utils import derive_seed

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class CausalLM(nn.Module):
    def __init__(self, values: dict[str, Any], cfg: Resolved) -> None:
        super().__init__()
        self.cfg, self.compiled = cfg, False
        self.labelled: Any = None  # in place of head_loss: kilnlm/layers/labelled.py
        config = build_config({key: value for key, value in values.items() if key != "quantization_config"}, cfg)
        torch.manual_seed(derive_seed(cfg.seed, "init"))
        try:
            self.lm: Any = load_transformers(cfg).AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=cfg.trust_remote_code
            )
        except ValueError as error:
            raise UserError(f"cannot build {config.model_type} as a causal LM: {first_line(error)}") from None
        self.lm.get_input_embeddings().padding_idx = None  # Often it is the end-of-text id, whose row must train.
        self.idle_params = idle_expert_params(self.lm)
        text = config.get_text_config()
        self._routed = {"output_router_logits": True} if hasattr(text, "output_router_logits") else {}
        limit = None if getattr(text, "rope_parameters", None) else getattr(text, "max_position_embeddings", None)
        if limit and cfg.seq_len > limit:
            raise UserError(f"seq_len is {cfg.seq_len}, but this {config.model_type} has {limit} positions")

        self._probe()
        if cfg.activation_checkpointing:
            if not self.lm.supports_gradient_checkpointing:
                raise UserError(f"{config.model_type} has no activation_checkpointing: set it to false")
            # Early releases of transformers 5 have only the second name.
            (getattr(self.lm, "activation_checkpointing_enable", None) or self.lm.gradient_checkpointing_enable)()

    def _probe(self) -> None:
        """On the CPU, where a large model fits. One whose kernels need a GPU moves there."""
        try:
            self.eval()
            self.fused, self.aux_weight = self._head_is_last(), self._aux_weight()
            self.elementwise = elementwise_slots(self, lambda: self.logits(self._row()))
            ahead = self._depends(output=slice(0, 2), on=slice(2, 4))
            leak = self.cfg.intra_doc_masking and self.document_leak()
        except Exception as error:
            if self.head_weight.is_cpu and self.cfg.device in ("auto", "cuda") and torch.cuda.is_available():
                return self.to(torch.cuda.current_device())._probe()
            where = f"on four tokens on the {self.head_weight.device.type}"
            raise UserError(f"this {self.lm.config.model_type} fails {where}: {first_line(error)}") from None
        if ahead:
            raise UserError(f"this {self.lm.config.model_type} looks ahead, so it is not a causal language model")
        if leak:
            raise UserError(f"{leak}: set intra_doc_masking=false")

    def forward(self, inputs: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        """The summed cross-entropy. An auxiliary loss adds its gradient but not its value, to keep losses alike."""
        hidden: list[Tensor] = []
        if balancing := self.aux_weight and self.training:  # Filler rows come last, and have no say in the load.
            rows = max(int((targets != IGNORE).any(1).sum()), 1)
            inputs, targets, positions = inputs[:rows], targets[:rows], None if positions is None else positions[:rows]

        def divert(_: nn.Module, arguments: tuple[Tensor]) -> Tensor | None:
            hidden.append(arguments[0])
            return arguments[0][:, -1:] if self.fused else None

        with self.lm.get_output_embeddings().register_forward_pre_hook(divert):
            output = self._run(inputs, positions, **self._routed if balancing else {})
        if self.fused:
            loss = (self.labelled or head_loss)(hidden[0], self.head_weight, targets, self.compiled)
        else:
            logits = output.logits.float().flatten(0, 1)
            loss = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE, reduction="sum")
            if self.labelled and not self.training:
                self.labelled.count(logits, targets.flatten())
        if balancing and isinstance(aux := output.get("aux_loss"), Tensor):
            loss = loss + self.aux_weight * (aux - aux.detach()) * (targets != IGNORE).sum()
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

    @property
    def rough_flops_per_token(self) -> int | None:
        """As if it were a dense transformer, which with experts would be far off."""
        text, table = self.lm.config.get_text_config(), self.lm.get_input_embeddings().weight
        if has_experts(self.lm):
            return None
        tables = {module.weight for module in self.modules() if isinstance(module, nn.Embedding)} | {self.head_weight}
        matrices = sum(param.numel() for param in self.parameters() if param.ndim == 2 and param not in tables)
        scores = 12 * len(self.layers) * table.size(1) * self.cfg.seq_len if hasattr(text, "num_attention_heads") else 0
        return 6 * (matrices + self.head_weight.numel()) + scores

    def document_leak(self) -> str | None:
        leaks = self.eval()._depends(slice(2, 4), slice(0, 2), self._row() % 2)
        return f"{self.lm.config.model_type} can't keep packed documents apart" if leaks else None

    def _run(self, inputs: Tensor, positions: Tensor | None, **options: Any) -> Any:
        # transformers takes positions that start again for packed documents, and masks accordingly.
        packing = {} if positions is None else {"position_ids": positions}
        return self.lm(input_ids=inputs, use_cache=False, **packing, **options)

    def _row(self) -> Tensor:
        return torch.arange(4, device=self.head_weight.device)[None] % len(self.head_weight)

    @torch.enable_grad()
    def _aux_weight(self) -> float:
        """The weight that the model's own class gives its balance loss."""
        if not self._routed:
            return 0.0
        output = self._run(self._row(), None, labels=self._row(), **self._routed)
        if not isinstance(aux := output.get("aux_loss"), Tensor) or not aux.requires_grad:
            return 0.0
        return torch.autograd.grad(output.loss, aux, allow_unused=True, materialize_grads=True)[0].item()

    @property
    def has_unbalanced_experts(self) -> bool:
        return has_experts(self.lm) and not self.aux_weight

    @torch.no_grad()
    def _head_is_last(self) -> bool:
        """Whether the logits are a plain product with the head's weight, with no bias, scale or cap."""
        head, planted = self.lm.get_output_embeddings(), torch.linspace(-90, 90, len(self.head_weight))[None, None]
        planted = planted.to(self.head_weight.device)
        with head.register_forward_hook(lambda *_: planted.clone()):
            logits = self.logits(self._row()[:, :1])
        return type(head) is nn.Linear and head.bias is None and torch.equal(logits, planted)

    def _depends(self, output: slice, on: slice, positions: Tensor | None = None) -> bool:
        """Whether, in a row of four tokens, any gradient gets from some logits to some inputs."""
        table = self.lm.get_input_embeddings().weight
        nudge = table.new_zeros(1, 4, table.size(1)).requires_grad_()
        with torch.enable_grad(), self.lm.get_input_embeddings().register_forward_hook(lambda _, __, x: x + nudge):
            logits = self.logits(self._row(), positions)
            return bool(torch.autograd.grad(logits[:, output].square().sum(), nudge)[0][:, on].any())
