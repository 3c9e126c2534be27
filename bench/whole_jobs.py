"""Whole jobs on a model of random weights: `find_experts` with a store, a long prefill, and the server."""

import argparse
import multiprocessing
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import selfcond
from bench.models import add_model_arguments, open_model
from bench.random_text import number_tokenizer, random_concept, random_texts, sentence_lengths
from bench.responses import bare_passes
from bench.serve import HOST, SAMPLING, Answer, Connection, load
from bench.timing import compare
from selfcond.bench.timing import machine, seconds
from selfcond.io.printing import print_table

Rows = list[dict[str, Any]]
K = 300


def some_experts(model: Any, tokenizer: Any, top: int) -> selfcond.Experts:
    return selfcond.find_experts(model, tokenizer, random_concept(len(tokenizer), 34, 1), top=top)


def against_first(times: dict[str, float], tokens: int) -> Rows:
    first = next(iter(times.values()))
    return [
        {"work": w, "seconds": t, "tokens/s": tokens / t, "× the first": t / first} for w, t in times.items()
    ]


def experts(args: argparse.Namespace, model: Any, tokenizer: Any) -> Rows:
    """Each run is timed once. The first one with a store is also the first to identify the weights."""
    lengths, concept = sentence_lengths(args.sentences), random_concept(len(tokenizer), args.sentences)
    find = partial(selfcond.find_experts, model, tokenizer, concept, progress=False)
    times = compare({"bare forward passes": bare_passes(model, lengths)}, rounds=1)
    find()  # compiles the kernels
    with tempfile.TemporaryDirectory() as store:
        for name, folder in {"empty store": store, "full store": store, "no store": None}.items():
            times[f"find_experts, {name}"] = seconds(partial(find, store=folder))
    return against_first(times, lengths.sum())


def prefill(args: argparse.Namespace, model: Any, tokenizer: Any) -> Rows:
    """One prompt, up to its first new token."""
    ids = torch.randint(len(tokenizer), (1, args.prompt_tokens), device=model.device)
    generate = partial(selfcond.generate, model, tokenizer, ids.tolist(), max_new_tokens=1)
    condition = some_experts(model, tokenizer, K).top(K)
    works = {
        "bare forward pass": torch.inference_mode()(partial(model, ids, logits_to_keep=1)),
        "generate": generate,
        f"generate, k = {K}": partial(generate, condition=condition),
    }
    return against_first(compare(works, rounds=3), args.prompt_tokens)


def stream_all(port: int, bodies: list[dict[str, Any]]) -> tuple[float, list[Answer]]:
    """A client for each request. They have a process of their own, to leave the server its GIL."""

    async def ask(connection: Connection, number: int) -> Answer:
        return await connection.post(bodies[number])

    start = time.perf_counter()
    answers = load(port, len(bodies), len(bodies), ask)
    return time.perf_counter() - start, answers


def server(args: argparse.Namespace, model: Any, tokenizer: Any) -> Rows:
    """Every request streams and has a condition of its own. The second run of each is timed."""
    from selfcond.serve.app import Server
    from selfcond.serve.running import bind
    from selfcond.serve.service import Service
    from selfcond.serve.settings import Settings

    table, ks = some_experts(model, tokenizer, K + args.clients), range(K, K + args.clients)
    prompts = random_texts(len(tokenizer), sentence_lengths(args.clients))
    generate = partial(selfcond.generate, model, tokenizer, prompts, [table.top(k) for k in ks])
    library = partial(generate, args.new_tokens, max_rows=args.clients, stop_tokens=[], **SAMPLING)
    rate = args.clients * args.new_tokens / compare({"generate": library}, rounds=1)["generate"]

    streamed = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": args.new_tokens}
    bodies = [
        streamed | SAMPLING | {"prompt": prompt, "seed": k, "condition": {"concept": "random", "k": k}}
        for prompt, k in zip(prompts, ks, strict=True)
    ]
    settings, ready = Settings(name=args.model, max_rows=args.clients), threading.Event()
    with tempfile.TemporaryDirectory() as folder, bind(HOST, 0, settings) as listener:
        table.save(Path(folder, "random.parquet"))
        with (
            Service(model, tokenizer, Path(folder), settings) as service,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
        ):
            running = Server(service, ready.set)
            thread = threading.Thread(target=running.run, args=[[listener]], daemon=True)
            thread.start()
            ready.wait()
            try:
                for _ in range(2):
                    elapsed, answers = clients.submit(stream_all, listener.getsockname()[1], bodies).result()
            finally:
                running.should_exit = True
                thread.join()
    if failed := sum(answer.status != 200 or not answer.tokens for answer in answers):
        sys.exit(f"{failed} of {len(answers)} requests failed")
    served = sum(answer.tokens for answer in answers) / elapsed
    waits = {f"first token p{p}, s": np.percentile([a.first_token for a in answers], p) for p in (50, 99)}
    return [{"clients": args.clients, "tokens/s": served, "of generate": served / rate, **waits}]


JOBS = {"experts": experts, "prefill": prefill, "server": server}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=list(JOBS))
    parser.add_argument("--sentences", type=int, default=1700, help="the concept's size, for the job experts")
    parser.add_argument(
        "--prompt-tokens", type=int, default=8000, help="the prompt's length, for the job prefill"
    )
    parser.add_argument("--clients", type=int, default=256, help="concurrent clients, for the job server")
    parser.add_argument("--new-tokens", type=int, default=96, help="tokens in a reply, for the job server")
    add_model_arguments(parser)
    args = parser.parse_args(argv)
    model, _ = open_model(args)
    rows = JOBS[args.job](args, model, number_tokenizer(model.config.vocab_size))
    print_table(rows, f"{args.job}: {args.model}, {model.dtype}; {machine(model.device)}")


if __name__ == "__main__":
    main()
