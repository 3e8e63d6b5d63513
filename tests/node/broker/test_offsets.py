"""No commit puts a group beyond what its queue has been given."""

import pytest

from kerolox.protocol.codes import PULL_COMMITS, RequestCode
from kerolox.protocol.frames import ONE_WAY
from tests.node.wire import command


async def commit_one_way(wire, offset):
    fields = {"consumerGroup": "g", "topic": "t", "queueId": 0, "commitOffset": offset}
    request = command(RequestCode.UPDATE_CONSUMER_OFFSET, **fields)
    request.flag = ONE_WAY
    wire.connection._write(request.encode())


async def commit_with_a_pull(wire, offset):
    assert (await wire.pull("t", 1, sysFlag=PULL_COMMITS, commitOffset=offset)).code == 0


@pytest.mark.parametrize("commit", [commit_one_way, commit_with_a_pull])
async def test_a_commit_that_nobody_waits_for_is_dropped_if_it_lies_beyond_the_end(wire, commit):
    await wire.send_batch("t", [(b"x", {})] * 3)
    for offset, place in ((4, None), (1, 1), (4, 1), (3, 3)):
        await commit(wire, offset)
        assert await wire.committed("t") == place


async def test_a_commit_beyond_the_end_is_refused_and_the_group_keeps_its_place(wire):
    await wire.send_batch("t", [(b"x", {})] * 3)
    await wire.commit("t", 1)
    refused = await wire.commit("t", 4)
    assert (refused.code, refused.fields.get("error")) == (16, "offset_beyond_end")
    assert await wire.committed("t") == 1
    assert (await wire.commit("t", 3)).code == 0


async def test_a_master_in_doubt_neither_takes_nor_condemns_such_a_commit(lone, wire, monkeypatch):
    await wire.stored("t")
    monkeypatch.setattr(lone.nodes["a"].member.mastership.master.tracker, "absent", lambda: ["b is silent"])
    assert (await wire.commit("t", 2)).fields["error"] == "master_in_doubt"
    assert await wire.committed("t") is None
