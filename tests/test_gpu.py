"""The CUDA path against the CPU's. `pytest -m gpu` runs these alone.

Without a GPU they are skipped, and test_on_pretend_gpu.py runs them on an imitation of one. It leaves out
those marked `slow`, most of which spend their time in compiling.
"""

import collections
import functools
import json
import os
import re

import fla_stand_in
import pytest
import torch
from helpers import ROOT, call, random_ids, tiny, without_zeros
from rounding import assert_close
from torch.nn.utils import get_total_norm
from torch.utils._python_dispatch import TorchDispatchMode

from kilnlm.inference.decoding import cache_problem
from models import construct_model

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]
# On random tokens any model's loss stays near log V. Here it falls far, and each word is a document.
DEMO = {"trainset_path": "demo:train", "validset_path": "demo:valid", "valid_tokens": 2000, "separator_id": 32}
SHARED = DEMO | {"d_model": 64, "n_heads": 2, "n_kv_heads": 1, "qk_norm": True, "lr": 3e-3, "batch_size": 8}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
COMPILED_OR_NOT = pytest.mark.parametrize("compiled", [False, slow(True)])


@pytest.fixture(autouse=True)
def torch_defaults():
    """A run changes these for its whole process."""
    torch.compiler.reset()
    yield
    torch.use_deterministic_algorithms(False)
    torch.backends.cuda.matmul.allow_tf32 = False


