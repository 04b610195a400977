"""Addons: ours against loops over single tokens, every promise with all of them on, and a user's own."""

import pytest
import torch
import torch.nn.functional as F
from helpers import load_plugins, random_ids, tiny, without_zeros
from hypothesis import given, strategies as st
from rounding import assert_close, close, in_float64, launch_in_float64
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from kilnlm.flops import flops_per_token
from kilnlm.inference.decoding import cache_problem
from models import construct_model

ADDONS = "short_conv,bigrams,value_embeddings,ngram_copy"
ALL = {"addons": ADDONS, "bigram_rows": 101, "n_layers": 2, "n_kv_heads": 1}
IDS = torch.tensor(random_ids(16))[None]
POSITIONS = torch.tensor([[*range(7), *range(9)]])


def seen_by(path):
    """The model, and the input and output of one of its modules on two packed documents."""
    model, found = without_zeros(construct_model(tiny(**ALL))), []
    model.get_submodule(path).register_forward_hook(lambda _, inputs, output: found.extend([inputs[0][0], output[0]]))
    model.logits(IDS, POSITIONS)
    return model, *found


def before(x, t, back):
    return x[t - back] if POSITIONS[0, t] >= back else torch.zeros_like(x[t])


@in_float64()
def test_short_conv():
    model, x, y = seen_by("layers.1.at_mlp")
    one, two = model.layers[1].at_mlp.short_conv.taps
    assert_close(y, torch.stack([x[t] + one * before(x, t, 1) + two * before(x, t, 2) for t in range(16)]))


@in_float64()
def test_the_tables():
    model, x, y = seen_by("layers.1.at_block")
    rows = [(36313 * int(IDS[0, t]) ^ 27191 * int(before(IDS[0] + 1, t, 1))) % 101 for t in range(16)]
    assert_close(y - x, model.layers[1].at_block.bigrams.weight * model.at_embedding.bigrams.table.weight[rows])
    model, x, y = seen_by("layers.1.attn.at_values")
    assert_close(y - x, 0.5 * model.at_embedding.value_embeddings.table.weight[IDS[0]])


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=1, max_size=3))
@in_float64()
def test_ngram_copy(documents):
    model, seen = without_zeros(construct_model(tiny(addons="ngram_copy"))), []
    first, last = model.at_embedding.ngram_copy, model.at_head.ngram_copy
    for addon in (first, last):
        addon.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0][0], output[0])))
    places = [(text, t) for text in documents for t in range(len(text))]
    model.logits(torch.tensor([[text[t] for text, t in places]]), torch.tensor([[t for _, t in places]]))
    (embedded, found), (state, copied) = seen
    for i, (text, t) in enumerate(places):
        ends = [[text[j - n : j] == text[t + 1 - n : t + 1] for n in range(1, min(j, 4) + 1)] for j in range(t + 1)]
        lengths = list(map(sum, ends))
        votes = F.normalize(4.0 ** torch.tensor(lengths) - 1, p=1, dim=0)
        expected = first.lengths.weight[max(lengths)] + first.proj(votes @ model.embed_tokens.weight[text[: t + 1]])
        assert_close(found[i] - embedded[i], expected)
        rows = votes @ F.rms_norm(model.head_weight, [16])[text[: t + 1]]
        gate = last.by_length[max(lengths)] + 12 / 16 * state[i] @ (last.by_state + last.by_agreement * rows)
        assert_close(copied[i] - state[i], gate * rows)


def test_the_cache_holds_where_ngrams_repeat():
    assert cache_problem(without_zeros(construct_model(tiny(vocab_size=2, **ALL))).eval(), 16) is None


def test_tables_cost_no_flops_and_have_their_own_rate(lab):
    model = construct_model(tiny(**ALL))
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model.logits(IDS).sum().backward()
    assert flops_per_token(model) == counter.get_total_flops() / 16 + 2 * 2 * 2 * 6 * 16  # It doesn't count the taps.
    lab.run(table_lr=0.3, embedding_lr=0.02, steps_budget=1, **ALL)
    assert lab.tensors()["model.at_embedding.bigrams.table.weight"].abs().max() == pytest.approx(0.3, rel=1e-3)


