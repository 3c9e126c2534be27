"""A folder of tables that changes while it is served."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import selfcond
from selfcond.catalog import catalog, resolving
from selfcond.conditions.checker import ConditionChecker
from tests.models import PETS, tiny_model
from tests.serve.harness import PATIENCE, answer, wait_until

PATH = "/v1/completions"


def body(concept):
    return {"prompt": "The cat", "temperature": 0, "condition": {"concept": concept, "k": 20}}


@pytest.fixture(scope="module")
def expected(library, tables):
    texts = {name: library("The cat", experts.top(20), 16, 0)[0] for name, experts in tables.items()}
    assert texts["pets"] != texts["rain"]
    return texts


def test_tables_come_change_and_go_without_a_restart(serve, tmp_path, tables, expected):
    name = "mes chats, été.v2"
    path = tmp_path / f"{name}.parquet"
    with serve(tmp_path) as server:
        assert server.ask(PATH, body(name))[1]["error"]["code"] == "concept_not_found"
        for concept, experts in tables.items():
            experts.save(path)
            assert server.text(**body(name)) == expected[concept]
        path.unlink()
        assert server.ask(PATH, body(name))[0] == 400 and server.ask("/v1/concepts")[1]["data"] == []
        tables["pets"].save(tmp_path / "sheet.csv")
        assert server.text(**body("sheet")) == expected["pets"]


def test_a_file_that_loses_its_name_to_another_is_named_once(tmp_path, tables, caplog):
    served = catalog.Catalog(tmp_path, ConditionChecker(tiny_model()))
    tables["pets"].save(tmp_path / "experts" / "pets.parquet")
    served.check_folder()
    tables["pets"].save(tmp_path / "pets.csv")
    tables["pets"].top(3).save(tmp_path / "pets.parquet")
    for _ in range(2):
        assert [(own["id"], own["object"]) for own in served.summaries()] == [("pets", "condition")]
    empty, hidden = caplog.messages
    assert "subfolders are not searched" in empty
    assert hidden.startswith("pets.csv is not served, because pets.parquet has the same name")


def test_a_condition_for_chat_needs_a_chat_or_its_positions(serve, tmp_path, tables, library, expected):
    replace(tables["pets"].top(20), measures={"chat": True}).save(tmp_path / "talk.parquet")
    tables["rain"].save(tmp_path / "rain.parquet")
    messages = [{"role": "user", "content": "Hi"}]
    with serve(tmp_path) as server:
        chat = {"messages": messages, "condition": "talk", "temperature": 0, "max_tokens": 8}
        message = server.ask("/v1/chat/completions", chat)[1]["choices"][0]["message"]
        assert message["content"] == library([messages], tables["pets"].top(20), 8, 0)[0]
        for asked in (
            {"condition": "talk"},
            {"condition": {"concept": "talk", "strength": 0.5}},
            {"condition": [{"concept": "rain", "k": 5}, {"concept": "talk"}]},
            {"model": f"{server.service.name}:talk"},
        ):
            status, reply = server.ask(PATH, {"prompt": "The cat"} | asked)
            assert status == 400 and "/v1/chat/completions" in reply["error"]["message"]
        everywhere = {"concept": "talk", "positions": "all"}
        assert server.text(prompt="The cat", temperature=0, condition=everywhere) == expected["pets"]


@pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")
def test_a_bad_table_harms_no_other(serve, tmp_path, folder, tables, expected, bos_tokenizer):
    whole = (folder / "pets.parquet").read_bytes()
    (tmp_path / "good.parquet").write_bytes(whole)
    (tmp_path / "half.parquet").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "damaged.parquet").write_bytes(whole[:2000] + bytes(500) + whole[2500:])
    (tmp_path / "empty.csv").touch()
    selfcond.find_experts(tiny_model(seed=1), bos_tokenizer, PETS).save(tmp_path / "foreign.parquet")
    replace(tables["pets"], tuned={"chat": None}).save(tmp_path / "odd.parquet")
    (tmp_path / "._good.parquet").touch()
    (tmp_path / "notes.txt").touch()
    (tmp_path / "folder.parquet").mkdir()
    os.mkfifo(tmp_path / "pipe.parquet")
    (tmp_path / "link.parquet").symlink_to("nowhere")
    with serve(tmp_path) as server:
        listing = server.ask("/v1/concepts")[1]
        problems = {summary["id"]: summary["problem"] for summary in listing["unusable"]}
        assert [summary["id"] for summary in listing["data"]] == ["good"]
        assert list(problems) == ["damaged", "empty", "foreign", "half", "odd"]
        assert "different model" in problems["foreign"] and str(tmp_path) not in str(problems)
        for name, problem in problems.items():
            status, reply = server.ask(PATH, body(name))
            assert (status, reply["error"]["message"]) == (400, problem)
        assert server.text(**body("good")) == expected["pets"]
        with (tmp_path / "half.parquet").open("ab") as file:
            file.write(whole[len(whole) // 2 :])
        assert server.text(**body("half")) == expected["pets"]
    with serve(tmp_path, any_model=True) as server:
        assert server.ask(PATH, body("foreign"))[0] == 200


@pytest.mark.parametrize("failure", [OSError(errno.EMFILE, "Too many open files"), MemoryError()])
@pytest.mark.parametrize("call", ["selfcond.io.outputs.open_parquet", "selfcond.io.outputs.open_parquet"])
def test_a_passing_read_error_is_not_remembered(
    serve, tmp_path, tables, expected, monkeypatch, failure, call
):
    def fail(*arguments, **options):
        raise failure

    tables["pets"].top(20).save(tmp_path / "mine.parquet")
    asked = body("") | {"condition": "mine"}
    with serve(tmp_path) as server:
        with monkeypatch.context() as patched:
            patched.setattr(call, fail)  # the look at the file's kind fails, or else the read
            status, reply = server.ask(PATH, asked)
            assert status == 503 and "try again" in reply["error"]["message"]
            assert server.ask("/v1/concepts")[1]["unusable"][0]["problem"] == reply["error"]["message"]
        assert server.text(**asked) == expected["pets"] and not server.ask("/v1/concepts")[1]["unusable"]


def test_a_concept_name_is_never_a_path(serve, tmp_path, tables):
    for path in ("outside", "served/below/inner", "served/pets"):
        tables["pets"].save(tmp_path / f"{path}.parquet")
    names = [
        "../outside",
        str(tmp_path / "outside"),
        "below/inner",
        "./pets",
        "pets.parquet",
        "pets\0",
        "*",
        "",
    ]
    with serve(tmp_path / "served") as server:
        assert {server.ask(PATH, body(name))[1]["error"]["code"] for name in names} == {"concept_not_found"}


def test_a_slow_table_holds_up_nobody_else(serve, monkeypatch, expected):
    reading, release = threading.Event(), threading.Event()

    def slow(path):
        if path.stem == "rain":
            reading.set()
            release.wait(PATIENCE)
        return selfcond.load_experts(path)

    monkeypatch.setattr(resolving, "load_experts", slow)
    with serve() as server:
        waiting = [server.send(PATH, body("rain")) for _ in range(40)]
        wait_until(lambda: reading.is_set() and len(server.service._jobs) == 40)
        assert server.ask(PATH, {"prompt": "a"})[0] == 200 and server.text(**body("pets")) == expected["pets"]
        assert len(server.service._jobs) >= 40
        release.set()
        assert {answer(connection)[1]["choices"][0]["text"] for connection in waiting} == {expected["rain"]}


def test_equal_conditions_are_one_object_in_a_bounded_cache(folder, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_CACHED_CONDITIONS", 4)
    tables = catalog.Catalog(folder, ConditionChecker(tiny_model()))

    def made(k):
        return tables.condition([selfcond.Recipe(concept="pets", k=k)], chat=False)

    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(made, [12, None] * 8)  # 12 is the tuned k
    assert all(other is first for other in others)
    assert len({made(k) for k in range(4)}) == 4 and made(12) is not first


def test_a_saved_condition_is_served_by_name(serve, tmp_path, tables, library, expected, bos_tokenizer):
    def text(condition):
        return server.text(**body("") | {"condition": condition})

    pets, rain = (experts.top(20) for experts in tables.values())
    pets.save(tmp_path / "mine.parquet")
    tables["pets"].save(tmp_path / "table.parquet")
    selfcond.find_experts(tiny_model(seed=1), bos_tokenizer, PETS).top(5).save(tmp_path / "foreign.parquet")
    with serve(tmp_path) as server:
        listing = server.ask("/v1/concepts")[1]
        assert [(c["id"], c["object"]) for c in listing["data"]] == [
            ("mine", "condition"),
            ("table", "concept"),
        ]
        assert listing["data"][0]["units"] == 20 and "different model" in listing["unusable"][0]["problem"]
        assert text("mine") == text({"concept": "mine"}) == expected["pets"]
        rain.save(tmp_path / "mine.parquet")
        assert text("mine") == expected["rain"]
        tuned = tables["pets"].top(12)
        for given, condition in [
            ("table", tuned),
            (["table", "mine"], selfcond.combine(tuned, rain)),
            ({"concept": "mine", "strength": 0.5}, rain.with_strength(0.5)),
            ({"concept": "mine", "positions": "reply"}, rain.with_positions("reply")),
        ]:
            assert text(given) == library("The cat", condition, 16, 0)[0]
        status, reply = server.ask(PATH, body("mine"))
        assert status == 400 and "leave k out" in reply["error"]["message"]
