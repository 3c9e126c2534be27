import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from selfcond.concepts import Concept, concept_sources, formats, load_concept, tables
from selfcond.concepts.concept import MAX_SENTENCES
from selfcond.errors import SelfcondError, SelfcondWarning

pytestmark = pytest.mark.filterwarnings("ignore:the concept .* is small")

POSITIVES = (" Leading space.", '"Goal!" she cried; the café shook, twice.', "NA", "NA")
NEGATIVES = ('A 12" record.', "null", "0")
ROWS = [(s, 1) for s in POSITIVES] + [(s, 0) for s in NEGATIVES]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
EXPECTED = Concept("c", POSITIVES, NEGATIVES)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return name


def table(delimiter=",", header=("text", "label"), rows=ROWS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([header, *rows])
    return out.getvalue()


def ml_selfcond(**fields):
    return json.dumps({**fields, "sentences": {"positive": POSITIVES, "negative": NEGATIVES}})


def write_pair(positives, negatives):
    return write(positives, "\r\n".join(POSITIVES)), write(negatives, "\n\n".join(NEGATIVES) + "\n")


def test_sentences_and_labels():
    concept = Concept("c", ["a", "a"], [" b"])
    assert concept.sentences == ("a", "a", " b")
    assert concept.labels == (True, True, False)
    assert concept in {Concept("c", ("a", "a"), (" b",))}


@pytest.mark.parametrize(
    ("positives", "negatives", "cause"),
    [
        ([], ["b"], "no positive sentences"),
        (["a"], [], "no negative sentences"),
        (["a", "b"], ["b"], "'b' is in both classes"),
        (["a", " \t"], ["b"], "positive sentence 2 is blank"),
        (["a"], [None], "negative sentence 1 is None"),
        ("abc", ["d"], "give a list"),
        (["a\ud83d"], ["b"], "cannot be encoded"),
        (["a"] * (MAX_SENTENCES + 1), ["b"], "at most 1,000,000"),
    ],
)
def test_invalid_classes(positives, negatives, cause):
    with pytest.raises(SelfcondError, match=cause):
        Concept("c", positives, negatives)


@pytest.mark.parametrize("name", ["bank%1:14:00::", "football-1_04_00__", "two words", "fútbol", "a.b"])
def test_usable_names(name):
    assert load_concept(write("c.json", ml_selfcond(concept=name))).name == name


@pytest.mark.parametrize("name", ["../up", "/root", "a\\b", "..", ".hidden", " ", "a\nb", "é" * 101, 7])
def test_a_name_is_never_a_path(name):
    with pytest.raises(SelfcondError, match=r"c\.json: .* cannot name a concept"):
        load_concept(write("c.json", ml_selfcond(concept=name)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.json", ml_selfcond()),
        ("c.json", json.dumps(RECORDS, indent=1, ensure_ascii=False)),
        ("c.json", "\n".join(map(json.dumps, RECORDS))),
        ("c.jsonl", "\r\n\r\n".join(json.dumps({"Text": t, "LABEL": bool(y)}) for t, y in ROWS)),
        ("c.csv", table()),
        ("c.CSV", "sep=;\r\nMy concept;\r\n;\r\n" + table(";", (" Text", "LABEL ")) + ";\r\n"),
        ("c.tsv", table("\t")),
        ("c.tsv", "label\ttext\n" + "".join(f"{y}\t{t}\n" for t, y in ROWS)),
        ("c.txt", table("\t")),
    ],
    ids=lambda value: value[:12],
)
def test_every_text_format_gives_the_same_concept(name, content, encoding):
    assert load_concept(write(name, content, encoding)) == EXPECTED


@pytest.mark.parametrize(
    "labels",
    [("TRUE", "FALSE"), ("Yes", "no"), ("1.0", "0.0"), ("1,0", "0,0"), ("+1", "-1"), (" positive", "NEG")],
)
def test_label_spellings(labels):
    assert load_concept(write("c.csv", table(rows=[(t, labels[1 - y]) for t, y in ROWS]))) == EXPECTED


@pytest.mark.parametrize("kind", [pa.int8(), pa.float32(), pa.bool_(), pa.string()])
def test_parquet(kind):
    texts, labels = zip(*ROWS, strict=True)
    columns = {"Label": pa.array(labels).cast(kind), "Text": pa.array(texts).dictionary_encode()}
    pq.write_table(pa.table(columns), "c.parquet")
    assert load_concept(Path("c.parquet")) == EXPECTED


def test_bad_parquet():
    pq.write_table(pa.table({"text": ["a", "b"], "label": [1, None]}), "c.parquet")
    with pytest.raises(SelfcondError, match="row 2: the label is missing"):
        load_concept("c.parquet")
    Path("cut.parquet").write_bytes(Path("c.parquet").read_bytes()[:-9])
    with pytest.raises(SelfcondError, match="cut short"):
        load_concept("cut.parquet")
    pq.write_table(pa.table({"layer": ["a"]}), "experts.parquet")
    with pytest.raises(SelfcondError, match="no text column"):
        load_concept("experts.parquet")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c.csv", "text,label\na,1\nb,1\n", "c.csv: there are no negative"),
        ("c.csv", "text,label\na,1\na,0\n", "both classes"),
        ("c.csv", "text,label\na,1\n\nb,2\n", "line 4: unknown label '2'"),
        ("c.csv", "text,label\na,1\nb,0.5\n", "line 3: unknown label"),
        ("c.csv", "text,label\na,1\nb,\n", "line 3: the label is missing"),
        ("c.csv", "text,label\na,1\n,0\n", "line 3: the text is blank"),
        ("c.csv", "text,label\na,1\nb,0\nc,-1\n", r"label 0 \(line 3\) and the label -1 \(line 4\)"),
        ("c.json", "", "is empty"),
        ("c.json", ml_selfcond()[:-20], "line 1: the JSON is cut short"),
        ("c.json", '{\n"sentences": {,}}', "line 2: invalid JSON at column 15"),
        ("c.json", '{"model_type": "gpt2"}', "is not a concept"),
        ("c.json", '{"sentences": {"positive": ["a"], "neutral": ["b"]}}', "unknown label 'neutral'"),
        ("c.json", '{"sentences": {"positive": ["a"], "positive": ["b"]}}', "appears twice"),
        ("c.json", "[" * 100_000, "nests too deeply"),
        ("c.jsonl", '{"text": "a", "label": 1}', "no negative"),
        ("c.jsonl", '{"text": "a", "label": 1}\n\n{"text": "b', "line 3: the JSON is cut short"),
        ("c.jsonl", '{"text": "a", "label": 1}\n{"text": 5, "label": 0}', "line 2: the text is 5"),
        ("c.jsonl", '{"text": "a", "label": 1}\n{"label": 0}', "line 2: found"),
        ("c.txt", "Only one class.\n", "two text files go together"),
        ("c.xlsx", "PK", "cut short, locked by a password or not a workbook"),
        ("c.xls", "PK", r"save it as one of \.json"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_files(name, content, cause):
    with pytest.raises(SelfcondError, match=cause) as caught:
        load_concept(write(name, content))
    assert "\n" not in str(caught.value)


def test_limits(monkeypatch):
    with open("huge.csv", "wb") as file:
        file.truncate(tables.MAX_FILE_BYTES + 1)
    with pytest.raises(SelfcondError, match="limit of 250 MB"):
        load_concept("huge.csv")
    pq.write_table(pa.table({"text": ["long " * 200] * 100, "label": [1] * 100}), "packed.parquet")
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 50_000)
    with pytest.raises(SelfcondError, match="unpacks past the limit"):
        load_concept("packed.parquet")
    monkeypatch.setattr(formats, "MAX_SENTENCES", 5)
    monkeypatch.setattr(tables, "MAX_SENTENCES", 5)
    for source in ("packed.parquet", write("c.csv", table()), write("c.json", json.dumps(RECORDS))):
        with pytest.raises(SelfcondError, match="limit of 5"):
            load_concept(source)


def test_a_hundred_thousand_sentences():
    concept = load_concept(write("c.csv", table(rows=[(f"Sentence {i}.", i % 2) for i in range(100_000)])))
    assert len(concept.positives) == len(concept.negatives) == 50_000


def test_one_sentence_per_class_warns():
    with pytest.warns(SelfcondWarning, match="1 positive and 1 negative"):
        assert load_concept(write("c.csv", "text,label\na,1\nb,0\n")).sentences == ("a", "b")


@pytest.mark.parametrize(
    "names", [("c/pos.txt", "c/neg.txt"), ("c.pos", "c.neg"), ("a,b/c_positives.txt", "a,b/other.txt")]
)
def test_two_text_files(names):
    write_pair(*names)
    assert load_concept(*names) == load_concept(",".join(names)) == EXPECTED
    assert concept_sources(",".join(names)) == [",".join(names)]


@pytest.mark.parametrize("names", [("positive.txt", "negative.txt"), ("Positives.txt", "negatives.TXT")])
def test_folder_of_two_text_files(names):
    write_pair(*(f"c/{name}" for name in names))
    assert concept_sources("c") == ["c"]
    assert load_concept("c") == EXPECTED


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("footbal", r"no such file.*football, man, woman"),
        ("", "does not name a concept"),
        ("half/positive.txt,absent.txt", "cannot read absent.txt"),
        ("half", "needs one positive.txt and one negative.txt"),
        ("many/a.json,many/b.csv", "not plain text"),
        ("many", "holds 2 concepts"),
        ("notes", "holds no concept"),
    ],
)
def test_bad_sources(source, cause):
    for name in ("half/positive.txt", "many/a.json", "many/b.csv", "notes/readme.md"):
        write(name, "words")
    with pytest.raises(SelfcondError, match=cause):
        load_concept(source)


