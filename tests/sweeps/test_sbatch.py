"""What is passed to sbatch, and the sbatch scripts, with shell scripts in place of SLURM."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

from kilnlm import sweep as slurm


def test_a_long_sweep_goes_in_as_several_arrays_and_gpu_options_win(tmp_path, monkeypatch):
    for name, script in (("scontrol", "echo 'MaxArraySize    = 1001'"), ("sbatch", f'echo "$@" >> {tmp_path}/calls')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    slurm.submit_arrays([3, 4, 1000, 1001, 1500], ["--config", f"{tmp_path}/x"], tmp_path, ["--gpus-per-node=4"], ROOT)
    first, second = (line.split() for line in (tmp_path / "calls").read_text().splitlines())
    assert (first[0], second[0]) == ("--array=3-4,1000-1000", "--array=0-0,499-499") and "--gres=none" in first
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm" / "launch.sh").write_text('echo "$@"')
    env = os.environ | {"KILNLM_DIR": str(tmp_path), "SLURM_ARRAY_TASK_ID": "499", "SLURM_ARRAY_JOB_ID": "7"}
    launched = subprocess.run(
        ["bash", *second[second.index(str(ROOT / "slurm" / "array.sbatch")) :]], env=env, capture_output=True
    )
    assert launched.stdout.decode() == f"--job_idx=1500 --job_cluster=7 --config {tmp_path}/x\n"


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


@pytest.fixture
def submitted(lab, kilnlm, monkeypatch):
    """Run a command, and return the arguments and the environment of each call of sbatch."""
    script = "import json, os, sys\n"
    script += "print(json.dumps([sys.argv[1:], dict(os.environ)]), file=open(sys.argv[0] + '.calls', 'a'))\nprint(7)"
    for name, text in (("sbatch", f"#!{sys.executable}\n{script}"), ("squeue", "#!/bin/sh"), ("scontrol", "#!/bin/sh")):
        (lab.root / name).write_text(text + "\n")
        (lab.root / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.root}:{os.environ['PATH']}")

    def submitted(name, *arguments):
        kilnlm(name, "--config", lab.config, "--slurm", *arguments)
        return list(map(json.loads, (lab.root / "sbatch.calls").read_text().splitlines()))

    return submitted


def test_jobs_that_are_submitted_from_an_allocation_start_clean(submitted, monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_GPUS", "SLURM_CPU_BIND", "SLURM_MEM_PER_NODE", "SLURM_CONF"):
        monkeypatch.setenv(name, "1")
    ((_, environment),) = submitted("sweep")
    assert [name for name in environment if name.startswith("SLURM_")] == ["SLURM_CONF"]


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ("", "--cpus-per-task=8 --mem-per-gpu=32G"),
        ("--gres gpu:a100:4", "--cpus-per-task=32 --mem-per-gpu=32G"),
        ("-G 2 --mem=9G", "--gres=none --cpus-per-task=16"),
        ("--gres=gpu:8 -c4", "--mem-per-gpu=32G"),
        ("--gres=gpu:2,scratch:100", "--cpus-per-task=16 --mem-per-gpu=32G"),
        ("--gres=scratch:100,gpu:a100", "--cpus-per-task=8 --mem-per-gpu=32G"),
        ("--gres=scratch:100", ""),
        ("--gres=none", ""),
    ],
)
def test_each_gpu_comes_with_cores_and_memory(options, added):
    own = slurm.split_sbatch_options(["--", *options.split()])[1]
    assert slurm.with_resources(own) == [*added.split(), *own]


def test_a_studys_round_is_one_array_and_a_job_without_gpus(submitted):
    options = ["--gres", "gpu:8", "--gpus-per-node=8", "--partition=big", "%8"]
    (array, _), (next_round, _) = submitted("compare", "--idea=optim=muon", "--idea=optim=sgd", "--", *options)
    assert array[0] == "--array=0-8%8" and "--gres=gpu:8" in array
    assert [
        word for word in next_round[:-1] if "gpu" in word.partition("/")[0] or "gres" in word.partition("/")[0]
    ] == ["--gres=none"]
    assert "--partition=big" in next_round and "--gres=gpu:8" in next_round[-1]
    jobs = Path(array[-1].removeprefix("--jobs=")).read_text().splitlines()
    assert [Path(line).parent.parent.name[:9] for line in jobs] == ["baseline", "optim=muo", "optim=sgd"] * 3


def test_tritons_cache_stays_on_the_node(tmp_path):
    (tmp_path / "python").write_text('#!/bin/sh\necho "$TRITON_CACHE_DIR" >&2; exit 1\n')
    (tmp_path / "python").chmod(0o755)
    env = {"PATH": os.environ["PATH"], "KILNLM_DIR": str(ROOT), "KILNLM_PYTHON": str(tmp_path / "python")}
    env |= {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "1", "TORCHINDUCTOR_CACHE_DIR": "/shared/cache"}
    job = subprocess.run(["bash", ROOT / "slurm" / "one_node.sbatch"], env=env, capture_output=True, text=True)
    assert job.stderr == f"/tmp/triton_{os.getuid()}\n"
