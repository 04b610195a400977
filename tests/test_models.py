import pytest
import torch
from helpers import random_ids, tiny
from rounding import assert_close, in_float64, tolerance

from kilnlm.flops import flops_per_token
from kilnlm.layers.attention_kernels import banded_attention, document_mask
from kilnlm.layers.mlp import mlp_width
from kilnlm.layers.roles import Role, parameter_roles
from models import construct_model

IDS = torch.tensor(random_ids(32)).view(2, 16)
HF_NAMES = {".attn.": ".self_attn.", "attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}


@pytest.mark.parametrize(
    ("family", "ours", "theirs"),
    [
        ("llama", {}, {}),
        ("llama", {"n_kv_heads": 2, "rope_theta": 100.0, "tie_embeddings": True}, {}),
        ("qwen3", {"qk_norm": True, "n_kv_heads": 1}, {}),
        ("arcee", {"mlp_class": "mlp_relu_sq"}, {"hidden_act": "relu2"}),
        ("arcee", {"mlp_class": "mlp"}, {"hidden_act": "silu"}),
    ],
)
@in_float64()
def test_logits_and_loss_match_transformers(family, ours, theirs):
    transformers = pytest.importorskip("transformers")
    cfg = tiny(d_model=32, n_heads=4, n_layers=2, **ours)
    model = construct_model(cfg)
    torch.manual_seed(0)
    state = {}
    for name, param in model.named_parameters():
        param.data += 0.2 * torch.randn_like(param)  # Fresh weights attend evenly, which hides a wrong rotation.
        for old, new in HF_NAMES.items():
            name = name.replace(old, new)
        state[f"model.{name}"] = param
    state.pop("model.lm_head.weight", None)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=64,
        hidden_size=32,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=cfg.n_kv_heads,
        head_dim=8,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": cfg.rope_theta},
        bos_token_id=0,
        eos_token_id=0,
        **theirs,
    )
    peer = transformers.AutoModelForCausalLM.from_config(config)
    peer.load_state_dict(state | {"lm_head.weight": model.head_weight})
    expected = peer(IDS, labels=IDS)
    assert_close(model.logits(IDS), expected.logits)
    assert_close(model(IDS[:, :-1], IDS[:, 1:]) / 30, expected.loss)


def test_layer_norm_takes_out_the_mean_and_rms_norm_does_not():
    models = [construct_model(tiny(rms_norm=rms)) for rms in (False, True)]
    means = [model.hidden_states(model.new_context(IDS)).mean(-1).abs().max() for model in models]
    assert means[0] < tolerance() < 0.1 < means[1]


def test_dropout_acts_in_training_alone():
    model = construct_model(tiny(dropout=0.2))
    assert model(IDS, IDS) != model(IDS, IDS)
    assert model.eval()(IDS, IDS) == construct_model(tiny())(IDS, IDS)


def test_initial_weights():
    cfg = tiny(d_model=128, n_layers=8)
    model, again, other = map(construct_model, (cfg, cfg, tiny(d_model=128, n_layers=8, seed=1)))
    for name, param in model.named_parameters():
        assert torch.equal(param, again.get_parameter(name))
        if "norm" in name:
            assert (param == 1).all()
        else:
            std = 0.02 / 4 if "o_proj" in name or "down_proj" in name else 0.02
            assert param.std().item() == pytest.approx(std, rel=0.05)
            assert not torch.equal(param, other.get_parameter(name))
    assert not torch.equal(model.layers[0].attn.q_proj.weight, model.layers[1].attn.q_proj.weight)


def test_roles():
    roles = parameter_roles(construct_model(tiny(qk_norm=True)))
    assert [roles["embed_tokens.weight"], roles["lm_head.weight"]] == [Role.EMBEDDING, Role.HEAD]
    assert [list(roles.values()).count(role) for role in Role] == [1, 7, 1, 5]


@pytest.mark.parametrize(("expand", "d_model", "width"), [("8/3", 768, 2048), ("2.6667", 768, 2048), ("8/3", 256, 768)])
def test_mlp_width(expand, d_model, width):
    assert mlp_width(tiny(expand=expand, d_model=d_model)) == width


def test_flops_match_torchs_counter():
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model = construct_model(tiny(n_layers=2))
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model.logits(IDS).sum().backward()
    assert flops_per_token(model) * IDS.numel() == counter.get_total_flops()


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("masked", [False, True])
@in_float64()
def test_banded_attention_and_its_gradients_match_sdpa(kv_heads, masked):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 300, 8, requires_grad=True) for heads in (4, kv_heads, kv_heads))
    mask = document_mask(torch.arange(300) % torch.tensor([[70], [200]]), block_sparse=False) if masked else None
    ours = banded_attention(q, k, v, mask)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked, enable_gqa=True)
    assert_close(ours, expected)
    gradients = [torch.autograd.grad(y.square().sum(), (q, k, v)) for y in (ours, expected)]
    assert_close(*gradients)