def assert_resumes_exactly(lab, **settings):
    settings |= {"device": "cuda", "deterministic": True}
    lab.run("straight", **settings)
    for stop in (settings["steps_budget"] // 2, None):
        lab.run(stop_at_step=stop, **settings)
    lab.assert_identical("a", "straight")


def losses_agree(lab, other, tolerance):
    """Late in these runs a spike of the gradient can magnify rounding for one step, so there only the mean counts."""
    gaps = [abs(a - b) for a, b in zip(lab.column("train/loss"), lab.column("train/loss", other), strict=True)]
    return max(gaps[: len(gaps) // 2]) < tolerance and sum(gaps) / len(gaps) < tolerance


def assert_follows_the_cpu(lab, tolerance, **settings):
    lab.run("cpu", **SHARED | settings)
    assert "cpu" not in lab.summary()["hardware"]["device"]
    assert lab.column("train/loss", "cpu")[0] - lab.column("valid/loss", "cpu")[-1] > 1.5
    assert lab.column("grad_norm")[0] == pytest.approx(lab.column("grad_norm", "cpu")[0], rel=tolerance)
    assert lab.column("valid/loss") == pytest.approx(lab.column("valid/loss", "cpu"), abs=tolerance)
    assert losses_agree(lab, "cpu", tolerance)


@COMPILED_OR_NOT
@pytest.mark.parametrize("masked", [slow(False), True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.02), ("float16", 0.02)])
def test_precision_compilation_and_masking(lab, compiled, masked, dtype, tolerance):
    lab.run(device="cuda", dtype=dtype, torch_compile=compiled, intra_doc_masking=masked, **SHARED)
    assert lab.summary()["hardware"]["compiled"] == compiled
    assert_follows_the_cpu(lab, tolerance, intra_doc_masking=masked)
    lab.run("other", intra_doc_masking=not masked, **SHARED)
    assert not losses_agree(lab, "other", tolerance)


@COMPILED_OR_NOT
@pytest.mark.parametrize(("dtype", "tolerance"), [slow("float32", 5e-3), ("bfloat16", 0.05)])
@pytest.mark.parametrize(
    "layers",
    [
        {"addons": "short_conv,bigrams,value_embeddings,ngram_copy"},
        {"mixers": "window,deltanet,mom", "n_layers": 3, "attention_window": 5, "mlp_class": "moe"},
        {"mixers": "window,attention", "n_layers": 2, "attention_window": 5},
    ],
    ids=["addons", "architectures", "window"],
)
def test_other_layers(lab, layers, dtype, tolerance, compiled):
    lab.run(device="cuda", dtype=dtype, torch_compile=compiled, intra_doc_masking=True, **SHARED | layers)
    assert_follows_the_cpu(lab, tolerance, intra_doc_masking=True, **layers)


@pytest.mark.parametrize(
    "changes",
    [
        {"optim": "adamw", "dtype": "float16"},
        {"optim": "muon", "dtype": "bfloat16"},
        {"optim": "nadamw", "dtype": "float32"},
        {"dtype": "bfloat16", "torch_compile": True, "seq_len": 320, "batch_size": 2, "micro_batch_size": 2},
    ],
    ids=["adamw", "muon", "nadamw", "compiled_on_long_rows"],
)
def test_resume_is_exact(lab, changes):
    assert_resumes_exactly(lab, **SHARED | {"dropout": 0.2, "steps_budget": 6} | changes)


def test_long_rows_need_deterministic_algorithms_on_the_pretend_gpu(lab):
    """This shows that the tests on long rows can fail. A real card may give the same bits by chance."""
    if "pretend" not in torch.cuda.get_device_name():
        pytest.skip("needs the pretend GPU")
    for name in ("a", "b"):
        lab.run(name, **SHARED, device="cuda", seq_len=320, steps_budget=2)
    with pytest.raises(AssertionError):
        lab.assert_identical("a", "b")


EXAMPLES = {
    "distillation": {"objective": "distillation"},
    "masked_diffusion": {"objective": "diffusion", "mixers": "bidirectional", "vocab_size": 65, "mask_id": 64},
    "multi_token": {"objective": "multi_token"},
    "sam": {"optim": "sam"},
    "optimizer_track": {"model": "track", "track_head_dim": 8, "intra_doc_masking": False},
    "looped": {"block": "looped", "n_layers": 2, "distinct_blocks": 1},
}
CALLBACKS = {"plugins": ROOT / "tests/plugins/callbacks.py", "callbacks": "slow_gradients,pull_back"}
CALLBACKS |= {"ema_decay": 0.9, "log_norms": True}


def extension(lab, name):
    """The settings of a short run that uses one of the extension points."""
    common = {"steps_budget": 6, "intra_doc_masking": True, "micro_batch_size": 2, "batch_size": 4}
    common["d_model"] = 32  # flex_attention needs heads of 16.
    if name == "callbacks":
        return common | CALLBACKS
    if name == "distillation":
        lab.run("teacher", steps_budget=2, seed=7)
        common["teacher"] = lab.out / "teacher"
    return common | {"plugins": ROOT / "examples" / f"{name}.py"} | EXAMPLES[name]


@pytest.mark.parametrize("name", [*EXAMPLES, "callbacks"])
def test_an_extension_follows_the_cpu_counts_the_same_flops_and_resumes_exactly(lab, name):
    settings = extension(lab, name)
    assert_resumes_exactly(lab, **settings)
    lab.run("cpu", **settings)
    assert lab.column("flops") and lab.column("flops") == lab.column("flops", "cpu")
    if name not in ("masked_diffusion", "callbacks"):  # These draw random numbers, and a GPU draws other ones.
        assert lab.column("train/loss") == pytest.approx(lab.column("train/loss", "cpu"), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("distillation", "bfloat16"),
        slow("multi_token", "float16"),
        slow("sam", "bfloat16"),
        slow("optimizer_track", "bfloat16"),
    ],
)
def test_an_extension_follows_the_cpu_compiled_in_16_bits(lab, name, dtype):
    settings = extension(lab, name)
    lab.run(**settings, device="cuda", dtype=dtype, torch_compile=True)
    lab.run("cpu", **settings)
    assert lab.summary()["hardware"]["compiled"]
    assert lab.column("flops") == lab.column("flops", "cpu")
    assert lab.column("train/loss") == pytest.approx(lab.column("train/loss", "cpu"), abs=0.05)


def test_check_passes_on_long_rows(lab, kilnlm):
    """Attention's backward pass isn't deterministic there, which must not look like a fault of resuming."""
    printed = kilnlm("check", *lab.arguments("a", **DEMO, device="cuda", seq_len=2048, n_heads=1))
    assert re.search(r"^resume +ok$", printed, re.MULTILINE), printed
    assert not torch.are_deterministic_algorithms_enabled()


def test_check_says_so_if_a_layer_has_no_deterministic_kernel(lab, kilnlm):
    plugin = lab.root / "scattered.py"
    plugin.write_text(
        "import kilnlm, torch\n"
        "@kilnlm.mlp('scattered')\n"
        "class Scattered(torch.nn.Linear):\n"
        "    def __init__(self, cfg, layer_index):\n"
        "        super().__init__(cfg.d_model, cfg.d_model)\n"
        "    def forward(self, x, context):\n"
        "        return super().forward(x) + x.new_zeros(1).put_(context.tokens[0, :1] * 0, x.new_ones(1))\n"
    )
    printed = kilnlm("check", *lab.arguments("a", device="cuda", plugins=plugin, mlp_class="scattered"))
    assert re.search(r"^resume +note: not tested: put_ does not have a deterministic", printed, re.MULTILINE), printed


TF32 = SHARED | {"device": "cuda", "cuda_matmul_allow_tf32": True, "seq_len": 256, "n_layers": 2}


def test_experts_train_with_tf32(lab):
    """An expert's share of the tokens changes how its products round, which must not look like a leak."""
    lab.run(**TF32, mlp_class="moe", steps_budget=2)
    assert len(lab.column("train/loss")) == 2
    assert torch.backends.cuda.matmul.allow_tf32  # Only the probes go without it.


def test_tf32_does_not_look_like_a_fault_of_the_cache(lab, kilnlm):
    printed = kilnlm("check", *lab.arguments("a", **TF32))
    assert re.search(r"^cache +ok$", printed, re.MULTILINE), printed
    model = without_zeros(construct_model(tiny(d_model=64, n_layers=2, seq_len=256))).cuda().eval()
    assert torch.backends.cuda.matmul.allow_tf32 and cache_problem(model, 256) is None  # as `generate` calls it


class ProductTypes(TorchDispatchMode):
    """Collects the types of the batched products, which in DeltaNet are those of the delta rule."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.bmm.default:
            self.seen.add(args[0].dtype)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(("compiled", "backward_type"), [(False, torch.float32), (True, torch.bfloat16)])
def test_deltanet_has_the_precision_that_the_docs_state(compiled, backward_type):
    model = without_zeros(construct_model(tiny(mixers="deltanet", seq_len=128))).cuda()
    ids = torch.from_numpy(random_ids(129))[None].cuda()
    mixer = model.layers[0].attn
    expected = torch.autograd.grad(model(ids[:, :-1], ids[:, 1:]), list(mixer.parameters()))
    if compiled:
        mixer.forward = torch.compile(mixer.forward, backend="aot_eager")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(ids[:, :-1], ids[:, 1:])
    with ProductTypes() as products:
        found = torch.autograd.grad(loss, list(mixer.parameters()))
    assert products.seen == {backward_type}
    assert get_total_norm([a - b for a, b in zip(found, expected, strict=True)]) < 0.05 * get_total_norm(expected)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.counts[operation.overloadpacket.__name__] += 1
        return operation(*args, **kwargs or {})


def loss_and_gradients(model, dtype):
    ids = torch.from_numpy(random_ids(2 * 71)).view(2, 71).cuda()
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        loss = model(ids[:, :-1], ids[:, 1:], torch.arange(70, device="cuda").expand(2, 70) % 50)
    model.zero_grad()
    loss.backward()
    return loss.item(), [param.grad for param in model.layers.parameters()]


def assert_follows(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=0.01)
    gap = get_total_norm([a - b for a, b in zip(found[1], expected[1], strict=True)])
    assert gap < 0.05 * get_total_norm(expected[1])


def skip_without_grouped_products():
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs Hopper or Blackwell")


def test_experts_are_grouped_in_one_graph_where_the_card_has_the_kernel(monkeypatch):
    skip_without_grouped_products()
    model = without_zeros(construct_model(tiny(mlp_class="moe", expert_width=24, seq_len=70))).cuda()

    def run(dtype):
        with Operations() as operations:
            return loss_and_gradients(model, dtype), operations.counts

    (grouped, counts), (_, in_float16) = run(torch.bfloat16), run(torch.float16)
    assert (counts["_grouped_mm"], counts["bincount"], in_float16["_grouped_mm"]) == (9, 0, 0)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
        looped, counts = run(torch.bfloat16)
    assert not counts["_grouped_mm"]
    assert_follows(grouped, looped)

    mlp = model.layers[0].mlp
    mlp.forward = torch.compile(mlp.forward, fullgraph=True)
    assert_follows(loss_and_gradients(model, torch.bfloat16), looped)


def test_compiled_mom_is_one_graph_with_the_same_gradients():
    model = without_zeros(construct_model(tiny(mixers="mom", seq_len=70))).cuda()
    expected = loss_and_gradients(model, torch.float32)
    mixer = model.layers[0].attn
    mixer.forward = torch.compile(mixer.forward, fullgraph=True)
    found = loss_and_gradients(model, torch.float32)
    assert_close(found[1], expected[1])


@pytest.mark.parametrize(("mixer", "compiled"), [("deltanet", True), ("mom", False)])
def test_flash_linear_attention_is_used_in_16_bits_unless_the_run_is_deterministic(mixer, compiled):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs Ampere or later")
    with fla_stand_in.installed() as calls:
        cfg = tiny(mixers=mixer, d_model=32, seq_len=70, activation_checkpointing=True)
        model = without_zeros(construct_model(cfg)).cuda()
        loss_and_gradients(model, torch.float32)
        torch.use_deterministic_algorithms(True, warn_only=True)
        expected = loss_and_gradients(model, torch.bfloat16)
        torch.use_deterministic_algorithms(False)
        assert not calls
        if compiled:
            model.layers[0].forward = torch.compile(model.layers[0].forward)
        assert_follows(loss_and_gradients(model, torch.bfloat16), expected)
        assert len(calls) == 3  # the comparison, the forward pass and its repetition for the backward pass


@COMPILED_OR_NOT
def test_our_own_delta_rule_takes_over_if_flash_linear_attention_cannot_run(compiled, capsys):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs Ampere or later")

    def cannot_run(*_):
        raise RuntimeError("this Triton is too old")

    cfg = tiny(mixers="deltanet", d_model=32, seq_len=70)
    expected = loss_and_gradients(without_zeros(construct_model(cfg)).cuda(), torch.bfloat16)
    with fla_stand_in.installed(cannot_run) as calls:
        model = without_zeros(construct_model(cfg)).cuda()
        if compiled:
            model.layers[0].forward = torch.compile(model.layers[0].forward, fullgraph=True)
        for _ in range(2):
            assert_follows(loss_and_gradients(model, torch.bfloat16), expected)
    assert len(calls) == 1 and capsys.readouterr().err.count("this Triton is too old") == 1


def test_a_wrong_flash_linear_attention_is_refused_before_the_first_step(lab, capsys):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs Ampere or later")
    with fla_stand_in.installed(lambda q, k, v, g, beta, scale: fla_stand_in.token_by_token(k, q, v, g, beta, scale)):
        lab.run(code=2, device="cuda", dtype="bfloat16", mixers="deltanet", d_model=32)
    assert "flash-linear-attention's delta rule disagrees with kilnlm's" in capsys.readouterr().err
    assert not list(lab.out.rglob("ckpt_*"))


needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="NCCL needs a GPU for each rank")


def run_under_ddp_and_fsdp(lab, stop_at_step, **settings):
    """The runs `ddp` and `fsdp` share one launch on two GPUs, and each is stopped and resumed."""
    commands = [
        lab.arguments(name, **settings, device="cuda", parallel=name, stop_at_step=stop)
        for name in ("ddp", "fsdp")
        for stop in (stop_at_step, None)
    ]
    (lab.root / "commands.json").write_text(json.dumps(commands))
    # With `env` the interpreters are fresh ones, which the pretend GPU needs.
    result = call(ROOT / "tests" / "many_runs.py", lab.root / "commands.json", ranks=2, env=os.environ)
    assert result.returncode == 0 and "error: " not in result.stderr, result.stderr


@needs_two_gpus
@COMPILED_OR_NOT
def test_grouped_experts_on_two_gpus(lab, compiled):
    skip_without_grouped_products()
    settings = SHARED | {"mlp_class": "moe", "expert_width": 24, "steps_budget": 8}
    run_under_ddp_and_fsdp(lab, 4, **settings, dtype="bfloat16", torch_compile=compiled, profile_steps=1)
    lab.run("cpu", **settings)
    for name in ("ddp", "fsdp"):
        assert "_grouped_mm" in (lab.out / name / "trace.json").read_text()
        assert lab.column("grad_norm", name) == pytest.approx(lab.column("grad_norm", "cpu"), rel=0.05)
        for key in ("train/loss", "valid/loss"):
            assert lab.column(key, name) == pytest.approx(lab.column(key, "cpu"), abs=0.02)


@needs_two_gpus
@COMPILED_OR_NOT
def test_nccl(lab, compiled):
    """An objective, a frozen model, a closure and callbacks."""
    plugins = f"{CALLBACKS['plugins']},{ROOT}/examples/distillation.py,{ROOT}/examples/sam.py"
    settings = extension(lab, "distillation") | CALLBACKS
    settings |= {"plugins": plugins, "callbacks": "pull_back", "optim": "sam"}
    run_under_ddp_and_fsdp(lab, 3, **settings, torch_compile=compiled)
    lab.run("cpu", **settings)
    for name in ("ddp", "fsdp"):
        assert "cpu" not in lab.summary(name)["hardware"]["device"]
        for key in ("train/loss", "valid/loss", "flops"):
            assert lab.column(key, name) == pytest.approx(lab.column(key, "cpu"), abs=1e-3)
