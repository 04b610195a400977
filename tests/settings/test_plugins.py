"""Plugin files, their settings, and `import kilnlm`."""

import random
import shutil

import pytest
import torch
from helpers import ROOT, TINY, call, snapshot

import kilnlm as library
from kilnlm.config import read_sweep

KEYS = """import kilnlm
kilnlm.setting("beta3", 0.5, "a third decay", low=0, high=1)
kilnlm.setting("shift", -2, "a count")
kilnlm.setting("flag", False, "a switch")
kilnlm.setting("style", "plain", "a word")
"""


@pytest.fixture
def plugin(lab):
    def plugin(text=KEYS, name="idea.py"):
        (lab.root / name).write_text(text)
        return lab.root / name

    return plugin


def test_a_plugins_keys_are_typed_checked_and_stored_like_ours(lab, plugin, capsys):
    lab.write_config(plugins=str(plugin()), steps_budget=2)
    lab.run(beta3="1e-1", shift="-1e2", flag="Yes", style="none", stop_at_step=1)
    stored = lab.summary()["settings"]
    assert [stored[key] for key in ("beta3", "shift", "flag", "style")] == [0.1, -100, True, "none"]
    assert read_sweep(str(lab.out / "a" / "config.yaml"), []).job().beta3 == 0.1
    for changes, message in (
        ({"beta3": 2}, "beta3 can't be '2': it should be less than or equal to 1"),
        ({"shift": 0.5}, "shift can't be '0.5': it should be a valid integer"),
        ({"beta4": 1}, "did you mean beta3"),
        ({}, "beta3 (was 0.1, now 0.5)"),
        ({"plugins": None}, "has the setting beta3"),
    ):
        lab.run(code=2, **changes)
        assert message in capsys.readouterr().err
    lab.run("b", plugins=None)
    assert "beta3" not in lab.summary("b")["settings"]


def test_a_branch_may_change_a_plugins_key_unless_it_shapes_the_model(lab, capsys):
    plugins = f"{ROOT / 'examples' / 'gated_conv.py'},{ROOT / 'examples' / 'sparse_mlp.py'}"
    lab.write_config(plugins=plugins, mixers="gated_conv", mlp_class="sparse", steps_budget=4)
    lab.run(stop_at_step=2)
    lab.run("b", resume=True, resume_exp_name="a", sparsity_weight=1)
    lab.run("c", code=2, resume=True, resume_exp_name="a", gated_conv_taps=2)
    assert "can't change gated_conv_taps (was 4, now 2)" in capsys.readouterr().err


def test_runs_with_a_setting_that_nothing_declares_are_listed_and_loading_names_it(lab, plugin, kilnlm, capsys):
    declares = plugin(KEYS.replace("low=0", "model=True, low=0"))
    for name, own in (("a", {}), ("b", {"beta3": 0.9}), ("c", {"beta3": 0.99, "stop_at_step": 2})):
        lab.run(name, steps_budget=4, **own, plugins=declares if own else None)
    lines = kilnlm("report", lab.out).splitlines()
    assert "beta3" in lines[0] and sorted(line.split()[-1] for line in lines[1:4]) == ["a", "b", "c"]
    assert "has the setting beta3" in kilnlm("eval", lab.out / "b", code=2)
    lab.run("c", code=2, steps_budget=4)
    assert "has the setting beta3" in (error := capsys.readouterr().err) and "over_write" not in error


def test_a_run_keeps_each_version_of_a_plugin(lab, plugin):
    lab.run(plugins=plugin(), stop_at_step=2)
    edited = KEYS + 'kilnlm.setting("later", 1, "a key that the run has never had")\n'
    lab.run(plugins=plugin(edited), allow_changed_plugins=True)
    assert {path.read_text() for path in (lab.out / "a" / "plugins").iterdir()} == {KEYS, edited}
    assert "code checksum" in lab.summary()["starts"][-1]["changes"]


def test_a_checkpoint_never_has_its_plugin_imported(lab, plugin):
    marker = lab.root / "ran"
    source = (ROOT / "examples" / "gated_conv.py").read_text() + f"open({str(marker)!r}, 'w').close()\n"
    lab.run(plugins=plugin(source), mixers="gated_conv", steps_budget=1)
    marker.unlink()
    result = call(ROOT, "eval", lab.out / "a")
    assert result.returncode == 2 and "has the mixer gated_conv" in result.stderr and not marker.exists()


def test_two_versions_of_an_idea_can_be_swept(lab, plugin):
    template = 'import kilnlm\nkilnlm.schedule("mine")(lambda cfg, step: {})\n'
    files = [str(plugin(template.format(rate), f"v{rate}.py")) for rate in (1, 2)]
    lab.write_config(plugins=files, scheduler="mine", steps_budget=1, eval=False)
    for index in (0, 1):
        lab.run("s", f"--job_idx={index}")
        assert lab.column("lr", f"s/job_idx_{index}") == [index + 1]
    lab.run(code=2, plugins=",".join(files))


def test_help_lists_a_plugins_keys_and_every_command_takes_plugins(lab, plugin, kilnlm):
    named = f"plugins={plugin()}"
    assert "beta3=0.5" in call(ROOT, "train", "--help", named).stdout
    lab.run(steps_budget=1)
    kilnlm("report", lab.out, named)
    kilnlm("prepare", lab.config, named, "--tokenizer=bytes", "--out", lab.root / "t")


