"""A set of concepts on disk: a folder with NAME.json for each."""

from collections.abc import Sequence
from pathlib import Path

from selfcond.concepts.concept import Concept
from selfcond.concepts.folders import CONCEPT_LIST, folder_entries, pair_in
from selfcond.concepts.formats import READERS, VERSION_KEY, to_json
from selfcond.errors import SelfcondError
from selfcond.io.files import check_writable
from selfcond.io.outputs import json_output
from selfcond.io.reading import PathLike, suffix_of

CONCEPT = json_output("a concept", lambda data: data.keys() >= {VERSION_KEY, "sentences"})


def check_folder(folder: Path, inputs: Sequence[PathLike] = ()) -> None:
    """Refuse a folder that could not be written, or not be read back as the set."""
    check_writable(folder, folder=True)
    for given in (Path(path).resolve() for path in inputs):
        beside = given.parent == folder.resolve() and suffix_of(given) in READERS
        if beside or folder.resolve().is_relative_to(given):
            raise SelfcondError(f"{folder} would mix the concepts with their corpus; choose another --out")
    if folder.is_dir() and (
        pair_in(folder) or any(e.name.lower() == CONCEPT_LIST for e in folder_entries(folder))
    ):
        raise SelfcondError(
            f"{folder} has its own {CONCEPT_LIST} or positive.txt, which would hide new concepts; choose "
            "another --out"
        )


def write_concepts(concepts: Sequence[Concept], folder: PathLike, replace: bool = False) -> None:
    """Add concepts to a folder. Nothing is written if one would change a file, unless `replace` is set."""
    folder = Path(folder)
    check_folder(folder)
    existing = {entry.name.casefold(): entry for entry in folder_entries(folder)} if folder.is_dir() else {}
    pending, size = [], 0
    for concept in concepts:
        name, data = f"{concept.name}.json", to_json(concept).encode()
        path = existing.get(name.casefold(), folder / name)
        if path.is_file() and path.read_bytes() == data:
            continue
        if CONCEPT.check(path).exists() and not replace:
            raise SelfcondError(f"{path} exists and differs; choose another --out, or pass --replace")
        pending.append((path, concept))
        size += len(data)
    check_writable(folder, size, folder=True)
    for path, concept in pending:
        with CONCEPT.write(path) as partial:
            partial.write_bytes(to_json(concept).encode())
