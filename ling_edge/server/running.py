"""Listens on a socket. HTTP gets a thread of its own, so that it answers while the caller loads the model."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from ling_edge.errors import LingEdgeError
from ling_edge.server.access.origins import is_loopback
from ling_edge.server.access.policy import AccessPolicy
from ling_edge.server.app import make_app
from ling_edge.server.connection import SHUTDOWN_SECONDS, connection_class
from ling_edge.server.limits import ServerLimits
from ling_edge.server.queue import Queue
from ling_edge.server.service import Service

_USUAL_LIMITS = ServerLimits()


class _Server(uvicorn.Server):
    """This server ends its open requests when it shuts down, where uvicorn's would wait for them."""

    def __init__(self, config: uvicorn.Config, queue: Queue) -> None:
        super().__init__(config)
        self._queue = queue

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._queue.close()
        await super().shutdown(sockets)


def listen(host: str, port: int, policy: AccessPolicy) -> socket.socket:
    if policy.key is None and not is_loopback(host):
        raise LingEdgeError(f"Other machines could reach --host {host}, so it needs --api-key (or LING_EDGE_API_KEY).")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family)
    except (OSError, TypeError) as error:
        raise LingEdgeError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None


@contextmanager
def serving(
    name: str, listener: socket.socket, policy: AccessPolicy, limits: ServerLimits = _USUAL_LIMITS
) -> Iterator[Service]:
    """Answers at once, with a 503 until the caller starts the service. On exit, open requests get an error."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small write waits for the last one's ack
    service = Service(name, limits)
    config = uvicorn.Config(
        make_app(service, policy),
        http=connection_class(limits),
        log_config=None,
        log_level="error",
        lifespan="off",
        ws="none",
    )
    config.load()  # here, so that HTTP's thread has little to import while this one imports torch
    server = _Server(config, service.queue)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield service
    finally:
        server.should_exit = True
        service.stop()
        thread.join(timeout=SHUTDOWN_SECONDS + 4)
