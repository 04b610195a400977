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
from kilnlm.layers.loss import IGNORE
from kilnlm.layers.metrics import LayerMetrics
from kilnlm.layers.uses import elementwise_slots, used_parameters
from kilnlm.messages import UserError, first_line
from kilnlm.resolve import Resolved
from torch_utils import derive_seed

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class CausalLM(LanguageModel):
    def __init__(self, cfg: Resolved, hf_config: dict[str, Any] | None = None) -> None:
        """`hf_config` is the architecture as a run stores it. Without it, the one that `cfg.model` names is read."""
        super().__init__(cfg)
        values = self.hf_config = hf_config or read_config(cfg.model, cfg) | {"vocab_size": cfg.vocab_size}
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
        self.objective = self.build_objective()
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
        if self.aux_weight and self.training:  # Rows that only fill up the micro-batch must not count in the load.
            rows = max(int((targets != IGNORE).any(1).sum()), 1)  # They come last.
            inputs, targets, positions = inputs[:rows], targets[:rows], None if positions is None else positions[:rows]
        return super().forward(inputs, targets, positions, metrics)

    def hidden_states(self, context: Context) -> Tensor:
        def capture(_: nn.Module, arguments: tuple[Tensor]) -> Tensor | None:
            """If the loss is to apply the head, the model's own head runs on a single token, which costs little."""
            context.hidden, context.head = arguments[0], self.head_weight
            return None if self.applies_head else arguments[0][:, -1:]

        options = self._router_options if self.aux_weight and self.training else {}
        with self.lm.get_output_embeddings().register_forward_pre_hook(capture):
            output = self._run(context.tokens, context.positions if context.packed else None, **options)
        if options and isinstance(output.get("aux_loss"), Tensor):
            context.add_loss("expert_balance", output.aux_loss.expand(len(context.tokens)), self.aux_weight)
        return output.logits if self.applies_head else context.hidden

    def new_context(self, tokens: Tensor, positions: Tensor | None = None, start: int = 0) -> Context:
        counting_up = torch.arange(tokens.size(1), device=tokens.device).expand_as(tokens)
        context = Context(tokens, counting_up if positions is None else positions, None, None, self.step)
        context.packed = positions is not None
        return context

    def next_logits(self, ids: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        with self.lm.get_output_embeddings().register_forward_pre_hook(lambda _, arguments: arguments[0][:, -1:]):
            output = self.lm(input_ids=ids[:, -1:] if cache else ids, use_cache=True, **cache or {})
        name = next((name for name in CACHE_NAMES if name in output), None)
        return self.final_logits(output.logits[:, -1]), name and {name: output[name]}

    @property
    def head_weight(self) -> Tensor:
        return self.lm.get_output_embeddings().weight

    @property
    def layers(self) -> nn.ModuleList:
        """Each family has its own name for the blocks, so take the list that holds the most parameters in use."""

        def size(stack: tuple[str, nn.Module]) -> int:
            return sum(param.numel() for name, param in stack[1].named_parameters(stack[0]) if name not in self.unused)

        stacks = ((path, module) for path, module in self.named_modules() if isinstance(module, nn.ModuleList))
        return max(stacks, key=size, default=("", nn.ModuleList()))[1]

    def compile_parts(self, device: torch.device | None = None) -> None:
        for block in self.layers:
            block.forward = torch.compile(block.forward, dynamic=False)
        self.compiled = True

    @property
    def has_unbalanced_experts(self) -> bool:
        return has_experts(self.lm) and not self.aux_weight

    # kilnlm/probes.py hooks into kilnlm's own layers. These two follow gradients instead.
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
            self.applies_head = not self._logits_are_a_plain_product()
            self.aux_weight = self._balance_loss_weight()
            self.unused = self._unused_parameters()
            idle = idle_expert_params(self.lm)
            self.idle_params = None if idle is None else idle + sum(self.get_parameter(n).numel() for n in self.unused)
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

    def _unused_parameters(self) -> set[str]:
        """The names of those that no text reaches, such as a vision tower's. Four tokens don't reach every expert."""
        used = used_parameters(lambda: self.logits(self._four_tokens()))
        trained = ((name, param) for name, param in self.named_parameters() if param.requires_grad)
        return {name for name, param in trained if param not in used and "expert" not in name and name[:3] == "lm."}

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
