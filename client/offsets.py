"""Read and commit a consumer group's offsets.

Invariant: a committed offset never passes a message that was not processed, but by a seek.
"""

import asyncio
from collections import defaultdict

from kerolox.client.connection import DEAD_AFTER_S
from kerolox.client.feed import Feed
from kerolox.client.masters import number_in
from kerolox.client.prefetch import Cursor
from kerolox.client.tasks import now
from kerolox.protocol.codes import RequestCode, ResponseCode
from kerolox.protocol.errors import KeroloxError

COMMIT_EVERY_S = 1.0


class Offsets:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        # By topic and replica group.
        self._first_commit: dict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._committed_to: set[tuple[str, str]] = set()

    async def read(self, cursor: Cursor) -> int:
        """Where the group is in the queue, or where it is to start."""
        feed = self._feed
        response = await feed.masters.insist(
            cursor.topic,
            cursor.queue.group,
            feed.reader.request(RequestCode.QUERY_CONSUMER_OFFSET, cursor, setZeroIfNotFound="false"),
            f"read the offsets of {feed.group!r}",
            feed.session.deadline(),
            answers=(ResponseCode.SUCCESS, ResponseCode.QUERY_NOT_FOUND),
        )
        if response.code == ResponseCode.SUCCESS:
            cursor.committed = number_in(response, "offset")
            return cursor.committed
        offset = await feed.starting_offset(cursor)
        if feed.start_of(cursor) != "earliest":
            # Or the queue's next owner could start at a later end, and skip what came between.
            await self._store(cursor, offset, feed.session.deadline())
        cursor.committed = offset
        return offset

    async def commit(self, cursor: Cursor, deadline: float) -> None:
        async with cursor.committing:  # So that an older offset cannot overtake a newer one.
            if (offset := self._uncommitted(cursor)) is not None:
                await self._store(cursor, offset, deadline)

    async def keep_committing(self) -> None:
        """One task for each queue that moved, so that a replica group that is down delays no other."""
        while True:
            await asyncio.sleep(COMMIT_EVERY_S)
            for cursor in self._feed.cursors.values():
                if self._uncommitted(cursor) is not None and not cursor.committing.locked():
                    self._feed.start(self._commit_in_background(cursor))

    def _uncommitted(self, cursor: Cursor) -> int | None:
        if cursor.topic_deleted or cursor.has_lost_lock:  # The offset is no longer ours to set.
            return None
        processed = self._feed.prefetch.processed(cursor)
        return None if processed == cursor.committed else processed

    async def _commit_in_background(self, cursor: Cursor) -> None:
        try:
            await self.commit(cursor, now() + DEAD_AFTER_S)
        except KeroloxError as fault:
            self._feed.note_fault(fault)

    async def _store(self, cursor: Cursor, offset: int, deadline: float) -> None:
        """RocketMQ may lose one of a group's first commits if they come together, so our first goes alone."""
        where = cursor.topic, cursor.queue.group
        async with self._first_commit[where]:
            if where not in self._committed_to:
                await self._send(cursor, offset, deadline)
                self._committed_to.add(where)
                return
        await self._send(cursor, offset, deadline)

    async def _send(self, cursor: Cursor, offset: int, deadline: float) -> None:
        feed = self._feed
        await feed.masters.insist(
            cursor.topic,
            cursor.queue.group,
            feed.reader.request(RequestCode.UPDATE_CONSUMER_OFFSET, cursor, commitOffset=offset),
            f"commit the progress of {feed.group!r} in {cursor.topic!r}",
            deadline,
            answers=(ResponseCode.SUCCESS, ResponseCode.TOPIC_NOT_EXIST),  # A deleted topic needs no offsets.
        )
        cursor.committed = offset
