"""Lets in whoever has the key or, without one, the programs and pages on this machine."""

import hmac
import re
from collections.abc import Iterable, Mapping

from ling_edge.errors import LingEdgeError
from ling_edge.server.access.origins import ANY_ORIGIN, OPAQUE_ORIGIN, is_local_name, is_local_origin, parse_origin
from ling_edge.server.refusal import Refusal


class AccessPolicy:
    """A policy holds the server's key, if it has one, and the origins elsewhere whose pages may use it."""

    def __init__(self, key: str | None = None, origins: Iterable[str] = ()) -> None:
        if key is not None and not (key.isascii() and key.isprintable() and key and key == key.strip()):
            raise LingEdgeError("--api-key must be printable ASCII, not empty, with no space at its ends.")
        self.key = key
        self._origins = {parse_origin(origin) for origin in origins}
        if key is None and (unbounded := self._origins & {ANY_ORIGIN, OPAQUE_ORIGIN}):
            raise LingEdgeError(
                f"--allow-origin {min(unbounded)} would let every web site use the server, so it needs --api-key."
            )

    def check(self, headers: Mapping[str, str]) -> None:
        """Refuses a request that may not use the server."""
        if self.key is not None:
            _check_key(headers, self.key)
            return
        # A site can make a name of its own lead to this machine, which is known as DNS rebinding.
        host = re.sub(r":\d*$", "", headers.get("host", "localhost"))
        if not is_local_name(host):
            message = "Without --api-key the server answers only as localhost or 127.0.0.1."
            raise Refusal(403, message, "host_not_allowed")
        if "origin" in headers:  # which browsers send with every POST
            self.check_origin(headers["origin"])

    def allows_origin(self, origin: str) -> bool:
        return is_local_origin(origin) or origin.lower() in self._origins or ANY_ORIGIN in self._origins

    def check_origin(self, origin: str) -> None:
        if not self.allows_origin(origin):
            message = (
                "This web page may not use the server. Start the server with --allow-origin and the page's origin."
            )
            raise Refusal(403, message, "origin_not_allowed")


def _check_key(headers: Mapping[str, str], key: str) -> None:
    """Either header will do. Clients that send both often have a placeholder in one."""
    offered = [headers.get("x-api-key", "")]
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        offered.append(token)
    if not any(hmac.compare_digest(each.strip().encode(), key.encode()) for each in offered):
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise Refusal(401, message, "invalid_api_key")
