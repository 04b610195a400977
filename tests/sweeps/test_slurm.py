"""A real SLURM of its own, with two nodes on loopback. It needs root, Debian's packages and KILNLM_TEST_SLURM=1."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from helpers import ROOT, TINY, Lab, call, snapshot

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("slurm"),  # There is one cluster, and the tests never share its queue.
    pytest.mark.skipif(
        "KILNLM_TEST_SLURM" not in os.environ, reason="set KILNLM_TEST_SLURM=1 to start SLURM's daemons"
    ),
]
SMALL = ["--gres=none", "--cpus-per-task=1"]
NODES = ("first", "second")  # As on many clusters, these are not the hosts' names.
STEPS = 300
HOLD = """import os, time, kilnlm

@kilnlm.callback("hold")
class Hold:
    def __init__(self, cfg, model):
        pass

    def after_update(self, step, optimizers):
        if os.path.exists("hold"):
            time.sleep(0.2)
"""
CONF = """ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={root}/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation={root}
SlurmdSpoolDir={root}/%n
SlurmctldPidFile={root}/ctld.pid
SlurmdPidFile={root}/%n.pid
MailProg=/bin/true
KillWait=10
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
NodeName=DEFAULT CPUs=2 Gres=gpu:2
NodeName=first NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=second NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=all Nodes=first,second Default=YES State=UP
"""


def output(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60, **options).stdout.strip()


def until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, output("squeue")
        time.sleep(0.2)


def queue_is_empty():
    return not output("squeue", "--noheader")


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
        ports = [server.getsockname()[1] for server in servers]
        for server in servers:
            server.close()
        Path(root, "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero\n")  # SLURM only counts the devices.
        Path(root, "slurm.conf").write_text(CONF.format(root=root, ports=ports))
        Path(root, "key").touch(0o600)
        Path(root, "key").write_bytes(os.urandom(128))
        patch.setenv("SLURM_CONF", f"{root}/slurm.conf")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        paths = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        daemons = [subprocess.Popen(["munged", "-F", "--force", *(f"--{k}={root}/{v}" for k, v in paths.items())])]
        try:
            until(Path(root, "munge.socket").exists, 30)
            daemons.append(subprocess.Popen(["slurmctld", "-D"]))
            daemons += [subprocess.Popen(["slurmd", "-D", "-N", node]) for node in NODES]
            until(lambda: subprocess.run(["sinfo", "-ho%t"], capture_output=True).stdout.strip() == b"idle", 60)
            yield
            output("scancel", "--partition=all")
            until(queue_is_empty, 60)
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(60)


@pytest.fixture
def lab(tmp_path):
    (root := tmp_path / "a b; $(touch oops) 'c' 100%j").mkdir()
    yield Lab(root)
    for log in tmp_path.rglob("*.log"):
        print(log.name, log.read_text()[-3000:])
    assert not list(tmp_path.rglob("oops"))


@pytest.fixture
def hold(lab):
    """A file that slows the runs down while it exists, so that a signal finds them training on any machine."""
    (lab.root / "hold.py").write_text(HOLD)
    (lab.root / "hold").touch()
    return lab.root / "hold"


def restarted(job):
    return "Restarts=1" in output("scontrol", "show", "job", job)


def submit(lab, *options, warm=True):
    arguments = ["--config", lab.config, "--slurm", "--", "--parsable", *SMALL, *options]
    result = call(ROOT, "sweep", *arguments, warm=warm, cwd=lab.root)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_an_array_with_one_task_requeued_and_one_cancelled(lab, hold):
    settings = {"exp_name": "s", "steps_budget": STEPS, "dropout": 0.2, "log_every_steps": 10, "over_write": True}
    settings |= {"plugins": str(lab.root / "hold.py"), "callbacks": "hold"}
    lab.write_config(lr=[0.01, 0.02], seed=[0, 1], **settings)
    array, original = submit(lab, warm=False), lab.config.read_text()
    lab.config.write_text("not: the settings")
    waiting = {1: ["--batch", "--signal=USR1"], 2: []}
    while waiting:
        until(lambda: any(lab.metrics(f"s/job_idx_{task}") for task in waiting))
        task = next(task for task in waiting if lab.metrics(f"s/job_idx_{task}"))
        output("scancel", *waiting.pop(task), f"{array}_{task}")
    until(lambda: restarted(f"{array}_1") and lab.summary("s/job_idx_2")["status"] == "stopped")
    hold.unlink()
    until(queue_is_empty)

    summaries = [lab.summary(f"s/job_idx_{task}") for task in range(4)]
    assert [summary["status"] for summary in summaries] == ["finished", "finished", "stopped", "finished"]
    assert [len(summary["starts"]) for summary in summaries] == [1, 2, 1, 1]
    assert 0 < summaries[1]["starts"][1]["step"] < STEPS and summaries[0]["job_cluster"] == array
    assert "JobState=CANCELLED" in output("scontrol", "show", "job", f"{array}_2")
    assert len(list(lab.out.glob("sweeps/s/*/job_?.log"))) == 4

    lab.config.write_text(original)
    again = submit(lab, "%1")
    assert output("squeue", "--noheader", "--array", "--format=%i") == f"{again}_2"
    lab.launch("straight", lr=0.01, seed=1)
    lab.assert_identical("s/job_idx_1", "straight")
    until(queue_is_empty)
    assert lab.summary("s/job_idx_2")["status"] == "finished"


def by_hand(lab, script, name, *options, **changes):
    env = os.environ | {"KILNLM_DIR": str(ROOT), "KILNLM_PYTHON": sys.executable}
    command = [
        "sbatch",
        "--parsable",
        f"--output={lab.root.parent / name}.log",
        *SMALL,
        *options,
        ROOT / "slurm" / script,
    ]
    return output(*command, *lab.arguments(name, **changes), env=env, cwd=lab.root)


def test_preemption_requeues_and_divergence_does_not(lab, hold):
    (lab.root / "idea.py").write_text((ROOT / "examples" / "lion.py").read_text() + "print('imported')\n")
    plugins = {"plugins": "idea.py,hold.py", "optim": "lion", "callbacks": "hold"}
    preempted = by_hand(lab, "one_node.sbatch", "preempted", steps_budget=STEPS, **plugins)
    diverged = by_hand(lab, "multi_node.sbatch", "diverged", "--nodes=1", lr=1e30)
    until(lambda: lab.metrics("preempted"))
    output("scancel", "--signal=TERM", f"{preempted}.0")  # What a grace time does: the step alone is warned.
    until(lambda: restarted(preempted))
    hold.unlink()
    until(queue_is_empty)
    assert (lab.summary("preempted")["status"], len(lab.summary("preempted")["starts"])) == ("finished", 2)
    assert (lab.summary("diverged")["status"], len(lab.summary("diverged")["starts"])) == ("diverged", 1)
    assert "JobState=FAILED" in output("scontrol", "show", "job", diverged)


SLOW_SAVE = """import os, time, kilnlm

