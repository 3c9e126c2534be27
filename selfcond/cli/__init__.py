"""The command line: it parses, calls the library and prints. Commands import torch only when they run."""

import argparse
import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from selfcond.cli import (
    bench,
    concepts,
    evaluate,
    experts,
    export,
    generate,
    parity,
    report,
    score,
    serve,
    steer,
    store,
    tune,
)
from selfcond.errors import SelfcondError, SelfcondWarning

COMMANDS = (
    steer,
    evaluate,
    experts,
    generate,
    score,
    tune,
    export,
    serve,
    concepts,
    report,
    parity,
    bench,
    store,
)
YOUNG_OBJECTS = 100_000


class _Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A shell leaves `~` as it is inside quotes, and in `--out=~/x`.
        self.register("type", Path, lambda text: Path(os.path.expanduser(text)))

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"selfcond: error: {message}; see `{self.prog} --help`\n")


class _ShowVersion(argparse.Action):
    """Like argparse's action "version", but it looks the version up only when it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *given: Any, **more: Any) -> NoReturn:
        print(f"selfcond {version('selfcond')}")
        parser.exit()


def program() -> NoReturn:
    """Run the `selfcond` command. Unlike `main`, this changes settings of the whole process."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding stores finished responses.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Importing torch and transformers creates a million long-lived objects. Scanning them for garbage during
    # the import, and freeing them at exit, would each take longer than a short command's own work.
    gc.set_threshold(YOUNG_OBJECTS, 20, 100)
    statuses: list[int] = []
    atexit.register(_exit_quickly, statuses)  # The handler that is registered first runs last.
    statuses.append(main())
    sys.exit(statuses[0])


def _exit_quickly(statuses: list[int]) -> None:
    """Exit without freeing Python's objects, if the command has returned a status."""
    for status in statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    parser = _Parser(
        prog="selfcond", description="Find a language model's expert units, and steer it with them."
    )
    about = "Show the version of selfcond and exit."
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help=about)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_parser(commands)
    args = parser.parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        warnings.simplefilter("default", SelfcondWarning)
        try:
            return args.run(args) or 0
        except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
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
