import csv
import gzip
import io
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfcond.errors import SelfcondError
from selfcond.io.delimited import read_rows
from selfcond.io.reading import read_lines, read_text
from selfcond.steering.detector.running import read_texts

TEXT = "The café’s owner paid £5 for it…\n  Müller said “no” — twice.\n"


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "file"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        ("", "utf-8"),
        ("", "cp1252"),
        ("", "utf-16-le"),
        *(("\ufeff", e) for e in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")),
    ],
)
def test_encodings_and_line_endings(write, mark, encoding, ending):
    assert read_text(write((mark + TEXT.replace("\n", ending)).encode(encoding))) == TEXT


@pytest.mark.parametrize(
    "text", ["café", "It’s", "我喜欢足球", "Привет", "a 😀", "the £5", "§ 3", "Set charset=cp1252, José."]
)
def test_short_utf8(write, text):
    assert read_text(write(text)) == text


@pytest.mark.parametrize(
    "text",
    [
        *("café au lait", "It’s late.", "Nous avons passé un bel été.", "El niño comió."),
        *("Ça a été un bel été.", "It’s late.\nGo home."),
    ],
)
def test_short_windows_1252(write, text):
    assert read_text(write(text.encode("cp1252"))) == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (bytes(range(256)) * 8, "binary"),
        (b"one line of text\n" * 9 + b"and\0 a NUL", "line 10: found a NUL"),
        ("Un café, deux cafés, trois café".encode()[:-1], "line 1: the file is UTF-8 except"),
        ("plain words".encode("utf-16")[:-1], "damaged"),
        (b"{\\rtf1\\ansi A goal.\\par}", "is rich text"),
        ("\n<!DOCTYPE html><p>A goal.".encode("utf-16"), "is a web page"),
        (b"%PDF-1.4\n1 0 obj", "is PDF"),
        (b"PK\x03\x04\x14\0", "a Word file"),
        (gzip.compress(b"A goal.\n" * 99, mtime=0)[:-9], "gzip file that is cut short"),
    ],
)
def test_unreadable_text(write, content, cause):
    with pytest.raises(SelfcondError, match=cause):
        read_text(write(content))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Útočník vstřelil krásný gól ve druhém poločase.\nRozhodčí ukázal obránci žlutou kartu."),
        ("cp1250", "A csatár gyönyörű gólt lőtt a második félidőben.\nTegnap esett az eső, és hűvös volt."),
        (
            "cp1254",
            "Forvet ikinci yarıda çok güzel bir gol attı.\nDün yağmur yağdı ve hava soğuktu, değil mi?",
        ),
        ("cp1251", "Футбол очень популярная игра в нашем городе."),
        ("cp932", "昨日は雨が降っていて、とても寒かったです。サッカーの試合は中止になりました。"),
        ("iso2022_jp", "昨日は雨が降っていて、とても寒かったです。"),
        ("gb18030", "昨天下雨了，天气很冷。我们的足球比赛被取消了，大家都很失望。"),
        ("cp949", "어제는 비가 와서 날씨가 매우 추웠습니다. 축구 경기는 취소되었습니다."),
    ],
    ids=lambda value: value if value.isascii() else "",
)
@pytest.mark.parametrize("english", [0, 200])
def test_code_pages(write, encoding, text, english):
    text = "The train to the coast was late again this morning.\n" * english + text
    assert read_text(write(text.encode(encoding))) == text


@pytest.mark.parametrize(
    "text",
    [
        "a +AGEAYgBj- b",
        "x ~{<:Ky2;S{#,~} y",
        "GIF89a is old",
        "# coding: latin-1\nJosé",
        "Plain.\n" * 40_000 + "é",
    ],
    ids=lambda text: text[:6],
)
def test_utf8_that_looks_like_something_else(write, text):
    assert read_text(write(text)) == text


@pytest.mark.parametrize("encoding", ["mac_roman", "cp1252"])
def test_english_with_a_few_accents(write, encoding):
    text = "“We’re out of crème brûlée,” she said.\nIt rained.\nI don’t mind – it’s only a café…\n"
    assert read_text(write(text.encode(encoding))) == text


def test_gzip_is_unpacked_within_the_limit(write):
    path = write(gzip.compress(TEXT.encode() * 100))
    assert read_text(path) == TEXT * 100
    with pytest.raises(SelfcondError, match="unpacks past the limit of 1"):
        read_text(path, max_bytes=1000)


