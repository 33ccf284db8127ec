"""Signals to a server whose processes are scripts."""

import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.servers import wait_until

SERVER = """
import subprocess, sys, time
from tailrace.serve.supervisor import supervise

def server():
    helper = subprocess.Popen(["sleep", "100"], process_group=0)
    plain = subprocess.Popen(["sleep", "100"])
    try:
        print(helper.pid, flush=True)
        time.sleep(100)
    except KeyboardInterrupt:
        print("draining", plain.poll(), flush=True)
        time.sleep(float(sys.argv[1]))
        print("drained", flush=True)

sys.exit(supervise(server))
"""

STUCK_SERVER = """
import subprocess, sys
from tailrace.serve.supervisor import nothing_to_drain, supervise

def server():
    with nothing_to_drain():
        # The helper speaks once the loop below runs. That is C, which takes no KeyboardInterrupt.
        subprocess.Popen(["sh", "-c", "sleep 0.2; echo $$; exec sleep 100"])
        sum(range(10**15))

sys.exit(supervise(server))
"""


def start(drain_seconds, code=SERVER):
    command = [sys.executable, "-c", code, str(drain_seconds)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    return process, psutil.Process(int(process.stdout.readline()))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_group_reaches_only_the_server(number):
    process, helper = start(drain_seconds=0)
    os.killpg(process.pid, number)
    assert process.communicate() == ("draining None\ndrained\n", None)
    assert process.returncode == 0
    assert is_gone(helper)


def test_a_second_signal_stops_it_at_once():
    process, helper = start(drain_seconds=100)
    process.terminate()
    assert process.stdout.readline() == "draining None\n"
    time.sleep(0.5)  # A signal that comes sooner is taken for a launcher's copy of the first.
    process.terminate()
    assert process.communicate() == ("", None)
    assert process.returncode == 137
    assert is_gone(helper)


def test_one_signal_ends_a_stuck_start():
    process, helper = start(drain_seconds=0, code=STUCK_SERVER)
    process.terminate()
    try:
        assert process.wait(60) == 0
    finally:
        process.terminate()
        process.communicate()
    assert is_gone(helper)


def test_nothing_outlives_a_kill():
    process, helper = start(drain_seconds=100)
    process.kill()
    assert process.communicate() == ("", None)
    wait_until(lambda: is_gone(helper), 10)


def test_the_server_ends_with_its_raylet(tmp_path):
    raylet = tmp_path / "raylet"
    raylet.symlink_to(shutil.which("sleep"))
    code = SERVER.replace('["sleep", "100"], process_group=0', f"[{str(raylet)!r}, '0.5']")
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1
    assert "raylet has died" in done.stderr
