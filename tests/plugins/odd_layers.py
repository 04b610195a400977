"""Layers as people write them, right and wrong."""

import threading

import torch
import torch.nn.functional as F
from torch import nn

import kilnlm


class Base(nn.Module):
    def __init__(self, cfg, layer_index):
        super().__init__()
        self.out = kilnlm.ResidualOutput(cfg.d_model, cfg.d_model)


@kilnlm.mixer("own_init")
class OwnInit(Base):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.scale = nn.Parameter(torch.full((cfg.d_model,), 0.01))
        self.zeroed, self.drawn = nn.Linear(cfg.d_model, cfg.d_model), nn.Linear(cfg.d_model, cfg.d_model)
        nn.init.zeros_(self.zeroed.weight)
        nn.init.constant_(self.zeroed.bias, 3)
        self.ours_zeroed = kilnlm.Linear(cfg.d_model, cfg.d_model)
        self.ours_zeroed.weight.data.zero_()
        self.register_buffer("kept", torch.tensor(0.9))
        self.register_buffer("unkept", torch.tensor(0.5), persistent=False)
        self.factor = torch.linspace(0, 1, 3).tolist()[1]

    def forward(self, x, context):
        y = self.zeroed(x) + self.drawn(x) + self.ours_zeroed(x)
        return self.out(y * self.scale * self.kept * self.unkept * self.factor)


@kilnlm.mixer("dropping")
class Dropping(Base):
    def forward(self, x, context):
        return self.out(F.dropout(x, 0.1))


@kilnlm.mixer("centred")
class Centred(nn.Module):
    """At first it looks at no other token, and gives zeros."""

    def __init__(self, cfg, layer_index):
        super().__init__()
        self.conv = nn.Conv1d(cfg.d_model, cfg.d_model, 3, padding=1, bias=False)
        self.out = nn.Linear(cfg.d_model, cfg.d_model, bias=False)
        nn.init.dirac_(self.conv.weight)
        nn.init.zeros_(self.out.weight)

    def forward(self, x, context):
        return self.out(self.conv(x.mT).mT)


LEAKS = {
    "wraps": lambda self, x, context: x.roll(1, 1),
    "chunk_mean": lambda self, x, context: x.unflatten(1, (-1, 4)).mean(2).repeat_interleave(4, 1),
    "next_id": lambda self, x, context: x * context.tokens.roll(-1, 1)[..., None] / 64,
    "in_validation": lambda self, x, context: x if self.training else x.flip(1),
    "faint": lambda self, x, context: x + 1e-3 * x.flip(1),
    "cumulative": lambda self, x, context: x.cumsum(1),
    "over_rows": lambda self, x, context: x - x.mean(0, keepdim=True) / 2,
    "fourier": lambda self, x, context: torch.fft.irfft(
        torch.fft.rfft(x, 2 * x.size(1), 1) * torch.fft.rfft(torch.ones_like(x), 2 * x.size(1), 1), dim=1
    )[:, : x.size(1)],
}
for name, mix in LEAKS.items():
    forward = lambda self, x, context, mix=mix: self.out(mix(self, x, context))  # noqa: E731
    kilnlm.mixer(name)(type(name, (Base,), {"forward": forward}))


@kilnlm.mixer("running_mean")
class RunningMean(Base):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.register_buffer("mean", torch.zeros(cfg.d_model), persistent=False)

    def forward(self, x, context):
        y = self.out(x - self.mean.clone())
        if self.training:
            self.mean.lerp_(x.detach().mean((0, 1)), 0.5)
        return y


@kilnlm.mixer("counting")
class Counting(Base):
    calls = 0

    def forward(self, x, context):
        self.calls += 1
        return self.out(x) * self.calls


@kilnlm.mixer("remembering")
class Remembering(Base):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.scales, self.total = [1.0], torch.zeros(())

    def forward(self, x, context):
        self.scales.append(self.scales[-1] * 0.9)
        self.total += 1
        return self.out(x) * self.scales[-1] * self.total.item()


@kilnlm.mixer("own_generator")
class OwnGenerator(Base):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x, context):
        return self.out(x) * torch.rand(x.shape, generator=self.generator)


@kilnlm.mixer("own_lock")
class OwnLock(Base):
    def forward(self, x, context):
        self.lock = threading.Lock()
        return self.out(x)


@kilnlm.addon("carry", at="block")
class Carry(nn.Module):
    """Each block gets the inputs of those before it, through a value that is overwritten and a list that grows."""

    def __init__(self, cfg, layer_index):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(cfg.d_model))

    def forward(self, x, context):
        earlier = context.shared.setdefault("inputs", [])
        y = x + self.weight * (context.shared.get("h", x) + sum(earlier)).tanh()
        context.shared["h"] = 3 * y
        earlier.append(x)
        return y


@kilnlm.addon("in_place", at="block")
class InPlace(nn.Module):
    def __init__(self, cfg, layer_index):
        super().__init__()

    def forward(self, x, context):
        total = context.shared.setdefault("total", torch.zeros_like(x))
        total += x.detach()
        return x * total.cos()


@kilnlm.mlp("frozen")
class Frozen(nn.Module):
    def __init__(self, cfg, layer_index):
        super().__init__()
        self.peak_lr = 0
        self.inner = nn.Sequential(*(kilnlm.Linear(cfg.d_model, cfg.d_model) for _ in range(2)))
        self.inner[1].peak_lr = 0.005

    def forward(self, x, context):
        return self.inner(x)


@kilnlm.mixer("dead")
class Dead(Base):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.forgotten = nn.Parameter(torch.ones(3))

    def forward(self, x, context):
        return self.out(x)


@kilnlm.mixer("broken")
class Broken(Base):
    def forward(self, x, context):
        return self.out(open("no such file").read())


@kilnlm.mlp("pair")
class Pair(Base):
    def forward(self, x, context):
        return self.out(x), x.mean()


@kilnlm.mlp("scalar_loss")
class ScalarLoss(Base):
    def forward(self, x, context):
        context.add_loss("size", x.mean(), 1.0)
        return self.out(x)


kilnlm.setting("size_weight", 0.0, "weight of the loss on the output's size")


@kilnlm.mlp("sized")
class Sized(Base):
    def __init__(self, cfg, layer_index):
        super().__init__(cfg, layer_index)
        self.size_weight, self.index = cfg.size_weight, layer_index

    def forward(self, x, context):
        y = self.out(x)
        context.add_loss("half", torch.full((len(x),), 0.5), 1.0)
        context.add_loss("size", (y - 1).square().mean((1, 2)), self.size_weight)
        context.log("index", torch.full((len(x),), self.index))
        context.log("first_id", context.tokens[:, 0])
        return y


@kilnlm.mlp("experts")
class Experts(nn.Module):
    def __init__(self, cfg, layer_index):
        super().__init__()
        self.router = kilnlm.Linear(cfg.d_model, 64)
        self.experts = nn.ModuleList(kilnlm.ResidualOutput(cfg.d_model, cfg.d_model) for _ in range(64))

    def forward(self, x, context):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for index in chosen.unique().tolist():
            y[chosen == index] = self.experts[index](x[chosen == index])
        return y * weights[..., None]


@kilnlm.mixer("raw")
class Raw(nn.Module):
    def __init__(self, cfg, layer_index):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(cfg.seq_len, cfg.d_model))
        self.matrix = nn.Parameter(torch.randn(cfg.d_model, cfg.d_model))

    def forward(self, x, context):
        return (x * self.table.exp()[context.positions]) @ F.normalize(self.matrix)
