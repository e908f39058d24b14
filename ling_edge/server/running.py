"""Listens on a socket. HTTP gets a thread of its own, so that the model stays on the one that loaded it."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from ling_edge.chat.model import Model
from ling_edge.errors import LingEdgeError
from ling_edge.server.access import is_loopback
from ling_edge.server.app import make_app
from ling_edge.server.connection import SHUTDOWN_SECONDS, connection_class
from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.limits import ServerLimits
from ling_edge.server.queue import Queue
from ling_edge.server.worker import Worker

_USUAL_LIMITS = ServerLimits()
_NO_DEFAULTS = RequestDefaults()


class _Server(uvicorn.Server):
    """This server ends its open requests when it shuts down, where uvicorn's would wait for them."""

    def __init__(self, config: uvicorn.Config, queue: Queue) -> None:
        super().__init__(config)
        self._queue = queue

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._queue.close()
        await super().shutdown(sockets)


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Opens the socket. Call it before loading the model, so that a slip costs no time."""
    if key is not None and not (key.isascii() and key.isprintable() and key and key == key.strip()):
        raise LingEdgeError("--api-key must be printable ASCII, not empty, with no space at its ends.")
    if key is None and not is_loopback(host):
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
    model: Model,
    name: str,
    listener: socket.socket,
    key: str | None,
    limits: ServerLimits = _USUAL_LIMITS,
    defaults: RequestDefaults = _NO_DEFAULTS,
) -> Iterator[Worker]:
    """Takes in requests, which are answered while the caller runs the worker. On exit, open ones get an error."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small write waits for the last one's ack
    queue = Queue(limits)
    worker = Worker(model)
    app = make_app(model, name, key, queue, worker, defaults)
    config = uvicorn.Config(app, http=connection_class(limits), log_level="error", lifespan="off", ws="none")
    server = _Server(config, queue)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield worker
    finally:
        server.should_exit = True
        worker.stop()
        thread.join(timeout=SHUTDOWN_SECONDS + 4)
