import io
import json
import random
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from selfcond import Concept, SelfcondError, load_concept
from selfcond.concepts import concept_sources
from selfcond.concepts.building import Plan, abstract_concepts, keyword_concepts, read_sentences
from selfcond.concepts.building import senses as senses_module
from selfcond.concepts.building.inputs import detokenise, normalise_texts
from selfcond.concepts.building.sampling import LENGTH_TOLERANCE, match_lengths, sample_concept
from selfcond.concepts.checking import check_concept
from selfcond.concepts.formats import to_json

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")

MONEY, SHORE = "bank%1:14:00::", "bank%1:17:01::"
# A word is "form" or "form/lemma/sense".
SENTENCES = [
    "`` The bank/bank/1:14:00:: did n't open , '' Ann_Lee/person/1:03:00:: said .",
    "Two banks/bank/1:14:00:: lent $ 5 on a 4 - year term .",
    "We sat on the bank/bank/1:17:01:: .",
    "A bank/bank/1:14:00:: stands on the bank/bank/1:17:01:: .",
    "Some bank/bank/1:14:00::;1:17:01:: or other .",
    "Banking is untagged here .",
    "The mice/mouse/1:05:00:: can n't swim .",
    "Untagged mice ran off .",
    "R & D 's budget grew .",
]
FIRST = '"The bank didn\'t open," Ann Lee said.'
SECOND = "Two banks lent $5 on a 4-year term."
BOTH = "A bank stands on the bank."
ALL = ["--min-sentences", 1, "--any-length"]


@pytest.fixture(autouse=True)
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tag_file(quote=""):
    lines = ["<contextfile concordance=brown>"]
    for number, sentence in enumerate(SENTENCES):
        lines.append(f"<s snum={number}>")
        for word in sentence.split():
            form, *tags = word.replace("&", "&amp;" if quote else "&").split("/")
            fields = dict(zip(["lemma", "lexsn"], tags, strict=False))
            fields |= {"pn": "person"} if "person" in tags else {}
            attributes = "".join(f" {name}={quote}{value}{quote}" for name, value in fields.items())
            lines.append(f"<wf{attributes}>{form}</wf>" if word[0].isalnum() else f"<punc>{form}</punc>")
        lines.append("</s>")
    return "\n".join([*lines, "</contextfile>\n"])


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def archive(name="c.tar.gz"):
    with tarfile.open(name, "w:gz") as tar:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, "nowhere"
        tar.addfile(link)
        for member, text in [("../br-a01", tag_file()), ("README", "Read me.")]:
            info = tarfile.TarInfo(member)
            info.size = len(text)
            tar.addfile(info, io.BytesIO(text.encode()))
    return name


def built(folder="set"):
    """Each concept's classes, read back as `selfcond experts` reads them."""
    return {c.name: (set(c.positives), set(c.negatives)) for c in map(load_concept, concept_sources(folder))}


def filler(count, seed=0, longest=30, word="word"):
    generator = random.Random(seed)
    return [f"{word} {i}" + " and so" * generator.randrange(longest) for i in range(count)]


@pytest.mark.parametrize("form", ["file", "folder", "xml", "archive"])
def test_senses_from_semcor(cli, form):
    write("corpus/INSTALL", "Not a tag file.")
    path = write("corpus/tagfiles/br-a01", tag_file('"' if form == "xml" else ""))
    corpus = {"folder": "corpus", "archive": archive()}.get(form, path)
    assert cli("concepts", "sense", corpus, "--out", "set", *ALL)[0] == 0
    concepts = built()
    assert concepts.keys() == {MONEY, SHORE, "mouse%1:05:00::"}
    without_bank = {"The mice can't swim.", "Untagged mice ran off.", "R & D's budget grew."}
    assert concepts[MONEY] == ({FIRST, SECOND, BOTH}, without_bank)
    assert not any("mice" in text for text in concepts["mouse%1:05:00::"][1])
    assert not Path("../br-a01").exists()


