"""window, deltanet, mom and moe: against loops over single tokens and transformers, and every promise for each."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import random_ids, tiny, without_zeros
from hypothesis import given, settings, strategies as st
from rounding import assert_close, close, in_float64, launch_in_float64
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from kilnlm.flops import flops_per_token
from kilnlm.layers import deltanet
from kilnlm.layers.context import Context, KVCache
from kilnlm.layers.delta_rule import in_chunks
from kilnlm.layers.language_model import rotation
from kilnlm.transfer.load import open_with_values
from models import construct_model, rotate

MOE = {"mlp_class": "moe", "n_experts": 4, "expert_width": 24}
EACH = {
    "window": {"mixers": "window", "attention_window": 5, "n_kv_heads": 1},
    "deltanet": {"mixers": "deltanet"},
    "mom": {"mixers": "mom"},
    "moe": MOE,
}
ALL = MOE | {"mixers": "window,deltanet,mom,attention", "n_layers": 4, "attention_window": 5}


def built(**changes):
    """With weights large enough for every path to matter."""
    model = without_zeros(construct_model(tiny(**changes)))
    for param in model.layers.parameters():
        param.data *= 10 if param.ndim == 2 else 1
    return model


def context_of(length, head_dim=8):
    positions = torch.arange(length)[None]
    return Context(positions, positions, rotation(positions, head_dim, 100), None)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def unit(vectors):
    return vectors / (vectors.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def assert_same_with_gradients(ours, theirs, inputs):
    assert_close(ours, theirs)
    direction = noise(*ours.shape, seed=9)
    found = (
        torch.autograd.grad(y, inputs, direction, retain_graph=True, materialize_grads=True) for y in (ours, theirs)
    )
    assert_close(*found)


@pytest.mark.parametrize("length", [1, 63, 64, 65, 200])
@pytest.mark.parametrize("strength", [0.01, 1, 40])
@in_float64()
def test_the_chunks_give_transformers_recurrent_rule(length, strength):
    reference = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5").torch_recurrent_gated_delta_rule
    q, k, v = (noise(2, length, 3, 16, seed=seed).requires_grad_() for seed in range(3))
    beta, g = noise(2, length, 3, seed=3).sigmoid(), -strength * noise(2, length, 3, seed=4).square()
    inputs = (q, k, v, beta.requires_grad_(), g.requires_grad_())
    expected, state = reference(q, k, v, g, beta, output_final_state=True, use_qk_l2norm_in_kernel=True)
    y, last = in_chunks(*(x.transpose(1, 2) for x in (unit(q) / 4, unit(k), v, beta, g)))
    assert_same_with_gradients(y.transpose(1, 2), expected, inputs)
    assert_same_with_gradients(last, state, inputs)


@in_float64()
def test_the_chunks_have_right_second_derivatives():
    """An optimizer may ask for products with the Hessian."""
    q, k, v = (unit(noise(1, 5, 2, seed=seed)) for seed in range(3))
    inputs = (q, k, v, noise(1, 5, seed=3).sigmoid(), -noise(1, 5, seed=4).square())
    inputs = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradgradcheck(lambda *xs: in_chunks(*xs, chunk=2), inputs, fast_mode=True)


@settings(max_examples=20)
@given(length=st.integers(1, 24), window=st.integers(1, 26))
@in_float64()
def test_window_against_a_loop(length, window):
    layer = built(mixers="window", attention_window=window, n_kv_heads=1).layers[0].attn
    x, context = noise(1, length, 16).requires_grad_(), context_of(length)
    q, k = (rotate(proj(x).view(1, length, -1, 8), context.rope)[0] for proj in (layer.q_proj, layer.k_proj))
    seen = [slice(max(t + 1 - window, 0), t + 1) for t in range(length)]
    y = [(q[t] @ k[s, 0].T / 8**0.5).softmax(-1) @ layer.v_proj(x)[0, s] for t, s in enumerate(seen)]
    assert_same_with_gradients(layer(x, context)[0], layer.o_proj(torch.stack(y).flatten(1)), [x, *layer.parameters()])


@in_float64()
def test_mom_against_a_loop():
    layer, x = built(mixers="mom").layers[0].attn, noise(70, 16).requires_grad_()

    def convolved(conv, proj, t):
        return F.silu(sum(conv.taps[back] * proj(x[t - back]) for back in range(min(t + 1, 4)))).view(2, 8)

    writers, states, outputs = [*layer.memories, layer.writer], [torch.zeros(2, 8, 8)] * 5, []
    for t in range(70):
        shares, chosen = (layer.router.weight @ x[t]).softmax(0).topk(2)
        q, y = unit(convolved(layer.q_conv, layer.q_proj, t)) / 8**0.5, 0
        for m, share in [*zip(chosen.tolist(), shares / shares.sum(), strict=True), (4, 1)]:
            k, v = unit(convolved(layer.k_conv, writers[m].k_proj, t)), convolved(layer.v_conv, writers[m].v_proj, t)
            decay = (-layer.A_log.exp() * F.softplus(writers[m].a_proj(x[t]) + layer.dt_bias)).exp()
            state = decay[:, None, None] * states[m]
            u = writers[m].b_proj(x[t]).sigmoid()[:, None] * (v - torch.einsum("hkv,hk->hv", state, k))
            states[m] = state + k[:, :, None] * u[:, None]
            y = y + share * torch.einsum("hkv,hk->hv", states[m], q)
        outputs.append(layer.o_proj(layer.norm(y).flatten() * F.silu(layer.z_proj(x[t]))))
    found = layer(x[None], context_of(70))[0]
    assert_same_with_gradients(found, torch.stack(outputs), [x, *layer.parameters()])


@settings(max_examples=12)
@given(
    length=st.sampled_from([1, 5, 64, 65, 150]),
    n_memories=st.integers(2, 6),
    per_token=st.integers(1, 2),
    skew=st.sampled_from([0, 2, 100]),
    document=st.integers(1, 150),
)
@in_float64()
def test_mom_on_the_chosen_tokens_is_mom_on_all_tokens(length, n_memories, per_token, skew, document):
    """With a cache, every memory runs on every token. `skew` sends many or all tokens to the same memories."""
    layer = built(mixers="mom", n_memories=n_memories, memories_per_token=per_token).layers[0].attn
    x = (noise(2, length, 16) + skew * noise(2, 1, 16, seed=1)).div(1 + skew).requires_grad_()
    positions = torch.arange(length) % torch.tensor([[document], [length]])
    context = Context(positions, positions, None, None)
    on_all = layer(x, context.for_block(KVCache(length)))
    assert_same_with_gradients(layer(x, context), on_all, [x, *layer.parameters()])


def test_later_tokens_do_not_even_change_how_mom_rounds():
    layer, x = built(mixers="mom").layers[0].attn, noise(1, 256, 16)
    other = torch.cat((x[:, :151], noise(1, 1, 16, seed=1).expand(1, 105, 16)), dim=1)
    assert torch.equal(layer(x, context_of(256))[:, :151], layer(other, context_of(256))[:, :151])


def test_moms_delta_rule_gets_only_the_chosen_tokens_and_less_than_a_chunk_for_each_memory(monkeypatch):
    monkeypatch.setattr(deltanet, "in_chunks", rule := mock.Mock(wraps=in_chunks))
    built(mixers="mom", n_memories=16).layers[0].attn(noise(1, 1024, 16), context_of(1024))
    assert rule.call_count == 1 and rule.call_args.args[0].shape[:-1].numel() / 2 < 3 * 1024 + 17 * 64


@pytest.mark.parametrize("k", [1, 2, 4])
@in_float64()
def test_moe_and_its_losses_against_a_loop(k):
    layer, x = built(**MOE, experts_per_token=k).layers[0].mlp, noise(12, 16).requires_grad_()
    outputs, counts, logits = [], torch.zeros(4), x @ layer.router.weight.T
    for token, scores in zip(x, logits, strict=True):
        shares, chosen = scores.softmax(0).topk(k)
        counts[chosen] += 1 / (12 * k)
        shares = shares / shares.sum() if k > 1 else shares
        outputs.append(sum(share * layer.experts[e](token) for share, e in zip(shares, chosen, strict=True)))
    found = layer(x[None], context := context_of(12))[0]
    assert_same_with_gradients(found, torch.stack(outputs), [x, *layer.parameters()])
    assert {name: (values.item(), weight) for values, name, weight in context.metrics} == {
        "expert_balance": (close(4 * (counts @ logits.softmax(1).mean(0)).item()), 0.01),
        "expert_z": (close(logits.exp().sum(1).log().square().mean().item()), 0.001),
        "expert_load_max": (close(4 * counts.max().item()), None),
        "expert_load_min": (close(4 * counts.min().item()), None),
    }


@pytest.mark.parametrize("name", EACH)
@settings(max_examples=8)
@given(lengths=st.lists(st.sampled_from([1, 2, 3, 7, 30, 63, 64, 70]), min_size=2, max_size=4))
@in_float64()
def test_packed_documents_equal_separate_ones(name, lengths):
    model, ids = built(**EACH[name], n_layers=2), torch.tensor(random_ids(sum(lengths)))[None]
    packed = model.logits(ids, torch.cat([torch.arange(n) for n in lengths])[None])
    assert_close(packed, torch.cat([*map(model.logits, ids.split(lengths, 1))], 1))


@pytest.mark.parametrize("name", ["window", "deltanet", "mom"])
def test_memory_grows_with_the_row_and_the_cache_does_not(name):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    def held(part):
        return sum(map(held, part.values())) if isinstance(part, dict) else part.numel()

    model, sizes, caches = built(**EACH[name], seq_len=2048), [], []
    for length in (512, 2048):
        ids = torch.tensor(random_ids(length))[None]
        with Largest() as largest, sdpa_kernel(SDPBackend.MATH):
            model.logits(ids, torch.arange(length)[None] % 300).sum().backward()
        sizes.append(largest.size)
        (cache,) = model.next_logits(ids)[1]
        caches.append(held(cache) + held(cache.of_parts) + cache.length)
    assert sizes[1] <= 4 * sizes[0] and caches[0] == caches[1] > 0


@pytest.mark.parametrize(
    ("changes", "n_states"),
    [(MOE, 0), (MOE | {"n_experts": 32}, 0), ({"mixers": "deltanet"}, 1), ({"mixers": "mom", "n_memories": 2}, 3)],
)
def test_flops_are_those_that_torch_counts(changes, n_states):
    """The count of the delta rule is that of its usual chunked form, which has two more products than ours."""

    def of_the_loop(overlaps, inverse, values, *_, **__):  # It is given shapes, and has three products.
        return 2 * values.numel() * (inverse[-1] + 2 * values[-1])

    model = construct_model(tiny(**changes, d_model=64, seq_len=128))
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.kilnlm.carry: of_the_loop})
    with counter, sdpa_kernel(SDPBackend.MATH):
        model.logits(torch.tensor(random_ids(128))[None]).sum().backward()
    assert flops_per_token(model) == counter.get_total_flops() / 128 + n_states * 6 * 64 * (64 + 32)


@pytest.mark.parametrize(
    "changes", [*EACH.values(), ALL, ALL | {"dtype": "bfloat16"}], ids=[*EACH, "all", "all in bfloat16"]
)
def test_every_probe_passes(lab, kilnlm, changes):
    arguments = lab.arguments("a", **changes, optim="muon", intra_doc_masking=True, mup_base_width=8)
    assert [line[17:] for line in kilnlm("check", *arguments).splitlines()[-6:]] == ["ok"] * 6


def test_a_run_resumes_exactly_in_bfloat16_and_tells_load_and_active_parameters(lab, capsys):
    changes = ALL | {"optim": "muon", "intra_doc_masking": True, "steps_budget": 4, "dtype": "bfloat16"}
    lab.run("straight", **changes)
    lab.run(stop_at_step=2, **changes)
    lab.run(activation_checkpointing=True, **changes)
    lab.assert_identical("a", "straight")
    lab.run("float32", **changes | {"dtype": "float32"})
    assert lab.column("train/loss") == close(lab.column("train/loss", "float32"), torch.bfloat16)
    first, summary = lab.metrics()[0], lab.summary()
    for name in ("expert", "memory"):
        assert first[f"train/{name}_balance"] == pytest.approx(1, abs=0.05)
        assert first[f"train/{name}_load_min"] < 1 < first[f"train/{name}_load_max"]
    assert summary["n_params"] - summary["n_active_params"] == 4 * 2 * 3 * 16 * 24 + 2 * (2 * 16 * 16 + 2 * 16 * 2)
    assert f"{summary['n_active_params']:,} active" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("how", [{}, {"parallel": "fsdp", "activation_checkpointing": True}], ids=str)
@in_float64()
def test_two_ranks_match_one_and_resume_exactly(lab, how):
    changes = ALL | {"batch_size": 6, "micro_batch_size": 2, "intra_doc_masking": True, "steps_budget": 6}
    changes |= {"n_experts": 32, "optim": "muon"}  # Some experts get no token.
    lab.run("one", **changes)
    launch_in_float64(lab, "straight", ranks=2, **changes, **how)
    launch_in_float64(lab, ranks=2, stop_at_step=3, **changes, **how)
    launch_in_float64(lab, ranks=2, **changes, **how)
    lab.assert_identical("a", "straight")
    for key in ("train/loss", "train/expert_balance", "train/memory_balance"):
        assert lab.column(key) == close(lab.column(key, "one"))


@pytest.mark.slow
def test_compiled_is_eager(lab):
    changes = MOE | {"mixers": "window,mom", "n_layers": 2, "attention_window": 5, "intra_doc_masking": True}
    changes |= {"seq_len": 80, "steps_budget": 3, "eval": False}
    lab.run("eager", **changes)
    assert "recompile_limit" not in lab.launch(torch_compile=True, **changes).stderr
    assert lab.summary()["hardware"]["compiled"]
    for key in ("train/loss", "grad_norm", "train/expert_balance", "train/memory_balance"):
        assert lab.column(key) == close(lab.column(key, "eager"))
    lab.run("unmasked", **changes | {"intra_doc_masking": False})
    assert lab.column("grad_norm") != close(lab.column("grad_norm", "unmasked"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "qwen3_5_text",
            {"mixers": "deltanet,attention", "qk_norm": True, "mup_base_width": 8},
        ),
        ("qwen3_5_text", {"mixers": "deltanet", "tie_embeddings": True, "mup_input_mult": 3}),
        ("qwen3_5_moe_text", MOE | {"mixers": "deltanet,attention", "qk_norm": True}),
        ("qwen3", {"mixers": "window,attention", "qk_norm": True}),
        ("ministral", {"mixers": "attention,window"}),
        ("qwen3_moe", MOE | {"qk_norm": True}),
        ("qwen3_moe", MOE | {"mixers": "window", "qk_norm": True, "experts_per_token": 1}),
        ("mixtral", MOE | {"mixers": "window"}),
    ],
)
@in_float64()
def test_exports_give_our_logits_and_our_text(lab, kilnlm, family, changes):
    transformers = pytest.importorskip("transformers")
    lab.run(d_model=32, n_heads=4, n_kv_heads=2, n_layers=2, attention_window=5, lr=0.05, steps_budget=8, **changes)
    kilnlm("export", lab.out / "a", "--out", lab.root / "hf")
    stock, ids = transformers.AutoModelForCausalLM.from_pretrained(lab.root / "hf"), torch.tensor(random_ids(160))
    ours = open_with_values(str(lab.out / "a"), {}).load()
    assert stock.config.model_type == family
    assert_close(stock(ids.view(2, 80)).logits, ours.logits(ids.view(2, 80)))
    text = stock.generate(ids[None, :4], max_new_tokens=8, do_sample=False)
    assert torch.equal(ours.logits(text)[0, 3:-1].argmax(-1), text[0, 4:])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"mixers": "mom"}, "the layer mom"),
        ({"mixers": "deltanet,window", "qk_norm": True}, "mixers=deltanet,window"),
        ({"mixers": "deltanet,attention"}, "qk_norm=false"),
        (MOE | {"mixers": "window,attention"}, "mlp_class=moe"),
        (MOE | {"experts_per_token": 1}, "experts_per_token=1"),
        ({"mixers": "window", "rms_norm": False}, "rms_norm=false"),
    ],
)
def test_what_no_stock_architecture_computes_is_refused_by_name(lab, kilnlm, changes, named):
    lab.run(n_layers=2, steps_budget=1, **changes)
    assert named in kilnlm("export", lab.out / "a", "--out", lab.root / "hf", code=2)


def test_mistakes(lab, capsys):
    lab.run(code=2, mlp_class="moe", n_experts=2, experts_per_token=3)
    assert "experts_per_token (3) is above n_experts (2)" in capsys.readouterr().err
    lab.run(mixers="deltanet", attention_window=4, n_experts=4, qk_norm=True, steps_budget=1)
    notes = capsys.readouterr().err
    assert "qk_norm, attention_window have no effect" in notes and "n_experts has no effect" in notes
