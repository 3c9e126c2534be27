"""A real server on loopback, in a thread of this process, over a model that a test can hold or break."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families

from selfcond.serve.app import Server
from selfcond.serve.running import bind
from selfcond.serve.service import Service
from selfcond.serve.settings import Settings

PATIENCE = 120  # seconds; only a failing test waits that long
JSON = {"content-type": "application/json"}


def wait_until(happened):
    deadline = time.monotonic() + PATIENCE
    while not happened():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Client:
    def __init__(self, port, key=None):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.headers = JSON | ({"authorization": f"Bearer {key}"} if key else {})
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=PATIENCE
        )

    def send(self, path, body=None, headers=None):
        """The connection, with the request sent and the answer not yet read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, self.headers | (headers or {}))
        return connection

    def ask(self, path, body=None, headers=None):
        return answer(self.send(path, body, headers))

    def text(self, **body):
        status, reply = self.ask("/v1/completions", body)
        assert status == 200, reply
        return reply["choices"][0]["text"]

    def samples(self):
        return [
            s for family in text_string_to_metric_families(self.ask("/metrics")[1]) for s in family.samples
        ]

    def metric(self, name, **labels):
        found = [s for s in self.samples() if s.name == f"selfcond_{name}"]
        return sum(s.value for s in found if labels.items() <= s.labels.items())


def answer(connection):
    """(status, JSON or text)."""
    with closing(connection):
        response = connection.getresponse()
        data = response.read().decode()
    return response.status, json.loads(data) if "json" in response.headers["content-type"] else data


def stream_events(data):
    return [line.removeprefix("data: ") for line in data.split("\n\n") if line]


class Gate:
    """Stands before each forward pass of a model."""

    def __init__(self, model):
        self.passes = self.failures = 0  # so far; still to come
        self.allowed = float("inf")
        self.blocked = False
        self._changed = threading.Condition()
        model.register_forward_pre_hook(self._pass)

    def _pass(self, module, args):
        with self._changed:
            self.blocked = True
            self._changed.wait_for(lambda: self.passes < self.allowed, PATIENCE)
            self.blocked = False
            self.passes += 1
        if self.failures:
            self.failures -= 1
            raise RuntimeError("out of memory")

    def allow(self, passes=float("inf")):
        with self._changed:
            self.allowed = self.passes + passes
            self._changed.notify_all()

    def wait_blocked(self):
        wait_until(lambda: self.blocked and self.passes >= self.allowed)


@contextmanager
def serving(model, tokenizer, folder, **settings):
    settings = Settings(**{"name": "maker/tiny", "api_key": None} | settings)
    gate = Gate(model)
    with bind("127.0.0.1", 0, settings) as listener, Service(model, tokenizer, folder, settings) as service:
        ready = threading.Event()
        client = Client(listener.getsockname()[1], settings.api_key)
        client.gate, client.service, client.server = gate, service, Server(service, ready.set)
        client.thread = threading.Thread(target=client.server.run, args=[[listener]])
        client.thread.start()
        try:
            assert ready.wait(PATIENCE)
            yield client
        finally:
            gate.allow()
            client.openai.close()
            client.server.should_exit = True
            client.thread.join()


def wait_submitted(client, rows):
    """Until that many rows are in the batcher's hands, even while it is held in a step."""
    wait_until(lambda: sum(len(job.rows) for job in list(client.service._jobs)) == rows)
    client.ask("/health")  # the loop has then finished handing them over
