"""Call a function in a process that has one set of plugins and no other, so that no plugin's patch can reach it."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import cloudpickle

from kilnlm import plugins, source_code
from kilnlm.files import PACKAGE
from kilnlm.messages import RunError, UserError, collect_notices, first_line, notice

T = TypeVar("T")
STARTED = time.time()
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)
# multiprocessing's own children would run the user's script again, unless it guards its top level.
SERVE = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from kilnlm.isolation import serve; serve()"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_only(labels: tuple[str, ...]) -> bool:
    """Whether this process has imported these plugins, and no others."""
    return tuple(plugins.IMPORTED) == labels


def has_edited_code() -> bool:
    """Whether kilnlm, or a module of the user's that this process has imported, has been saved since it started."""
    paths = [*source_code.training_files(), *source_code.users_modules().values()]
    return any(path.exists() and path.stat().st_mtime > STARTED for path in paths)


def with_plugins(labels: tuple[str, ...], function: Callable[..., T], *arguments: Any) -> T:
    """Call a function that needs these plugins: here if possible, and otherwise in a child that stays for more."""
    if has_only(labels):
        return function(*arguments)
    result, notes = _child_with(labels, os.getcwd()).call(_load_and_call, labels, function, *arguments)
    for note in notes:
        notice(note)
    return result


@functools.cache
def _child_with(labels: tuple[str, ...], folder: str) -> "Child":
    return Child()


def _load_and_call(labels: tuple[str, ...], function: Callable[..., T], *arguments: Any) -> tuple[T, list[str]]:
    plugins.load_plugins(labels)
    with collect_notices() as notes:
        return function(*arguments), notes


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a child that has imported no plugin, and ends afterwards."""
    with contextlib.closing(Child()) as child:
        return child.call(function, *arguments)


class Child:
    """A new Python process. It gets the parts that a script or a notebook has registered, but no plugin's."""

    def __init__(self, with_script: bool = True) -> None:
        self._with_script = with_script
        self._connection, theirs = Pipe()
        path = [entry for entry in [*map(str, sys.path), str(PACKAGE.parent)] if entry not in plugins.ADDED_TO_PATH]
        variables = {**os.environ, **plugins.EARLIER_ENVIRONMENT}
        environment = {name: value for name, value in variables.items() if value is not None}
        # In a session of its own it gets each signal once, from `call`. A second Ctrl-C would abandon its save.
        command = [sys.executable, "-c", SERVE, json.dumps(path)]
        with theirs:
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment, start_new_session=True)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return the function's result, or raise its exception."""
        try:
            request = cloudpickle.dumps((_registered_by_script() if self._with_script else {}, function, arguments))
        except Exception as error:
            raise UserError(
                f"these plugins need a new process, and what your script has registered can't be sent there "
                f"({first_line(error)}): put that into a plugin"
            ) from None
        try:
            with self._passing_signals_on():
                self._connection.send_bytes(request)
                result, failure = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RunError(f"a child process of kilnlm ended with exit code {self.process.wait()}") from None
        if failure:
            raise failure
        return result

    def close(self) -> None:
        self._connection.close()
        self.process.wait()

    @contextlib.contextmanager
    def _passing_signals_on(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
                previous = signal.signal(number, lambda number, _: self.process.send_signal(number))
                restore.callback(signal.signal, number, previous)
            yield


def _registered_by_script() -> dict[tuple[str, Any], Any]:
    of_plugins = [id(value) for plugin in plugins.LOADED.values() for value in plugin.registered.values()]
    registry = plugins.REGISTRY.items()
    return {key: value for key, value in registry if key not in plugins.BUILT_IN and id(value) not in of_plugins}


def serve() -> None:
    """The child's side. It answers calls until its parent closes the connection, or ends."""
    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            registered, function, arguments = connection.recv()
            plugins.REGISTRY.update(registered)
            try:
                answer: tuple[Any, Any] = function(*arguments), None
            except BaseException as error:
                if not isinstance(error, UserError | RunError):
                    error.add_note(f"In a child process:\n{traceback.format_exc()}")
                answer = None, error
            connection.send_bytes(cloudpickle.dumps(answer))
