"""What is passed to sbatch, and the sbatch scripts, with shell scripts in place of SLURM."""

import os
import subprocess

import pytest
from helpers import ROOT

from kilnlm.sweeps import slurm


def test_a_long_sweep_goes_in_as_several_arrays_and_gpu_options_win(tmp_path, monkeypatch):
    for name, script in (("scontrol", "echo 'MaxArraySize    = 1001'"), ("sbatch", f'echo "$@" >> {tmp_path}/calls')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    slurm.submit_arrays([3, 4, 1000, 1001, 1500], tmp_path / "x", ["--gpus-per-node=4"])
    first, second = (line.split() for line in (tmp_path / "calls").read_text().splitlines())
    assert (first[0], second[0]) == ("--array=3-4,1000-1000", "--array=0-0,499-499") and "--gres=none" in first
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm" / "launch.sh").write_text('echo "$@"')
    env = os.environ | {"KILNLM_DIR": str(tmp_path), "SLURM_ARRAY_TASK_ID": "499", "SLURM_ARRAY_JOB_ID": "7"}
    launched = subprocess.run(
        ["bash", *second[second.index(str(ROOT / "slurm" / "array.sbatch")) :]], env=env, capture_output=True
    )
    assert launched.stdout.decode() == f"--job_idx=1500 --job_cluster=7 --config {tmp_path}/x over_write=false\n"


@pytest.mark.parametrize(
    ("tasks", "size"), [("max_array_tasks=100,", 100), ("max_array_tasks=9000,", 4000), ("", 4000)]
)
def test_an_array_keeps_to_the_smaller_of_slurms_two_limits(tmp_path, monkeypatch, tasks, size):
    shown = f"MaxArraySize        = 4000\nSchedulerParameters = bf_continue,{tasks}sched_interval=1"
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\necho '{shown}'\n")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert slurm.max_array_size() == size


@pytest.mark.parametrize(
    ("variable", "asked", "nodes", "given", "refused"),
    [
        ("SLURM_GPUS_PER_NODE", "4", 1, 1, True),
        ("SLURM_GPUS_PER_NODE", "a100:2,v100:2", 1, 1, True),
        ("SLURM_GPUS_PER_TASK", "4", 1, 1, True),
        ("SLURM_GPUS", "a100:8", 2, 1, True),
        ("SLURM_GPUS_PER_NODE", "a100:4", 1, 4, False),
        ("SLURM_GPUS", "8", 2, 4, False),
        ("SLURM_GPUS", "", 2, 1, False),
    ],
)
def test_a_job_with_fewer_gpus_than_were_asked_for_is_refused(variable, asked, nodes, given, refused):
    env = {"PATH": os.environ["PATH"], "KILNLM_DIR": str(ROOT), "SLURM_JOB_ID": "1", variable: asked}
    env |= {"SLURM_JOB_NUM_NODES": str(nodes), "SLURM_GPUS_ON_NODE": str(given)}
    # With `false` for Python, a job that is let through ends at its first step.
    script = ["bash", ROOT / "slurm" / "one_node.sbatch"]
    job = subprocess.run(script, env=env | {"KILNLM_PYTHON": "false"}, capture_output=True, text=True)
    assert (job.returncode, "--gres=gpu:4" in job.stderr) == ((2, True) if refused else (1, False))
