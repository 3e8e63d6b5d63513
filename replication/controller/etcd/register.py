"""The register on etcd: one key holds the value, and another names the leader.

Invariants:
- The value is replaced only if it is the one that the decision was made from, and we still lead.
- A node acts on a value only once it is on its own disk, and never goes back to an older one. So the
  nodes together can tell that etcd was rolled back, and put right what it lost.

Nodes pass new values to each other, and poll etcd besides. There is no watch for a compaction to break.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing, suppress

from msgspec import json
from msgspec.structs import replace

from kerolox.protocol.errors import KeroloxError, ProtocolError
from kerolox.replication import lineage
from kerolox.replication.controller import membership, timing
from kerolox.replication.controller.decide import Decision, View
from kerolox.replication.controller.etcd import rules as etcd_rules
from kerolox.replication.controller.etcd.gateway import (
    MISSING,
    EtcdAccess,
    EtcdError,
    EtcdRefusal,
    Gateway,
    Item,
    open_gateway,
)
from kerolox.replication.controller.etcd.rules import LeaderKey, Statuses
from kerolox.replication.controller.gossip import EtcdStatus, Standing
from kerolox.replication.controller.local_copy import LocalCopy
from kerolox.replication.controller.mesh import Mesh
from kerolox.replication.controller.raft import messages
from kerolox.replication.controller.raft.messages import Relay
from kerolox.replication.controller.state import NO_TIP, ClusterState, Entry, HardState, StoredEntry, Tip
from kerolox.replication.controller.timing import HAND_OVER_S
from kerolox.replication.peer.codec import decode
from kerolox.replication.tasks import wait_until
from kerolox.store.host import Host

log = logging.getLogger("kerolox.controller")

VALUE, LEADER = "value", "leader"
POLL_S = 0.5
REFUSED_RETRY_S = 3.0  # Each login costs etcd a slow hash.
LEASE_S = 3  # It matters only when too few nodes are left to agree that the leader is gone.
TOUCH_TICKS = 25  # A node that has had no answer from etcd for this long cannot lead.


class EtcdRegister:
    def __init__(
        self,
        name: str,
        directory_id: str,
        access: EtcdAccess,
        local: LocalCopy,
        mesh: Mesh,
        host: Host,
        view: Callable[[], View],
        on_change: Callable[[], None],
    ) -> None:
        self.committed: ClusterState | None = None
        self.leader: str | None = None
        self._name = name
        self._directory_id = directory_id
        self._access = access
        self._local = local
        self._mesh = mesh
        self._host = host
        self._view = view
        self._on_change = on_change
        self._signature = f"{name} {host.random_id()}".encode()  # The leader's key, if ours.
        self._held = self._saved = HardState()
        self._status = EtcdStatus(NO_TIP, None, able=False, term=0, content=False)
        self._retired = False
        self._may_decide = False
        self._failure: KeroloxError | None = None
        # What etcd said last.
        self._keys = {VALUE: MISSING, LEADER: MISSING}
        self._found: Tip | None = None  # None while `_trouble` says why.
        self._trouble: str | None = "waiting for etcd to answer"
        self._rolled_back = self._ever_ours = self._warned = False
        # What to ask of it next.
        self._writing: Entry | None = None
        self._claiming = False
        self._ask_now, self._save_now = asyncio.Event(), asyncio.Event()
        self._heard_term = 0
        self._relayed: dict[str, Tip] = {}  # In this tick.
        self._untouched_ticks = self._saving_ticks = self._claim_ticks = self._minority_ticks = 0

    @property
    def standing(self) -> Standing:
        return replace(self._local.standing(self._held, self.leader), etcd=self._status)

    @property
    def stored(self) -> ClusterState | None:
        return self._held.entry.state if self._held.entry else None

    @property
    def writable(self) -> bool:
        is_newest = self._saved is self._held and self._found == self._held.tip
        holds_key = self._keys[LEADER].value == self._signature
        return self._may_decide and holds_key and is_newest and self._writing is None

    async def load(self) -> None:
        self._held = self._saved = await self._local.load(votes_with_others=False)

    async def run(self) -> None:
        try:
            async with open_gateway(self._access) as gateway, asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_saving())
                while True:
                    await self._visit(gateway)
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__

    def tick(self) -> None:
        self._untouched_ticks += 1
        self._saving_ticks = 0 if self._saved is self._held else self._saving_ticks + 1
        self._claim_ticks += 1
        self._minority_ticks += 1
        self._relayed.clear()

    def observe(self, view: View) -> None:
        view = etcd_rules.without_removed(view, self.stored)
        statuses = self._take_stock(view)
        self._relay(statuses)
        holder = self._keys[LEADER].value.decode(errors="replace").partition(" ")[0]
        key = LeaderKey(holder, self._heard_term == self._keys[LEADER].revision) if holder else None
        wait_ticks = etcd_rules.ticks_before_claim(self._name, key, statuses, view)
        if wait_ticks is None:
            self._claim_ticks = 0
        elif self._claim_ticks >= wait_ticks and not self._claiming:
            self._claiming = True
            self._ask_now.set()
        if self._rolled_back and not etcd_rules.obstacle_to_restoring(self._name, statuses, view):
            self._restore()

    def write(self, decision: Decision) -> None:
        term, number = self._held.tip
        self._put(Tip(term, number + 1), decision)

    def on_nodes(self) -> None:
        """Nobody votes, so there is nothing to change."""

    def obstacle_to_recovery(self) -> str | None:
        if self._trouble:
            return f"a recovery would be written to etcd, but {self._trouble}"
        if self._rolled_back or (self._found == NO_TIP and self.stored is None):
            return None
        return "etcd has the controller's value, and needs no majority of the nodes, so nothing is to recover"

    def recover(self, decision: Decision) -> None:
        term, number = self._held.tip
        self._put(Tip(term + 1, number + 1), decision)

    def give_way(self, cluster_id: str) -> None:
        self._local.given_way_to = cluster_id
        self._held, self.committed, self._writing = HardState(), None, None
        self._keys, self._found, self._rolled_back = {**self._keys, VALUE: MISSING}, None, False
        self._save_now.set()
        self._ask_now.set()
        self._on_change()

    def maintain(self, view: View) -> None:
        is_blank = self.stored is None and self._found == NO_TIP and self._writing is None
        is_founder = membership.founder(view) == self._name
        if is_blank and is_founder and not self._local.obstacle_to_founding(view):
            self._put(Tip(1, 1), membership.found(view, self._host.random_id()))

    def waiting_for(self, view: View) -> str | None:
        if self._trouble:
            return self._trouble
        if self.stored is None:
            founder = membership.founder(view)
            if self._found != NO_TIP:
                return "saving the cluster's value"
            return self._local.obstacle_to_founding(view) or f"waiting for {founder} to form the cluster"
        if self._rolled_back:
            view = etcd_rules.without_removed(view, self.stored)
            obstacle = etcd_rules.obstacle_to_restoring(self._name, self._statuses(view), view)
            return f"{self._loss()}: {obstacle or 'putting the newest back'}"
        return None if self.leader else "the controller's leader is out of reach, or being elected"

    async def step_down(self) -> None:
        able = [name for name, status in self._statuses(self._view()).items() if status.able]
        hands_over = self.leader == self._name and able != [self._name]
        if hands_over:
            await wait_until(lambda: self.writable or self.leader != self._name, HAND_OVER_S)
        self._retired = True
        self._on_change()
        if hands_over:
            await wait_until(lambda: self.leader not in (None, self._name), HAND_OVER_S)

    # The peers.

    def _statuses(self, view: View) -> dict[str, EtcdStatus]:
        return etcd_rules.statuses_in(view) | {self._name: self._status}

    def _take_stock(self, view: View) -> Statuses:
        able = (
            self._found not in (None, NO_TIP)
            and not (self._rolled_back or self._retired)
            and self._untouched_ticks < TOUCH_TICKS
            and self._saving_ticks <= timing.STALL_TICKS
        )
        key = self._keys[LEADER]
        term = key.revision if able and key.value == self._signature else 0
        self._status = EtcdStatus(self._held.tip, self._found, able, term, content=False)
        statuses = self._statuses(view)
        self.leader = leader = etcd_rules.leader_among(statuses)
        hears_half = etcd_rules.is_half(len(statuses), view)
        if leader is not None:
            if self._heard_term != statuses[leader].term != key.revision:
                self._ask_now.set()  # To take over at once when it fails, we must know its key as it is.
            self._heard_term = statuses[leader].term
            content = hears_half if leader == self._name else statuses[leader].content
            statuses[self._name] = self._status = replace(self._status, content=content)
        if hears_half:
            self._minority_ticks = 0
        self._may_decide = (
            leader == self._name
            and (hears_half or self._minority_ticks >= etcd_rules.MINORITY_TICKS)
            and all(status.held <= self._held.tip for status in statuses.values())
        )
        return statuses

    def _relay(self, statuses: Statuses) -> None:
        """The leader tells everyone. The others tell the leader, and whoever has none."""
        entry = self._held.entry
        if entry is None or entry.state.voters:  # The latter is Raft's, which may never have committed it.
            return
        for name, status in statuses.items():
            is_our_job = self.leader in (self._name, name) or not status.content
            if is_our_job and max(status.held, self._relayed.get(name, NO_TIP)) < entry.tip:
                self._relayed[name] = entry.tip
                self._mesh.send(name, messages.encode(Relay(entry.tip.term, entry)))

    def on_closed(self, name: str, closed: bool) -> None:
        """`observe` sees it."""

    def on_message(self, name: str, standing: Standing, payload: bytes) -> None:
        message = messages.decode(payload)
        ours, theirs = self.standing.cluster_id, standing.cluster_id
        if standing.etcd is None or theirs is None or not isinstance(message, Relay):
            return
        if message.entry.state.cluster_id != theirs:
            raise ProtocolError("it sent the value of a cluster that it does not belong to")
        if ours == theirs or (
            not ours and membership.may_join(theirs, self._view(), self._mesh.running_ticks)
        ):
            self._hold(message.entry)
            if self.leader in (None, self._name):
                self._ask_now.set()

    # The disk.

    def _hold(self, entry: Entry) -> None:
        if entry.tip > self._held.tip or lineage.supersedes(entry.state.cluster_id, self.standing.cluster_id):
            self._failure = self._failure or self._local.mismatch(entry.state)
            if self._failure is None:
                self._held = HardState(entry.tip.term, None, entry)
            self._save_now.set()
            self._on_change()

    async def _keep_saving(self) -> None:
        """It is first woken when etcd or a peer has had its chance to bring something newer."""
        with closing(self._host.new_worker("controller")) as worker:
            while True:
                await self._save_now.wait()
                self._save_now.clear()
                if self._failure:
                    raise self._failure
                while self._saved is not (held := self._held):
                    if await self._local.save(worker, held):
                        self._saved, self._saving_ticks = held, 0
                entry = self._saved.entry
                if entry and not entry.state.voters and entry.state is not self.committed:
                    self.committed = entry.state
                    self._local.log_commit(entry.state)
                    self._on_change()

    # etcd.

    def _put(self, tip: Tip, decision: Decision) -> None:
        """Nobody votes here. So a node that is later started on Raft cannot lead beside etcd's leader."""
        self._writing = Entry(tip, replace(decision.state, voters={}))
        self._local.decision = decision._replace(state=self._writing.state)
        self._ask_now.set()

    def _restore(self) -> None:
        if self._held.entry and self._writing is None:
            reason = f"{self._loss()}, so this node has put the newest there"
            self.recover(Decision(self._held.entry.state, (reason,)))

    def _loss(self) -> str:
        fault = "is older than the nodes' value" if self._keys[VALUE].revision else "is missing"
        return f"etcd's key {self._access.prefix}{VALUE} {fault}"

    async def _visit(self, gateway: Gateway) -> None:
        self._ask_now.clear()
        writing, claiming, held = self._writing, self._claiming, self._held
        pause_s = POLL_S
        try:
            self._learn(await self._ask(gateway, writing, claiming), held)
            self._note_trouble(None)
        except EtcdError as error:
            self._note_trouble(str(error))
            pause_s = REFUSED_RETRY_S if isinstance(error, EtcdRefusal) else POLL_S
        if writing or claiming:
            self._writing, self._claiming = None, False
        self._save_now.set()
        self._on_change()
        with suppress(TimeoutError):
            async with asyncio.timeout(pause_s):
                await self._ask_now.wait()

    async def _ask(self, gateway: Gateway, writing: Entry | None, claiming: bool) -> dict[str, Item]:
        keys = self._keys
        if writing:
            begins_afresh = writing.tip.term > self._held.tip.term  # Nobody leads then.
            value = json.encode(StoredEntry.of(writing))
            return await gateway.swap(keys, VALUE, value, fence=None if begins_afresh else LEADER)
        if claiming:
            return await gateway.swap(keys, LEADER, self._signature, lease=await gateway.grant_lease(LEASE_S))
        if self._status.term:
            await gateway.renew_lease(keys[LEADER].lease)
        return await gateway.read(keys)

    def _learn(self, keys: dict[str, Item], held_when_asked: HardState) -> None:
        if keys != self._keys:
            # A plan is compared with the keys that it was made from, never with newer ones.
            self._writing, self._claiming, self._claim_ticks = None, False, 0
        is_news = keys[VALUE] != self._keys[VALUE] or self._found is None
        self._keys, self._untouched_ticks = keys, 0
        if is_news:
            entry = self._parse(keys[VALUE])
            self._found = entry.tip if entry else NO_TIP
            if entry:
                self._hold(entry)
        was_rolled_back = self._rolled_back
        # A value that came from a peer since we asked, or from this very answer, proves no loss.
        self._rolled_back = (self._found or NO_TIP) < min(held_when_asked.tip, self._held.tip)
        if self._rolled_back and not was_rolled_back:
            log.warning("%s. No master is elected until every node has said what it holds.", self._loss())

    def _parse(self, item: Item) -> Entry | None:
        """None if the key is missing, or from before a recovery. Raises EtcdError if it is not ours."""
        if not item.revision:
            return None
        key, ours = f"etcd's key {self._access.prefix}{VALUE}", self.standing.cluster_id
        remedy = "give each cluster its own prefix under [controller], or delete the key if nothing uses it"
        try:
            entry = decode(item.value, StoredEntry).load()
        except ProtocolError as error:
            raise EtcdError(f"{key} is not a controller's value ({error}); {remedy}") from None
        if etcd_rules.is_ours(entry.state, ours, self._directory_id):
            self._ever_ours = True
            return None if lineage.supersedes(ours, entry.state.cluster_id) else entry
        whose = f"{key} belongs to the cluster {entry.state.cluster_id!r}"
        if ours is None:
            raise EtcdError(f"{whose}, and no node of that has admitted this one; start them, or {remedy}")
        fault = f"{whose}, but this node's data directory to {ours!r}; check the data setting, or {remedy}"
        # A stranger's write must not stop a node that is serving.
        raise (EtcdError if self._ever_ours or self.committed else KeroloxError)(fault)

    def _note_trouble(self, trouble: str | None) -> None:
        self._trouble = trouble
        if trouble is not None:
            self._found, self._rolled_back, self._writing, self._claiming = None, False, None, False
        if trouble and not self._warned:
            log.warning("The controller cannot use etcd for now: %s.", trouble)
        elif self._warned and not trouble:
            log.info("The controller can use etcd again.")
        self._warned = trouble is not None
