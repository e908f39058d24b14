"""A model and a server that the tests of one module share."""

import pytest

import ling_edge

pytest.register_assert_rewrite("tests.server.harness")

from tests.server.harness import running, with_scripted_engine  # noqa: E402


@pytest.fixture(scope="module")
def model(quantized):
    return with_scripted_engine(ling_edge.load(quantized("miniature")))


@pytest.fixture
def engine(model):
    """The shared model's engine, which is put back to running the model after the test."""
    model.engine.calls.clear()
    model.engine.entered.clear()
    model.engine.steps = 0
    yield model.engine
    model.engine.script = None
    model.engine.gate.set()


@pytest.fixture(scope="module")
def client(model):
    with running(model) as client:
        yield client
