"""Send some messages of one topic in one request, and say truthfully what became of each.

Invariant: a message fails as NotStored only if every try is known to have stored nothing. Unless the
user asks for it, a try is repeated only on that same knowledge, so one send stores one copy at most.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from itertools import chain

from kerolox.client.connection import DEAD_AFTER_S
from kerolox.client.directory import Directory
from kerolox.client.errors import (
    GROUP_UNREACHABLE,
    NoNodeAnswers,
    NotStored,
    OutcomeUnknown,
    Refused,
    Unreachable,
    refusal,
)
from kerolox.client.masters import PASSING_CODES, Masters, number_in
from kerolox.client.message import Receipt
from kerolox.client.outgoing import Outcome, Outgoing
from kerolox.client.routes import Queue, Route
from kerolox.client.tasks import now, pauses
from kerolox.protocol.address import Address
from kerolox.protocol.batch import encode_batch
from kerolox.protocol.codes import NOT_STORED, OUTCOME, RequestCode, ResponseCode
from kerolox.protocol.errors import KeroloxError, ProtocolError
from kerolox.protocol.frames import Command
from kerolox.protocol.limits import TEMPLATE_TOPIC

AUTO_CREATED_QUEUES = 4  # As many as the stock clients ask for.

# The route that we hold may be out of date, and a fresh one may cure these.
_STALE_ROUTE_CODES = {
    ResponseCode.NO_PERMISSION,
    ResponseCode.TOPIC_NOT_EXIST,
    ResponseCode.INVALID_PARAMETER,
}
# RocketMQ names no outcome. It gives these codes only before it appends; any other leaves doubt.
_NOT_STORED_CODES = (PASSING_CODES - {ResponseCode.SYSTEM_ERROR}) | {
    *_STALE_ROUTE_CODES,
    ResponseCode.REQUEST_CODE_NOT_SUPPORTED,
    ResponseCode.MESSAGE_ILLEGAL,
    ResponseCode.SUBSCRIPTION_GROUP_NOT_EXIST,
}

# Brokers add this to a single send but not to a batch's items, and Java traces no message without it.
_REGION = b"MSG_REGION\x01DefaultRegion\x02"

Send = tuple[Outgoing, Outcome]


class Batch:
    """The sends are in the order of their calls, and so of their deadlines. Each is settled by `run`."""

    def __init__(
        self,
        masters: Masters,
        timeout_s: float,
        sends: list[Send],
        position: int | None = None,
        behind: Callable[[], Iterable[Send]] = tuple,
    ) -> None:
        """`position` chooses the queue. `behind` gives the later sends that wait for these."""
        self._masters = masters
        self._timeout_s = timeout_s
        self._sends = sends
        self._topic = sends[0][0].topic
        self._position = position
        self._behind = behind
        self._last_tried: Address | None = None

    async def run(self) -> None:
        try:
            await self._keep_trying()
        except BaseException as crash:  # The loop is ending, most likely. No caller may be left waiting.
            for message, outcome in self._sends:
                message.doubt = OutcomeUnknown(f"the client was interrupted ({crash!r})")
                fail(message, outcome, message.doubt)
            raise

    async def _keep_trying(self) -> None:
        fault: KeroloxError = Unreachable("earlier sends took up its time-out; send fewer at once")
        for tries, pause_s in enumerate(pauses()):
            # A try that we cut short ourselves would turn "not stored" into "unknown".
            too_late = now() + min(DEAD_AFTER_S, self._timeout_s / 2)
            self._fail([send for send in self._sends if send[0].deadline < too_late], fault)
            if not self._sends:
                return
            try:
                directory, deadline = self._masters.directory, self._sends[0][0].deadline
                route = await find_route(directory, self._topic, deadline, tries > 0, self._last_tried)
                await self._try(route, deadline)
                return
            except OutcomeUnknown as unknown:
                fault = unknown
                for message, _ in self._sends:
                    message.doubt = unknown
                self._fail([send for send in self._sends if not send[0].resend_unknown], fault)
            except Refused as refused:
                fault = refused
                if refused.code == ResponseCode.MESSAGE_ILLEGAL and len(self._sends) > 1:
                    await self._send_singly()
                    return
                if refused.code not in PASSING_CODES and (tries or refused.code not in _STALE_ROUTE_CODES):
                    break
            except (Unreachable, ProtocolError) as failure:
                fault = failure
                if isinstance(failure, NoNodeAnswers | ProtocolError):
                    break
            await asyncio.sleep(pause_s)
        self._fail(self._sends, fault)

    async def _send_singly(self) -> None:
        """One message may have spoilt the batch, and must not take the others with it."""
        for send in self._sends:
            await Batch(self._masters, self._timeout_s, [send], self._position, self._unsettled).run()

    def _unsettled(self) -> Iterable[Send]:
        return (send for send in chain(self._sends, self._behind()) if not send[1].done())

    def _fail(self, failed: list[Send], fault: KeroloxError) -> None:
        """The sends that wait behind them under the same order keys fail too. Cancelled ones are dropped."""
        keys = {message.order_key for message, outcome in failed if not outcome.done()} - {None}
        for send in failed:
            fail(*send, fault)
        for message, outcome in self._unsettled() if keys else ():
            if message.order_key in keys and message.topic == self._topic:
                cause = f"an earlier send with the order key {message.order_key!r} failed; resend from there"
                fail(message, outcome, Unreachable(cause))
        self._sends = [send for send in self._sends if not send[1].done()]

    def _choose_queue(self, route: Route) -> Queue:
        queues = writable_queues(route, self._topic)
        if self._position is not None:
            if self._position >= len(queues):
                cause = f"there is no queue {self._position}; choose from 0 to {len(queues) - 1}"
                raise _refusal(self._topic, ResponseCode.INVALID_PARAMETER, cause)
            return queues[self._position]
        if len(route.masters) > 1:
            shunned = self._masters.shunned()
            if shunned or None in route.masters.values():
                led = tuple(queue for queue in queues if route.masters.get(queue.group)) or queues
                queues = tuple(queue for queue in led if queue.group not in shunned) or led
        return queues[self._masters.directory.next_turn(route.topic) % len(queues)]

    async def _try(self, route: Route, deadline: float) -> None:
        queue = self._choose_queue(route)
        self._last_tried = route.masters.get(queue.group)
        request = send_request([message for message, _ in self._sends], queue.group, queue.id)
        try:
            self._settle(await self._masters.call(route, queue.group, request, deadline), queue)
        except KeroloxError as fault:
            if not isinstance(fault, Refused) or fault.code in PASSING_CODES:
                self._masters.shun(queue.group)
            if isinstance(
                fault, OutcomeUnknown
            ):  # These sends may end here, but the next needs a good route.
                self._masters.directory.renew(route.topic, self._last_tried)
            raise

    def _settle(self, response: Command, queue: Queue) -> None:
        if response.code != ResponseCode.SUCCESS:
            if is_known_not_stored(response):
                raise refusal(response, f"send to {self._topic!r}")
            raise OutcomeUnknown(
                f"{response.remark or 'the node could not confirm it'} (code {response.code})"
            )
        try:
            stored = list(zip(response.fields["msgId"].split(","), self._sends, strict=True))
            queue_id, first = number_in(response, "queueId"), number_in(response, "queueOffset")
        except (KeyError, ValueError, ProtocolError):
            raise OutcomeUnknown("the node reported success without saying where the message is") from None
        handle = response.fields.get("recallHandle")
        for offset, (id, (message, outcome)) in enumerate(stored, first):
            if not outcome.done():
                outcome.set_result(
                    Receipt(id, message.unique_id, self._topic, queue.group, queue_id, offset, handle)
                )


def send_request(messages: list[Outgoing], replica_group: str, queue_id: int) -> Command:
    first = messages[0]
    fields = {
        "a": first.producer_group,
        "b": first.topic,
        "c": TEMPLATE_TOPIC,
        "d": str(AUTO_CREATED_QUEUES),
        "e": str(queue_id),
        "f": str(first.sys_flag),
        "g": str(time.time_ns() // 1_000_000),
        "h": "0",  # The application's flag.
        "n": replica_group,
    }
    if len(messages) == 1:
        return Command(RequestCode.SEND_MESSAGE_V2, fields | {"i": first.properties}, first.body)
    items = [(0, message.body, _REGION + message.properties.encode()) for message in messages]
    return Command(RequestCode.SEND_BATCH_MESSAGE, fields | {"m": "true"}, encode_batch(items))


async def find_route(
    directory: Directory, topic: str, deadline: float, fresh: bool = False, suspect: Address | None = None
) -> Route:
    """The topic's route, or the template's if a send is to create the topic."""
    doubt = None
    for name in (topic, TEMPLATE_TOPIC):
        try:
            if fresh:
                route = await directory.second_opinion(name, deadline, suspect)
            else:
                route = await directory.route(name, deadline)
        except Refused as refused:
            if refused.error != GROUP_UNREACHABLE or name == TEMPLATE_TOPIC:
                raise
            doubt = refused
            continue
        if route:
            return route
    if doubt:
        raise doubt
    cause = "there is no such topic, and sends create none here; create it first"
    raise _refusal(topic, ResponseCode.TOPIC_NOT_EXIST, cause)


def writable_queues(route: Route, topic: str) -> tuple[Queue, ...]:
    queues = route.writable
    if route.topic != topic:
        queues = tuple(queue for queue in queues if queue.id < AUTO_CREATED_QUEUES)
    if not queues:
        raise _refusal(topic, ResponseCode.NO_PERMISSION, "the topic has no writable queue; make it writable")
    return queues


def fail(message: Outgoing, outcome: Outcome, fault: KeroloxError) -> None:
    if outcome.done():
        return
    failure: KeroloxError
    if message.doubt is None:
        cause = fault if isinstance(fault, Refused) else f"cannot send to {message.topic!r}: {fault}"
        failure = NotStored(f"{cause}. The message was not stored.")
    else:
        failure = OutcomeUnknown(
            f"the send to {message.topic!r} was not confirmed: {message.doubt}. The message may be stored, "
            f"with the unique id {message.unique_id}; sending it again may duplicate it."
        )
        failure.unique_id = message.unique_id
    failure.__cause__ = fault
    outcome.set_exception(failure)


def is_known_not_stored(response: Command) -> bool:
    if outcome := response.fields.get(OUTCOME):
        return outcome == NOT_STORED
    return response.code in _NOT_STORED_CODES


def _refusal(topic: str, code: ResponseCode, cause: str) -> Refused:
    return refusal(Command(int(code), remark=cause), f"send to {topic!r}")
