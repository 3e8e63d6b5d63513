"""What a consumer that fails and traces would send, for tests of what operators then see."""

from kerolox.protocol.codes import RequestCode
from kerolox.protocol.limits import TRACE_TOPIC
from tests.node.wire import command, send_command


def send_back(message_id, group="g", level=-1):
    """By default the group gives the message up at once."""
    return command(
        RequestCode.CONSUMER_SEND_MSG_BACK, group=group, offset=int(message_id[-16:], 16), delayLevel=level
    )


async def fail(wire, message_id, group="g", level=-1):
    response = await wire.call(send_back(message_id, group, level))
    assert response.code == 0, response.remark


def entry(*fields):
    return "\x01".join(map(str, fields)) + "\x02"


def consumption(unique_id, group, time_ms, succeeded=True, request_id="r1", retries=0):
    return entry("SubBefore", time_ms, "region", group, request_id, unique_id, retries, "null") + entry(
        "SubAfter", request_id, unique_id, 25, str(succeeded).lower(), "null", 0 if succeeded else 4
    )


def trace(unique_id, *entries):
    return send_command(TRACE_TOPIC, "".join(entries).encode(), properties={"KEYS": unique_id})
