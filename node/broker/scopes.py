"""Bases for the reads that need only the right to one topic, to one group, or to every topic."""

from kerolox.node.broker.access import User
from kerolox.node.broker.call import A, Read


class TopicRead(Read[A]):
    topic: str

    def authorize(self, user: User) -> None:
        user.require_read(self.topic)


class GroupRead(Read[A]):
    group: str

    def authorize(self, user: User) -> None:
        user.require_group(self.group)


class Survey(Read[A]):
    def authorize(self, user: User) -> None:
        user.require_every_topic("survey the broker")
