"""What a master does with each request. A Broker lasts for one mastership."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine
from itertools import count
from typing import Any

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import OPERATE, OPERATION, Call, Caller
from kerolox.node.broker.counters import Figures
from kerolox.node.broker.deferred_writes import Errands
from kerolox.node.broker.errors import OPERATE_ONCE, NotYet, Refusal, unknown_request
from kerolox.node.broker.express import Express
from kerolox.node.broker.filters import check_filter
from kerolox.node.broker.group_settings import settings_of
from kerolox.node.broker.groups import Groups
from kerolox.node.broker.locks import Locks
from kerolox.node.broker.lookups import Lookups
from kerolox.node.broker.offsets import Offsets
from kerolox.node.broker.producers import Producers
from kerolox.node.broker.pulls import Pulls
from kerolox.node.broker.request_reply import PUSH_FOR_OTHER, Replies
from kerolox.node.broker.scheduled_sends import Waiting
from kerolox.node.broker.scheduler import Depot
from kerolox.node.broker.sends import Sends
from kerolox.node.broker.topic_feed import TopicFeed
from kerolox.node.broker.topic_requests import TopicRequests
from kerolox.node.broker.topics import Catalog
from kerolox.node.operations.context import Context
from kerolox.node.operations.service import Desk, StartTask
from kerolox.node.remoting.mqadmin import MqAdmin, order_setting
from kerolox.node.remoting.routes import Routes
from kerolox.protocol.codes import RequestCode
from kerolox.replication.ha.master import Master
from kerolox.store.host import Host

TICK_S = 0.1
OFFSET_FLUSH_TICKS = 10
MEMBER_EXPIRY_TICKS = 100

_DENIALS = ("no_such_topic", "no_such_message", "no_such_group", "not_pending")

Handler = Callable[[Call], None]


class Broker:
    def __init__(
        self,
        *,
        name: str,
        cluster: str,
        group: str,
        master: Master,
        catalog: Catalog,
        routes: Routes,
        store_host: bytes,
        host: Host,
        figures: Figures,
        start_task: StartTask,
        on_progress: Callable[[], None],
    ) -> None:
        self.master = master
        self._on_progress = on_progress
        self._appender = appender = Appender(master, figures)
        producers = Producers()
        self._groups = groups = Groups(producers, self._wants_notices)
        self._locks = locks = Locks(appender, catalog)
        self._offsets = offsets = Offsets(master.store, appender, catalog, host, groups.has_members)
        self._pulls = pulls = Pulls(master, appender, catalog, groups, offsets, figures)
        depot, errands = (
            Depot(master, appender, catalog, host),
            Errands(start_task, self._checked, on_progress),
        )
        self._waiting = waiting = Waiting(group, depot, appender, errands, producers, locks.holds_any)
        sends = Sends(master, appender, catalog, waiting, cluster, store_host, host)
        self.express = Express(master, appender, catalog, sends, group)
        topics = TopicRequests(appender, catalog, offsets, host)
        lookups = Lookups(master.store)
        context = Context(group, master.store, appender, catalog, groups, offsets, pulls, depot, host)
        self._desk = Desk(context, figures, start_task, self._checked)
        self.feed = TopicFeed(master, appender, catalog, host)
        self.replies = replies = Replies(appender, producers, sends.send, store_host, host)
        tools = MqAdmin(context, self._desk, producers, figures)
        self.operations: dict[str, Handler] = {**self._desk.handlers, **self.feed.handlers}
        self.operations[PUSH_FOR_OTHER] = replies.push_for_other
        self._handlers: dict[int, Handler] = {
            OPERATE: self._operate,
            OPERATE_ONCE: self._operate,
            RequestCode.SEND_MESSAGE: sends.send,
            RequestCode.SEND_MESSAGE_V2: sends.send,
            RequestCode.SEND_BATCH_MESSAGE: sends.send,
            **waiting.handlers,
            RequestCode.PULL_MESSAGE: pulls.pull,
            RequestCode.LITE_PULL_MESSAGE: pulls.pull,
            RequestCode.QUERY_CONSUMER_OFFSET: offsets.read,
            RequestCode.UPDATE_CONSUMER_OFFSET: offsets.commit,
            RequestCode.HEART_BEAT: self._heartbeat,
            RequestCode.UNREGISTER_CLIENT: groups.leave,
            RequestCode.GET_CONSUMER_LIST_BY_GROUP: groups.members,
            RequestCode.LOCK_BATCH_MQ: locks.lock,
            RequestCode.UNLOCK_BATCH_MQ: locks.unlock,
            RequestCode.CHECK_CLIENT_CONFIG: check_filter,
            RequestCode.SEND_REPLY_MESSAGE: replies.reply,
            RequestCode.SEND_REPLY_MESSAGE_V2: replies.reply,
            RequestCode.GET_BROKER_RUNTIME_INFO: self._slow_read(tools.broker_figures),
            RequestCode.PUT_KV_CONFIG: order_setting,
            RequestCode.GET_KV_CONFIG: order_setting,
            RequestCode.DELETE_KV_CONFIG: order_setting,
            RequestCode.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP: tools.put_group,
            RequestCode.GET_SUBSCRIPTIONGROUP_CONFIG: tools.get_group,
            RequestCode.GET_ALL_SUBSCRIPTIONGROUP_CONFIG: self._slow_read(tools.all_groups),
            RequestCode.DELETE_SUBSCRIPTIONGROUP: self._slow_read(tools.delete_group),
            RequestCode.GET_TOPIC_STATS_INFO: self._slow_read(tools.topic_bounds),
            RequestCode.GET_CONSUME_STATS: self._slow_read(tools.progress),
            RequestCode.INVOKE_BROKER_TO_RESET_OFFSET: self._slow_read(tools.seek),
            RequestCode.QUERY_TOPIC_CONSUME_BY_WHO: self._slow_read(tools.readers),
            RequestCode.QUERY_TOPICS_BY_CONSUMER: self._slow_read(tools.topics_read),
            RequestCode.GET_CONSUMER_CONNECTION_LIST: tools.consumers,
            RequestCode.GET_PRODUCER_CONNECTION_LIST: tools.producers,
            RequestCode.GET_CONSUMER_RUNNING_INFO: tools.ask_consumer,
            RequestCode.UPDATE_AND_CREATE_TOPIC: topics.put,
            RequestCode.DELETE_TOPIC_IN_BROKER: topics.delete,
            RequestCode.DELETE_TOPIC_IN_NAMESRV: lambda call: call.answer(),  # A route goes with its topic.
            RequestCode.GET_TOPIC_CONFIG: topics.describe,
            RequestCode.GET_ALL_TOPIC_CONFIG: topics.describe_all,
            RequestCode.QUERY_MESSAGE: self._slow_read(lookups.find_by_key),
            RequestCode.VIEW_MESSAGE_BY_ID: self._slow_read(lookups.find_by_offset),
            RequestCode.SEARCH_OFFSET_BY_TIMESTAMP: self._slow_read(lookups.offset_at_time),
            RequestCode.GET_EARLIEST_MSG_STORETIME: self._slow_read(lookups.earliest_time),
            RequestCode.GET_MIN_OFFSET: self._read(lookups.min_offset),
            RequestCode.GET_MAX_OFFSET: self._read(lookups.max_offset),
            RequestCode.GET_ROUTEINFO_BY_TOPIC: lambda call: routes.route(call, appender.state(), name),
            RequestCode.GET_BROKER_CLUSTER_INFO: lambda call: routes.cluster(call, name),
            RequestCode.GET_ALL_TOPIC_LIST_FROM_NAMESERVER: lambda call: routes.topic_list(
                call, appender.state()
            ),
        }
        master.on_progress, master.on_queues_changed = self._release, self._wake

    def handle(self, call: Call) -> None:
        """Answer now or later, or raise a Refusal."""
        try:
            self._handlers.get(call.request.code, _refuse_unknown)(call)
        except Refusal as refusal:
            self._check_denial(refusal)
            raise

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._waiting.run())
            await self._keep_ticking()

    async def _keep_ticking(self) -> None:
        loop = asyncio.get_running_loop()
        for tick in count(1):
            await asyncio.sleep(TICK_S)
            self._appender.expire(loop.time())
            if tick % OFFSET_FLUSH_TICKS == 0:
                self._offsets.flush()
                self._desk.each_second()
            if tick % MEMBER_EXPIRY_TICKS == 0:
                self._groups.expire(loop.time())
                self._locks.expire(loop.time())

    def settle(self) -> bool:
        """Write the offsets that are only in memory, and say whether all that was written is confirmed."""
        self._offsets.flush()
        self._desk.settle()
        if not self._waiting.settle():
            return False
        return self.master.writer is None or self.master.store.dispatched >= self.master.writer.end

    def forget(self, caller: Caller) -> None:
        self._pulls.forget(caller)
        self._groups.forget(caller)

    def close(self) -> None:
        self._appender.close()
        self._pulls.close()
        self._desk.close()
        self._waiting.close()

    def _heartbeat(self, call: Call) -> None:
        self._groups.heartbeat(call)
        self._on_progress()  # A pull may be held for its filter, or a reply for its requester.

    def _wants_notices(self, group: str) -> bool:
        return settings_of(self._appender.known_state(), group)["notifyConsumerIdsChangedEnable"]

    def _operate(self, call: Call) -> None:
        self.operations.get(call.text(OPERATION), _refuse_unknown)(call)

    def _wake(self, queues: Collection[tuple[str, int]]) -> None:
        self._pulls.wake(queues)
        self._desk.wake(queues)

    def _release(self) -> None:
        self._appender.release()
        self._on_progress()

    def _read(self, handler: Handler) -> Handler:
        """Until a new master has confirmed its log, it could miss a message that was acknowledged."""

        def when_settled(call: Call) -> None:
            self._appender.state()
            handler(call)

        return when_settled

    def _slow_read(self, handler: Callable[[Call], Coroutine[Any, Any, None]]) -> Handler:
        async def checked(call: Call) -> None:
            await self._checked(handler(call))

        return self._read(lambda call: call.caller.spawn(call, checked(call)))

    async def _checked(self, work: Awaitable[Any]) -> Any:
        try:
            return await work
        except Refusal as refusal:
            self._check_denial(refusal)
            raise

    def _check_denial(self, refusal: Refusal) -> None:
        """A master that is cut off does not hear of its successor, which may well have the thing."""
        if refusal.error in _DENIALS and (absent := self.master.tracker.absent()):
            cause = f"this node cannot tell whether it is still the master, since {absent[0]}"
            raise NotYet("master_in_doubt", cause, "Retry, or use another node") from None


def _refuse_unknown(call: Call) -> None:
    raise unknown_request(call.request.code)
