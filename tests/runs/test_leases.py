"""One writer for a folder, on whatever machine the other one is."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from helpers import ROOT, snapshot, wait_for

from kilnlm import files
from kilnlm.files import Lease, is_leased
from kilnlm.messages import RunError, UserError

HOLDER = """
import pathlib, socket, sys
if sys.argv[2] == "elsewhere":
    socket.gethostname = lambda: "another.node"
from kilnlm import files
files.RENEW_SECONDS, files.STALE_SECONDS = 0.05, float(sys.argv[3])
lease = files.Lease(pathlib.Path(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""
SHORT = 2.0


def hold(folder, where, stale_seconds):
    command = [sys.executable, "-c", HOLDER, folder, where, str(stale_seconds)]
    holder = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    holder.stdout.readline()
    return holder


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(files, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(files, "STALE_SECONDS", SHORT)


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_second_writer_is_refused(tmp_path, where):
    with hold(tmp_path, where, files.STALE_SECONDS):
        assert is_leased(tmp_path)
        with pytest.raises(UserError, match="in use"):
            Lease(tmp_path)


def test_a_process_that_died_on_this_machine_blocks_nothing(tmp_path):
    with hold(tmp_path, "here", files.STALE_SECONDS) as holder:
        holder.kill()
    began = time.monotonic()
    Lease(tmp_path).close()
    assert time.monotonic() - began < files.STALE_SECONDS / 2 and not is_leased(tmp_path) and not os.listdir(tmp_path)


def test_a_requeued_job_goes_on_once_the_lease_of_a_crashed_node_is_stale(lab, short_leases):
    lab.run("straight")
    lab.run(stop_at_step=5)
    with hold(lab.out / "a", "elsewhere", SHORT) as holder:
        lab.run(code=2)
        holder.kill()
    assert (lab.out / "a" / files.LEASE).exists()
    lab.run()
    lab.assert_identical("a", "straight")


def test_writers_that_wait_take_turns(tmp_path):
    inside, counts = [], []

    def write():
        with Lease(tmp_path, wait=True):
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


def test_a_writer_whose_lease_was_taken_over_knows_it_and_leaves_the_new_one(tmp_path):
    first = Lease(tmp_path)
    (tmp_path / files.LEASE).unlink()
    with Lease(tmp_path) as second:
        with pytest.raises(RunError, match="taken it over"):
            first.require()
        first.close()
        assert second.is_held()


@pytest.mark.slow
def test_a_suspended_run_that_has_lost_its_folder_saves_elsewhere_and_stops(lab, start):
    process = start(warm=False, steps_budget=10**6)
    wait_for(lambda: len(lab.metrics()) > 3, process)
    process.send_signal(signal.SIGSTOP)
    (lab.out / "a" / files.LEASE).unlink()  # As another process would, a minute later.
    with Lease(lab.out / "a"):
        before = snapshot(lab.out / "a").keys()
        process.send_signal(signal.SIGCONT)
        assert "a.rescued1" in process.communicate(timeout=60)[1]
        assert snapshot(lab.out / "a").keys() == before
    assert lab.steps("a.rescued1") == [lab.summary("a.rescued1")["step"]]
