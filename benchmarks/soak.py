"""Sends the miniature's server 2,000 mixed requests from 32 clients, under a tight budget of memory.

    python -m benchmarks.soak [--requests 2000]

Each request has a seed, and its answer is compared with the one that it got alone. Some clients leave or stall.
"""

import argparse
import json
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import httpx2 as httpx
import psutil

import ling_edge
from benchmarks.support.serving import events
from ling_edge.chat.model import Model
from ling_edge.cli.demo import WEATHER_QUESTION, WEATHER_TOOL
from ling_edge.engine.engine import Engine
from ling_edge.server.access.policy import AccessPolicy
from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.limits import ServerLimits
from ling_edge.server.running import listen, serving

_CLIENTS = 32
_KINDS = 200  # different requests
_CONTEXT = 640  # tokens, which all sequences share
_SNAPSHOT_BYTES = 5_000_000


def request(number: int) -> dict[str, Any]:
    rng = random.Random(number)
    name = rng.choice(["Alice", "Bob"])
    told = [("user", f"My name is {name}."), ("assistant", f"Nice to meet you, {name}!"), ("user", "What is my name?")]
    preamble = ("system", "You are a helpful assistant. " * rng.choice([1, 25]))
    said, extra = rng.choice(
        [
            ([preamble, ("user", f"What is {rng.randrange(10)} + {rng.randrange(10)}?")], {}),
            (told, {"reasoning_effort": "none", "n": 3}),
            ([("user", "Count to 100.")], {"temperature": 0.3}),
            ([("user", "Count to 100.")], {"stop": ", 2", "frequency_penalty": 0.5, "top_k": 40}),
            ([("user", WEATHER_QUESTION)], {"tools": [WEATHER_TOOL]}),
            ([("user", "Hello")], {"response_format": {"type": "json_object"}, "logprobs": True}),
        ]
    )
    messages = [{"role": role, "content": text} for role, text in said]
    return {"messages": messages, "temperature": 1.5, "seed": number, "max_tokens": 150, "stream": True} | extra


def answer(client: httpx.Client, number: int, habit: str = "stays") -> str | None:
    """Returns all that the reply says, or None if the client leaves before its end."""
    said = []
    with client.stream("POST", "/chat/completions", json=request(number)) as reply:
        reply.raise_for_status()
        for place, event in enumerate(events(reply)):
            if place == 2 and habit == "leaves":
                return None
            if place == 2 and habit == "stalls":
                time.sleep(1)
            (choice,) = event["choices"]
            calls = [call["function"] for call in choice["delta"].pop("tool_calls", ())]  # without their random ids
            if calls or choice["delta"] or choice["finish_reason"]:
                said.append((choice, calls))
    return json.dumps(said)


@contextmanager
def served(model: Model) -> Iterator[httpx.Client]:
    policy = AccessPolicy(None, ())
    limits = ServerLimits(requests=2 * _CLIENTS)  # a client that has left is noticed a moment later
    with listen("127.0.0.1", 0, policy) as listener, serving("miniature", listener, policy, limits) as service:
        threading.Thread(target=service.start(model, RequestDefaults()).run, daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
            yield client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    count = parser.parse_args().requests
    loaded = ling_edge.load(ling_edge.MINIATURE, "cpu")
    engine = Engine(loaded.engine.model, _CONTEXT, pool_tokens=_CONTEXT)
    memory = engine.scheduler.memory
    memory.prefix_cache.budget = _SNAPSHOT_BYTES
    rng = random.Random(0)
    numbers = [rng.randrange(min(_KINDS, count)) for _ in range(count)]
    habits = rng.choices(["stays", "leaves", "stalls"], [8, 1, 1], k=count)
    outcomes = Counter[str]()
    sizes = []
    set_aside = memory.set_aside

    def counted(*arguments: Any, **options: Any) -> None:
        outcomes["times a sequence was set aside"] += 1
        set_aside(*arguments, **options)

    with served(Model(loaded.folder, loaded.files, engine)) as client, patch.object(memory, "set_aside", counted):
        alone = {number: answer(client, number) for number in sorted(set(numbers))}
        with ThreadPoolExecutor(_CLIENTS) as threads:
            for done, (number, said) in enumerate(
                zip(numbers, threads.map(answer, [client] * count, numbers, habits), strict=True), 1
            ):
                outcomes["left early" if said is None else "the same" if said == alone[number] else "different"] += 1
                if done % (count // 5) == 0:
                    sizes.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
    print(", ".join(f"{number:,} {outcome}" for outcome, number in sorted(outcomes.items())))
    print(f"MB of RAM after each fifth, with the clients': {', '.join(sizes)}")
    if outcomes["different"]:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
