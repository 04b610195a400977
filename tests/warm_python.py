"""A stand-in for `python` that starts at once, because importing torch takes longer than most tests' runs.

`serve SOCKET` imports the slow libraries, though nothing of kilnlm, and waits. `call SOCKET ARGUMENTS...` has that
process fork a child, which takes over the caller's streams, folder and environment and does what `python ARGUMENTS...`
would do. The child's sys.executable is the stand-in, so torchrun's workers start in the same way.
"""

import json
import os
import signal
import socket
import sys


def call(address, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        replies = connection.makefile()
        pid = int(replies.readline())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, _: os.kill(pid, number))
        code = replies.readline()
        if not code:  # The child was killed.
            os.kill(os.getpid(), signal.SIGKILL)
        sys.exit(int(code))


def serve(address):
    import gc

    import matplotlib.pyplot  # noqa: F401
    import torch._dynamo  # noqa: F401

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen(64)
        print("ready", flush=True)
        while True:
            connection, _ = server.accept()
            if os.fork() == 0:
                answer(connection)
            connection.close()


def answer(connection):
    import atexit
    import traceback

    code = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
            os.dup2(stream, number)
            os.close(stream)
        arguments, folder, environment = json.loads(connection.makefile().readline())
        connection.sendall(b"%d\n" % os.getpid())
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        sys.executable = environment["WARM_PYTHON"]
        sys.path[:1] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
        if "OMP_NUM_THREADS" in environment:
            sys.modules["torch"].set_num_threads(int(environment["OMP_NUM_THREADS"]))
        interpret(arguments)
        code = 0
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
        else:
            code = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            atexit._run_exitfuncs()
            for stream in (sys.stdout, sys.stderr):
                if not stream.closed:
                    stream.flush()
            connection.sendall(b"%d\n" % code)
        finally:
            os._exit(0)


def interpret(arguments):
    import runpy

    if arguments[0] == "-u":
        arguments = arguments[1:]
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", source, *rest]:
            sys.argv = ["-c", *rest]
            exec(source, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv = arguments
            sys.path[0] = os.path.dirname(os.path.abspath(script))
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    {"call": call, "serve": serve}[sys.argv[1]](*sys.argv[2:])
