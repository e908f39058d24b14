"""Where ling-edge keeps what it can make again."""

import hashlib
import os
from pathlib import Path


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ling-edge"
    return Path(os.environ.get("LING_EDGE_CACHE") or default).expanduser()


def cache_path(kind: str, key: object) -> Path:
    return cache_root() / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
