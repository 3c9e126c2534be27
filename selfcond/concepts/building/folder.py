"""Writing a set of concepts into a folder, as NAME.json for each."""

from collections.abc import Sequence
from pathlib import Path

from selfcond.concepts.concept import Concept
from selfcond.concepts.folders import CONCEPT_LIST, folder_entries, pair_in
from selfcond.concepts.formats import READERS, VERSION_KEY, to_json
from selfcond.errors import SelfcondError
from selfcond.io.files import check_writable
from selfcond.io.outputs import json_output
from selfcond.io.reading import PathLike, suffix_of

CONCEPT = json_output("a concept", lambda data: data.keys() >= {VERSION_KEY, "sentences"}, (".json",))


def check_folder(folder: Path, inputs: Sequence[PathLike] = ()) -> None:
    """Refuse a folder that cannot be written, or from which the new concepts could not be read back."""
    check_writable(folder, folder=True)
    for given in (Path(path).expanduser().resolve() for path in inputs):
        beside = given.parent == folder.resolve() and suffix_of(given) in READERS
        if beside or folder.resolve().is_relative_to(given):
            raise SelfcondError(
                f"writing to {folder} would mix the concepts with their corpus; choose another --out"
            )
    if folder.is_dir() and (
        pair_in(folder) or any(e.name.lower() == CONCEPT_LIST for e in folder_entries(folder))
    ):
        raise SelfcondError(
            f"{folder} has its own {CONCEPT_LIST} or positive.txt, which would hide new concepts; choose "
            "another --out"
        )


def check_new(path: Path, replace: bool) -> Path:
    """Refuse a path that cannot take a concept, or that already has one unless `replace` is set."""
    path = CONCEPT.check(path)
    if path.exists() and not replace:
        raise SelfcondError(f"{path} exists; choose another --out, or pass --replace")
    return path


def check_names(folder: Path, names: Sequence[str], replace: bool) -> None:
    """Refuse, before slow work, a folder that could not take new concepts with these names."""
    check_folder(folder)
    for path in _paths(folder, names):
        check_new(path, replace)


def write_concepts(concepts: Sequence[Concept], folder: PathLike, replace: bool = False) -> None:
    """Add concepts to a folder. Nothing is written if one would change a file, unless `replace` is set."""
    folder = Path(folder).expanduser()
    check_folder(folder)
    pending, size = [], 0
    for concept, path in zip(concepts, _paths(folder, [c.name for c in concepts]), strict=True):
        data = to_json(concept).encode()
        if path.is_file() and path.read_bytes() == data:
            continue
        if CONCEPT.check(path).exists() and not replace:
            raise SelfcondError(
                f"{path} exists and differs from the new concept; choose another --out, or pass --replace"
            )
        pending.append((path, concept))
        size += len(data)
    check_writable(folder, size, folder=True)
    for path, concept in pending:
        write_concept_file(concept, path)


def write_concept_file(concept: Concept, path: Path) -> None:
    with CONCEPT.write(path) as partial:
        partial.write_bytes(to_json(concept).encode())


def _paths(folder: Path, names: Sequence[str]) -> list[Path]:
    """Return each name's file. Names that differ only in case share a file, as on some file systems."""
    existing = {entry.name.casefold(): entry for entry in folder_entries(folder)} if folder.is_dir() else {}
    files = {f"{name}.json".casefold(): name for name in names}
    if len(files) < len(names):
        twice = next(
            name for name in files.values() if [n.casefold() for n in names].count(name.casefold()) > 1
        )
        raise SelfcondError(f"two concepts would be saved as {twice}.json; give each once, or rename one")
    return [existing.get(file, folder / f"{name}.json") for file, name in files.items()]
