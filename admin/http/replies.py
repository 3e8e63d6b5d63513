"""How the API answers.

Invariant: every error is JSON with a stable code, a cause and a remedy, and never a traceback.
"""

import logging
from typing import Literal

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from kerolox.node.broker.errors import Refusal
from kerolox.node.node import Node
from kerolox.protocol.codes import ResponseCode
from kerolox.protocol.errors import KeroloxError

log = logging.getLogger("kerolox.admin")

NODE = web.AppKey("node", Node)
# Replies hold users' text, which a browser must not take for a page.
JSON_HEADERS = {"Content-Type": "application/json", "X-Content-Type-Options": "nosniff"}

_STATUS_BY_CODE = {
    ResponseCode.INVALID_PARAMETER: 400,
    ResponseCode.MESSAGE_ILLEGAL: 400,
    ResponseCode.SUBSCRIPTION_PARSE_FAILED: 400,
    ResponseCode.NO_PERMISSION: 409,
}
_STATUS_BY_NAME = {"cannot_switch_over": 409, "system_topic": 409}


class Error(msgspec.Struct):
    error: str
    cause: str
    remedy: str
    outcome: Literal["not_stored", "unknown"] | msgspec.UnsetType = msgspec.UNSET


class ApiError(Exception):
    def __init__(self, status: int, error: str, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.status = status
        self.body = {"error": error, "cause": cause, "remedy": remedy[:1].upper() + remedy[1:]}

    @classmethod
    def from_refusal(cls, refusal: Refusal) -> "ApiError":
        status = _STATUS_BY_NAME.get(refusal.error) or _STATUS_BY_CODE.get(refusal.code, 503)
        is_missing = refusal.error.startswith("no_such_")
        return cls(404 if is_missing else status, refusal.error, refusal.cause, refusal.remedy)


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body) + b"\n", status=status, headers=JSON_HEADERS)


def started_node(request: web.Request) -> Node:
    node = request.app[NODE]
    if not node.started.is_set():
        raise ApiError(503, "starting", "the node is still opening its store", "wait, or ask another node")
    return node


@web.middleware
async def explain_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as raised:
        if request.writer.output_size:  # Too late for another status, so the connection is cut instead.
            if request.transport:
                request.transport.abort()
            raise
        error = _explain(request, raised)
        reply = json_reply(error.body, error.status)
        if isinstance(raised, web.HTTPMethodNotAllowed):
            reply.headers["Allow"] = raised.headers["Allow"]
        elif error.status == 401:
            reply.headers["WWW-Authenticate"] = "Bearer"
        return reply


def _explain(request: web.Request, raised: Exception) -> ApiError:
    match raised:
        case ApiError():
            return raised
        case Refusal():
            error = ApiError.from_refusal(raised)
            if request.method not in ("GET", "HEAD"):
                error.body["outcome"] = raised.outcome
            return error
        case KeroloxError():
            return ApiError(503, "unavailable", str(raised), "try again, or ask another node")
        case web.HTTPNotFound():
            cause = f"nothing is at {request.path[:200]!r}"
            return ApiError(404, "no_such_route", cause, "see /openapi.json for the routes")
        case web.HTTPMethodNotAllowed():
            remedy = f"use {' or '.join(sorted(raised.allowed_methods))}"
            return ApiError(405, "wrong_method", f"this path does not take {request.method}", remedy)
    log.error("Could not answer %s %.200s", request.method, request.path, exc_info=raised)
    return ApiError(500, "internal_error", "the node met a bug of its own", "report it, with the node's log")
