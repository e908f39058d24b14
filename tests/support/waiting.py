"""Waits for what another thread or process will do."""

import time

PATIENCE = 60  # seconds, after which a wait is a failure


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
