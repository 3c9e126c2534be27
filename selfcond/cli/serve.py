"""selfcond serve"""

import logging
import sys
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from selfcond.cli import options
from selfcond.serve.running import serve
from selfcond.serve.settings import KEY_VARIABLE, Settings

LIMITS = {
    "max_rows": "batch size (default: 64, or 256 on CUDA)",
    "max_queue": f"rows that may wait for the batch (default: {Settings.max_queue})",
    "max_tokens": f"new tokens of a row (default: {Settings.max_tokens})",
    "max_context": "prompt and new tokens of a row (default: the model's limit)",
    "cache_tokens": "key/value budget of all rows (default: what they can use and memory allows)",
    "max_body": f"bytes of a request (default: {Settings.max_body})",
    "drain_seconds": f"time for requests to finish after SIGTERM (default: {Settings.drain_seconds})",
    "stall_seconds": f"time that a client may leave its reply unread (default: {Settings.stall_seconds})",
}


def add_parser(commands: options.Commands) -> None:
    about = "Serve an OpenAI-compatible API with a condition for each request."
    parser = options.add_command(commands, "serve", about, run)
    parser.add_argument(
        "--experts", type=Path, required=True, metavar="FOLDER", help="tables and saved conditions"
    )
    parser.add_argument("--any-model", action="store_true", help="accept tables made on a fine-tune's base")
    parser.add_argument("--name", help="the model's name in the API (default: as --model)")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback (default) needs an API key")
    parser.add_argument("--port", type=options.whole(0), default=8000, help="0 picks one (default: 8000)")
    parser.add_argument(
        "--api-key", metavar="KEY", help=f"default: ${KEY_VARIABLE}, which other users cannot see in `ps`"
    )
    options.add_weights_option(parser)
    options.add_template_option(parser)
    group = parser.add_argument_group("limits")
    for name, about in LIMITS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=options.whole(0), metavar="N", help=about)
    options.add_model_options(parser)


def run(args: Namespace) -> None:
    given = {field.name: getattr(args, field.name) for field in fields(Settings)}
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    logging.basicConfig(format="selfcond: %(asctime)s %(message)s")

    def announce(name: str, url: str) -> None:
        print(f"selfcond: serving {name} at {url}", file=sys.stderr, flush=True)

    serve(options.checkpoint(args), args.experts, settings, host=args.host, port=args.port, on_ready=announce)
