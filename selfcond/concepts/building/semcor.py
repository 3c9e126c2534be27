"""SemCor's tag files, in Princeton's SGML or its XML spelling. Archives are read, never unpacked."""

import html
import lzma
import re
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from selfcond.concepts.building.spelling import detokenise
from selfcond.errors import SelfcondError
from selfcond.io.files import format_size
from selfcond.io.reading import MAX_BYTES, decode_text, plain_spelling

ARCHIVE_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
MAX_MEMBERS = 100_000

_TAG = re.compile(r"<(wf|punc)\b([^<>]*)>([^<]*)</\1>|<(/?s|wf|punc)\b[^<>]*>")
_ATTRIBUTE = re.compile(r'\b(lemma|lexsn|pn)=(?:"([^"]*)"|(\S*))')
_ENTITY = re.compile(r"&#?\w+;")  # the SGML has bare ampersands, as in "R&reg", which are no entities
_NUMBER_HYPHEN = re.compile(r"(?<=\d) - ")  # SemCor splits "4-year", though no other hyphenated word


@dataclass(frozen=True)
class Use:
    """A keyword in a sentence."""

    lemma: str
    key: str | None  # of its sense; None where that is not settled
    form: str  # as written


Tagged = tuple[str, list[Use]]


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def is_semcor(head: bytes) -> bool:
    return b"<contextfile" in head[:1024].replace(b"\0", b"")  # in UTF-16 too


def read_archive(path: Path) -> Iterator[Tagged]:
    try:
        with tarfile.open(path) as archive:
            size = 0
            for count, member in enumerate(archive, 1):
                size += member.size
                if size > MAX_BYTES or count > MAX_MEMBERS:
                    raise SelfcondError(
                        f"{path} unpacks past the limit of {format_size(MAX_BYTES)} or {MAX_MEMBERS:,} "
                        "files; use a part of it"
                    )
                file = archive.extractfile(member) if member.isfile() else None
                if file and is_semcor(data := file.read()):
                    yield from parse(f"{path}: {member.name!r}", data)
            # tarfile takes a cut between members for the end, and stops short of the checksum.
            if not archive.fileobj.read(1 << 20):
                raise EOFError
    except (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or "it is cut short, damaged or not a tar archive"
        raise SelfcondError(f"cannot read {path}: {cause}; check the file") from error


def parse(origin: str, data: bytes) -> Iterator[Tagged]:
    text = plain_spelling(decode_text(origin, data))
    if text.count("<contextfile") != text.count("</contextfile>"):
        raise SelfcondError(f"{origin} lacks its closing </contextfile>, so it is cut short; copy it again")
    tokens: list[str] = []
    uses: list[Use] = []
    for found in _TAG.finditer(text):
        kind, attributes, written, other = found.groups()
        if other == "/s":
            if sentence := detokenise(_NUMBER_HYPHEN.sub("-", " ".join(tokens))):
                yield sentence, uses
            tokens, uses = [], []
        elif kind:
            form = _unescape(written).replace("_", " ")
            tokens.append(form)
            if "lemma=" in attributes and (use := _use(attributes, form)):
                uses.append(use)
        elif other != "s" or tokens:
            line = text.count("\n", 0, found.start()) + 1
            raise SelfcondError(f"{origin}, line {line}: a word or sentence is never closed; mend its tags")


def _use(attributes: str, form: str) -> Use | None:
    fields = {name: _unescape(quoted or bare) for name, quoted, bare in _ATTRIBUTE.findall(attributes)}
    if "pn" in fields or not fields.get("lemma"):  # a name, tagged as "person", "group" or "location"
        return None
    lemma, sense = fields["lemma"].lower(), fields.get("lexsn")
    return Use(lemma, f"{lemma}%{sense}" if sense and ";" not in sense else None, form)


def _unescape(text: str) -> str:
    return _ENTITY.sub(lambda found: html.unescape(found.group()), text) if "&" in text else text
