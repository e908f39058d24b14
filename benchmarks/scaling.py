"""Every command and the Python API at one size and at ten times that, with peak memory, on narrow random models.

python -m benchmarks.scaling
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics as python_manual

from tools.make_checkpoint import make_checkpoint

_MANUAL = " ".join(python_manual.values())
_PYTHON = "import sys, ling_edge; model, n = ling_edge.load(sys.argv[1], 'cpu'), int(sys.argv[2]); "
_TRANSFORMERS = """
import sys, torch, transformers, ling_edge.transformers
model, n = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]), int(sys.argv[2])
model.generate(torch.tensor([[5]]), min_new_tokens=n, max_new_tokens=n)
"""
_SERVE = """
import json, threading, urllib.request
from ling_edge.server.access.policy import AccessPolicy
from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.running import listen, serving
with listen("127.0.0.1", 0, AccessPolicy()) as socket, serving("", socket, AccessPolicy()) as service:
    threading.Thread(target=service.start(model, RequestDefaults()).run, daemon=True).start()
    urllib.request.urlopen(f"http://127.0.0.1:{socket.getsockname()[1]}/{path}", json.dumps(body).encode()).read()
"""


def timed(arguments: list[object], stdin: Path) -> str:
    started = time.perf_counter()
    with stdin.open() as source, tempfile.TemporaryFile() as log:
        child = subprocess.Popen([sys.executable, *map(str, arguments)], stdin=source, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(log.read().decode())
    return f"{time.perf_counter() - started:5.1f} s, {usage.ru_maxrss / 1e6:.2f} GB"


def cases(work: Path, times: int) -> dict[str, list[object]]:
    """Ten times the layers, or else ten times the text on the smaller model."""
    source = work / f"source-{times}"
    folder = work / f"model-{times}"
    small = work / "model-1"
    make_checkpoint(source, "tiny", layers=4 * times, shrink=True)
    (text := work / f"text-{times}.txt").write_text(_MANUAL[: 5000 * times])
    ling = ["-m", "ling_edge.cli"]
    quick = ["--method", "fast", "--no-report"]
    out = work / f"out-{times}"

    def python(code: str, count: int) -> list[object]:
        return ["-c", _PYTHON + code, small, count * times]

    turns = "[{'role': role, 'content': 'Hello'} for role in ['user', 'assistant'] * n]"
    hello = "[{'role': 'user', 'content': 'Hello'}]"
    tools = "[{'name': f'tool_{i}', 'parameters': {'properties': {'path': {'type': 'string'}}}} for i in range(n)]"
    return {
        "quantize --method fast, 4 layers": [*ling, "quantize", source, folder, *quick, "--portable"],
        "quantize, 4 layers": [*ling, "quantize", source, f"{out}-a", "--calibration", work / "text-1.txt"],
        "quantize, 5 KB of text": [*ling, "quantize", work / "source-1", f"{out}-b", "--calibration", text],
        "eval, 4 layers": [*ling, "eval", folder, "--reference", source, "--text", work / "text-1.txt"],
        "eval, 5 KB of text": [*ling, "eval", small, "--reference", work / "source-1", "--text", text],
        "verify, 4 layers": [*ling, "verify", folder],
        "export, 4 layers": [*ling, "export", folder, f"{out}-c"],
        "plan, 4 layers": [*ling, "plan", source, "--gpu-memory", "8GB"],
        "doctor, 4 layers": [*ling, "doctor", folder],
        "bench, 2K tokens": [*ling, "bench", small, "--prompt-tokens", 2048 * times],
        "chat, 5 KB piped": [*ling, "chat", small, "--max-tokens", 1],
        "generate, 1K tokens": python(
            "list(model.generate('a', max_tokens=n, logit_bias=dict.fromkeys(model.files.stops, -99)))", 1024
        ),
        "chat, a list of 100": python(
            "model.chat([[{'role': 'user', 'content': f'Say {i}.'}] for i in range(n)], max_tokens=16)", 100
        ),
        "transformers' generate, 256 tokens": ["-c", _TRANSFORMERS, small, 256 * times],
        "logits, 1K tokens": python("model.logits([5] * n)", 1024),
        "HTTP chat, 200 messages": python(
            f"path, body = 'v1/chat/completions', dict(messages={turns}, max_tokens=1){_SERVE}", 100
        ),
        "HTTP Messages, 200 messages": python(
            f"path, body = 'v1/messages', dict(messages={turns}, max_tokens=1){_SERVE}", 100
        ),
        "HTTP Responses, 200 items": python(
            f"path, body = 'v1/responses', dict(input={turns}, max_output_tokens=16){_SERVE}", 100
        ),
        "HTTP chat, 20 tools": python(
            f"path, body = 'v1/chat/completions', dict(messages={hello}, tools={tools}, max_tokens=64){_SERVE}", 20
        ),
        "HTTP chat, 12 choices": python(
            f"path, body = 'v1/chat/completions', dict(messages={hello}, n=n, max_tokens=64){_SERVE}", 12
        ),
        "HTTP tokenize, 100 KB": python(f"path, body = 'tokenize', dict(content='Some text ' * n){_SERVE}", 10_000),
        "HTTP echo, 1K tokens": python(
            f"path, body = 'v1/completions', dict(prompt=[5] * n, echo=True, logprobs=5){_SERVE}", 1024
        ),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        sizes = {times: cases(work, times) for times in (1, 10)}
        for number, name in enumerate(sizes[1]):
            os.environ["LING_EDGE_CACHE"] = str(work / f"cache-{number}")
            print(f"{name:36}", *(timed(sizes[n][name], work / f"text-{n}.txt") for n in sizes), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
