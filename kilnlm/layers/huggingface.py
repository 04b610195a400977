"""Any Hugging Face causal language model, behind the same interface as kilnlm's transformer.

What an architecture can do is found by trying it on four tokens, so there is no list of them to fall out of date.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.layers.context import Context
from kilnlm.layers.hf_config import build_config, load_transformers, read_config
from kilnlm.layers.hf_experts import has_experts, idle_expert_params
from kilnlm.layers.language_model import LanguageModel
from kilnlm.layers.loss import IGNORE, build_objective, final_logits, prepare, summed_loss
from kilnlm.layers.metrics import LayerMetrics
from kilnlm.layers.uses import elementwise_slots
from kilnlm.messages import UserError, first_line
from kilnlm.resolve import Resolved
from torch_utils import derive_seed

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class CausalLM(LanguageModel):
    def __init__(self, cfg: Resolved, hf_config: dict[str, Any] | None = None) -> None:
        """`hf_config` is the architecture as a run stores it. Without it, the one that `cfg.model` names is read."""
        super().__init__(cfg)
        values = hf_config or read_config(cfg.model, cfg) | {"vocab_size": cfg.vocab_size}
        config = build_config({key: value for key, value in values.items() if key != "quantization_config"}, cfg)
        self.family = config.model_type
        torch.manual_seed(derive_seed(cfg.seed, "init"))
        try:
            self.lm: Any = load_transformers(cfg).AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=cfg.trust_remote_code
            )
        except ValueError as error:
            raise UserError(f"cannot build {self.family} as a causal LM: {first_line(error)}") from None
        self.lm.get_input_embeddings().padding_idx = None  # It is often the end-of-text id, whose row must train.
        self.objective = build_objective(cfg)
        self.idle_params = idle_expert_params(self.lm)
        self._state_costs()

        text = config.get_text_config()
        self._router_options = {"output_router_logits": True} if hasattr(text, "output_router_logits") else {}
        limit = None if getattr(text, "rope_parameters", None) else getattr(text, "max_position_embeddings", None)
        if limit and cfg.seq_len > limit:
            raise UserError(f"seq_len is {cfg.seq_len}, but this {self.family} has {limit} positions")

        self._examine()
        if cfg.activation_checkpointing:
            if not self.lm.supports_gradient_checkpointing:
                raise UserError(f"{self.family} has no activation_checkpointing: set it to false")
            # Early releases of transformers 5 have only the second name.
            (getattr(self.lm, "activation_checkpointing_enable", None) or self.lm.gradient_checkpointing_enable)()

    def forward(
        self, inputs: Tensor, targets: Tensor, positions: Tensor | None = None, metrics: LayerMetrics | None = None
    ) -> Tensor:
        """The experts' balance loss adds its gradient but not its value, so the result is the cross-entropy."""
        balancing = self.aux_weight and self.training
        if balancing:  # Rows that only fill up the micro-batch come last. They must not count in the experts' load.
            rows = max(int((targets != IGNORE).any(1).sum()), 1)
            inputs, targets = inputs[:rows], targets[:rows]
            positions = None if positions is None else positions[:rows]

        counting_up = torch.arange(inputs.size(1), device=inputs.device).expand_as(inputs)
        context = Context(inputs, counting_up if positions is None else positions, None, None, self.step)
        targets = prepare(self, context, targets, metrics)

        def capture(_: nn.Module, arguments: tuple[Tensor]) -> Tensor | None:
            """If the loss is to apply the head, the model's own head runs on a single token, which costs little."""
            context.hidden, context.head = arguments[0], self.head_weight
            return arguments[0][:, -1:] if self.fused else None

        options = self._router_options if balancing else {}
        with self.lm.get_output_embeddings().register_forward_pre_hook(capture):
            output = self._run(context.tokens, positions, **options)
        if self.fused:
            loss = summed_loss(self, context.hidden, context.head, targets, context, metrics)
        else:
            loss = summed_loss(self, output.logits, None, targets, context, metrics)
        aux = output.get("aux_loss")
        if balancing and isinstance(aux, Tensor):
            loss = loss + self.aux_weight * (aux - aux.detach()) * (targets != IGNORE).sum()
        return loss

    def logits(self, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        return final_logits(self, self._run(inputs, positions).logits)

    def next_logits(self, ids: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        with self.lm.get_output_embeddings().register_forward_pre_hook(lambda _, arguments: arguments[0][:, -1:]):
            output = self.lm(input_ids=ids[:, -1:] if cache else ids, use_cache=True, **cache or {})
        name = next((name for name in CACHE_NAMES if name in output), None)
        return final_logits(self, output.logits[:, -1]), name and {name: output[name]}

    @property
    def head_weight(self) -> Tensor:
        return self.lm.get_output_embeddings().weight

    @property
    def layers(self) -> nn.ModuleList:
        """Each family has its own name for the blocks, so take the list that holds the most parameters."""
        stacks = (module for module in self.lm.modules() if isinstance(module, nn.ModuleList))
        return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=nn.ModuleList())

    def compile_parts(self, device: torch.device | None = None) -> None:
        for block in self.layers:
            block.forward = torch.compile(block.forward, dynamic=False)
        self.compiled = True

    @property
    def has_unbalanced_experts(self) -> bool:
        return has_experts(self.lm) and not self.aux_weight

    # kilnlm/probes/leaks.py hooks into kilnlm's own layers. These two follow gradients instead.
    def looks_ahead(self) -> str | None:
        leaks = self._depends(logits_at=slice(0, 2), inputs_at=slice(2, 4))
        return f"this {self.family} looks ahead" if leaks else None

    def crosses_documents(self) -> str | None:
        leaks = self._depends(logits_at=slice(2, 4), inputs_at=slice(0, 2), positions=self._four_tokens() % 2)
        return f"{self.family} can't keep packed documents apart" if leaks else None

    def _state_costs(self) -> None:
        """Give kilnlm's own counts of FLOPs to the layers whose cost can't be seen in their matrix products."""
        length, is_eager = self.cfg.seq_len, self.lm.config._attn_implementation == "eager"
        for layer in self.lm.modules():
            if type(layer).__name__.endswith("GatedDeltaNet"):  # On a GPU it runs kernels of its own.
                layer.extra_flops = 6 * layer.value_dim * (5 * min(64, length) + 4 * layer.head_k_dim)
            elif is_eager and getattr(layer, "sliding_window", None) and hasattr(layer, "o_proj"):
                layer.extra_flops = 12 * layer.o_proj.in_features * min(layer.sliding_window, length)

    def _examine(self) -> None:
        """Find out how the architecture works, and refuse it if it leaks.

        This runs on the CPU, where a large model fits. A model that fails there may need a GPU's kernels, so it moves.
        """
        try:
            self.eval()
            self.fused = self._logits_are_a_plain_product()  # Only then can the loss apply the head.
            self.aux_weight = self._balance_loss_weight()
            self.elementwise = elementwise_slots(self, lambda: self.logits(self._four_tokens()))
            if self.causal and (problem := self.looks_ahead()):
                raise UserError(f"{problem}, so it is not a causal language model")
            if self.cfg.intra_doc_masking and (problem := self.crosses_documents()):
                raise UserError(f"{problem}: set intra_doc_masking=false")
        except UserError:
            raise
        except Exception as error:
            if self.head_weight.is_cpu and self.cfg.device in ("auto", "cuda") and torch.cuda.is_available():
                return self.to(torch.cuda.current_device())._examine()
            device = self.head_weight.device.type
            raise UserError(f"this {self.family} fails on four tokens on the {device}: {first_line(error)}") from error

    def _run(self, inputs: Tensor, positions: Tensor | None, **options: Any) -> Any:
        # transformers reads positions that return to 0 as packed documents, and masks accordingly.
        packing = {} if positions is None else {"position_ids": positions}
        return self.lm(input_ids=inputs, use_cache=False, **packing, **options)

    def _four_tokens(self) -> Tensor:
        return torch.arange(4, device=self.head_weight.device)[None] % len(self.head_weight)

    @torch.enable_grad()
    def _balance_loss_weight(self) -> float:
        """The weight that the model's own class gives the loss that balances its experts."""
        if not self._router_options:
            return 0.0
        output = self._run(self._four_tokens(), None, labels=self._four_tokens(), **self._router_options)
        aux = output.get("aux_loss")
        if not isinstance(aux, Tensor) or not aux.requires_grad:
            return 0.0
        return torch.autograd.grad(output.loss, aux, allow_unused=True, materialize_grads=True)[0].item()

    @torch.no_grad()
    def _logits_are_a_plain_product(self) -> bool:
        """Whether the head has no bias, and nothing scales or caps its output. Known values must come out unchanged."""
        head = self.lm.get_output_embeddings()
        known = torch.linspace(-90, 90, len(self.head_weight))[None, None].to(self.head_weight.device)
        with head.register_forward_hook(lambda *_: known.clone()):
            logits = self._run(self._four_tokens()[:, :1], None).logits
        return type(head) is nn.Linear and head.bias is None and torch.equal(logits, known)

    def _depends(self, logits_at: slice, inputs_at: slice, positions: Tensor | None = None) -> bool:
        """Whether any gradient flows from the logits at some positions to the embeddings at others."""
        embedding = self.eval().lm.get_input_embeddings()
        offset = embedding.weight.new_zeros(1, 4, embedding.weight.size(1)).requires_grad_()
        with torch.enable_grad(), embedding.register_forward_hook(lambda _, __, x: x + offset):
            logits = self.logits(self._four_tokens(), positions)
            (gradient,) = torch.autograd.grad(logits[:, logits_at].square().sum(), offset)
        return bool(gradient[:, inputs_at].any())
