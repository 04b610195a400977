"""The probes that guard a user's own layers, in `train` and in `check`."""

import pytest
from helpers import ROOT

from kilnlm.training_probes import verdict_of

ODD = {"plugins": ROOT / "tests" / "plugins" / "odd_layers.py"}


@pytest.fixture
def check(lab, kilnlm):
    def check(code=0, **changes):
        kilnlm("check", *lab.arguments("a", **changes), code=code)
        assert not lab.out.exists()
        return {line[:17].strip(): line[17:] for line in kilnlm.out.splitlines()}

    return check


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mixers": "deltanet", "addons": "value_embeddings"}, "the addon value_embeddings acts at values"),
        ({"mixers": "attention,deltanet"}, "no layer gets the mixer deltanet"),
    ],
)
def test_a_layer_that_would_never_run_is_refused(lab, check, capsys, changes, message):
    assert message in check(code=2, **changes)["layers used"]
    lab.run(code=2, **changes)
    assert message in capsys.readouterr().err and not lab.metrics()
    lab.run(steps_budget=1, **changes | {"mixers": "attention,deltanet", "n_layers": 2})


@pytest.mark.parametrize("mixer", ["centred", "wraps", "chunk_mean", "next_id", "in_validation", "faint"])
def test_a_mixer_that_looks_ahead_is_refused_before_step_1(lab, capsys, mixer):
    lab.run(code=2, mixers=f"attention,{mixer}", n_layers=2, **ODD)
    assert f"the mixer {mixer} in layer 1 looks ahead" in capsys.readouterr().err and not lab.out.exists()


def test_rounding_is_not_taken_for_a_leak(lab):
    lab.run(mixers="fourier", mlp_class="experts", n_layers=4, seq_len=64, steps_budget=1, **ODD)


def test_a_mixer_that_ignores_the_mask_is_refused_while_masking_is_on(lab, check, capsys):
    assert check(mixers="cumulative", **ODD)["document starts"].startswith("note: the mixer cumulative")
    assert check(code=2, mixers="cumulative", intra_doc_masking=True, **ODD)["document starts"].startswith("FAILED")
    lab.run(code=2, mixers="cumulative", intra_doc_masking=True, **ODD)
    assert "the mixer cumulative in layer 0 ignores document starts" in capsys.readouterr().err
    lab.run(mixers="cumulative", steps_budget=1, **ODD)


@pytest.mark.parametrize(("mlp", "message"), [("pair", "goes to context.add_loss"), ("scalar_loss", "for each row")])
def test_a_loss_handed_back_wrongly_is_pointed_to_the_way(lab, capsys, mlp, message):
    lab.run(code=2, mlp_class=mlp, **ODD)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_check_passes_the_examples_and_our_own(check, dtype):
    plugins = ",".join(str(ROOT / "examples" / name) for name in ("gated_conv.py", "sparse_mlp.py", "lion.py"))
    own = {"plugins": plugins, "mixers": "gated_conv,attention", "n_layers": 2, "mlp_class": "sparse", "optim": "lion"}
    for found in (check(intra_doc_masking=True, dtype=dtype, **own), check(optim="muon", dropout=0.1, dtype=dtype)):
        probes = ["causal", "document starts", "cache", "gradients", "batch split", "resume"]
        assert list(found)[-6:] == probes and {found[name] for name in probes} == {"ok"}
    assert (found["parameters"], found["FLOPs"]) == ("15,408", "89,088 a token, 1.14e+08 in all")


@pytest.mark.parametrize(
    ("mixer", "probe", "start", "code"),
    [
        ("centred", "causal", "FAILED", 2),
        ("cumulative", "cache", "note", 0),
        ("dead", "gradients", "FAILED: none reaches layers.0.attn.forgotten", 2),
        ("over_rows", "batch split", "FAILED", 2),
        ("dropping", "batch split", "note: not tested", 0),
    ],
)
def test_each_probe_can_fail(check, mixer, probe, start, code):
    assert check(code=code, mixers=mixer, **ODD)[probe].startswith(start)


@pytest.mark.parametrize(
    ("mixer", "needs"), [("whole_rows", "x.size(1) == 2056"), ("half", "torch.is_autocast_enabled('cpu')")]
)
def test_a_layer_that_needs_the_runs_own_size_is_probed_there_and_its_error_is_shown(lab, capsys, mixer, needs):
    (plugin := lab.root / "picky.py").write_text(
        "import kilnlm, torch\n"
        f"@kilnlm.mixer('{mixer}')\n"
        "class Picky(torch.nn.Module):\n"
        "    def __init__(self, cfg, layer_index):\n"
        "        super().__init__()\n"
        "    def forward(self, x, context):\n"
        f"        assert {needs}, 'no kernel for this input'\n"
        "        return x.flip(1)\n"
    )
    text = {"trainset_path": "demo:train", "validset_path": "demo:valid"}
    lab.run(code=2, plugins=plugin, mixers=mixer, seq_len=2056, dtype="bfloat16", **text)
    err = capsys.readouterr().err
    assert "on 2048 tokens in float32: no kernel for this input" in err and f"{mixer} in layer 0 looks ahead" in err


def test_a_probe_that_crashes_neither_passes_nor_hides_its_exception():
    with pytest.raises(ZeroDivisionError):
        verdict_of(lambda: 1 / 0)