def test_a_module_is_a_plugin_too(lab, plugin):
    (lab.root / "my_package").mkdir()
    plugin(KEYS, "my_package/keys.py")
    result = call(ROOT, "sweep", *lab.arguments("a", "--list", plugins="my_package.keys", beta3="[0,1]"), cwd=lab.root)
    assert result.stdout.split()[-1] == "beta3=1.0", result.stderr


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        ("import kilnlm\n\nx = 1 / 0\n", ['idea.py", line 3', "ZeroDivisionError"]),
        ("def f(:\n", ['idea.py", line 1', "SyntaxError"]),
        ("import kilnlm\nkilnlm.setting('lr', 1, '')", ["has the name lr already"]),
        ("import kilnlm\nkilnlm.setting('x', None, '')", ["takes its type from its default"]),
        ("import kilnlm\nkilnlm.mixer('attention')(object)", ["has the mixer attention already"]),
        ("import kilnlm\n@kilnlm.mixer\nclass A: pass", ['kilnlm.mixer("name")']),
    ],
)
def test_a_mistake_in_a_plugin_is_shown_where_it_is(lab, plugin, capsys, text, messages):
    lab.run(code=2, plugins=plugin(text))
    error = capsys.readouterr().err
    assert all(message in error for message in messages) and "kilnlm/plugins.py" not in error


def test_an_error_in_a_layer_keeps_its_traceback(lab):
    with pytest.raises(FileNotFoundError) as caught:
        lab.run(plugins=ROOT / "tests" / "plugins" / "odd_layers.py", mixers="broken")
    assert caught.traceback[-1].path.name == "odd_layers.py"


def test_a_plugin_as_windows_saves_it(lab, plugin):
    plugin().write_bytes(KEYS.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_sweep(str(lab.config), [f"plugins={lab.root / 'idea.py'}"]).job().beta3 == 0.5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr": -0.003}, "lr can't be -0.003"),
        ({"sampler": "randon"}, "it should be 'random'"),
        ({"scheduler": "wsd"}, "needs cooldown_steps"),
        ({"steps_budget": None}, "the run has no length"),
        ({"epochs": 1.0}, "keep one"),
        ({"exp_name": "../x"}, "below out_dir"),
        ({"n_heads": 3}, "must be n_heads"),
        ({"optim": "adam"}, "there are adamw"),
    ],
)
def test_python_gets_the_command_lines_refusals(lab, changes, message):
    settings = TINY | {"trainset_path": str(lab.root / "train"), "out_dir": str(lab.out)} | changes
    before = snapshot(lab.root)
    with pytest.raises(library.UserError, match=message):
        library.run(**settings)
    assert snapshot(lab.root) == before


def test_run_read_runs_and_load(lab):
    lab.run("command", lr=0.02)
    random.seed(5)
    state = random.getstate(), torch.get_rng_state()
    run = library.run(lab.config, exp_name="a", lr=0.02)
    assert random.getstate() == state[0] and torch.equal(torch.get_rng_state(), state[1])
    lab.assert_identical("a", "command")
    assert (run.path, run.summary, run.metrics, run.settings["lr"]) == (
        lab.out / "a",
        lab.summary(),
        lab.metrics(),
        0.02,
    )
    shutil.copytree(lab.out / "a", lab.out / "a.previous")
    assert [one.path.name for one in library.read_runs(lab.out)] == ["a", "command"]
    assert library.run(lab.config, exp_name="s", seed=[3, 4], job_idx=1, steps_budget=1).settings["seed"] == 4


@pytest.mark.slow
def test_the_notebook_example(tmp_path):
    result = call(ROOT / "examples" / "notebook.py", 40, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    active = [float(line.split()[4].rstrip("%")) for line in result.stdout.splitlines() if line.startswith("weight")]
    assert active[1] < active[0] / 2 and result.stdout.endswith("comes 'e'\n")


def test_importing_kilnlm_and_reading_runs_needs_no_torch(tmp_path):
    runs = ROOT / "tests" / "fixtures" / "v1" / "runs"
    code = f"import kilnlm, sys; print(kilnlm.read_runs({str(runs)!r})[0].metrics[-1]['step'], 'torch' in sys.modules)"
    assert call("-c", code, cwd=ROOT).stdout == "4 False\n"


def test_a_users_module_is_never_taken_for_ours(tmp_path):
    (tmp_path / "models.py").write_text("")
    result = call("-c", f"import sys; sys.path.append({str(ROOT)!r}); from kilnlm import run", cwd=tmp_path)
    assert "models.py hides kilnlm's own models" in result.stderr


def test_a_setting_may_be_null_and_a_layer_may_check_it(lab, plugin):
    source = """import kilnlm
kilnlm.setting("rank", None, "a count", low=1, type=int)
kilnlm.mixer("low_rank", check=lambda cfg: cfg.rank is None and "low_rank needs rank")(object)
"""
    named = f"plugins={plugin(source)}"
    assert read_sweep(str(lab.config), [named, "rank=null"]).job().rank is None
    assert read_sweep(str(lab.config), [named, "rank=1e1", "mixers=low_rank"]).job().rank == 10
    with pytest.raises(library.UserError, match="low_rank needs rank"):
        read_sweep(str(lab.config), [named, "mixers=low_rank"]).job()


def test_a_setting_may_have_the_name_of_one_of_pydantics_methods(lab, plugin):
    source = """import kilnlm
kilnlm.setting("copy", 2, "a factor")
kilnlm.setting("schema", "plain", "a word")
kilnlm.schedule("copied")(lambda cfg, step: cfg.lr * cfg.copy * len(cfg.schema))
"""
    lab.run(plugins=plugin(source), scheduler="copied", copy=3, steps_budget=1)
    assert lab.column("lr") == pytest.approx([0.15])