def test_a_tilde_is_the_home_folder(write, monkeypatch):
    monkeypatch.setenv("HOME", str(write("text").parent))
    assert read_text("~/file") == "text"


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(SelfcondError, match="No such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(SelfcondError, match="Is a directory"):
        read_text(tmp_path)


def test_limits(write):
    path = write("a\n1\n2\n3\n")
    assert len(read_lines(path, max_bytes=8, max_rows=4)) == 4
    with pytest.raises(SelfcondError, match="limit of 7 B"):
        read_text(path, max_bytes=7)
    with pytest.raises(SelfcondError, match="limit of 3"):
        read_lines(path, max_rows=3)
    with pytest.raises(SelfcondError, match="limit of 2"):
        read_rows(path, ["a"], max_rows=2)


def test_a_pipe_is_bounded_too():
    reading, writing = os.pipe()
    os.write(writing, b"0123456789")
    os.close(writing)
    try:
        with pytest.raises(SelfcondError, match="limit of 5 B"):
            read_text(f"/dev/fd/{reading}", max_bytes=5)
    finally:
        os.close(reading)


def test_lines_are_verbatim_and_end_only_at_line_endings(write):
    path = write(" one \r\n\r\n \t\ntwo\u2028and\x0ca half\n# three")
    assert read_lines(path) == [" one ", "two\u2028and\x0ca half", "# three"]


def test_rows_carry_lines_delimiter_and_preamble(write):
    path = write('sep=;\nA title, with a comma\n\n Layer ;On Mean;;\na;1,5;;\n;;;\n"b\nc";NA\n\nd;\n')
    table = read_rows(path, ["layer", "on_mean"])
    assert table.columns == {"layer": ["a", "b\nc", "d"], "on_mean": ["1,5", "NA", ""]}
    assert table.lines == [5, 7, 10]
    assert table.delimiter == ";"
    assert table.preamble == ["sep=;", "A title, with a comma", ""]


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ("sep=:\na:b\n1:x, y\n", ["x, y"]),
        ("a,b\n1, x\n", [" x"]),
        ('a, b\n1, "x, y"\n', ["x, y"]),
        ("a,b\n1,x\na,b\n2,y\n", ["x", "y"]),
        (",a,b\n0,1,x\n", ["x"]),
        ('a\tb\n1\t"Hi," she said\n2\t"Bye"\n', ['"Hi," she said', '"Bye"']),
        ('a\tb\n1\t"opens\n2\tplain\n3\tcloses"\n', ['"opens', "plain", 'closes"']),
        ('a\tb\n1\t"""Hi,"" she said"\n2\t"two\nlines"\n', ['"Hi," she said', "two\nlines"]),
    ],
)
def test_layouts(write, content, cells):
    assert read_rows(write(content), ["a", "b"]).columns["b"] == cells


@given(
    texts=st.lists(st.text('ab ",;|\n', max_size=8), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_reads_what_the_csv_module_writes(tmp_path_factory, texts, delimiter, quoting):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, quoting=quoting).writerows([("id", "text"), *enumerate(texts)])
    path = tmp_path_factory.mktemp("rows") / "table"
    path.write_bytes(out.getvalue().encode())
    assert read_rows(path, ["id", "text"]).columns["text"] == texts


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,b\n", "a header and no rows"),
        ("Title\na,c\n1,2\n", r"no b column \(found 'a,c'\)"),
        ("a,b,B\n1,2,3\n", "line 1: two columns are named b"),
        ("a,b\n1,2\n3", "line 3: the row has 1 of the header's 2 cells"),
        ("a,b\n\n1,x, y\n", "line 3: the row has 3 cells"),
        ('a,b\n1,2\n3,"open\n4,5\n', "line 3: a double quote is never closed"),
        ('a,b\n1,"Hi" there\n', "line 2: text follows a closing quote"),
        pytest.param("a,b\n1," + "long " * 30_000, "line 2: a cell is longer", id="long"),
    ],
)
def test_bad_tables(write, content, cause):
    with pytest.raises(SelfcondError, match=cause):
        read_rows(write(content), ["a", "b"])


@pytest.mark.parametrize("stray", [b"caf\xe9\n", b"It\x92s\n", b"The end\xe2\x80"])
def test_utf_8_with_other_bytes_is_never_garbled(write, stray):
    with pytest.raises(SelfcondError, match="save it"):
        read_text(write(("A plain line.\n" * 200 + "It’s a café.\n" * 3).encode() + stray))


@pytest.mark.parametrize(
    "lines",
    [
        ["goal", "Text", "rain"],
        ["text", "rain"],
        ["Call, text, or email us.", "Yes, we will, soon."],
        ["call,text,email", "It rained."],
        ["He scored.", "call,text,email", "Yes, we will, soon."],
    ],
)
def test_every_line_of_a_text_file_is_scored(write, lines):
    assert read_texts(write("\n".join(lines))) == lines


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.txt", "My title\nid\tText\n1\tWell, yes.\n2\ttext\n", None),
        ("a", 'id,text\n1,"Well, yes."\n2,text\n', None),
        ("a.txt", "text\nWell, yes.\ntext\n", "text"),
        ("a.csv", "text\nWell, yes.\ntext\n", None),
        ("a.csv", 'sep=,\ntext\n"Well, yes."\ntext\n', None),
        ("a.csv", "My title\nid;body\n1;Well, yes.\n2;text\n", "body"),
    ],
)
def test_texts_in_a_table(tmp_path, name, content, column):
    (tmp_path / name).write_text(content)
    assert read_texts(tmp_path / name, column) == ["Well, yes.", "text"]


@pytest.mark.parametrize("content", ["goal\ntext\nrain\n", "Hi.\nCall, text, or mail.\nOne, two, three.\n"])
def test_a_row_is_not_taken_for_a_header(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(SelfcondError, match=r"line 2: .* may be the header or just another row"):
        read_texts(tmp_path / "a.csv")


@pytest.mark.parametrize("content", [b"a\nb\n", b"id,text\n1,a\n2,b\n"])
def test_texts_from_a_pipe(content):
    reading, writing = os.pipe()
    os.write(writing, content)
    os.close(writing)
    with open(reading):
        assert read_texts(Path(f"/dev/fd/{reading}")) == ["a", "b"]


@pytest.mark.parametrize("line", ["It’s a dog’s life.", "We’re late", "“Wait…” – ‘no’ — • go"])
def test_english_with_windows_punctuation_is_windows_1252(line, tmp_path):
    text = f"{line}\n" + "A plain line here.\n" * 50
    (path := tmp_path / "t.txt").write_bytes(text.encode("cp1252"))
    assert read_text(path) == text
