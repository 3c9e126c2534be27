"""Every command and save function replaces only its own kind of file, and a killed one leaves nothing."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import selfcond
from selfcond.concepts.building.folder import write_concepts
from selfcond.experts.formats import write_tuned
from selfcond.io.files import atomic_write, check_writable
from selfcond.io.outputs import TEXTS, open_parquet, write_results, write_texts
from selfcond.io.plotting import DPI, new_figure, save_figure
from selfcond.report.page import write_page
from tests.models import PETS, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")

ROW = {"prompt": "A", "text": " cat", "concept": "pets", "k": 3, "seed": 0}
NAMES = [
    "t.csv", "t.parquet", "condition.parquet", "t.jsonl", "t.json", "t.html", "t.png", "t.svg", "t.pdf",
]  # fmt: skip


@pytest.fixture(scope="module")
def save(tokenizer):
    """Writes our own kind of file, chosen by its name."""
    experts = selfcond.find_experts(tiny_model(), tokenizer, PETS)
    writers = {
        "t.csv": experts.save,
        "t.parquet": experts.save,
        "condition.parquet": experts.top(3).save,
        "t.jsonl": lambda path: write_texts(path, [ROW]),
        "t.json": lambda path: write_results(path, "bench", 1, {}),
        "t.html": lambda path: write_page({"version": 1}, path),
    }
    return lambda path: writers.get(path.name, lambda path: save_figure(new_figure(), path))(path)


def make_foreign(path):
    """A user's file of the format that the name promises."""
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"layer": ["a"], "unit": [0], "ap": [1.0]}), path)
    elif path.suffix in (".png", ".svg", ".pdf"):
        new_figure().savefig(path, dpi=DPI)
    elif path.suffix == ".sqlite":
        with closing(sqlite3.connect(path)) as database:
            database.execute("CREATE TABLE results (name TEXT)")
    else:
        texts = {".csv": "text,label\nA cat.,1\n", ".html": "<!doctype html><title>Atlas of experts</title>"}
        path.write_text(texts.get(path.suffix, json.dumps({"version": 1, "prompt": "A", "text": "b"}) + "\n"))
    return path.read_bytes()


@pytest.mark.parametrize("name", NAMES)
def test_a_save_replaces_its_own_kind_and_nothing_else(name, save, tmp_path):
    (path := tmp_path / name).touch()  # as mktemp leaves it
    save(path), save(path)
    path.chmod(0o444)
    with pytest.raises(selfcond.SelfcondError, match="read-only"):
        save(path)
    path.unlink()
    before = make_foreign(theirs := tmp_path / "theirs" / name)
    path.symlink_to(theirs)
    for target in (theirs, path):
        with pytest.raises(selfcond.SelfcondError, match="not overwritten"):
            save(target)
    assert theirs.read_bytes() == before
    assert sorted(os.listdir(tmp_path)) == [name, "theirs"]


def test_a_table_and_a_condition_do_not_replace_each_other(save, tmp_path):
    for own, other in (("t.parquet", "condition.parquet"), ("condition.parquet", "t.parquet")):
        save(tmp_path / own)
        (tmp_path / own).rename(tmp_path / other)
        with pytest.raises(selfcond.SelfcondError, match="not overwritten"):
            save(tmp_path / other)
        (tmp_path / other).unlink()


@pytest.mark.parametrize(
    ("taken", "is_table", "suggested"),
    [
        ("pets.parquet", True, "conditions/pets.parquet"),
        ("pets.parquet", False, "experts/pets.parquet"),
        ("experts/pets.parquet", True, "conditions/pets.parquet"),
        ("experts/pets.parquet", False, "experts/pets-2.parquet"),
    ],
)
def test_a_name_that_the_other_kind_has_taken_gets_a_suggestion(taken, is_table, suggested, save, tmp_path):
    save(tmp_path / "t.parquet")
    experts = selfcond.load_experts(tmp_path / "t.parquet")
    first, second = (experts, experts.top(3)) if is_table else (experts.top(3), experts)
    first.save(tmp_path / taken)
    with pytest.raises(
        selfcond.SelfcondError, match="holds a table" if is_table else "holds a cond"
    ) as refusal:
        second.save(tmp_path / taken)
    assert str(refusal.value).endswith(f"such as {tmp_path / suggested}")
    second.save(tmp_path / suggested)


