"""Packed files, workbooks, named columns, folders and huge lines, from Python and the command line."""

import csv
import gzip
import io
import json
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import selfcond
from selfcond.cli import main
from selfcond.concepts import Concept, ConceptSet, concept_sources, list_concepts, load_concept, tables
from selfcond.concepts.building import build_classes, build_keywords
from selfcond.concepts.checking import check_concepts
from selfcond.concepts.words import WordMatcher
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.reading import read_list, word_list

pytestmark = pytest.mark.filterwarnings("ignore:.*small", "ignore:.*length predicts")

NEWS = [
    ("Body", "Topic"),
    (" A goal.", "sport"),
    ("A vote.", "politics"),
    ("Two\nsets.", "Sport "),
    ("7", "money"),
]
SPORT = Concept("news-sport", (" A goal.", "Two\nsets."), ("A vote.", "7"))
NAMED = {"text_column": "body", "label_column": "topic", "positive_label": "sport"}
PLAIN = [("text", "label"), ("a", 1), ("b", 0)]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    data = content.encode()
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return name


def workbook(name, hidden=(), **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def save(name, rows):
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    if ".xlsx" in name:
        return workbook(name, data=rows)
    if ".parquet" in name:
        pq.write_table(pa.Table.from_pylist(records), name)
        return name
    if ".json" in name:
        return put(name, "\n".join(map(json.dumps, records)))
    out = io.StringIO()
    csv.writer(out).writerows(rows)
    return put(name, out.getvalue())


@pytest.mark.parametrize("suffix", ["csv", "CSV.gz", "jsonl.gz", "xlsx", "parquet"])
def test_named_columns_in_every_table(suffix):
    path = save(f"news.{suffix}", NEWS)
    assert load_concept(path, **NAMED) == SPORT
    for given, cause in [
        ({}, r"(?i)topic.*--text-column and --label-column"),
        (NAMED | {"positive_label": None}, "unknown label 'sport'.*--positive-label"),
        (NAMED | {"positive_label": "art"}, r"no label 'art' \(found money, politics, sport\)"),
    ]:
        with pytest.raises(SelfcondError, match=cause):
            load_concept(path, **given)


@pytest.mark.parametrize(
    ("labels", "positive"), [(("0.0", "1"), 0), (("TRUE", "no"), "1"), (("4", "0"), 4.0)]
)
def test_spellings_of_the_positive_label(labels, positive):
    path = save("c.csv", [PLAIN[0], *zip("ab", labels, strict=True)])
    assert load_concept(path, positive_label=positive) == Concept("c", ["a"], ["b"])


@pytest.mark.parametrize("label", ["", "#N/A"])
def test_an_unlabelled_row_is_no_negative(label):
    with pytest.raises(SelfcondError, match="missing"):
        load_concept(save("news.csv", [*NEWS, ("A penalty.", label)]), **NAMED)


def test_a_positive_label_that_cannot_apply_is_mentioned():
    with pytest.warns(SelfcondWarning, match="keeps its own positives"):
        load_concept("football", positive_label="sport")


def test_workbooks(monkeypatch):
    rows = [["My concept"], [], [None, "Label", "Text"], [None, True, 12, "a note"], [], [None, 0.0, "b"]]
    path = workbook("c.xlsx", ["old"], notes=[["Read me"]], old=PLAIN, data=rows)
    assert load_concept(path) == Concept("c", ["12"], ["b"])
    with pytest.raises(SelfcondError, match="line 7: the text is blank"):
        load_concept(workbook("c.xlsx", data=[*rows, [None, 1]]))
    with pytest.raises(SelfcondError, match=r"several sheets \(train, test\)"):
        load_concept(workbook("c.xlsx", train=PLAIN, test=PLAIN))
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 100_000)
    with pytest.raises(SelfcondError, match="unpacks past the limit"):
        load_concept(workbook("c.xlsx", data=[PLAIN[0], *[("long " * 2000, 1)] * 20]))


