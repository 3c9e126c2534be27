"""Finding the concepts in a folder, and warning of the files that are skipped."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from selfcond.concepts.concept import check_name
from selfcond.concepts.formats import READERS
from selfcond.concepts.tables import parquet_columns
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.delimited import has_header, read_rows
from selfcond.io.reading import some, suffix_of

CONCEPT_LIST = "concept_list.csv"
NOTICES = ("licence", "license", "readme", "copying", "notice")
CLASS_FILES = ("negative.txt", "negatives.txt", "positive.txt", "positives.txt")
# People may keep a concept in such a file, though it is not read from a folder.
DOCUMENT_SUFFIXES = (".txt", ".pos", ".neg", ".rtf", ".doc", ".docx", ".odt", ".xls", ".ods", ".numbers")


def folder_sources(folder: Path) -> list[str]:
    """Return the concepts in a folder that is not itself a pair of files."""
    entries = folder_entries(folder)
    if listing := [entry for entry in entries if entry.name.lower() == CONCEPT_LIST]:
        sources = listed_sources(listing[0])
        used = {listing[0], *map(Path, sources)}
        groups = {path.parent for path in used}
        files = [file for e in entries for file in (folder_entries(e) if e in groups and e.is_dir() else [e])]
        warn_skipped(folder, (file for file in files if file not in used), f"{CONCEPT_LIST} does not list")
        return sources
    found = [entry for entry in entries if is_concept(entry)]
    if not found:
        raise SelfcondError(
            f"the folder {folder} holds no concept ({some([e.name for e in entries]) or 'it is empty'}); it "
            f"needs {CONCEPT_LIST}, positive.txt and negative.txt, or files that end in {', '.join(READERS)}"
        )
    why = f"is neither a {', '.join(READERS)} file nor a folder with positive.txt and negative.txt"
    warn_skipped(folder, (entry for entry in entries if not is_concept(entry)), why)
    return [str(entry) for entry in found]


def listed_sources(listing: Path) -> list[str]:
    """Return the files that ml-selfcond's concept list names. Each row is GROUP/CONCEPT.json beside it."""
    table = read_rows(listing, ["group", "concept"])
    sources = []
    for line, group, name in zip(table.lines, table.columns["group"], table.columns["concept"], strict=True):
        group, name = group.strip(), name.strip()
        try:
            for part in (group, name) if group else (name,):
                check_name(part)  # A list must not point outside its folder.
        except SelfcondError as error:
            raise SelfcondError(f"{listing}, line {line}: {error}") from None
        sources.append(str(listing.parent / group / f"{name}.json"))
    return list(dict.fromkeys(sources))


def is_concept(entry: Path) -> bool:
    """Return whether a file or folder looks like a concept, judging only by file names."""
    return bool(_class_files(entry)) if os.path.isdir(entry) else suffix_of(entry) in READERS


def may_hold_concepts(folder: Path) -> bool:
    """Return False if a folder is clearly something else: a model, tables of units, pictures, or empty."""
    if _class_files(folder):
        return True
    if not os.access(folder, os.R_OK):
        return False
    entries = [entry for entry in folder_entries(folder) if not is_notice(entry)]
    if any(entry.suffix == ".safetensors" for entry in entries):
        return False
    return any(suffix_of(e) in DOCUMENT_SUFFIXES or (is_concept(e) and not _holds_units(e)) for e in entries)


def pair_in(folder: Path) -> tuple[Path, Path] | None:
    """Return the folder's files of positives and negatives, or None if it has neither."""
    files = _class_files(folder)
    if not files:
        return None
    if [file.name[0].lower() for file in files] != ["n", "p"]:
        raise SelfcondError(
            f"the folder {folder} holds {', '.join(file.name for file in files)}; "
            "it needs one positive.txt and one negative.txt"
        )
    return files[1], files[0]


def folder_entries(folder: Path) -> list[Path]:
    """Return a folder's sorted entries, without hidden files and Excel's lock files."""
    try:
        names = [name for name in os.listdir(folder) if not name.startswith((".", "~$"))]
    except OSError as error:
        raise SelfcondError(f"cannot read {folder}: {error.strerror}; check the path") from error
    return [folder / name for name in sorted(names, key=lambda name: (name.lower(), name))]


def is_notice(path: Path) -> bool:
    return path.name.lower().partition(".")[0] in NOTICES


def warn_skipped(where: Path | str, entries: Iterable[Path], why: str) -> None:
    """Warn of skipped files, except licences and READMEs. `why` completes "skipping each file that ..."."""
    if names := [entry.name for entry in entries if not is_notice(entry)]:
        warnings.warn(
            f"{where}: skipping each file that {why}: {some(names, 20)}", SelfcondWarning, stacklevel=2
        )


def _class_files(folder: Path) -> list[Path]:
    """Return the folder's negative.txt and positive.txt, in that order, in any accepted spelling."""
    if not (os.path.isdir(folder) and os.access(folder, os.R_OK)):
        return []
    return [e for e in folder_entries(folder) if e.name.lower().removesuffix(".gz") in CLASS_FILES]


def _holds_units(path: Path) -> bool:
    if suffix_of(path) == ".parquet":
        names = parquet_columns(path)
        return not names or {"layer", "unit"} <= set(names)
    return suffix_of(path) == ".csv" and has_header(path, ["layer", "unit"])
