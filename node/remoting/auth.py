"""Let a client's request in, or refuse it: first by its signature, then by its user's rights.

Invariant: a request is checked once, at the node that its client reached, before it is held,
remembered, forwarded or answered. A request code without a rule here is never served.
"""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from kerolox.node.broker.call import Call
from kerolox.node.broker.errors import Refusal, quoted, unknown_request
from kerolox.node.broker.filters import parse_checked
from kerolox.node.broker.light_queues import named_light_queues
from kerolox.node.broker.locks import parse_lock_request
from kerolox.node.broker.lookups import WHOLE_ID
from kerolox.node.broker.request_reply import as_send
from kerolox.node.broker.sends import sent_properties, sent_topic
from kerolox.node.config.model import UserConfig
from kerolox.node.config.rights import READER, WRITER, Rights
from kerolox.node.remoting.heartbeats import parse_heartbeat
from kerolox.node.remoting.mqadmin import named_topics, parse_group
from kerolox.protocol.address import Address
from kerolox.protocol.codes import PULL_COMMITS, RequestCode, ResponseCode
from kerolox.protocol.limits import MAX_TOPIC_LENGTH, RETRY_PREFIX, TOOLS_GROUP
from kerolox.protocol.signature import ACCESS_KEY, BADLY_SIGNED, UNSIGNED, is_signed_with

log = logging.getLogger("kerolox.node")

MAX_LOGGED_REFUSALS = 256  # In each LOG_PERIOD_S, and each of them once.
LOG_PERIOD_S = 3600


class User(NamedTuple):
    name: str
    rights: Rights


