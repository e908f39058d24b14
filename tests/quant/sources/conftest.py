"""Points the real hub client at the stand-in server, whatever the environment says."""

import os
import threading
import time

import pytest
from huggingface_hub import constants

from tests.support.hub_server import Hub


@pytest.fixture
def waits(monkeypatch):
    """The seconds of the test's own sleeps, none of which is really taken. Other threads sleep as usual."""
    seconds = []
    test_thread = threading.current_thread()
    real_sleep = time.sleep

    def sleep(duration):
        if threading.current_thread() is test_thread:
            seconds.append(duration)
        else:
            real_sleep(duration)

    monkeypatch.setattr(time, "sleep", sleep)
    return seconds


@pytest.fixture
def hub(tmp_path, tmp_path_factory, monkeypatch, waits):
    for name in list(os.environ):
        if name.startswith("HF_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    # Xet's client reads these once, and keeps its logs in that folder for as long as the process lives.
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path_factory.getbasetemp() / "xet"))
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "0")
    monkeypatch.setenv("HF_XET_TELEMETRY_ENABLED", "0")
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "ENDPOINT": server.url,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_DISABLE_SYMLINKS": False,
            "HF_HUB_DISABLE_SHARED_BLOBS": False,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
            "HF_HUB_DOWNLOAD_TIMEOUT": constants.DEFAULT_DOWNLOAD_TIMEOUT,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()
