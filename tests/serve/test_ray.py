"""Two replicas on a local Ray cluster."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import selfcond
from tests.models import tiny_model
from tests.ray_cluster import local_cluster
from tests.serve.harness import Client, stream_events, wait_until

serve = pytest.importorskip("ray.serve")
from selfcond.serve.ray_app import build  # noqa: E402

PATH = "/v1/completions"


@pytest.mark.parametrize(
    ("change", "says"),
    [({"replica": 2}, "replica:"), ({"max_rows": "0"}, "max_rows is 0"), ({"any_model": "x"}, "any_model")],
)
def test_a_wrong_argument_is_named(change, says):
    with pytest.raises(selfcond.SelfcondError, match=says):
        build({"model": "unused", "experts": "unused"} | change)


def by_replica(client, name, **labels):
    """A metric of both replicas. Each scrape reaches one of them."""
    found = {}

    def scrape():
        samples = client.samples()
        replica = next(s.labels["replica"] for s in samples if s.name == "selfcond_server_info")
        wanted = [s for s in samples if s.name == f"selfcond_{name}" and labels.items() <= s.labels.items()]
        found[replica] = sum(s.value for s in wanted)
        return len(found) == 2

    wait_until(scrape)
    return list(found.values())


def test_two_replicas_give_the_librarys_text(tiny_folder, folder, tables, tokenizer, monkeypatch):
    ks = range(5, 45)
    expected = selfcond.generate(
        tiny_model(), tokenizer, ["The cat"] * len(ks), list(map(tables["pets"].top, ks)), 16
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = Client(port, "s3cret")

    def ask(i):
        body = {"prompt": "The cat", "seed": i, "condition": {"concept": "pets", "k": ks[i]}}
        if i % 2:
            return client.text(**body)
        *events, _ = stream_events(client.ask(PATH, body | {"stream": True})[1])
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)

    with local_cluster():
        monkeypatch.setenv("SELFCOND_API_KEY", "s3cret")  # the cluster's own processes lack it
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            # As `serve run` gives them.
            arguments = {"model": str(tiny_folder), "experts": str(folder), "replicas": "2", "max_rows": "2"}
            serve.run(build(arguments | {"name": "tiny"}))
            with ThreadPoolExecutor(8) as pool:
                assert list(pool.map(ask, range(len(ks)))) == expected
            shares = by_replica(client, "requests_total", route=PATH, status="200")
            assert sum(shares) == len(ks) and all(shares)
            assert [model.id for model in client.openai.models.list()] == ["tiny", "tiny:pets"]
            assert Client(port).ask(PATH, {"prompt": "a"})[0] == 401
            assert client.ask(PATH, {"prompt": "a", "n": 0})[1]["error"]["param"] == "n"

            leaving = client.send(PATH, {"prompt": "a", "n": 128, "max_tokens": 250, "stream": True})
            response = leaving.getresponse()
            assert response.readline().startswith(b"data: ")
            response.close()
            leaving.close()
            wait_until(lambda: any(by_replica(client, "rows_finished_total", reason="cancelled")))
        finally:
            serve.shutdown()
