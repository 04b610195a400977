"""The trained parts: two encoders, the aggregator and the modulation.

Shapes: K documents, Q questions, T slots, D the width of the base's keys.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from checkpoint_utils import load_weights, read_tensors
from kilnlm import files
from kilnlm.layers.hf_config import load_transformers
from kilnlm.layers.loss import IGNORE
from kilnlm.memory.base import FrozenBase
from kilnlm.messages import UserError, first_line
from kilnlm.settings import Settings
from kilnlm.transfer.load import find_checkpoint, inherited_settings
from torch_utils import derive_seed, pytorch_setup

BLOCKS, HEADS, QUESTIONS_AT_ONCE = 4, 8, 64
SLOT_STD, INIT_OUTPUT_SCALE = 0.02, 0.1
INIT_SHARPNESS = 12  # At first, an attention logit is about this times the cosine similarity of two slots.


@dataclass(frozen=True)
class Episode:
    """One training example as token ids: a bank of documents, with questions about them."""

    documents: list[list[int]]
    n_trained: int  # Only this many documents, from the first, get gradients.
    questions: list[list[int]]  # for the encoder
    prompts: list[list[int]]  # the same questions, for the base
    answers: list[list[int]]  # each ends in end-of-text; IGNORE is not scored


class SlotLinear(nn.Module):
    """A linear layer with a separate matrix for each slot."""

    def __init__(self, slots: int, n_in: int, n_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(slots, n_in, n_out) / math.sqrt(3 * n_in))

    def forward(self, x: Tensor) -> Tensor:
        return (x.transpose(0, 1) @ self.weight).transpose(0, 1)


def slot_mlp(slots: int, n_in: int, n_out: int) -> nn.Module:
    norm = nn.LayerNorm(n_in, elementwise_affine=False)
    return nn.Sequential(norm, SlotLinear(slots, n_in, n_out), nn.Tanh(), SlotLinear(slots, n_out, n_out))


class Encoder(nn.Module):
    """Encodes n texts as [n, T, D]. T5's decoder reads T learned vectors in one pass."""

    def __init__(self, t5: Any, slots: int, width: int) -> None:
        super().__init__()
        self.t5, self.slots = t5, nn.Embedding(slots, t5.config.d_model)
        self.slots.weight.data *= SLOT_STD
        self.skip, self.mlp = SlotLinear(slots, t5.config.d_model, width), slot_mlp(slots, t5.config.d_model, width)

    def forward(self, texts: list[list[int]]) -> Tensor:
        ids = padded(texts, -1, self.slots.weight.device)
        slots = self.slots.weight.expand(len(ids), -1, -1)
        output = self.t5(ids.clamp(min=0), attention_mask=ids >= 0, decoder_inputs_embeds=slots, use_cache=False)
        return self.skip(output.last_hidden_state) + self.mlp(output.last_hidden_state)


