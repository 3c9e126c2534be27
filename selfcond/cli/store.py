"""selfcond store"""

from argparse import Namespace
from datetime import datetime
from pathlib import Path

from selfcond.cli import options
from selfcond.errors import SelfcondError
from selfcond.io.files import format_size
from selfcond.io.printing import print_table
from selfcond.store.folder import Entry, Store


def add_parser(commands: options.Commands) -> None:
    parser = options.add_command(commands, "store", "List or remove stored responses.", run)
    parser.add_argument("action", nargs="?", choices=["list", "remove"], default="list")
    parser.add_argument(
        "entries", nargs="*", metavar="ENTRY", help="to remove: a listed key, or a model's name"
    )
    parser.add_argument("--all", action="store_true", help="remove every entry")
    parser.add_argument("--store", type=Path, metavar="DIR", help="default: your cache")


def run(args: Namespace) -> None:
    if args.store and not args.store.is_dir():
        raise SelfcondError(f"{args.store} is not a folder; give the one that was passed as --store")
    store = Store(args.store) if args.store else Store.cache()
    entries = store.entries()
    if args.action == "list":
        if entries:
            print_table([_describe(entry) for entry in entries])
        cap = "" if store.limit is None else f" of at most {format_size(store.limit)}"
        print(f"{format_size(sum(map(_size, entries)))}{cap} in {store.root}")
        return
    if bool(args.entries) == args.all:
        raise SelfcondError("say what to remove: keys or model names from `selfcond store list`, or --all")
    chosen = entries if args.all else [entry for name in args.entries for entry in _matching(entries, name)]
    for entry in dict.fromkeys(chosen):
        size = _size(entry)
        store.remove(entry)
        print(f"removed {entry.key[:8]} ({format_size(size)})")


def _matching(entries: list[Entry], name: str) -> list[Entry]:
    by_key = [entry for entry in entries if len(name) >= 4 and entry.key.startswith(name)]
    if len(by_key) > 1:
        raise SelfcondError(f"several keys start with {name}; give more of the key")
    if found := by_key or [entry for entry in entries if entry.manifest().get("model") == name]:
        return found
    raise SelfcondError(f"the store has no key or model {name!r}; see `selfcond store list`")


def _size(entry: Entry) -> int:
    return sum(stat.st_size for stat in entry.shards().values())


def _describe(entry: Entry) -> dict[str, object]:
    manifest = entry.manifest()
    used = max((stat.st_mtime for stat in entry.shards().values()), default=None)
    return {
        "key": entry.key[:8],
        **{name: str(manifest.get(name, "?")) for name in ("model", "dtype", "pool", "units")},
        "size": format_size(_size(entry)),
        "last used": f"{datetime.fromtimestamp(used):%Y-%m-%d %H:%M}" if used else "",
    }
