"""Answer the requests that are about the whole cluster, on whichever node they reach.

With one replica group, its master answers for topics, and none of this is needed but the look-up by id.
"""

from collections.abc import Callable

from kerolox.node.broker.call import Call
from kerolox.node.broker.errors import Refusal, invalid
from kerolox.node.broker.lookups import WHOLE_ID, check_reader
from kerolox.node.broker.topic_marks import offer
from kerolox.node.broker.topics import Catalog, Topic, no_such_topic
from kerolox.node.cluster.id_lookup import Finder
from kerolox.node.cluster.replica_groups import ReplicaGroups, unreachable
from kerolox.node.cluster.router import Switchboard
from kerolox.node.cluster.topic_tables import TopicTables
from kerolox.node.config.model import ClusterConfig
from kerolox.node.remoting.routes import Routes
from kerolox.protocol.codes import RequestCode, ResponseCode
from kerolox.protocol.errors import ProtocolError
from kerolox.protocol.message_id import MessageId
from kerolox.store import State, Store


class NameServer:
    def __init__(
        self,
        cluster: ClusterConfig,
        groups: ReplicaGroups,
        tables: TopicTables,
        routes: Routes,
        finder: Finder,
        board: Switchboard,
        store: Store,
    ) -> None:
        self._cluster = cluster
        self._groups = groups
        self._tables = tables
        self._routes = routes
        self._finder = finder
        self._board = board
        self._store = store
        self._catalogs: dict[str, Catalog] = {}
        self.takers: dict[int, Callable[[Call], bool]] = {
            RequestCode.GET_ROUTEINFO_BY_TOPIC: self._take,
            RequestCode.GET_BROKER_CLUSTER_INFO: self._take,
            RequestCode.GET_ALL_TOPIC_LIST_FROM_NAMESERVER: self._take,
            RequestCode.VIEW_MESSAGE_BY_ID: self._take_look_up,
        }

    def _take(self, call: Call) -> bool:
        if not self._groups.are_several:
            return False
        if call.request.code == RequestCode.GET_BROKER_CLUSTER_INFO:
            self._groups.look()
            self._routes.cluster_of(call, self._masters(self._groups.names()))
        else:
            serve = (
                self._route if call.request.code == RequestCode.GET_ROUTEINFO_BY_TOPIC else self._list_topics
            )
            call.caller.spawn(call, serve(call))
        return True

    def _take_look_up(self, call: Call) -> bool:
        if WHOLE_ID in call.request.fields:
            call.caller.spawn(call, self._look_up(call))
        return WHOLE_ID in call.request.fields

    async def _route(self, call: Call) -> None:
        name = call.text("topic")
        unsure = await self._tables.refresh(name)
        states = self._states().items()
        found = ((group, self._topic_in(group, state, name, group in unsure)) for group, state in states)
        topics = {group: topic for group, topic in found if topic}
        if not topics:
            raise unreachable(unsure) if unsure else no_such_topic(name)
        # A producer that picks its queue by a key would pick another if some went missing.
        keeps_order = any(topic["order"] for topic in topics.values())
        self._routes.route_of(call, topics, self._masters(list(topics), even_if_out=keeps_order))

    async def _list_topics(self, call: Call) -> None:
        await self._tables.refresh()
        states = self._states().items()
        self._routes.list_of(
            call,
            {name for group, state in states for name in self._catalog(group).all(state)},
            self._store.state,
        )

    async def _look_up(self, call: Call) -> None:
        try:
            message_id = MessageId.parse(call.text(WHOLE_ID))
        except ProtocolError as fault:
            cause, _, remedy = str(fault).rpartition("; ")
            raise invalid("malformed_id", cause, remedy[:1].upper() + remedy[1:]) from None
        found = await self._finder.locate(message_id)
        if found is None:
            cause = f"no message has the id {message_id}"
            raise Refusal(
                ResponseCode.SYSTEM_ERROR, "no_such_message", cause, "Check the id; it may have expired"
            )
        check_reader(call, found.data)
        call.answer(body=found.data)

    def _topic_in(self, group: str, state: State, name: str, is_unsure: bool) -> Topic | None:
        """A group that cannot be asked may have more than `state` shows, even if it is our own.

        So it is taken to have what it would adopt. Left out of a route, its keys would move to other queues.
        """
        topic = self._catalog(group).find(state, name)
        if topic is None and is_unsure and (offered := offer(name, state, self._tables.known().values())):
            return offered.topic
        return topic

    def _states(self) -> dict[str, State]:
        """A group that this node has never heard from has most likely taken over the topics of this one."""
        known = self._tables.known()
        fallback = known.get(self._groups.own) or self._store.state
        return {group: known.get(group, fallback) for group in self._groups.names()}

    def _masters(self, groups: list[str], *, even_if_out: bool = False) -> dict[str, str | None]:
        """Stock clients send to every address that they are given, and ask any of them for a group's members.

        So a group that is out has none. Its queues stay listed, so that consumers do not divide them anew.
        """
        working = [group for group in groups if even_if_out or not self._groups.is_out(group)]
        masters = self._board.masters
        return {group: masters[group].node if group in masters else None for group in working or groups}

    def _catalog(self, group: str) -> Catalog:
        if group not in self._catalogs:
            self._catalogs[group] = Catalog(self._cluster.name, group, self._cluster.auto_create_topics)
        return self._catalogs[group]
