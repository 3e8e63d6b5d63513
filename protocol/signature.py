"""RocketMQ's AccessKey signature: HMAC-SHA1 of the header's values, in order of name, and then the body.

It covers neither the request code nor the fields' names, and has no nonce. So it shows who wrote
some bytes, and only TLS keeps an onlooker from sending them again, or as another request.
"""

import hmac
from binascii import b2a_base64

from kerolox.protocol.frames import Command

ACCESS_KEY = "AccessKey"
SIGNATURE = "Signature"
_SECURITY_TOKEN = "SecurityToken"

# The stable names of the two refusals that no retry and no other topic will get past.
UNSIGNED = "signature_required"
BADLY_SIGNED = "bad_signature"


class SecretKey:
    """Prepared once, which halves the cost of each signature."""

    def __init__(self, secret: bytes) -> None:
        self._keyed = hmac.new(secret, digestmod="sha1")

    def has_signed(self, request: Command) -> bool:
        shown = request.fields.get(SIGNATURE, "").encode()
        if hmac.compare_digest(shown, self.signature(request, (SIGNATURE,))):
            return True
        # Java signs its optional security token and Go does not. Nothing here reads one.
        return _SECURITY_TOKEN in request.fields and hmac.compare_digest(
            shown, self.signature(request, (SIGNATURE, _SECURITY_TOKEN))
        )

    def signature(self, request: Command, left_out: tuple[str, ...]) -> bytes:
        fields, digest = request.fields, self._keyed.copy()
        digest.update("".join([fields[name] for name in sorted(fields) if name not in left_out]).encode())
        digest.update(request.body)
        return b2a_base64(digest.digest(), newline=False)


def sign(request: Command, access_key: str, secret_key: bytes) -> None:
    request.fields[ACCESS_KEY] = access_key
    request.fields[SIGNATURE] = SecretKey(secret_key).signature(request, (SIGNATURE,)).decode()
