"""The server's metrics for Prometheus. They have vLLM's names where it has them, behind the prefix `ling_edge_`."""

from collections.abc import Sequence
from http import HTTPMethod
from typing import TYPE_CHECKING

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import Response

from ling_edge.server.monitoring.record import RequestRecord
from ling_edge.server.service import Service

if TYPE_CHECKING:
    from ling_edge.engine.sequence import Usage

_PREFIX = "ling_edge"
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000)
_SECONDS_PER_TOKEN = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1)
_TOKENS = tuple(2**power for power in range(4, 19))


class Metrics:
    """These are the metrics of one server. No label takes a value that a client chose, so their number is bounded."""

    def __init__(self, service: Service) -> None:
        disable_created_metrics()  # which Prometheus would keep as series of their own
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._gauge("model_ready", "1 while the model can answer").set_function(lambda: service.is_healthy)
        self._gauge("num_requests_running", "Replies that are being generated").set_function(service.running)
        self._gauge("num_requests_waiting", "Replies that wait for their turn").set_function(service.waiting)
        self._requests = self._counter("http_requests", "Requests that have ended", "method", "handler", "status")
        self._prompt = self._counter("prompt_tokens", "Tokens of prompts, reused ones included")
        self._cached = self._counter("prompt_tokens_cached", "Tokens of prompts that were reused")
        self._generated = self._counter("generation_tokens", "Tokens that were generated")
        self._drafted = self._counter("spec_decode_num_draft_tokens", "Tokens that were drafted")
        self._accepted = self._counter("spec_decode_num_accepted_tokens", "Drafted tokens that were accepted")
        self._prompt_length = self._histogram("request_prompt_tokens", "Length of a prompt", _TOKENS)
        self._reply_length = self._histogram("request_generation_tokens", "Length of a reply", _TOKENS)
        self._queue_time = self._histogram("request_queue_time_seconds", "From arrival until the model begins")
        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival until the first token")
        self._latency = self._histogram("e2e_request_latency_seconds", "From arrival until the answer's end")
        self._prefill_time = self._histogram("request_prefill_time_seconds", "Time spent reading a prompt")
        self._decode_time = self._histogram("request_decode_time_seconds", "Time spent writing a reply")
        self._token_time = self._histogram(
            "request_time_per_output_token_seconds", "Mean time between a reply's tokens", _SECONDS_PER_TOKEN
        )

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def observe(self, record: RequestRecord) -> None:
        method = record.method if record.method in HTTPMethod else "other"
        self._requests.labels(method, record.route or "none", record.status).inc()
        if record.queue_seconds is None:
            return
        self._queue_time.observe(record.queue_seconds)
        self._latency.observe(record.seconds)
        if record.usages and record.usages[0].prefill_seconds:
            self._first_token.observe(record.queue_seconds + record.usages[0].prefill_seconds)
        for usage in record.usages:
            self._observe_generation(usage)

    def _observe_generation(self, usage: "Usage") -> None:
        self._prompt.inc(usage.prompt_tokens)
        self._cached.inc(usage.cached_tokens)
        self._generated.inc(usage.new_tokens)
        self._drafted.inc(usage.drafted_tokens)
        self._accepted.inc(usage.accepted_tokens)
        self._prompt_length.observe(usage.prompt_tokens)
        self._reply_length.observe(usage.new_tokens)
        if usage.prefill_seconds:
            self._prefill_time.observe(usage.prefill_seconds)
        if usage.decode_steps:
            self._decode_time.observe(usage.decode_seconds)
            self._token_time.observe(usage.decode_seconds / usage.decode_steps)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(name, meaning, namespace=_PREFIX, registry=self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace=_PREFIX, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        return Histogram(name, meaning, namespace=_PREFIX, registry=self._registry, buckets=buckets)
