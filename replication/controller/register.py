"""What the controller needs from the place where its value lives: a linearizable register with a leader."""

from typing import Protocol

from kerolox.replication.controller.decide import Decision, View
from kerolox.replication.controller.gossip import Standing
from kerolox.replication.controller.state import ClusterState


class Register(Protocol):
    """Its constructor takes `on_change`, which it calls when one of the properties below has changed."""

    @property
    def standing(self) -> Standing: ...

    @property
    def stored(self) -> ClusterState | None:
        """The newest value on this node, which may never be committed."""

    @property
    def committed(self) -> ClusterState | None:
        """It never goes back, but is None again after a recovery."""

    @property
    def leader(self) -> str | None: ...

    @property
    def writable(self) -> bool:
        """This node leads, and `committed` is the newest value."""

    async def load(self) -> None: ...

    async def run(self) -> None:
        """Until cancelled. Raises a KeroloxError if the node must stop."""

    def tick(self) -> None: ...

    def observe(self, view: View) -> None:
        """Take in what the peers say. It comes before every use of `leader` and `writable` to decide."""

    def write(self, decision: Decision) -> None:
        """Replace `committed`, unless another leader does so first. Only while `writable`."""

    def on_message(self, name: str, standing: Standing, payload: bytes) -> None:
        """From a peer's register."""

    def on_closed(self, name: str, closed: bool) -> None:
        """Both links with a peer are down, or no longer."""

    def on_nodes(self) -> None:
        """The mesh has gained or lost nodes."""

    def obstacle_to_recovery(self) -> str | None:
        """Why this back end cannot `recover` now."""

    def recover(self, decision: Decision) -> None:
        """Start again from this value, whose `cluster_id` supersedes ours, without a majority."""

    def give_way(self, cluster_id: str) -> None:
        """The cluster was recovered without this node. Forget the value, durably, and await the new one."""

    def maintain(self, view: View) -> None:
        """Do the register's own business, such as creating the first value."""

    def waiting_for(self, view: View) -> str | None:
        """Why there is no value or no leader."""

    async def step_down(self) -> None: ...
