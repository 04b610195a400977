"""Run a sweep's jobs on this machine: one on each GPU, or else one on each core."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from kilnlm.files import ROOT
from kilnlm.isolation import usable_cores
from kilnlm.messages import RunError, notice
from kilnlm.run_folder import failure_cause, is_running, read_summary, recorded_cause, run_path
from kilnlm.settings import Settings
from kilnlm.sweeps.jobs import job_arguments

REFUSED = 2  # The exit code of a job that raised a UserError.
Name = TypeVar("Name")  # Whatever the caller knows a job by.


def run_locally(jobs: dict[int, Settings], frozen: Path) -> None:
    """Run these jobs of a frozen sweep file. A job that fails doesn't stop the others."""
    waiting, failed = list(jobs), []
    with JobPool[int](list(jobs.values())) as pool:
        while waiting or pool.running:
            if waiting and pool.has_room:
                number = waiting.pop(0)
                if _is_taken(run_path(jobs[number])):
                    notice(f"job {number} is skipped: another process has taken it")
                else:
                    pool.start(number, number, frozen)
                continue
            number, code = pool.wait()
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


def job_environments(jobs: list[Settings], n_gpus: int) -> list[dict[str, str]]:
    """Return the environment variables for each of the jobs that can run at once."""
    gpus = []
    if any(cfg.device in ("auto", "cuda") for cfg in jobs):
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(n_gpus)))).split(",")[:n_gpus]
    count = min(len(gpus) or usable_cores(), len(jobs))
    threads = {"OMP_NUM_THREADS": str(max(usable_cores() // count, 1))}
    if not gpus:
        return [threads] * count
    return [threads | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus[:count]]


class JobPool(Generic[Name]):
    """Runs jobs through worker.py. On leaving the `with` block, those that are running save and stop."""

    def __init__(self, most_at_once: list[Settings]) -> None:
        self._most_at_once = most_at_once
        self._worker: subprocess.Popen[bytes] | None = None  # It is started only when a job needs it.
        self._free: list[dict[str, str]] = []  # the environments that no job has
        self._taken: dict[int, tuple[Name, dict[str, str]]] = {}  # each job's name and environment, by process id

    def __enter__(self) -> Self:
        self._previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._previous_handler)
        if self._worker:
            self._worker.terminate()
            self._worker.communicate()

    @property
    def running(self) -> list[Name]:
        return [name for name, _ in self._taken.values()]

    @property
    def has_room(self) -> bool:
        return self._worker is None or bool(self._free)

    def start(self, name: Name, number: int, frozen: Path) -> None:
        if self._worker is None:
            self._worker = _start_worker()
            self._free = job_environments(self._most_at_once, n_gpus=self._read_answer())
        environment = self._free.pop(0)
        arguments = [f"--job_idx={number}", *job_arguments(frozen)]
        pid = self._ask({"arguments": arguments, "log": str(log_path(number, frozen)), "environment": environment})
        self._taken[pid] = name, environment

    def wait(self) -> tuple[Name, int]:
        """Wait until a job ends, and return its name and its exit code."""
        pid, code = self._ask(None)
        name, environment = self._taken.pop(pid)
        self._free.append(environment)
        return name, code

    def _ask(self, request: object) -> Any:
        assert self._worker and self._worker.stdin
        with contextlib.suppress(BrokenPipeError):  # If the worker has ended, reading its answer says so.
            self._worker.stdin.write(json.dumps(request).encode() + b"\n")
            self._worker.stdin.flush()
        return self._read_answer()

    def _read_answer(self) -> Any:
        assert self._worker and self._worker.stdout
        answer = self._worker.stdout.readline()
        if not answer:
            raise RunError(f"the process that starts jobs ended with exit code {self._worker.wait()}")
        return json.loads(answer)


def _start_worker() -> subprocess.Popen[bytes]:
    command = [sys.executable, str(Path(__file__).with_name("worker.py")), str(ROOT / "train.py")]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # A pool of threads would not survive a fork.
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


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
