"""Raw Remoting requests, with no retries and no checks of their own."""

import asyncio

import orjson

from kerolox.client.connection import Connection
from kerolox.protocol.batch import encode_batch
from kerolox.protocol.codes import PULL_HAS_FILTER, PULL_MAY_WAIT, RequestCode
from kerolox.protocol.frames import Command
from kerolox.protocol.properties import encode_properties
from kerolox.protocol.record import decode_records


def command(code, body=b"", **fields):
    return Command(code, {name: str(value) for name, value in fields.items()}, body)


def send_command(topic, body=b"x", queue=0, properties=None, code=RequestCode.SEND_MESSAGE_V2, **overrides):
    fields = {"a": "p", "b": topic, "c": "TBW102", "d": 4, "e": queue, "f": 0, "g": 1, "h": 0}
    return command(code, body, **fields | {"i": encode_properties(properties or {}).decode()} | overrides)


def pull_command(topic, offset=0, queue=0, wait_ms=0, tags="*", group="g", **overrides):
    sys_flag = (PULL_MAY_WAIT if wait_ms else 0) | (PULL_HAS_FILTER if tags else 0)
    fields = {
        "consumerGroup": group,
        "topic": topic,
        "queueId": queue,
        "queueOffset": offset,
        "maxMsgNums": 32,
        "sysFlag": sys_flag,
        "commitOffset": 0,
        "suspendTimeoutMillis": wait_ms,
        "subVersion": 0,
        "subscription": tags or "",
    }
    return command(RequestCode.PULL_MESSAGE, **fields | overrides)


def bodies(response):
    return [record.body for record in decode_records(response.body)]


def log_offset(response):
    return int(response.fields["msgId"][-16:], 16)


async def eventually(probe, timeout_s=10):
    """Poll a plain or an async function until it returns something true."""
    async with asyncio.timeout(timeout_s):
        while True:
            result = probe()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
            await asyncio.sleep(0.01)


class Wire:
    def __init__(self, connection):
        self.connection = connection
        self.notices = []
        connection.on_request = self.notices.append

    @classmethod
    async def open(cls, address):
        return cls(await Connection.open(address))

    async def call(self, request):
        return await self.connection.call(request, timeout_s=20)

    async def ask(self, code, body=b"", **fields):
        return await self.call(command(code, body, **fields))

    async def send(self, *arguments, **options):
        return await self.call(send_command(*arguments, **options))

    async def stored(self, *arguments, **options):
        response = await self.send(*arguments, **options)
        assert response.code == 0, response.remark
        return response

    async def send_batch(self, topic, items):
        body = encode_batch((0, body, encode_properties(properties)) for body, properties in items)
        return await self.send(topic, body, code=RequestCode.SEND_BATCH_MESSAGE, m="true")

    async def pull(self, *arguments, **options):
        return await self.call(pull_command(*arguments, **options))

    async def put_topic(self, topic, read=4, write=4, perm=6, **more):
        return await self.ask(
            RequestCode.UPDATE_AND_CREATE_TOPIC,
            topic=topic,
            readQueueNums=read,
            writeQueueNums=write,
            perm=perm,
            **more,
        )

    async def commit(self, topic, offset, group="g", queue=0):
        return await self.ask(
            RequestCode.UPDATE_CONSUMER_OFFSET,
            consumerGroup=group,
            topic=topic,
            queueId=queue,
            commitOffset=offset,
        )

    async def committed(self, topic, group="g", queue=0, zero="false"):
        response = await self.ask(
            RequestCode.QUERY_CONSUMER_OFFSET,
            consumerGroup=group,
            topic=topic,
            queueId=queue,
            setZeroIfNotFound=zero,
        )
        assert response.code in (0, 22), response.remark
        return int(response.fields["offset"]) if response.code == 0 else None

    async def heartbeat(self, client_id, topic="t", tags="*", group="g", version=1):
        subscription = {"topic": topic, "subString": tags, "subVersion": version}
        consumer = {"groupName": group, "subscriptionDataSet": [subscription]}
        body = orjson.dumps({"clientID": client_id, "consumerDataSet": [consumer]})
        return await self.ask(RequestCode.HEART_BEAT, body)

    async def members(self, group="g"):
        response = await self.ask(RequestCode.GET_CONSUMER_LIST_BY_GROUP, consumerGroup=group)
        return orjson.loads(response.body)["consumerIdList"] if response.code == 0 else []

    async def by_key(self, topic, key, **overrides):
        fields = {"maxNum": 64, "beginTimestamp": 0, "endTimestamp": 2**63 - 1} | overrides
        return await self.ask(RequestCode.QUERY_MESSAGE, topic=topic, key=key, **fields)
