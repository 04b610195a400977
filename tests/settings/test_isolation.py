"""A process has one set of plugins, and what a plugin replaces never reaches a run or a model that lacks it."""

import json
import os
import signal
import subprocess
import textwrap

import pytest
from helpers import ROOT, call, mostly_slow, python, wait_for

import kilnlm as library

PATCHES = {
    "own function": "import models\nplain = models.Block.forward\n"
    "models.Block.forward = lambda self, *arguments: 0.5 * plain(self, *arguments).tanh()\n",
    "torch's function": "import torch\ntorch.nn.functional.silu = torch.sin\n",
}
SCHEDULE = """import kilnlm
from my_helper import K

@kilnlm.schedule("mine")
def rate(cfg, step):
    from my_late import M
    return cfg.lr * K * M
"""


@pytest.fixture
def script(lab):
    """Run a user's script in a process of its own, since what it patches stays patched."""
    lab.write_config(steps_budget=2)

    def script(text):
        (lab.root / "script.py").write_text("import kilnlm, pathlib, torch\n" + textwrap.dedent(text))
        result = call(lab.root / "script.py", cwd=lab.root, warm=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return script


@pytest.mark.parametrize("patch", mostly_slow(PATCHES))
def test_a_patch_never_reaches_a_later_run_and_is_never_applied_twice(lab, script, patch):
    (lab.root / "patch.py").write_text(PATCHES[patch])
    output = script("""
        for name, plugins in (("a", "patch.py"), ("baseline", None), ("again", "patch.py")):
            kilnlm.run("tiny.yaml", exp_name=name, plugins=plugins)
        kilnlm.load("runs/a", plugins="patch.py")
        try:
            kilnlm.load("runs/baseline")
        except kilnlm.UserError as error:
            print(error)
        path = pathlib.Path("patch.py")
        path.write_text(path.read_text() + "UNUSED = 1")
        kilnlm.run("tiny.yaml", exp_name="edited", plugins="patch.py")
    """)
    assert "another plugin has replaced a part of it" in output
    lab.run("plain")
    lab.assert_identical("baseline", "plain")
    assert lab.column("train/loss") != lab.column("train/loss", "plain")
    for name in ("again", "edited"):
        lab.assert_identical(name, "a")
    assert lab.summary("edited")["identity"]["code"] != lab.summary()["identity"]["code"]


@pytest.mark.parametrize("patch", mostly_slow(PATCHES))
def test_a_patched_model_is_not_exported_and_a_patch_is_not_added_to_another(lab, kilnlm, patch):
    (plugin := lab.root / "patch.py").write_text(PATCHES[patch])
    lab.run("plain", steps_budget=2)
    lab.launch(plugins=plugin, steps_budget=2)
    named, out = f"plugins={plugin}", f"--out={lab.root / 'out'}"
    for arguments in (["export", lab.out / "a", out], ["eval", lab.out / "plain"]):
        assert call(ROOT / "__main__.py", *arguments, named, warm=True).returncode == 2
    assert not (lab.root / "out").exists()
    for arguments in (["eval"], ["export", out], ["generate", "--prompt=a"]):
        assert f"set {named}" in kilnlm(*arguments, lab.out / "a", code=2)


def test_models_with_different_plugins_load_side_by_side(lab):
    ideas = {"a": {"mixers": "gated_conv"}, "b": {"mlp_class": "sparse"}, "c": {}}
    files = {"a": ROOT / "examples" / "gated_conv.py", "b": ROOT / "examples" / "sparse_mlp.py", "c": None}
    for name, settings in ideas.items():
        library.run(lab.config, exp_name=name, steps_budget=1, plugins=files[name], **settings)
    blocks = [library.load(lab.out / name, plugins=files[name])[0].layers[0] for name in ideas]
    assert len({(type(block.attn), type(block.mlp)) for block in blocks}) == 3


def test_a_notebooks_parts_reach_the_child_and_a_plugins_environment_does_not(lab, script):
    (lab.root / "first.py").write_text("import os\nos.environ['FACTOR'] = '5'\n")
    script("""
        import os
        kilnlm.setting("gain", 1.0, "a factor")

        @kilnlm.mlp("mine")
        class Mine(torch.nn.Linear):
            def __init__(self, cfg, layer_index):
                super().__init__(cfg.d_model, cfg.d_model)

            def forward(self, x, context):
                return super().forward(x)

        kilnlm.schedule("mine")(lambda cfg, step: cfg.lr * cfg.gain * int(os.environ.get("FACTOR", 1)))
        own = {"mlp_class": "mine", "scheduler": "mine", "gain": 2}
        kilnlm.run("tiny.yaml", exp_name="first", plugins="first.py", **own)
        assert kilnlm.run("tiny.yaml", exp_name="a", **own).summary["status"] == "finished"
        for mistake, kind in (({"lr": -1}, kilnlm.UserError), ({"lr": 1e30}, kilnlm.Diverged)):
            try:
                kilnlm.run("tiny.yaml", exp_name="b", steps_budget=9, **mistake)
            except kind:
                continue
            raise SystemExit(f"no {kind}")
    """)
    assert (lab.column("lr", "first"), lab.column("lr")) == ([0.1, 0.1], [0.02, 0.02])
    assert "model.layers.0.mlp.bias" in lab.tensors()


def test_two_folders_each_have_their_own_helper_and_an_edited_one_is_read_again(lab, script):
    for k in (1, 2):
        (lab.root / f"v{k}").mkdir()
        for name, text in {"idea.py": SCHEDULE, "my_helper.py": f"K = {k}", "my_late.py": f"M = {k}"}.items():
            (lab.root / f"v{k}" / name).write_text(text)
    script("""
        for number, k in enumerate((1, 2, 1, 1)):
            if number == 3:
                pathlib.Path("v1/my_helper.py").write_text("K = 3")
            kilnlm.run("tiny.yaml", exp_name=str(number), plugins=f"v{k}/idea.py", scheduler="mine", lr=1e-3)
    """)
    assert [lab.column("lr", str(number))[0] for number in range(4)] == pytest.approx([1e-3, 4e-3, 1e-3, 3e-3])


def test_two_plugins_with_helpers_of_one_name_are_refused(lab, capsys):
    for name in "ab":
        (lab.root / name).mkdir()
        (lab.root / name / "idea.py").write_text("import my_helper")
        (lab.root / name / "my_helper.py").write_text(f"NAME = {name!r}")
    lab.run(code=2, plugins=f"{lab.root / 'a' / 'idea.py'},{lab.root / 'b' / 'idea.py'}")
    assert "have the module my_helper" in capsys.readouterr().err


def test_a_job_runs_only_its_own_plugins_and_the_sweep_imports_none(lab, kilnlm):
    post, marker = lab.root / "post.py", "KILNLM_TEST_MARKER"
    post.write_text(f'{PATCHES["own function"]}import kilnlm, os\nkilnlm.setting("gain", 1.0, "", high=2)\n')
    post.write_text(post.read_text() + f"os.environ[{marker!r}] = '1'\n")
    lab.run("plain", steps_budget=2)
    lab.write_config(plugins=[None, str(post)], steps_budget=2)
    lab.run("s", "--job_idx=0")
    assert call(ROOT / "train.py", *lab.arguments("s", "--job_idx=1")).returncode == 0
    lab.assert_identical("s/job_idx_0", "plain")
    assert lab.column("train/loss", "s/job_idx_1") != lab.column("train/loss", "plain")
    assert "gain can't be '3'" in kilnlm("sweep", *lab.arguments("s", "--list", gain=3), code=2)
    assert "did you mean gain" in kilnlm("sweep", *lab.arguments("s", "--list", gains=1), code=2)
    assert marker not in os.environ


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_run_in_a_child_and_then_ends_the_script(lab, number):
    (lab.root / "first.py").write_text("")
    runs = "for name, plugins, n in (('first', 'first.py', 1), ('a', None, 10**6), ('never', None, 1))"
    text = f"import kilnlm\n{runs}:\n    kilnlm.run('tiny.yaml', exp_name=name, plugins=plugins, steps_budget=n)"
    process = subprocess.Popen(python("-c", text), cwd=lab.root, start_new_session=True)
    try:
        wait_for(lambda: len(lab.metrics()) > 3, process)
    finally:
        os.killpg(process.pid, number)
    assert process.wait(60) != 0 and not (lab.out / "never").exists()
    summary = json.loads((lab.out / "a" / "summary.json").read_text())
    assert (summary["status"], summary["stop_reason"], lab.steps()) == ("stopped", number.name, [summary["step"]])
