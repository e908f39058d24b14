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
from ling_edge.server.worker import Worker


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Before the model is loaded, so that a slip costs no time."""
    if key is not None and not (key.isascii() and key.isprintable() and key and key == key.strip()):
        raise LingEdgeError("--api-key must be printable ASCII, not empty, with no space at its ends.")
    if key is None and not is_loopback(host):
        raise LingEdgeError(f"Other machines could reach --host {host}, so it needs --api-key (or LING_EDGE_API_KEY).")
    try:
        return socket.create_server((host.strip("[]"), port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise LingEdgeError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None


@contextmanager
def serving(model: Model, name: str, listener: socket.socket, key: str | None) -> Iterator[Worker]:
    """Requests are taken in until this ends, and answered while the caller runs the worker."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small write waits for the last one's ack
    worker = Worker(model)
    settings = uvicorn.Config(make_app(model, name, worker, key), log_level="error", lifespan="off", ws="none")
    server = uvicorn.Server(settings)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield worker
    finally:
        server.should_exit = True
        thread.join(timeout=1)