def test_own_concept_comes_before_a_bundled_one_but_an_output_folder_does_not():
    write_pair("man/positive.txt", "man/negative.txt")
    write("football/football.parquet", "experts")
    assert load_concept("man").positives == POSITIVES
    assert concept_sources("football") == ["football"]
    assert len(load_concept("football").positives) >= 100


def test_folder_of_concept_files_expands_without_reading_them():
    for name in ("b.csv", "a.json", "._a.json", "~$b.csv", "README.md", "c/positive.txt", "d/notes.md"):
        write(f"all/{name}", "")
    with pytest.warns(SelfcondWarning, match=r"all: skipping .*: d$"):
        assert concept_sources("all") == ["all/a.json", "all/b.csv", "all/c"]


def test_concept_list():
    write("all/concept_list.csv", "group,concept\nsense,a\nabstract,absent\nsense,a\n")
    write("all/sense/a.json", ml_selfcond(concept="a", group="sense", source="mine"))
    sources = ["all/sense/a.json", "all/abstract/absent.json"]
    assert concept_sources("all") == concept_sources("all/concept_list.csv") == sources
    assert load_concept(sources[0]) == Concept("a", POSITIVES, NEGATIVES, "sense", "mine")


@pytest.mark.parametrize("row", ["..,a", "sense,../../a", "/elsewhere,a"])
def test_concept_list_stays_inside_its_folder(row):
    with pytest.raises(SelfcondError, match=r"line 2: .* cannot name"):
        concept_sources(write("concept_list.csv", f"group,concept\n{row}\n"))


def test_imports_no_model_library():
    code = "import sys, selfcond.concepts; print({'torch', 'transformers'} & set(sys.modules))"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "set()"


def test_the_papers_concepts_load_unchanged(shared):
    sources = concept_sources(shared / "data/concepts")
    assert len(sources) == 3
    for source in sources:
        data = json.loads(Path(source).read_bytes())
        classes = data["sentences"]["positive"], data["sentences"]["negative"]
        assert load_concept(source) == Concept(data["concept"], *classes, data["group"], data["source"])


def test_real_windows_1252_files(shared):
    paths = [shared / f"data/sentiment/rt-polarity.{kind}" for kind in ("pos", "neg")]
    lines = [line.decode("cp1252") for path in paths for line in path.read_bytes().splitlines()]
    assert len(lines) == 2 * 5331
    assert load_concept(*paths).sentences == tuple(lines)
