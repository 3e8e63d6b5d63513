"""What reput would find in a chunk, noted by the master as it writes, so that it need not parse it again.

Invariant: a chunk has a digest only if its records touch nothing but their own queues and the index.
"""

from dataclasses import dataclass, field

from kerolox.store.views.index_files import Keyed
from kerolox.store.views.queue_files import QueueKey


@dataclass(slots=True)
class Digest:
    runs: list[tuple[QueueKey, int, bytes]] = field(default_factory=list)  # First queue offset, entries.
    keyed: list[Keyed] = field(default_factory=list)  # One for each record.
    properties_bytes: int = 0
