"""New replicas copy a log that is already there."""

import re
import shutil

from tests.admin.shell import Shell, wait_for
from tests.chaos.support import SMALL_SEGMENTS, in_sync, need, until
from tests.operations.guide import shell, under_load

# The lone node's own ports may be taken on this machine. Nothing else differs from `kerolox serve`.
BARE_SERVE = """
import sys
from dataclasses import replace
from kerolox.admin.cli import main
from kerolox.node.config import model as config
from kerolox.protocol.address import Address

lone = config.lone_node()
node = replace(lone.nodes["a"], client=Address.parse(sys.argv.pop()), admin=Address.parse(sys.argv.pop()))
config.lone_node = lambda: replace(lone, nodes={"a": node})
main()
"""


def fill(cluster, megabytes):
    line = f"seq -f '%0999.0f' {megabytes * 1000} | kerolox send bulk | tail -n 1"
    return shell(cluster, line).stdout.split()[0]


def test_a_bare_node_grows_to_three_with_the_empty_ones_started_first(make_kerolox_cluster, tmp_path):
    cluster = make_kerolox_cluster(start=False)
    a = cluster["a"]
    with Shell(tmp_path) as bare:
        job = bare.start("serve", a.admin, a.client, program=[bare.program[0], "-c", BARE_SERVE])
        wait_for(lambda: "Master of broker-a" in job.output, lambda: job.output)
        id = bare.output("send", "orders", "hello", "--admin", a.admin).split()[0]
        cluster.start("b", "c")
        until(
            lambda: "waiting for a" in (cluster.status("b")["controller"]["waiting_for"] or ""), "b to wait"
        )
        assert job.stop() == 0
    shutil.move(tmp_path / "data", a.data)
    cluster.start("a")
    cluster.wait_until_in_sync()
    until(lambda: cluster.status("a")["controller"]["voters"] == list("abc"), "three voters")
    cluster.kill("a")
    cluster.wait_until_ready()
    assert cluster["c"].get(f"/v1/messages/{id}")[0] == 200


def test_seeding_shows_its_progress_while_sends_go_on(make_kerolox_cluster):
    need("network")
    cluster = make_kerolox_cluster(1, settings=SMALL_SEGMENTS, proxied=True)
    fill(cluster, 12)
    with under_load(cluster) as run:
        cluster.add(start=False)
        cluster.throttle("a", "b", kilobytes_per_s=1000)
        cluster.start("b")
        until(lambda: re.search(r"Copying the log of a: \d+%", cluster["b"].log()), "progress in the log")
        run.wait_for_writes()
        assert in_sync(cluster, "a") == ["a"]
        assert 0 < cluster.status("a")["nodes"][1]["copied_percent"] < 100
        status = shell(cluster, "kerolox cluster status").stdout
        assert "COPIED" in status and "% of the log copied" in status
        cluster.heal()
        cluster.wait_until_in_sync()
        assert run.count_elections() == 0