@pytest.mark.filterwarnings("ignore:.* does not record its model")
@pytest.mark.parametrize("name", ["pets.csv.gz", "pets.xlsx"])
def test_a_table_of_experts_may_be_packed_or_a_workbook(name):
    experts = selfcond.load_experts(save(name, [("layer", "unit", "ap"), ("h.0", 0, 0.5), ("h.0", 1, 0.75)]))
    assert (experts.concept, experts.table["unit"].to_pylist()) == ("pets", [1, 0])


def test_a_packed_pair_and_rich_text():
    assert load_concept(put("c/positive.txt.gz", "a"), put("c/negative.txt", "b")) == load_concept("c")
    assert load_concept("c") == Concept("c", ["a"], ["b"])
    with pytest.raises(SelfcondError, match="rich text"):
        load_concept(put("pos.txt", "{\\rtf1\\ansi\nA goal.\\par\n}"), "c/negative.txt")


def test_the_users_folder_beats_a_bundled_name():
    save("woman/mine.csv", PLAIN)
    assert load_concept("woman") == Concept("mine", ["a"], ["b"])
    put("man/pos.rtf", "a")
    with pytest.raises(SelfcondError, match=r"holds no concept \(pos.rtf\)"):
        load_concept("man")
    save("football/football.csv", [("layer", "unit", "ap"), ("h.0", 1, 0.5)])
    assert len(load_concept("football").positives) > 100
    put("football/config.json", "{}"), put("football/model.safetensors", "")
    assert len(load_concept("football").positives) > 100


@pytest.mark.parametrize(
    ("files", "skipped"),
    [
        (["a.csv.gz", "b.txt", "c.docx", "README.md"], "b.txt, c.docx"),
        (["positive.txt", "negative.txt", "more.csv"], "more.csv"),
        (["concept_list.csv", "g/a.json", "g/b.json", "c.csv"], "c.csv, b.json"),
    ],
)
def test_a_folder_says_what_it_skips(files, skipped):
    for name in files:
        put(f"set/{name}", "group,concept\ng,a" if "list" in name else name)
    with pytest.warns(SelfcondWarning, match=f"skipping .*: {skipped}$"):
        load_concept("set") if "positive.txt" in files else concept_sources("set")


def test_one_bad_concept_among_several():
    given, heard = ["man", put("bad.csv", "text,label\na,1"), "woman"], []
    concepts = ConceptSet(given, on_error=lambda source, error: heard.append(source))
    assert [concept.name for concept in concepts.load()] == ["man", "woman"]
    assert heard == ["bad.csv"]
    with pytest.raises(SelfcondError, match="1 of 3 concepts failed"):
        concepts.finish("the rest are read")
    with pytest.raises(SelfcondError, match="no negative"):
        list_concepts(given)


def test_commands_take_the_columns(capsys):
    path, text = save("news.xlsx", NEWS), ["--text-column", "body"]
    named = [*text, "--label-column", "topic", "--positive-label", "sport"]
    for action in ("list", "check"):
        assert main(["concepts", action, path, *named]) == 0
        assert "news-sport" in capsys.readouterr().out
    assert main(["concepts", "abstract", path, *named, "--out", "set"]) == 0
    assert main(["concepts", "keyword", path, *text, "--keyword", "vote", "--out", "set"]) == 0
    assert [(c.name, len(c.positives)) for c in list_concepts("set")] == [("sport", 2), ("vote", 1)]


def test_replace_takes_only_a_concept():
    put("set/config.json", '{"model_type": "gpt2"}')
    with pytest.raises(SelfcondError, match="is not a concept"):
        build_keywords(put("text.txt", "A config.\nA goal."), "set", ["config"], replace=True)
    assert "gpt2" in Path("set/config.json").read_text()


def test_a_huge_line_takes_a_few_times_its_size():
    huge = "so , on " * 500_000
    pair = put("a.txt", f"A goal.\n{huge}"), put("b.txt", "A vote.")
    build_keywords(put("warm.txt", "A goal , then .\nA vote ."), "warm", ["goal"])  # imports are not counted
    tracemalloc.start()
    try:
        ((concept, _),) = check_concepts(",".join(pair))
        built = build_classes(pair, "set")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert concept.positives[1] == huge and built.too_long == 1
    assert peak < 6 * len(huge)
    with pytest.raises(SelfcondError, match="over 1,000 characters"):
        word_list(put("words.txt", huge.replace(",", "")))


