"""One writer for a folder, whatever locks its mount has."""

import errno
import fcntl
import os
import subprocess
import sys
import threading
import time

import pytest
from helpers import ROOT, call

from kilnlm import locks
from kilnlm.locks import Lock, is_locked
from kilnlm.messages import UserError

HOLDER = """
import pathlib, socket, sys
from kilnlm import locks
locks.TOUCH_SECONDS, locks._take = 0.05, lambda file: True
if sys.argv[2] == "elsewhere":
    socket.gethostname = lambda: "another.node"
lock = locks.Lock(pathlib.Path(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(params=["local to a node", "absent"])
def weak_locks(request, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(locks, "TOUCH_SECONDS", 0.05)
    if request.param == "absent":
        monkeypatch.setattr(fcntl, "fcntl", fail)
        monkeypatch.setattr(fcntl, "flock", fail)
    else:
        monkeypatch.setattr(locks, "_take", lambda file: True)


@pytest.mark.skipif(sys.platform != "linux", reason="OFD locks are Linux's")
def test_the_lock_is_one_that_a_cluster_file_system_shares(tmp_path):
    posix = f"import fcntl; fcntl.lockf(open({str(tmp_path / locks.LOCK)!r}, 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with Lock(tmp_path):
        assert is_locked(tmp_path) and is_locked(tmp_path)  # Looking closes a handle, and must not free it.
        assert call("-c", posix).returncode
    assert not is_locked(tmp_path) and not call("-c", posix).returncode
    assert os.listdir(tmp_path) == [locks.LOCK]


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_twin_is_refused_without_shared_locks_and_a_dead_job_blocks_nothing(tmp_path, monkeypatch, weak_locks, where):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path, where], cwd=ROOT, **pipes) as holder:
        holder.stdout.readline()
        assert is_locked(tmp_path)
        with pytest.raises(UserError, match="in use"):
            Lock(tmp_path)
        holder.kill()
    if where == "elsewhere":  # There a death shows only when the claim goes stale.
        assert is_locked(tmp_path)
        monkeypatch.setattr(locks, "STALE_SECONDS", 0.2)
    Lock(tmp_path).close()
    assert not is_locked(tmp_path)


def test_writers_that_wait_take_turns(tmp_path, weak_locks):
    inside, counts = [], []

    def write():
        with Lock(tmp_path, wait=True):
            inside.append(1)
            time.sleep(0.02)
            counts.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=write) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counts == [1] * 4


def test_a_writer_whose_claim_was_taken_over_knows_it(tmp_path):
    with Lock(tmp_path) as lock:
        assert lock.folder() == tmp_path
        (claim,) = tmp_path.glob(".lock.*")
        claim.unlink()
        assert lock.folder() is None
