"""Runs the GPU tests on the imitation of a GPU in pretend_gpu/, so that a machine without one tests the CUDA path."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, python


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or bool(torch.version.cuda), reason="needs torch's CPU wheel on Linux")
def test_the_gpu_tests_pass(tmp_path):
    files = "tests/test_gpu.py", "tests/cost/test_on_gpu.py", "tests/sweeps/test_sweep.py"
    command = python("-m", "pytest", *files, "-m", "gpu and not slow", "--tb=short", f"--basetemp={tmp_path}")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests" / "pretend_gpu"), str(ROOT)])}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    # If the pretend GPU fails to load, Python only prints why, and then every test is skipped.
    assert "skipped" not in result.stdout, result.stdout + result.stderr
