"""A stand-in for `python` that starts at once, because importing torch takes longer than most tests' runs.

`serve SOCKET [MODULE...]` imports the slow libraries, though nothing of kilnlm, and waits. `call SOCKET ARGUMENTS...`
has that process fork a child, which takes over the caller's streams, folder and environment and does what
`python ARGUMENTS...` would do. The child's sys.executable is the stand-in, so torchrun's workers start in the same way.

The child gets the caller's signals and dies with it, but has another parent. So a test of how signals travel through
a tree of processes needs the real Python.
"""

import json
import os
import signal
import socket
import sys

LIBRARIES = ["torch._inductor.compile_fx", "torch._inductor.codegen.cpp", "torch.distributed.run", "pydantic.main"]
LIBRARIES += ["matplotlib.pyplot", "matplotlib.backends.backend_agg"]


def call(address, *arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        replies = connection.makefile()
        pid = int(replies.readline())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: os.kill(pid, number))
        code = replies.readline()
        if not code:  # The child was killed.
            os.kill(os.getpid(), signal.SIGKILL)
        sys.exit(int(code))


def serve(address, *modules):
    import gc
    import importlib

    gc.disable()
    for module in (*LIBRARIES, *modules):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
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
    import threading
    import traceback

    code, pid = 1, os.getpid()
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
            os.dup2(stream, number)
            os.close(stream)
        arguments, folder, environment = json.loads(connection.makefile().readline())
        connection.sendall(b"%d\n" % pid)
        threading.Thread(target=die_with_caller, args=[connection], daemon=True).start()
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
            if os.getpid() == pid:  # A process that the program has forked, such as a sweep's job, also ends here.
                connection.sendall(b"%d\n" % code)
        finally:
            os._exit(code)


def die_with_caller(connection):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are for the program's own thread.
    try:
        connection.recv(1)
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def interpret(arguments):
    import runpy

    match arguments:
        case ["-u", *rest]:
            interpret(rest)
        case ["-P", *rest]:
            del sys.path[0]
            interpret(rest)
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
