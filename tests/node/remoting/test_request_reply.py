from kerolox.node.broker.request_reply import RelayReply
from kerolox.node.remoting.requests import LINK, OPERATIONS, PUSHES
from kerolox.protocol.codes import RequestCode
from tests.node.wire import command


def test_a_reply_that_a_master_of_release_1_relays_is_passed_on_with_its_fields():
    fields = {"producerGroup": "p", "topic": "demo_REPLY_TOPIC", "defaultTopic": "TBW102", "queueId": 0}
    fields |= {"defaultTopicQueueNums": 4, "sysFlag": 1, "bornTimestamp": 2, "flag": 3, "reconsumeTimes": 0}
    fields |= {"properties": "CORRELATION_ID\x017\x02", "unitMode": "false", "storeTimestamp": 5}
    fields |= {"bornHost": "127.0.0.1:1", "storeHost": "127.0.0.1:2"}
    push = command(RequestCode.PUSH_REPLY_MESSAGE_TO_CLIENT, b"pong", **fields)
    relayed = command(9000, push.encode(), operation="push_reply", client="asker")

    request = OPERATIONS["push_reply"].read(relayed)
    assert PUSHES[type(request.push)].write(request.push) == push
    again = LINK[RelayReply].write(request)
    assert (again.code, again.fields) == (relayed.code, relayed.fields)
    assert OPERATIONS["push_reply"].answer(True, relayed).fields == {"taken": "True"}
