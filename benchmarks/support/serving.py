"""Runs `ling-edge serve` on the CPU for a benchmark."""

import json
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2 as httpx
import psutil


@contextmanager
def server(folder: Path, *options: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, "-m", "ling_edge.cli", "serve", str(folder), "--device", "cpu", "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+/v1", line)))
            threading.Thread(target=deque, args=(process.stderr, 0), daemon=True).start()  # which drops its log
            with httpx.Client(base_url=url, timeout=3600, trust_env=False) as client:
                yield client, psutil.Process(process.pid)
        finally:
            process.terminate()
            process.wait()


def events(response: httpx.Response) -> Iterator[dict[str, Any]]:
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
