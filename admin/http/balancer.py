"""Tell a load balancer whether to keep its clients at this node.

A balancer cuts every connection to a node that fails this probe. /readyz would have it cut them all
during each election, and lock consumers out while a full disk refuses sends.
"""

import asyncio
import math
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from kerolox.admin.http.cluster import Probe
from kerolox.admin.http.errors import NotReady
from kerolox.admin.http.replies import NODE

GRACE_S = 1.5  # Longer than a node is unready while a silent master is replaced.


@dataclass
class LastPass:
    at: float = -math.inf


LAST_PASS = web.AppKey("last_pass", LastPass)


async def serving(request: web.Request) -> Probe:
    node, last_pass, now = request.app[NODE], request.app[LAST_PASS], asyncio.get_running_loop().time()
    reason = node.unready_reason()
    if reason is None or _is_so_on_every_node(reason, node.cluster_view()):
        last_pass.at = now
    elif now > last_pass.at + GRACE_S:
        raise NotReady("not_ready", reason, "send clients to another node")
    return Probe("ready")


def _is_so_on_every_node(reason: str, view: dict[str, Any]) -> bool:
    """The reason is the master's own, and the controller has a leader that could have replaced it."""
    refusals = [node["unready"] for node in view["nodes"] if node["role"] == "master"]
    return reason in refusals and view["controller"]["leader"] is not None
