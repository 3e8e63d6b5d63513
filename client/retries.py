"""Have a message that failed delivered again later, or set aside as a dead letter.

Invariant: the message counts as processed only once the broker has confirmed that it holds a copy.
"""

import logging
from bisect import bisect_left
from collections.abc import Sequence

from kerolox.client.errors import InvalidArgument
from kerolox.client.feed import Feed, is_lasting
from kerolox.client.message import Message
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.errors import KeroloxError
from kerolox.protocol.frames import Command
from kerolox.protocol.limits import DELAY_LEVELS_S
from kerolox.protocol.message_id import MessageId

log = logging.getLogger("kerolox.client")

DEFAULT_DELAYS_S = DELAY_LEVELS_S[2:]  # RocketMQ's 16, from 10 s to 2 h.
UNSENT_REST_S = 5.0
_DEAD = -1  # In place of a delay level.


class Retries:
    def __init__(self, feed: Feed, delays_s: Sequence[float], *, ordered: bool, broadcast: bool) -> None:
        self._feed = feed
        self._delays_s = delays_s
        self._broadcast = broadcast
        # The retry topic would break the order, and would reach only one member of a broadcast.
        self._in_place = ordered or broadcast

    async def after_failure(self, message: Message, failure: Exception) -> None:
        fate = "It will be retried" if message.retries < len(self._delays_s) else "That was its last try"
        log.error("The handler failed on %r. %s.", message, fate, exc_info=failure)
        if self._feed.prefetch.cursor_of(message):  # The handler may have settled it first.
            await self.retry(message)

    async def retry(self, message: Message) -> None:
        if not 0 <= message.retries < len(self._delays_s):
            await self.give_up(message)
            return
        self._topic_of(message)
        delay_s = self._delays_s[message.retries]
        if self._in_place:
            self._feed.put_back(message, delay_s, counts=True)
        else:
            await self._send_back(message, min(bisect_left(DELAY_LEVELS_S, delay_s) + 1, len(DELAY_LEVELS_S)))

    async def give_up(self, message: Message) -> None:
        if self._broadcast:
            self._topic_of(message)
            log.warning("Skipped %r: a broadcast has no dead letters.", message)
            self._feed.prefetch.finish(message)
        else:
            await self._send_back(message, _DEAD)

    def _topic_of(self, message: Message) -> str:
        if (cursor := self._feed.prefetch.cursor_of(message)) is None:
            raise InvalidArgument(f"{message!r} is not in hand; settle it once, before you take the next")
        return cursor.topic

    async def _send_back(self, message: Message, level: int) -> None:
        feed, topic = self._feed, self._topic_of(message)
        fields = {
            "group": feed.group,
            "offset": str(MessageId.parse(message.id).log_offset),
            "delayLevel": str(level),
            "originMsgId": message.unique_id,
            "originTopic": message.topic,
            "unitMode": "false",
            "maxReconsumeTimes": str(len(self._delays_s)),
            "bname": message.replica_group,
        }
        request, action = (
            Command(RequestCode.CONSUMER_SEND_MSG_BACK, fields),
            f"give {message!r} back to the broker",
        )
        try:
            await feed.masters.insist(topic, message.replica_group, request, action, feed.session.deadline())
        except BaseException as fault:
            feed.put_back(message, UNSENT_REST_S, counts=False)
            if not isinstance(fault, KeroloxError) or is_lasting(fault):
                raise
            log.warning("%r comes again in %g s: %s", message, UNSENT_REST_S, fault)
        else:
            feed.prefetch.finish(message)
