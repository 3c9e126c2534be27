"""Load on `selfcond serve` over loopback: its speed, own cost and fairness, and a soak with bad requests.

python -m bench.serve speed
python -m bench.serve host --step-ms 10
python -m bench.serve host --step-ms 0
python -m bench.serve fair
python -m bench.serve soak
"""

import argparse
import asyncio
import gc
import json
import os
import random
import re
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import selfcond
from selfcond.bench.timing import machine, seconds
from selfcond.engine.sampler import Sampler
from selfcond.generation.requests import RequestBuilder
from selfcond.io.printing import print_table
from selfcond.serve.settings import key_from_environment

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 600  # One load test may take this long.
LONGEST_READ = 1 << 20  # In bytes. Parsing a longer reply would hold up the other clients.
SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_k": 10}
SUBJECTS = ["The teacher", "My neighbour", "A young doctor", "The old man", "Her sister", "Our guide"]
VERBS = ["said that", "wrote that", "knew that", "went to", "looked at", "asked for", "dreamed of"]
MALFORMED = [
    b'{"prompt": "cut sho',
    b'{"prompt": [99999999]}',
    b'{"prompt": "a", "max_tokens": 100000}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "a", "frequency_penalty": 3}',
    b'{"prompt": "a", "condition": {"concept": "unknown", "k": 3}}',
    b'{"prompt": "a", "condition": {"concept": "football", "k": -3}}',
]


@dataclass
class Answer:
    status: int
    text: str = ""
    tokens: int = 0
    first_token: float = 0.0  # seconds


def http_post(route: str, body: dict[str, Any] | bytes) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST /v1/{route} HTTP/1.1\r\nhost: {HOST}\r\ncontent-type: application/json\r\n"
    head += f"authorization: Bearer {key_from_environment()}\r\ncontent-length: {len(data)}\r\n\r\n"
    return head.encode() + data


