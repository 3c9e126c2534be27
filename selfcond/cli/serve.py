"""selfcond serve"""

import gc
import logging
import sys
from argparse import Namespace
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

from selfcond.cli import options
from selfcond.errors import SelfcondError
from selfcond.serve.binding import bind, listen, url_of
from selfcond.serve.settings import KEY_VARIABLE, Settings, check_folder

NEEDS = ("fastapi", "uvicorn", "prometheus_client", "cachetools")
LIMITS = {
    "max_rows": "batch size (default: 64, or 256 on CUDA)",
    "max_queue": f"rows that may wait for the batch (default: {Settings.max_queue})",
    "max_tokens": f"new tokens of a row (default: {Settings.max_tokens})",
    "max_context": "prompt and new tokens of a row (default: the model's limit)",
    "cache_tokens": "key/value budget of all rows (default: what they can use and memory allows)",
    "max_body": f"bytes of a request (default: {Settings.max_body})",
    "drain_seconds": f"time for requests to finish after SIGTERM (default: {Settings.drain_seconds})",
}


def add_parser(commands: options.Commands) -> None:
    about = "Serve an OpenAI-compatible API with a condition for each request."
    parser = options.add_command(commands, "serve", about, run)
    parser.add_argument(
        "--experts", type=Path, required=True, metavar="FOLDER", help="tables, each named for its concept"
    )
    parser.add_argument("--any-model", action="store_true", help="accept tables made on a fine-tune's base")
    parser.add_argument("--name", help="the model's name in the API (default: as --model)")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback (default) needs an API key")
    parser.add_argument("--port", type=options.whole(0), default=8000, help="0 picks one (default: 8000)")
    parser.add_argument(
        "--api-key", metavar="KEY", help=f"default: ${KEY_VARIABLE}, which other users cannot see in `ps`"
    )
    group = parser.add_argument_group("limits")
    for name, about in LIMITS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=options.whole(0), metavar="N", help=about)
    options.add_model_options(parser)


def run(args: Namespace) -> None:
    given = {field.name: getattr(args, field.name) for field in fields(Settings)}
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    check_folder(args.experts)
    if missing := [name for name in NEEDS if find_spec(name) is None]:
        raise SelfcondError(f"serving needs {missing[0]}; install selfcond with the extra `serve`")
    with bind(args.host, args.port, settings) as listener:
        from selfcond.serve.server import Server
        from selfcond.serve.service import Service

        logging.basicConfig(format="selfcond: %(asctime)s %(message)s")
        with Service(*options.open_model(args), args.experts, settings) as service:
            listen(listener)
            announcement = f"selfcond: serving {service.name} at {url_of(listener)}"
            gc.freeze()  # or each full collection walks all of torch and transformers while every row waits
            try:
                Server(service, lambda: print(announcement, file=sys.stderr, flush=True)).run([listener])
            finally:
                gc.unfreeze()  # or Triton reports its frozen objects as leaks at exit
        if failure := service.batcher.failure:
            raise SelfcondError(f"the model failed and could not be started again: {failure}")
