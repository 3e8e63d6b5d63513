"""Let a client's request in, or refuse it: first by its signature, then by the right that it declares.

Invariant: a request is checked once, at the node that its client reached, before it is held,
remembered, forwarded or answered.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from kerolox.node.broker.access import User
from kerolox.node.broker.call import Request
from kerolox.node.broker.errors import AccessDenied
from kerolox.node.broker.sends import Send
from kerolox.node.cluster.channel import Channel
from kerolox.node.config.model import UserConfig
from kerolox.node.config.rights import READER, Rights
from kerolox.node.remoting.quirks import admit_unsigned, signed_part
from kerolox.protocol.address import Address
from kerolox.protocol.frames import Command
from kerolox.protocol.signature import ACCESS_KEY, BADLY_SIGNED, UNSIGNED, SecretKey

log = logging.getLogger("kerolox.node")

MAX_LOGGED_REFUSALS = 256  # In each LOG_PERIOD_S, and each of them once.
LOG_PERIOD_S = 3600

_NO_KEY = SecretKey(b"")

R = TypeVar("R", bound=Request[Any] | Send)


class Guard:
    def __init__(self, users: Mapping[str, UserConfig], secrets: Mapping[str, str]) -> None:
        self._users = {
            name: User(name, Rights(user.read, user.write, user.admin, user.groups))
            for name, user in users.items()
        }
        self._keys = {name: SecretKey(secret.encode()) for name, secret in secrets.items()}
        self._logged: set[tuple[str, str]] = set()
        self._log_period = 0

    def admit(self, frame: Command, read: Callable[[Command], R], rights: str | None, client: Channel) -> R:
        """Where only a record knows its topic, the user's rights go along in the field `rights`."""
        if admit_unsigned(frame):
            return read(frame)
        try:
            user = self._identify(frame)
            if rights:
                frame.fields[rights] = user.rights.as_reader if rights == READER else user.rights.as_writer
            request = read(frame)
            request.authorize(user)
        except AccessDenied as refusal:
            self._log(client, refusal)
            raise
        return request

    def _identify(self, frame: Command) -> User:
        name = frame.fields.get(ACCESS_KEY)
        if not name:
            remedy = "Give the client an access key and its secret key"
            raise AccessDenied(UNSIGNED, "the request is not signed", remedy)
        # An unknown name takes as long as a known one. It is never quoted: it may be a misplaced secret.
        key = self._keys.get(name, _NO_KEY)
        is_signed = key.has_signed(frame) or ((part := signed_part(frame)) and key.has_signed(part))
        if not (is_signed and name in self._users):
            cause, remedy = "the access key or its secret key is wrong", "Check both against [users]"
            raise AccessDenied(BADLY_SIGNED, cause, remedy)
        return self._users[name]

    def _log(self, client: Channel, refusal: AccessDenied) -> None:
        """A one-way send gets no answer, and stock consumers keep their errors to themselves."""
        if (period := int(client.last_heard_at // LOG_PERIOD_S)) != self._log_period:
            self._log_period, self._logged = period, set()
        entry = (Address.unpack(client.born_host).host, refusal.cause)
        if entry not in self._logged and len(self._logged) < MAX_LOGGED_REFUSALS:
            self._logged.add(entry)
            log.warning("Refused a client at %s: %s.", *entry)
