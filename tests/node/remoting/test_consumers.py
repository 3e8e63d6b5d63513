import orjson
import pytest

from kerolox.node.broker.subscriptions import Consumer, Subscription
from kerolox.node.remoting.consumers import read_heartbeat
from kerolox.protocol.codes import RequestCode
from tests.node.wire import command

MEMBERS = ("messageModel", "consumeType", "consumeFromWhere")


@pytest.mark.parametrize(
    ("enums", "subscription"),
    [
        (("BROADCASTING", "CONSUME_ACTIVELY", "CONSUME_FROM_TIMESTAMP"), {"subVersion": 7, "codeSet": [1]}),
        (("BroadCasting", "CONSUME_ACTIVELY", "CONSUME_FROM_TIMESTAMP"), {"subVersion": 7, "subString": ""}),
        ((0, 0, 5), {"subVersion": "7", "expressionType": None}),
    ],
    ids=["java", "go", "c++"],
)
def test_every_stock_clients_dialect_gives_the_same_heartbeat(enums, subscription):
    group = {"groupName": "g", "subscriptionDataSet": [{"topic": "t"} | subscription]}
    group |= dict(zip(MEMBERS, enums, strict=True))
    body = orjson.dumps({"clientID": "c", "consumerDataSet": [group], "producerDataSet": None})
    beat = read_heartbeat(command(RequestCode.HEART_BEAT, body))
    traits = {"consumeType": "CONSUME_ACTIVELY", "consumeFromWhere": "CONSUME_FROM_TIMESTAMP"}
    assert beat.consumers == {"g": Consumer({"t": Subscription("*", "TAG", 7)}, True, traits)}
    assert (beat.client_id, beat.producer_groups) == ("c", ())
