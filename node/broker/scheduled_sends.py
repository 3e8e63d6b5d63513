"""Put together what one mastership does about timers, retries and transactions, and sort sends among them."""

from collections.abc import Callable
from typing import NamedTuple

from kerolox.node.broker.appender import Appender
from kerolox.node.broker.call import Call
from kerolox.node.broker.deferred_writes import Errands
from kerolox.node.broker.due_times import IS_HALF, Wait, delay_of, is_half
from kerolox.node.broker.errors import Refusal
from kerolox.node.broker.producers import Producers
from kerolox.node.broker.recalls import Handle, Recalls
from kerolox.node.broker.retries import Retries
from kerolox.node.broker.scheduler import Depot
from kerolox.node.broker.timers import Alarm
from kerolox.node.broker.transactions import Transactions
from kerolox.protocol.codes import TRANSACTION_MASK, TRANSACTION_PREPARED, RequestCode, ResponseCode
from kerolox.protocol.limits import RETRY_PREFIX
from kerolox.store.log.parked_records import Kind, Message


class Plan(NamedTuple):
    message: Message
    wait: Wait | None


class Waiting:
    def __init__(
        self,
        group: str,
        depot: Depot,
        appender: Appender,
        errands: Errands,
        producers: Producers,
        holds_lock: Callable[[str], bool],
    ) -> None:
        self._group = group
        self._depot = depot
        self._errands = errands
        self._retries = Retries(depot, appender, errands, holds_lock)
        self._transactions = Transactions(group, depot, appender, errands, producers)
        self._alarm = Alarm(depot, self._transactions.check)
        self.run = self._alarm.run
        self.close = errands.close
        self.handlers: dict[int, Callable[[Call], None]] = {
            RequestCode.CONSUMER_SEND_MSG_BACK: self._retries.send_back,
            RequestCode.END_TRANSACTION: self._transactions.end,
            RequestCode.RECALL_MESSAGE: Recalls(group, depot, appender, errands).recall,
        }

    def settle(self) -> bool:
        """Stop writing for a hand-over, and say whether that has happened."""
        self._depot.pause()
        return not self._errands.running

    def plan(self, message: Message, producer_group: str, max_retries: int) -> Plan:
        """Decide where a send goes and when, or refuse it. Nothing is stored."""
        properties, state = message.properties, message.sys_flag & TRANSACTION_MASK
        message = message._replace(sys_flag=message.sys_flag & ~TRANSACTION_MASK)
        if "TIMER_DEL_UNIQKEY" in properties:
            cause = "Kerolox does not cancel a timer by TIMER_DEL_UNIQKEY"
            raise Refusal(ResponseCode.MESSAGE_ILLEGAL, "not_served", cause, "Recall it by its handle")
        if message.topic.startswith(RETRY_PREFIX):
            plan = Plan(*self._retries.route(message.without(IS_HALF), max_retries))
        elif is_half(properties) and state in (0, TRANSACTION_PREPARED):
            plan = Plan(*self._transactions.begin(message, producer_group))
        elif state:
            cause = f"the sysFlag has the transaction state {state}, but this is not a half message"
            remedy = f"Send a half message with state {TRANSACTION_PREPARED} and {IS_HALF} = true"
            raise Refusal(ResponseCode.MESSAGE_ILLEGAL, "bad_transaction", cause, remedy)
        else:
            plan = Plan(message, delay_of(properties, self._depot.now_ms()))
        self._depot.check(*plan)
        return plan

    def store(self, plan: Plan) -> tuple[int, dict[str, str]]:
        """Return the record's log offset, and what the answer says besides its id."""
        message, wait = plan
        offset, queue_offset = self._depot.put(message, wait)
        answer = {"queueId": str(message.queue_id), "queueOffset": str(queue_offset)}
        if wait and wait.kind is Kind.TIMER:
            handle = Handle(message.topic, self._group, wait.due_ms, message.unique_key, queue_offset)
            answer["recallHandle"] = str(handle)
        return offset, answer
