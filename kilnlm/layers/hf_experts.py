"""Counts a Hugging Face model's experts. Each family has its own names for them in its config, hence the patterns."""

import re
from typing import Any

from torch import nn

N_EXPERTS = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts")
N_CHOSEN = re.compile(r"(num_)?experts_per_tok(en)?|moe_(top_?)?k|top_k_experts")


def has_experts(lm: Any) -> bool:
    return any(count > 1 for count in _counts(lm.config.get_text_config().to_dict(), N_EXPERTS))


def idle_expert_params(lm: Any) -> int | None:
    """The number of weights in the experts that a token doesn't choose.

    It is None unless every layer has the same number of experts, in a list of modules or in stacked tensors.
    """
    if not has_experts(lm):
        return 0
    config = lm.config.get_text_config().to_dict()
    totals, chosen = _counts(config, N_EXPERTS), _counts(config, N_CHOSEN)
    if len(totals) != 1 or len(chosen) != 1:
        return None
    (n_experts,), (n_chosen,) = totals, chosen
    params: set[nn.Parameter] = set()
    for path, module in lm.named_modules():
        if isinstance(module, nn.ModuleList) and path.endswith(".experts"):
            lengths, own = {len(module)}, list(module.parameters())
        elif "Experts" in type(module).__name__:
            own = list(module.parameters(recurse=False))
            lengths = {len(stack) for stack in own}
        else:
            continue
        if lengths - {n_experts}:
            return None
        params.update(own)
    if not params:
        return None
    return sum(param.numel() for param in params) // n_experts * (n_experts - n_chosen)


def _counts(config: dict[Any, Any], pattern: re.Pattern[str]) -> set[int]:
    """The integers, at any depth of a config, whose keys match the pattern."""
    found = set()
    for key, value in config.items():
        if isinstance(value, dict):
            found |= _counts(value, pattern)
        elif isinstance(value, int) and pattern.fullmatch(str(key)):
            found.add(value)
    return found
