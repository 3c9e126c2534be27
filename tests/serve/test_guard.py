"""The API key, what a web page can do to a server without one, and the limit on bodies."""

import openai
import pytest

from selfcond.serve import routes
from tests.serve.harness import Client, answer

PATH, BODY = "/v1/completions", {"prompt": "a", "max_tokens": 1}


def test_a_key_guards_everything_but_health_and_the_page(serve):
    with serve(api_key="s3cret") as server:
        assert server.openai.models.retrieve("tiny").id == "maker/tiny" and server.ask(PATH, BODY)[0] == 200
        assert server.ask(PATH, BODY, {"host": "models.example"})[0] == 200
        with pytest.raises(openai.AuthenticationError), Client(server.port, "s3cre").openai as wrong:
            wrong.models.list()
        stranger = Client(server.port)
        for given in ("", "Bearer", "Bearer s3cret2", "Basic s3cret", "s3cret", "Bearer é"):
            assert stranger.ask(PATH, BODY, {"authorization": given})[0] == 401
        for path in ("/v1/models", "/v1/concepts", "/metrics", "/health/../metrics", "/nothing"):
            assert stranger.ask(path)[0] == 401
        assert stranger.ask("/health")[0] == stranger.ask("/")[0] == 200
        assert "s3cret" not in repr(server.service.settings)


def test_without_a_key_only_loopback_names_and_peers_are_answered(server):
    for host in ("localhost", "LOCALHOST:80", f"127.0.0.1:{server.port}", "[::1]", "[::1]:8000"):
        assert server.ask("/v1/concepts", None, {"host": host})[0] == 200
    for host in ("rebound.example", "127.0.0.1.example:8000", "localhost.example", ""):
        assert server.ask("/v1/concepts", None, {"host": host})[0] == 403
    # uvicorn believes a proxy on loopback about the peer.
    assert server.ask(PATH, BODY, {"x-forwarded-for": "192.0.2.1"})[0] == 403


def test_another_sites_page_cannot_post(server):
    for kind in ("text/plain", "text/plain; application/json", "application/x-www-form-urlencoded", ""):
        assert server.ask(PATH, BODY, {"content-type": kind})[0] == 415
    connection = server.send("/health")
    connection.getresponse().read()
    preflight = {"origin": "http://other.example", "access-control-request-method": "POST"}
    connection.request("OPTIONS", PATH, headers=preflight)
    assert "access-control-allow-origin" not in connection.getresponse().headers
    connection.close()


def test_a_large_body_is_refused_unread(server):
    assert server.ask(PATH, b"{", {"content-length": str(10**12)})[0] == 413
    assert server.ask(PATH, iter([b" " * 8000] * 3))[0] == 413  # chunked, so with no length
    assert server.ask(PATH, b'{"prompt": "a"}'.ljust(20_000))[0] == 200
    assert server.ask(PATH, b'{"prompt": "a"}'.ljust(20_001))[0] == 413


def test_a_body_that_stalls_is_given_up(server, monkeypatch):
    monkeypatch.setattr(routes, "BODY_SECONDS", 0.05)
    assert answer(server.send(PATH, b"{", {"content-length": "100"}))[0] == 408
