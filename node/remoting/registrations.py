"""Remember what a connection has said of its consumers and producers, to say it again to a new master."""

from dataclasses import replace

from kerolox.node.broker.call import Call
from kerolox.node.config.rights import WRITER
from kerolox.node.remoting.heartbeats import MAX_CLIENT_ID_LENGTH, parse_heartbeat
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import ONE_WAY, Command

REGISTERING = frozenset({RequestCode.HEART_BEAT, RequestCode.UNREGISTER_CLIENT})
MAX_REMEMBERED = 256  # Past either bound the oldest is forgotten, and waits for its client's next heartbeat.
MAX_REMEMBERED_BYTES = 4 * 1024 * 1024


class Registrations:
    def __init__(self) -> None:
        self._latest: dict[tuple[int, str, tuple[str, ...]], Command] = {}  # Oldest first.

    def note(self, call: Call) -> None:
        request = call.request
        if request.code == RequestCode.HEART_BEAT:
            beat = parse_heartbeat(request.body)
            client_id, groups = beat.client_id, (*beat.groups, "", *beat.producing)
            rights = {WRITER: request.fields[WRITER]} if WRITER in request.fields else {}
            replay = replace(request, fields=rights, flag=ONE_WAY, remark="")
        else:
            client_id = call.text("clientID")
            left = {name: request.fields.get(name, "") for name in ("consumerGroup", "producerGroup")}
            groups = tuple(left.values())
            groups = groups if len("".join((client_id, *groups))) <= 2 * MAX_CLIENT_ID_LENGTH else ()
            replay = Command(request.code, {"clientID": client_id, **left}, flag=ONE_WAY)
        if not any(groups):
            return
        key = (request.code, client_id, groups)
        self._latest.pop(key, None)
        self._latest[key] = replay
        while len(self._latest) > MAX_REMEMBERED or self._size_bytes() > MAX_REMEMBERED_BYTES:
            del self._latest[next(iter(self._latest))]

    def replay(self) -> list[Command]:
        return list(self._latest.values())

    def _size_bytes(self) -> int:
        return sum(
            len(command.body) + len(command.fields.get(WRITER, "")) for command in self._latest.values()
        )
