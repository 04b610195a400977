"""Run a sweep's jobs on this machine: one on each GPU, or else one on each core."""

import json
import os
import selectors
import signal
import subprocess
import sys
from pathlib import Path
from typing import Generic, Self, TypeVar

from kilnlm.cli import usable_cores
from kilnlm.experiment.run_files import read_summary, run_path
from kilnlm.experiment.status import failure_cause, is_running, recorded_cause
from kilnlm.files import ROOT
from kilnlm.messages import RunError, notice
from kilnlm.settings.keys import Settings
from kilnlm.sweeps.jobs import job_arguments

REFUSED = 2  # The exit code of a job that raised a UserError.
Name = TypeVar("Name")  # Whatever the caller knows a job by.


def run_locally(jobs: dict[int, Settings], frozen: Path) -> None:
    """Run these jobs of a frozen sweep file. A job that fails doesn't stop the others."""
    waiting, failed = list(jobs), []
    with Workers[int](worker_environments(list(jobs.values()))) as workers:
        while waiting or workers.running:
            if waiting and workers.has_room:
                number = waiting.pop(0)
                if _is_taken(run_path(jobs[number])):
                    notice(f"job {number} is skipped: another process has taken it")
                else:
                    workers.start(number, number, frozen)
                continue
            number, code = workers.wait()
            path = run_path(jobs[number])
            if code == 0:
                notice(f"job {number} {(read_summary(path) or {}).get('status')}")
            elif lost_race(path, code):
                notice(f"job {number} is skipped: another process has taken it")
            else:
                failed.append(number)
                notice(f"job {number} failed with exit code {code}: {error_of(path, log_path(number, frozen))}")
    if failed:
        raise RunError(f"{len(failed)} of {len(jobs)} job(s) failed: {', '.join(map(str, sorted(failed)))}")


def worker_environments(jobs: list[Settings]) -> list[dict[str, str]]:
    """Return the environment variables of each worker. There are no more workers than jobs."""
    gpus = _visible_gpus() if any(cfg.device in ("auto", "cuda") for cfg in jobs) else []
    count = min(len(gpus) or usable_cores(), len(jobs))
    threads = {"OMP_NUM_THREADS": str(max(usable_cores() // count, 1))}
    if not gpus:
        return [threads] * count
    return [threads | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus[:count]]


def _visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


class Workers(Generic[Name]):
    """One process of worker.py for each environment. On leaving the `with` block, running jobs save and stop."""

    def __init__(self, environments: list[dict[str, str]]) -> None:
        self._unused = list(environments)  # A worker is started only when a job needs it.
        self._idle: list[subprocess.Popen[bytes]] = []
        self._selector = selectors.DefaultSelector()
        self.running: dict[Name, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self._previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._previous_handler)
        workers = [*self.running.values(), *self._idle]
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.communicate()
        self._selector.close()

    @property
    def has_room(self) -> bool:
        return bool(self._idle or self._unused)

    def start(self, name: Name, number: int, frozen: Path) -> None:
        worker = self._idle.pop() if self._idle else _start_worker(self._unused.pop(0))
        assert worker.stdin and worker.stdout
        self.running[name] = worker
        self._selector.register(worker.stdout, selectors.EVENT_READ, name)
        job = {"arguments": [f"--job_idx={number}", *job_arguments(frozen)], "log": str(log_path(number, frozen))}
        worker.stdin.write(json.dumps(job).encode() + b"\n")
        worker.stdin.flush()

    def wait(self) -> tuple[Name, int]:
        """Wait until a job ends, and return its name and its exit code."""
        ready, _ = self._selector.select()[0]
        name, worker = ready.data, self.running[ready.data]
        assert worker.stdout
        answer = worker.stdout.readline()
        if not answer:
            raise RunError(f"the process that starts jobs ended with exit code {worker.wait()}")
        self._selector.unregister(worker.stdout)
        self._idle.append(self.running.pop(name))
        return name, int(answer)


def _start_worker(environment: dict[str, str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, str(Path(__file__).with_name("worker.py")), str(ROOT / "train.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment)


def log_path(number: int, frozen: Path) -> Path:
    return frozen.with_name(f"job_{number}.log")


def _is_taken(run: Path) -> bool:
    """Whether another sweep has taken a job since this one was planned.

    A finished job doesn't count, because it may be due for a longer budget. Starting it again does no harm.
    """
    return is_running(run) or (read_summary(run) or {}).get("status") == "diverged"


def lost_race(run: Path, code: int) -> bool:
    """Whether a job was refused only because another process started it at the same moment."""
    if code != REFUSED:
        return False
    has_ended_well = (read_summary(run) or {}).get("status") in ("finished", "stopped") and not recorded_cause(run)
    return has_ended_well or _is_taken(run)


def error_of(run: Path, log: Path) -> str:
    """Say in one line why a job failed. One that was refused before it could record a cause has only its log."""
    lines = log.read_text(errors="replace").strip().splitlines()
    errors = [line for line in lines[-2:] if line.startswith("error: ")]
    return "".join(errors) or failure_cause(run, read_summary(run)) or "".join(lines[-1:])