def test_a_book_on_one_line_is_cut_between_sentences():
    sentences = [f"This is sentence {i} of the {'book' if i % 2 else 'tale'}." for i in range(4000)]
    built = build_keywords(put("book.txt", " ".join(sentences)), "set", ["book"])
    assert set(built.concepts[0].sentences) <= set(sentences) and built.repeated == built.too_long == 0


def test_lists():
    put("words.txt", "goal, kick*\r\n\r\nnew york \ngoal"), put("goal", "a file")
    assert word_list("words.txt") == word_list(["goal", "kick*,,new york"]) == ["goal", "kick*", "new york"]
    assert read_list(put("prompts.txt.gz", " Once, \nTwice")) == [" Once,", "Twice"]
    with pytest.raises(SelfcondError, match="is a table"):
        word_list("words.xlsx")


def test_matches_end_where_they_do_in_the_text_as_written():
    text = "Straße, _GOAL_, goals, cafe\u0301 and kicked"
    ends = WordMatcher(["strasse", "goal", "café", "kick*"]).ends(text)
    assert [text[:end][-4:] for end in ends] == ["raße", "GOAL", "afe\u0301", "kick"]


def class_label_file(names, labels=(0, 1)):
    """A Parquet file as Hugging Face datasets writes it. Each text is the number of its class."""
    info = {"info": {"features": {"Label": {"names": names, "_type": "ClassLabel"}}}}
    table = pa.table({"text": list(map(str, labels)), "Label": labels})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(info)}), "a.parquet")
    return "a.parquet"


@pytest.mark.parametrize(
    ("names", "asked", "positive"),
    [
        (["positive", "negative"], None, "0"),
        (["positive", "negative"], "positive", "0"),
        (["positive", "negative"], 1, "1"),
        (["neg", "pos"], None, "1"),
        (["spam", "ham"], "Spam", "0"),
        (["spam", "ham"], "0", "0"),
        (["1", "0"], 1, "0"),
    ],
)
def test_parquet_classes_go_by_their_names(names, asked, positive):
    assert load_concept(class_label_file(names), positive_label=asked).positives == (positive,)


def test_parquet_classes_that_leave_the_positives_open_are_refused():
    with pytest.raises(SelfcondError, match=r"unknown label 'spam'.*--positive-label"):
        load_concept(class_label_file(["spam", "ham"]))
    with pytest.raises(SelfcondError, match="row 3: the label is missing"):
        load_concept(class_label_file(["spam", "ham"], (0, 1, -1)), positive_label="ham")


class Frame(list):
    """Like a pandas DataFrame, it gives the names of its columns when iterated."""

    columns = ("text",)


@pytest.mark.parametrize("whole", [{"text": ["a"]}, Frame(["text"]), pa.table({"text": ["a"]})])
def test_a_whole_table_is_never_taken_for_its_column_names(whole, model, tokenizer, experts):
    for call in (
        lambda: selfcond.score(model, tokenizer, experts, whole),
        lambda: selfcond.generate(model, tokenizer, whole),
        lambda: selfcond.evaluate(model, tokenizer, experts.top(3), words=["a"], prompts=whole),
        lambda: selfcond.evaluate(model, tokenizer, experts.top(3), words=whole),
        lambda: Concept("a", whole, ["b"]),
        lambda: word_list(whole),
        lambda: selfcond.perplexities(model, whole),
    ):
        with pytest.raises(SelfcondError, match="given as a whole"):
            call()


def test_columns_are_lists_and_sets_have_no_order(model, tokenizer, experts):
    assert Concept("a", pa.table({"text": ["y", "x"]})["text"], {"c", "a", "b"}).sentences == tuple("yxabc")
    with pytest.raises(SelfcondError, match="no order"):
        selfcond.score(model, tokenizer, experts, {"a", "b"})
    with pytest.raises(SelfcondError, match="no order"):
        selfcond.generate(model, tokenizer, {"a", "b"})
