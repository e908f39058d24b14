"""Tells this machine's host names and origins from all others."""

import ipaddress
import re

from ling_edge.errors import LingEdgeError

ANY_ORIGIN = "*"
OPAQUE_ORIGIN = "null"  # which any site can give itself, with a sandboxed frame

_ORIGIN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[a-z0-9._-]*|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?"
)
_DEFAULT_PORTS = {"http": "80", "https": "443"}
# Browsers load other people's pages through these. Every other scheme belongs to a program that is installed here.
_PAGE_SCHEMES = {"file", "ftp", "ipfs", "ipns", "hyper", "dat"}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_local_name(host: str) -> bool:
    """Says whether a browser takes the name for this machine without asking a name server."""
    return is_loopback(host) or host.lower().endswith(".localhost")


def is_local_origin(origin: str) -> bool:
    """Says whether the origin is a page that this machine serves, or the web view of a desktop app."""
    parts = _ORIGIN.fullmatch(origin.lower())
    if not parts:
        return False
    if parts["scheme"] in _DEFAULT_PORTS:
        return is_local_name(parts["host"])
    return parts["scheme"] not in _PAGE_SCHEMES


def parse_origin(text: str) -> str:
    """Returns an origin that the user typed, as a browser would spell it."""
    origin = text.strip().lower()
    if origin in (ANY_ORIGIN, OPAQUE_ORIGIN, "file://"):
        return origin
    origin = origin.removesuffix("/")
    parts = _ORIGIN.fullmatch(origin)
    if not parts or not parts["host"]:
        raise LingEdgeError(
            f"--allow-origin {text} is not an origin. Give a scheme, a host in ASCII and any port, with no path or "
            "wildcard, such as https://chat.example.com:8443."
        )
    if parts["port"] and parts["port"] == _DEFAULT_PORTS.get(parts["scheme"]):
        return f"{parts['scheme']}://{parts['host']}"
    return origin
