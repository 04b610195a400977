"""The frozen language model, which reads the memory as a prefix of keys and values in each layer's cache."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kilnlm.inference.decoding import Sampling, decode
from kilnlm.layers.hf_config import load_transformers
from kilnlm.layers.huggingface import CACHE_NAMES
from kilnlm.messages import UserError
from kilnlm.saved_state import own_tensors
from kilnlm.settings import Settings
from kilnlm.transfer.load import open_source
from kilnlm.transfer.stock import stock_model

MAX_ANSWER_TOKENS = 16


class FrozenBase:
    """This is not an nn.Module, so that no optimizer, checkpoint or DDP wrapper sees its weights."""

    def __init__(self, cfg: Settings) -> None:
        assert cfg.base
        source = open_source(cfg.base, cfg)
        if not source.vocabulary:
            raise UserError(f"the base {cfg.base} doesn't name its tokenizer")
        self.tokenizer, self.eot_id = source.tokenizer(), source.vocabulary.eot_id
        model, hasher = source.load(), hashlib.sha256()
        for tensor in own_tensors(model).values():
            hasher.update(tensor.detach().contiguous().numpy().data)
        self.checksum = hasher.hexdigest()[:16]
        self.lm = stock_model(model, self.eot_id).eval().requires_grad_(False)
        self.context = source.settings.seq_len
        needed = cfg.prefix_length + cfg.seq_len + MAX_ANSWER_TOKENS
        if needed > self.context:
            raise UserError(
                f"prefix_length, seq_len and an answer take {needed} positions, and the base has "
                f"{source.settings.seq_len}: lower seq_len"
            )

        self._new_cache = load_transformers(cfg).DynamicCache
        accepted = inspect.signature(self.lm.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in accepted), "")
        # Run one token to find the shape of the keys and values in each layer.
        filled = self.lm(torch.zeros(1, 1, dtype=torch.long), use_cache=True).get(self._cache_name)
        shapes = [
            getattr(getattr(layer, part, None), "shape", None)
            for layer in getattr(filled, "layers", [])
            for part in ("keys", "values")
        ]
        if len(set(shapes)) != 1 or shapes[0] is None:
            raise UserError(f"the base {cfg.base} must have attention of one shape in every layer")
        self.n_layers, self.n_heads, self.head_dim = len(shapes) // 2, shapes[0][1], shapes[0][3]

    def logits(self, ids: Tensor, cache: Any, keep: Any) -> Tensor:
        """Compute logits only at the positions that the index `keep` selects."""
        with self.lm.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][keep][None]):
            return self.lm(input_ids=ids, use_cache=True, **{self._cache_name: cache}).logits[0]

    def cache(self, prefix: Tensor) -> Any:
        """Make a KV cache from a prefix of shape [questions, 2 x layers x positions, heads x head size]."""
        cache = self._new_cache()
        parts = prefix.view(len(prefix), self.n_layers, 2, -1, self.n_heads, self.head_dim).permute(1, 2, 0, 4, 3, 5)
        for layer, (keys, values) in enumerate(parts):
            cache.update(keys, values, layer)
        return cache

    def answer(self, prefix: Tensor, prompts: list[list[int]]) -> list[str]:
        """Decode an answer to each prompt greedily, after its prefix."""
        answers: list[list[int]] = [[] for _ in prompts]
        for number, id in self._decode(lambda: self.cache(prefix), prompts):
            answers[number].append(id)
        return [self.tokenizer.to_text(ids).strip() for ids in answers]

    def first_line(self, prompt: list[int]) -> str:
        """Decode one line without a prefix. A plain language model seldom ends its text after an answer."""
        ids: list[int] = []
        for _, id in self._decode(self._new_cache, [prompt]):
            ids.append(id)
            if "\n" in self.tokenizer.to_text(ids).lstrip():
                break
        return self.tokenizer.to_text(ids).lstrip().partition("\n")[0].rstrip()

    def _decode(self, first_cache: Callable[[], Any], prompts: list[list[int]]) -> Iterator[tuple[int, int]]:
        def next_logits(ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
            if cache is None:
                cache = first_cache()
            else:
                ids = ids[:, -1:]
            return self.logits(ids, cache, (slice(None), -1)), cache

        how = Sampling(MAX_ANSWER_TOKENS, self.tokenizer.vocabulary.size, stop_id=self.eot_id)
        return decode(next_logits, self.lm.device, self.context, dict(enumerate(prompts)), how)
