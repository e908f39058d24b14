"""How much of the server one client may take."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServerLimits:
    """These limits keep slow, stalled and greedy clients from using up the server's places and memory."""

    requests: int = 32  # being checked, waiting or running
    receive_seconds: float = 60  # for a request's headers to arrive, and again for its body
    stall_seconds: float = 30  # for which a client may read nothing of an answer that is waiting for it
    keep_alive_seconds: float = 10  # a long prompt sends nothing else, and proxies and clients give up
    buffer_bytes: int = 256_000_000  # in all, of answers that have not been read, and again of unfinished bodies