def test_every_probe_passes_a_run_resumes_exactly_and_export_refuses(lab, kilnlm):
    settings = ALL | {"optim": "muon", "intra_doc_masking": True, "mup_base_width": 8, "steps_budget": 6}
    assert [line[17:] for line in kilnlm("check", *lab.arguments("a", **settings)).splitlines()[-6:]] == ["ok"] * 6
    lab.run("straight", **settings)
    lab.run(stop_at_step=3, **settings)
    lab.run(activation_checkpointing=True, **settings)
    lab.assert_identical("a", "straight")
    assert "addons=short_conv," in kilnlm("export", lab.out / "a", "--out", lab.root / "hf", code=2)


@pytest.mark.slow
@pytest.mark.parametrize("how", [{}, {"parallel": "fsdp", "activation_checkpointing": True}], ids=str)
@in_float64()
def test_two_ranks_match_one_and_resume_exactly(lab, how):
    settings = ALL | {"batch_size": 6, "micro_batch_size": 2, "intra_doc_masking": True, "steps_budget": 6}
    lab.run("one", **settings)
    launch_in_float64(lab, "straight", ranks=2, **settings, **how)
    launch_in_float64(lab, ranks=2, stop_at_step=3, **settings, **how)
    launch_in_float64(lab, ranks=2, **settings, **how)
    lab.assert_identical("a", "straight")
    assert lab.column("train/loss") == close(lab.column("train/loss", "one"))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_race_preset_passes_every_probe_and_resumes_exactly(lab, kilnlm, ranks):
    lab.config = "race"
    settings = {"trainset_path": "demo:train", "validset_path": "demo:valid", "valid_tokens": 2048, "out_dir": lab.out}
    settings |= {"steps_budget": 4, "warmup_steps": 1, "torch_compile": ranks == 1}
    if ranks == 1:
        assert [line[17:] for line in kilnlm("check", *lab.arguments("a", **settings)).splitlines()[-6:]] == ["ok"] * 6
    lab.launch("straight", ranks, **settings)
    lab.launch("a", ranks, stop_at_step=2, **settings)
    lab.launch("a", ranks, **settings)
    lab.assert_identical("a", "straight")


def test_a_users_addon_is_probed_like_any_layer(lab, capsys):
    (lab.root / "peek.py").write_text(
        "import kilnlm, torch\n"
        "@kilnlm.addon('peek', at='embedding')\n"
        "class Peek(torch.nn.Module):\n"
        "    def __init__(self, cfg, layer_index):\n"
        "        super().__init__()\n"
        "        self.gate = torch.nn.Parameter(torch.zeros(1))\n"
        "    def forward(self, x, context):\n"
        "        return x + self.gate * x.roll(-1, 1)\n"
    )
    lab.run(code=2, plugins=lab.root / "peek.py", addons="peek")
    assert "the addon peek at embedding looks ahead" in capsys.readouterr().err


@in_float64()
def test_a_users_addon_reaches_the_keys(tmp_path):
    (tmp_path / "blind.py").write_text(
        "import kilnlm, torch\n"
        "@kilnlm.addon('blind', at='keys')\n"
        "class Blind(torch.nn.Module):\n"
        "    def __init__(self, cfg, layer_index):\n"
        "        super().__init__()\n"
        "    def forward(self, keys, context):\n"
        "        return 0 * keys\n"
    )
    load_plugins(str(tmp_path / "blind.py"))
    blind = construct_model(tiny(plugins=str(tmp_path / "blind.py"), addons="blind"))
    plain = construct_model(tiny())
    assert not torch.equal(blind.logits(IDS), plain.logits(IDS))
    for layer in plain.layers:
        torch.nn.init.zeros_(layer.attn.k_proj.weight)
    assert_close(blind.logits(IDS), plain.logits(IDS))
