"""A process that imports train.py once, and then forks a copy of itself for each job.

Importing torch takes longer than a small job does. This process never loads a plugin, a model or CUDA, so each job
starts as it would under `python train.py`. It is run as `python worker.py PATH/TO/train.py`.

It first prints each GPU's memory. Then it answers each line of JSON on stdin with one on stdout. A job is started,
and answered with its process id. `null` waits until any job ends, and is answered with that id and the exit code.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import sys
from pathlib import Path

# Every job imports these sooner or later: to build its optimizer, and to find its number.
LATE_IMPORTS = ("torch._dynamo", "kilnlm.jobs.choosing")
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def serve(script: str) -> None:
    sys.path[0] = os.path.dirname(script)
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever an import prints must not be read as an answer.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the sweep, which stops this process with SIGTERM.
    if sys.platform == "linux":  # On macOS, forking is unsafe once system libraries are loaded.
        import_in_advance(script)
    answer_with_gpus(answers)

    running: set[int] = set()
    signal.signal(signal.SIGTERM, lambda *_: stop_jobs_and_exit(running))
    for job in map(json.loads, sys.stdin):
        if job is None:
            pid, status = os.wait()
            running.remove(pid)
            answer(answers, [pid, os.waitstatus_to_exitcode(status)])
            continue
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Until the job is in `running`, with its own handlers.
        pid = os.fork()
        if pid == 0:
            os.close(answers)
            become_job(script, **job)
        running.add(pid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        answer(answers, pid)


def answer(answers: int, value: object) -> None:
    with contextlib.suppress(BrokenPipeError):  # The sweep was killed, so stdin is about to end.
        os.write(answers, f"{json.dumps(value)}\n".encode())


def import_in_advance(script: str) -> None:
    # Without this, a library that asks whether there is a GPU initializes CUDA, which a forked job then can't use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gc.disable()
    with contextlib.suppress(Exception):  # The job will meet the same error, and report it in its own log.
        runpy.run_path(script)
        for module in LATE_IMPORTS:
            importlib.import_module(module)
        fill_caches()
    gc.freeze()  # A collection in the job would write to every page of memory, and so copy it.
    gc.enable()
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    skip_library_destructors()


def fill_caches() -> None:
    """Do once what every job would do for itself: checksum the code, build validators and load fonts."""
    from kilnlm import config, files, log, run_folder, settings, source_code

    source_code.kilnlm_checksum()
    config.convert({name: key.default for name, key in settings.KEYS.items()})
    settings.Settings.model_rebuild()
    files.validator(run_folder.Checkpoint)
    log.plot_losses([{"step": 1, "train/loss": 1.0}], "", Path(os.devnull))


def skip_library_destructors() -> None:
    """At exit, the C++ libraries loaded so far would take their tables apart, which is a tenth of a small job's time.

    Exit handlers run newest first. So Python still shuts down as usual, and so does whatever a job loads later.
    """
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    libc.__cxa_atexit(libc.fflush, None, None)


def answer_with_gpus(answers: int) -> None:
    """A copy of this process asks, because asking initializes CUDA."""
    pid = os.fork()
    if pid == 0:
        import torch

        memories = [0] * torch.cuda.device_count()
        with contextlib.suppress(RuntimeError):  # If CUDA can't start, a job that needs it says so in its own log.
            memories = [torch.cuda.get_device_properties(index).total_memory for index in range(len(memories))]
        answer(answers, memories)
        os._exit(0)
    if os.waitpid(pid, 0)[1]:
        sys.exit(1)


def become_job(script: str, arguments: list[str], log: str, environment: dict[str, str]) -> None:
    with open(os.devnull) as nothing, open(log, "ab") as output:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.environ.update(environment)
    import torch

    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))  # torch read that variable when it was imported.
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")
    sys.exit(0)


def stop_jobs_and_exit(running: set[int]) -> None:
    """On SIGTERM each job saves and stops. One of them may have been waited for just before this was called."""
    for pid in running:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    for pid in running:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
    os._exit(0)


if __name__ == "__main__":
    serve(sys.argv[1])
