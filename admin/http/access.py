"""Who may use the admin port.

Invariant: every route needs a token unless it is listed here, so a new one is guarded from the start.
Without tokens the port is on loopback, where the one stranger is a web page in the user's browser.
"""

import hmac
from hashlib import sha256
from urllib.parse import urlsplit

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from kerolox.admin.http.errors import Forbidden, Unauthorized
from kerolox.admin.http.replies import NODE, READING_METHODS, json_reply
from kerolox.node.config.values import is_loopback
from kerolox.protocol.address import Address

PUBLIC_ROUTES = ("/healthz", "/readyz", "/servingz", "/v1/session", "/", "/console")


async def session(request: web.Request) -> web.Response:
    return json_reply({"auth": bool(request.app[NODE].credentials.tokens), "access": _access(request)})


@web.middleware
async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not request.app[NODE].credentials.tokens and _names_foreign_host(request):
        cause = "this port has no tokens, so it answers only to localhost, and the Host header is another"
        raise Forbidden("foreign_host", cause, "use 127.0.0.1, or set full_token under [access]")
    if _comes_from_other_origin(request):
        cause = "a web page of another origin sent this request"
        raise Forbidden("foreign_origin", cause, "use this node's own console, or call from a server")
    if not _is_public(request):
        _check_token(request)
    return await handler(request)


def _check_token(request: web.Request) -> None:
    access = _access(request)
    if access is None and hdrs.AUTHORIZATION not in request.headers:
        remedy = "send Authorization: Bearer TOKEN; the command line takes --token or KEROLOX_TOKEN"
        raise Unauthorized("token_required", "this node needs a token", remedy)
    if access is None:
        remedy = "send Authorization: Bearer TOKEN, with its full_token or read_token"
        raise Unauthorized("wrong_token", "this node does not know that token", remedy)
    if access != "full" and request.method not in READING_METHODS:
        raise Forbidden("read_only_token", "this token may only read", "use the full token")


def _access(request: web.Request) -> str | None:
    tokens = request.app[NODE].credentials.tokens
    if not tokens:
        return "full"
    scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    shown = _digest(token.strip())
    matches = [access for access, known in tokens.items() if hmac.compare_digest(shown, _digest(known))]
    return matches[0] if matches and scheme.lower() == "bearer" else None


def _digest(token: str) -> bytes:
    """Digests are compared, so that time does not tell even a token's length."""
    return sha256(token.encode(errors="surrogatepass")).digest()


def _is_public(request: web.Request) -> bool:
    """Judged by the route that matched, never by the path as it was spelt."""
    resource = request.match_info.route.resource
    if resource is None or request.method not in READING_METHODS:
        return False
    return resource.canonical in PUBLIC_ROUTES or resource.canonical.startswith("/console/")


def _names_foreign_host(request: web.Request) -> bool:
    """A page can point its own name at 127.0.0.1, but cannot keep that name out of Host."""
    try:
        host = urlsplit(f"//{request.headers.get(hdrs.HOST, 'localhost')}").hostname
    except ValueError:
        return True
    return not (host and is_loopback(Address(host, 0)))


def _comes_from_other_origin(request: web.Request) -> bool:
    """Only a browser sets Sec-Fetch-Site, and that holds behind a proxy that rewrites Host."""
    headers = request.headers
    site = headers.get("Sec-Fetch-Site")
    if site == "same-origin":
        return False
    if hdrs.ORIGIN in headers:
        return headers[hdrs.ORIGIN].partition("://")[2].lower() != headers.get(hdrs.HOST, "?").lower()
    follows_link = headers.get("Sec-Fetch-Dest") == "document" and request.method in READING_METHODS
    return site in ("cross-site", "same-site") and not follows_link
