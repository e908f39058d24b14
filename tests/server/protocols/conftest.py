"""The drivers of the three protocols for conversations."""

import pytest

pytest.register_assert_rewrite("tests.server.protocols.drivers")

from tests.server.protocols.drivers import DRIVERS  # noqa: E402


@pytest.fixture(params=DRIVERS)
def driver(request, client, engine):
    """Runs a test once in each protocol."""
    return DRIVERS[request.param](client)
