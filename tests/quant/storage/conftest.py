import pytest

from tests.quant.sources.conftest import hub, waits  # noqa: F401


@pytest.fixture
def release(checkpoint):
    return checkpoint("least-tiny", "int4")
