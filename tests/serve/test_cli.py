"""`selfcond serve` as a process."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

import selfcond
from selfcond.model.checkpoint import Checkpoint
from selfcond.serve.running import bind
from selfcond.serve.settings import Settings
from tests.models import tiny_model
from tests.serve.harness import PATIENCE, Client, stream_events


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--host", "0.0.0.0"], "SELFCOND_API_KEY"),
        (["--host", ""], "SELFCOND_API_KEY"),
        (["--host", "::"], "SELFCOND_API_KEY"),
        (["--api-key", ""], "API key is empty"),
        (["--port", "70000"], "65,535"),
        (["--max-rows", "0"], "max_rows"),
        (["--experts", "missing"], "not a folder"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_loaded(cli, folder, monkeypatch, arguments, says):
    monkeypatch.setenv("SELFCOND_API_KEY", "")
    monkeypatch.setattr(Checkpoint, "load", None)
    status, _, error = cli("serve", "--model", "unused", "--experts", folder, *arguments)
    assert status == 1 and says in error and error.count("\n") == 1


def test_a_port_in_use_is_named(cli, folder, tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, error = cli("serve", "--model", tiny_folder, "--experts", folder, "--port", port)
    assert status == 1 and f"port {port}" in error and "--port" in error


def test_a_port_taken_while_the_model_loads_is_named(cli, folder, tiny_folder, monkeypatch):
    with bind("127.0.0.1", 0, Settings()) as rival:
        load, port = Checkpoint.load, rival.getsockname()[1]
        monkeypatch.setattr(Checkpoint, "load", lambda named: rival.listen() or load(named))
        status, _, error = cli("serve", "--model", tiny_folder, "--experts", folder, "--port", port)
    assert status == 1 and f"port {port}" in error and "serving" not in error


def test_it_serves_with_a_key_and_drains_on_sigterm(tiny_folder, folder, tables, tokenizer):
    command = [sys.executable, "-m", "selfcond", "serve", "--model", tiny_folder, "--experts", folder]
    command += ["--port", "0", "--max-rows", "1", "--device", "cpu"]
    environment = os.environ | {"SELFCOND_API_KEY": "s3cret"}
    expected = selfcond.generate(
        tiny_model(), tokenizer, ["The cat"] * 6, tables["pets"].top(12), 100, seed=0
    )
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"serving .* at http://127\.0\.0\.1:(\d+)$", process.stderr.readline())[1])
            assert f"{port}/v1 " in process.stderr.readline() and str(folder) in process.stderr.readline()
            assert "Ctrl-C" in process.stderr.readline()
            assert Client(port).ask("/v1/models")[0] == 401
            body = {
                "prompt": "The cat",
                "max_tokens": 100,
                "n": 6,
                "seed": 0,
                "condition": {"concept": "pets"},
            }
            response = Client(port, "s3cret").send("/v1/completions", body | {"stream": True}).getresponse()
            process.send_signal(signal.SIGTERM)
            *events, last = stream_events(response.read().decode())
            assert (process.wait(PATIENCE), process.stderr.read(), last) == (0, "", "[DONE]")
        finally:
            process.kill()
    choices = [json.loads(event)["choices"][0] for event in events]
    assert ["".join(c["text"] for c in choices if c["index"] == i) for i in range(6)] == expected
