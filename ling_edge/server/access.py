"""Decides who may use the server: whoever has the key or, without one, programs on this machine but no web page."""

import hmac
import ipaddress
import re
from collections.abc import Mapping

from ling_edge.server.refusal import Refusal


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_access(headers: Mapping[str, str], key: str | None) -> None:
    if key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise Refusal(401, message, "invalid_api_key")
        return
    # A page can make a name of its own lead to this machine, and browsers name the page in every POST.
    if not is_loopback(re.sub(r":\d*$", "", headers.get("host", "localhost"))):
        raise Refusal(403, "Without --api-key the server answers only as localhost or 127.0.0.1.")
    if re.match(r"https?:|file:|null", headers.get("origin", ""), re.IGNORECASE):
        raise Refusal(403, "Web pages may not use this server. Call it from the page's own backend.")
