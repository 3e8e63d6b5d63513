"""The rights that a request can require of its user. Each check raises AccessDenied."""

from typing import NamedTuple

from kerolox.node.broker.errors import AccessDenied, quoted
from kerolox.node.config.rights import Rights
from kerolox.protocol.limits import RETRY_PREFIX


class User(NamedTuple):
    name: str
    rights: Rights

    def require_read(self, topic: str) -> None:
        if not self.rights.may_read(topic):
            raise self.denied("read", topic, "read")

    def require_write(self, topic: str, action: str = "send to") -> None:
        if not self.rights.may_write(topic):
            raise self.denied(action, topic, "write")

    def require_group(self, group: str) -> None:
        if not self.rights.may_join(group):
            raise self.denied("consume in the group", group, "groups")

    def require_admin(self, topic: str, action: str = "create, change or delete") -> None:
        if not self.rights.may_administer(topic):
            raise self.denied(action, topic, "admin")

    def require_group_admin(self, group: str) -> None:
        """A group is administered by whoever may administer its retry topic."""
        self.require_group(group)
        self.require_admin(RETRY_PREFIX + group, "change or delete the group whose retry topic is")

    def require_every_topic(self, action: str) -> None:
        if not self.rights.reads_every_topic:
            raise self.denied(f"{action}, which takes the right to read", "*", "read")

    def denied(self, action: str, name: str, key: str) -> AccessDenied:
        if name.startswith(RETRY_PREFIX) and key in ("read", "write"):
            key = "groups"
        cause = f"the user {self.name!r} may not {action} {quoted(name)}"
        return AccessDenied("access_denied", cause, f"Allow it in that user's `{key}`")
