"""The control links to and from every other node, and the gossip on them.

Each node sends only on the link that it dialled, so two nodes share two links. A silent link is
replaced before it is closed. Hence both links are down only when the peer's process has ended or
something refuses us, and only that counts as `closed`.

Invariant: nothing is queued for a peer. What a link cannot take now is dropped, and said again later.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial

from kerolox.protocol.errors import ProtocolError
from kerolox.replication import lineage
from kerolox.replication.controller import timing
from kerolox.replication.controller.gossip import Gossip, Sighting, Standing, pack_head, unpack
from kerolox.replication.peer.link import Link
from kerolox.replication.peer.peers import PeerError, Peers, PeerSilent

PURPOSE = "control"
GOSSIP, REGISTER = 16, 17
FIRST_REDIAL_S = 0.02
MAX_REDIAL_S = 0.25


class _Channel:
    def __init__(self, name: str) -> None:
        self.name = name
        self.sighting = Sighting(deaf_ticks=timing.ANSWER_TICKS)
        self.incoming: Link | None = None
        self.outgoing: Link | None = None
        self.refused = False  # The outgoing link was closed on us, or the last dial was turned away.
        self.ever_heard = False
        self.met = False  # It has answered, or a first dial has failed.
        self.untold = False  # It has missed our latest gossip.
        self.far = False
        self.due = True  # This tick is one of its own.
        self.dialler: asyncio.Task[None] | None = None
        self.body = b""  # Of its latest gossip, to skip parsing the same again.
        self.serial = 0  # Its latest, which we echo.
        self.echo = 0  # Our latest that it has echoed.
        self.unproven_ticks = 0  # Since the outgoing link was made or last proved itself.
        self.redial_s = FIRST_REDIAL_S
        self.dial_now = asyncio.Event()


class Mesh:
    def __init__(
        self, peers: Peers, names: Iterable[str], first_serial: int, on_news: Callable[[], None]
    ) -> None:
        """`first_serial` is random, so that an echo meant for an earlier run proves nothing."""
        self.running_ticks = 0
        self._on_news = on_news
        self._peers = peers
        self._channels = {name: _Channel(name) for name in sorted(names) if name != peers.name}
        self._own = Sighting()
        self.sightings = {peers.name: self._own} | {n: c.sighting for n, c in self._channels.items()}
        self._first_serial = self._serial = first_serial
        self._body = b""
        self._tasks: asyncio.TaskGroup | None = None  # While it runs.
        self._has_met_all = False

    async def run(
        self, on_message: Callable[[str, Standing, bytes], None], on_closed: Callable[[str, bool], None]
    ) -> None:
        self._on_message, self._on_closed = on_message, on_closed
        self._peers.serve(PURPOSE, self._accept)
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for channel in self._channels.values():
                    channel.dialler = self._tasks.create_task(self._keep_dialled(channel))
                try:
                    await asyncio.Event().wait()
                finally:
                    self._tasks = None
        finally:
            for channel in self._channels.values():
                self._hang_up(channel)

    @property
    def has_met_peers(self) -> bool:
        """Since start-up, each peer has had its chance to say what this node missed."""
        self._has_met_all = self._has_met_all or all(channel.met for channel in self._channels.values())
        return self._has_met_all and self._own.gossip is not None

    def set_nodes(self, names: Collection[str], moved: Collection[str] = ()) -> None:
        """`moved` have another address now."""
        for name in [name for name in self._channels if name not in names]:
            self._hang_up(self._channels.pop(name))
            del self.sightings[name]
        for name in sorted(names):
            if name not in self.sightings:
                channel = self._channels[name] = _Channel(name)
                self.sightings[name] = channel.sighting
                channel.dialler = (
                    self._tasks.create_task(self._keep_dialled(channel)) if self._tasks else None
                )
            elif name in moved and name in self._channels:
                self._channels[name].dial_now.set()
        if self._own.gossip:
            self._body = self._own.gossip.encode()

    @staticmethod
    def _hang_up(channel: _Channel) -> None:
        if channel.dialler:
            channel.dialler.cancel()
        links, channel.incoming, channel.outgoing = (channel.incoming, channel.outgoing), None, None
        for link in filter(None, links):
            link.close()

    def set_near(self, names: Collection[str]) -> None:
        """With all others, time passes more slowly. They must be of the same mind about this node."""
        for name, channel in self._channels.items():
            channel.far = name not in names

    def tick(self) -> None:
        self.running_ticks += 1
        self._own.known_ticks += 1
        for number, channel in enumerate(self._channels.values(), self.running_ticks):
            channel.due = not channel.far or number % timing.FAR_TICKS == 0
            if not channel.due:
                continue
            channel.sighting.tick()
            channel.unproven_ticks += 1
            channel.met |= channel.outgoing is not None and channel.unproven_ticks >= timing.REPLACE_TICKS
            if channel.outgoing and channel.unproven_ticks >= timing.REPLACE_TICKS:
                channel.dial_now.set()
            self._judge(channel)

    def tell(self, gossip: Gossip) -> None:
        self._own.hear(gossip)
        if self._channels:
            self._body = gossip.encode()
        for channel in self._channels.values():
            channel.untold = True
            if channel.due or not channel.far:
                channel.due = False
                self._gossip_to(channel)

    def send(self, name: str, payload: bytes) -> None:
        channel = self._channels.get(name)
        if channel and channel.outgoing and channel.outgoing.writable:
            if channel.untold:
                self._gossip_to(channel)  # It says which cluster id the message belongs to.
            channel.outgoing.send(REGISTER, payload)

    def _gossip_to(self, channel: _Channel) -> None:
        channel.untold = True
        if channel.outgoing and channel.outgoing.writable:
            channel.untold = False
            self._serial += 1
            channel.outgoing.send(GOSSIP, pack_head(self._serial, channel.serial), self._body)

    async def _keep_dialled(self, channel: _Channel) -> None:
        while True:
            channel.dial_now.clear()
            try:
                link = await self._peers.dial(channel.name, PURPOSE)
            except PeerError as error:
                channel.refused |= channel.outgoing is None and not isinstance(error, PeerSilent)
                self._meet(channel)
                self._judge(channel)
            else:
                self._adopt(channel, link)
                await channel.dial_now.wait()
                channel.dial_now.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(channel.redial_s):
                    await channel.dial_now.wait()
            channel.redial_s = min(2 * channel.redial_s, MAX_REDIAL_S)

    def _meet(self, channel: _Channel) -> None:
        if not channel.met:
            channel.met = True
            self._on_news()

    def _adopt(self, channel: _Channel, link: Link) -> None:
        old, channel.outgoing = channel.outgoing, link
        if old:
            old.close()
        channel.refused, channel.unproven_ticks = False, 0
        channel.dial_now.clear()
        link.start(on_close=partial(self._on_close, channel, link))
        self._gossip_to(channel)
        self._judge(channel)

    def _accept(self, link: Link) -> None:
        channel = self._channels.get(link.peer.name)
        if channel is None or self._tasks is None:
            link.close()
            return
        old, channel.incoming = channel.incoming, link
        if old:
            old.close()
        channel.body = b""
        link.start(partial(self._on_frame, channel), partial(self._on_close, channel, link))
        if channel.outgoing is None or channel.unproven_ticks >= timing.DOUBT_TICKS:
            channel.redial_s = min(channel.redial_s, FIRST_REDIAL_S)
            channel.dial_now.set()
        self._judge(channel)

    def _on_close(self, channel: _Channel, link: Link) -> None:
        if link is channel.incoming:
            channel.incoming = channel.sighting.gossip = None
        elif link is channel.outgoing:
            channel.outgoing, channel.refused = None, True
            channel.dial_now.set()
        else:
            return
        self._judge(channel)

    def _judge(self, channel: _Channel) -> None:
        settled = channel.ever_heard or self.running_ticks >= timing.START_UP_TICKS
        closed = settled and channel.refused and channel.incoming is None
        if closed != channel.sighting.closed:
            channel.sighting.closed = closed
            self._on_closed(channel.name, closed)
            self._on_news()

    def _on_frame(self, channel: _Channel, kind: int, payload: bytes) -> None:
        if kind == GOSSIP:
            self._on_gossip(channel, *unpack(payload))
        elif kind == REGISTER and channel.body and channel.sighting.gossip:
            self._require_same_cluster(channel.sighting.gossip)
            self._on_message(channel.name, channel.sighting.gossip.standing, payload)
        else:
            raise ProtocolError(f"a frame of kind {kind} is out of place")

    def _on_gossip(self, channel: _Channel, serial: int, echo: int, body: bytes) -> None:
        sighting = channel.sighting
        first, news = not channel.body, body != channel.body
        gossip = Gossip.decode(body) if news or sighting.gossip is None else sighting.gossip
        if gossip.report.name != channel.name:
            raise ProtocolError(f"it sent a report in the name of {gossip.report.name!r}")
        self._require_same_cluster(gossip)
        news = news and (first or not gossip.says_the_same_as(sighting.gossip))
        sighting.hear(gossip)
        channel.body, channel.serial, channel.ever_heard, sighting.silent_ticks = body, serial, True, 0
        if max(channel.echo, self._first_serial) < echo <= self._serial:
            news |= sighting.answer is None
            channel.echo, channel.redial_s = echo, FIRST_REDIAL_S
            sighting.deaf_ticks = channel.unproven_ticks = 0
            self._meet(channel)
        if first:
            self._gossip_to(channel)  # Completes its round trip without waiting for a tick.
        if news:
            self._on_news()

    def _require_same_cluster(self, gossip: Gossip) -> None:
        """The handshake could not check this if either of us has joined a cluster since."""
        ours, theirs = self._peers.cluster_id, gossip.standing.cluster_id
        if lineage.are_strangers(ours, theirs):
            raise ProtocolError(f"it belongs to the cluster {theirs!r}, and this node to {ours!r}")
