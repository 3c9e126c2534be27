"""Sense and homograph concepts, from SemCor or another corpus whose words are tagged with their senses."""

import html
import lzma
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from selfcond.concepts.building.inputs import check_size, detokenise, files_in, normalise_texts, read_cells
from selfcond.concepts.building.sampling import (
    Built,
    Candidates,
    Plan,
    SentencePool,
    check_concept_count,
    sample_concepts,
)
from selfcond.concepts.folders import warn_skipped
from selfcond.concepts.formats import plain_label
from selfcond.concepts.words import WordIndex, inflections
from selfcond.errors import SelfcondError
from selfcond.io.files import format_size
from selfcond.io.reading import (
    MAX_BYTES,
    TABLE_SUFFIXES,
    PathLike,
    decode_text,
    excerpt,
    plain_spelling,
    read_bytes,
    suffix_of,
)

ARCHIVE_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
COLUMNS = ("text", "lemma", "sense")
HOMOGRAPH_SUFFIX = "-homograph"  # With it, a sense and its homograph can be in one set.
MAX_MEMBERS = 100_000

_TAG = re.compile(r"<(wf|punc)\b([^<>]*)>([^<]*)</\1>|<(/?s|wf|punc)\b[^<>]*>")
_ATTRIBUTE = re.compile(r'\b(lemma|lexsn|pn)=(?:"([^"]*)"|(\S*))')
_ENTITY = re.compile(r"&#?\w+;")  # SemCor has bare ampersands, as in "R&reg", which are not entities.
_NUMBER_HYPHEN = re.compile(r"(?<=\d) - ")  # SemCor splits "4-year", though no other hyphenated word


@dataclass(frozen=True)
class Use:
    """A keyword in a sentence."""

    lemma: str
    key: str | None  # the key of its sense, or None if that is ambiguous
    form: str  # as written


Tagged = tuple[str, list[Use]]


def read_tagged(
    paths: Sequence[PathLike], columns: Sequence[str] = COLUMNS, verbatim: bool = False
) -> list[Tagged]:
    """Read SemCor's files, tar archives of them, tables with a row per tagged word, or folders of these."""
    tagged: list[Tagged] = []
    rows: list[list[str]] = []
    skipped = []
    for path, named in files_in(paths):
        if _is_archive(path):
            tagged += _read_archive(path)
        elif suffix_of(path) in TABLE_SUFFIXES:
            rows += read_cells(path, columns)
        elif _is_semcor(data := read_bytes(path)):
            tagged += _parse_semcor(str(path), data)
        elif named:
            rows += read_cells(path, columns)
        else:
            skipped.append(path)
        check_size(len(tagged) + len(rows))
    warn_skipped("the corpus", skipped, "is neither a tag file nor a table")
    uses = defaultdict(list)
    for text, (_, lemma, sense) in zip(
        normalise_texts([row[0] for row in rows], verbatim), rows, strict=True
    ):
        uses[text].append(_table_use(lemma, sense))
    tagged += uses.items()
    if not tagged:
        raise SelfcondError(
            f"found no tagged sentence in {', '.join(Path(path).name for path in paths)}; give SemCor's tag "
            f"files, or a table with the columns {', '.join(columns)}"
        )
    return tagged


def sense_concepts(
    tagged: Sequence[Tagged], plan: Plan, only: Collection[str] = (), source: str = ""
) -> Built:
    """Positives hold a keyword in one sense, and negatives hold no form of it. `only` are lemmas or keys."""
    senses = _Senses(tagged, plan)
    pool, index = senses.pool, WordIndex(senses.pool.texts)

    def candidates() -> Iterator[Candidates]:
        for lemma, key in senses.frequent(only, plan):
            # Forms are looked for in the text, since a corpus need not tag every word.
            forms = inflections(lemma.replace("_", " ")) | senses.forms[lemma]
            holding = index.holding(forms).union(*senses.sentences[lemma].values())
            yield key, pool.mask(senses.sentences[lemma][key]), ~pool.mask(holding)

    return sample_concepts(pool, candidates(), plan, "sense", source)