def test_homographs_drop_and_count_sentences_with_both_senses(cli):
    status, out, _ = cli("concepts", "homograph", archive(), "--out", "set", "--only", MONEY, *ALL)
    assert status == 0 and "1 sentence that appeared in both classes" in out
    assert built() == {f"{MONEY}-homograph": ({FIRST, SECOND}, {"We sat on the bank."})}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_senses_from_a_table(cli, suffix):
    rows = [
        ("Lead is soft.", "lead", "metal"),
        ("I lead.", "Lead", "lead%guide"),
        ("She leads the bass.", "bass", "2"),
        ("A bass swam.", "bass", "1"),
    ]
    records = [dict(zip(["The Sentence", "lemma", "sense"], row, strict=True)) for row in rows]
    write("t.csv", "\n".join(map(",".join, [records[0], *rows])))
    write("t.jsonl", "\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), "t.parquet")
    for kind in ("sense", "homograph"):
        arguments = ["--text-column", "the sentence", "--only", "lead", "--out", "set", *ALL]
        assert cli("concepts", kind, f"t.{suffix}", *arguments)[0] == 0
    assert built() == {
        "lead%metal": ({"Lead is soft."}, {"A bass swam."}),
        "lead%guide": ({"I lead."}, {"A bass swam."}),
        "lead%metal-homograph": ({"Lead is soft."}, {"I lead."}),
        "lead%guide-homograph": ({"I lead."}, {"Lead is soft."}),
    }


def test_keywords_are_whole_words_in_split_sentences(cli):
    text = (
        " = Cats = \n The Cat sat . Dr. Lee 's cats did n't . \n A catalogue from New York . York is new .\n"
    )
    arguments = ["--keyword", "cat,kitten", "--keyword", "new york", "--keyword", "absent", *ALL]
    status, _, err = cli("concepts", "keyword", write("t.txt", text), "--out", "set", *arguments)
    assert status == 0 and "left out" in err and "absent" in err
    assert built() == {
        "cat": ({"The Cat sat."}, {"A catalogue from New York.", "York is new."}),
        "new_york": (
            {"A catalogue from New York."},
            {"The Cat sat.", "Dr. Lee's cats didn't.", "York is new."},
        ),
    }


def test_wrapped_lines():
    path = write("t.txt", "It runs \n on. Then stops.\n\nA title\n")
    assert read_sentences([path], wrapped=True) == ["It runs on.", "Then stops.", "A title"]
    assert read_sentences([path])[:2] == ["It runs", "on."]


@pytest.mark.parametrize(
    "arguments",
    [
        ["long.csv"],
        ["wide.tsv", "--class-columns", "en,fr,de"],
        ["by-stem"],
        ["all.en", "all.fr", "all.de"],
        ["all.de", "by-stem/fr.txt", "all.en", "--names", "de,fr,en"],
    ],
)
def test_one_class_against_the_rest(cli, arguments):
    classes = {"en": ["Yes.", "Taxi!"], "fr": ["Oui ?", "Taxi!"], "de": ["Ja.", "Ja."]}
    write("long.csv", "text,label\nYes.,en\nTaxi!, EN\nOui ?,fr\nTaxi!,fr\nJa.,de\nJa.,de\n")
    write("wide.tsv", "en\tfr\tde\nYes.\tOui ?\tJa.\nTaxi!\t\tJa.\n\tTaxi!\t\n")
    write("by-stem/LICENSE.md", "No class.")
    for name, lines in classes.items():
        write(f"by-stem/{name}.txt", "\r\n".join(lines))
        write(f"all.{name}", "\n".join(lines))
    status, out, _ = cli("concepts", "abstract", *arguments, "--prefix", "is-", "--out", "set", *ALL)
    assert status == 0 and "1 sentence that appeared in both" in out and "2 sentences that repeated" in out
    assert built() == {
        "is-en": ({"Yes."}, {"Oui ?", "Ja."}),
        "is-fr": ({"Oui ?"}, {"Yes.", "Ja."}),
        "is-de": ({"Ja."}, {"Yes.", "Oui ?", "Taxi!"}),
    }


def test_labels_cannot_name_a_file_elsewhere(cli):
    assert (
        cli("concepts", "abstract", write("t.csv", "text,label\na,../up\nb,1.0\nc,1\n"), "--out", "set")[0]
        == 0
    )
    assert sorted(path.name for path in Path("set").iterdir()) == ["1.json", "_._up.json"]


@pytest.mark.parametrize(
    ("tokenised", "plain"),
    [
        ("it ends , '' he said , `` and wo n't go on", 'it ends," he said, "and won\'t go on'),
        ("the boys ' red @-@ tipped hats ( 1 @,@ 000 @.@ 5 % )", "the boys' red-tipped hats (1,000.5%)"),
        ("-LRB- I 'm sure -RRB- &amp; <unk> !", "(I'm sure) &amp; <unk>!"),
    ],
)
def test_detokenising(tokenised, plain):
    assert detokenise(tokenised) == plain


def test_only_a_tokenised_corpus_is_detokenised():
    assert normalise_texts(["Quoi ? Non, merci.", " Well . . . yes."]) == [
        "Quoi ? Non, merci.",
        "Well . . . yes.",
    ]
    assert normalise_texts(["No , thanks .", "Yes !"]) == ["No, thanks.", "Yes!"]
    assert normalise_texts([" No , thanks ."], verbatim=True) == [" No , thanks ."]


def test_other_ways_to_type_a_sentence_or_label_make_no_difference():
    rows = [
        ("Café au lait", "café"),
        ("Cafe\u0301\xa0au lait ", "CAFE\u0301."),
        ("Tea", "tea"),
        ("Chai", "ｔea"),
    ]
    concepts = abstract_concepts(rows, Plan()).concepts
    assert [(c.name, sorted(c.positives)) for c in concepts] == [
        ("tea", ["Chai", "Tea"]),
        ("café", ["Café au lait"]),
    ]


def test_samples_are_seeded_independent_and_shared():
    corpus = filler(3000) + filler(200, 1, word="cats") + filler(200, 2, word="dogs")
    plan = Plan(positives=100, negatives=300)
    cats, dogs = keyword_concepts(corpus, ["cats", "dogs"], plan).concepts
    assert (len(cats.positives), len(cats.negatives)) == (100, 300)
    assert keyword_concepts(corpus[::-1], ["dogs"], plan).concepts == [dogs]
    assert len(set(cats.negatives) & set(dogs.negatives)) > 200  # independent samples would share 30
    (other,) = keyword_concepts(corpus, ["dogs"], Plan(100, 300, seed=1)).concepts
    assert len(set(other.negatives) & set(dogs.negatives)) < 100


def test_length_does_not_stand_in_by_default():
    rows = [(text, "long") for text in filler(200, longest=60, word="aaaa")]
    rows += [(text, "short") for text in filler(2000, longest=15) + filler(300, 1, 60, "bbbb")]
    for match, is_confound in [(True, False), (False, True)]:
        (concept,) = abstract_concepts(rows, Plan(match_length=match), only=["long"]).concepts
        assert check_concept(concept).length_is_confound == is_confound
        assert len(concept.negatives) >= 250


@pytest.mark.parametrize("name", ["football", "woman", "man"])
def test_a_sample_matches_lengths_in_both_characters_and_words(name):
    for seed in range(5):
        (sample,) = sample_concept(load_concept(name), Plan(60, 120, seed=seed)).concepts
        assert len(sample.positives) == 60 and len(sample.negatives) >= 100
        labels = [1] * 60 + [0] * len(sample.negatives)
        for length in (len, lambda text: len(text.split())):
            auroc = roc_auc_score(labels, [length(text) for text in sample.positives + sample.negatives])
            assert abs(auroc - 0.5) <= LENGTH_TOLERANCE + 1e-9


LENGTHS = st.lists(st.tuples(st.integers(1, 200), st.integers(1, 40)), min_size=1, max_size=200)


@given(LENGTHS, LENGTHS, st.integers(1, 100))
@example([(1, 1), (2, 1)], [(1, 1), (1, 1), (2, 1), (3, 1)], 4)  # Dropping the 3 alone overshoots.
def test_matching_is_within_tolerance_or_down_to_a_quarter(positives, offered, negatives):
    taken = match_lengths(np.array(positives), np.array(offered), Plan(negatives=negatives))
    wanted = min(negatives, len(offered))
    assert wanted / 4 <= len(set(taken)) == len(taken) <= wanted
    for lengths in zip(*positives, *(offered[i] for i in taken), strict=True):
        auroc = roc_auc_score([1] * len(positives) + [0] * len(taken), lengths)
        assert abs(auroc - 0.5) <= LENGTH_TOLERANCE + 1e-9 or len(taken) == -(-wanted // 4)


def test_a_set_is_added_to_and_never_silently_changed(cli):
    arguments = [
        "concepts",
        "keyword",
        write("t.txt", "\n".join(filler(50))),
        "--out",
        "set",
        "--negatives",
        9,
    ]
    assert cli(*arguments, "--keyword", "1")[0] == 0
    assert "also holds 1 other concept." in cli(*arguments, "--keyword", "2")[1]
    before = built()
    assert cli(*arguments, "--keyword", "1")[0] == 0
    status, _, err = cli(*arguments, "--keyword", "0", "--keyword", "1", "--negatives", 3)
    assert status == 1 and "--replace" in err and built() == before
    assert cli(*arguments, "--keyword", "1", "--negatives", 3, "--replace")[0] == 0
    assert built()["1"] != before["1"] and built()["2"] == before["2"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sense missing.tar.gz", "No such file"),
        ("sense cut.tar.gz", "cut short"),
        ("sense br-cut", "cut short"),
        ("sense br-open", "line 4: a word or sentence is never closed"),
        ("sense t.csv", "no lemma or sense column"),
        ("sense c.tar.gz", "lower --min-sentences"),
        ("sense c.tar.gz --only river", "no lemma or sense 'river'"),
        ("keyword t.txt --keyword dog", "no sentence holds 'dog'"),
        ("keyword t.txt --keyword c++", "not a word"),
        ("abstract t.csv --only c", "there is no class 'c'"),
        ("abstract t.csv --label-column text", "named twice"),
        ("abstract t.csv --max-chars 2", "2 of the sentences were longer than --max-chars"),
        ("abstract blank.csv", "line 3: the label is blank"),
        ("abstract one.csv", "has one class"),
        ("abstract clash.csv", "would share a file name"),
        ("abstract t.txt t.csv", "is a table"),
        ("abstract t.txt t.txt", "give --names"),
        ("abstract t.txt --names a,b", "2 names for 1 files"),
        ("abstract t.csv --out .", "mix the concepts with their corpus"),
        ("abstract t.csv --out t.txt", "not a folder"),
        ("abstract t.csv --out listed", "would hide new concepts"),
    ],
)
def test_bad_input(cli, arguments, cause):
    Path("cut.tar.gz").write_bytes(Path(archive()).read_bytes()[:-6])
    write("br-cut", tag_file()[:300])
    write("br-open", tag_file().replace("The</wf>", "The", 1))
    write("t.txt", "A cat.\nA bird.\n")
    write("listed/concept_list.csv", "group,concept\n")
    for name, rows in {"t": "two,b", "blank": "two,", "one": "two,a/", "clash": "two,a_"}.items():
        write(f"{name}.csv", f"text,label\none,a/\n{rows}\n")
    kind, *rest = arguments.split()
    status, out, err = cli("concepts", kind, "--out", "set", *rest)
    assert (status, out, err.count("\n")) == (1, "", 1) and cause in err
    assert not Path("set").exists()


def test_an_archive_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(senses_module, "MAX_BYTES", 100)
    with pytest.raises(SelfcondError, match="unpacks past the limit"):
        list(senses_module._read_archive(Path(archive())))


def test_a_newer_format_is_refused():
    text = to_json(Concept("c", ["é"], ["b"]))
    assert load_concept(write("c.json", text)).positives == ("é",)
    with pytest.raises(SelfcondError, match="newer format"):
        load_concept(write("c.json", text.replace('format": 1', 'format": 2')))


def test_check_reports_each_fault(cli):
    positives = [f"Quite a long sentence, number {i}." for i in range(9)] + ["A cat!", "A cat!", "a  cat"]
    concept = Concept("bad", positives, ["a cat", "no", "not so"])
    check = check_concept(concept)
    assert (check.duplicates, check.overlap) == (2, 1)
    assert check.length_auroc == pytest.approx(
        roc_auc_score(concept.labels, list(map(len, concept.sentences)))
    )
    write("set/bad.json", to_json(concept))
    status, out, _ = cli("concepts", "check", "set", "football")
    kinds = [line.split(": ")[1] for line in out.splitlines() if ": " in line]
    assert status == 0 and kinds == ["duplicates", "overlap", "size", "imbalance", "length", "case"]
    assert cli("concepts", "check", "set", "--strict")[0] == 1
    assert cli("concepts", "check", "football", "--strict")[0] == 0


@pytest.mark.parametrize("action", ["list", "check"])
def test_an_unreadable_concept_does_not_hide_the_rest(cli, action):
    write("set/both.csv", "text,label\nsame,1\nsame,0\n")
    write("set/good.csv", "text,label\nyes,1\nno,0\n")
    status, out, err = cli("concepts", action, "set")
    assert status == 1 and "good" in out and "in both classes" in err


def test_list_defaults_to_the_bundled_concepts(cli):
    status, out, _ = cli("concepts", "list")
    assert status == 0 and "football" in out and "3 concepts, with" in out


def test_real_corpora(cli, shared):
    data = shared / "data"
    columns = ["--text-column", "sentence", "--lemma-column", "homograph", "--sense-column", "wordid"]
    for arguments in [
        ["homograph", data / "homographs/train/read.tsv", *columns],
        ["keyword", data / "corpus", "--keyword", "river"],
        ["abstract", data / "languages", "--names", "de,fr,es,en"],
    ]:
        assert cli("concepts", *arguments, "--out", "set")[0] == 0
    concepts = [load_concept(source) for source in concept_sources("set")]
    assert len(concepts) == 7 and not any(check_concept(concept).length_is_confound for concept in concepts)
    assert not any("@-@" in text or " , " in text for text in built()["river"][0])


def test_keywords_are_found_in_a_tables_text_column():
    path = write("t.csv", 'id,text\n1,"The cat sat, and slept."\n2,A dog ran.\n')
    assert read_sentences([path]) == ["The cat sat, and slept.", "A dog ran."]


@pytest.mark.parametrize("labels", [("1", "0", "NA"), ("sport", "arts", "#N/A"), ("1", "0", "#DIV/0!")])
def test_a_missing_label_makes_no_negative(labels):
    with pytest.raises(SelfcondError, match="missing value"):
        abstract_concepts([(f"Text {label}.", label) for label in labels], Plan())


def test_tables_saved_as_txt_are_tables(cli):
    files = [write(f"{n}.txt", f"text\tlabel\nGood {n}.\t1,0\nBad {n}.\tNA{n}\n") for n in "ab"]
    assert cli("concepts", "abstract", *files, "--only", 1, "--out", "set", *ALL)[0] == 0
    assert sorted(load_concept("set/1.json").positives) == ["Good a.", "Good b."]