def test_our_file_with_a_users_additions_is_theirs(save, tmp_path):
    save(table := tmp_path / "t.csv")
    table.write_text("".join(f"{line},note\n" for line in table.read_text().splitlines()))
    (texts := tmp_path / "t.jsonl").write_text(f"{json.dumps(ROW)}\n{json.dumps(ROW | {'label': 1})}\n")
    for path in (table, texts):
        with pytest.raises(selfcond.SelfcondError, match="not overwritten"):
            save(path)


PARQUET_ADDITIONS = {
    "the column 'model'": lambda table: table.append_column("model", table["layer"]),
    "the metadata 'note'": lambda table: table.replace_schema_metadata(table.schema.metadata | {"note": "a"}),
    "metadata on the column 'unit'": lambda table: table.cast(
        table.schema.set(1, table.schema.field(1).with_metadata({"note": "a"}))
    ),
}


@pytest.mark.parametrize("addition", PARQUET_ADDITIONS)
@pytest.mark.parametrize("name", ["t.parquet", "condition.parquet"])
def test_what_a_user_added_to_a_parquet_file_is_kept(name, addition, save, cli, tmp_path):
    save(path := tmp_path / name)
    pq.write_table(PARQUET_ADDITIONS[addition](pq.read_table(path)), path)
    before = pq.read_table(path)
    with pytest.raises(selfcond.SelfcondError, match=f"has {addition}"):
        save(path)
    if name == "t.parquet":
        path = path.rename(tmp_path / "football.parquet")
        for out in path, tmp_path:
            status, _, error = cli("experts", "football", "--out", out, "--model", "/absent")
            assert status == 1 and f"has {addition}" in error
        assert write_tuned(path, "all", 7)
    after = pq.read_table(path)
    assert after.replace_schema_metadata().equals(before.replace_schema_metadata(), check_metadata=True)
    assert after.schema.metadata.keys() == before.schema.metadata.keys()


@pytest.mark.parametrize("header", ["", "ap"])
def test_a_csv_column_without_a_name_of_its_own_is_kept(header, save, tmp_path):
    save(path := tmp_path / "t.csv")
    first, *rows = path.read_text().splitlines()
    path.write_text("\n".join([f"{first},{header}", *(f"{row},note" for row in rows)]))
    with pytest.raises(selfcond.SelfcondError, match=f"has the column '{header}'"):
        save(path)


def test_arrow_is_given_no_python_object_to_read(save, tmp_path):
    save(path := tmp_path / "condition.parquet")
    data = path.read_bytes()
    references = sys.getrefcount(data)
    with open_parquet(data) as file:
        assert sys.getrefcount(data) <= references + 1  # The suspended generator has one.
        expected = file.read()
    with mock.patch.object(pq, "ParquetFile", wraps=pq.ParquetFile) as opened:
        assert selfcond.load_condition(path).table.equals(expected)
    assert [type(call.args[0]) for call in opened.call_args_list] == [pa.OSFile]


def test_released_files_are_our_own(save, shared, tmp_path):
    released = {
        "experts.csv": "t.csv",
        "experts.parquet": "t.parquet",
        "condition.parquet": "condition.parquet",
    }
    for old, name in released.items():
        shutil.copyfile(shared / "released" / "e88a884" / f"llama-{old}", tmp_path / name)
        before = (tmp_path / name).read_bytes()
        save(tmp_path / name)
        assert (tmp_path / name).read_bytes() != before


