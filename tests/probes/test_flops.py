"""The measured FLOPs, against counts made from the shapes."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, load_plugins, tiny
from torch import nn

from kilnlm import flops
from kilnlm.flops import flops_per_token, planned_flops
from models import construct_model

D, LAYERS, T, V = 32, 4, 32, 4096
SIZE = {"d_model": D, "n_layers": LAYERS, "seq_len": T, "vocab_size": V}
PROJECTIONS, SCORES, MLP, HEAD = 6 * 4 * D * D, 12 * D * T, 6 * 3 * D * 256, 6 * D * V
DEFAULT = LAYERS * (PROJECTIONS + SCORES + MLP) + HEAD


def build(**changes):
    return construct_model(tiny(**SIZE | changes))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_count_depends_on_neither_the_dtype_nor_recomputation(dtype, checkpointing):
    model = build(seq_len=160, n_layers=1, vocab_size=50, n_kv_heads=1, activation_checkpointing=checkpointing)
    assert flops_per_token(model, dtype) == 6 * 3 * D * D + 12 * D * 160 + MLP + 6 * D * 50


@pytest.mark.parametrize(
    ("changes", "count"),
    [  # as release 6e0b9da counted them
        ({"tie_embeddings": True, "dropout": 0.1}, 1_523_712),
        ({"mixers": "window,attention", "attention_window": 5}, 1_502_976),
        ({"mixers": "deltanet", "activation_checkpointing": True}, 1_674_240),
        ({"mixers": "mom"}, 2_125_824),
        ({"mlp_class": "moe", "activation_checkpointing": True}, 2_119_680),
        ({"addons": "ngram_copy,short_conv,bigrams,value_embeddings"}, 1_541_120),
    ],
    ids=str,
)
def test_the_counts_of_our_layers_stay_as_released(changes, count):
    assert flops_per_token(build(**changes)) == count


def test_a_shared_mlp_counts_each_time_it_runs():
    model = build()
    for block in model.layers:
        block.mlp = model.layers[0].mlp
    assert flops_per_token(model) == DEFAULT == 1_523_712


class Mixer(nn.Module):
    def __init__(self, function, *modules, **attributes):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)
        vars(self).update(attributes)

    def forward(self, x, context):
        return self.function(x, *self.parts)


def with_mixer(mixer, **changes):
    """The mixer's own share of the count."""
    model = build(n_layers=1, **changes)
    model.layers[0].attn = mixer
    return flops_per_token(model) - MLP - HEAD


def written_out(x):
    return torch.einsum("bid,bjd->bij", x, x).softmax(-1) @ x


def masked_window(x):
    back = torch.arange(T)[:, None] - torch.arange(T)
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], (back >= 0) & (back < 5))[:, 0]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x[0].T @ grad[0]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_any_layer_is_measured_unless_it_states_its_cost(checkpointing):
    cases = [
        (Mixer(written_out), SCORES),
        (Mixer(masked_window), 12 * D * 5),
        (
            Mixer(
                lambda x, heads: heads(x, x, x, need_weights=False)[0], nn.MultiheadAttention(D, 2, batch_first=True)
            ),
            PROJECTIONS + SCORES,
        ),
        (Mixer(lambda x, conv: conv(F.pad(x.mT, (3, 0))).mT, nn.Conv1d(D, D, 4, groups=D)), 6 * 4 * D),
        (Mixer(lambda x, linear: Square.apply(x, linear.weight), nn.Linear(D, D)), 6 * D * D),
        (Mixer(lambda x, linear: linear(x), nn.Linear(D, D).requires_grad_(False)), 4 * D * D),
        (Mixer(lambda x, linear: written_out(linear(x)), nn.Linear(D, D), extra_flops=7), 6 * D * D + 7),
        (Mixer(lambda x, linear: linear(x), nn.Linear(D, D), idle_params=D), 6 * (D * D - D)),
    ]
    found = [with_mixer(mixer, activation_checkpointing=checkpointing) for mixer, _ in cases]
    assert found == [count for _, count in cases]


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_a_recurrent_layer_counts_as_its_weights(kind, gates):
    mixer = Mixer(lambda x, rnn: rnn(x)[0], kind(D, D, batch_first=True))
    assert with_mixer(mixer) == pytest.approx(6 * 2 * gates * D * D, rel=0.01)  # The first state needs no gradient.


