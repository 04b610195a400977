"""The layout of the source, and the installed package."""

import ast
import graphlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from helpers import ROOT, call
from packaging.requirements import Requirement

from kilnlm.cli import list_of_settings
from kilnlm.files import MAIN_MODULES

PATHS = [ROOT / f"{name}.py" for name in MAIN_MODULES] + sorted((ROOT / "kilnlm").rglob("*.py"))
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in PATHS}


def own_imports(path):
    """Also those inside functions, and those that only a type checker follows."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            package = getattr(node, "module", None)
            yield from [name for name in (f"{package}.{alias.name}", package or alias.name) if name in MODULES][:1]


def test_no_import_runs_in_a_circle():
    imports = {name: set(own_imports(path)) for name, path in MODULES.items()}
    assert {"engine", "kilnlm.capacity", "kilnlm.memory.training"} <= imports["train"]
    graphlib.TopologicalSorter(imports).prepare()  # It raises CycleError, with the circle.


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


def test_the_top_level_holds_the_six_files_and_one_package():
    tracked = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    paths = [Path(line) for line in tracked.splitlines()]
    modules = {path.stem for path in paths if len(path.parts) == 1 and path.suffix == ".py"}
    six = {"train", "engine", "models", "data", "checkpoint_utils", "torch_utils"}
    assert set(MAIN_MODULES) == six and modules == six | {"__main__", "hatch_build"}
    folders = {path.parts[0] for path in paths if len(path.parts) > 1}
    assert folders == {"config", "slurm", "tests", "docs", "examples", "benchmarks", "kilnlm", ".ci"}


def link_requirements(requirements, site_packages, extras=("",)):
    """Make these packages, and those that they require, appear installed. Installing torch again takes minutes."""
    for requirement in map(Requirement, requirements):
        if requirement.marker and not any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            continue
        package = importlib.metadata.distribution(requirement.name)
        names = {file.parts[0] for file in package.files} - {"..", "__pycache__"}
        missing = [name for name in names if not (site_packages / name).is_symlink()]
        for name in missing:
            (site_packages / name).symlink_to(package.locate_file(name))
        if missing or requirement.extras:
            link_requirements(package.requires or [], site_packages, ("", *requirement.extras))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_with_a_plugin_beside_the_users_own_modules(tmp_path, source):
    def run(*command):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=900)

    venv.create(tmp_path / "venv", symlinks=True)
    site_packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    link_requirements(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], site_packages)
    dependencies = set(site_packages.iterdir())

    pip = [sys.executable, "-m", "pip", "--quiet", "--python=venv/bin/python"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        target, command = next(tmp_path.glob("*.whl")), ["venv/bin/kilnlm"]
    else:
        target, command = f"git+{ROOT.as_uri()}", ["venv/bin/python", "-m", "kilnlm"]
    run(*pip, "install", "--no-deps", target)  # pip must not replace a linked package.
    assert {path.name.split("-")[0] for path in set(site_packages.iterdir()) - dependencies} == {"kilnlm"}

    for name in ("data", "models", "report", "settings"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    shutil.copy(ROOT / "examples" / "gated_conv.py", tmp_path / "idea.py")
    settings = {"plugins": "idea.py", "mixers": "gated_conv,attention", "steps_budget": 30, "d_model": 32}
    settings |= {"micro_batch_size": 4, "valid_tokens": 1024, "sample_tokens": 0}
    arguments = [f"{name}={value}" for name, value in settings.items()]
    if source == "wheel":
        run(*command, "sweep", "--config=demo", "--local", *arguments, "exp_name=command")
    else:
        run(*command, "train", *arguments, "exp_name=command")
    (tmp_path / "mine.py").write_text(
        f"import kilnlm\nassert 'site-packages' in kilnlm.__file__\nkilnlm.run(**{settings}, exp_name='library')"
    )
    run("venv/bin/python", "mine.py")
    run(*command, "report", "runs/command")
    losses = [json.loads(path.read_text())["valid/loss"] for path in (tmp_path / "runs").rglob("summary.json")]
    assert len(losses) == 2 and losses[0] == losses[1] < 4.5  # An untrained model's loss is 5.5.

    study = ["--config=compare_demo", "--idea=conv: plugins=idea.py mixers=gated_conv", "--tune=", "--sizes=1"]
    run(
        *command, "compare", *study, "--seeds=2", "--max_seeds=2", "steps_budget=4", "valid_tokens=256", "out_dir=study"
    )
    assert "\nconv is " in (tmp_path / "study" / "compare_demo" / "report.md").read_text()


def test_no_module_of_the_package_hides_a_library():
    """An installed train.py is run as a script, which puts the package's own folder first on the import path."""
    libraries = importlib.metadata.packages_distributions().keys() | sys.stdlib_module_names
    assert not {path.stem for path in (ROOT / "kilnlm").iterdir() if not path.stem.startswith("__")} & libraries


def test_the_settings_page_is_current():
    assert f"```text\n{list_of_settings()}\n```" in (ROOT / "docs" / "settings.md").read_text()


def test_the_readme_maps_every_file_of_the_source():
    block = (ROOT / "README.md").read_text().rpartition("```text\n")[2].partition("```")[0]
    folder, mapped = "", set()
    for line in block.splitlines():
        heading, names = line[:13].rstrip(), line[13:].split()
        folder = folder + heading.strip() if heading.startswith(" ") or not heading else heading * heading.endswith("/")
        mapped |= {f"{folder}{name}.py" for name in names}
    assert mapped == {path.relative_to(ROOT / "kilnlm").as_posix() for path in ROOT.glob("kilnlm/**/[!_]*.py")}
