"""Remember what a connection has said of its consumers and producers, to say it again to a new master."""

from collections.abc import Hashable

from kerolox.node.broker.call import Call, Registration
from kerolox.node.broker.groups import HEARTBEAT_WITHIN_S

MAX_REMEMBERED = 256  # Past either bound the oldest is forgotten, and waits for its client's next heartbeat.
MAX_REMEMBERED_BYTES = 4 * 1024 * 1024


class Registrations:
    def __init__(self) -> None:
        self._latest: dict[Hashable, Call] = {}  # Oldest first.

    def note(self, request: Registration, call: Call) -> None:
        if (subject := request.subject()) is None:
            return
        latest, key = self._latest, (type(request), subject)
        latest.pop(key, None)
        latest[key] = call.replay()
        while (
            len(latest) > MAX_REMEMBERED
            or sum(each.size_bytes for each in latest.values()) > MAX_REMEMBERED_BYTES
        ):
            del latest[next(iter(latest))]

    def replay(self, now: float) -> list[Call]:
        """What a client has stopped repeating is no longer true, and would get a new lifetime."""
        oldest = now - HEARTBEAT_WITHIN_S
        self._latest = {key: call for key, call in self._latest.items() if call.deadline > oldest}
        return [call.replay() for call in self._latest.values()]
