"""Keyword concepts, from plain text."""

import re
from collections.abc import Iterator, Sequence

from selfcond.concepts.building.inputs import check_size, files_in, normalise_texts, read_cells
from selfcond.concepts.building.sampling import (
    Built,
    Candidates,
    Plan,
    SentencePool,
    check_concept_count,
    sample_concepts,
)
from selfcond.concepts.words import LONG_TEXT, WordIndex, inflections, words
from selfcond.errors import SelfcondError
from selfcond.io.reading import (
    TABLE_SUFFIXES,
    PathLike,
    check_word,
    excerpt,
    read_text,
    split_commas,
    suffix_of,
)

_HEADING = re.compile(r"\s*(=.*=|#{1,6} .*)\s*")  # a wiki's or Markdown's
# A longer line, such as a whole book, is cut after a sentence if it has any.
_PIECE = re.compile(rf".{{1,{LONG_TEXT}}}+$|.{{1,{LONG_TEXT}}}[.!?]\s|.{{1,{LONG_TEXT}}}")
_WRAP = re.compile(r"(?<=\S)[^\S\n]*+\n[^\S\n]*+(?=\S)")


def read_sentences(
    paths: Sequence[PathLike], wrapped: bool = False, verbatim: bool = False, text_column: str = "text"
) -> list[str]:
    """Return the sentences of text files, or of the `text_column` of tables.

    A line break ends a sentence. With `wrapped`, only a blank line does.
    """
    from sentencex import segment

    lines: list[str] = []
    for path, _ in files_in(paths):
        if suffix_of(path) in TABLE_SUFFIXES:
            text = "\n\n".join(cell for (cell,) in read_cells(path, [text_column]))
        else:
            text = read_text(path)
        found = (_WRAP.sub(" ", text) if wrapped else text).split("\n")
        kept = (line for line in found if line.strip() and not _HEADING.fullmatch(line))
        lines += (piece for line in kept for piece in _PIECE.findall(line))
        check_size(len(lines))
    sentences: list[str] = []
    for line in normalise_texts(lines, verbatim):
        sentences += filter(None, map(str.strip, segment("en", line)))
        check_size(len(sentences))
    return sentences


def keyword_concepts(
    sentences: Sequence[str], keywords: Sequence[str], plan: Plan, source: str = ""
) -> Built:
    """Positives hold a keyword, and negatives lack its regular inflections too.

    A keyword is a word or phrase, or several forms joined by commas, of which the first names the concept.
    """
    forms: dict[str, list[str]] = {}
    for keyword in keywords:
        check_word(keyword)
        parts = [" ".join(part.lower().split()) for part in split_commas(keyword)]
        for part in parts or [keyword]:
            if not words(part) or not (part[0].isalnum() and part[-1] not in "+#*?"):
                raise SelfcondError(
                    f"the keyword {excerpt(part)} is not a word; give the keyword without symbols, which "
                    "are not searched for"
                )
        forms.setdefault(parts[0].replace(" ", "_"), []).extend(parts)
    check_concept_count(len(forms), plan)
    pool = SentencePool(sentences, plan)
    index = WordIndex(pool.texts)
    holding = {name: index.holding(own) for name, own in forms.items()}
    if not any(holding.values()):
        raise SelfcondError(
            f"no sentence holds {excerpt(', '.join(forms))} as a whole word; check the spelling"
        )

    def candidates() -> Iterator[Candidates]:
        for name in sorted(forms, key=lambda name: -len(holding[name])):
            related = index.holding(set().union(*map(inflections, forms[name])))
            yield name, pool.mask(holding[name]), ~pool.mask(related)

    return sample_concepts(pool, candidates(), plan, "keyword", source)
