"""Sense and homograph concepts, from a corpus whose words are tagged with their senses."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from selfcond.concepts.building import semcor
from selfcond.concepts.building.inputs import check_size, files_in, read_cells
from selfcond.concepts.building.sampling import Built, Candidates, Pool, check_concept_count, draw
from selfcond.concepts.building.semcor import Tagged, Use
from selfcond.concepts.building.spelling import respell
from selfcond.concepts.folders import warn_skipped
from selfcond.concepts.labels import plain_label
from selfcond.concepts.plan import Plan
from selfcond.concepts.words import WordIndex, inflections
from selfcond.errors import SelfcondError
from selfcond.io.reading import TABLE_SUFFIXES, PathLike, excerpt, read_bytes, suffix_of

COLUMNS = ("text", "lemma", "sense")
HOMOGRAPH_SUFFIX = "-homograph"  # so that a sense and its homograph can be in one set


def read_tagged(
    paths: Sequence[PathLike], columns: Sequence[str] = COLUMNS, verbatim: bool = False
) -> list[Tagged]:
    """SemCor's files, tar archives of them, tables with a row for each tagged word, or folders of these."""
    tagged: list[Tagged] = []
    rows: list[list[str]] = []
    skipped = []
    for path, named in files_in(paths):
        if semcor.is_archive(path):
            tagged += semcor.read_archive(path)
        elif suffix_of(path) in TABLE_SUFFIXES:
            rows += read_cells(path, columns)
        elif semcor.is_semcor(data := read_bytes(path)):
            tagged += semcor.parse(str(path), data)
        elif named:
            rows += read_cells(path, columns)
        else:
            skipped.append(path)
        check_size(len(tagged) + len(rows))
    warn_skipped("the corpus", skipped, "is neither a tag file nor a table")
    uses = defaultdict(list)
    for text, (_, lemma, sense) in zip(respell([row[0] for row in rows], verbatim), rows, strict=True):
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

    return draw(pool, candidates(), plan, "sense", source)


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

    return draw(pool, candidates(), plan, "homograph", source)


class _Senses:
    def __init__(self, tagged: Sequence[Tagged], plan: Plan) -> None:
        self.pool = Pool([text for text, _ in tagged], plan)
        self.sentences: dict[str, dict[str | None, set[int]]] = defaultdict(dict)  # by lemma, then by key
        self.forms: dict[str, set[str]] = defaultdict(set)
        for text, uses in tagged:
            number = self.pool.numbers([text])
            for use in uses:
                self.sentences[use.lemma].setdefault(use.key, set()).update(number)
                self.forms[use.lemma].add(use.form)

    def frequent(self, only: Collection[str], plan: Plan) -> list[tuple[str, str]]:
        """(lemma, key) of the senses worth trying, the most frequent first."""
        every = [
            (-len(s), lemma, key) for lemma, own in self.sentences.items() for key, s in own.items() if key
        ]
        if only:
            wanted = set(map(plain_label, only))
            names = {key: {plain_label(lemma), plain_label(key)} for _, lemma, key in every}
            if unknown := wanted.difference(*names.values()):
                raise SelfcondError(
                    f"the corpus tags no lemma or sense {excerpt(min(unknown))}; check --only"
                )
            every = [sense for sense in every if names[sense[2]] & wanted]
        # The senses that were asked for are all tried, so that the user hears of those left out.
        chosen = [(lemma, key) for count, lemma, key in sorted(every) if only or -count >= plan.min_sentences]
        check_concept_count(len(chosen), plan)
        return chosen


def _table_use(written: str, sense: str) -> Use:
    lemma, sense = plain_label(written), plain_label(sense)
    is_key = "%" in sense and plain_label(sense.partition("%")[0]) == lemma
    return Use(lemma, sense if is_key else f"{lemma}%{sense}", written)
