"""Every request declares itself, and gets exactly one answer by its deadline."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from kerolox.node.broker.call import Internal, Read, Write
from kerolox.node.broker.errors import NotServed, OutcomeUnknown, Unavailable
from kerolox.node.broker.lookups import FindByOffset, Lookups
from kerolox.node.remoting.requests import CODECS, OPERATIONS
from kerolox.protocol.codes import RequestCode
from kerolox.store import Put
from tests.node.in_process import GROUP, running


class Change(Internal, Write[str]):
    pass


class Undeclared(Read[None]):
    pass


@pytest.fixture
async def serving(tmp_path, monkeypatch):
    """await serving(handlers): a lone node whose broker has these handlers too."""
    extra, init = {}, Lookups.__init__

    def with_extra(lookups, reads):
        init(lookups, reads)
        lookups.handlers = {**lookups.handlers, **extra}

    monkeypatch.setattr(Lookups, "__init__", with_extra)
    async with AsyncExitStack() as stack:

        async def start(handlers):
            extra.update(handlers)
            return await stack.enter_async_context(running(tmp_path))

        yield start


def ask(cluster, request):
    return cluster.nodes["a"].member.masters.ask(GROUP, request)


async def for_ever(request, call):
    await asyncio.Event().wait()


def test_every_request_on_the_wire_has_declared_itself():
    kinds = {codec.kind for codec in (*CODECS.values(), *OPERATIONS.values())}
    assert [kind for kind in kinds if not kind.is_declared()] == []


async def test_a_request_that_declares_no_right_is_refused_though_it_has_a_handler(serving):
    cluster = await serving({Undeclared: lambda request, call: None})
    with pytest.raises(NotServed):
        await ask(cluster, Undeclared())


async def test_a_write_that_stages_nothing_is_answered_on_an_idle_node(serving):
    cluster = await serving({Change: lambda request, call: "nothing to do"})
    cluster.disks["a"].gate.clear()
    assert [await ask(cluster, Change()) for _ in range(2)] == ["nothing to do"] * 2


async def test_a_write_is_answered_only_once_it_is_confirmed(serving):
    def change(request, call):
        cluster.nodes["a"].member.mastership.appender.change([Put("table", "key", 1)])
        return "done"

    cluster = await serving({Change: change})
    cluster.disks["a"].gate.clear()
    with pytest.raises(OutcomeUnknown, match="not confirmed in time"):
        await ask(cluster, Change())
    cluster.disks["a"].gate.set()
    assert await ask(cluster, Change()) == "done"


async def test_slow_work_is_refused_at_its_deadline_and_blocks_nothing_after_it(serving):
    cluster = await serving({FindByOffset: for_ever, Change: for_ever})
    wire = await cluster.wire("a")
    await wire.stored("t", properties={"KEYS": "k"})
    *reads, write = await asyncio.gather(
        *(wire.ask(RequestCode.VIEW_MESSAGE_BY_ID, offset=0) for _ in range(2)),
        ask(cluster, Change()),
        return_exceptions=True,
    )
    assert [(read.code, read.fields["error"]) for read in reads] == [(14, "too_slow")] * 2
    assert isinstance(write, Unavailable)
    assert (await wire.by_key("t", "k")).code == 0