@pytest.mark.parametrize("name", ["t.png", "t.svg", "t.pdf"])
def test_a_plot_that_does_not_name_selfcond_is_not_overwritten(name, save, tmp_path):
    figure = new_figure()
    figure.subplots().plot([0, 1])
    figure.savefig(path := tmp_path / name, dpi=DPI)
    with pytest.raises(selfcond.SelfcondError, match="not overwritten"):
        save(path)
    path.unlink()
    save(path)
    save(path)
    assert b"selfcond" in path.read_bytes()


def test_a_tuned_k_is_not_written_into_a_read_only_table(save, tmp_path):
    save(path := tmp_path / "t.parquet")
    path.chmod(0o444)
    assert not write_tuned(path, "completion", 3) and not selfcond.load_experts(path).tuned


def test_a_file_that_appears_while_we_write_is_kept(tmp_path):
    path = tmp_path / "t.jsonl"
    with pytest.raises(selfcond.SelfcondError, match="not overwritten"), TEXTS.write(path) as partial:
        partial.write_text(json.dumps(ROW))
        path.write_text("mine")
    assert os.listdir(tmp_path) == [path.name] and path.read_text() == "mine"


def test_replace_is_for_built_concepts_only(tmp_path):
    before = make_foreign(path := tmp_path / "pets.json")
    with pytest.raises(selfcond.SelfcondError, match="not overwritten"):
        write_concepts([PETS], tmp_path, replace=True)
    assert path.read_bytes() == before


PARITY_FILES = ["summary.json", "progress.sqlite", "curves.parquet", "texts.parquet", "bias.png"]
COMMANDS = [
    ("experts football --out {path}", "t.csv"),
    ("experts football --out {path}", "t.parquet"),
    ("experts football --out {folder}", "football.parquet"),
    ("generate --concept football -k 3 --prompt A --out {path}", "t.jsonl"),
    ("generate --concept football --method pplm --prompt A --out {path}", "config.json"),
    ("tune --concept football --out {path}", "t.jsonl"),
    ("tune --concept football --plot {path}", "t.png"),
    ("bench --out {path}", "config.json"),
    ("report football --out {path}", "t.html"),
    *(("parity --out {folder}", name) for name in PARITY_FILES),
]


@pytest.mark.parametrize(("command", "name"), COMMANDS)
def test_a_command_refuses_a_foreign_file_before_it_loads_the_model(command, name, cli, tmp_path):
    before = make_foreign(path := tmp_path / "out" / name)
    status, _, error = cli(*command.format(path=path, folder=path.parent).split(), "--model", "/absent")
    assert status == 1 and f"{path} exists and is not" in error.splitlines()[-1]
    assert os.listdir(path.parent) == [name] and path.read_bytes() == before


def test_refusals_need_no_torch(tmp_path):
    runs = []
    for number, (command, name) in enumerate(COMMANDS):
        make_foreign(path := tmp_path / str(number) / name)
        runs.append([*command.format(path=path, folder=path.parent).split(), "--model", "/absent"])
    code = f"import sys; from selfcond.cli import main; assert all(map(main, {runs})); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


WRITER = """
import sys, pathlib
from selfcond.experts.formats import write_tuned
from selfcond.io.files import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])) as partial:
    partial.mkdir()
    (partial / "weights").write_text("many")
    print(partial.name, flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("by", ["writing", "asking for room"])
def test_a_killed_writers_folder_is_cleared_and_a_live_ones_is_not(by, tmp_path):
    def start(name):
        command = [sys.executable, "-c", WRITER, str(tmp_path / name)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    (tmp_path / ".mine.partial").touch()
    with start("live") as live, start("killed") as killed:
        kept, left = (tmp_path / process.stdout.readline().strip() for process in (live, killed))
        killed.kill(), killed.wait()
        assert left.is_dir()
        if by == "writing":
            with atomic_write(tmp_path / ".mine.partial") as partial:
                partial.touch()
        else:
            check_writable(tmp_path, 1, folder=True)
        assert kept.is_dir() and not left.exists()
    assert live.returncode == 0
    assert sorted(os.listdir(tmp_path)) == [".mine.partial", "live"]