class Guard:
    def __init__(self, users: Mapping[str, UserConfig], secrets: Mapping[str, str]) -> None:
        self._users = {
            name: User(name, Rights(user.read, user.write, user.admin, user.groups))
            for name, user in users.items()
        }
        self._keys = {name: secret.encode() for name, secret in secrets.items()}
        self._logged: set[tuple[str, str]] = set()
        self._log_period = 0

    def check(self, call: Call) -> None:
        """Raises a Refusal."""
        if call.request.code == RequestCode.GET_ROUTEINFO_BY_TOPIC:
            _admit_route(call)
            return
        try:
            user = self._identify(call)
            rule = RULES.get(call.request.code)
            if rule is None:
                raise unknown_request(call.request.code)
            rule(user, call)
        except Refusal as refusal:
            if refusal.code == ResponseCode.NO_PERMISSION:
                self._log(call, refusal)
            raise

    def _identify(self, call: Call) -> User:
        name = call.request.fields.get(ACCESS_KEY)
        if not name:
            remedy = "Give the client an access key and its secret key"
            raise Refusal(ResponseCode.NO_PERMISSION, UNSIGNED, "the request is not signed", remedy)
        # An unknown name takes as long as a known one. It is never quoted: it may be a misplaced secret.
        is_signed = is_signed_with(call.request, self._keys.get(name, b""))
        if not (is_signed and name in self._users):
            cause, remedy = "the access key or its secret key is wrong", "Check both against [users]"
            raise Refusal(ResponseCode.NO_PERMISSION, BADLY_SIGNED, cause, remedy)
        return self._users[name]

    def _log(self, call: Call, refusal: Refusal) -> None:
        """A one-way send gets no answer, and stock consumers keep their errors to themselves."""
        if (period := int(call.deadline // LOG_PERIOD_S)) != self._log_period:
            self._log_period, self._logged = period, set()
        entry = (Address.unpack(call.caller.born_host).host, refusal.cause)
        if entry not in self._logged and len(self._logged) < MAX_LOGGED_REFUSALS:
            self._logged.add(entry)
            log.warning("Refused a client at %s: %s.", *entry)


def _admit_route(call: Call) -> None:
    """Go's pull consumer never signs this, since RocketMQ's name servers check nothing.

    Only what a route needs goes on, so a stranger can have next to nothing held or forwarded.
    """
    request = call.request
    request.fields = {
        "topic": call.text("topic")[: MAX_TOPIC_LENGTH + 1],
        "acceptStandardJsonOnly": str(call.flag("acceptStandardJsonOnly")),
    }
    request.body, request.remark = b"", ""


def _denied(user: User, action: str, name: str, key: str) -> Refusal:
    if name.startswith(RETRY_PREFIX) and key in ("read", "write"):
        key = "groups"
    cause = f"the user {user.name!r} may not {action} {quoted(name)}"
    return Refusal(ResponseCode.NO_PERMISSION, "access_denied", cause, f"Allow it in that user's `{key}`")


def _check_read(user: User, topic: str) -> None:
    if not user.rights.may_read(topic):
        raise _denied(user, "read", topic, "read")


def _check_group(user: User, group: str) -> None:
    if not user.rights.may_join(group):
        raise _denied(user, "consume in the group", group, "groups")


def _send(user: User, call: Call) -> None:
    if not user.rights.may_write(topic := sent_topic(call)):
        raise _denied(user, "send to", topic, "write")
    for properties in sent_properties(call):
        for name in named_light_queues(properties):
            if not user.rights.may_write(name):
                raise _denied(user, "send to", name, "write")


def _read(user: User, call: Call) -> None:
    _check_read(user, call.text("topic"))


def _join(user: User, call: Call) -> None:
    _check_group(user, call.text("consumerGroup"))


def _consume(user: User, call: Call) -> None:
    _read(user, call)
    _join(user, call)


def _pull(user: User, call: Call) -> None:
    """A tail names a group only because it must, and leaves no mark on it."""
    is_tail = call.text("consumerGroup") == TOOLS_GROUP and not call.number("sysFlag") & PULL_COMMITS
    (_read if is_tail else _consume)(user, call)


def _heartbeat(user: User, call: Call) -> None:
    for group, topics in parse_heartbeat(call.request.body).groups.items():
        _check_group(user, group)
        for topic in topics:
            _check_read(user, topic)
    call.request.fields[WRITER] = user.rights.as_writer  # Checks of transactions carry their messages.


def _leave(user: User, call: Call) -> None:
    if call.request.fields.get("consumerGroup"):  # A producer leaves too, and has none.
        _join(user, call)


def _find_by_offset(user: User, call: Call) -> None:
    """Only the record knows its topic, so the user's rights go with the request, in place of its claims."""
    where = {name: text for name in (WHOLE_ID, "bname") if (text := call.request.fields.get(name))}
    call.request.fields = {"offset": str(call.number("offset")), **where, READER: user.rights.as_reader}


def _send_back(user: User, call: Call) -> None:
    _check_group(user, call.text("group"))
    call.request.fields[READER] = user.rights.as_reader


def _end_transaction(user: User, call: Call) -> None:
    """The half message knows its topic, whatever the request claims."""
    if not user.rights.writes_any_topic:
        raise _denied(user, "end transactions of", call.request.fields.get("producerGroup", ""), "write")
    call.request.fields[WRITER] = user.rights.as_writer


def _recall(user: User, call: Call) -> None:
    if not user.rights.may_write(topic := call.text("topic")):
        raise _denied(user, "recall a message from", topic, "write")


def _describe(user: User, call: Call) -> None:
    if not user.rights.may_write(call.text("topic")):
        _read(user, call)


def _list_topics(user: User, call: Call) -> None:
    if not user.rights.reads_every_topic:
        raise _denied(user, "list the topics, which takes the right to read", "*", "read")


def _administer(user: User, call: Call, field: str = "topic") -> None:
    if not user.rights.may_administer(topic := call.text(field)):
        raise _denied(user, "create, change or delete", topic, "admin")


def _lock(user: User, call: Call) -> None:
    request = parse_lock_request(call.request.body)
    _check_group(user, request.consumer_group)
    for topic in dict.fromkeys(queue.topic for queue in request.mq_set):
        _check_read(user, topic)


def _check_steers(user: User, group: str) -> None:
    """A group is administered by whoever may administer its retry topic."""
    _check_group(user, group)
    if not user.rights.may_administer(RETRY_PREFIX + group):
        raise _denied(user, "change or delete the group whose retry topic is", RETRY_PREFIX + group, "admin")


def _progress(user: User, call: Call) -> None:
    _join(user, call)
    for topic in named_topics(call.request.fields):
        _check_read(user, topic)


def _seek(user: User, call: Call) -> None:
    """No more than its members can do by committing."""
    _read(user, call)
    _check_group(user, call.text("group"))


def _survey(user: User, call: Call) -> None:
    if not user.rights.reads_every_topic:
        raise _denied(user, "survey the broker, which takes the right to read", "*", "read")


RULES: Mapping[int, Callable[[User, Call], None]] = {
    RequestCode.SEND_MESSAGE: _send,
    RequestCode.SEND_MESSAGE_V2: _send,
    RequestCode.SEND_BATCH_MESSAGE: _send,
    RequestCode.CONSUMER_SEND_MSG_BACK: _send_back,
    RequestCode.END_TRANSACTION: _end_transaction,
    RequestCode.RECALL_MESSAGE: _recall,
    RequestCode.PULL_MESSAGE: _pull,
    RequestCode.LITE_PULL_MESSAGE: _pull,
    RequestCode.QUERY_CONSUMER_OFFSET: _consume,
    RequestCode.UPDATE_CONSUMER_OFFSET: _consume,
    RequestCode.HEART_BEAT: _heartbeat,
    RequestCode.UNREGISTER_CLIENT: _leave,
    RequestCode.GET_CONSUMER_LIST_BY_GROUP: _join,
    RequestCode.QUERY_MESSAGE: _read,
    RequestCode.VIEW_MESSAGE_BY_ID: _find_by_offset,
    RequestCode.SEARCH_OFFSET_BY_TIMESTAMP: _read,
    RequestCode.GET_EARLIEST_MSG_STORETIME: _read,
    RequestCode.GET_MIN_OFFSET: _read,
    RequestCode.GET_MAX_OFFSET: _read,
    RequestCode.GET_TOPIC_CONFIG: _describe,
    RequestCode.GET_ALL_TOPIC_CONFIG: _list_topics,
    RequestCode.GET_ALL_TOPIC_LIST_FROM_NAMESERVER: _list_topics,
    RequestCode.UPDATE_AND_CREATE_TOPIC: _administer,
    RequestCode.DELETE_TOPIC_IN_BROKER: _administer,
    RequestCode.DELETE_TOPIC_IN_NAMESRV: _administer,
    RequestCode.PUT_KV_CONFIG: partial(_administer, field="key"),
    RequestCode.GET_KV_CONFIG: partial(_administer, field="key"),
    RequestCode.DELETE_KV_CONFIG: partial(_administer, field="key"),
    RequestCode.LOCK_BATCH_MQ: _lock,
    RequestCode.UNLOCK_BATCH_MQ: _lock,
    RequestCode.CHECK_CLIENT_CONFIG: lambda user, call: _check_read(
        user, parse_checked(call.request.body).topic
    ),
    RequestCode.SEND_REPLY_MESSAGE: lambda user, call: _send(user, as_send(call)),
    RequestCode.SEND_REPLY_MESSAGE_V2: lambda user, call: _send(user, as_send(call)),
    RequestCode.GET_BROKER_RUNTIME_INFO: _survey,
    RequestCode.GET_ALL_SUBSCRIPTIONGROUP_CONFIG: _survey,
    RequestCode.GET_PRODUCER_CONNECTION_LIST: _survey,
    RequestCode.UPDATE_AND_CREATE_SUBSCRIPTIONGROUP: lambda user, call: _check_steers(
        user, parse_group(call.request.body)["groupName"]
    ),
    RequestCode.DELETE_SUBSCRIPTIONGROUP: lambda user, call: _check_steers(user, call.text("groupName")),
    RequestCode.GET_SUBSCRIPTIONGROUP_CONFIG: lambda user, call: _check_group(user, call.text("group")),
    RequestCode.QUERY_TOPICS_BY_CONSUMER: lambda user, call: _check_group(user, call.text("group")),
    RequestCode.GET_TOPIC_STATS_INFO: _read,
    RequestCode.QUERY_TOPIC_CONSUME_BY_WHO: _read,
    RequestCode.GET_CONSUME_STATS: _progress,
    RequestCode.INVOKE_BROKER_TO_RESET_OFFSET: _seek,
    RequestCode.GET_CONSUMER_CONNECTION_LIST: _join,
    RequestCode.GET_CONSUMER_RUNNING_INFO: _join,
    RequestCode.GET_BROKER_CLUSTER_INFO: lambda user, call: None,  # Any user may learn the nodes' addresses.
}
