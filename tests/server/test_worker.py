"""Failures of the model, and which of them last."""

import openai
import pytest
import torch

from ling_edge.errors import DamagedModel
from tests.server.harness import answer, running, user


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_spares_the_next_request(client, engine, stream):
    engine.script = RuntimeError("a fault that nobody foresaw")
    with pytest.raises(openai.APIError, match="request failed"):
        list(client.chat.completions.create(model="any", messages=user("Hi"), stream=stream))
    engine.script = None
    assert answer(client, "What is 2 + 3?").content == "2 + 3 = 5."


def assert_fails_for_good(model, cause):
    with running(model) as client:
        for _ in range(2):
            response = client.raw.post("/v1/completions", json={"prompt": "a"})
            assert response.status_code == 503
            assert cause in response.json()["error"]["message"]
            model.engine.script = None
        assert client.raw.get("/health").status_code == 503


def test_a_lost_device_lasts(model, engine, monkeypatch):
    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access")

    engine.script = RuntimeError("CUDA error")
    monkeypatch.setattr(torch.cuda if model.device == "cuda" else torch.cpu, "synchronize", synchronize)
    assert_fails_for_good(model, "an illegal memory access). Restart")


def test_a_changed_model_file_lasts(model, engine):
    engine.script = DamagedModel("layer-01.safetensors has changed.")
    assert_fails_for_good(model, "layer-01.safetensors has changed.")