class Connection:
    """Just enough HTTP for our server. A full client would take a share of the cores from the model."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def post(
        self, body: dict[str, Any] | bytes, drop: bool = False, route: str = "completions"
    ) -> Answer:
        """With `drop`, hang up after the first token of the stream."""
        start = time.perf_counter()
        reader, writer = self.streams = self.streams or await asyncio.open_connection(HOST, self.port)
        writer.write(http_post(route, body))
        headers = await reader.readuntil(b"\r\n\r\n")
        answer = Answer(int(headers.split()[1]))
        if length := re.search(rb"content-length: (\d+)", headers):
            replies = [await reader.readexactly(int(length[1]))]
        else:
            chunks = []
            while size := int(await reader.readline(), 16):
                chunks.append((await reader.readexactly(size + 2))[:-2])
                answer.first_token = answer.first_token or time.perf_counter() - start
                if drop:
                    self.close()
                    return answer
            await reader.readline()
            replies = re.findall(rb"data: (\{.*)", b"".join(chunks))
        for reply in map(json.loads, (reply for reply in replies if len(reply) < LONGEST_READ)):
            answer.text += "".join(choice["text"] for choice in reply.get("choices", []))
            answer.tokens += (reply.get("usage") or {}).get("completion_tokens", 0)
        return answer

    def close(self) -> None:
        if self.streams:
            self.streams[1].close()
            self.streams = None


def load(
    port: int, clients: int, total: int, ask: Callable[[Connection, int], Awaitable[Answer]]
) -> list[Answer]:
    """Each client sends the next request as soon as its last is answered."""
    numbers, answers = iter(range(total)), {}

    async def client() -> None:
        connection = Connection(port)
        for number in numbers:
            answers[number] = await ask(connection, number)
        connection.close()

    async def run() -> None:
        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), TIMEOUT_SECONDS)

    asyncio.run(run())
    return [answers[number] for number in range(total)]


@contextmanager
def server(
    model: str, experts: selfcond.Experts, *options: str, program: Sequence[str] = ("-m", "selfcond")
) -> Iterator[tuple[int, psutil.Process]]:
    """Run `selfcond serve` in a process of its own. `program` tells Python how to start it."""
    with tempfile.TemporaryDirectory() as folder:
        experts.save(Path(folder) / "football.parquet")
        command = [sys.executable, *program, "serve", "--model", model, "--experts", folder, "--port", "0"]
        command += options
        with (Path(folder) / "log").open("w") as log, subprocess.Popen(command, stderr=log) as process:
            try:
                while not (
                    ready := re.search(r" at http://[\d.]+:(\d+)\n", said := Path(log.name).read_text())
                ):
                    if process.poll() is not None:
                        sys.exit(said)
                    time.sleep(0.1)
                yield int(ready[1]), psutil.Process(process.pid)
            finally:
                process.terminate()
                print(Path(log.name).read_text(), end="", file=sys.stderr)


def prompt(number: int) -> str:
    return f"{SUBJECTS[number % len(SUBJECTS)]} {VERBS[number % len(VERBS)]}"


def speed(
    args: argparse.Namespace, port: int, generate: Callable[..., list[str]], experts: selfcond.Experts
) -> bool:
    total = args.each * args.clients
    prompts = list(map(prompt, range(total)))
    streamed = {
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": args.tokens,
    } | SAMPLING
    unseen = count()

    async def ask(conditioned: bool, connection: Connection, number: int) -> Answer:
        # A condition's seed leaves `top` as it is, but the server must build each one anew.
        condition = {"concept": "football", "k": 10 + number, "seed": next(unseen)} if conditioned else None
        return await connection.post(
            streamed | {"prompt": prompts[number], "seed": number, "condition": condition}
        )

    library = partial(generate, prompts, max_new_tokens=args.tokens, max_rows=args.clients, **SAMPLING)
    expected = {False: library(None), True: library([experts.top(10 + number) for number in range(total)])}
    rates: dict[bool | None, list[float]] = {None: [], False: [], True: []}  # None is the library
    waits: dict[bool, list[float]] = {False: [], True: []}
    tokens, wrong = {}, 0
    for turn in range(args.rounds + 1):  # the first warms up
        for conditioned in (False, True) if turn % 2 else (True, False):
            start = time.perf_counter()
            answers = load(port, args.clients, total, partial(ask, conditioned))
            elapsed, tokens[conditioned] = time.perf_counter() - start, sum(a.tokens for a in answers)
            wrong += sum(a.text != text for a, text in zip(answers, expected[conditioned], strict=True))
            if turn:
                rates[conditioned].append(tokens[conditioned] / elapsed)
                waits[conditioned] += [1000 * answer.first_token for answer in answers]
        if turn:
            rates[None].append(tokens[False] / seconds(partial(library, None)))

    def ratio(one: bool | None, other: bool | None) -> str:
        """The median and quartiles over the rounds."""
        low, median, high = np.percentile(np.divide(rates[one], rates[other]), [25, 50, 75])
        return "" if one is other else f"{median:.3f} ({low:.2f} to {high:.2f})"

    names = {None: "selfcond.generate", False: "server, no conditions", True: "server, all different"}
    rows = [
        {
            "": name,
            "tokens": tokens[bool(conditioned)],
            "tokens/s": round(statistics.median(rates[conditioned])),
            "of the library": ratio(conditioned, None),
            "of no conditions": ratio(conditioned, False) if conditioned else "",
            **{
                f"first token p{p}, ms": ""
                if conditioned is None
                else round(np.percentile(waits[conditioned], p))
                for p in (50, 99)
            },
        }
        for conditioned, name in names.items()
    ]
    print_table(
        rows, f"{args.clients} clients, {total} requests of {args.tokens} tokens, {args.rounds} rounds"
    )
    print(f"\ntexts that differ from the library's: {wrong}")
    return not wrong


def save_tiny_model(folder: str) -> None:
    """A random one-block Llama with 1,024 tokens. It never stops, and often writes part of a character."""
    core = ByteLevelBPETokenizer()
    texts = sorted(map(str, (Path(__file__).parent / "prompts").glob("*.txt")))
    core.train(texts, vocab_size=1024, min_frequency=1, show_progress=False)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template).save_pretrained(folder)
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=core.get_vocab_size(), bos_token_id=None, eos_token_id=None, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


def wait_in_each_step(milliseconds: float) -> None:
    """Stand in for a GPU: each step of this process waits for its tokens, without holding the GIL."""
    sample = Sampler.sample

    def sample_and_wait(*arguments: Any) -> torch.Tensor:
        tokens = sample(*arguments)
        time.sleep(milliseconds / 1000)
        return tokens

    if milliseconds:
        Sampler.sample = sample_and_wait  # type: ignore[method-assign, assignment]


def read_streams(sockets: list[socket.socket], posts: list[bytes]) -> tuple[list[bytes], list[float]]:
    """Send the posts, each on the first free socket. Returns the raw replies and the gaps between reads.

    Nothing is parsed here, so that the clients take as little of the machine as they can.
    """
    replies, numbers, gaps = [bytearray() for _ in posts], iter(range(len(posts))), []
    last_read: dict[int, float] = {}
    with selectors.DefaultSelector() as selector:

        def ask(connection: Any) -> None:
            if (number := next(numbers, None)) is not None:
                connection.sendall(posts[number])
                selector.register(connection, selectors.EVENT_READ, (connection, number))

        for connection in sockets:
            ask(connection)
        while selector.get_map():
            for key, _ in selector.select():
                connection, number = key.data
                replies[number] += (data := connection.recv(1 << 16))
                if not (data and replies[number].startswith(b"HTTP/1.1 200")):
                    sys.exit(f"the server failed: {replies[number][-500:]!r}")
                gaps.append((now := time.perf_counter()) - last_read.get(number, now))
                last_read[number] = now
                if replies[number].endswith(b"\r\n0\r\n\r\n"):
                    selector.unregister(connection)
                    ask(connection)
    return list(map(bytes, replies)), gaps


def host(args: argparse.Namespace) -> bool:
    """Compare the server with an open engine and `generate`, on a model too small to take any time."""
    os.environ["OMP_NUM_THREADS"] = "1"  # idle threads that spin would count as CPU time
    torch.set_num_threads(1)
    wait_in_each_step(args.step_ms)
    start_server = f"import bench.serve, selfcond.cli; bench.serve.wait_in_each_step({args.step_ms}); "
    program, total = ("-c", start_server + "selfcond.cli.program()"), args.each * args.clients
    with ExitStack() as stack:
        save_tiny_model(folder := stack.enter_context(tempfile.TemporaryDirectory()))
        model, tokenizer = selfcond.load_model(folder, device="cpu")
        sentences = tuple(map(prompt, range(40)))
        concept = selfcond.Concept("football", sentences[:20], sentences[20:])
        experts = selfcond.find_experts(model, tokenizer, concept)
        options = "--max-rows", str(args.clients), "--max-context", str(args.tokens + 64), "--device", "cpu"
        port, process = stack.enter_context(server(folder, experts, *options, program=program))
        sockets = [stack.enter_context(socket.create_connection((HOST, port))) for _ in range(args.clients)]
        generate = partial(selfcond.generate, *selfcond.load_model(folder, device="cpu"), **SAMPLING)
        builder, sampling = RequestBuilder(model, tokenizer), selfcond.Sampling(**SAMPLING)
        engine = stack.enter_context(
            selfcond.open_engine(model, max_rows=args.clients, longest=args.tokens + 64)
        )

        gc.freeze()  # as the server does; a full collection would fall on one of the timings
        stack.callback(gc.unfreeze)

        def timed(work: Callable[[], Any], worker: psutil.Process) -> tuple[Any, list[float]]:
            """Return the result of the work, the wall time, and the CPU time that the worker used."""
            start, used = time.perf_counter(), sum(worker.cpu_times()[:2])
            return work(), [time.perf_counter() - start, sum(worker.cpu_times()[:2]) - used]

        def measure(chat: bool, conditioned: bool, stop: Sequence[str] = ()) -> dict[str, Any]:
            ks = [1 + number % len(experts) if conditioned else 0 for number in range(total)]
            conditions, posts = [experts.top(k) if k else None for k in ks], []
            for number, k in enumerate(ks):
                body = SAMPLING | {"stream": True, "max_tokens": args.tokens, "seed": number, "stop": stop}
                body["condition"] = {"concept": "football", "k": k} if k else None
                text = prompt(number)
                body |= {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
                posts.append(http_post("chat/completions" if chat else "completions", body))
            library = partial(generate, list(map(prompt, range(total))), conditions, args.tokens, chat=chat)
            times, gaps, wrong = [], list[float](), 0
            for _ in range(args.rounds + 1):  # the first warms up
                requests = [
                    builder.request(prompt(number), args.tokens, condition, sampling, number, chat)
                    for number, condition in enumerate(conditions)
                ]
                _, own = timed(partial(list, engine.run(requests)), psutil.Process())
                texts, called = timed(partial(library, max_rows=args.clients), psutil.Process())
                (replies, gaps), served = timed(partial(read_streams, sockets, posts), process)
                times.append(own + called + served)
                for expected, reply in zip(texts, replies, strict=True):
                    choices = [json.loads(data)["choices"][0] for data in re.findall(rb"data: (\{.*)", reply)]
                    text = "".join(c["delta"]["content"] if chat else c["text"] for c in choices)
                    wrong += text != expected
            own_wall, own_cpu, _, library_cpu, wall, cpu = np.array(times[1:]).T / (total * args.tokens)
            return {
                "": ("chat" if chat else "completions")
                + ", conditions" * conditioned
                + ", stop" * bool(stop),
                "engine tokens/s": round(1 / np.median(own_wall)),
                "server tokens/s": round(1 / np.median(wall)),
                "rate ratio": f"{np.median(own_wall / wall):.3f}",
                "engine CPU, us": f"{1e6 * np.median(own_cpu):.1f}",
                "library CPU, us": f"{1e6 * np.median(library_cpu):.1f}",
                "server CPU, us": f"{1e6 * np.median(cpu):.1f}",
                "CPU over the library's": f"{np.median(cpu / library_cpu):.2f}",
                "median gap, ms": round(1000 * np.median(gaps)),
                "wrong texts": wrong,
            }

        rows = [measure(False, False), measure(False, True), measure(True, True, ["\nuser:"])]
    about = (
        f"{total} requests of {args.tokens} tokens, steps that wait {args.step_ms:g} ms, {args.rounds} rounds"
    )
    print_table(rows, f"{args.clients} clients, {about}, on {machine(torch.device('cpu'))}")
    return not any(row["wrong texts"] for row in rows)


def fair(args: argparse.Namespace, port: int) -> bool:
    """One-token requests, one after another, while a large request runs for `args.seconds` or to its end."""
    rng = random.Random(0)
    long = [rng.choices(range(1000), k=1000) for _ in range(128)]
    large: dict[str, dict[str, Any] | None] = {
        "nothing": None,
        "a prompt of 1,000 tokens, n = 8": {"prompt": long[0], "n": 8},
        "n = 128, 1,000 new tokens": {"prompt": "Once", "n": 128, "max_tokens": 1000},
        "a prompt of 900 tokens, n = 128": {"prompt": long[0][:900], "n": 128, "max_tokens": 100},
        "128 prompts of 1,000 tokens": {"prompt": long},
        "a million log-probabilities": {"prompt": long[0], "n": 48, "echo": True, "logprobs": 20},
        "scoring 128 texts of 1,000 tokens": {"concept": "football", "input": [" and" * 1000] * 128},
    }

    async def behind(body: dict[str, Any] | None) -> tuple[list[float], set[int]]:
        other, own, waits, statuses = Connection(port), Connection(port), [], set()
        route = "score" if body and "input" in body else "completions"
        work = asyncio.create_task(other.post(body, route=route) if body else asyncio.sleep(1, Answer(200)))
        end = time.perf_counter() + args.seconds
        while not (await asyncio.wait([work], timeout=0.1))[0] and (start := time.perf_counter()) < end:
            statuses.add((await own.post({"prompt": "Hello", "max_tokens": 1})).status)
            waits.append(time.perf_counter() - start)
        statuses.add(work.result().status if work.done() else 200)
        work.cancel()
        other.close()
        await own.post({"prompt": "Hello", "max_tokens": 2})  # by then the large one has left
        own.close()
        return waits, statuses

    found = {name: asyncio.run(behind(body)) for name, body in large.items()}
    rows = [
        {
            "behind": name,
            "sent": len(waits),
            "median": f"{np.median(waits):.2f}",
            "longest": f"{max(waits):.2f}",
        }
        for name, (waits, _) in found.items()
    ]
    print_table(rows, "Seconds to answer a one-token request")
    return all(statuses == {200} for _, statuses in found.values())


def soak(
    args: argparse.Namespace,
    port: int,
    generate: Callable[..., list[str]],
    experts: selfcond.Experts,
    process: psutil.Process,
) -> bool:
    rng, numbers = random.Random(0), range(args.requests)
    kinds = ["good" if number % 10 else ("malformed", "dropped")[number // 10 % 2] for number in numbers]
    lengths = [rng.randint(1, 4) for _ in numbers]
    forced = [(rng.randrange(200), rng.randint(1, 10) / 10) for _ in numbers]  # more than the server keeps
    memory = {}

    async def ask(connection: Connection, number: int) -> Answer:
        if (number + 1) % max(1, args.requests // 10) == 0:
            memory[f"{number + 1:,}"] = round(process.memory_info().rss / 1e6)
        if kinds[number] == "malformed":
            return await connection.post(MALFORMED[number // 20 % len(MALFORMED)])
        k, strength = forced[number]
        body = SAMPLING | {"prompt": prompt(number), "seed": number, "max_tokens": lengths[number]}
        body |= {
            "condition": {"concept": "football", "k": k, "strength": strength},
            "stream": number % 2 == 0,
        }
        if kinds[number] == "dropped":
            return await connection.post(body | {"stream": True, "max_tokens": 200}, drop=True)
        return await connection.post(body)

    start = time.perf_counter()
    answers = load(port, args.clients, args.requests, ask)
    elapsed = time.perf_counter() - start
    good = [number for number in numbers if kinds[number] == "good"]

    def of_good(values: Sequence[Any]) -> list[Any]:
        return [values[number] for number in good]

    conditions = [experts.top(k, strength=strength) for k, strength in of_good(forced)]
    texts = generate(list(map(prompt, good)), conditions, of_good(lengths), seed=good, **SAMPLING)
    expected = dict(zip(good, texts, strict=True))
    right = Counter(
        kind
        for number, (kind, answer) in enumerate(zip(kinds, answers, strict=True))
        if (answer.status, answer.text) == (400 if kind == "malformed" else 200, expected.get(number, ""))
    )
    rows = [
        {"": kind, "sent": sent, "answered rightly": right[kind]} for kind, sent in Counter(kinds).items()
    ]
    print_table(rows, f"{args.clients} clients, {args.requests:,} requests in {elapsed:.0f} s")
    print_table([memory], "The server's resident MB after so many requests")
    return right.total() == args.requests


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["speed", "host", "fair", "soak"])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--experts", type=Path, help="a table (default: find the bundled football's)")
    parser.add_argument(
        "--clients", type=int, default=32, help="concurrent clients (default: 32, or 256 for host)"
    )
    parser.add_argument(
        "--tokens", type=int, default=32, help="new tokens in a request (default: 32, or 128 for host)"
    )
    parser.add_argument("--each", type=int, default=1, help="requests that each client sends in a round")
    parser.add_argument("--rounds", type=int, default=15, help="timed rounds (default: 15, or 3 for host)")
    parser.add_argument("--step-ms", type=float, default=10, help="host: the wait that is added to each step")
    parser.add_argument("--seconds", type=float, default=5, help="fair: how long each large request runs")
    parser.add_argument("--requests", type=int, default=5000, help="soak: the number of requests")
    if parser.parse_args().what == "host":
        parser.set_defaults(clients=256, tokens=128, rounds=3)
        sys.exit(not host(parser.parse_args()))
    args = parser.parse_args()
    model, tokenizer = selfcond.load_model(args.model)
    if args.experts:
        experts = selfcond.load_experts(args.experts)
    else:
        experts = selfcond.find_experts(model, tokenizer, selfcond.load_concept("football"))
    print(f"{args.model} on {machine(next(model.parameters()).device)}")
    generate = partial(selfcond.generate, model, tokenizer)
    with server(args.model, experts) as (port, process):
        if args.what == "speed":
            right = speed(args, port, generate, experts)
        elif args.what == "fair":
            right = fair(args, port)
        else:
            right = soak(args, port, generate, experts, process)
    sys.exit(not right)


if __name__ == "__main__":
    main()