def test_measuring_leaves_no_trace():
    model = build(n_layers=1, dropout=0.5).eval()
    model.layers[0].attn = Mixer(lambda x, norm: norm(x.mT).mT, nn.BatchNorm1d(D)).eval()
    before, random_state = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
    flops_per_token(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(param.grad is None for param in model.parameters()) and not model.layers[0].training


def test_a_model_that_cannot_be_measured_has_no_count(capsys):
    model = build(n_layers=1)
    model.layers[0].attn = Mixer(lambda x: x[7])
    assert flops_per_token(model) is None
    assert "FLOPs can't be measured" in capsys.readouterr().err


def test_a_large_model_is_counted_from_shapes_alone_unless_it_needs_values(monkeypatch):
    huge = construct_model(tiny(d_model=1 << 16, seq_len=1 << 12, vocab_size=V), meta=True)
    weights = sum(
        param.numel() for name, param in huge.named_parameters() if name.endswith(("proj.weight", "head.weight"))
    )
    assert planned_flops(huge) == 6 * weights + 12 * (1 << 28)
    monkeypatch.setattr(flops, "AFFORDABLE_FLOPS", 0)
    experts = construct_model(tiny(**SIZE, mlp_class="moe"), meta=True)
    assert planned_flops(experts) == DEFAULT + LAYERS * (MLP + 6 * D * 8)
    real = build()
    assert planned_flops(real) == DEFAULT == flops_per_token(real)


def hugging_face(tmp_path, **config):
    shape = {"hidden_size": D, "num_hidden_layers": LAYERS, "intermediate_size": 256, "head_dim": D // 2}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": V, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(shape | config))
    return construct_model(tiny(model=str(tmp_path), seq_len=T, vocab_size=V))


def test_hugging_face_models_count_as_our_layers_do(tmp_path):
    own_head = 2 * D * V // T  # Such a model also runs its own head forward, on one token of each row.
    assert flops_per_token(hugging_face(tmp_path, model_type="llama")) == DEFAULT + own_head
    windows = hugging_face(tmp_path, model_type="mistral", sliding_window=5)
    assert flops_per_token(windows) == flops_per_token(build(mixers="window", attention_window=5)) + own_head
    experts = hugging_face(tmp_path, model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    assert flops_per_token(experts) == flops_per_token(build(mlp_class="moe")) + own_head
    sinks = {"model_type": "gpt_oss", "num_local_experts": 2, "num_experts_per_tok": 1}  # Its attention is written out.
    narrow, wide = (flops_per_token(hugging_face(tmp_path, **sinks, sliding_window=width)) for width in (5, T))
    assert wide - narrow == LAYERS // 2 * 12 * D * (T - 5)

    heads = {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    heads |= {f"linear_{part}_head_dim": D // 2 for part in ("key", "value")}
    deltanet = hugging_face(tmp_path, model_type="qwen3_5_text", layer_types=["linear_attention"] * LAYERS, **heads)
    taps = LAYERS * 6 * 4 * 3 * D  # Ours are vectors, and theirs are a convolution's weights.
    assert flops_per_token(deltanet) == flops_per_token(build(mixers="deltanet")) + taps + own_head


def test_the_head_counts_twice_if_an_objective_uses_it_again():
    plugin = str(ROOT / "examples" / "multi_token.py")
    load_plugins(plugin)
    model = build(plugins=plugin, objective="multi_token")
    second = (HEAD + 6 * D * D) * (T - 1) // T  # A row's last token has no second target.
    assert flops_per_token(model) == DEFAULT + second == pytest.approx(2.3e6, rel=0.01)


def test_a_run_logs_the_forward_pass_of_a_teacher_and_the_passes_of_a_closure(lab):
    size = SIZE | {"steps_budget": 2, "micro_batch_size": 1}
    lab.run("teacher", **size)
    lab.run(
        "student",
        **size,
        plugins=ROOT / "examples" / "distillation.py",
        objective="distillation",
        teacher=lab.out / "teacher",
    )
    lab.run("sam", **size, plugins=ROOT / "examples" / "sam.py", optim="sam")
    for run, count in {"teacher": DEFAULT, "student": DEFAULT * 4 // 3, "sam": 2 * DEFAULT}.items():
        assert lab.column("flops", run) == [T * count, 2 * T * count]
        assert lab.summary(run)["n_params"] == lab.summary("teacher")["n_params"]


@pytest.mark.parametrize(("kernel", "window"), [("flash", T), ("efficient", T), ("efficient", 5), ("cudnn", 5)])
def test_the_attention_kernels_of_cuda_count_as_those_of_the_cpu(kernel, window):
    """They can't run here, so they are given by torch's own names for their arguments."""
    x, back = torch.zeros(1, 2, T, D // 2), torch.arange(T)[:, None] - torch.arange(T)
    bias = None if window == T else torch.where((back >= 0) & (back < window), 0.0, -torch.inf)
    values, total = {"query": x, "key": x, "value": x, "attn_bias": bias}, 0
    for suffix in ("", "_backward"):
        operation = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention{suffix}").default
        arguments = [values.get(argument.name) for argument in operation._schema.arguments]
        total += flops.operation_flops(operation, arguments, {}, None)
    assert total == T * 12 * D * window
