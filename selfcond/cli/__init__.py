"""The command line: it parses, calls the library and prints. Commands import torch only when they run."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from selfcond.cli import bench, concepts, experts, export, generate, parity, report, serve, store, tune
from selfcond.errors import SelfcondError, SelfcondWarning

COMMANDS = (experts, generate, tune, export, serve, concepts, report, parity, bench, store)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"selfcond: error: {message}; see `{self.prog} --help`\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="selfcond", description="Find a language model's expert units, and steer it with them."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_parser(commands)
    args = parser.parse_args(argv)
    if argv is None:  # we are the program: unwind on SIGTERM, so that finished responses are stored
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        warnings.simplefilter("default", SelfcondWarning)
        try:
            return args.run(args) or 0
        except BrokenPipeError:  # the reader, such as `head`, has had enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (SelfcondError, OSError) as error:
            print("selfcond: error:", *str(error).splitlines(), file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("selfcond: interrupted", file=sys.stderr)
            return 130


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"selfcond: warning: {message}", file=sys.stderr)
