"""What the server tells Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from shardwise.serve.request import Load

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_LOAD = {
    "running": ("requests_running", "The answers that are being made."),
    "waiting": ("requests_waiting", "The answers that wait for room."),
    "pages": ("cache_pages", "The pages of the key-value cache."),
    "free_pages": ("cache_pages_free", "The pages that no answer holds."),
    "preemptions": ("preemptions", "How often an answer lost its pages to older ones."),
}


class Metrics:
    def __init__(self, load: Callable[[], Load]) -> None:
        self.registry = CollectorRegistry()
        own: dict = {"namespace": "shardwise", "registry": self.registry}
        self.responses = Counter("responses", "The responses, by their status.", ["status"], **own)
        self.tokens = Counter(
            "tokens", "The tokens of prompts, of cached prefixes, and of answers.", ["kind"], **own
        )
        self.first_token = Histogram(
            "first_token_seconds", "The time to a first token.", buckets=SECONDS, **own
        )
        self.duration = Histogram("request_seconds", "The time to the last token.", buckets=SECONDS, **own)
        for field, (name, meaning) in _LOAD.items():
            Gauge(name, meaning, **own).set_function(lambda field=field: getattr(load(), field))  # type: ignore[misc]
