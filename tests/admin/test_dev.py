import os
import re
import shlex
import signal
import socket

import pytest

from kerolox.admin.cli.dev import write_sample_if_missing
from kerolox.node.config.loader import load_config
from tests.admin.shell import ROOT, TIMEOUT_S, error_line, is_running, wait_for


def start_dev(shell):
    shell.write_sample()
    dev = shell.start("dev")
    dev.expect("Stop +Ctrl-C")
    pids = {name: int(pid) for name, pid in re.findall(r"Node (\w) +process (\d+)", dev.output)}
    assert list(pids) == ["a", "b", "c"]
    return dev, pids


def test_its_own_instructions_lead_through_a_failover_and_back(shell):
    dev, pids = start_dev(shell)

    def follow(pattern):
        return shlex.split(dev.expect(pattern)[1])

    master = dev.expect(r"^dev \| .* is ready, and (\w) is master of broker-a")[1]
    dev.expect("on every in-sync replica, and on at least 2 of 3")
    assert shell.start(program=follow(r"Try +(.*)")).process.wait(TIMEOUT_S) == 0

    assert follow(r"Kill the master +(.*)") == ["kill", "-9", str(pids[master])]
    os.kill(pids[master], signal.SIGKILL)
    dev.expect(f"Node {master} was killed")
    successor = dev.expect(r"Failover: (\w) is now master of broker-a\. Why: \w")[1]
    assert successor != master
    shell.output("send", "orders", "again")
    assert sorted(shell.output("tail", "orders", "--from", "earliest", "--count", "2").split()) == [
        "again",
        "hello",
    ]

    status = shell.output("cluster", "status")
    assert "is degraded" in status
    assert f"- {master} is down" in status
    assert re.search(rf"^{successor} +broker-a +master +yes", status, re.M)

    dev.expect(f"The cluster is degraded: .*{master} is down")
    returned = shell.start(program=follow(r"Bring it back +(.*)"))
    dev.expect("The cluster is healthy")
    assert returned.stop() == 0

    assert dev.stop() == 0
    assert not any(map(is_running, pids.values()))
    assert all(re.match(r"(dev|[abc]  ) \| ", line) for line in dev.output.splitlines())


def test_ctrl_c_stops_every_node_even_a_frozen_one(shell):
    dev, pids = start_dev(shell)
    os.kill(pids["b"], signal.SIGSTOP)
    os.killpg(dev.process.pid, signal.SIGINT)  # As a terminal does.
    assert dev.process.wait(TIMEOUT_S) == 0, dev.output
    assert not any(map(is_running, pids.values()))
    assert "Traceback" not in dev.output


def test_no_node_outlives_a_killed_dev(shell):
    dev, pids = start_dev(shell)
    dev.stop(signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, pids.values())))


@pytest.mark.parametrize("listener", ["client", "admin"])
def test_a_node_that_cannot_start_ends_the_others(shell, listener):
    shell.write_sample()
    address = getattr(load_config(shell.folder / "cluster.toml").nodes["b"], listener)
    with socket.create_server(address):
        dev = shell.start("dev")
        assert dev.process.wait(TIMEOUT_S) == 1
    dev.expect(rf"^b   \| Error: .*{address}")
    assert dev.output.splitlines()[-1].startswith("Error: node b could not start")
    with pytest.raises(ProcessLookupError):
        os.killpg(dev.process.pid, 0)


def test_a_file_that_was_named_is_never_invented(shell):
    assert "mine.toml: No such file" in error_line(shell.run("dev", "--config", "mine.toml"))
    assert list(shell.folder.iterdir()) == []


def test_a_folder_without_a_file_gets_the_sample_and_one_with_a_file_keeps_it(tmp_path):
    file = write_sample_if_missing(tmp_path / "cluster.toml")
    assert file.read_bytes() == (ROOT / "cluster.toml").read_bytes()
    file.write_text("mine")
    assert write_sample_if_missing(file).read_text() == "mine"
