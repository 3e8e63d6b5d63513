"""The rules for expiry, judged on the ledger, with an account of its own of queues and offsets."""

from collections import Counter

import orjson

from kerolox.protocol.properties import encode_properties
from kerolox.protocol.record import Record, decode_record
from kerolox.store.log.light_queues import light_places


class RetentionRules:
    def __init__(self, world, settings, history, ledger, moment):
        self._world, self._settings, self._history = world, settings, history
        self._ledger, self._moment = ledger, moment
        self._read_to = 0
        self._queues = {}  # For each message: its log offset, when it was confirmed, and the bytes before it.
        self._firsts = Counter()
        self._offsets = {}  # By topic, then by group and queue id.
        self._bytes = 0  # Without padding.
        self._counted = {}
        self._uncounted = set()

    def follow(self, machine):
        while self._read_to < len(self._ledger):
            at = self._read_to
            size = int.from_bytes(self._ledger[at : at + 4])
            record = decode_record(bytes(self._ledger[at : at + size]))
            self._read_to += getattr(record, "size", len(self._ledger))  # Other rules report damage.
            if not isinstance(record, Record):
                continue
            if record.topic == "KEROLOX_STATE":
                for operation in orjson.loads(record.body):
                    self._take(operation, machine)
                if self._uncounted:
                    self._world.fail("loss-counted", f"{sorted(self._uncounted)} lost messages unnoticed")
            else:
                lights = light_places(record.topic.encode(), encode_properties(record.properties))
                for key in [(record.topic, record.queue_id), *((name, 0) for name in lights)]:
                    self._queues.setdefault(key, []).append((at, self._world.now, self._bytes))
            self._bytes += record.size

    def _take(self, operation, machine):
        match operation:
            case ["put", table, key, offset] if table.startswith("offsets/"):
                group, queue_id = key.split("/")
                self._offsets.setdefault(table.removeprefix("offsets/"), {})[group, int(queue_id)] = offset
            case ["put", "losses", group, count] if count > self._counted.get(group, 0):
                self._counted[group] = count
                self._uncounted.discard(group)
            case ["drop_queues", topic]:
                self._offsets.pop(topic, None)
                for key in [key for key in self._queues if key[0] == topic]:
                    del self._queues[key], self._firsts[key]
            case ["delete", "expired", expiry]:
                queue_id, first, as_of, topic = expiry.split("/", 3)
                messages = self._queues.get((topic, int(queue_id)))
                if messages and messages[0][0] < int(as_of):  # Otherwise it is about the topic's last life.
                    self._expire((topic, int(queue_id)), int(first))
                    self._moment("expiry", machine)
            case ["trim", log_start]:
                for key, messages in self._queues.items():
                    if any(at < log_start for at, _, _ in messages[self._firsts[key] :][:1]):
                        self._world.fail(
                            "trim-only-expired", f"a trim to {log_start} takes messages of {key}"
                        )

    def _expire(self, key, first):
        settings, world = self._settings, self._world
        log_offset, confirmed_at, bytes_before = self._queues[key][first - 1]
        is_old = (world.now - confirmed_at) * 1000 >= settings.retention_ms - 1
        is_over = settings.retention_bytes and self._bytes - bytes_before >= settings.retention_bytes / 2
        if not (is_old or is_over):
            world.fail("retention-bound", f"the message at {log_offset} expired early")
        offsets = self._offsets.get(key[0], {})
        behind = {
            group for group, _ in offsets if max(self._firsts[key], offsets.get((group, key[1]), 0)) < first
        }
        may_be_abandoned = world.counts["fault: fill disk"]
        if behind and not (is_over or settings.delete_unread or may_be_abandoned):
            world.fail("owed-kept", f"{key} expired up to {first}, which {sorted(behind)} had yet to read")
        self._history.may_take_unread |= bool(behind)
        self._uncounted |= behind
        self._firsts[key] = max(self._firsts[key], first)
        self._history.expired_below = max(self._history.expired_below, log_offset + 1)
