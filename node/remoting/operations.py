"""How operations cross the link between nodes. Their names and fields must outlive a release."""

from typing import Any

from kerolox.node.operations import requests
from kerolox.node.remoting.codec import LinkCodec, packed

_RELEASED_NAMES = {"ListWarnings": "ListHazards"}

LINK: dict[Any, LinkCodec] = {
    kind: packed(kind, requests.result_type(kind), _RELEASED_NAMES.get(kind.__name__, ""))
    for kind in requests.OPERATIONS
}
