"""What a node answers from its own copy of the log: at once where that is certain, or when no master can."""

from kerolox.node.broker.call import Call
from kerolox.node.broker.errors import Refusal
from kerolox.node.broker.lookups import Lookups
from kerolox.node.broker.pulls import PULLS, answer_empty
from kerolox.node.broker.topics import Catalog
from kerolox.node.remoting.routes import Routes
from kerolox.protocol.codes import RequestCode
from kerolox.store import Store


class StandIn:
    def __init__(self, name: str, store: Store, catalog: Catalog, routes: Routes) -> None:
        self._name = name
        self._store = store
        self._catalog = catalog
        self._routes = routes
        self._lookups = Lookups(store)

    def answers_first(self, call: Call) -> bool:
        """Confirmed records are the same on every replica, so an id in our log needs no master."""
        if call.request.code != RequestCode.VIEW_MESSAGE_BY_ID or not self._holds(call.number("offset")):
            return False
        call.caller.spawn(call, self._lookups.find_by_offset(call))
        return True

    def answer_instead(self, call: Call, refusal: Refusal, master: str | None) -> None:
        """A stale route is better than none: whichever node it names will forward. "No such topic" is not."""
        code, state = call.request.code, self._store.state
        if code in PULLS:
            answer_empty(call)
        elif code == RequestCode.GET_ROUTEINFO_BY_TOPIC and self._catalog.find(state, call.text("topic")):
            self._routes.route(call, state, master or self._name)
        elif code == RequestCode.GET_BROKER_CLUSTER_INFO:
            self._routes.cluster(call, master or self._name)
        elif not self.answers_first(call):
            call.refuse(refusal)

    def _holds(self, log_offset: int) -> bool:
        return self._store.log_start <= log_offset < self._store.dispatched
