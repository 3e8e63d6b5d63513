import asyncio

from kerolox.node.cluster.router import Origin
from kerolox.node.operations.requests import Seek
from kerolox.protocol.codes import ResponseCode
from tests.node.in_process import running
from tests.node.wire import eventually


async def test_a_master_that_is_taking_over_does_not_act_on_a_seek_that_its_tail_replaces(tmp_path):
    async with running(tmp_path, "abc") as cluster:
        master, heir, slow = await cluster.roles()
        wire = await cluster.wire(heir)
        for _ in range(3):
            await wire.stored("t")
        await wire.commit("t", 3)
        await cluster.nodes[heir].ask(Seek(group="g", topic="t", queue=0, to=2))
        await eventually(lambda: cluster.store(heir).dispatched == cluster.store(master).log_end)

        cluster.disks[slow].gate.clear()
        second = asyncio.create_task(cluster.nodes[heir].ask(Seek(group="g", topic="t", queue=0, to=1)))
        await eventually(lambda: cluster.store(heir).log_end > cluster.store(heir).dispatched)
        await cluster.kill(master)
        await asyncio.gather(second, return_exceptions=True)
        router = cluster.nodes[heir].member.router
        await eventually(lambda: router.broker)
        pull = asyncio.create_task(wire.pull("t", 2))
        await eventually(
            lambda: pull.done() or any(each.held for each in router.channels if each.origin is Origin.CLIENT)
        )
        cluster.disks[slow].gate.set()

        response = await pull
        assert (response.code, response.fields["nextBeginOffset"]) == (ResponseCode.PULL_OFFSET_MOVED, "1")
