"""How the requests that one node makes of another look on the link, where they are not MessagePack."""

from typing import Any

from kerolox.node.broker.call import Request
from kerolox.node.broker.lookups import FindByOffset
from kerolox.node.cluster.hand_over import SwitchOver
from kerolox.node.remoting.codec import OPERATE, OPERATION, LinkCodec, body_of, codec
from kerolox.protocol.codes import RequestCode
from kerolox.protocol.frames import Command

_SWITCHOVER = "switchover"

LINK: dict[type[Request[Any]], LinkCodec] = {
    SwitchOver: LinkCodec(
        lambda asked: Command(
            OPERATE, {OPERATION: _SWITCHOVER, "to": asked.to, "dry_run": str(asked.dry_run)}
        ),
        lambda answer: None,
        (_SWITCHOVER, codec(SwitchOver, dry_run="dry_run")),
    ),
    FindByOffset: LinkCodec(
        lambda asked: Command(RequestCode.VIEW_MESSAGE_BY_ID, {"offset": str(asked.log_offset)}), body_of
    ),
}
