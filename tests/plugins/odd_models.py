"""Whole models, blocks and layers as users might write them, with and without mistakes."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import kilnlm

WIDTH = 8


class Layer(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.qkv, self.out, self.causal = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), causal
        nn.init.zeros_(self.out.weight)  # This hides a leak at first.

    def forward(self, x):
        return x + self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=self.causal))


@kilnlm.model("gpt")
class GPT(nn.Module):
    causal = True

    def __init__(self, cfg):
        super().__init__()
        self.table = nn.Parameter(torch.randn(cfg.vocab_size, WIDTH))
        self.places = nn.Embedding(cfg.seq_len, WIDTH)
        self.shift = nn.Parameter(torch.zeros(cfg.seq_len, WIDTH))
        self.blocks = nn.ModuleList(Layer(self.causal) for _ in range(2))
        self.wide, self.narrow = nn.Linear(WIDTH, cfg.vocab_size), nn.Linear(cfg.vocab_size, WIDTH)
        self.out = nn.Linear(WIDTH, cfg.vocab_size)

    def forward(self, tokens, context):
        x = self.table[tokens] + self.places(context.positions) + self.shift[: tokens.size(1)]
        for block in self.blocks:
            x = block(x)
        return 5 * self.out(x + self.narrow(self.wide(x).relu())).tanh()


@kilnlm.model("bert")
class Bert(GPT):
    causal = False


@kilnlm.model("opens_late")
class OpensLate(GPT):
    def forward(self, tokens, context):
        logits = super().forward(tokens, context)
        return logits + (self.training & (context.step > 5)) * logits.flip(1)


@kilnlm.model("last_only")
class LastOnly(GPT):
    def forward(self, tokens, context):
        return super().forward(tokens, context)[:, -1]


@kilnlm.model("no_context")
class NoContext(GPT):
    def forward(self, tokens):
        return tokens


@kilnlm.model("reaches_inside")
class ReachesInside(GPT):
    def forward(self, tokens, context):
        return self.out(self.blocks[0].out(self.table[tokens]))


@kilnlm.model("routed")
class Routed(nn.Module):
    """It has no blocks, and each row uses one of two experts, so a rank may leave one without a gradient."""

    def __init__(self, cfg):
        super().__init__()
        self.table = nn.Embedding(cfg.vocab_size, WIDTH)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, cfg.vocab_size) for _ in range(2))

    def forward(self, tokens, context):
        return torch.stack([self.experts[row[0] % 2](self.table(row)) for row in tokens])


@kilnlm.model("our_blocks")
class OurBlocks(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.table = nn.Embedding(cfg.vocab_size, cfg.d_model)
        self.blocks = nn.ModuleList(kilnlm.Block(cfg, index) for index in range(2))

    def forward(self, tokens, context):
        x = self.table(tokens)
        for block in [*self.blocks] * 2:
            x = block(x, context)
        return x @ self.table.weight.T / 16


@kilnlm.block("one_mlp")
class OneMLP(kilnlm.Block):
    def share(self, earlier):
        self.mlp = earlier[0].mlp


@kilnlm.block("twice")
class Twice(kilnlm.Block):
    def forward(self, x, context):
        return super().forward(super().forward(x, context), context.for_part("again"))


@kilnlm.block("no_attention")
class NoAttention(kilnlm.Block):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        del self.attn, self.attn_norm

    def forward(self, x, context):
        return x + self.mlp(self.mlp_norm(x), context)


@kilnlm.block("peeks")
class Peeks(kilnlm.Block):
    def forward(self, x, context):
        return super().forward(x, context) + 0.01 * x.roll(-1, 1)


@kilnlm.block("plain_module")
class PlainModule(nn.Identity):
    pass


KEPT = {}


@kilnlm.block("keeps")
class Keeps(kilnlm.Block):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.mlp = KEPT.setdefault("mlp", self.mlp)


@kilnlm.norm("over_time")
class OverTime(nn.Module):
    def __init__(self, cfg):
        super().__init__()

    def forward(self, x):
        return x - x.mean(1, keepdim=True)


@kilnlm.norm("reduces")
class Reduces(OverTime):
    def forward(self, x):
        return x.norm(dim=-1)


@kilnlm.norm("no_forward")
class NoForward(nn.Module):
    def __init__(self, cfg):
        super().__init__()


@kilnlm.addon("second_head", at="head")
class SecondHead(nn.Module):
    def __init__(self, cfg, layer_index):
        super().__init__()
        self.head = kilnlm.Linear(cfg.d_model, cfg.vocab_size)
        self.head.role = "head"

    def forward(self, x, context):
        context.add_loss("second", self.head(x).logsumexp(-1).mean(1), 0.1)
        context.shared["logits"] = x @ context.head.T
        return x


@kilnlm.mixer("alibi")
class Alibi(kilnlm.Attention):
    def attend(self, q, k, v, context):
        index = torch.arange(q.size(2))
        back = index[:, None] - index
        context = copy.copy(context)
        context.mask = (-back * 0.5 ** torch.arange(q.size(1)).view(1, -1, 1, 1)).masked_fill(back < 0, -torch.inf)
        return super().attend(q, k, v, context)


@kilnlm.mixer("counts")
class Counts(kilnlm.Attention):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.register_buffer("passes", torch.tensor(0))

    def forward(self, x, context):
        self.passes += self.training
        return super().forward(x, context) * self.gain(context)

    def gain(self, context):
        return 1 + (self.passes > 500)


@kilnlm.mixer("follows_step")
class FollowsStep(Counts):
    """It counts too, but doesn't use the count."""

    def gain(self, context):
        return context.step / 100
