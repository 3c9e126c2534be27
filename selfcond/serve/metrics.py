"""The server's Prometheus metrics. Label values come from fixed sets, never from a request."""

import uuid

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        server = Info("selfcond_server", "Tells replicas behind one address apart", registry=registry)
        server.info({"replica": uuid.uuid4().hex[:12]})

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, namespace="selfcond", registry=registry)

        def gauge(name: str, about: str) -> Gauge:
            return Gauge(name, about, namespace="selfcond", registry=registry)

        def seconds(name: str, about: str) -> Histogram:
            return Histogram(name, about, namespace="selfcond", registry=registry, buckets=SECONDS)

        self.requests = counter(
            "requests", "HTTP requests; status 499 is a client that left", "route", "status"
        )
        self.finished = counter("rows_finished", "Rows that ended", "reason")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of the rows submitted")
        self.generated_tokens = counter("generated_tokens", "Tokens generated")
        self.failures = counter("step_failures", "Steps that raised an exception")
        self.running = gauge("rows_running", "Rows in the batch")
        self.waiting = gauge("rows_waiting", "Rows queued for the batch")
        self.first_token = seconds("time_to_first_token_seconds", "From a request's arrival to a row's token")
        self.step = seconds("step_seconds", "One step of the batch")
