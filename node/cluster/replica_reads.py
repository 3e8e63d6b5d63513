"""What a node that is not the master answers from its own copy of the log."""

from kerolox.node.broker.call import Call, Handled, Handlers, Work
from kerolox.node.broker.lookups import FindByOffset, Lookups
from kerolox.node.broker.reads import Reads


def replica_reads(reads: Reads) -> Handlers:
    lookups = Lookups(reads)

    def find_by_offset(request: FindByOffset, call: Call) -> Work | Handled:
        """Confirmed records are the same on every replica, so an id in our log needs no master."""
        return lookups.find_by_offset(request, call) if reads.holds(request.log_offset) else Handled.NOT_HERE

    return {FindByOffset: find_by_offset}