class CrossBlock(nn.Module):
    """A block in which the questions' slots attend to a bank."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.n_heads = math.gcd(HEADS, width)
        self.norm, self.bank_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        # Equal query and key weights make attention start as a similarity search. With independent weights it
        # averages the bank, and training gets stuck there.
        nn.init.normal_(self.q_proj.weight, std=math.sqrt(INIT_SHARPNESS / math.sqrt(width / self.n_heads) / width))
        self.k_proj.load_state_dict(self.q_proj.state_dict())
        for output in (*self.o_proj.parameters(), *self.mlp[-1].parameters()):
            output.data *= INIT_OUTPUT_SCALE

    def forward(self, x: Tensor, bank: Tensor) -> Tensor:
        """x is [Q, T, D] and bank is [n, K T, D]. Each of the n banks serves Q / n consecutive questions."""
        queries, bank = self.q_proj(self.norm(x)).view(len(bank), -1, x.size(2)), self.bank_norm(bank)
        parts = (queries, self.k_proj(bank), self.v_proj(bank))
        q, k, v = (part.unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for part in parts)
        x = x + self.o_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class MemoryModel(nn.Module):
    def __init__(self, cfg: Settings) -> None:
        super().__init__()
        self.cfg, self.base = cfg, FrozenBase(cfg)
        transformers, width = load_transformers(cfg), self.base.n_heads * self.base.head_dim
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.encoder, trust_remote_code=False)
            options = {"dtype": torch.float32, "trust_remote_code": False}
            t5s = [transformers.AutoModel.from_pretrained(cfg.encoder, **options) for _ in range(2)]
        except Exception as error:
            raise UserError(f"cannot load the encoder {cfg.encoder}: {first_line(error)}") from None
        if "t5" not in t5s[0].config.model_type:
            raise UserError(f"the encoder must be a T5 model, and {cfg.encoder} is a {t5s[0].config.model_type}")
        torch.manual_seed(derive_seed(cfg.seed, "init"))
        self.document_encoder, self.question_encoder = (Encoder(t5, cfg.memory_slots, width) for t5 in t5s)
        # The encoders start equal, so that similar texts start with similar slots.
        self.question_encoder.load_state_dict(self.document_encoder.state_dict())
        self.blocks = nn.ModuleList(CrossBlock(width) for _ in range(BLOCKS))
        self.n_vectors = 2 * self.base.n_layers * cfg.prefix_length
        self.modulation = slot_mlp(self.n_vectors, width, width)
        self.n_frozen_params = self.base.lm.num_parameters()

    def forward(self, episodes: list[Episode], metrics: object = None) -> Tensor:
        """The loss, summed over the answers' tokens. The engine passes `metrics`, but no layer here logs any."""
        trained = self.document_encoder([ids for one in episodes for ids in one.documents[: one.n_trained]])
        slots = self.question_encoder([ids for one in episodes for ids in one.questions])
        banks = list(trained.split([one.n_trained for one in episodes]))
        for number, one in enumerate(episodes):
            rest = one.documents[one.n_trained :]
            if rest:
                with torch.no_grad():
                    others = self.document_encoder(rest)
                banks[number] = torch.cat([banks[number], others])
        shapes = {(len(one.documents), len(one.questions)) for one in episodes}
        if len(shapes) == 1:  # Episodes of one shape are aggregated as a single batch.
            found = [self.aggregate(slots, torch.stack(banks))]
        else:
            asked = slots.split([len(one.questions) for one in episodes])
            found = [self.aggregate(own, bank[None]) for own, bank in zip(asked, banks, strict=True)]

        pairs = [pair for one in episodes for pair in zip(one.prompts, one.answers, strict=True)]
        inputs = padded([prompt + answer[:-1] for prompt, answer in pairs], 0, slots.device).clamp(min=0)
        targets = padded([[IGNORE] * (len(prompt) - 1) + answer for prompt, answer in pairs], IGNORE, slots.device)
        logits = self.base.logits(inputs, self.base.cache(self.prefix(torch.cat(found))), targets != IGNORE)
        return F.cross_entropy(logits.float(), targets[targets != IGNORE], reduction="sum")

    def aggregate(self, slots: Tensor, bank: Tensor, group: int | None = None) -> Tensor:
        """Let slots of shape [Q, T, D] read banks of shape [n, K, T, D].

        With `group`, a large bank is first reduced level by level, that many entries at a time.
        """
        while group and bank.size(1) > group:
            bank = torch.stack([self.aggregate(slots, part) for part in bank.split(group, dim=1)], dim=1)
        for block in self.blocks:
            slots = block(slots, bank.flatten(1, 2))
        return slots

    def prefix(self, slots: Tensor) -> Tensor:
        """Turn slots into the base's prefix of keys and values, repeating or averaging them to fit."""
        parts = [slots[:, index % slots.size(1) :: self.n_vectors] for index in range(self.n_vectors)]
        vectors = torch.stack([part.mean(dim=1) for part in parts], dim=1)
        return vectors + self.modulation(vectors)

    @torch.no_grad()
    def encode(self, texts: Iterable[str]) -> Tensor:
        """Encode documents one at a time, so that a document's slots don't depend on the others."""
        return torch.cat([self.document_encoder([self.encoder_ids(text)]) for text in texts])

    @torch.no_grad()
    def answer(self, questions: list[str], bank: Tensor, group: int | None = None) -> list[str]:
        answers = []
        for start in range(0, len(questions), QUESTIONS_AT_ONCE):
            asked = questions[start : start + QUESTIONS_AT_ONCE]
            slots = self.aggregate(self.question_encoder([self.encoder_ids(text) for text in asked]), bank[None], group)
            answers += self.base.answer(self.prefix(slots), [self.prompt_ids(text) for text in asked])
        return answers

    def encoder_ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, truncation=True, max_length=self.cfg.document_tokens)

    def prompt_ids(self, question: str) -> list[int]:
        return self.base.tokenizer.encode(question).tolist()[: self.cfg.seq_len]

    def n_truncated_documents(self, texts: Iterable[str]) -> int:
        return sum(len(self.tokenizer.encode(text, verbose=False)) > self.cfg.document_tokens for text in texts)

    def n_truncated_questions(self, questions: Iterable[str]) -> int:
        return sum(len(self.base.tokenizer.encode(question)) > self.cfg.seq_len for question in questions)

    def compile_parts(self, device: torch.device | None = None) -> None:
        for block in self.blocks:
            block.forward = torch.compile(block.forward, dynamic=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MemoryModel":
        self.base.lm._apply(fn)  # The base is not a submodule, but must move to the same device.
        return super()._apply(fn, recurse)


def open_memory(name: str, **changes: Any) -> tuple[MemoryModel, str]:
    """Load a trained memory. Return it with its checkpoint's checksum, which a bank records."""
    checkpoint = find_checkpoint(files.user_path(name))
    if not checkpoint or checkpoint.record.settings.mode != "amortize":
        raise UserError(f"{name} is no run or checkpoint of mode=amortize")
    cfg = inherited_settings(checkpoint).replace(**changes)
    checkpoint.record.check_code(cfg, checkpoint.path.parent, trains=False)
    model, weights = MemoryModel(cfg), read_tensors(checkpoint)
    if {"base": model.base.checksum} != checkpoint.record.data.hf_config:
        raise UserError(f"{cfg.base} has other weights than the base that {name} was trained with: set base=")
    load_weights(model, weights, name)
    return model.to(pytorch_setup(cfg).device).eval(), checkpoint.checksum


def padded(rows: list[list[int]], value: int, device: torch.device) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value).to(device)
