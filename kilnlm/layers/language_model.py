"""What kilnlm's transformer, a plugin's whole model and a Hugging Face model share: the way from tokens to the loss.

Each of the three provides `hidden_states`. The shape letters are explained in models.py.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.layers.attention_kernels import document_mask
from kilnlm.layers.context import Context, Mask, Rotation
from kilnlm.layers.loss import IGNORE, CrossEntropy, head_loss
from kilnlm.layers.metrics import LayerMetrics, add_auxiliary_losses
from kilnlm.layers.roles import Slot
from kilnlm.plugins import find
from kilnlm.resolve import Resolved

SCORED_AT_A_TIME = 256  # the tokens in one chunk of an evaluation that looks at the logits themselves


def rotation(positions: Tensor, head_dim: int, theta: float) -> Rotation:
    """The cosines and sines of rotary position embeddings (RoPE)."""
    frequencies = 1 / theta ** (torch.arange(0, head_dim, 2, device=positions.device) / head_dim)
    angles = positions[:, :, None, None] * frequencies
    return angles.cos(), angles.sin()


class LanguageModel(nn.Module):
    layers: Any  # the blocks, in an nn.ModuleList; FSDP2 shards them one by one
    head_weight: Any  # the matrix that turns hidden states into logits, [V, D]
    objective: nn.Module  # from `build_objective`; its parameters are the model's
    applies_head = False  # whether `hidden_states` gives the logits already
    reads_mask = True

    def __init__(self, cfg: Resolved) -> None:
        super().__init__()
        self.cfg = cfg
        self.compiled = False
        self.causal: bool = find("objective", cfg.objective).causal
        self.step = 0  # the number of updates that are done, for context.step
        self.document_mask: Callable[[Tensor], Mask] = functools.partial(document_mask, block_sparse=False)
        # Parameters that have several dimensions but are trained as vectors. uses.py finds them.
        self.elementwise: set[Slot] = set()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def hidden_states(self, context: Context) -> Tensor:
        """From `context.tokens`, [B, T], to the input of the head, [B, T, D]."""
        raise NotImplementedError

    def compile_parts(self, device: torch.device | None = None) -> None:
        """Compile the model for the device that it will run on."""
        raise NotImplementedError

    def forward(
        self, inputs: Tensor, targets: Tensor, positions: Tensor | None = None, metrics: LayerMetrics | None = None
    ) -> Tensor:
        """The loss, summed over the scored targets.

        With `positions`, a document starts wherever they return to 0, and no token sees an earlier document. The
        layers' auxiliary losses add their gradients but not their values. What the layers log is added to `metrics`.
        """
        context = self.new_context(inputs, positions)
        targets = self.prepare(context, targets, metrics)
        hidden = self.hidden_states(context)
        if metrics and metrics.observer:
            for logits, wanted in self._scored_logits(hidden, targets):
                metrics.observer(logits, wanted)
            if not metrics.batch:  # A task only wants to see the logits.
                return hidden.new_zeros(())
        loss = self._summed_loss(hidden, targets, context, metrics)
        if context.metrics:
            loss = add_auxiliary_losses(loss, context.metrics, targets != IGNORE, self.objective, metrics)
        return loss

    def logits(self, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        """From ids, [B, T], to logits, [B, T, V]."""
        return self.final_logits(self._through_head(self.hidden_states(self.new_context(inputs, positions))))

    def next_logits(self, ids: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        """The logits after the last id, [B, V], and a cache for the next call. With a cache, only that id is run."""
        return self.logits(ids)[:, -1], None

    def new_context(self, tokens: Tensor, positions: Tensor | None = None, start: int = 0) -> Context:
        """Without `positions`, each row counts up from `start`."""
        cfg, mask = self.cfg, None
        if positions is None:
            positions = torch.arange(start, start + tokens.size(1), device=tokens.device)[None]
        elif self.reads_mask:
            mask = self.document_mask(positions)
        rope = rotation(positions, cfg.d_model // cfg.n_heads, cfg.rope_theta)
        return Context(tokens, positions.expand_as(tokens).contiguous(), rope, mask, self.step)

    # The objective. The plain cross-entropy is fused with the head in loss.py, and any other goes through objective.py.

    def build_objective(self) -> nn.Module:
        if self.cfg.objective == "cross_entropy":
            return CrossEntropy(self.cfg)
        from kilnlm.layers.objective import build

        return build(self.cfg)

    def prepare(self, context: Context, targets: Tensor, metrics: LayerMetrics | None) -> Tensor:
        """Let the objective replace `context.tokens`, and return the targets to score."""
        if not hasattr(self.objective, "prepare") or not self._uses_objective:
            return targets
        from kilnlm.layers.objective import prepare_rows

        return prepare_rows(self.objective, context, targets, metrics)

    def final_logits(self, logits: Tensor) -> Tensor:
        """The head's output after the objective's `logits` method, if it has one."""
        if not hasattr(self.objective, "logits"):
            return logits
        from kilnlm.layers.objective import changed_logits

        return changed_logits(self.objective, logits)

    @property
    def _uses_objective(self) -> bool:
        """A causal model is always validated on the plain cross-entropy, so that any two can be compared."""
        return self.training or not self.causal

    def _summed_loss(self, hidden: Tensor, targets: Tensor, context: Context, metrics: LayerMetrics | None) -> Tensor:
        objective, head = self.objective, None if self.applies_head else self.head_weight
        is_plain = type(objective) is CrossEntropy and not objective.z_loss and not hasattr(objective, "logits")
        if self._uses_objective and not is_plain:
            from kilnlm.layers.objective import objective_loss

            return objective_loss(self, hidden, head, targets, context, metrics)
        if hasattr(objective, "logits"):
            chunks = self._scored_logits(hidden, targets)
            return torch.stack([F.cross_entropy(logits, wanted, reduction="sum") for logits, wanted in chunks]).sum()
        if head is None:
            return F.cross_entropy(hidden.float().flatten(0, 1), targets.flatten(), reduction="sum")
        if metrics and metrics.batch and metrics.batch.targets_per_row is not None:
            # Labels may leave most tokens unscored. The number of the others varies, so this is not compiled.
            return head_loss(hidden[targets != IGNORE], head, targets[targets != IGNORE])
        return head_loss(hidden, head, targets, self.compiled)

    def _scored_logits(self, hidden: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The final logits of the scored tokens and their targets, a chunk at a time."""
        hidden, targets = hidden.flatten(0, 1), targets.flatten()
        for tokens in (targets != IGNORE).nonzero()[:, 0].split(SCORED_AT_A_TIME):
            yield self.final_logits(self._through_head(hidden[tokens]).float()), targets[tokens]

    def _through_head(self, hidden: Tensor) -> Tensor:
        return hidden if self.applies_head else F.linear(hidden, self.head_weight)
