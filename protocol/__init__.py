"""RocketMQ's wire and record formats, as pure functions of bytes. Internal: names here may change."""

from kerolox.protocol.kernel import hide_unusable_binaries

hide_unusable_binaries()