@kilnlm.callback("slow")
class Slow:
    def __init__(self, cfg, model):
        pass

    def after_update(self, step, optimizers):
        if step == 12 and not os.environ.get("SLURM_RESTART_COUNT"):
            time.sleep(600)
"""


def test_a_job_that_cannot_save_before_the_time_limit_goes_on_from_its_last_checkpoint(lab):
    (lab.root / "slow.py").write_text(SLOW_SAVE)
    settings = {"plugins": lab.root / "slow.py", "callbacks": "slow", "save_every_steps": 5}
    job = by_hand(lab, "one_node.sbatch", "a", "--time=1", "--signal=B:CONT@1", **settings)
    until(queue_is_empty)
    assert restarted(job) and lab.summary()["status"] == "finished"
    assert [start["step"] for start in lab.summary()["starts"]] == [0, 10]


def test_the_docs_run_on_two_nodes_is_requeued_and_ends_as_an_undisturbed_one(lab, hold, monkeypatch):
    (line,) = re.findall(r"^sbatch .*multi_node.*", (ROOT / "docs" / "fineweb.md").read_text(), re.MULTILINE)
    page = shlex.split(line)
    script = page.index("slurm/multi_node.sbatch")
    (lab.root / "tokens").mkdir()
    for part in ("train", "valid"):
        (lab.root / part).rename(lab.root / "tokens" / part)
    small = TINY | {"vocab_size": 64, "batch_size": 8, "micro_batch_size": 2, "tokens_budget": "null", "dropout": 0.2}
    small |= {"steps_budget": 100, "warmup_steps": 5, "valid_tokens": 64, "log_every_steps": 1}
    small |= {"plugins": "hold.py", "callbacks": "hold"}
    kept = [word for word in page[script + 1 :] if not word.startswith("exp_name=")]
    arguments = [*kept, *(f"{key}={value}" for key, value in small.items())]

    options = ["--parsable", f"--output={lab.root.parent}/a.log", "--nodes=2", "--gres=gpu:2", "--cpus-per-task=1"]
    env = os.environ | {"KILNLM_DIR": str(ROOT), "KILNLM_PYTHON": sys.executable}
    job = output(*page[:script], *options, ROOT / page[script], *arguments, "exp_name=a", env=env, cwd=lab.root)
    until(lambda: len(lab.metrics()) >= 3 or queue_is_empty())
    output("scancel", "--batch", "--signal=USR1", job)  # The warning that comes before the time limit.
    until(lambda: restarted(job))
    hold.unlink()
    straight = call(ROOT / "train.py", *arguments, "exp_name=straight", ranks=4, cwd=lab.root)
    assert straight.returncode == 0, straight.stderr
    until(queue_is_empty)

    shown, starts = output("scontrol", "show", "job", job).split(), lab.summary()["starts"]
    assert {"JobState=COMPLETED", "Restarts=1", "NodeList=first,second"} <= set(shown)
    assert [start["hardware"]["processes"] for start in starts] == [4, 4] and 3 <= starts[1]["step"] < 100
    lab.assert_identical("a", "straight")


def test_a_finished_sweep_of_the_release_grows_while_an_array_is_queued(lab):
    shutil.copytree(ROOT / "tests" / "fixtures" / "0e5d0f6", lab.root, dirs_exist_ok=True)
    lab.config, lab.out = lab.root / "sweep.yaml", lab.root / "finished"
    text, before = lab.config.read_text() + "out_dir: finished\n", snapshot(lab.out / "sweep")
    lab.config.write_text(re.sub(r"(?m)^lr:.*", "lr: [0.05, 0.03, 0.02, 0.01]", text))
    held = submit(lab, "--hold")
    assert output("squeue", "--noheader", "--array", "--format=%i").split() == [f"{held}_2", f"{held}_3"]
    lab.config.write_text(re.sub(r"(?m)^lr:.*", "lr: [0.06, 0.05, 0.03, 0.02, 0.01]", text))
    output("scontrol", "release", held)
    submit(lab, f"--dependency=afterany:{held}")
    until(queue_is_empty)
    summaries = [lab.summary(f"sweep/job_idx_{index}") for index in range(2, 5)]
    assert [(one["swept"]["lr"], one["status"], len(one["starts"])) for one in summaries] == [
        (lr, "finished", 1) for lr in (0.05, 0.02, 0.06)
    ]
    assert snapshot(lab.out / "sweep").items() >= before.items()


def test_a_study_runs_in_rounds_and_survives_kills(lab):
    lab.write_config(exp_name="s", steps_budget=4)
    study = ["compare", "--config", lab.config, "--idea=optim=muon", "--sizes=1", "--seeds=2", "--tune=", "--json"]

    def compare(*arguments):
        result = call(ROOT, *study, *arguments, warm=True, cwd=lab.root)
        assert result.returncode == 0, result.stderr
        return result

    def finished():
        summaries = lab.out.glob("s/*/*/summary.json")
        return [path.parent for path in summaries if json.loads(path.read_text())["status"] == "finished"]

    name = re.search(r"scancel (--name=\S+)\.", compare("--slurm", "--", *SMALL).stderr)[1]
    until(finished)
    output("scancel", name)
    until(queue_is_empty)
    before = {path: snapshot(path) for path in finished()}
    assert not (lab.out / "s" / "report.html").exists()

    compare("--slurm", "--", *SMALL)
    compare("--slurm", "--", *SMALL)  # This must not start a second chain of rounds.
    jobs = [line.split() for line in output("squeue", "--noheader", "--format=%F %K").splitlines()]
    assert sum(task == "N/A" for _, task in jobs) == 1
    for array in {array for array, task in jobs if task != "N/A"}:
        output("scancel", "--signal=KILL", "--full", array)  # The next round starts these runs again.
    until(queue_is_empty, 900)

    assert "optim=muon is " in (lab.out / "s" / "compare.log").read_text()
    assert before == {path: snapshot(path) for path in before}
    (on_slurm,) = json.loads(compare("--slurm").stdout)["comparisons"]
    (here,) = json.loads(compare("exp_name=here").stdout)["comparisons"]
    assert (on_slurm["best"], on_slurm["verdict"]) == (here["best"], here["verdict"])
    assert on_slurm["gap"] == pytest.approx(here["gap"], abs=1e-3)
