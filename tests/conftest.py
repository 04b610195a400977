import gc
import importlib
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, Lab, command, forget_plugins, python, warm_commands
from hypothesis import settings

from kilnlm import isolation

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MPLBACKEND="agg")
for name in ("SLURM_RESTART_COUNT", "RANK", "WORLD_SIZE"):
    os.environ.pop(name, None)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks through torch and transformers again.


@pytest.fixture(autouse=True)
def token_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def no_plots(request, monkeypatch):
    """Drawing is half the time of a tiny run, and nearly all that of a report."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("kilnlm.log.plot_losses", lambda *_: None)
        monkeypatch.setattr("kilnlm.report.page.figures", lambda _: [])


@pytest.fixture(autouse=True)
def own_plugins(monkeypatch):
    """Each test starts without plugins, and the children that kilnlm starts for others have torch imported."""
    forget_plugins()
    start = isolation.Child.__init__

    def start_warm(child, **options):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(warm_commands() / "python"))
            start(child, **options)

    if not torch.cuda.device_count():  # A process that is forked from the warm one would have no GPU.
        monkeypatch.setattr(isolation.Child, "__init__", start_warm)


@pytest.fixture
def warm_children(monkeypatch):
    """The processes that kilnlm starts, as to tokenize raw text, start with torch and transformers imported."""
    folder = warm_commands("transformers.models.auto.tokenization_auto")
    monkeypatch.setattr(sys, "executable", str(folder / "python"))


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.fixture
def start(lab):
    """Start a run in the background. Whatever the test leaves running is ended."""
    processes = []

    def start(name="a", ranks=1, warm=True, **changes):
        words = python(ROOT / "train.py", *lab.arguments(name, **changes), ranks=ranks, warm=warm)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(words, start_new_session=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            process.terminate()
            process.communicate(timeout=60)


@pytest.fixture
def kilnlm(capsys):
    """A command in this process. Returns its stdout, or its stderr if it is to fail; `.err` has the last stderr."""

    def kilnlm(name, *arguments, code=0):
        capsys.readouterr()
        found = command(importlib.import_module(f"kilnlm.commands.{name}").main, arguments)
        kilnlm.out, kilnlm.err = capsys.readouterr()
        assert found == code, kilnlm.out + kilnlm.err
        return kilnlm.err if code else kilnlm.out

    return kilnlm
