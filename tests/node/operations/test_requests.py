"""What operations declare, and how they look on the link to a node of release 1."""

import msgspec
import pytest

from kerolox.node.broker.errors import NotServed
from kerolox.node.operations import requests
from kerolox.node.remoting.operations import LINK

RELEASED = """
    ChangeTopic CreateTopic DeleteGroup DeleteTopic FindRetries FollowParked ListFates ListGroups ListHazards
    ListMessages ListOffsets ListQueues ListSamples ListTopics ResendDeadLetters Search Seek ShowGroup
    ShowTopic SpanDeadLetters Tail WhichResent
"""


async def test_every_released_operation_keeps_its_name_and_is_served(lone):
    assert {codec.operation[0] for codec in LINK.values()} >= set(RELEASED.split())
    assert all(kind.is_declared() for kind in LINK)
    assert LINK.keys() <= lone.nodes["a"].member.mastership.handlers.keys()


@pytest.mark.parametrize(("dry_run", "code"), [(False, 9001), (True, 9000)])
def test_a_write_is_never_repeated_and_its_dry_run_is_a_read(dry_run, code):
    request = requests.DeleteTopic(topic="t", dry_run=dry_run)
    assert (request.writes, request.repeatable) == (not dry_run, dry_run)
    frame = LINK[requests.DeleteTopic].write(request)
    assert (frame.code, frame.fields) == (code, {"operation": "DeleteTopic"})
    assert msgspec.msgpack.decode(frame.body) == {"topic": "t", "dry_run": dry_run}


def test_no_user_has_the_right_to_an_operation():
    with pytest.raises(NotServed):
        requests.ListTopics().authorize(None)
