"""selfcond serve"""

import logging
import sys
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from selfcond.cli import options
from selfcond.io.printing import printable
from selfcond.serve.running import serve_checkpoint
from selfcond.serve.settings import KEY_VARIABLE, Settings

LIMITS = {
    "max_rows": "Generate at most N texts at once (default: 64, or 256 on CUDA).",
    "max_queue": f"Let at most N texts wait for a place in the batch (default: {Settings.max_queue}).",
    "max_tokens": f"Allow at most N new tokens for each text (default: {Settings.max_tokens}).",
    "max_context": "Allow at most N prompt and new tokens for each text (default: the model's limit).",
    "cache_tokens": "Hold N tokens in the KV cache (default: what the batch can use and memory allows).",
    "max_body": f"Refuse a request of more than N bytes (default: {Settings.max_body}).",
    "drain_seconds": f"Give requests N seconds to finish after SIGTERM (default: {Settings.drain_seconds}).",
    "stall_seconds": "Disconnect a client that reads nothing for N seconds (default: "
    f"{Settings.stall_seconds}).",
}


def add_parser(commands: options.Commands) -> None:
    about = "Serve an OpenAI-compatible API, in which each request can name its own condition."
    parser = options.add_command(commands, "serve", about, run)
    about = (
        "Serve the tables and saved conditions in this folder, such as experts or conditions. A request "
        "names one by its file's name without the suffix."
    )
    parser.add_argument("--experts", "--conditions", type=Path, required=True, metavar="FOLDER", help=about)
    about = "Accept files made on another model with the same layers, such as a fine-tune's base."
    parser.add_argument("--any-model", action="store_true", help=about)
    parser.add_argument("--name", help="Give the model this name in the API (default: the value of --model).")
    about = "Listen on this address. One that other machines can reach needs an API key (default: 127.0.0.1)."
    parser.add_argument("--host", default="127.0.0.1", help=about)
    about = "Listen on this port; 0 picks a free one (default: 8000)."
    parser.add_argument("--port", type=options.whole(0), default=8000, help=about)
    about = (
        f"Require this key from clients. Prefer to set ${KEY_VARIABLE}, which other users cannot see in `ps`."
    )
    parser.add_argument("--api-key", metavar="KEY", help=about)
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
        lines = [
            f"selfcond: serving {name} at {url}",
            f"Open that address in a browser to try the model, or give {url}/v1 to an OpenAI client.",
            f"To steer with the file NAME.parquet in {args.experts}, ask for the model {name}:NAME.",
            "Press Ctrl-C to stop the server.",
        ]
        print(printable("\n".join(lines)), file=sys.stderr, flush=True)

    serve_checkpoint(
        options.checkpoint(args), args.experts, settings, host=args.host, port=args.port, on_ready=announce
    )