def homograph_concepts(
    tagged: Sequence[Tagged], plan: Plan, only: Collection[str] = (), source: str = ""
) -> Built:
    """Positives hold a keyword in one sense, and negatives hold it in another."""
    senses = _Senses(tagged, plan)
    pool = senses.pool

    def candidates() -> Iterator[Candidates]:
        for lemma, key in senses.frequent(only, plan):
            own = senses.sentences[lemma]
            others = set().union(*(found for other, found in own.items() if other not in (key, None)))
            yield key + HOMOGRAPH_SUFFIX, pool.mask(own[key]), pool.mask(others - own.get(None, set()))

    return sample_concepts(pool, candidates(), plan, "homograph", source)


class _Senses:
    def __init__(self, tagged: Sequence[Tagged], plan: Plan) -> None:
        self.pool = SentencePool([text for text, _ in tagged], plan)
        self.sentences: dict[str, dict[str | None, set[int]]] = defaultdict(dict)  # by lemma, then by key
        self.forms: dict[str, set[str]] = defaultdict(set)
        for text, uses in tagged:
            number = self.pool.numbers([text])
            for use in uses:
                self.sentences[use.lemma].setdefault(use.key, set()).update(number)
                self.forms[use.lemma].add(use.form)

    def frequent(self, only: Collection[str], plan: Plan) -> list[tuple[str, str]]:
        """Return (lemma, key) for each sense to try, the most frequent first."""
        every = [
            (-len(s), lemma, key) for lemma, own in self.sentences.items() for key, s in own.items() if key
        ]
        if only:
            wanted = set(map(plain_label, only))
            names = {key: {plain_label(lemma), plain_label(key)} for _, lemma, key in every}
            if unknown := wanted.difference(*names.values()):
                raise SelfcondError(f"the corpus has no lemma or sense {excerpt(min(unknown))}; check --only")
            every = [sense for sense in every if names[sense[2]] & wanted]
        # The senses that were asked for are all tried, so that the user hears of those left out.
        chosen = [(lemma, key) for count, lemma, key in sorted(every) if only or -count >= plan.min_sentences]
        check_concept_count(len(chosen), plan)
        return chosen


def _table_use(written: str, sense: str) -> Use:
    lemma, sense = plain_label(written), plain_label(sense)
    is_key = "%" in sense and plain_label(sense.partition("%")[0]) == lemma
    return Use(lemma, sense if is_key else f"{lemma}%{sense}", written)


def _is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def _is_semcor(head: bytes) -> bool:
    return b"<contextfile" in head[:1024].replace(b"\0", b"")  # in UTF-16 too


def _read_archive(path: Path) -> Iterator[Tagged]:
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
                if file and _is_semcor(data := file.read()):
                    yield from _parse_semcor(f"{path}: {member.name!r}", data)
            # tarfile takes a cut between members for the end, and stops short of the checksum.
            if not archive.fileobj.read(1 << 20):
                raise EOFError
    except (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or "it is cut short, damaged or not a tar archive"
        raise SelfcondError(f"cannot read {path}: {cause}; check the file") from error


def _parse_semcor(origin: str, data: bytes) -> Iterator[Tagged]:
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
            raise SelfcondError(f"{origin}, line {line}: a word or sentence is never closed; fix its tags")


def _use(attributes: str, form: str) -> Use | None:
    fields = {name: _unescape(quoted or bare) for name, quoted, bare in _ATTRIBUTE.findall(attributes)}
    if "pn" in fields or not fields.get("lemma"):  # a name, tagged as "person", "group" or "location"
        return None
    lemma, sense = fields["lemma"].lower(), fields.get("lexsn")
    return Use(lemma, f"{lemma}%{sense}" if sense and ";" not in sense else None, form)


def _unescape(text: str) -> str:
    return _ENTITY.sub(lambda found: html.unescape(found.group()), text) if "&" in text else text
