"""The unit in deploy/, and what a node tells systemd."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.support import need
from tests.operations.guide import follow, under_load

UNIT = Path(__file__).parents[2] / "deploy" / "kerolox@.service"
PROGRAM = "/opt/kerolox/bin/kerolox"


@pytest.fixture
def analyze():
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze: apt-get install systemd")
    return lambda *arguments: subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)


def installed(folder, *edit):
    """The unit, with the program where it is on this machine."""
    text = UNIT.read_text().replace(PROGRAM, str(Path(sys.executable).with_name("kerolox")))
    (folder / UNIT.name).write_text(text.replace(*edit) if edit else text)
    return folder / UNIT.name


def test_the_unit_is_valid_and_a_misspelt_one_is_not(analyze, tmp_path):
    verified = analyze("verify", "--recursive-errors=no", installed(tmp_path))
    assert (verified.returncode, verified.stderr) == (0, "")
    assert analyze("verify", "--recursive-errors=no", installed(tmp_path, "Type=", "Typ=")).returncode


def test_the_unit_is_hardened(analyze, tmp_path):
    rated = analyze("security", "--offline=yes", "--threshold=20", installed(tmp_path))
    assert rated.returncode == 0, rated.stdout + rated.stderr


def test_the_guides_steps_run(make_kerolox_cluster):
    cluster = make_kerolox_cluster(1, start=False)
    paths = {"/etc/kerolox/cluster.toml": cluster["a"].config_path}
    assert "healthy" in follow(cluster, "Run under systemd", paths=paths)


@pytest.mark.parametrize("kind", ["file", "abstract"])
def test_a_node_is_ready_once_it_listens_and_says_whether_it_serves(make_kerolox_cluster, tmp_path, kind):
    def hear(line):
        while line not in (lines := systemd.recv(4096).decode().split("\n")):
            pass
        return lines

    path = str(tmp_path / "n") if kind == "file" else f"@kerolox-test-{os.getpid()}"
    cluster = make_kerolox_cluster(2, start=False)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path.replace("@", "\0"))
        systemd.settimeout(30)
        cluster["a"].env["NOTIFY_SOCKET"] = path
        cluster.start("a", wait=False)
        assert hear("READY=1")[0].startswith("STATUS=Not serving: ")
        assert cluster["a"].get("/v1/cluster")[0] == 200
        cluster.start("b")
        hear("STATUS=Serving")
        assert cluster.stop("a") == 0
        hear("STOPPING=1")


def test_a_socket_that_is_gone_costs_one_warning(make_kerolox_cluster, tmp_path):
    cluster = make_kerolox_cluster(1, start=False)
    cluster["a"].env["NOTIFY_SOCKET"] = str(tmp_path / "gone")
    cluster.start()
    cluster.wait_until_ready()
    assert cluster.stop("a") == 0
    assert cluster["a"].log().count("Cannot notify systemd") == 1


@pytest.mark.soak
def test_a_node_makes_no_system_call_that_the_unit_forbids(analyze, make_kerolox_cluster, tmp_path):
    def calls_in(group):
        lines = [line.strip() for line in analyze("syscall-filter", group).stdout.splitlines()[1:]]
        names = [line for line in lines if line and not line.startswith("#")]
        return set().union(*(calls_in(name) if name.startswith("@") else {name} for name in names))

    need("disk")
    cluster, trace = make_kerolox_cluster(start=False), tmp_path / "trace"
    cluster["a"].wrapper = ["strace", "-D", "-f", "-qq", "-o", str(trace)]
    cluster.start()
    cluster.wait_until_in_sync()
    with under_load(cluster):
        pass
    assert cluster.stop("a") == 0
    made = set(re.findall(r"^\d+ +(\w+)\(", trace.read_text(), re.MULTILINE))
    assert {"fdatasync", "io_submit"} <= made
    assert "SystemCallFilter=@system-service mincore\nSystemCallFilter=~@privileged\n" in UNIT.read_text()
    assert made - ({*calls_in("@system-service"), "mincore"} - calls_in("@privileged")) == set()
