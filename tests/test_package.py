"""The layout of the source, and the installed package."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, call

from kilnlm.files import MAIN_MODULES
from kilnlm.settings.keys import reference

# A module may import from its own row and from those below it.
LAYERS = [
    {"__main__", "commands", "library"},
    {"train"},
    {"memory", "pretraining"},
    {"transfer", "report"},
    {"inference", "probes", "engine", "checkpoint_utils"},
    {"models", "data"},
    {"layers", "optim", "parallel"},
    {"torch_utils", "corpus", "experiment", "sweeps", "cli"},
    {"settings"},
    {"files", "locks", "messages", "shapes"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def own_imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield (package + alias.name).removeprefix("kilnlm.").split(".")[0]


def test_imports_run_one_way():
    paths = [ROOT / f"{name}.py" for name in MAIN_MODULES] + sorted((ROOT / "kilnlm").rglob("*.py"))
    for path in paths:
        name = path.relative_to(ROOT).as_posix().removeprefix("kilnlm/").split("/")[0].removesuffix(".py")
        if name != "__init__":
            upward = [other for other in own_imports(path) if DEPTH.get(other, len(LAYERS)) < DEPTH[name]]
            assert not upward, path


@pytest.mark.parametrize(
    "arguments",
    ["--help", "train --help", "prepare a.txt --out=t --tokenizer=bytes", "sweep --config=demo --list", "report ."],
)
def test_light_commands_do_not_import_torch(tmp_path, arguments):
    shutil.copytree(ROOT / "tests" / "fixtures" / "v1" / "runs", tmp_path / "runs")
    (tmp_path / "a.txt").write_text("Some words.")
    result = call("-X", "importtime", ROOT, *arguments.split(), cwd=tmp_path)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "yaml" in imported and not imported & {"torch", "wandb"}


@pytest.mark.slow
def test_installs_from_a_wheel_and_a_git_url_beside_the_users_own_modules(tmp_path):
    def run(*command):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=900)

    run("git", "clone", "--quiet", ROOT, "source")
    run(sys.executable, "-m", "venv", "venv")
    pip = ["venv/bin/python", "-m", "pip", "--quiet"]
    run(*pip, "wheel", "--no-deps", "./source")
    for name in ("data", "models", "report", "settings"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    pool = Path(os.environ.get("KILNLM_TEST_DATA", "nowhere"), "..", "plugins", "pool.py")
    own = {"plugins": str(pool), "mixers": "pool,attention", "optim": "noisy_sign", "lr": 1e-3}
    own = own if pool.exists() else {"plugins": "source/examples/gated_conv.py", "mixers": "gated_conv,attention"}
    (tmp_path / "mine.py").write_text(
        "import kilnlm\n"
        f"run = kilnlm.run(**{own}, steps_budget=30, over_write=True, exp_name='mine')\n"
        "assert run.summary['valid/loss'] < 3.5 and 'site-packages' in kilnlm.__file__"
    )
    for target, command in (
        (next(tmp_path.glob("*.whl")), ["venv/bin/kilnlm"]),
        (f"git+file://{tmp_path}/source", ["venv/bin/python", "-m", "kilnlm"]),
    ):
        run(*pip, "install", "--constraint=source/requirements.txt", target)
        assert not [path for name in DEPTH for path in tmp_path.glob(f"venv/lib/*/site-packages/{name}.py")]
        run("venv/bin/python", "mine.py")
        run(*command, "sweep", "--config=demo", "--local", "steps_budget=2", "exp_name=s", f"out_dir={len(command)}")
        run(*command, "train", "over_write=true")
        assert json.loads((tmp_path / "runs" / "demo" / "summary.json").read_text())["valid/loss"] < 2
        run(*pip, "uninstall", "--yes", "kilnlm")


def test_the_settings_page_is_current():
    assert f"```text\n{reference()}\n```" in (ROOT / "docs" / "settings.md").read_text()
