"""A process that imports train.py once, and then forks a copy of itself for each job.

Importing torch takes longer than a small job does. This process never loads a plugin, a model or CUDA, so each job
starts as it would under `python train.py`. It is run as `python worker.py PATH/TO/train.py`, reads one JSON line for
each job from stdin, and answers with the job's exit code on stdout.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import sys

# Every job imports these sooner or later: the first with its optimizer, and the others for its plot.
LATE_IMPORTS = ("torch._dynamo", "matplotlib.figure", "matplotlib.backends.backend_agg")
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def serve(script: str) -> None:
    sys.path[0] = os.path.dirname(script)
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever an import prints must not be read as an answer.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the sweep, which stops its workers with SIGTERM.
    if sys.platform == "linux":  # On macOS, forking is unsafe once system libraries are loaded.
        import_in_advance(script)

    for line in sys.stdin:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Until both processes have set their handlers.
        pid = os.fork()
        if pid == 0:
            os.close(answers)
            become_job(script, **json.loads(line))
        code = wait_for_job(pid)
        with contextlib.suppress(BrokenPipeError):  # The sweep was killed, and this loop is about to end.
            os.write(answers, f"{code}\n".encode())


def import_in_advance(script: str) -> None:
    # Without this, a library that asks whether there is a GPU initializes CUDA, which a forked job then can't use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gc.disable()
    with contextlib.suppress(Exception):  # The job will meet the same error, and report it in its own log.
        runpy.run_path(script)
        for module in LATE_IMPORTS:
            importlib.import_module(module)
    gc.freeze()  # A collection in the job would write to every page of memory, and so copy it.
    gc.enable()
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]


def become_job(script: str, arguments: list[str], log: str) -> None:
    with open(os.devnull) as nothing, open(log, "ab") as output:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")
    sys.exit(0)


def wait_for_job(pid: int) -> int:
    """Wait for the job's exit code. A SIGTERM is passed on to the job, which saves and stops."""
    signal.signal(signal.SIGTERM, lambda *_: os.kill(pid, signal.SIGTERM))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    _, status = os.waitpid(pid, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    serve(sys.argv[1])
