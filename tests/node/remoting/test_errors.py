import pytest

from kerolox.node.broker import errors
from kerolox.node.remoting.errors import STATUSES, read_refusal, refusal_frame
from kerolox.protocol.frames import Command

KINDS = [
    kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, errors.Refusal) and kind is not errors.Refusal
]


@pytest.mark.parametrize("kind", KINDS)
def test_a_refusal_crosses_the_link_with_its_type_cause_and_remedy(kind):
    sent = kind(next(iter(STATUSES[kind].names), "some_name"), "a cause. With a stop", "A remedy. With one")
    read = read_refusal(refusal_frame(sent, Command(0), writes=False, for_node=True))
    assert type(read) is (errors.Unavailable if kind is errors.NotYet else kind)
    assert (read.error, read.cause, read.remedy) == (sent.error, sent.cause, sent.remedy)


def test_a_refusal_with_only_a_remark_keeps_its_type_and_its_words():
    answer = Command(1, {"error": "master_lost", "outcome": "unknown"}, remark="the link ended. Retry.")
    refusal = read_refusal(answer)
    assert (type(refusal), refusal.cause) == (errors.OutcomeUnknown, "the link ended. Retry")
