"""Packs reasoning into the opaque strings that clients send back, so that the server need not store it.

These stand where providers put a signature or a ciphertext. They are encoded, and neither signed nor secret.
"""

from base64 import b64decode, b64encode
from typing import Any

_MARK = b"ling-edge:"


def pack(reasoning: str) -> str:
    return b64encode(_MARK + reasoning.encode()).decode()


def unpack(packed: Any) -> str:
    """Returns the reasoning, or nothing if the string is another provider's."""
    try:
        data = b64decode(packed)
    except (TypeError, ValueError):
        return ""
    return data.removeprefix(_MARK).decode(errors="replace") if data.startswith(_MARK) else ""
