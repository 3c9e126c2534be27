"""A real `vllm serve` on the loopback address, run from the installed packages, and OpenAI's own client."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import psutil

START_SECONDS = 1200
SMALL = "--dtype float32 --max-model-len 192 --max-num-seqs 32 --max-num-batched-tokens 96 --block-size 32"
SMALL += ' --kv-cache-memory-bytes 67108864 --enforce-eager --kernel-config {"enable_jit_warmup":false}'


@contextmanager
def serving(model, folder, scratch, *options, fast=True):
    """With no `folder`, the plugin is off. `fast` takes the CPU's model runner in place of the GPU's."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "SELFCOND_EXPERTS")
    }
    environment |= {"SELFCOND_EXPERTS": str(folder)} if folder else {}
    environment["VLLM_ON_CPU_FAST"] = str(int(fast))
    command = [
        Path(sys.executable).with_name("vllm"),
        "serve",
        model,
        "--host",
        "127.0.0.1",
        f"--port={port}",
    ]
    command += ["--served-model-name", "served", "--return-tokens-as-token-ids", *SMALL.split(), *options]
    log = scratch / "server.log"
    with log.open("w") as file:
        server = subprocess.Popen(command, env=environment, cwd=scratch, stdout=file, stderr=file)
    try:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
        deadline = time.monotonic() + START_SECONDS
        while not _answers(client):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(1)
        yield client
    finally:
        _stop(server)


def _answers(client):
    try:
        return bool(client.models.list())
    except openai.APIConnectionError:
        return False


def _stop(server):
    family = psutil.Process(server.pid).children(recursive=True) if server.poll() is None else []
    server.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.wait(20)
    for process in (server, *family):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def ask(client, text, chat, model="served", max_tokens=3, **body):
    """(prompt ids, new ids, their log-probabilities, text) of a greedy request."""
    options = {"model": model, "temperature": 0, "max_tokens": max_tokens}
    options["extra_body"] = body | {"return_token_ids": True}
    if chat:
        messages = [{"role": "user", "content": text}]
        reply = client.chat.completions.create(messages=messages, logprobs=True, **options)
        (choice,) = reply.choices
        logprobs = [token.logprob for token in choice.logprobs.content]
        return reply.prompt_token_ids, choice.token_ids, logprobs, choice.message.content
    (choice,) = client.completions.create(prompt=text, logprobs=0, **options).choices
    return choice.prompt_token_ids, choice.token_ids, choice.logprobs.token_logprobs, choice.text
