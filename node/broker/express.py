"""The express lane: stage the plain sends with which a read begins in one loop, and answer them as one.

Invariant: it takes only what `Sends` would store unchanged and in the same way. It refuses nothing:
at the first frame with anything unusual it stops, and that frame and the rest go the ordinary way.
"""

from contextlib import suppress
from dataclasses import dataclass

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import Call, Caller
from kerolox.node.broker.errors import Refusal
from kerolox.node.broker.sends import Sends, looks_special, unique_key_in
from kerolox.node.broker.topics import Catalog
from kerolox.protocol.codes import INNER_BATCH_MASK, PERM_WRITE, TRANSACTION_MASK, RequestCode
from kerolox.protocol.frames import Command
from kerolox.protocol.limits import RETRY_PREFIX
from kerolox.protocol.plain_sends import Answers, leading_sends
from kerolox.replication.ha.master import Master
from kerolox.store import StoreError, Writer

_UNUSUAL_FLAGS = TRANSACTION_MASK | INNER_BATCH_MASK


@dataclass(slots=True)
class _Run:
    """Sends that wait together for the last one's record."""

    caller: Caller
    deadline: float
    answers: Answers
    receipts: list[tuple[int, int, int, bytes, int]]  # Log offset, queue, queue offset, unique key, opaque.

    def answer(self, fields: dict[str, str] | None = None, body: bytes = b"") -> None:
        self.caller.send_frames(self.answers.encode(self.receipts))

    def refuse(self, refusal: Refusal) -> None:
        for receipt in self.receipts:
            send = Command(
                RequestCode.SEND_MESSAGE, opaque=receipt[-1]
            )  # Only a write's refusal tells its outcome.
            Call(self.caller, send, self.deadline).refuse(refusal)


class Express:
    def __init__(
        self, master: Master, appender: Appender, catalog: Catalog, sends: Sends, group: str
    ) -> None:
        self._master = master
        self._appender = appender
        self._catalog = catalog
        self._stamp = sends.stamp
        self._own_group = ("", group)
        self._answers = Answers(sends.answer_fields(sends.id_format, "%d", "%d", "%b"))

    def take(self, caller: Caller, data: bytes, deadline: float) -> int:
        """Return how many of the bytes are dealt with."""
        writer, taken, receipts = None, 0, []
        name, queues, stamp, born_host = None, 0, self._stamp, caller.born_host
        with suppress(Refusal, StoreError):  # Both come before anything is staged.
            for end, opaque, fields, body in leading_sends(data):
                if writer is None:
                    writer = self._appender.writer()
                if fields.topic != name:
                    name = fields.topic
                    queues = self._plain_queues(writer, name)
                properties, queue_id, sys_flag = fields.properties, fields.queue_id, fields.sys_flag
                if queue_id >= queues or sys_flag & _UNUSUAL_FLAGS or looks_special(properties):
                    break
                unique_key = unique_key_in(properties).encode()
                if not unique_key.isalnum() or (fields.bname or fields.group) not in self._own_group:
                    break
                encoded = properties.encode() + (stamp if properties[-1] == "\x02" else b"\x02" + stamp)
                offset, queue_offset = writer.stage(
                    name, queue_id, fields.flag, sys_flag, fields.born_ms, born_host,
                    fields.reconsume_times, body, encoded,
                )  # fmt: skip
                receipts.append((offset, queue_id, queue_offset, unique_key, opaque))
                taken = end
        if writer and receipts:
            run = _Run(caller, deadline, self._answers, receipts)
            self._appender.sends.add_run(writer.end, run, len(receipts))
        return taken

    def _plain_queues(self, writer: Writer, name: str) -> int:
        """How many queues take a send to this topic as it comes."""
        topic = self._catalog.stored(writer.state, name)
        if topic is None or name.startswith(RETRY_PREFIX) or self._master.full_slaves:
            return 0
        is_plain = topic["perm"] & PERM_WRITE and topic["topicFilterType"] != "MULTI_TAG"
        return topic["writeQueueNums"] if is_plain else 0
