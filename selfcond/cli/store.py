"""selfcond store"""

from argparse import Namespace
from pathlib import Path

from selfcond.cli import options
from selfcond.errors import SelfcondError
from selfcond.io.files import format_size
from selfcond.io.printing import print_table, printable
from selfcond.store.folder import Listing, Store

ABOUT = """\
Each entry holds a model's responses to the sentences that it has read, so that later runs can skip them.
The pool says how a response sums up a sentence's tokens; "stream" marks the blocks' mean outputs.
It is safe to remove an entry, with `selfcond store remove KEY`."""


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(
        commands, "store", "List or remove the unit responses that earlier runs stored.", run
    )
    about = "List the entries, or remove some (default: list)."
    parser.add_argument("action", nargs="?", choices=["list", "remove"], default="list", help=about)
    about = "Remove the entry with this key, or all entries of the model with this name."
    parser.add_argument("entries", nargs="*", metavar="ENTRY", help=about)
    parser.add_argument("--all", action="store_true", help="Remove every entry.")
    about = "Use the store in this folder (default: your cache)."
    parser.add_argument("--store", type=Path, metavar="DIR", help=about)


def run(args: Namespace) -> None:
    if args.store and not args.store.is_dir():
        raise SelfcondError(
            f"{args.store} is not a folder; give the folder that an earlier run used as --store"
        )
    store = Store(args.store) if args.store else Store.cache()
    if args.action == "remove":
        for entry in store.remove(*args.entries, everything=args.all):
            print(f"The entry {entry.key[:8]} was removed, which freed {format_size(entry.size)}.")
        return
    if not (entries := store.contents()):
        print(printable(f"The store in {store.root} is empty."))
        return
    print_table([_row(entry) for entry in entries])
    print(f"\n{ABOUT}")
    size = format_size(sum(entry.size for entry in entries))
    limit = "" if store.limit is None else f", and may grow to {format_size(store.limit)}"
    print(printable(f"The store in {store.root} holds {size}{limit}."))


def _row(entry: Listing) -> dict[str, object]:
    return {
        "key": entry.key[:8],
        **{name: str(getattr(entry, name) or "?") for name in ("model", "dtype", "pool", "units")},
        "size": format_size(entry.size),
        "last used": f"{entry.last_used:%Y-%m-%d %H:%M}" if entry.last_used else "",
    }
