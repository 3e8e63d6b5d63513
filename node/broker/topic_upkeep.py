"""Keep what a topic's row says of its use up to date: which queues are served, and who reads it in order."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.errors import Refusal, SystemTopic
from kerolox.node.broker.known_groups import KnownGroups
from kerolox.node.broker.locks import Locks
from kerolox.node.broker.pace import Pace
from kerolox.node.broker.topic_marks import TOPICS
from kerolox.node.broker.topics import Catalog
from kerolox.store.host import Host

INTERVAL_S = 10.0
RETRY_S = 0.1


class TopicUpkeep:
    def __init__(
        self,
        appender: Appender,
        catalog: Catalog,
        known: KnownGroups,
        locks: Locks,
        is_handing_over: Callable[[], bool],
        host: Host,
    ) -> None:
        self._appender = appender
        self._catalog = catalog
        self._known = known
        self._locks = locks
        self._is_handing_over = is_handing_over
        self._host = host

    async def run(self) -> None:
        """The first round looks at every topic: an import or an older master may have left queues unread."""
        is_first = True
        while True:
            wait_s = RETRY_S
            with suppress(Refusal):  # Nothing can be written now.
                await self._round(is_first)
                is_first, wait_s = False, INTERVAL_S
            await asyncio.sleep(wait_s)

    async def _round(self, is_first: bool) -> None:
        pace = Pace()
        for name in list(self._appender.state().table(TOPICS)):
            topic = self._appender.state().table(TOPICS).get(name)
            if topic and (is_first or "leastReadQueues" in topic or "orderedGroups" in topic):
                if "orderedGroups" in topic:
                    await self._known.load(pace)
                await pace.step(topic["readQueueNums"])
                while self._is_handing_over():  # It writes nothing more then.
                    await asyncio.sleep(RETRY_S)
                with suppress(SystemTopic):  # An imported topic may have the name of one.
                    self._revise(name)
            await pace.step()

    def _revise(self, name: str) -> None:
        state = self._appender.state()
        if topic := state.table(TOPICS).get(name):
            groups = topic.get("orderedGroups", ())
            still = [each for each in groups if self._locks.holds_any(each) or self._known.reads(each, name)]
            if self._catalog.in_use(name, topic, still) != topic:
                changes = self._catalog.put(state, name, topic, self._host.wall_ms(), ordered_groups=still)
                self._appender.change(changes)
